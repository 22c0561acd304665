"""Listing the images and label files of a dataset, and the splits that contain each image."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tassel_edge.datasets.labels.annotations import ImageAnnotations
from tassel_edge.datasets.labels.data_yaml import (
    CONFIG_SUFFIXES,
    DatasetConfig,
    find_config_file,
    read_class_names,
)
from tassel_edge.datasets.labels.file_names import (
    IMAGE_DIRECTORY_NAMES,
    LABEL_DIRECTORY_NAMES,
    Split,
    find_images,
    get_image_stem,
    is_dataset_subdirectory,
    normalize_name,
    parse_path,
    parse_split_name,
)
from tassel_edge.datasets.labels.parsing import read_lines
from tassel_edge.errors import DatasetError
from tassel_edge.media.discovery import find_files

_LABEL_SUFFIXES = frozenset({".txt", ".json", ".xml", ".csv", ".tsv"})


@dataclass(frozen=True, slots=True)
class DatasetLayout:
    """The files of a dataset, before any label file is parsed.

    Attributes:
        root: The directory that contains the images or the configuration file.
        splits_by_image: Every image, with the splits that its directory or a list assigns.
        label_files: The files that can contain labels.
        config: The configuration file, if it defines the splits.
        has_explicit_labels: Whether the dataset path is a label file or a label directory. Images
            that those labels do not cover are then not in the dataset.
        has_explicit_config: Whether the dataset path is the configuration file.
    """

    root: Path
    splits_by_image: dict[Path, set[str]]
    label_files: list[Path]
    config: DatasetConfig | None = None
    has_explicit_labels: bool = False
    has_explicit_config: bool = False

    def infer_splits(self, annotations: ImageAnnotations) -> set[str]:
        """Return the split in a label path such as labels/val/a.txt or instances_val.json."""
        if self.config:
            return set()
        if annotations.is_sidecar:
            return _parse_splits(annotations.label_path.parent, self.root)
        return _parse_splits(annotations.label_path.with_suffix(""), self.root)

    def find_class_names(self, label_directory: Path) -> tuple[str, ...]:
        """Return the class names for YOLO files, from `config` or else the nearest class list."""
        if self.config and self.config.class_names:
            return self.config.class_names
        search_directories = [
            *_walk_up_to_root(label_directory),
            *(parent for parent in label_directory.parents if parent.is_relative_to(self.root)),
            *_walk_up_to_root(self.root),
        ]
        for directory in search_directories:
            if class_names := read_class_names(directory):
                return class_names
        return ()


def scan_layout(dataset_path: Path, required_split: Split) -> DatasetLayout:
    """Return the layout of all splits. Only the files of `required_split` must exist."""
    if not dataset_path.exists():
        raise DatasetError("no such file or directory.", path=dataset_path)
    if dataset_path.is_dir():
        config_path = find_config_file(dataset_path)
    elif dataset_path.suffix.lower() in CONFIG_SUFFIXES:
        config_path = dataset_path
    elif dataset_path.is_file() and dataset_path.suffix.lower() not in _LABEL_SUFFIXES - {".txt"}:
        raise DatasetError(
            "expected a dataset directory, a data.yaml file, or a JSON, XML or CSV label file. "
            "Extract an archive first.",
            path=dataset_path,
        )
    else:
        config_path = None

    has_explicit_config = config_path == dataset_path
    if config_path:
        config = DatasetConfig.from_file(config_path)
        if config.entries_by_split:
            return _scan_configured_layout(config, required_split, has_explicit_config)
    return _scan_directory_layout(dataset_path.parent if has_explicit_config else dataset_path)


def _scan_configured_layout(
    config: DatasetConfig, required_split: Split, has_explicit_config: bool
) -> DatasetLayout:
    splits_by_image: dict[Path, set[str]] = {}
    for split in config.entries_by_split:
        # Roboflow declares a test directory even if it did not create one.
        is_required = required_split == split or (required_split == "all" and split != "test")
        for path_or_error in config.resolve_images(split):
            if isinstance(path_or_error, Path):
                splits_by_image.setdefault(path_or_error, set()).add(split)
            elif is_required:
                raise path_or_error

    root = config.path.parent
    label_files: list[Path] = []
    if has_explicit_config and config.path.suffix == ".data":
        # A CVAT export is often extracted over the pseudo-labels that it corrects.
        for export_directory in sorted(root.glob("obj_*_data")):
            label_files += find_files(export_directory, _LABEL_SUFFIXES)
    if not label_files:
        label_files = _find_label_files(root, splits_by_image)
    return DatasetLayout(
        root, splits_by_image, label_files, config, has_explicit_config=has_explicit_config
    )


def _scan_directory_layout(dataset_path: Path) -> DatasetLayout:
    start_directory = dataset_path if dataset_path.is_dir() else dataset_path.parent
    for root in _walk_up_to_root(start_directory):  # annotations/ is a sibling of images/
        image_paths = find_images(root)
        if image_paths:
            break

    has_explicit_labels = root != dataset_path
    if not has_explicit_labels:
        label_files = _find_label_files(root, image_paths)
    elif dataset_path.is_file():
        label_files = [dataset_path]
    else:
        label_files = find_files(dataset_path, _LABEL_SUFFIXES)

    splits_by_stem = _read_split_lists(root)
    splits_by_image = {
        path: _parse_splits(path.parent, root) or splits_by_stem[normalize_name(path.stem)]
        for path in image_paths
    }
    return DatasetLayout(
        root, splits_by_image, label_files, has_explicit_labels=has_explicit_labels
    )


def _walk_up_to_root(directory: Path) -> Iterator[Path]:
    """Yield `directory` and its ancestors, up to the root directory of the dataset."""
    yield directory
    # os.path.abspath does not resolve symbolic links.
    while is_dataset_subdirectory(Path(os.path.abspath(directory)).name):  # noqa: PTH100
        directory = Path(os.path.normpath(directory / ".."))
        yield directory


def _parse_splits(path: Path, root: Path) -> set[str]:
    """Return the split that a component of `path` below `root` names, or an empty set."""
    if not path.is_relative_to(root):
        return set()
    split = parse_split_name(*path.relative_to(root).parts)
    return {split} if split else set()


def _read_split_lists(root: Path) -> defaultdict[str, set[str]]:
    """Return the splits by image stem, from lists such as val.txt in `root` or ImageSets/Main."""
    splits_by_stem: defaultdict[str, set[str]] = defaultdict(set)
    for list_path in (*root.glob("*.txt"), *root.glob("ImageSets/Main/*.txt")):
        if split := parse_split_name(list_path.stem):
            for _, line in read_lines(list_path):
                splits_by_stem[normalize_name(get_image_stem(parse_path(line)))].add(split)
    return splits_by_stem


def _find_label_files(root: Path, image_paths: Iterable[Path]) -> list[Path]:
    """Return the label files under `root`, and those of image directories outside `root`."""
    image_directories = {path.parent for path in image_paths}
    directories = image_directories.union(*map(_find_label_directories, image_directories))
    external_directories = sorted(
        directory
        for directory in directories
        if not directory.resolve().is_relative_to(root.resolve())
    )
    paths_by_real_path = {
        path.parent.resolve() / path.name: path
        for directory in (root, *external_directories)
        for path in find_files(directory, _LABEL_SUFFIXES)
    }
    return list(paths_by_real_path.values())


def _find_label_directories(image_directory: Path) -> Iterator[Path]:
    """Yield the directories whose path has `labels`, or a synonym, instead of `images`."""
    image_directory = image_directory.absolute()
    for ancestor in (image_directory, *image_directory.parents):
        if ancestor.name.lower() not in IMAGE_DIRECTORY_NAMES:
            continue
        for sibling in ancestor.parent.iterdir():
            if sibling.name.lower() in LABEL_DIRECTORY_NAMES:
                label_directory = sibling / image_directory.relative_to(ancestor)
                if label_directory.is_dir():
                    yield label_directory
