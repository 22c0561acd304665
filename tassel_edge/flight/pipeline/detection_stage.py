"""The detection stage, which runs the detector on the newest captured frame."""

import time
from collections import deque
from collections.abc import Callable

from tassel_edge.detections import Detections
from tassel_edge.detector import Detector
from tassel_edge.errors import TooCoarseError
from tassel_edge.field.settings import Settings
from tassel_edge.flight.camera import is_pointing_down
from tassel_edge.flight.events import FrameResult
from tassel_edge.flight.pipeline.drop_oldest_queue import DropOldestQueue
from tassel_edge.flight.pipeline.frames import CapturedFrame, DetectedFrame
from tassel_edge.flight.pipeline.pose_provider import PoseProvider
from tassel_edge.inference.scale_selection import StreamScale
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.pose import Pose

_FPS_WINDOW_S = 2
_MAX_FPS_SAMPLES = 100


class DetectionStage:
    """Detects tassels in the frames of `input_queue`, and puts the results in `output_queue`.

    A frame that is too tilted, or whose ground sample distance (GSD) is too large, has no result.

    Args:
        detector: The detector. This stage does not close it.
        input_queue: The captured frames. `run` returns when it is closed and empty.
        output_queue: The input of the counting stage.
        settings: Converts a pose to a GSD and to a height above the canopy.
        pose_provider: Provides the capture time and the pose of each frame.
        get_height_offset_m: Returns the measured height above the canopy minus the stated one.
        on_result: Called with each result before it is queued.
        on_processed: Called after every frame with its image, its pose, its detections or None,
            and the time at which detection finished.

    Attributes:
        frame_count: The number of frames processed, including those without a result.
    """

    def __init__(
        self,
        detector: Detector,
        *,
        input_queue: DropOldestQueue[CapturedFrame],
        output_queue: DropOldestQueue[DetectedFrame],
        settings: Settings,
        pose_provider: PoseProvider,
        get_height_offset_m: Callable[[], float],
        on_result: Callable[[FrameResult], object] | None,
        on_processed: Callable[[ImagePyramid, Pose, Detections | None, float], object],
    ) -> None:
        self.frame_count = 0
        self._detector = detector
        self._input_queue = input_queue
        self._output_queue = output_queue
        self._settings = settings
        self._pose_provider = pose_provider
        self._get_height_offset_m = get_height_offset_m
        self._on_result = on_result
        self._on_processed = on_processed
        self._stream_scale = StreamScale()
        self._finish_times_s: deque[float] = deque(maxlen=_MAX_FPS_SAMPLES)

    @property
    def fps(self) -> float:
        """The number of frames processed per second, over the last _FPS_WINDOW_S."""
        now_s = time.monotonic()
        times_s = [
            time_s for time_s in self._finish_times_s.copy() if time_s > now_s - _FPS_WINDOW_S
        ]
        if len(times_s) < 2 or now_s <= times_s[0]:
            return 0.0
        return (len(times_s) - 1) / (now_s - times_s[0])

    def run(self) -> None:
        while frame := self._input_queue.get():
            pose = self._pose_provider.get_pose(frame)
            detections = self._detect_tassels(frame.image, pose)
            finish_s = time.monotonic()
            self._finish_times_s.append(finish_s)
            self.frame_count += 1
            if detections is not None:
                self._publish_detections(frame, pose, detections)
            self._on_processed(frame.image, pose, detections, finish_s)

    def _detect_tassels(self, image: ImagePyramid, pose: Pose) -> Detections | None:
        if not is_pointing_down(pose):
            return None
        try:
            return self._detector.detect(
                self._settings.attach_gsd(image, pose), stream_scale=self._stream_scale
            )
        except TooCoarseError:
            return None

    def _publish_detections(self, frame: CapturedFrame, pose: Pose, detections: Detections) -> None:
        if self._on_result is not None:
            canopy_pose = self._settings.resolve_pose(pose, -self._get_height_offset_m())
            captured_s = self._pose_provider.get_capture_time(frame)
            self._on_result(FrameResult(detections, captured_s, canopy_pose))
        self._output_queue.put(DetectedFrame(frame, detections))
        # Backpressure: if counting lags, frames are dropped before inference instead of after it.
        self._output_queue.wait_until_not_full()
