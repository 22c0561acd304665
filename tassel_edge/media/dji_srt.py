"""A parser for the subtitles in which DJI and Autel aircraft store telemetry."""

import io
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tassel_edge.errors import MediaError
from tassel_edge.io.files import open_input
from tassel_edge.media.pose import (
    GPS_ACCURACY_M,
    METERS_PER_DEGREE,
    Attitude,
    Pose,
    validate_height,
    validate_position,
)
from tassel_edge.media.telemetry import (
    MAX_CUE_COUNT,
    MAX_TELEMETRY_MB,
    Cue,
    Telemetry,
    create_gimbal_attitude,
    parse_timestamp,
)

_NUMBER = r"[-+]?\d{1,9}(?:\.\d{1,20})?(?!\.?\d)"
_TIMING_PATTERN = re.compile(r"^ *(\d{1,4}):(\d\d):(\d\d)[,.](\d{1,3}) *-->.*$", re.MULTILINE)
_GPS_PATTERN = re.compile(
    rf"(GPS|RTK) ?\( *({_NUMBER}) *, *({_NUMBER}) *(?:, *({_NUMBER}|n/a) *([Mm])?)? *\)"
)
_AUTEL_GPS_PATTERN = re.compile(rf"GPS ?\( *([EW]): *({_NUMBER}) *, *([NS]): *({_NUMBER})")
_GIMBAL_PATTERN = re.compile(rf"G\.PRY ?\( *({_NUMBER})\W*, *({_NUMBER})\W*, *({_NUMBER})")
_WHITESPACE_PATTERN = re.compile(r"\s\s+|[^\S ]")
_MAX_CUE_LENGTH = 2000
_MIN_ZOOM_CAMERA_FOCAL_MM = 23.5  # the wide lens of DJI's cameras with a zoom is 24 mm


def read_srt_telemetry(path: Path) -> Telemetry:
    """Parse a DJI SRT file.

    Args:
        path: The SRT file, in UTF-8.

    Raises:
        MediaError: The file is unreadable, contains no cues or exceeds a size limit.
    """
    telemetry = parse_subtitles(_split_subtitles(_read_text(path)), path)
    if not telemetry.cues:
        raise MediaError("the file contains no SRT cues in UTF-8 encoding.", path=path)
    return telemetry


def parse_subtitles(subtitles: Iterable[tuple[float, str]], path: Path) -> Telemetry:
    """Parse DJI subtitles.

    Args:
        subtitles: The start time in seconds and the text of each subtitle.
        path: The file that contains them, for messages.

    Raises:
        MediaError: A subtitle exceeds the length limit.
    """
    cues = []
    warning = None
    for start_s, raw_text in subtitles:
        text = _WHITESPACE_PATTERN.sub(" ", raw_text)
        if len(text) > _MAX_CUE_LENGTH:
            raise MediaError(
                f"the cue at {start_s:.3f} s exceeds the limit of {_MAX_CUE_LENGTH:,} characters.",
                path=path,
            )
        lon_lat_text = _find_position(text)
        if lon_lat_text is None and _GPS_PATTERN.search(text):
            warning = (
                f"{path.name} does not specify whether latitude or longitude is first in "
                "GPS(...), so those positions are ignored."
            )
        cues.append(_parse_cue(start_s, text, lon_lat_text))
    return Telemetry(sorted(cues, key=lambda cue: cue.start_s), warning)


def _split_subtitles(srt_text: str) -> Iterator[tuple[float, str]]:
    # After the preamble, each cue yields the four groups of its timing line, then its text.
    _, *tokens = _TIMING_PATTERN.split(srt_text)
    for index in range(0, len(tokens), 5):
        hours, minutes, seconds, fraction, text = tokens[index : index + 5]
        yield 3600 * int(hours) + 60 * int(minutes) + float(f"{seconds}.{fraction}"), text


def _read_text(path: Path) -> str:
    try:
        with io.TextIOWrapper(open_input(path, MAX_TELEMETRY_MB), "utf-8-sig", "replace") as file:
            text = file.read()
    except OSError as error:
        raise MediaError(f"{error.strerror}.", path=path) from error
    if text.count("-->") > MAX_CUE_COUNT:
        raise MediaError(f"the file exceeds the limit of {MAX_CUE_COUNT:,} cues.", path=path)
    # Power loss can truncate the file inside a number: longitude -93.6 would be parsed as -9.
    last_line = text[text.rfind("\n") + 1 :]
    if last_line.count("[") > last_line.count("]"):
        return text.rstrip("0123456789.")
    return text


