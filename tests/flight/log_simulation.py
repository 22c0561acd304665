"""A `FlightLogWriter` that runs in simulated time, for tests of the data that a crash loses.

The writer's commit interval advances the simulated time. The disk and the scheduler do not.
"""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np

from tassel_edge.field.observation import Features, ImageObservation
from tassel_edge.flight.events import Notifier, Status
from tassel_edge.flight.log_writer import FlightLogWriter

VIEW_INTERVAL_S = 0.1


class _SimulatedFlight:
    """Replaces the writer's `stop_event`, and adds a view every VIEW_INTERVAL_S of each wait."""

    def __init__(self, writer, duration_s, feature_count, on_view):
        self._writer = writer
        self._duration_s = duration_s
        self._on_view = on_view
        self._now_s = 0.0
        self._next_view_s = VIEW_INTERVAL_S
        self._boxes_px = np.ones((99, 4), np.float32)
        self._features = Features(self._boxes_px[:, :2], np.ones((feature_count, 128), np.uint8))

    def wait(self, timeout_s):
        self._now_s += timeout_s
        while self._next_view_s <= self._now_s:
            self._add_view(self._next_view_s)
            self._next_view_s += VIEW_INTERVAL_S
        return self._now_s >= self._duration_s

    def add_status(self):
        self._writer.add_status(Status(self._now_s, 0, 0, 0, 0, None, True))

    def _add_view(self, time_s):
        observation = ImageObservation(
            source="",
            size_hw=(9, 9),
            boxes_px=self._boxes_px,
            scores=self._boxes_px[:, 0],
            tassel_px=31,
            time_s=time_s,
        )
        self._writer.add_view(observation, self._features, 0)
        self._on_view(time_s)


def write_log(directory, duration_s, feature_count, on_view):
    """Write a log on the calling thread, and call `on_view` with each view's simulated time."""
    writer = FlightLogWriter(Path(directory), Notifier(lambda _: None))
    flight = _SimulatedFlight(writer, duration_s, feature_count, on_view)
    writer.run(flight.add_status, stop_event=flight)


def run_kill_trials(directory, trial_count):
    """Kill `trial_count` writer processes, and print the times of the views that each added."""
    rng = np.random.default_rng(0)
    for trial in range(trial_count):
        read_fd, write_fd = os.pipe()
        child_pid = os.fork()
        if child_pid == 0:
            _run_writer_process(Path(directory, str(trial)), write_fd)
        os.close(write_fd)
        target_time_s = rng.uniform(-0.3, 2)  # a negative time kills during the log's creation
        view_times_s = [0.0]
        with os.fdopen(read_fd) as pipe:
            pipe.readline()  # the writer has started
            while view_times_s[-1] < target_time_s:
                view_times_s.append(float(pipe.readline()))
            time.sleep(rng.uniform(0, 0.005))  # varies the instruction that is interrupted
            os.kill(child_pid, signal.SIGKILL)
            os.waitpid(child_pid, 0)
            view_times_s += map(float, pipe)
        print(json.dumps(view_times_s[1:]), flush=True)


def _run_writer_process(directory, write_fd):
    def report_view(time_s):
        os.write(write_fd, f"{time_s}\n".encode())
        if time_s > 2.5:
            signal.pause()  # the log must still be open when a slow parent sends SIGKILL

    try:
        os.write(write_fd, b"started\n")
        write_log(directory, 9, 50, report_view)
    finally:
        os._exit(1)
