"""Comparing label files that annotate the same image.

Datasets often contain both the original and the converted labels. That is valid while they match.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tassel_edge.datasets.labels.annotations import ImageAnnotations
from tassel_edge.datasets.labels.coordinates import normalize_boxes
from tassel_edge.datasets.labels.file_names import normalize_name
from tassel_edge.errors import DatasetError

_COORDINATE_TOLERANCE = 0.005  # a fraction of the image size; converters round to integer pixels


def select_annotations(
    image_path: Path, candidates: Sequence[ImageAnnotations]
) -> ImageAnnotations:
    """Return one of the equivalent `candidates`, preferring one that has class names.

    Raises:
        DatasetError: Two usable candidates differ.
    """
    usable_candidates = [candidate for candidate in candidates if candidate.is_usable]
    selected, *duplicates = sorted(usable_candidates or candidates, key=_has_numeric_labels)
    for duplicate in duplicates:
        if not _is_equivalent(image_path, selected, duplicate):
            raise DatasetError(
                f"the annotations of {image_path.name} conflict with {duplicate.label_path}. "
                "Pass one label file or label directory as the dataset path, or delete the other.",
                path=selected.label_path,
            )
    return selected


def find_conflicting_file(
    image_path: Path, selected: ImageAnnotations, ignored: Sequence[ImageAnnotations]
) -> Path | None:
    """Return the label file of the first entry in `ignored` that differs from `selected`."""
    for annotations in ignored:
        # An error means that the file is for another image, such as the original before resizing.
        with suppress(DatasetError):
            if not _is_equivalent(image_path, selected, annotations):
                return annotations.label_path
    return None


def _has_numeric_labels(annotations: ImageAnnotations) -> bool:
    return any(isinstance(annotation.label, int) for annotation in annotations.objects)


def _is_equivalent(image_path: Path, first: ImageAnnotations, second: ImageAnnotations) -> bool:
    if first.count != second.count or len(first.objects) != len(second.objects):
        return False
    first_names = _get_sorted_class_names(first)
    second_names = _get_sorted_class_names(second)
    if first_names and second_names and first_names != second_names:
        return False
    first_boxes = np.sort(normalize_boxes(image_path, first), axis=0)
    second_boxes = np.sort(normalize_boxes(image_path, second), axis=0)
    return np.allclose(first_boxes, second_boxes, rtol=0, atol=_COORDINATE_TOLERANCE)


def _get_sorted_class_names(annotations: ImageAnnotations) -> list[str]:
    names = (str(annotation.label) for annotation in annotations.objects)
    return sorted(normalize_name(name) for name in names if not name.isdigit())