def _find_field(name_pattern: str, text: str) -> str | None:
    """Return the text of the number that follows the field name `name_pattern`, if any."""
    match = re.search(rf"(?<![\w.])(?:{name_pattern}) *[: ] *({_NUMBER})", text)
    return match[1] if match else None


def _parse_field(name_pattern: str, text: str) -> float | None:
    number_text = _find_field(name_pattern, text)
    return None if number_text is None else float(number_text)


def _find_position(text: str) -> tuple[str, str] | None:
    """Return the longitude and latitude as text, or None if absent or in an ambiguous order."""
    longitude = _find_field("longt?itude", text)
    latitude = _find_field("latitude", text)
    if longitude and latitude:
        return longitude, latitude

    if match := _AUTEL_GPS_PATTERN.search(text):
        return _apply_hemisphere(match[1], match[2]), _apply_hemisphere(match[3], match[4])

    match = _GPS_PATTERN.search(text)
    if match is None:
        return None
    keyword, first, second, third, meter_suffix = match.groups()
    if abs(float(first)) > 90 or float(first) == float(second):
        return first, second
    # A Matrice writes (latitude, longitude, altitude in m).
    if abs(float(second)) > 90 or meter_suffix:
        return second, first
    # Other models write (longitude, latitude, satellite count).
    has_satellite_count = third is not None and "." not in third
    if keyword == "RTK" or (has_satellite_count and re.search(r"HOME|BAROMETER|, D .*, H ", text)):
        return first, second
    return None


def _apply_hemisphere(hemisphere: str, number_text: str) -> str:
    return "-" + number_text.lstrip("+-") if hemisphere in "WS" else number_text


def _parse_cue(start_s: float, text: str, lon_lat_text: tuple[str, str] | None) -> Cue:
    lon_lat_deg = None
    accuracy_m = GPS_ACCURACY_M
    if lon_lat_text is not None:
        longitude, latitude = map(float, lon_lat_text)
        unit_deg = math.degrees(1) if _is_in_radians(longitude, latitude, text) else 1
        lon_lat_deg = validate_position(longitude * unit_deg, latitude * unit_deg)
        decimal_count = max(len(number.partition(".")[2]) for number in lon_lat_text)
        rounding_error_m = unit_deg * METERS_PER_DEGREE / 10**decimal_count / 3
        accuracy_m = max(GPS_ACCURACY_M, rounding_error_m)
    # `H` is followed by a space. `H:` is the height of the autofocus rectangle.
    height_m = _parse_field("rel_alt|H(?= )|Hb|BAROMETER", text)
    pose = Pose(
        lon_lat_deg=lon_lat_deg,
        accuracy_m=accuracy_m,
        height_m=None if height_m is None else validate_height(height_m),
        attitude=_parse_attitude(text),
        time=parse_timestamp(text),
    )
    return Cue(
        start_s,
        pose,
        focal_mm=_parse_focal_length(text),
        absolute_altitude_m=_parse_field("abs_alt", text),
        unlabelled_altitude_m=_parse_field("altitude", text),
    )


def _is_in_radians(longitude: float, latitude: float, text: str) -> bool:
    """Return whether a position is in radians, as in some firmware that writes `longtitude`.

    Interpreted as degrees, every such position would be in the open sea of the Gulf of Guinea.
    """
    return "longtitude" in text and abs(longitude) <= math.pi and abs(latitude) <= math.pi / 2


def _parse_attitude(text: str) -> Attitude | None:
    if match := _GIMBAL_PATTERN.search(text):
        return create_gimbal_attitude(*map(float, match.groups()))
    return create_gimbal_attitude(
        *(_parse_field(f"gb_{axis}", text) for axis in ("pitch", "roll", "yaw"))
    )


def _parse_focal_length(text: str) -> float | None:
    """Return the 35 mm equivalent focal length, including the digital zoom."""
    focal_mm = _parse_fixed_point_field("focal_len", text, scale=10)
    if focal_mm is None or focal_mm <= 0:
        return None
    zoom_ratio = _parse_fixed_point_field("dzoom_ratio", text, scale=10_000) or 1
    # `focal_len` includes the zoom, unless that would imply a wider lens than the camera has.
    if zoom_ratio > 1 and focal_mm / zoom_ratio < _MIN_ZOOM_CAMERA_FOCAL_MM:
        return focal_mm * zoom_ratio
    return focal_mm


def _parse_fixed_point_field(name: str, text: str, scale: int) -> float | None:
    """Return a field's value. An integer of 100 or more is in units of 1 / `scale`."""
    number_text = _find_field(name, text)
    if number_text is None:
        return None
    value = float(number_text)
    return value / scale if "." not in number_text and value >= 100 else value
