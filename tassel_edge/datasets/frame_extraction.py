"""Extracting video frames for labeling."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from tassel_edge.errors import MediaError, SettingError
from tassel_edge.io.files import write_atomically
from tassel_edge.io.unique_names import generate_numbered_stems
from tassel_edge.media.drawing import encode_jpeg

_JPEG_QUALITY = 95
_FRAME_NAME_PATTERN = re.compile(r"(?P<stem>.*)_f(?P<index>\d{6,9})\.jpg", re.DOTALL)


class _SavedFrame(NamedTuple):
    frame_index: int
    path: Path


def extract_frames(videos: Sequence[Path], output_directory: Path, every: int) -> Iterator[Path]:
    """Save video frames with names such as `DJI_f000048.jpg`. No existing file is overwritten.

    Args:
        videos: The video files. Different videos with one stem are named `DJI`, `DJI-2` and so on.
        output_directory: The directory to write to.
        every: The interval between saved frames, in frames.

    Yields:
        The path of each frame, including frames that were already saved.
    """
    from tassel_edge.media.video import read_frames

    if every < 1:
        raise SettingError(f"every must be at least 1, got {every}.", parameters=["every"])
    last_frames_by_stem = _find_last_frames(output_directory)
    for video_path in videos:
        stem = _select_stem(video_path, last_frames_by_stem)
        for index, frame in itertools.islice(enumerate(read_frames(video_path)), 0, None, every):
            path = output_directory / f"{stem}_f{index:06}.jpg"
            if not path.exists():
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(encode_jpeg(frame.image_bgr, _JPEG_QUALITY))
            last_frames_by_stem[stem.casefold()] = _SavedFrame(index, path)
            yield path


def _find_last_frames(directory: Path) -> dict[str, _SavedFrame]:
    """Return the last saved frame of each video in `directory`, by case-folded stem."""
    last_frames_by_stem = {}
    for path in sorted(directory.glob("*.jpg")):
        if match := _FRAME_NAME_PATTERN.fullmatch(path.name):
            last_frames_by_stem[match["stem"].casefold()] = _SavedFrame(int(match["index"]), path)
    return last_frames_by_stem


def _select_stem(video_path: Path, last_frames_by_stem: Mapping[str, _SavedFrame]) -> str:
    """Return the first numbered stem that is unused, or that this video has used before.

    Cameras reuse file names, so videos are identified by content. The last saved frame is
    compared, because the first can be black in both videos, or deleted.
    """

    def is_available(stem: str) -> bool:
        last_frame = last_frames_by_stem.get(stem.casefold())
        return last_frame is None or _is_frame_of_video(last_frame, video_path)

    return next(filter(is_available, generate_numbered_stems(video_path.stem)))


def _is_frame_of_video(saved_frame: _SavedFrame, video_path: Path) -> bool:
    from tassel_edge.media.video import read_frames

    with closing(read_frames(video_path)) as frames, suppress(MediaError):
        frame = next(itertools.islice(frames, saved_frame.frame_index, None), None)
        if frame is not None:
            return encode_jpeg(frame.image_bgr, _JPEG_QUALITY) == saved_frame.path.read_bytes()
    return False
