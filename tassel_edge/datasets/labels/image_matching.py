"""Resolving the image that a label file refers to.

The paths in label files are usually from another machine, so images are matched by stem.
"""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

from tassel_edge.datasets.labels.file_names import (
    CONTENT_DIRECTORY_NAMES,
    get_image_stem,
    normalize_name,
    parse_path,
    parse_split_name,
)
from tassel_edge.errors import DatasetError

UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio adds it to uploads
_DirectoryKey = tuple[str, ...]  # path components, without those such as `images` and `labels`


class ImageIndex:
    """An index of image paths by normalized stem."""

    def __init__(self, image_paths: Iterable[Path]) -> None:
        self._images_by_stem: defaultdict[str, list[Path]] = defaultdict(list)
        self._stems_by_key: defaultdict[_DirectoryKey, set[str]] = defaultdict(set)
        for image_path in image_paths:
            stem = normalize_name(image_path.stem)
            self._images_by_stem[stem].append(image_path)
            self._stems_by_key[_get_directory_key(image_path.parent)].add(stem)
        self._keys_by_suffix: defaultdict[_DirectoryKey, list[_DirectoryKey]] = defaultdict(list)
        for key in self._stems_by_key:
            for start in range(len(key)):
                self._keys_by_suffix[key[start:]].append(key)
        self._is_other_directory_cached = functools.cache(self._is_other_directory)

    def find_image(self, label_path: Path, image_names: Sequence[str]) -> Path | None:
        """Return the best match for the first of `image_names` that matches any image.

        Raises:
            DatasetError: Two images match equally well.
        """
        for declared_path in map(parse_path, image_names):
            stem = get_image_stem(declared_path)
            # The directory of an upload is a project ID, unrelated to the image's directory.
            is_upload = UPLOAD_PREFIX_PATTERN.match(stem) is not None
            declared_directory = PurePath() if is_upload else declared_path.parent
            for search_stem in (stem, UPLOAD_PREFIX_PATTERN.sub("", stem)):
                candidates = [
                    image_path
                    for image_path in self._images_by_stem.get(normalize_name(search_stem), [])
                    if self._is_candidate(image_path, label_path, declared_directory)
                ]
                if candidates:
                    return _select_best_match(candidates, label_path, declared_path)
        return None

    def _is_candidate(
        self, image_path: Path, label_path: Path, declared_directory: PurePath
    ) -> bool:
        if _is_in_other_split(image_path, label_path):
            return False
        if is_colocated(image_path, label_path):
            return True
        return not self._is_other_directory_cached(declared_directory, image_path.parent)

    def _is_other_directory(self, declared_directory: PurePath, image_directory: Path) -> bool:
        """Return whether `declared_directory` is another indexed directory with common stems.

        Flights reuse file names. If the two directories have no stem in common, the image is
        assumed to have been moved.
        """
        declared_keys = self._match_directory_keys(declared_directory)
        image_key = _get_directory_key(image_directory)
        if image_key in declared_keys:
            return False
        stems = self._stems_by_key[image_key]
        return any(not stems.isdisjoint(self._stems_by_key[key]) for key in declared_keys)

    def _match_directory_keys(self, declared_directory: PurePath) -> list[_DirectoryKey]:
        """Return the indexed keys that have the longest common suffix with the directory."""
        components = _remove_content_directories(str(declared_directory))
        for start in range(len(components)):
            if keys := self._keys_by_suffix.get(components[start:]):
                return keys
        return []


def is_colocated(image_path: Path, label_path: Path) -> bool:
    """Return whether both files are in one directory, ignoring `images`, `labels` and synonyms."""
    return _get_directory_key(image_path.parent) == _get_directory_key(label_path.parent)


def is_under_label_directory(image_path: Path, label_path: Path) -> bool:
    """Return whether the image is colocated with `label_path`, or in a subdirectory of there."""
    label_key = _get_directory_key(label_path.parent)
    return _get_directory_key(image_path.parent)[: len(label_key)] == label_key


def _select_best_match(
    candidates: Sequence[Path], label_path: Path, declared_path: PurePath
) -> Path:
    if len(candidates) == 1:
        return candidates[0]
    scores = {path: _score_match(path, label_path, declared_path) for path in candidates}
    best, second_best, *_ = sorted(candidates, key=scores.__getitem__, reverse=True)
    if scores[best] == scores[second_best]:
        raise DatasetError(
            f"the image name {declared_path} is ambiguous: it matches {best} and {second_best}. "
            "Rename or move one of them.",
            path=label_path,
        )
    return best


def _score_match(image_path: Path, label_path: Path, declared_path: PurePath) -> tuple[int, ...]:
    """Return a sort key whose criteria are in order of priority. A larger key is a better match."""
    image_key = _get_directory_key(image_path.parent)
    label_key = _get_directory_key(label_path.parent)
    return (
        _count_common_prefix(image_path.parent.parts[::-1], declared_path.parent.parts[::-1]),
        image_key == label_key,
        _count_common_prefix(image_key, label_key),
        _parse_nearest_split(image_path.parent) == _parse_nearest_split(label_path),
        image_path.name == declared_path.name,
        image_path.stem in {declared_path.stem, declared_path.name},
        image_path.suffix.lower() == declared_path.suffix.lower(),
        image_path.parent == label_path.parent,
    )


def _is_in_other_split(image_path: Path, label_path: Path) -> bool:
    """Return whether the two paths name different splits. Splits often reuse file names."""
    image_key = _get_directory_key(image_path.parent)
    label_key = (*_get_directory_key(label_path.parent), label_path.stem)
    prefix_length = _count_common_prefix(image_key, label_key)
    image_split = parse_split_name(*image_key[prefix_length:])
    label_split = parse_split_name(*label_key[prefix_length:])
    return image_split is not None and label_split is not None and image_split != label_split


def _parse_nearest_split(path: Path) -> str | None:
    return parse_split_name(path.stem, path.parent.name)


def _get_directory_key(directory: Path) -> _DirectoryKey:
    # os.path.abspath does not resolve symbolic links.
    return _remove_content_directories(os.path.abspath(directory))  # noqa: PTH100


@functools.lru_cache(4096)
def _remove_content_directories(directory: str) -> _DirectoryKey:
    components = Path(directory).parts
    return tuple(name for name in components if name.lower() not in CONTENT_DIRECTORY_NAMES)


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    length = 0
    for first_item, second_item in zip(first, second, strict=False):
        if first_item != second_item:
            break
        length += 1
    return length
