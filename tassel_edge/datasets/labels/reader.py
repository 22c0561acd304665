"""Reading one split of a dataset, with a warning for every excluded image."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tassel_edge.datasets.labels import image_warnings
from tassel_edge.datasets.labels.annotations import ImageAnnotations
from tassel_edge.datasets.labels.class_mapping import assign_class_ids, remove_reserved_labels
from tassel_edge.datasets.labels.conflicts import find_conflicting_file, select_annotations
from tassel_edge.datasets.labels.coordinates import create_labeled_image
from tassel_edge.datasets.labels.dataset import Dataset
from tassel_edge.datasets.labels.directory_layout import scan_layout
from tassel_edge.datasets.labels.discovery import DiscoveredLabels, discover_labels
from tassel_edge.datasets.labels.duplicates import find_duplicate_images
from tassel_edge.datasets.labels.file_names import Split
from tassel_edge.datasets.labels.image_warnings import ImageWarning
from tassel_edge.datasets.labels.splits import (
    SplitSelection,
    create_validation_data_error,
    is_validation_path,
    select_split,
)
from tassel_edge.errors import DatasetError

_LOGGER = logging.getLogger(__name__)

_BACKGROUND_DIRECTORY_PREFIXES = "background", "negative"


def read_dataset(data: Path, split: Split) -> Dataset:
    """Read one split of a dataset in any supported label format.

    Args:
        data: A dataset directory, a data.yaml or obj.data file, a label directory, or a JSON, XML
            or CSV label file.
        split: "train", "val", "test" or "all". A dataset without splits is returned entirely.

    Returns:
        The images and labels of the split. Class IDs are the same for every split.

    Raises:
        DatasetError: A file is missing or malformed, two label files conflict, or the split has
            no usable labels.
    """
    selection, labels = _scan_split(data, split)
    image_paths, images_by_warning, is_unsplit = selection
    if not any(path in labels.annotations_by_image for path in image_paths):
        raise _create_no_labels_error(data, image_paths, labels)
    annotations_by_image = {
        path: remove_reserved_labels(select_annotations(path, candidates))
        for path, candidates in labels.annotations_by_image.items()
    }
    class_names, class_ids_by_label = assign_class_ids(
        data, annotations_by_image.values(), list(labels.class_names)
    )
    complete_directories = _find_completely_labeled_directories(image_paths, annotations_by_image)

    images = []
    for path in image_paths:
        annotations = annotations_by_image.get(path)
        if annotations is None:
            is_usable = path.parent in complete_directories
            warning = image_warnings.ASSUMED_BACKGROUND if is_usable else image_warnings.UNLABELED
            images_by_warning[warning].append(path)
        else:
            is_usable = annotations.is_usable
            for warning in _list_warnings(path, annotations, labels):
                images_by_warning[warning].append(path)
        if is_usable:
            images.append(create_labeled_image(path, annotations, class_ids_by_label))

    warnings = image_warnings.format_image_warnings(images_by_warning)
    if not images:
        raise DatasetError(f"no usable images. {' '.join(warnings)}", path=data)
    if labels.missing_images:
        warnings.append(image_warnings.format_missing_image_warning(labels.missing_images))
    _LOGGER.info("Read %d images from split %s of %s", len(images), split, data)
    return Dataset(images, class_names, warnings, is_unsplit)


def list_images(data: Path, split: Split) -> list[Path]:
    """Return the image paths of one split, including unlabeled images.

    Args:
        data: The dataset path, as for `read_dataset`.
        split: "train", "val", "test" or "all".
    """
    selection, _ = _scan_split(data, split)
    return selection.image_paths


def reject_validation_data(images: Sequence[Path], data: Path | None) -> None:
    """Raise `DatasetError` if an additional training image is validation data.

    Args:
        images: The images to train on in addition to `data`. None can be in a val directory.
        data: The dataset path, if any. No image can be a duplicate of an image in its val split.
    """
    validation_paths: set[Path] = set()
    if images and data:
        with suppress(DatasetError):  # the dataset has no val split
            validation_paths = set(list_images(data, "val")) - set(list_images(data, "train"))
    duplicates = find_duplicate_images(set(images), validation_paths)
    for path in images:
        if is_validation_path(path) or path in duplicates:
            raise create_validation_data_error(path)


def _scan_split(dataset_path: Path, split: Split) -> tuple[SplitSelection, DiscoveredLabels]:
    """Return the images of `split`, and the labels of all splits."""
    layout = scan_layout(dataset_path, split)
    labels = discover_labels(layout)
    if not layout.splits_by_image or (
        layout.has_explicit_labels and not labels.annotations_by_image
    ):
        raise _create_no_labels_error(dataset_path, list(layout.splits_by_image), labels)
    return select_split(dataset_path, split, layout, labels.annotations_by_image), labels


def _list_warnings(
    image_path: Path, annotations: ImageAnnotations, labels: DiscoveredLabels
) -> list[ImageWarning]:
    warnings = []
    if annotations.warning:
        warnings.append(annotations.warning)
    ignored = labels.ignored_by_image.get(image_path, [])
    if conflicting_path := find_conflicting_file(image_path, annotations, ignored):
        warnings.append(image_warnings.create_conflict_warning(image_path, conflicting_path))
    return warnings


def _find_completely_labeled_directories(
    image_paths: Sequence[Path], annotations_by_image: Mapping[Path, ImageAnnotations]
) -> set[Path]:
    """Return the directories in which an image without labels is background, not unlabeled.

    Sidecar formats write no file for an image without objects. Most images of a field contain
    objects, so at least half of the images in the directory must have a sidecar file.
    """
    image_counts = Counter(path.parent for path in image_paths)
    sidecar_counts = Counter(
        path.parent
        for path in image_paths
        if path in annotations_by_image and annotations_by_image[path].is_sidecar
    )
    return {
        directory
        for directory, image_count in image_counts.items()
        if 2 * sidecar_counts[directory] >= image_count
        or directory.name.lower().startswith(_BACKGROUND_DIRECTORY_PREFIXES)
    }


def _create_no_labels_error(
    dataset_path: Path, image_paths: Sequence[Path], labels: DiscoveredLabels
) -> DatasetError:
    if labels.missing_images:
        label_path, image_name = labels.missing_images[0]
        return DatasetError(
            f"the image {image_name} was not found, nor was any other labeled image. "
            "Put the images in the directory of the label file, or in its `images` subdirectory.",
            path=label_path,
        )
    if labels.deferred_error:
        return labels.deferred_error
    if not image_paths:
        return DatasetError("no images found.", path=dataset_path)
    return DatasetError(
        f"no label files found for {image_paths[0].name} or any other image. "
        "The supported formats are YOLO, COCO, Pascal VOC, LabelMe, CVAT, Label Studio and CSV.",
        path=dataset_path,
    )
