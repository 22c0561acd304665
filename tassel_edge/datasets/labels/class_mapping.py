"""Assigning class IDs that are consistent across all label files of a dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tassel_edge.datasets.labels.annotations import ClassLabel, ImageAnnotations
from tassel_edge.datasets.labels.file_names import normalize_name
from tassel_edge.errors import DatasetError

# LabelMe reserves these labels, and its converters copy them into the other formats.
_RESERVED_LABELS = {"__ignore__", "_background_"}


def remove_reserved_labels(annotations: ImageAnnotations) -> ImageAnnotations:
    """Return `annotations` without the shapes that mark a region instead of an object."""
    objects = [shape for shape in annotations.objects if shape.label not in _RESERVED_LABELS]
    return replace(annotations, objects=objects)


def assign_class_ids(
    dataset_path: Path, all_annotations: Iterable[ImageAnnotations], declared_names: Sequence[str]
) -> tuple[tuple[str, ...], dict[ClassLabel, int]]:
    """Return the class names, and the class ID of each label.

    `declared_names` come first, followed by the other names in sorted order. Names are compared
    after `normalize_name`, so `Tassel` equals `tassel`.
    """
    labels = {
        annotation.label for annotations in all_annotations for annotation in annotations.objects
    }
    numeric_labels = {label for label in labels if isinstance(label, int)}
    used_names = sorted(
        (label for label in labels if isinstance(label, str)),
        key=lambda name: (normalize_name(name), name),
    )
    names_by_key: dict[str, str] = {}
    for name in (*declared_names, *used_names):
        if name not in _RESERVED_LABELS:
            names_by_key.setdefault(normalize_name(name), name)

    numeric_class_count = 1 + max(numeric_labels, default=0)
    is_single_class = numeric_class_count == 1 and len(names_by_key) == 1
    if names_by_key and numeric_labels and not is_single_class:
        raise DatasetError(
            "some labels have a class name, and others have only a class ID.", path=dataset_path
        )

    ids_by_key = {key: class_id for class_id, key in enumerate(names_by_key)}
    class_ids = {
        label: label if isinstance(label, int) else ids_by_key[normalize_name(label)]
        for label in labels
    }
    class_names = tuple(names_by_key.values()) or _get_default_names(numeric_class_count)
    return class_names, class_ids


def _get_default_names(class_count: int) -> tuple[str, ...]:
    if class_count == 1:
        return ("tassel",)
    return tuple(f"class {class_id}" for class_id in range(class_count))
