"""The statuses, results and notices that a flight reports to the calling application."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tassel_edge.array_types import Float64Array
from tassel_edge.detections import Detections, compute_box_centers
from tassel_edge.geometry.ground_projection import Placement, compute_pose_scaled_rotation
from tassel_edge.geometry.local_projection import LocalProjection
from tassel_edge.geometry.similarity import Similarity2D
from tassel_edge.media.pose import Pose

Topic = Literal["video", "link", "vehicle", "position", "count", "height", "image", "delay", "log"]
_LOGGER = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Status:
    """A snapshot of a flight. The field names are the JSON keys of `tassel-fly --json`.

    Attributes:
        time_s: The time since the flight started.
        count: The running count of unique tassels.
        frames: The number of frames processed.
        dropped: The number of frames that were corrupt, or were replaced by a newer frame.
        fps: The number of frames processed per second, over the last 2 s.
        lon_lat_deg: The aircraft's position from MAVLink, or None if it is unknown.
        is_logging: Whether the flight has a log, and no write to it has failed.
    """

    time_s: float
    count: int
    frames: int
    dropped: int
    fps: float
    lon_lat_deg: tuple[float, float] | None
    is_logging: bool


@dataclass(frozen=True, slots=True)
class FrameResult:
    """The detections in one frame. Consecutive frames contain mostly the same tassels.

    Attributes:
        found: The detections, in image coordinates.
        captured_s: The capture time, on the `time.monotonic` clock.
        pose: The camera's pose: the one passed to `Flight.push`, or an estimate from the telemetry
            received so far. Its `height_m` is above the canopy, not above the ground, and is
            corrected for slopes and the take-off point once the GPS track has measured it.
    """

    found: Detections
    captured_s: float
    pose: Pose

    def lon_lat_deg(self) -> Float64Array | None:
        """Return the (n, 2) longitudes and latitudes of the detections' box centers.

        The result is None if the position, height, heading or field of view is unknown.
        """
        position = self.pose.lon_lat_deg
        if not position:
            return None
        scaled_rotation = compute_pose_scaled_rotation(self.pose)
        if not scaled_rotation:
            return None
        projection = LocalProjection(*position)
        ground_from_rectified = Similarity2D(scaled_rotation, projection.to_ground(position)[0])
        rectification = Placement.from_pose(self.found.size_hw, self.pose)
        placement = rectification.apply_transform(ground_from_rectified)
        return projection.to_lon_lat(placement.to_ground(compute_box_centers(self.found.boxes_px)))


@dataclass(frozen=True, slots=True)
class Notice:
    """A change in the state of one subsystem: a failure, or a return to normal operation.

    Attributes:
        topic: The subsystem: "video", "link", "vehicle", "position", "count", "height", "image",
            "delay" or "log". Branch on this and on `is_fault`.
        message: The text to display. It can change between releases.
        is_fault: True for a failure, and False for normal operation.
        summary: The first sentence of `message`. It fits in a MAVLink STATUSTEXT, except for the
            topic "link", which is not transmitted.
    """

    topic: Topic
    message: str
    is_fault: bool = True
    summary: str = field(default="", kw_only=True, repr=False, compare=False)

    def __str__(self) -> str:
        return self.message


class Notifier:
    """Calls `on_notice` with each notice that differs from the previous one on its topic.

    Callers can therefore report their state repeatedly, from any thread.
    """

    def __init__(self, on_notice: Callable[[Notice], object]) -> None:
        self._on_notice = on_notice
        self._latest_notices: dict[Topic, Notice] = {}
        self._lock = threading.Lock()

    def report_failure(self, topic: Topic, summary: str, detail: str = "") -> None:
        """Report a failure. `summary` is one sentence of at most 41 characters, for STATUSTEXT."""
        message = f"{summary} {detail}" if detail else summary
        self._publish_notice(Notice(topic, message, is_fault=True, summary=summary))

    def report_normal_status(self, topic: Topic, summary: str) -> None:
        """Report normal operation. `summary` has the same limit as in `report_failure`."""
        self._publish_notice(Notice(topic, summary, is_fault=False, summary=summary))

    def _publish_notice(self, notice: Notice) -> None:
        with self._lock:
            if self._latest_notices.get(notice.topic) == notice:
                return
            self._latest_notices[notice.topic] = notice
        _LOGGER.info("Notice on topic %s: %s", notice.topic, notice.message)
        self._on_notice(notice)
