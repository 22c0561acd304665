"""`Flight`, which connects video capture, detection, counting, MAVLink and the flight log.

Each of those runs on a separate thread:

    capture or push() -> [newest frame] -> detection -> [3 frames] -> counting -> log
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tassel_edge.array_types import UInt8Array
from tassel_edge.detector import Detector
from tassel_edge.errors import SettingError, TasselError
from tassel_edge.field.settings import Settings
from tassel_edge.flight.camera import MAX_DELAY_S, Camera
from tassel_edge.flight.capture.sources import VideoSource, parse_source
from tassel_edge.flight.capture.timeouts import READ_TIMEOUT_S
from tassel_edge.flight.events import FrameResult, Notice, Notifier, Status
from tassel_edge.flight.log_writer import FlightLogWriter
from tassel_edge.flight.mavlink.connection import MavlinkConnection
from tassel_edge.flight.mavlink.telemetry import Telemetry
from tassel_edge.flight.pipeline.capture_stage import CaptureStage
from tassel_edge.flight.pipeline.counting_stage import CountingStage
from tassel_edge.flight.pipeline.detection_stage import DetectionStage
from tassel_edge.flight.pipeline.drop_oldest_queue import DropOldestQueue
from tassel_edge.flight.pipeline.frames import CapturedFrame, DetectedFrame
from tassel_edge.flight.pipeline.health_monitor import HealthMonitor
from tassel_edge.flight.pipeline.pose_provider import PoseProvider
from tassel_edge.flight.pipeline.thread_group import ThreadGroup
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.pose import Pose

_MAVLINK_OPEN_TIMEOUT_S = 1  # capture starts after the port opens, so its frames have positions
_JOIN_TIMEOUT_S = READ_TIMEOUT_S + 0.3  # for a thread that is blocked on a camera, port or disk
_DETECTED_QUEUE_SIZE = 3


class Flight:
    """Counts unique tassels in live video, from construction until `close`.

    All methods are thread-safe. The callbacks run on the flight's threads and block them, so they
    must return quickly. An exception in a callback or in the detector ends the flight, and the
    next call to `wait`, `push` or `close` raises it.

    Args:
        source: An rtsp:// URL, /dev/videoN, csi:N, a GStreamer pipeline, or a video file to replay
            in real time. If None, supply the frames with `push`.
        log: The directory in which to create the flight log. If None, no log is written.
        mavlink: The autopilot's address: udpin:HOST:PORT, udpout:HOST:PORT, tcp:HOST:PORT, or a
            serial port such as /dev/ttyTHS1,921600. If None, no port is opened.
        system_id: The vehicle's MAVLink system ID, from 1 to 254. The default is the ID in the
            first autopilot heartbeat received.
        camera: The camera's field of view, mounting and latency. The default is `Camera()`.
        canopy_height_m: The height of the tassels above the ground.
        detector: The detector to use, which the caller must close. By default, the flight creates
            and closes a `Detector()`.
        on_result: Called with each frame's `FrameResult` immediately after detection.
        on_notice: Called with a `Notice` when a subsystem fails or returns to normal operation.

    Raises:
        SettingError: An argument is invalid, or `log` cannot be used as a directory.
        MediaError: `source` is neither a live source nor a readable video file.
        BackendUnavailableError: `source` requires GStreamer, and OpenCV was built without it.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | None = None,
        *,
        log: str | os.PathLike[str] | None = None,
        mavlink: str | None = None,
        system_id: int | None = None,
        camera: Camera | None = None,
        canopy_height_m: float = Settings().canopy_height_m,
        detector: Detector | None = None,
        on_result: Callable[[FrameResult], object] | None = None,
        on_notice: Callable[[Notice], object] | None = None,
    ) -> None:
        self._camera = camera or Camera()
        self._on_notice = on_notice
        self._notifier = Notifier(self._dispatch_notice)
        self._telemetry = Telemetry()
        self._stop_requested = threading.Event()
        self._counting_finished = threading.Event()
        self._logged_unix_offset_s = 0.0

        # All arguments are validated before the log file is created.
        settings = Settings(canopy_height_m=canopy_height_m)
        video_source = None if source is None else parse_source(os.fspath(source))
        self._connection: MavlinkConnection | None = None
        if mavlink is not None:
            self._connection = MavlinkConnection(
                mavlink, system_id, self._telemetry, lambda: self.status, self._notifier
            )
        with ExitStack() as resources:
            detector = detector or resources.enter_context(Detector())
            self._log_writer = None if log is None else FlightLogWriter(Path(log), self._notifier)
            self._owned_resources = resources.pop_all()
        if self._log_writer:
            self._log_writer.add_configuration(detector, self._camera, canopy_height_m)

        self._start_s = time.monotonic()
        self._build_stages(video_source, detector, settings, on_result)
        self._threads = ThreadGroup(on_error=self._request_stop)
        self._start_threads()

    @property
    def log_path(self) -> Path | None:
        """The path of the flight log, or None if no log was created."""
        return self._log_writer.path if self._log_writer else None

    @property
    def status(self) -> Status:
        """The current count, frame statistics and aircraft position."""
        now_s = time.monotonic()
        corrupt_frame_count = self._capture_stage.corrupt_frame_count if self._capture_stage else 0
        return Status(
            time_s=now_s - self._start_s,
            count=self._counting_stage.tassel_count,
            frames=self._detection_stage.frame_count,
            dropped=self._captured_frames.dropped_count + corrupt_frame_count,
            fps=self._detection_stage.fps,
            lon_lat_deg=self._telemetry.interpolate_pose(now_s, self._camera).lon_lat_deg,
            is_logging=self._log_writer is not None and self._log_writer.is_logging,
        )

    def push(
        self, image_bgr: UInt8Array, *, captured_s: float | None = None, pose: Pose | None = None
    ) -> None:
        """Queue a frame for detection without blocking. It replaces any unprocessed frame.

        Args:
            image_bgr: A (height, width, 3) uint8 array. It is copied, so its buffer can be reused.
            captured_s: The capture time on the `time.monotonic` clock, within 5 s of the current
                time. The default is the current time minus `Camera.delay_s` or its estimate.
            pose: The camera's pose, which overrides MAVLink telemetry. Its `height_m` is above
                the ground.

        Raises:
            SettingError: The flight has a `source`, or `captured_s` or `pose.time` is invalid.
            MediaError: `image_bgr` has an unsupported shape or dtype.
            TasselError: The flight has ended.
        """
        now_s = time.monotonic()
        if self._capture_stage:
            raise SettingError(
                "push() requires a Flight whose source is None.", parameters=["source"]
            )
        if self._stop_requested.is_set():
            self._threads.raise_pending_error()
            raise TasselError("Cannot push a frame, because the flight has ended.")
        if captured_s is not None and not abs(now_s - captured_s) <= MAX_DELAY_S:
            raise SettingError(
                f"captured_s must be within {MAX_DELAY_S} s of time.monotonic(), got {captured_s}.",
                parameters=["captured_s"],
            )
        image = ImagePyramid.from_array(image_bgr, "image_bgr", is_video_frame=True, copy=True)
        if pose is not None:
            pose = self._camera.normalize_pose(pose)
        if captured_s is None:
            frame = CapturedFrame.from_arrival(image, now_s, self._camera.delay_s, pose)
        else:
            frame = CapturedFrame(image, float(captured_s), pose)
        self._captured_frames.put(frame)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Block until the flight ends: on `close`, on an exception, or at the end of a video file.

        Args:
            timeout_s: The maximum time to block. If None, there is no timeout.

        Returns:
            True if the flight has ended, or False if the timeout expired.
        """
        has_ended = self._counting_finished.wait(timeout_s)
        if has_ended:
            self._threads.raise_pending_error()
        return has_ended

    def close(self) -> None:
        """Process the queued frames, close the log and stop the threads.

        A blocked camera, port or disk delays this by less than 3 s. When called from a callback,
        this method only requests the stop, and does not wait for it.
        """
        self._request_stop()
        if self._threads.has_current_thread():
            return
        self._threads.join()
        if self._log_writer:
            self._log_writer.abort_if_open()
        self._owned_resources.close()
        self._threads.raise_pending_error()

    def __enter__(self) -> "Flight":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build_stages(
        self,
        video_source: VideoSource | None,
        detector: Detector,
        settings: Settings,
        on_result: Callable[[FrameResult], object] | None,
    ) -> None:
        self._captured_frames = DropOldestQueue[CapturedFrame](max_size=1)
        self._detected_frames = DropOldestQueue[DetectedFrame](_DETECTED_QUEUE_SIZE)
        pose_provider = PoseProvider(self._telemetry, self._camera, self._notifier)
        health_monitor = HealthMonitor(self._notifier)
        self._capture_stage: CaptureStage | None = None
        if video_source:
            self._capture_stage = CaptureStage(
                video_source,
                output_queue=self._captured_frames,
                delay_s=self._camera.delay_s,
                is_video_frozen=health_monitor.is_video_frozen,
                notifier=self._notifier,
            )
        self._detection_stage = DetectionStage(
            detector,
            input_queue=self._captured_frames,
            output_queue=self._detected_frames,
            settings=settings,
            pose_provider=pose_provider,
            get_height_offset_m=lambda: self._counting_stage.height_offset_m,
            on_result=on_result,
            on_processed=health_monitor.check_frame,
        )
        self._counting_stage = CountingStage(
            input_queue=self._detected_frames,
            settings=settings,
            pose_provider=pose_provider,
            start_s=self._start_s,
            on_tracked=health_monitor.record_tracking_result,
            on_counted=self._log_writer.add_view if self._log_writer else None,
        )

    def _start_threads(self) -> None:
        """Start the threads, consumers first.

        Each stage stops the next when it exits, so every detected frame is counted and logged.
        """
        if self._log_writer:
            self._threads.start_thread(
                "log",
                partial(
                    self._log_writer.run,
                    before_commit=partial(self._log_status, self._log_writer),
                    stop_event=self._counting_finished,
                ),
                join_timeout_s=_JOIN_TIMEOUT_S,
            )
        if self._connection:
            self._threads.start_thread(
                "mavlink",
                partial(self._connection.run, self._counting_finished),
                join_timeout_s=_JOIN_TIMEOUT_S,
            )
            self._connection.wait_for_open_attempt(_MAVLINK_OPEN_TIMEOUT_S)
        self._threads.start_thread("count", self._counting_stage.run, on_exit=self._finish_counting)
        self._threads.start_thread(
            "detect", self._detection_stage.run, on_exit=self._detected_frames.close
        )
        if self._capture_stage:
            self._threads.start_thread(
                "capture",
                partial(self._capture_stage.run, self._stop_requested),
                on_exit=self._request_stop,
                join_timeout_s=_JOIN_TIMEOUT_S,
            )

    def _request_stop(self) -> None:
        self._stop_requested.set()
        self._captured_frames.close()

    def _finish_counting(self) -> None:
        self._detected_frames.close()  # unblocks the detection stage if counting raised
        self._counting_finished.set()

    def _log_status(self, log_writer: FlightLogWriter) -> None:
        log_writer.add_status(self.status)
        # An autopilot's clock can be wrong by days until GPS sets it, so corrections are logged.
        unix_offset_s = self._telemetry.unix_offset_s
        if unix_offset_s and abs(unix_offset_s - self._logged_unix_offset_s) > 1:
            self._logged_unix_offset_s = unix_offset_s
            log_writer.add_start_time(unix_offset_s + self._start_s)

    def _dispatch_notice(self, notice: Notice) -> None:
        if self._log_writer:
            self._log_writer.add_notice(time.monotonic() - self._start_s, notice)
        if self._connection:
            self._connection.queue_notice(notice)
        if self._on_notice is not None:
            self._on_notice(notice)
