"""The camera poses of a video as a time series, independent of the format that stored them."""

import bisect
import functools
import math
import re
from dataclasses import dataclass, replace
from datetime import datetime

from tassel_edge.media.pose import Attitude, Lens, Pose, validate_angle

# One hour at 60 FPS has 216,000 cues, and a typical cue has a few hundred bytes.
MAX_TELEMETRY_MB = 200
MAX_CUE_COUNT = 1_000_000

_MAX_CUE_AGE_S = 2
_TIMESTAMP_PATTERN = re.compile(r"(\d{4})[-.](\d\d?)[-.](\d\d?) (\d\d?)[:-](\d\d?)[:-](\d\d?)")

# The width of a 4:3 sensor with a full-frame diagonal. Video uses the full sensor width.
_SENSOR_WIDTH_MM = 34.6
_FOCAL_RELATIVE_SIGMA = 0.08  # some video modes crop the sensor further


@dataclass(frozen=True, slots=True)
class Cue:
    """The telemetry in one subtitle or metadata packet.

    Attributes:
        start_s: The start time, relative to the start of the video.
        pose: The camera pose. Its `lens` is None, because that depends on the frame size.
        focal_mm: The 35 mm equivalent focal length.
        absolute_altitude_m: The value of the SRT field `abs_alt`.
        unlabelled_altitude_m: The value of the SRT field `altitude`, whose datum is unspecified.
    """

    start_s: float
    pose: Pose
    focal_mm: float | None = None
    absolute_altitude_m: float | None = None
    unlabelled_altitude_m: float | None = None


@dataclass(frozen=True, slots=True)
class Telemetry:
    """The parsed contents of one SRT file or one track of a video.

    Attributes:
        cues: The cues, sorted by `start_s`.
        warning: The reason that data was discarded, if any was.
    """

    cues: list[Cue]
    warning: str | None = None

    def interpolate_pose(self, time_s: float, size_hw: tuple[int, int]) -> Pose:
        """Return the pose at `time_s`, with the position interpolated linearly between cues.

        If the current cue starts more than 2 s from `time_s`, only the pose's `time` is set.

        Args:
            time_s: The time relative to the start of the video.
            size_hw: The frame height and width, which determine the lens.
        """
        if not self.cues:
            return Pose()
        next_index = bisect.bisect(self.cues, time_s, key=lambda cue: cue.start_s)
        cue = self.cues[max(0, next_index - 1)]
        next_cue = self.cues[min(next_index, len(self.cues) - 1)]
        if abs(time_s - cue.start_s) > _MAX_CUE_AGE_S:
            return Pose(time=cue.pose.time)
        return replace(
            cue.pose,
            lon_lat_deg=_interpolate_position(cue, next_cue, time_s),
            lens=_create_lens(cue.focal_mm, size_hw),
        )


@functools.lru_cache(maxsize=4096)  # a stabilized gimbal repeats the same angles in most frames
def create_gimbal_attitude(
    pitch_deg: float | None, roll_deg: float | None, yaw_deg: float | None
) -> Attitude | None:
    """Return the attitude for DJI's gimbal angles, or None if `pitch_deg` is missing or invalid."""
    pitch_deg, roll_deg, yaw_deg = (
        None if angle_deg is None else validate_angle(angle_deg)
        for angle_deg in (pitch_deg, roll_deg, yaw_deg)
    )
    if pitch_deg is None:
        return None
    return Attitude.of_gimbal(yaw_deg, pitch_deg, roll_deg or 0)


def parse_timestamp(text: str) -> str | None:
    """Return the first date and time in `text` in ISO 8601 format, or None if it is invalid."""
    match = _TIMESTAMP_PATTERN.search(text)
    if match is None:
        return None
    year, month, day, hour, minute, second = map(int, match.groups())
    try:
        return datetime(year, month, day, hour, minute, second).isoformat()
    except ValueError:
        return None


def _interpolate_position(cue: Cue, next_cue: Cue, time_s: float) -> tuple[float, float] | None:
    start = cue.pose.lon_lat_deg
    end = next_cue.pose.lon_lat_deg
    interval_s = next_cue.start_s - cue.start_s
    if start is None or end is None or interval_s <= 0:
        return start
    fraction = (time_s - cue.start_s) / interval_s
    east_deg = (end[0] - start[0] + 180) % 360 - 180  # wraps at the antimeridian
    north_deg = end[1] - start[1]
    return start[0] + fraction * east_deg, start[1] + fraction * north_deg


def _create_lens(focal_mm: float | None, size_hw: tuple[int, int]) -> Lens | None:
    if focal_mm is None:
        return None
    focal = focal_mm / _SENSOR_WIDTH_MM * max(size_hw) / math.hypot(*size_hw)
    lens = Lens(focal, focal_sigma=_FOCAL_RELATIVE_SIGMA)
    return lens if lens.is_plausible else None
