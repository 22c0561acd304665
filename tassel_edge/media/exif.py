"""A parser for the camera pose in the EXIF and XMP metadata of a photo."""

import math
from datetime import datetime

from PIL import ExifTags

from tassel_edge.media.camera_conventions import (
    HEIGHT_KEYS,
    LATITUDE_KEYS,
    LONGITUDE_KEYS,
    POSITION_ERROR_KEYS,
)
from tassel_edge.media.photo_attitude import parse_attitude
from tassel_edge.media.photo_lens import parse_lens
from tassel_edge.media.photo_tags import PhotoTags, parse_number, parse_positive_number
from tassel_edge.media.pose import (
    DEFAULT_CANOPY_HEIGHT_M,
    GPS_ACCURACY_M,
    Attitude,
    Pose,
    validate_height,
    validate_position,
)

_GpsTag = ExifTags.GPS
_RTK_FIXED_FLAG = 50
_MIN_RTK_FLOAT_FLAG = 32
_RTK_FIXED_ACCURACY_M = 0.03
_RTK_FLOAT_ACCURACY_M = 0.5
_MAX_RTK_REPORTED_ERROR_M = 0.15  # a smaller reported error implies RTK, even without RtkFlag
_MIN_LASER_RANGE_M = 1  # the shortest range in DJI's specifications
_MAX_LASER_TILT_DEG = 45  # a more oblique beam measures distant terrain


def parse_pose(tags: PhotoTags) -> tuple[Pose, str | None]:
    """Return the camera pose, and the reason if its orientation tags are not interpretable."""
    attitude, unknown_attitude_reason = parse_attitude(tags)
    canopy_distance_m = None if unknown_attitude_reason else _parse_canopy_distance(tags, attitude)
    pose = Pose(
        canopy_distance_m=canopy_distance_m,
        relative_altitude_m=_parse_height(tags, None) if canopy_distance_m else None,
        lon_lat_deg=_parse_position(tags),
        accuracy_m=_estimate_position_accuracy(tags),
        height_m=_parse_height(tags, canopy_distance_m),
        attitude=attitude,
        lens=parse_lens(tags),
        time=_parse_capture_time(tags),
    )
    return pose, unknown_attitude_reason


def _parse_canopy_distance(tags: PhotoTags, attitude: Attitude | None) -> float | None:
    """Return the vertical distance in m to the laser rangefinder's target, or None if invalid."""
    if attitude is None or attitude.tilt_deg > _MAX_LASER_TILT_DEG:
        return None
    range_m = tags.parse_number("dji:LRFTargetDistance")
    if tags.get_text("dji:LRFStatus") in {"", "normal"} and range_m >= _MIN_LASER_RANGE_M:
        return validate_height(range_m * attitude.down[2])
    return None


def _parse_height(tags: PhotoTags, canopy_distance_m: float | None) -> float | None:
    """Return the relative height in m. Absolute altitude is unusable without terrain data."""
    if canopy_distance_m is None:
        return validate_height(tags.parse_positive_number(*HEIGHT_KEYS))
    # The laser measures to the canopy, but a pose's height is above the ground.
    return validate_height(canopy_distance_m + DEFAULT_CANOPY_HEIGHT_M)


def _parse_capture_time(tags: PhotoTags) -> str | None:
    timestamp = str(tags.exif.get(ExifTags.Base.DateTimeOriginal))[:19]
    try:
        return datetime.strptime(timestamp, "%Y:%m:%d %H:%M:%S").isoformat()
    except ValueError:
        return None


def _parse_position(tags: PhotoTags) -> tuple[float, float] | None:
    """Return the position in EXIF, which geotagging software updates, or else that in XMP."""
    gps = tags.gps
    lon_deg = _parse_coordinate(gps.get(_GpsTag.GPSLongitude), gps.get(_GpsTag.GPSLongitudeRef))
    lat_deg = _parse_coordinate(gps.get(_GpsTag.GPSLatitude), gps.get(_GpsTag.GPSLatitudeRef))
    return validate_position(lon_deg, lat_deg) or validate_position(
        tags.parse_number(*LONGITUDE_KEYS), tags.parse_number(*LATITUDE_KEYS)
    )


def _parse_coordinate(components: object, hemisphere: object) -> float:
    """Return EXIF (degrees, minutes, seconds) as signed decimal degrees, or NaN if invalid."""
    if not isinstance(components, tuple) or len(components) != 3:
        return math.nan
    magnitude_deg = sum(parse_number(value) / 60**index for index, value in enumerate(components))
    is_negative = str(hemisphere).upper().startswith(("S", "W"))
    return float(-magnitude_deg if is_negative else magnitude_deg)


def _estimate_position_accuracy(tags: PhotoTags) -> float:
    rtk_flag = tags.parse_number("dji:RtkFlag")
    if _MIN_RTK_FLOAT_FLAG <= rtk_flag <= _RTK_FIXED_FLAG:
        is_fixed = rtk_flag == _RTK_FIXED_FLAG
        minimum_m = _RTK_FIXED_ACCURACY_M if is_fixed else _RTK_FLOAT_ACCURACY_M
        sigma_m = math.hypot(tags.parse_number("dji:RtkStdLon"), tags.parse_number("dji:RtkStdLat"))
        return max(minimum_m, sigma_m) if math.isfinite(sigma_m) else minimum_m

    errors_m = (
        tags.parse_positive_number(*POSITION_ERROR_KEYS),
        parse_positive_number(tags.gps.get(_GpsTag.GPSHPositioningError)),
    )
    reported_error_m = next(filter(math.isfinite, errors_m), GPS_ACCURACY_M)
    if reported_error_m < _MAX_RTK_REPORTED_ERROR_M:
        return max(_RTK_FIXED_ACCURACY_M, reported_error_m)
    # Without RTK, a receiver reports its random error, which excludes its bias.
    return max(GPS_ACCURACY_M, reported_error_m)
