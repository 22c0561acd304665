"""Detection and counting metrics against ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from tassel_edge.array_types import Float32Array, Int32Array
from tassel_edge.datasets.labels import LabelKind
from tassel_edge.datasets.labels.formats import coco
from tassel_edge.detections import Boxes, compute_box_centers

AP_MIN_SCORE = 0.01  # the detection threshold that gives a complete precision-recall curve
_MAX_THRESHOLD = 0.99


@dataclass(frozen=True, slots=True, eq=False)
class ImageEvaluation:
    """The ground truth and the predictions of one image.

    Attributes:
        true_boxes_px: The (n, 4) left, top, right and bottom of the labels.
        true_class_ids: The (n,) class IDs of the labels.
        predictions: The detections with scores down to `AP_MIN_SCORE`.
        kind: Whether the labels are boxes, points or only a count.
        unlocated_count: The number of objects that have a count label but no coordinates.
    """

    true_boxes_px: Float32Array
    true_class_ids: Int32Array
    predictions: Boxes
    kind: LabelKind = "boxes"
    unlocated_count: int = 0


@dataclass(frozen=True, slots=True)
class DetectionMetrics:
    """The metrics of a set of images. A metric that is undefined for the labels is None.

    The attribute names are the keys of `tassel-eval --json`.

    Attributes:
        images: The number of images.
        ap50: The COCO average precision at IoU 0.5. It requires box labels.
        ap50_95: The COCO average precision, averaged over IoU 0.5 to 0.95.
        threshold: The minimum score for all of the following metrics.
        precision: The fraction of predictions that match a label. It requires boxes or points.
        recall: The fraction of labels that match a prediction. It requires boxes or points.
        f1: The harmonic mean of `precision` and `recall`.
        true_count: The total number of labeled objects.
        count: The total number of predictions.
        count_error: The signed relative error of the total, `count / true_count - 1`.
        counting_accuracy: The smaller of the two totals divided by the larger. Errors of opposite
            sign cancel between images.
        mre: The mean absolute relative count error per image. Errors do not cancel.
        mre_skipped: The number of images that `mre` excludes because they have no labeled objects.
        count_mae: The mean absolute count error per image.
        count_rmse: The root mean square count error per image.
        count_r2: The coefficient of determination of the counts per image.
    """

    images: int
    ap50: float | None
    ap50_95: float | None
    threshold: float
    precision: float | None
    recall: float | None
    f1: float | None
    true_count: int
    count: int
    count_error: float | None
    counting_accuracy: float | None
    mre: float | None
    mre_skipped: int
    count_mae: float
    count_rmse: float
    count_r2: float | None


def compute_metrics(evaluations: Sequence[ImageEvaluation], threshold: float) -> DetectionMetrics:
    """Return the metrics of a set of images.

    Args:
        evaluations: The labels and predictions of each image.
        threshold: The minimum score of a counted prediction. It does not affect AP.
    """
    true_counts, predicted_counts = count_per_image(evaluations, threshold)
    true_count = int(true_counts.sum())
    count = int(predicted_counts.sum())

    kinds = {evaluation.kind for evaluation in evaluations}
    ap50 = ap50_95 = None
    true_positive_count = 0
    if true_count and kinds == {"boxes"}:
        precisions = compute_precision_curves(evaluations)
        ap50 = float(precisions[0].mean())
        ap50_95 = float(precisions.mean())
        true_positive_count = _count_matched_boxes(evaluations, threshold)
    elif "points" in kinds:
        true_positive_count = sum(
            _count_matched_points(evaluation, threshold) for evaluation in evaluations
        )
    has_coordinates = "count" not in kinds
    has_precision = has_coordinates and count > 0
    has_recall = has_coordinates and true_count > 0

    errors = predicted_counts - true_counts.astype(float)
    has_objects = true_counts > 0
    relative_errors = np.abs(errors[has_objects]) / true_counts[has_objects]
    mean_squared_error = (errors**2).mean()
    true_variance = true_counts.var()
    larger_count = max(count, true_count)
    return DetectionMetrics(
        images=len(evaluations),
        ap50=ap50,
        ap50_95=ap50_95,
        threshold=threshold,
        precision=true_positive_count / count if has_precision else None,
        recall=true_positive_count / true_count if has_recall else None,
        f1=2 * true_positive_count / (count + true_count) if has_recall else None,
        true_count=true_count,
        count=count,
        count_error=count / true_count - 1 if true_count else None,
        counting_accuracy=min(count, true_count) / larger_count if larger_count else None,
        mre=float(relative_errors.mean()) if true_count else None,
        mre_skipped=int((true_counts == 0).sum()),
        count_mae=float(np.abs(errors).mean()),
        count_rmse=float(np.sqrt(mean_squared_error)),
        count_r2=float(1 - mean_squared_error / true_variance) if true_variance else None,
    )


def count_per_image(
    evaluations: Sequence[ImageEvaluation], threshold: float
) -> tuple[Int32Array, Int32Array]:
    """Return the label count of each image, and its count of predictions at `threshold`."""
    true_counts = [
        len(evaluation.true_class_ids) + evaluation.unlocated_count for evaluation in evaluations
    ]
    predicted_counts = [
        len(evaluation.predictions.filter_by_score(threshold).scores) for evaluation in evaluations
    ]
    return np.array(true_counts, np.int32), np.array(predicted_counts, np.int32)


def compute_precision_curves(evaluations: Sequence[ImageEvaluation]) -> Float32Array:
    """Return the (10, 101) precisions at IoU 0.5 to 0.95 and recall 0 to 1.

    They are averaged over the classes that have labels.
    """
    predictions = [evaluation.predictions for evaluation in evaluations]
    precisions = _run_coco_evaluation(evaluations, predictions)["precision"][..., 0, 0]
    has_labels = precisions[0, 0] >= 0
    return np.asarray(precisions[..., has_labels].mean(axis=-1))


def compute_unbiased_threshold(evaluations: Sequence[ImageEvaluation]) -> float:
    """Return the threshold at which the false positive count equals the false negative count."""
    true_count = sum(len(evaluation.true_class_ids) for evaluation in evaluations)
    scores = np.concatenate([evaluation.predictions.scores for evaluation in evaluations])
    if len(scores) <= true_count:
        return AP_MIN_SCORE
    descending_scores = np.sort(scores)[::-1]
    threshold = descending_scores[true_count - 1 : true_count + 1].mean()
    return min(round(float(threshold), 4), _MAX_THRESHOLD)


def _count_matched_boxes(evaluations: Sequence[ImageEvaluation], threshold: float) -> int:
    """Return the number of true positives at IoU 0.5."""
    predictions = [evaluation.predictions.filter_by_score(threshold) for evaluation in evaluations]
    class_recalls = _run_coco_evaluation(evaluations, predictions)["recall"][0, :, 0, 0]
    true_class_ids = np.concatenate([evaluation.true_class_ids for evaluation in evaluations])
    _, class_label_counts = np.unique(true_class_ids, return_counts=True)
    return round(float(class_recalls[class_recalls >= 0] @ class_label_counts))


def _count_matched_points(evaluation: ImageEvaluation, threshold: float) -> int:
    """Return the number of point labels that match a prediction.

    In descending score order, each box matches the unmatched point of its class that is inside it
    and nearest to its center.
    """
    points_px = evaluation.true_boxes_px.reshape(-1, 2, 2).mean(axis=1)
    predictions = evaluation.predictions.filter_by_score(threshold)
    is_matched = np.zeros(len(points_px), bool)
    for index in np.argsort(-predictions.scores):
        box = predictions.ltrb[index]
        is_inside = ((box[:2] <= points_px) & (points_px <= box[2:])).all(axis=1)
        is_same_class = evaluation.true_class_ids == predictions.class_ids[index]
        candidates = np.flatnonzero(is_inside & is_same_class & ~is_matched)
        if len(candidates):
            distances_px = np.linalg.norm(points_px[candidates] - compute_box_centers(box), axis=1)
            is_matched[candidates[distances_px.argmin()]] = True
    return int(is_matched.sum())


def _run_coco_evaluation(
    evaluations: Sequence[ImageEvaluation], predictions: Sequence[Boxes]
) -> dict[str, Any]:
    """Return the COCO precision and recall arrays, without the limit of 100 boxes per image."""
    ground_truth = [
        Boxes(
            evaluation.true_boxes_px,
            np.ones(len(evaluation.true_boxes_px), np.float32),
            evaluation.true_class_ids,
        )
        for evaluation in evaluations
    ]
    evaluator = COCOeval_faster(
        _to_coco(ground_truth), _to_coco(predictions), "bbox", print_function=lambda *_: None
    )
    evaluator.params.maxDets = [max(1, *(len(boxes.scores) for boxes in predictions))]
    evaluator.params.areaRng = [[0, 1e12]]
    evaluator.params.areaRngLbl = ["all"]
    evaluator.evaluate()
    evaluator.accumulate()
    results: dict[str, Any] = evaluator.eval
    return results


def _to_coco(boxes_per_image: Sequence[Boxes]) -> COCO:
    images = [
        coco.CocoImage(coco.convert_to_ltwh(boxes.ltrb), boxes.class_ids, boxes.scores)
        for boxes in boxes_per_image
    ]
    class_ids = sorted({class_id for image in images for class_id in image.class_ids.tolist()})
    return COCO(coco.build_document(images, {class_id: str(class_id) for class_id in class_ids}))
