"""Detecting from telemetry that the camera is stationary."""

import math

from tassel_edge.geometry.local_offsets import compute_offset_m
from tassel_edge.media.pose import Pose

# Within seconds, GPS is far more precise than its stated accuracy.
_MAX_DISPLACEMENT_M = 0.3
_MAX_ROTATION_DEG = 5
_MIN_DURATION_S = 3


class HoverDetector:
    """Finds the intervals in which the position, the height and the heading stay constant.

    Attributes:
        stationary_since_s: The start of the current interval, or infinity if there is none.
    """

    def __init__(self) -> None:
        self.stationary_since_s = math.inf
        self._start_s = math.inf
        self._start_pose = Pose()

    def add_pose(self, time_s: float, pose: Pose) -> None:
        if not _is_same_pose(self._start_pose, pose):
            self._start_s = time_s
            self._start_pose = pose
        is_stationary = time_s - self._start_s >= _MIN_DURATION_S
        self.stationary_since_s = self._start_s if is_stationary else math.inf


def _is_same_pose(first: Pose, second: Pose) -> bool:
    if not first.lon_lat_deg or not second.lon_lat_deg:
        return False
    displacement_m = math.hypot(
        abs(compute_offset_m(first.lon_lat_deg, second.lon_lat_deg)),
        (second.height_m or 0) - (first.height_m or 0),
    )
    first_heading_deg, second_heading_deg = (
        (pose.attitude and pose.attitude.heading_deg) or 0 for pose in (first, second)
    )
    rotation_deg = abs(math.remainder(second_heading_deg - first_heading_deg, 360))
    return displacement_m <= _MAX_DISPLACEMENT_M and rotation_deg <= _MAX_ROTATION_DEG
