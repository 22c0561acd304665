"""The frames that pass between the pipeline stages."""

from typing import NamedTuple

from tassel_edge.detections import Detections
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.pose import Pose


class CapturedFrame(NamedTuple):
    """The input of the detection stage."""

    image: ImagePyramid
    time_s: float  # the capture time, on the `time.monotonic` clock
    pose: Pose | None = None  # from the calling application; it overrides telemetry
    has_unknown_delay: bool = False  # `time_s` is then the arrival time

    @classmethod
    def from_arrival(
        cls, image: ImagePyramid, arrival_s: float, delay_s: float | None, pose: Pose | None = None
    ) -> "CapturedFrame":
        """Return the frame that arrived `delay_s` after its exposure."""
        return cls(image, arrival_s - (delay_s or 0), pose, delay_s is None and pose is None)


class DetectedFrame(NamedTuple):
    """The input of the counting stage."""

    captured: CapturedFrame
    detections: Detections

    @property
    def image(self) -> ImagePyramid:
        return self.captured.image

    @property
    def time_s(self) -> float:
        return self.captured.time_s
