"""The orientation of a camera, from the tags of its photo."""

import math

from tassel_edge.media.camera_conventions import AIRCRAFT_YAW_KEY, ANGLE_TAGS, AngleTags
from tassel_edge.media.photo_tags import PhotoTags
from tassel_edge.media.pose import Attitude, validate_angle

# In Pix4D's convention, a negative pitch points backward. Below these limits, the writer has
# probably used DJI's convention, in which it points down.
_MIN_GIMBAL_BODY_PITCH_DEG = -10
_MIN_BODY_PITCH_DEG = -60
_MAX_GIMBAL_PAN_DEG = 30  # of a gimbal that follows the aircraft
_MIN_OBLIQUE_TILT_DEG = 35


def parse_attitude(tags: PhotoTags) -> tuple[Attitude | None, str | None]:
    """Return the attitude of the upright image, and the reason if its tags are not interpretable.

    A photo without orientation tags has neither. If there is a reason, any attitude is assumed.
    """
    for angle_tags in ANGLE_TAGS:
        if angle_tags.key_format.format("Pitch") in tags.xmp:
            attitude, reason = _parse_sensor_attitude(tags, angle_tags)
            if attitude is None:
                return None, reason
            if _is_mirrored_or_transposed(tags):
                # The tilt angle remains valid, so an oblique view can still be rejected.
                is_oblique = attitude.tilt_deg > _MIN_OBLIQUE_TILT_DEG
                return attitude if is_oblique else None, "the image was mirrored or rotated"
            return _rotate_attitude(attitude, tags.header.rotation_deg), reason
    if any("pitch" in key.lower() for key in tags.xmp):
        return None, "the XMP metadata has no camera angles in a supported convention"
    return None, None


def _parse_sensor_attitude(
    tags: PhotoTags, angle_tags: AngleTags
) -> tuple[Attitude | None, str | None]:
    yaw_key, pitch_key, roll_key = map(angle_tags.key_format.format, ("Yaw", "Pitch", "Roll"))
    yaw_deg = _parse_angle(tags, yaw_key)
    pitch_deg = _parse_angle(tags, pitch_key)
    roll_deg = _parse_angle(tags, roll_key) if roll_key in tags.xmp else 0
    if pitch_deg is None or roll_deg is None:
        return None, "the pitch or roll tag is not a valid angle"
    if not angle_tags.is_north_east_down:
        return Attitude.of_gimbal(None, -pitch_deg, roll_deg), None
    if not angle_tags.is_gimbal:
        return _interpret_body_angles(tags, yaw_deg, pitch_deg, roll_deg)

    aircraft_yaw_deg = _parse_angle(tags, AIRCRAFT_YAW_KEY)
    if pitch_deg == roll_deg == yaw_deg == 0:
        # Nadir is assumed, as for any photo without a pitch.
        return Attitude.of_gimbal(aircraft_yaw_deg, -90, 0), "the gimbal angles are all zero"
    is_yaw_placeholder = (
        tags.convention.omits_gimbal_yaw
        and yaw_deg == roll_deg == 0
        and abs(math.remainder(aircraft_yaw_deg or 0, 360)) > _MAX_GIMBAL_PAN_DEG
    )
    if is_yaw_placeholder or yaw_key not in tags.xmp:
        yaw_deg = aircraft_yaw_deg
    return Attitude.of_gimbal(yaw_deg, pitch_deg, roll_deg), None


def _interpret_body_angles(
    tags: PhotoTags, yaw_deg: float | None, pitch_deg: float, roll_deg: float
) -> tuple[Attitude | None, str | None]:
    convention = tags.convention
    pitch_deg = math.remainder(pitch_deg, 360)
    is_gimbal_pitch = convention.has_gimbal and pitch_deg < _MIN_GIMBAL_BODY_PITCH_DEG
    if is_gimbal_pitch or convention.writes_gimbal_pitch:
        return Attitude.of_gimbal(yaw_deg, pitch_deg, roll_deg), None
    if pitch_deg < _MIN_BODY_PITCH_DEG:
        return None, "the pitch tag can mean either downward or backward"
    return Attitude.of_body(yaw_deg, pitch_deg, convention.roll_sign * roll_deg), None


def _parse_angle(tags: PhotoTags, key: str) -> float | None:
    return validate_angle(tags.parse_number(key))


def _is_mirrored_or_transposed(tags: PhotoTags) -> bool:
    """Return whether the image is mirrored, or an editor rotated its pixels by 90 degrees."""
    if tags.header.orientation != 1:
        return tags.header.is_mirrored
    height, width = tags.header.size_hw
    recorded_width, recorded_height = tags.parse_recorded_size_wh()
    return height > 1.1 * width and math.isclose(
        height / width, recorded_width / recorded_height, rel_tol=0.01
    )


def _rotate_attitude(attitude: Attitude, rotation_deg: int) -> Attitude:
    """Return the attitude of an image after a clockwise rotation by `rotation_deg`."""
    down_xy = complex(*attitude.down[:2]) * 1j ** (rotation_deg // 90)
    heading_deg = None if attitude.heading_deg is None else attitude.heading_deg - rotation_deg
    return Attitude((down_xy.real, down_xy.imag, attitude.down[2]), heading_deg)
