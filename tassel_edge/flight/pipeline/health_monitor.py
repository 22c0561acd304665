"""The notices on the topics "count", "image", "height" and "position"."""

import math
from collections.abc import Sequence

from tassel_edge.detections import Detections
from tassel_edge.field.registration.keyframes import FrameDefect
from tassel_edge.flight.camera import is_pointing_down
from tassel_edge.flight.capture.freeze_detector import FreezeDetector
from tassel_edge.flight.events import Notifier
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.pose import Pose

_CHECK_INTERVAL_S = 1
_MIN_DEFECT_DURATION_S = 1  # a shorter run of defective frames is not reported
_QUALITY_DESCRIPTIONS = {  # by warning kind
    "blurred": "blurred image",
    "exposure": "bad exposure",
    "grayscale": "no color",
}


class HealthMonitor:
    """Reports whether frames are being counted, and any condition that reduces the accuracy.

    The detection thread calls `check_frame`, and the counting thread `record_tracking_result`.
    """

    def __init__(self, notifier: Notifier) -> None:
        self._notifier = notifier
        self._freeze_detector = FreezeDetector()
        self._last_check_s = -math.inf
        self._defect_start_s = math.inf
        self._persistent_defect: FrameDefect | None = None
        self._has_reported_height = False
        self._has_reported_quality = False

    def is_video_frozen(self) -> bool:
        return self._freeze_detector.is_frozen

    def record_tracking_result(self, time_s: float, defect: FrameDefect | None) -> None:
        """Record the `defect`, if any, of the frame captured at `time_s`."""
        self._defect_start_s = min(self._defect_start_s, time_s) if defect else math.inf
        is_persistent = time_s - self._defect_start_s > _MIN_DEFECT_DURATION_S
        self._persistent_defect = defect if is_persistent else None

    def check_frame(
        self, image: ImagePyramid, pose: Pose, detections: Detections | None, now_s: float
    ) -> None:
        """Report the state of a processed frame, at most once every _CHECK_INTERVAL_S."""
        if now_s - self._last_check_s < _CHECK_INTERVAL_S:
            return
        self._last_check_s = now_s
        self._freeze_detector.add_sample(image, pose)
        self._report_counting_state(pose, detections)
        if pose.lon_lat_deg:
            self._notifier.report_normal_status("position", "Positions are known.")
        else:
            self._notifier.report_failure(
                "position", "Positions are unknown.", "Counting continues."
            )

    def _report_counting_state(self, pose: Pose, detections: Detections | None) -> None:
        defect = self._persistent_defect  # read once, because the counting thread writes it
        if not is_pointing_down(pose):
            self._notifier.report_failure("count", "Not counting: camera not looking down.")
        elif detections is None:
            self._notifier.report_failure("count", "Not counting: too high to see tassels.")
        elif defect:
            self._notifier.report_failure("count", f"Not counting: the video is {defect}.")
        elif self.is_video_frozen():
            self._notifier.report_failure("count", "Not counting: the video is frozen.")
        else:
            self._notifier.report_normal_status("count", "Counting.")
            warning_kinds = [warning.kind for warning in detections.warnings]
            self._report_image_quality(warning_kinds)
            self._report_height(is_too_high="coarse" in warning_kinds)

    def _report_image_quality(self, warning_kinds: Sequence[str]) -> None:
        for kind in warning_kinds:
            if kind in _QUALITY_DESCRIPTIONS:
                self._has_reported_quality = True
                summary = f"Count may be low: {_QUALITY_DESCRIPTIONS[kind]}."
                self._notifier.report_failure("image", summary)
                return
        if self._has_reported_quality:
            self._notifier.report_normal_status("image", "The image is good enough to count.")

    def _report_height(self, *, is_too_high: bool) -> None:
        if is_too_high:
            self._has_reported_height = True
            self._notifier.report_failure("height", "Fly lower, or the count may be low.")
        elif self._has_reported_height:
            self._notifier.report_normal_status("height", "Low enough to count.")
