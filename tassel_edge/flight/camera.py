"""The camera's field of view, mounting and latency."""

import math
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from scipy.spatial.transform import Rotation

from tassel_edge.errors import SettingError
from tassel_edge.field.settings import MAX_TILT_DEG, is_too_tilted
from tassel_edge.media.pose import (
    GPS_ACCURACY_M,
    Attitude,
    Lens,
    Pose,
    validate_height,
    validate_position,
)

Mount = Literal["gimbal", "fixed"]
MAX_DELAY_S = 5
# From the nadir to any image corner. Nearer the horizon, the ground footprint is unbounded.
_MAX_CORNER_ANGLE_DEG = 75
_PARAMETER_RANGES = {
    "fov_deg": (1, 130),
    "tilt_deg": (-MAX_TILT_DEG, MAX_TILT_DEG),
    "turn_deg": (-360, 360),
    "delay_s": (0, MAX_DELAY_S),
}
_ISO_TIME_LENGTH = len("2027-07-15T10:30:00")


@dataclass(frozen=True, slots=True, kw_only=True)
class Camera:
    """A camera and its mounting on the aircraft.

    With `tilt_deg` and `turn_deg` at 0, the camera points at the nadir, and the top of the image
    faces the aircraft's nose.

    Attributes:
        fov_deg: The diagonal field of view, from 1 to 130. If None, the scale is estimated from
            the GPS track, and images are not rectified for tilt.
        mount: "gimbal" stays level and follows the aircraft's yaw. "fixed" also follows its pitch
            and roll.
        tilt_deg: The angle from the nadir toward the top of the image, from -35 to 35.
        turn_deg: The yaw of the top of the image, clockwise from the aircraft's nose, from -360
            to 360.
        delay_s: The latency from exposure until the frame is received, from 0 to 5. If None, it is
            estimated, up to 2 s, by comparing the video's motion with MAVLink telemetry.
    """

    fov_deg: float | None = None
    mount: Mount = "gimbal"
    tilt_deg: float = 0
    turn_deg: float = 0
    delay_s: float | None = None

    def __post_init__(self) -> None:
        if self.mount not in {"gimbal", "fixed"}:
            raise SettingError(
                f"mount must be 'gimbal' or 'fixed', got {self.mount!r}.", parameters=["mount"]
            )
        for name, (minimum, maximum) in _PARAMETER_RANGES.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value <= maximum:
                raise SettingError(
                    f"{name} must be between {minimum} and {maximum}, got {value}.",
                    parameters=[name],
                )

    @property
    def lens(self) -> Lens | None:
        """The pinhole model for `fov_deg`, or None if `fov_deg` is None."""
        return Lens.of_view(self.fov_deg) if self.fov_deg else None

    def normalize_pose(self, pose: Pose) -> Pose:
        """Return `pose` with Python floats, None for placeholder values, and a default lens.

        Args:
            pose: A pose from the calling application. NaN values and the position (0, 0) are
                placeholders. If it has no lens, this camera's `lens` is used.

        Raises:
            SettingError: `pose.time` is not in ISO 8601 format.
        """
        lon_lat_deg = pose.lon_lat_deg
        if lon_lat_deg is not None:
            lon_lat_deg = validate_position(*map(float, lon_lat_deg))
        attitude = pose.attitude
        if attitude and not math.isfinite(sum(attitude.down) + (attitude.heading_deg or 0)):
            attitude = None
        accuracy_m = float(pose.accuracy_m)
        return replace(
            pose,
            time=pose.time and _normalize_time(pose.time),
            lon_lat_deg=lon_lat_deg,
            accuracy_m=accuracy_m if 0 < accuracy_m < math.inf else GPS_ACCURACY_M,
            height_m=None if pose.height_m is None else validate_height(float(pose.height_m)),
            attitude=attitude,
            lens=pose.lens or self.lens,
        )

    def compute_attitude(
        self, yaw_pitch_roll_deg: tuple[float, float, float] | None
    ) -> Attitude | None:
        """Return the camera's attitude for an attitude of the aircraft.

        Args:
            yaw_pitch_roll_deg: The aircraft's Euler angles, or None if they are unknown.

        Returns:
            The attitude. For unknown angles, a gimbal has a tilt but no heading, and the result
            for a fixed mount is None.
        """
        if yaw_pitch_roll_deg is None:
            return Attitude.of_body(None, self.tilt_deg, 0) if self.mount == "gimbal" else None
        if self.mount == "gimbal":
            heading_deg = math.remainder(yaw_pitch_roll_deg[0] + self.turn_deg, 360)
            return Attitude.of_body(heading_deg, self.tilt_deg, 0)
        ned_from_body = Rotation.from_euler("ZYX", yaw_pitch_roll_deg, degrees=True)
        body_from_mount = Rotation.from_euler("ZY", [self.turn_deg, self.tilt_deg], degrees=True)
        ned_from_mount = ned_from_body * body_from_mount
        return Attitude.of_body(*ned_from_mount.as_euler("ZYX", degrees=True).tolist())


def is_pointing_down(pose: Pose) -> bool:
    """Return whether `pose` is within the tilt limits for counting, or its attitude is unknown."""
    if is_too_tilted(pose):
        return False
    if pose.attitude is None or pose.lens is None:
        return True
    half_fov_deg = math.degrees(math.atan(0.5 / pose.lens.focal))
    return pose.attitude.tilt_deg + half_fov_deg < _MAX_CORNER_ANGLE_DEG


def _normalize_time(timestamp: object) -> str:
    """Return `timestamp` in ISO 8601 format, without fractional seconds or a time zone."""
    try:
        return datetime.fromisoformat(str(timestamp)[:_ISO_TIME_LENGTH]).isoformat()
    except ValueError:
        raise SettingError(
            f"pose.time must be in ISO 8601 format, such as 2027-07-15T10:30:00, got {timestamp}.",
            parameters=["pose"],
        ) from None
