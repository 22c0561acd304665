"""Recursive discovery of files, without the outputs of tassel-edge."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from tassel_edge.io.files import open_input
from tassel_edge.io.manifest import is_unchanged, read_entries
from tassel_edge.io.output_directory import OutputDirectory
from tassel_edge.media.file_formats import IMAGE_SUFFIXES as IMAGE_SUFFIXES

DRAWING_STEM_SUFFIX = ".boxes"
HEATMAP_STEM_SUFFIX = ".heat"
DRAWING_MARKER = b"Drawn by tassel-edge"  # a JPEG comment, which stays with a copied drawing
COUNTS_NAME = "counts.csv"  # the table of tassel-detect, and a usual name for manual counts
PARTIAL_COUNTS_NAME = "counts.partial.csv"
COPIES_MARKER_NAME = ".tassel-copies"  # marks a directory that contains copies of input images

_DRAWING_NAME_ENDINGS = (
    f"{DRAWING_STEM_SUFFIX}.jpg",
    f"{DRAWING_STEM_SUFFIX}.mp4",
    f"{HEATMAP_STEM_SUFFIX}.jpg",
)
_COUNTS_NAMES = (COUNTS_NAME, PARTIAL_COUNTS_NAME)
_COUNTS_HEADER = b"source,frame,time_s,count"
_PREFIX_BYTES = 64


def find_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the matching files of `walk_files`, except for those of `find_unmarked_drawings`.

    Args:
        directory: The root of the search. If it is not a directory, the result is empty.
        suffixes: The lowercase file suffixes to match, with their leading dots.
    """
    all_paths = walk_files(directory, include_edited_counts=".csv" in suffixes)
    paths = [path for path in all_paths if path.suffix.lower() in suffixes]
    drawing_paths = find_unmarked_drawings(paths)
    return [path for path in paths if path not in drawing_paths]


def walk_files(
    directory: Path,
    *,
    include_copies: bool = True,
    include_edited_counts: bool = False,
    on_error: Callable[[OSError], object] | None = None,
) -> list[Path]:
    """Return the sorted paths of the files in `directory` and its subdirectories.

    Outputs of tassel-edge and hidden entries, such as macOS `._` sidecar files, are excluded.
    Symbolic links to directories are followed, but each directory is listed only once.

    Args:
        directory: The root of the search.
        include_copies: Whether to search subdirectories that contain `COPIES_MARKER_NAME`, such as
            those that `tassel-detect --pre-label` writes.
        include_edited_counts: Whether to return a counts.csv output that the user has since
            changed, which makes it a label file.
        on_error: Called for each directory that cannot be listed.
    """
    paths: list[Path] = []
    output_paths: set[Path] = set()
    visited_directories: set[str] = set()
    for parent, subdirectory_names, file_names in os.walk(
        directory, onerror=on_error, followlinks=True
    ):
        real_path = os.path.realpath(parent)
        is_root = not visited_directories
        is_excluded = not include_copies and not is_root and COPIES_MARKER_NAME in file_names
        if is_excluded or real_path in visited_directories:
            subdirectory_names.clear()
            continue
        visited_directories.add(real_path)
        subdirectory_names[:] = sorted(name for name in subdirectory_names if not _is_hidden(name))
        paths += [Path(parent, name) for name in file_names if not _is_hidden(name)]
        output_paths |= OutputDirectory(Path(parent)).read_manifest()
        counts_path = Path(parent, COUNTS_NAME)
        if include_edited_counts and counts_path in output_paths and _is_edited(counts_path):
            output_paths.remove(counts_path)
    return sorted(
        path for path in paths if path not in output_paths and not _is_marked_drawing(path)
    )


def find_unmarked_drawings(paths: Iterable[Path]) -> set[Path]:
    """Return those of `paths` that are probably drawings by release 0.1.0, which marked none.

    Such a file has a drawing's name and no EXIF data. Also, its source is among `paths`, or it is
    beside the counts.csv of `tassel-detect`.
    """
    paths = list(paths)
    stems = {path.stem for path in paths}
    drawing_paths = set()
    for path in paths:
        if not path.name.endswith(_DRAWING_NAME_ENDINGS) or b"Exif\0" in _read_prefix(path):
            continue
        source_stem = path.stem.rpartition(".")[0]
        has_source = source_stem in stems or re.sub(r"-\d+$", "", source_stem) in stems
        has_counts = path.stem.endswith(DRAWING_STEM_SUFFIX) and any(
            _read_prefix(path.with_name(name)).startswith(_COUNTS_HEADER) for name in _COUNTS_NAMES
        )
        if has_source or has_counts:
            drawing_paths.add(path)
    return drawing_paths


def _is_edited(path: Path) -> bool:
    return not is_unchanged(path.parent, path.name, read_entries(path.parent))


def _is_marked_drawing(path: Path) -> bool:
    # Opening every file on a memory card would be slow. A copy is named "a.boxes (2).jpg".
    has_drawing_name = DRAWING_STEM_SUFFIX in path.name or HEATMAP_STEM_SUFFIX in path.name
    return has_drawing_name and DRAWING_MARKER in _read_prefix(path)


def _read_prefix(path: Path) -> bytes:
    with suppress(OSError), open_input(path) as file:
        return file.read(_PREFIX_BYTES)
    return b""


def _is_hidden(name: str) -> bool:
    return name.startswith(".")
