"""Converting unparsed shape parameters to vertices."""

import math
from collections.abc import Sequence
from typing import Any

from tassel_edge.datasets.labels.parsing import parse_number


def pair_coordinates(coordinates: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Return the flat sequence x0, y0, x1, y1, ... as (x, y) pairs."""
    if len(coordinates) % 2:
        raise ValueError(f"expected an even number of coordinates, got {len(coordinates)}")
    return list(zip(coordinates[::2], coordinates[1::2], strict=True))


def compute_rectangle_corners(
    ltwh: Sequence[Any], rotation_deg: Any = 0, pivot: float = 0.5
) -> list[tuple[float, float]]:
    """Return the four corners of a rotated rectangle.

    Args:
        ltwh: The left, top, width and height before rotation.
        rotation_deg: The clockwise rotation.
        pivot: The center of rotation, from 0 (the top-left corner) to 0.5 (the center).
    """
    left, top, width, height = map(parse_number, ltwh)
    if min(width, height) < 0:
        raise ValueError(f"width and height must not be negative, got {width:g} and {height:g}")
    cos, sin = _compute_cos_sin(rotation_deg)
    pivot_x = left + pivot * width
    pivot_y = top + pivot * height
    offsets = [((i - pivot) * width, (j - pivot) * height) for i in (0, 1) for j in (0, 1)]
    return [(pivot_x + dx * cos - dy * sin, pivot_y + dx * sin + dy * cos) for dx, dy in offsets]


def compute_ellipse_bounds(
    center_xy: Sequence[Any], radii_xy: Sequence[Any], rotation_deg: Any = 0
) -> list[tuple[float, float]]:
    """Return the top-left and bottom-right corners of the bounding box of a rotated ellipse."""
    x, y = map(parse_number, center_xy)
    radius_x, radius_y = map(parse_number, radii_xy)
    cos, sin = _compute_cos_sin(rotation_deg)
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return [(x - half_width, y - half_height), (x + half_width, y + half_height)]


def _compute_cos_sin(rotation_deg: Any) -> tuple[float, float]:
    rotation_rad = math.radians(parse_number(rotation_deg or 0))
    return math.cos(rotation_rad), math.sin(rotation_rad)
