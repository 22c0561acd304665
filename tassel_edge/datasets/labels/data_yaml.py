"""Dataset configuration files: data.yaml, Darknet's obj.data, image lists and class lists."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tassel_edge.datasets.labels.file_names import find_images, parse_path, parse_split_name
from tassel_edge.datasets.labels.image_matching import ImageIndex
from tassel_edge.datasets.labels.parsing import read_lines, read_yaml
from tassel_edge.errors import DatasetError
from tassel_edge.media.file_formats import IMAGE_SUFFIXES

CONFIG_SUFFIXES = frozenset({".yaml", ".yml", ".data"})
_CONFIG_FILE_NAMES = "data.yaml", "data.yml", "dataset.yaml", "obj.data"
_CLASS_LIST_FILE_NAMES = "classes.txt", "obj.names", "classes.names", "_darknet.labels"
_YAML_NULL_VALUES = frozenset({"null", "~"})
_MAX_TRAILING_COMPONENTS = 16
_SPLIT_COMPONENT_COUNT = 3  # a split name is searched for in this many trailing path components
_MAX_QUOTED_PATH_LENGTH = 200


@dataclass(frozen=True, slots=True)
class DatasetConfig:
    """The contents of a data.yaml or obj.data file.

    Attributes:
        path: The configuration file.
        base_directories: The directories that relative paths are resolved against, in order.
        entries_by_split: The directories, images and image lists of each split, unresolved.
        class_names: The class names in class ID order, or empty if none are defined.
        has_keypoints: Whether YOLO lines have keypoints after the box.
    """

    path: Path
    base_directories: Sequence[Path]
    entries_by_split: dict[str, list[str]]
    class_names: tuple[str, ...]
    has_keypoints: bool

    @classmethod
    def from_file(cls, path: Path) -> "DatasetConfig":
        """Parse the data.yaml or obj.data file at `path`."""
        settings: Any = _read_darknet_settings(path) if _is_darknet(path) else read_yaml(path)
        if not isinstance(settings, dict):
            raise DatasetError("expected a mapping with the keys train, val and names.", path=path)

        roots = _parse_string_list(path, "path", settings.get("path"))
        base_directories = [path.parent / parse_path(root) for root in roots[:1]]
        base_directories.append(path.parent)
        entries_by_split: dict[str, list[str]] = {}
        for key, value in settings.items():
            if split := parse_split_name(key):
                unique_entries = dict.fromkeys(_parse_string_list(path, key, value))
                entries_by_split.setdefault(split, []).extend(unique_entries)
        class_names = _parse_class_names(path, settings.get("names"), base_directories)
        return cls(path, base_directories, entries_by_split, class_names, "kpt_shape" in settings)

    @property
    def has_image_lists(self) -> bool:
        """Whether any split is defined by a text file of image paths."""
        return any(
            entry.lower().endswith(".txt")
            for entries in self.entries_by_split.values()
            for entry in entries
        )

    def resolve_images(self, split: str) -> Iterator[Path | DatasetError]:
        """Yield the images of `split`, and an error for each missing directory or image."""
        for entry in self.entries_by_split.get(split, []):
            path = _resolve_path(entry, self.base_directories)
            if path is None:
                yield _create_missing_path_error(f"the `{split}` path", entry, self.path)
            elif path.is_dir():
                yield from find_images(path)
            elif path.suffix.lower() in IMAGE_SUFFIXES:
                yield path
            else:
                yield from self._resolve_image_list(path)

    def _resolve_image_list(self, list_path: Path) -> Iterator[Path | DatasetError]:
        """Yield the image for each line of `list_path`, matched by path or else by name.

        An export without images still lists them, and users add them in any directory.
        """
        get_image_index = functools.cache(self._index_nearby_images)
        for line_number, line in read_lines(list_path):
            image_path = _resolve_path(line, (list_path.parent, *self.base_directories))
            if image_path is None:
                image_path = get_image_index().find_image(list_path, [line])
            yield image_path or _create_missing_path_error(
                "the image", line, list_path, line_number
            )

    def _index_nearby_images(self) -> ImageIndex:
        sibling_directory = Path(os.path.normpath(self.path.parent / ".." / "images"))
        return ImageIndex(find_images(self.path.parent) or find_images(sibling_directory))


def find_config_file(directory: Path) -> Path | None:
    """Return the data.yaml or obj.data file in `directory`, if there is one."""
    return _find_first_file(directory, _CONFIG_FILE_NAMES)


def read_class_names(directory: Path) -> tuple[str, ...]:
    """Return the class names from the configuration file or the class list in `directory`."""
    if config_path := find_config_file(directory):
        class_names = DatasetConfig.from_file(config_path).class_names
        if class_names:
            return class_names
    list_path = _find_first_file(directory, _CLASS_LIST_FILE_NAMES)
    return _read_class_list(list_path) if list_path else ()


def _find_first_file(directory: Path, lowercase_names: Sequence[str]) -> Path | None:
    paths_by_name = {path.name.lower(): path for path in directory.iterdir()}
    return next((paths_by_name[name] for name in lowercase_names if name in paths_by_name), None)


def _is_darknet(config_path: Path) -> bool:
    return config_path.suffix.lower() == ".data"


def _read_class_list(path: Path) -> tuple[str, ...]:
    return tuple(line for _, line in read_lines(path))


def _read_darknet_settings(path: Path) -> Mapping[str, str]:
    assignments = (line.partition("=") for _, line in read_lines(path))
    return {key.strip(): value.strip() for key, _, value in assignments}


def _parse_string_list(config_path: Path, key: str, value: Any) -> list[str]:
    """Return the non-null strings in `value`, which is a string or a list of strings."""
    if not value:
        return []
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in values):
        raise DatasetError(f"`{key}` must be a string or a list of strings.", path=config_path)
    return [text for text in values if text not in _YAML_NULL_VALUES]


def _parse_class_names(
    config_path: Path, value: Any, base_directories: Sequence[Path]
) -> tuple[str, ...]:
    """Parse `names`, which is a list, a mapping from class IDs, or the path of a class list."""
    if isinstance(value, dict):
        value = [value.get(str(class_id)) for class_id in range(len(value))]
        if None in value:
            raise DatasetError(
                "the keys of `names` must be consecutive integers from 0.", path=config_path
            )
    if isinstance(value, str) and (_is_darknet(config_path) or value.endswith((".names", ".txt"))):
        list_path = _resolve_path(value, base_directories)
        if list_path is None:
            raise _create_missing_path_error("the `names` file", value, config_path)
        return _read_class_list(list_path)
    return tuple(name.strip() for name in _parse_string_list(config_path, "names", value))


def _resolve_path(path_text: str, base_directories: Sequence[Path]) -> Path | None:
    """Return the path if it exists, or else its longest trailing subpath that exists.

    Absolute paths refer to the author's machine, Roboflow writes `../train` for `train`, and CVAT
    prefixes a `data/` directory that it does not create.
    """
    components = parse_path(path_text).parts
    start_indices = range(1, len(components))[-_MAX_TRAILING_COMPONENTS:]
    candidates = [components, *(components[start:] for start in start_indices)]
    if components[:1] == ("..",):  # prefer this dataset's images to those of a sibling dataset
        candidates.insert(0, components[1:] or components)

    split = _parse_trailing_split(components)
    for candidate in candidates:
        # Otherwise a missing val/images would resolve to the images of the entire dataset.
        if _parse_trailing_split(candidate) != split:
            continue
        for base_directory in base_directories:
            path = base_directory.joinpath(*candidate)
            if os.path.exists(path):  # noqa: PTH110 - Path.exists can raise for invalid names
                return Path(os.path.normpath(path))
    return None


def _parse_trailing_split(components: Sequence[str]) -> str | None:
    return parse_split_name(*reversed(components[-_SPLIT_COMPONENT_COUNT:]))


def _create_missing_path_error(
    description: str, path_text: str, source_path: Path, line: int | None = None
) -> DatasetError:
    return DatasetError(
        f"{description} {path_text[:_MAX_QUOTED_PATH_LENGTH]} does not exist.",
        path=source_path,
        line=line,
    )
