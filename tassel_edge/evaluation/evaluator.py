"""Evaluating a model on a labeled dataset, through the public `Detector` API."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tassel_edge.datasets.labels import Dataset, LabeledImage
from tassel_edge.detections import Boxes, Detections
from tassel_edge.detector import Detector
from tassel_edge.errors import SettingError
from tassel_edge.evaluation.metrics import (
    AP_MIN_SCORE,
    DetectionMetrics,
    ImageEvaluation,
    compute_metrics,
)


@dataclass(frozen=True, slots=True)
class Evaluation:
    """The metrics of a detector on a dataset.

    Attributes:
        overall: The metrics of all images.
        by_density: The metrics of each quartile of labels per image, by range, such as "10-24".
        by_subset: The metrics of each subset, by name.
        image_evaluations: The labels and predictions of each image, in dataset order.
    """

    overall: DetectionMetrics
    by_density: dict[str, DetectionMetrics]
    by_subset: dict[str, DetectionMetrics]
    image_evaluations: list[ImageEvaluation]


def evaluate_detector(
    detector: Detector,
    dataset: Dataset,
    subsets: Mapping[str, str] | None = None,
    on_progress: Callable[[float], object] = lambda _: None,
) -> Evaluation:
    """Compute the average precision (AP) and the counting error of `detector` on `dataset`.

    AP uses every score down to `AP_MIN_SCORE`. Counts equal those of `detector.detect`.

    Args:
        detector: The detector to evaluate.
        dataset: The labeled images. Their classes are matched to the detector's by name.
        subsets: A glob pattern for each named subset, such as a growth stage. A pattern is matched
            against the end of each image path.
        on_progress: Called after each image with the completed fraction, from 0 to 1.

    Raises:
        SettingError: A pattern in `subsets` matches no image.
        DatasetError: A label has a class that the detector does not have.
    """
    indices_by_subset = {
        name: _find_matching_indices(dataset, pattern) for name, pattern in (subsets or {}).items()
    }
    dataset = dataset.map_classes(detector.class_names)
    results = detector.stream(
        (image.path for image in dataset.images), threshold=min(AP_MIN_SCORE, detector.threshold)
    )
    evaluations = []
    for image, detections in zip(dataset.images, results, strict=True):
        evaluations.append(_create_image_evaluation(image, detections))
        on_progress(len(evaluations) / len(dataset.images))

    threshold = detector.threshold
    return Evaluation(
        overall=compute_metrics(evaluations, threshold),
        by_density=_compute_group_metrics(evaluations, _group_by_density(dataset), threshold),
        by_subset=_compute_group_metrics(evaluations, indices_by_subset, threshold),
        image_evaluations=evaluations,
    )


def _create_image_evaluation(image: LabeledImage, detections: Detections) -> ImageEvaluation:
    return ImageEvaluation(
        true_boxes_px=image.get_boxes_px(detections.size_hw),
        true_class_ids=image.class_ids,
        predictions=Boxes(detections.boxes_px, detections.scores, detections.class_ids),
        kind=image.kind,
        unlocated_count=image.unlocated_count,
    )


def _compute_group_metrics(
    evaluations: Sequence[ImageEvaluation],
    indices_by_group: Mapping[str, Sequence[int]],
    threshold: float,
) -> dict[str, DetectionMetrics]:
    return {
        name: compute_metrics([evaluations[index] for index in indices], threshold)
        for name, indices in indices_by_group.items()
    }


def _find_matching_indices(dataset: Dataset, pattern: str) -> list[int]:
    indices = [
        index for index, image in enumerate(dataset.images) if pattern and image.path.match(pattern)
    ]
    if not indices:
        raise SettingError(
            f"The pattern '{pattern}' in subsets (--subset) matches no image. "
            f"The first image is named {dataset.images[0].path.name}."
        )
    return indices


def _group_by_density(dataset: Dataset) -> dict[str, list[int]]:
    """Return the image indices of each quartile of label count, as in the Tassel-YOLO paper.

    Images with equal counts are always in one group, so there can be fewer than four groups.
    """
    counts = np.array([image.count for image in dataset.images])
    quartiles = np.quantile(counts, [0.25, 0.5, 0.75]).searchsorted(counts)
    indices_by_range = {}
    for quartile in np.unique(quartiles):
        indices = np.flatnonzero(quartiles == quartile)
        indices_by_range[f"{counts[indices].min()}-{counts[indices].max()}"] = indices.tolist()
    return indices_by_range
