"""Parsing a longitude and a latitude as users type them."""

import re

from tassel_edge.io.number_parsing import normalize_number, parse_number
from tassel_edge.media.pose import validate_position

_NUMBER = r"\d{1,3}(?:[.,]\d+)?"
_ANGLE_PATTERN = re.compile(
    rf"(?P<prefix>[NSEW+-]?) ?(?P<degrees>{_NUMBER}) ?°?"
    rf"(?:(?<=[ °]) ?(?P<minutes>{_NUMBER}) ?['\u2032]?"
    rf"(?:(?<=[ '\u2032]) ?(?P<seconds>{_NUMBER}) ?(?:[\"\u201d]|['\u2032]{{2}})?)?)?"
    r" ?(?P<suffix>[NSEW]?)"
)


def parse_lon_lat(lon_text: str, lat_text: str) -> tuple[float, float] | None:
    """Return (longitude, latitude) in degrees, or None if the texts are not a position.

    Each is in decimal degrees or in degrees, minutes and seconds, with a sign or a hemisphere.
    They are swapped if their hemispheres or their ranges show that the latitude is first.
    """
    first, second = _parse_angle(lon_text), _parse_angle(lat_text)
    if first is None or second is None:
        return None
    for (lon_deg, lon_hemisphere), (lat_deg, lat_hemisphere) in (first, second), (second, first):
        are_axes_valid = lon_hemisphere in {"", "E", "W"} and lat_hemisphere in {"", "N", "S"}
        if are_axes_valid and validate_position(lon_deg, lat_deg):
            return lon_deg, lat_deg
    return None


def _parse_angle(text: str) -> tuple[float, str] | None:
    """Return the signed angle in degrees, and the letter of its hemisphere if it has one."""
    match = _ANGLE_PATTERN.fullmatch(normalize_number(text.replace("º", "°")).upper())
    if not match:
        angle_deg = parse_number(text)
        return None if angle_deg is None else (angle_deg, "")
    degrees, minutes, seconds = (
        float((match[name] or "0").replace(",", ".")) for name in ("degrees", "minutes", "seconds")
    )
    sign = match["prefix"] + match["suffix"]
    if len(sign) > 1 or max(minutes, seconds) >= 60:
        return None
    angle_deg = degrees + minutes / 60 + seconds / 3600
    return -angle_deg if sign in {"-", "S", "W"} else angle_deg, sign.strip("+-")
