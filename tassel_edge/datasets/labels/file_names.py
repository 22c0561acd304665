"""Naming conventions for the directories and files of a dataset."""

import re
import unicodedata
from pathlib import Path, PurePath, PurePosixPath
from typing import Literal

from tassel_edge.media.discovery import IMAGE_SUFFIXES, find_files

Split = Literal["train", "val", "test", "all"]

IMAGE_DIRECTORY_NAMES = frozenset({"images", "image", "imgs", "img", "jpegimages"})
LABEL_DIRECTORY_NAMES = frozenset({"labels", "label", "annotations", "annotation", "anns", "ann"})
CONTENT_DIRECTORY_NAMES = IMAGE_DIRECTORY_NAMES | LABEL_DIRECTORY_NAMES
_SPLIT_NAME_PATTERN = re.compile(
    r"(?:(?:instances|annotations?|labels?|images|obj|coco|counts|points)[_-])?"
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))\d*"
    r"(?:[_.-](?:images|data|set|labels|annotations|coco|counts|points))?",
    re.IGNORECASE,
)


def parse_split_name(*names: str) -> str | None:
    """Return "train", "val" or "test" for the first name such as `valid` or `instances_val2017`."""
    for name in names:
        if match := _SPLIT_NAME_PATTERN.fullmatch(name):
            return match.lastgroup
    return None


def is_dataset_subdirectory(name: str) -> bool:
    """Return whether `name` is the name of an image, label or split directory."""
    return name.lower() in CONTENT_DIRECTORY_NAMES or parse_split_name(name) is not None


def normalize_name(name: str) -> str:
    """Return a comparison key for a file name or a class name.

    Windows ignores case, macOS decomposes accented characters, and uploads replace spaces with `_`.
    """
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def parse_path(text: str) -> PurePath:
    """Parse a path from a label file, which can have Windows or POSIX separators."""
    return PurePosixPath(text.strip().replace("\\", "/"))


def get_image_stem(path: PurePath) -> str:
    """Return the file name without an image suffix. Lists can omit it, and stems can have dots."""
    return path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name


def find_images(directory: Path) -> list[Path]:
    """Return the image files under `directory`, recursively."""
    return find_files(directory, IMAGE_SUFFIXES)
