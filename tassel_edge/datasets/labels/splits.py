"""Selecting the images of a split. Validation images are never returned as training images."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tassel_edge.datasets.labels import image_warnings
from tassel_edge.datasets.labels.annotations import ImageAnnotations
from tassel_edge.datasets.labels.directory_layout import DatasetLayout
from tassel_edge.datasets.labels.duplicates import find_duplicate_images
from tassel_edge.datasets.labels.file_names import Split, is_dataset_subdirectory, parse_split_name
from tassel_edge.datasets.labels.image_matching import is_colocated
from tassel_edge.datasets.labels.image_warnings import ImagesByWarning
from tassel_edge.errors import DatasetError


class SplitSelection(NamedTuple):
    """The images of one split, the excluded images by warning, and `Dataset.is_unsplit`."""

    image_paths: list[Path]
    images_by_warning: ImagesByWarning
    is_unsplit: bool = False


def select_split(
    dataset_path: Path,
    split: Split,
    layout: DatasetLayout,
    annotations_by_image: Mapping[Path, Sequence[ImageAnnotations]],
) -> SplitSelection:
    """Return the images of `split`. A dataset without splits is returned entirely."""
    splits_by_image = _assign_splits(dataset_path, layout, annotations_by_image)
    available_splits = sorted({name for splits in splits_by_image.values() for name in splits})
    if split == "train" and (
        available_splits == ["val"] or (not available_splits and is_validation_path(dataset_path))
    ):
        raise create_validation_data_error(dataset_path)

    images_by_warning: ImagesByWarning = defaultdict(list)
    is_explicit_split = (
        layout.has_explicit_labels and len(available_splits) == 1 and split != "train"
    )
    if split == "all" or not available_splits or is_explicit_split:
        is_unsplit = not available_splits and not is_validation_path(dataset_path)
        return SplitSelection(list(splits_by_image), images_by_warning, is_unsplit)

    leaked_paths = _find_leaked_training_images(splits_by_image) if split == "train" else set()
    image_paths = []
    for path, splits in splits_by_image.items():
        if path in leaked_paths:
            images_by_warning[image_warnings.SPLIT_OVERLAP].append(path)
        elif split in splits:
            image_paths.append(path)
        elif not splits and path in annotations_by_image:
            images_by_warning[image_warnings.NO_SPLIT].append(path)
    if not image_paths:
        raise _create_empty_split_error(dataset_path, split, available_splits)
    return SplitSelection(image_paths, images_by_warning)


def is_validation_path(path: Path) -> bool:
    """Return whether `path` is in the val directory of a dataset.

    `test` is not checked, because it is a common name for unrelated directories.
    """
    directory = path.resolve() if path.is_dir() else path.resolve().parent
    names = directory.parts[::-1]
    root_index = next(
        (index for index, name in enumerate(names) if not is_dataset_subdirectory(name)), 0
    )
    return parse_split_name(*names[:root_index]) == "val"


def create_validation_data_error(path: Path) -> DatasetError:
    """Return the error for an attempt to train or calibrate on the validation data at `path`."""
    return DatasetError(
        "this is validation data, which cannot be used for training or calibration.", path=path
    )


def format_split_command(dataset_path: Path) -> str:
    """Return the command line that copies the dataset into new splits."""
    return shlex.join(["tassel-data", "split", str(dataset_path), "-o", "split-dataset"])


def _assign_splits(
    dataset_path: Path,
    layout: DatasetLayout,
    annotations_by_image: Mapping[Path, Sequence[ImageAnnotations]],
) -> dict[Path, set[str]]:
    """Return each image of the dataset with its splits, from its path and its label paths."""
    # An explicit directory of sidecar files covers all colocated images, labeled or not.
    covered_directories = set()
    if dataset_path.is_dir():
        covered_directories = {
            path.parent
            for path, candidates in annotations_by_image.items()
            if candidates[0].is_sidecar and is_colocated(path, candidates[0].label_path)
        }
    return {
        path: splits.union(*map(layout.infer_splits, annotations_by_image.get(path, ())))
        for path, splits in layout.splits_by_image.items()
        if not layout.has_explicit_labels
        or path in annotations_by_image
        or path.parent in covered_directories
    }


def _find_leaked_training_images(splits_by_image: Mapping[Path, set[str]]) -> set[Path]:
    training_paths = {path for path, splits in splits_by_image.items() if "train" in splits}
    held_out_paths = {path for path, splits in splits_by_image.items() if splits - {"train"}}
    return find_duplicate_images(training_paths, held_out_paths)


def _create_empty_split_error(
    dataset_path: Path, split: Split, available_splits: Sequence[str]
) -> DatasetError:
    if split in available_splits:
        cause = "every train image is also in val or test, or has a duplicate there"
    else:
        cause = f"the dataset has no {split} split, only {' and '.join(available_splits)}"
    hint = f"Run `{format_split_command(dataset_path)}` and use its output"
    if split != "train":
        hint += f", or set split (--split) to {available_splits[0]}"
    return DatasetError(f"{cause}. {hint}.", path=dataset_path)
