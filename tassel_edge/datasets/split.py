"""Splitting a dataset by source photo or video, so that no data leaks between splits."""

import random
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from tassel_edge.datasets.labels import LabeledImage, read_dataset
from tassel_edge.datasets.labels.formats import yolo
from tassel_edge.datasets.labels.image_matching import UPLOAD_PREFIX_PATTERN
from tassel_edge.errors import DatasetError, SettingError, WarningMessage
from tassel_edge.formatting import format_count
from tassel_edge.io.csv_table import write_csv
from tassel_edge.io.output_directory import OutputDirectory
from tassel_edge.io.output_transaction import stage_dataset
from tassel_edge.io.unique_names import UniqueNameAllocator

# Suffixes that tools append to a source's stem: a frame number, a tile offset, a Roboflow hash.
_DERIVED_SUFFIX_PATTERN = re.compile(
    r"([_-](f|frame)[_-]?\d+|_x\d+_y\d+|_(jpe?g|png|mp4|mov)(-\d+)?(_jpg)?\.rf\.\w+)+(-\d+)?$",
    re.IGNORECASE,
)


def split_dataset(
    data: Path,
    output_directory: Path,
    *,
    val: float = 0.2,
    test: float = 0,
    source: str | None = None,
    seed: int = 0,
) -> tuple[dict[str, int], Sequence[WarningMessage]]:
    """Copy a labeled dataset into new splits in YOLO format, keeping each source in one split.

    Args:
        data: The dataset path, as for `read_dataset`. Its existing splits are merged.
        output_directory: A new or empty directory.
        val: The target fraction of images in the val split.
        test: The target fraction of images in the test split.
        source: A regular expression whose match in an image path identifies the source. By
            default, the source is the file stem without a frame number, tile offset or hash.
        seed: The seed for shuffling the sources.

    Returns:
        The image count of each split, and the warnings from reading the dataset.
    """
    if not (val > 0 and test >= 0 and val + test < 1):
        raise SettingError(
            "val must be above 0, test must be at least 0, and their sum must be less than 1, "
            f"got {val} and {test}.",
            parameters=["val", "test"],
        )
    OutputDirectory(output_directory).require_empty()
    dataset = read_dataset(data, "all")

    groups = _group_by_source(dataset.images, source)
    fractions_by_split = {"train": 1 - val - test, "val": val, "test": test}
    fractions_by_split = {
        split: fraction for split, fraction in fractions_by_split.items() if fraction
    }
    if len(groups) < len(fractions_by_split):
        raise DatasetError(
            f"cannot create {len(fractions_by_split)} splits from "
            f"{format_count(len(groups), 'source')} without leaking data between them.",
            path=data,
        )
    images_by_split = _assign_groups(groups, fractions_by_split, seed)

    is_count_only = any(image.kind == "count" for image in dataset.images)
    config: dict[str, object] = {split: f"{split}/images" for split in images_by_split}
    config["names"] = dict(enumerate(dataset.class_names))
    with stage_dataset(output_directory) as staging_directory:
        for split, images in images_by_split.items():
            _write_split(images, staging_directory / split, is_count_only=is_count_only)
        config_text = yaml.safe_dump(config, sort_keys=False)
        (staging_directory / "data.yaml").write_text(config_text, encoding="utf-8")
    return {split: len(images) for split, images in images_by_split.items()}, dataset.warnings


def list_source_names(image_paths: Sequence[Path], source_pattern: str | None = None) -> list[str]:
    """Return the name of the photo or video that each image was derived from.

    Args:
        image_paths: The images of one dataset.
        source_pattern: As `source` of `split_dataset`.
    """
    names = [_get_source_name(path, source_pattern) for path in image_paths]
    # A prefix of eight decimal digits is more likely a date or a counter than an upload prefix.
    has_upload_prefixes = any(
        UPLOAD_PREFIX_PATTERN.match(path.stem) and not path.stem[:8].isdigit()
        for path in image_paths
    )
    if has_upload_prefixes:
        return [UPLOAD_PREFIX_PATTERN.sub("", name) for name in names]
    return names


def _group_by_source(
    images: Sequence[LabeledImage], source_pattern: str | None
) -> list[list[LabeledImage]]:
    source_names = list_source_names([image.path for image in images], source_pattern)
    images_by_source: defaultdict[str, list[LabeledImage]] = defaultdict(list)
    for image, source_name in zip(images, source_names, strict=True):
        images_by_source[source_name].append(image)
    return list(images_by_source.values())


def _get_source_name(image_path: Path, source_pattern: str | None) -> str:
    if source_pattern is None:
        return _DERIVED_SUFFIX_PATTERN.sub("", image_path.stem)
    try:
        match = re.search(source_pattern, image_path.as_posix())
    except re.error as error:
        raise SettingError(
            f"source must be a regular expression, got '{source_pattern}': {error}.",
            parameters=["source"],
        ) from error
    if not match:
        raise DatasetError(
            f"the path does not match the source (--source) pattern '{source_pattern}'.",
            path=image_path,
        )
    return match[0]


def _assign_groups(
    groups: Sequence[list[LabeledImage]], fractions_by_split: Mapping[str, float], seed: int
) -> dict[str, list[LabeledImage]]:
    """Assign each group, largest first, to the split that is smallest relative to its fraction."""
    shuffled_groups = list(groups)
    random.Random(seed).shuffle(shuffled_groups)
    images_by_split: dict[str, list[LabeledImage]] = {split: [] for split in fractions_by_split}
    for group in sorted(shuffled_groups, key=len, reverse=True):
        smallest_split = min(
            fractions_by_split,
            key=lambda split: len(images_by_split[split]) / fractions_by_split[split],
        )
        images_by_split[smallest_split] += group
    return images_by_split


def _write_split(images: Sequence[LabeledImage], directory: Path, *, is_count_only: bool) -> None:
    label_directory = directory / "labels"
    label_directory.mkdir(parents=True)
    name_allocator = UniqueNameAllocator()
    count_rows = []
    for image in images:
        stem = name_allocator.allocate_stem(image.path.stem)
        # An empty label file would imply that the image was reviewed, so none is written.
        subdirectory = "images" if image.label_path else "images/backgrounds"
        relative_path = f"{subdirectory}/{stem}{image.path.suffix}"
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(image.path, directory / relative_path)
        count_rows.append({"image": relative_path, "count": image.count})
        if image.label_path and not is_count_only:
            (label_directory / f"{stem}.txt").write_text(yolo.format_labels(image))
    if is_count_only:
        write_csv(label_directory / "counts.csv", ["image", "count"], count_rows)
