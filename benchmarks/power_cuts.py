"""Measure the data that `tassel-fly` loses in 50 SIGKILLs and in 50 simulated power losses.

usage: power_cuts.py
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from simulators.flights import (
    SimulatedField,
    plan_lawnmower_route,
    simulate_flight,
    write_flight_video,
)
from simulators.power_loss import (
    build_sync_recorder_environment,
    find_flight_log,
    read_logged_views,
    simulate_power_losses,
    write_files,
)
from tassel_edge.field import count_field

TRIAL_COUNT = 50


def start_flight_process(video_path, log_directory, environment=None):
    """Start `tassel-fly`, and return the process and the monotonic start time of its flight."""
    executable = Path(sys.executable).with_name("tassel-fly")
    process = subprocess.Popen(
        [executable, video_path, "--log", log_directory, "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
    )
    elapsed_s = json.loads(process.stdout.readline())["time_s"]
    return process, time.monotonic() - elapsed_s


def measure_data_loss_s(log_directory, failure_time_s):
    """Check the log, and return the age at `failure_time_s` of its last view.

    Views are measured because they have the longest delay of all rows.
    """
    views = read_logged_views(find_flight_log(log_directory))
    assert count_field(log_directory).count
    return failure_time_s - views[-1].time_s


def run_kill_trials(video_path, work_directory, rng):
    for trial in range(TRIAL_COUNT):
        log_directory = work_directory / f"killed-{trial}"
        process, start_s = start_flight_process(video_path, log_directory)
        time.sleep(rng.uniform(0, 3))
        failure_time_s = time.monotonic() - start_s
        process.kill()
        process.communicate()
        yield measure_data_loss_s(log_directory, failure_time_s)


def run_power_loss_trials(video_path, work_directory, rng):
    log_directory = work_directory / "complete"
    snapshot_directory = work_directory / "snapshots"
    environment = os.environ | build_sync_recorder_environment(log_directory, snapshot_directory)
    process, start_s = start_flight_process(video_path, log_directory, environment)
    process.communicate()
    power_losses = (
        (time_s, files)
        for time_s, files in simulate_power_losses(snapshot_directory, rng)
        if time_s > start_s + 1
    )
    for trial, (time_s, files) in enumerate(itertools.islice(power_losses, TRIAL_COUNT)):
        torn_directory = write_files(work_directory / f"torn-{trial}", files)
        yield measure_data_loss_s(torn_directory, time_s - start_s)


def main():
    field = SimulatedField(7, 30, 9)
    rng = np.random.default_rng(0)
    camera_states = simulate_flight(7, plan_lawnmower_route(3, 2, 27, 7, 2.5), 0.2, period=90)
    experiments = {"kills": run_kill_trials, "power losses": run_power_loss_trials}
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        images = map(field.render_image, camera_states)
        video_path = write_flight_video(work_directory / "flight.mp4", images)
        for name, run_trials in experiments.items():
            losses_s = list(run_trials(video_path, work_directory, rng))
            print(
                f"{len(losses_s)} {name}: all logs open. Age of the last view: "
                f"median {np.median(losses_s):.2f} s, maximum {max(losses_s):.2f} s"
            )


if __name__ == "__main__":
    main()
