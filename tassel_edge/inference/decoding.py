"""Decoding a native model's output tensors into boxes."""

import numpy as np

from tassel_edge.array_types import Float32Array
from tassel_edge.detections import Boxes
from tassel_edge.inference.tiling import Tile, TileSpan

_EDGE_SIGNS = np.array([-1, -1, 1, 1], np.float32)  # left, top, right, bottom


def decode_boxes(
    output: Float32Array, stride: int, class_count: int, tile: Tile, threshold: float
) -> Boxes:
    """Return the boxes of the cells that `tile` owns, in pixels of the tiled region.

    Args:
        output: One tile's output tensor, of shape (anchors * (4 + class_count), rows, columns).
        stride: The side of a cell, in input pixels.
        class_count: The number of class scores per anchor.
        tile: The tile that produced `output`.
        threshold: The minimum score.
    """
    rows = _get_owned_cells(tile.rows, stride)
    columns = _get_owned_cells(tile.columns, stride)
    cells = output.reshape(-1, 4 + class_count, *output.shape[1:])[..., rows, columns]
    is_candidate = cells[:, 4:].max(axis=1) >= threshold
    anchor, row, column = np.unravel_index(np.flatnonzero(is_candidate), is_candidate.shape)
    candidates = cells[anchor, :, row, column]

    # Cell centers are integers, so that a box is bit-identical in any tile that contains it.
    x = column * stride + (tile.columns.owned_start + stride // 2)
    y = row * stride + (tile.rows.owned_start + stride // 2)
    ltrb = np.array([x, y, x, y], np.float32).T + _EDGE_SIGNS * stride * candidates[:, :4]
    class_scores = candidates[:, 4:]
    return Boxes(ltrb, class_scores.max(axis=1), class_scores.argmax(axis=1).astype(np.int32))


def _get_owned_cells(span: TileSpan, stride: int) -> slice:
    # A cell with less than half of its width inside the image counts as padding.
    return slice(
        (span.owned_start - span.start) // stride,
        (span.owned_stop - span.start + stride // 2) // stride,
    )
