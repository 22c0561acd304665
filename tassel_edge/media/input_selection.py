"""Deciding which files of a source to count. Every other image or video gets a reason."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tassel_edge.errors import MediaError
from tassel_edge.media.capture_tags import read_capture_tags
from tassel_edge.media.derived_products import find_derived_products
from tassel_edge.media.discovery import find_unmarked_drawings, walk_files
from tassel_edge.media.file_formats import IMAGE_SUFFIXES, UNSUPPORTED_FORMATS, VIDEO_SUFFIXES

# Users and cameras sort the two files of a capture into directories with these names.
_FORMAT_DIRECTORY_PATTERN = re.compile(r"(raw|dng|arw|jpe?g|heic|tiff?)s?", re.IGNORECASE)
_DRAWING_REASON = (
    "The file appears to be a drawing by tassel-edge 0.1.0. If it is not, pass it as a source."
)


class SkippedFile(NamedTuple):
    """An image or video that is not counted, although nothing is wrong with it.

    Attributes:
        path: The file.
        reason: Why it is not counted, as a sentence.
    """

    path: Path
    reason: str


# A file to count, a file to list, or an error whose `path` is an input that cannot be counted.
SelectedInput = Path | SkippedFile | MediaError


def select_inputs(
    sources: Sequence[Path], extra_suffixes: Collection[str] = ()
) -> list[list[SelectedInput]]:
    """Return the inputs of each of `sources`, in order. An empty directory has none.

    Args:
        sources: Files, and directories to search recursively.
        extra_suffixes: The lowercase suffixes to select besides those of images and videos.
    """
    inputs_by_source = [
        list(_select_directory_inputs(source, extra_suffixes)) if source.is_dir() else [source]
        for source in sources
    ]
    paths_by_capture = {
        _get_capture_key(item, is_video=item.suffix.lower() in VIDEO_SUFFIXES): item
        for item in itertools.chain(*inputs_by_source)
        if isinstance(item, Path) and _is_supported(item)
    }
    return [
        [
            _check_format(item, paths_by_capture) if isinstance(item, Path) else item
            for item in items
        ]
        for items in inputs_by_source
    ]


def _select_directory_inputs(
    directory: Path, extra_suffixes: Collection[str]
) -> Iterator[SelectedInput]:
    errors: list[OSError] = []
    all_paths = walk_files(directory, include_copies=False, on_error=errors.append)
    for error in errors:
        yield MediaError(f"cannot list the directory: {error.strerror}.", path=error.filename)

    suffixes = {*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, *UNSUPPORTED_FORMATS, *extra_suffixes}
    paths = [
        path
        for path in all_paths
        if path.suffix.lower() in suffixes or (not path.suffix and read_capture_tags(path).size_hw)
    ]
    material_paths = [path for path in all_paths if path.suffix.lower() == ".mtl"]
    drawing_paths = find_unmarked_drawings(paths)
    product_kinds = find_derived_products(directory, paths, material_paths)
    for path in paths:
        if path in drawing_paths:
            yield SkippedFile(path, _DRAWING_REASON)
        elif path in product_kinds:
            yield SkippedFile(path, f"The file is {product_kinds[path]}.")
        else:
            yield path


def _check_format(
    path: Path, paths_by_capture: dict[tuple[Path, str, bool], Path]
) -> SelectedInput:
    """Return `path` if its format is supported, and otherwise the reason to exclude it."""
    file_format = UNSUPPORTED_FORMATS.get(path.suffix.lower())
    if file_format is None or not path.exists():
        return path
    if file_format.advice is None:
        return SkippedFile(path, f"The file is {file_format.kind}.")
    capture_key = _get_capture_key(path, is_video=file_format.is_video)
    if supported_path := paths_by_capture.get(capture_key):
        return SkippedFile(
            path, f"The file is {file_format.kind}; {supported_path.name} replaces it."
        )
    return MediaError(f"cannot read {file_format.kind}. {file_format.advice}", path=path)


def _is_supported(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES


def _get_capture_key(path: Path, *, is_video: bool) -> tuple[Path, str, bool]:
    """Return a key that is equal for the files of one capture in different formats."""
    directory = path.parent
    if _FORMAT_DIRECTORY_PATTERN.fullmatch(directory.name):
        directory = directory.parent
    return directory, path.stem.casefold(), is_video
