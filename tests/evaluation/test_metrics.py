import numpy as np
import pytest

from tassel_edge.detections import Boxes
from tassel_edge.evaluation.metrics import (
    ImageEvaluation,
    compute_metrics,
    compute_unbiased_threshold,
)


def create_boxes(grid_indices):
    """Return disjoint 10 px squares, at intervals of 20 px along the x axis."""
    boxes_px = [[20 * index, 0, 20 * index + 10, 10] for index in grid_indices]
    return np.float32(boxes_px).reshape(-1, 4)


def create_predictions(grid_indices, scores, class_id=0):
    class_ids = np.full(len(grid_indices), class_id, np.int32)
    return Boxes(create_boxes(grid_indices), np.float32(scores), class_ids)


def create_evaluation(true_indices, predicted_indices, scores, class_id=0):
    return ImageEvaluation(
        create_boxes(true_indices),
        np.zeros(len(true_indices), np.int32),
        create_predictions(predicted_indices, scores, class_id),
    )


def test_compute_metrics_does_not_limit_boxes_per_image():
    evaluation = create_evaluation(range(500), range(500), np.linspace(0.6, 0.9, 500))

    metrics = compute_metrics([evaluation], 0.5)

    assert (metrics.ap50, metrics.ap50_95, metrics.recall) == pytest.approx((1, 1, 1))


def test_compute_metrics_matches_analytic_values():
    # A true, a false and a true positive: precision is 1 up to recall 1/2 (51 of COCO's 101
    # recall thresholds), and then 2/3.
    evaluations = [
        create_evaluation([0, 1], [0, 9, 1], [0.9, 0.8, 0.7]),
        create_evaluation([], [], []),
    ]

    metrics = compute_metrics(evaluations, 0.5)

    assert metrics.ap50 == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert (metrics.precision, metrics.recall) == pytest.approx((2 / 3, 1))
    assert (metrics.count_error, metrics.count_mae, metrics.count_r2) == (0.5, 0.5, 0.5)
    assert (metrics.f1, metrics.counting_accuracy) == pytest.approx((0.8, 2 / 3))
    assert (metrics.mre, metrics.mre_skipped) == (0.5, 1)
    assert compute_unbiased_threshold(evaluations) == 0.75


@pytest.mark.parametrize(
    "evaluation",
    [
        pytest.param(create_evaluation([0], [], []), id="no-predictions"),
        pytest.param(create_evaluation([0], [0], [0.9], class_id=1), id="wrong-class"),
    ],
)
def test_compute_metrics_returns_zero_without_true_positives(evaluation):
    metrics = compute_metrics([evaluation], 0.5)

    assert (metrics.ap50, metrics.recall) == (0, 0)


def test_compute_metrics_counts_false_positives_without_labels():
    metrics = compute_metrics([create_evaluation([], [3], [0.9])], 0.5)

    assert (metrics.ap50, metrics.count_error, metrics.count) == (None, None, 1)


def test_compute_metrics_matches_at_most_one_point_per_box():
    # Two points are inside the first box, and the third is outside both boxes.
    points_px = np.float32([[4, 4, 4, 4], [6, 6, 6, 6], [15, 5, 15, 5]])
    predictions = create_predictions([0, 1], [0.9, 0.8])
    evaluation = ImageEvaluation(points_px, np.zeros(3, np.int32), predictions, "points")

    metrics = compute_metrics([evaluation], 0.5)

    assert (metrics.ap50, metrics.precision, metrics.recall) == (None, 1 / 2, 1 / 3)
