"""The counting stage, which selects keyframes and adds them to the running count."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from tassel_edge.field.observation import Features, ImageObservation
from tassel_edge.field.registration.keyframes import FrameDefect, Keyframe, KeyframeSelector
from tassel_edge.field.registration.pairwise import RectifiedView
from tassel_edge.field.settings import Settings
from tassel_edge.flight.camera import is_pointing_down
from tassel_edge.flight.odometry.incremental_counter import IncrementalCounter
from tassel_edge.flight.pipeline.drop_oldest_queue import DropOldestQueue
from tassel_edge.flight.pipeline.frames import CapturedFrame, DetectedFrame
from tassel_edge.flight.pipeline.pose_provider import PoseProvider

# These two and the log's commit interval total less than 1 s, the most that a power loss discards.
_MAX_KEYFRAME_DELAY_S = 0.25
_TELEMETRY_TIMEOUT_S = 0.4
_POLL_INTERVAL_S = 0.02


class CountingStage:
    """Counts the unique tassels in the frames of `input_queue`.

    It runs on a separate thread, so that tracking and waiting for telemetry delay no detection.

    Args:
        input_queue: The detected frames. `run` returns when it is closed and empty.
        settings: Converts a height above the ground to a height above the canopy.
        pose_provider: Provides the pose of each keyframe.
        start_s: The `time.monotonic` time from which observations are timed.
        on_tracked: Called after every frame with its capture time, and its defect or None.
        on_counted: Called with each keyframe's observation and features, and the running count.

    Attributes:
        tassel_count: The running count.
    """

    def __init__(
        self,
        *,
        input_queue: DropOldestQueue[DetectedFrame],
        settings: Settings,
        pose_provider: PoseProvider,
        start_s: float,
        on_tracked: Callable[[float, FrameDefect | None], object],
        on_counted: Callable[[ImageObservation, Features | None, int], object] | None,
    ) -> None:
        self.tassel_count = 0
        self._input_queue = input_queue
        self._settings = settings
        self._pose_provider = pose_provider
        self._start_s = start_s
        self._on_tracked = on_tracked
        self._on_counted = on_counted
        self._keyframe_selector = KeyframeSelector[DetectedFrame](_MAX_KEYFRAME_DELAY_S)
        self._incremental_counter = IncrementalCounter()
        self._pending_keyframes: deque[Keyframe[DetectedFrame]] = deque()

    @property
    def height_offset_m(self) -> float:
        """The measured height above the canopy minus the stated one. Any thread can read it."""
        return self._incremental_counter.height_offset_m

    def run(self) -> None:
        pending = self._pending_keyframes
        while not self._input_queue.is_exhausted:
            frame = self._input_queue.get(_POLL_INTERVAL_S if pending else None)
            if frame is not None:
                self._track_frame(frame)
            while pending and not self._is_awaiting_telemetry(pending[0].frame.captured):
                self._count_keyframe(pending.popleft())
        pending.extend(self._keyframe_selector.finish())
        for keyframe in pending:
            self._count_keyframe(keyframe)

    def _track_frame(self, frame: DetectedFrame) -> None:
        pose = self._pose_provider.get_pose(frame.captured)
        previous_tracker = self._keyframe_selector.tracker
        self._pending_keyframes.extend(self._keyframe_selector.push(frame, pose))
        tracker = self._keyframe_selector.tracker
        if tracker and tracker.point.time_s == frame.time_s and frame.captured.has_unknown_delay:
            starts_track = tracker is not previous_tracker
            self._pose_provider.add_track_point(tracker.point, starts_track=starts_track)
        defects = self._keyframe_selector.defects
        self._on_tracked(frame.time_s, defects[-1][1] if defects else None)
        defects.clear()

    def _is_awaiting_telemetry(self, frame: CapturedFrame) -> bool:
        """Return whether to defer `frame`, so that its pose is interpolated, not extrapolated."""
        is_within_timeout = time.monotonic() - frame.time_s < _TELEMETRY_TIMEOUT_S
        return is_within_timeout and self._pose_provider.is_pose_pending(frame)

    def _count_keyframe(self, keyframe: Keyframe[DetectedFrame]) -> None:
        frame = keyframe.frame
        pose = self._pose_provider.get_pose(frame.captured)
        if not is_pointing_down(pose):
            # The detection stage's earlier estimate was within the tilt limits, so keep the frame.
            pose = replace(pose, attitude=None)
        observation = ImageObservation.from_detections(
            "",
            frame.detections,
            frame.image,
            pose=pose,
            time_s=frame.time_s - self._start_s,
            delay=self._pose_provider.get_delay_record(frame.captured),
            previous_from_image=keyframe.previous_from_image,
        )
        view = RectifiedView(observation, self._settings.resolve_pose(pose))
        self._incremental_counter.add(view, keyframe.features)
        self.tassel_count = self._incremental_counter.counter.count
        if self._on_counted is not None:
            self._on_counted(observation, keyframe.features, self.tassel_count)
