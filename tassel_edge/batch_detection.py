"""Running a detector over files and directories. A file that fails does not stop the batch."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from tassel_edge.detections import Detections
from tassel_edge.detector import Detector
from tassel_edge.errors import MediaError, TasselError
from tassel_edge.media.file_formats import VIDEO_SUFFIXES
from tassel_edge.media.image_kind import describe_non_rgb_name
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.image_reader import NonRgbImageError, read_rgb_photo
from tassel_edge.media.input_selection import SkippedFile, select_inputs

_EXPLICIT_SOURCE_HINT = "To count it, pass it as a source."


@dataclass(frozen=True, slots=True)
class ImageResult:
    """The detections in one photo or video frame.

    Attributes:
        path: The image or video file.
        image: The image that was processed.
        detections: The detections in `image`.
        frame_index: The 0-based frame index, or None for a photo.
        time_s: The presentation time of the frame, or None for a photo.
    """

    path: Path
    image: ImagePyramid
    detections: Detections
    frame_index: int | None = None
    time_s: float | None = None


@dataclass(frozen=True, slots=True)
class FileFailure:
    """An input that could not be processed completely.

    Attributes:
        path: The file, or a directory that contains no supported file.
        error: The cause. Its `path` attribute equals `path`.
    """

    path: Path
    error: TasselError


def detect_files(
    detector: Detector, sources: Iterable[Path]
) -> Iterator[ImageResult | FileFailure | SkippedFile]:
    """Yield a result for each photo and video frame in `sources`, in order.

    The scale is estimated separately for each photo, and shared by the frames of a video. A video
    that fails yields the frames that precede the error, and then a `FileFailure`. A file in a
    directory that is not RGB imagery, or that repeats another file, yields a `SkippedFile`.

    Args:
        detector: The detector to run.
        sources: Image files, video files, and directories to search recursively.
    """
    sources = list(sources)
    explicit_paths = set(sources)
    inputs = [
        item
        for source, items in zip(sources, select_inputs(sources), strict=True)
        for item in items
        or [MediaError("the directory contains no images or videos.", path=source)]
    ]
    for is_photo, items in itertools.groupby(inputs, _is_photo):
        if is_photo:
            yield from _detect_photos(detector, cast(list[Path], list(items)), explicit_paths)
            continue
        for item in items:
            if isinstance(item, Path):
                kind = None if item in explicit_paths else describe_non_rgb_name(item)
                if kind:
                    yield SkippedFile(item, f"The video is {kind}. {_EXPLICIT_SOURCE_HINT}")
                else:
                    yield from _detect_video(detector, item)
            elif isinstance(item, MediaError):
                yield FileFailure(cast(Path, item.path), item)
            else:
                yield item


def _is_photo(item: object) -> bool:
    return isinstance(item, Path) and item.suffix.lower() not in VIDEO_SUFFIXES


def _detect_photos(
    detector: Detector, paths: list[Path], explicit_paths: set[Path]
) -> Iterator[ImageResult | FileFailure | SkippedFile]:
    sources = [path if path in explicit_paths else partial(_open_rgb_image, path) for path in paths]
    for path, result in zip(paths, detector.attempt_each(sources), strict=True):
        if isinstance(result, NonRgbImageError):
            yield SkippedFile(path, f"{result.reason} {_EXPLICIT_SOURCE_HINT}")
        elif isinstance(result, TasselError):
            yield _create_failure(path, result)
        else:
            yield ImageResult(path, *result)


def _open_rgb_image(path: Path) -> ImagePyramid:
    return read_rgb_photo(path, allow_plain_grayscale=True).image


def _detect_video(detector: Detector, path: Path) -> Iterator[ImageResult | FileFailure]:
    from tassel_edge.media.video import read_frames

    pending_times_s: deque[float] = deque()

    def read_images() -> Iterator[ImagePyramid]:
        for frame in read_frames(path):
            pending_times_s.append(frame.time_s)
            yield frame.image

    try:
        for frame_index, result in enumerate(detector.attempt_each(read_images())):
            if isinstance(result, TasselError):
                raise result
            yield ImageResult(path, *result, frame_index, pending_times_s.popleft())
    except TasselError as error:
        yield _create_failure(path, error)


def _create_failure(path: Path, error: TasselError) -> FileFailure:
    """Return a failure whose error names `path`, and any other file that `error` names."""
    if error.path is not None and error.path != path and error.path.is_file():
        # The cause is in a second file, such as the model or an SRT sidecar.
        return FileFailure(path, type(error)(str(error), path=path))
    # This replaces None, or the display name of an in-memory image such as a video frame.
    error.path = path
    return FileFailure(path, error)
