import cv2
import numpy as np
import pytest

from support import compute_recall
from tassel_edge.datasets.render import render_field
from tassel_edge.detections import Boxes, compute_box_sizes
from tassel_export.checkpoint import Checkpoint
from tassel_export.training.data.pseudo_labels import fuse_views, generate_pseudo_labels


def build_boxes(*rows):
    """Return `Boxes` for rows of left, top, right, bottom and score."""
    values = np.float32(rows).reshape(-1, 5)
    return Boxes(values[:, :4], values[:, 4], np.zeros(len(values), np.int32))


def test_fuse_views_averages_matches_and_scores_unmatched_views_as_zero():
    views = [
        build_boxes([0, 0, 40, 40, 2], [100, 0, 140, 40, 2]),
        build_boxes([4, 0, 44, 40, 2]),
        build_boxes([2, 0, 42, 40, 2]),
        build_boxes(),
    ]

    fused = fuse_views(views)

    assert fused.ltrb.tolist() == [[2, 0, 42, 40], [100, 0, 140, 40]]
    assert fused.scores.tolist() == [1.5, 0.5]


def test_pseudo_labels_match_ground_truth_at_student_scale(tmp_path):
    field = render_field(2, size_hw=(400, 560))
    cv2.imwrite(str(tmp_path / "field.png"), field.image_bgr)
    cv2.imwrite(str(tmp_path / "empty.png"), np.full((200, 200, 3), 90, np.uint8))
    paths = sorted(tmp_path.iterdir())

    empty_sample, sample = generate_pseudo_labels([Checkpoint.load()], paths, 40, tmp_path)

    assert empty_sample.is_empty
    assert len(sample.boxes_px) == pytest.approx(len(field.boxes_px), abs=1)
    assert compute_recall(field.boxes_px, sample.boxes_px) > 0.9
    median_size_px = np.median(compute_box_sizes(sample.boxes_px))
    assert median_size_px * sample.scale_factor == pytest.approx(40, rel=0.15)
