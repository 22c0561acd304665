"""Dividing an image into tiles of a shape that a backend supports.

Tiles overlap, and each output cell is owned by exactly one tile. The owned cells form the same
grid as an untiled pass, so a tile boundary neither duplicates nor drops a detection.
"""

import itertools
import math
from typing import NamedTuple

from tassel_edge.backends.base import ShapeRange
from tassel_edge.model_metadata import ModelInfo


class TileSpan(NamedTuple):
    """The extent of a tile along one axis, in pixels of the scaled image.

    Attributes:
        start: The first pixel of the network input.
        size: The length of the network input, including any padding.
        owned_start: The first pixel whose output cell this tile owns.
        owned_stop: The exclusive end of the owned range.
    """

    start: int
    size: int
    owned_start: int
    owned_stop: int


class Tile(NamedTuple):
    """One network input.

    Attributes:
        rows: The vertical extent.
        columns: The horizontal extent.
    """

    rows: TileSpan
    columns: TileSpan


def plan_tiles(size_hw: tuple[int, int], shapes: ShapeRange, info: ModelInfo) -> list[Tile]:
    """Return the fewest equal tiles that cover an image, in row-major order.

    Args:
        size_hw: The size of the scaled image.
        shapes: The input shapes that the backend supports.
        info: The model's metadata, which sets the alignment and the overlap.
    """
    row_spans = _plan_spans(size_hw[0], shapes.min_hw[0], shapes.max_hw[0], info)
    column_spans = _plan_spans(size_hw[1], shapes.min_hw[1], shapes.max_hw[1], info)
    return [Tile(rows, columns) for rows, columns in itertools.product(row_spans, column_spans)]


def split_interval(
    length: int, max_size: int, halo: int, min_size: int = 0
) -> tuple[list[int], int]:
    """Return the starts and the size of the fewest equal segments that cover `range(length)`.

    Args:
        length: The length to cover.
        max_size: The maximum segment size.
        halo: Half of the minimum overlap between adjacent segments.
        min_size: The minimum segment size.
    """
    count = max(1, math.ceil((length - 2 * halo) / (max_size - 2 * halo)))
    size = max(min_size, math.ceil((length + 2 * halo * (count - 1)) / count))
    return [index * (length - size) // max(1, count - 1) for index in range(count)], size


def _plan_spans(
    length_px: int, min_size_px: int, max_size_px: int, info: ModelInfo
) -> list[TileSpan]:
    # Lengths are in units of size_multiple, so that every tile has the same stride alignment.
    unit_px = info.size_multiple
    length = math.ceil(length_px / unit_px)
    min_size = min_size_px // unit_px
    max_size = max_size_px // unit_px
    if length <= max_size:
        return [TileSpan(0, max(length, min_size) * unit_px, 0, length_px)]

    # The exact halo is too costly for a small tile, but every owned object must fit in the tile.
    min_halo = math.ceil(info.object_px / unit_px)
    exact_halo = math.ceil((info.halo_px or max_size_px) / unit_px)
    halo = min(max(min_halo, min(exact_halo, max_size // 8)), (max_size - 1) // 2)
    starts, size = split_interval(length, max_size, halo, min_size)
    boundaries_px = [
        (start + size + next_start) // 2 * unit_px
        for start, next_start in itertools.pairwise(starts)
    ]
    owned_ranges = itertools.pairwise([0, *boundaries_px, length_px])
    return [
        TileSpan(start * unit_px, size * unit_px, *owned_range)
        for start, owned_range in zip(starts, owned_ranges, strict=True)
    ]
