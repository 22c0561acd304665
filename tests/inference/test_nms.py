import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tassel_edge.detections import Boxes
from tassel_edge.inference.nms import apply_nms, compute_iou


def create_boxes(ltrb, scores):
    """Return boxes whose class IDs are their indices, so that kept boxes can be identified."""
    return Boxes(np.float32(ltrb), np.float32(scores), np.arange(len(scores), dtype=np.int32))


def run_reference_nms(boxes, max_iou):
    is_overlapping = compute_iou(boxes.ltrb[:, None], boxes.ltrb) > max_iou
    is_suppressed = np.zeros(len(boxes.scores), bool)
    kept_indices = []
    for index in np.argsort(-boxes.scores, kind="stable"):
        if not is_suppressed[index]:
            kept_indices.append(index)
            is_suppressed |= is_overlapping[index]
    return kept_indices


def test_iou_of_half_shifted_squares_is_one_third():
    assert compute_iou(np.float32([0, 0, 2, 2]), np.float32([1, 0, 3, 2])) == pytest.approx(1 / 3)


@given(st.integers(0, 999), st.integers(0, 900), st.floats(0.05, 0.9), st.sampled_from([30, 400]))
def test_nms_matches_reference_implementation(seed, count, max_iou, extent_px):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-extent_px, extent_px, (count, 2))
    ltrb = np.c_[corners, corners + rng.uniform(0, 90, (count, 2))]
    boxes = create_boxes(ltrb, rng.random(count))

    assert apply_nms(boxes, max_iou).class_ids.tolist() == run_reference_nms(boxes, max_iou)


def test_nms_has_no_box_count_limit():
    corners = np.indices((150, 150)).reshape(2, -1).T * 40
    ltrb = np.c_[corners, corners + 30]
    boxes = create_boxes(np.r_[ltrb, ltrb + 2], [0.5] * len(ltrb) + [0.9] * len(ltrb))

    assert np.array_equal(apply_nms(boxes, 0.5).ltrb, ltrb + 2)


def test_nms_preserves_precision_at_large_coordinates():
    # IoUs with the first box are 0.5038 and 0.4963. Their shifts differ by under one FP16 step.
    ltrb = [[8000, 0, 8300, 300], [8099, 0, 8399, 300], [7899, 0, 8199, 300]]

    assert apply_nms(create_boxes(ltrb, [0.9, 0.8, 0.7]), 0.5).class_ids.tolist() == [0, 2]
