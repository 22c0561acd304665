"""Offsets of a few metres between positions, without the cost of creating a map projection."""

import math

from tassel_edge.media.pose import METERS_PER_DEGREE

_LonLat = tuple[float, float]


def compute_offset_m(start_deg: _LonLat, end_deg: _LonLat) -> complex:
    """Return the offset between two longitudes and latitudes as east + north * 1j, within 1%."""
    east_deg = math.remainder(end_deg[0] - start_deg[0], 360) * math.cos(math.radians(start_deg[1]))
    return METERS_PER_DEGREE * complex(east_deg, end_deg[1] - start_deg[1])


def apply_offset(start_deg: _LonLat, offset_m: complex) -> _LonLat:
    """Return the longitude and latitude at `offset_m`. This inverts `compute_offset_m`."""
    offset_deg = offset_m / METERS_PER_DEGREE
    lon_deg = start_deg[0] + offset_deg.real / math.cos(math.radians(start_deg[1]))
    return math.remainder(lon_deg, 360), start_deg[1] + offset_deg.imag
