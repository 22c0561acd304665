"""Greedy non-maximum suppression (NMS) with no limit on the box count, in near-linear time."""

import cv2
import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import Float32Array
from tassel_edge.detections import Boxes, compute_box_centers

_IndexArray = NDArray[np.intp]
_MIN_SWEEP_BOX_COUNT = 600  # with fewer boxes, comparing all pairs is faster than a sweep
_SWEEP_CHUNK_SIZE = 8192  # limits the memory of the candidate pairs


def apply_nms(boxes: Boxes, max_iou: float, *, by_class: bool = False) -> Boxes:
    """Return the boxes that no higher-scoring kept box suppresses, sorted by descending score.

    Args:
        boxes: The candidates.
        max_iou: A box is suppressed if its IoU with a kept box exceeds this.
        by_class: Whether only boxes of the same class suppress each other. By default an object
            is counted once, with its highest-scoring class.
    """
    if len(boxes.scores) < _MIN_SWEEP_BOX_COUNT and not by_class:
        ltwh = boxes.ltrb.astype(np.float64)
        ltwh[:, 2:] -= ltwh[:, :2]
        kept_indices = cv2.dnn.NMSBoxes(ltwh.tolist(), boxes.scores.tolist(), 0, max_iou)
        return boxes.take(np.asarray(kept_indices, np.intp))
    boxes = boxes.take(np.argsort(-boxes.scores, kind="stable"))
    if len(boxes.scores) < 2:
        return boxes
    # The indices of the higher-scoring and the lower-scoring box of each pair.
    higher, lower = _find_overlapping_pairs(boxes.ltrb, max_iou)
    if by_class:
        is_same_class = boxes.class_ids[higher] == boxes.class_ids[lower]
        higher = higher[is_same_class]
        lower = lower[is_same_class]
    is_kept = np.ones(len(boxes.scores), bool)
    while len(higher):
        # A box with no remaining suppressor is final, and suppresses the boxes that it overlaps.
        has_suppressor = np.zeros_like(is_kept)
        has_suppressor[lower] = True
        is_kept[lower[~has_suppressor[higher]]] = False
        is_unresolved = is_kept[higher] & is_kept[lower]
        higher = higher[is_unresolved]
        lower = lower[is_unresolved]
    return boxes.take(is_kept)


def compute_iou(a: Float32Array, b: Float32Array) -> Float32Array:
    """Return the intersection over union of (..., 4) left, top, right, bottom boxes.

    The leading dimensions of `a` and `b` are broadcast.
    """
    a_left, a_top, a_right, a_bottom = np.moveaxis(a, -1, 0)
    b_left, b_top, b_right, b_bottom = np.moveaxis(b, -1, 0)
    width = np.maximum(np.minimum(a_right, b_right) - np.maximum(a_left, b_left), 0)
    height = np.maximum(np.minimum(a_bottom, b_bottom) - np.maximum(a_top, b_top), 0)
    intersection = width * height
    area_sum = (a_right - a_left) * (a_bottom - a_top) + (b_right - b_left) * (b_bottom - b_top)
    iou: Float32Array = intersection / np.maximum(area_sum - intersection, 1e-9)
    return iou


def _find_overlapping_pairs(ltrb: Float32Array, max_iou: float) -> tuple[_IndexArray, _IndexArray]:
    """Return the smaller and the larger index of each pair whose IoU exceeds `max_iou`.

    Candidate pairs come from a sweep along horizontal bands.
    """
    # The centers of such a pair are less than this distance apart on both axes.
    radius = max(0, 1 - max_iou) * float((ltrb[:, 2:] - ltrb[:, :2]).max()) + 1
    x, y = compute_box_centers(ltrb).T / radius
    band_length = np.ptp(x) + 3
    positions = np.floor(y) * band_length + x  # a 1D coordinate along the concatenated bands
    order = np.argsort(positions)
    positions = positions[order]
    ltrb = ltrb[order]

    pair_chunks = []
    for chunk_start in range(0, len(positions), _SWEEP_CHUNK_SIZE):
        indices = np.arange(chunk_start, min(chunk_start + _SWEEP_CHUNK_SIZE, len(positions)))
        # A box's candidates are within `radius`: after it in its band, or in the next band.
        in_same_band = positions[indices]
        in_next_band = in_same_band + band_length
        starts = np.concatenate([indices + 1, positions.searchsorted(in_next_band - 1)])
        counts = positions.searchsorted(np.concatenate([in_same_band, in_next_band]) + 1) - starts
        first = np.tile(indices, 2).repeat(counts)
        second = np.arange(len(first)) + (starts - counts.cumsum() + counts).repeat(counts)
        is_overlapping = compute_iou(ltrb.take(first, axis=0), ltrb.take(second, axis=0)) > max_iou
        pair_chunks.append(order[np.stack([first[is_overlapping], second[is_overlapping]])])
    pairs = np.concatenate(pair_chunks, axis=1)
    return pairs.min(axis=0), pairs.max(axis=0)
