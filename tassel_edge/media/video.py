"""Reading and writing of video files with PyAV."""

import logging
import math
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
from av.container import InputContainer

from tassel_edge.array_types import UInt8Array
from tassel_edge.errors import MediaError
from tassel_edge.formatting import format_count
from tassel_edge.io.files import open_input, write_atomically
from tassel_edge.media.image_pyramid import ImagePyramid, validate_image_size
from tassel_edge.media.yuv import convert_video_frame
from tassel_edge.system import get_available_cpu_count

_LOGGER = logging.getLogger(__name__)

# Cameras can write metadata that is not UTF-8. PyAV before release 19 raises for it by default.
METADATA_DECODING_OPTIONS: dict[str, Any] = (
    {"metadata_errors": "replace"} if av.__version__ < "19" else {}
)
_MILLISECOND = Fraction(1, 1000)
_DEFAULT_FPS = 30
_INITIAL_SEEK_MARGIN_S = 1
_DURATION_TOLERANCE_S = 0.5
_MAX_THREAD_COUNT = 16  # the maximum that FFmpeg recommends
_MAX_FRAME_MEGAPIXELS = 100  # an 8K frame has 35, and each thread holds at least one frame
_DECODER_OPTIONS = {"max_pixels": str(_MAX_FRAME_MEGAPIXELS * 10**6)}
# Excludes playlist formats, which make FFmpeg open other files or URLs, whatever the file name.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,mxf,h264,hevc"}
_VIDEO_BUFFER_BYTES = 32_768
_TELEMETRY_BUFFER_BYTES = 4096
_MATROSKA_ELEMENT_IDS = (b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67")  # the EBML header, the segment
_TS_SYNC_BYTE = b"G"
_TS_PACKET_SIZES = (188, 204)


class VideoFrame(NamedTuple):
    """A decoded video frame.

    Attributes:
        image: The frame, with the display rotation applied.
        time_s: The presentation timestamp.
    """

    image: ImagePyramid
    time_s: float

    @property
    def image_bgr(self) -> UInt8Array:
        """The pixels at full resolution. The caller must not modify the array."""
        return self.image.read_level()


class VideoInfo(NamedTuple):
    """The container metadata of a video.

    Attributes:
        start_s: The timestamp of the first frame, which can be nonzero.
        duration_s: The duration, if the container specifies it.
        created: The `creation_time` tag, if present.
    """

    start_s: float
    duration_s: float | None
    created: str | None


def probe_video(path: Path) -> VideoInfo:
    """Return the container metadata of a video.

    Args:
        path: The video file.

    Raises:
        MediaError: The file is unreadable, has no supported video stream or exceeds a size limit.
    """
    with _open_video(path) as (_, container, _):
        return VideoInfo(
            start_s=(container.start_time or 0) / av.time_base,
            duration_s=container.duration / av.time_base if container.duration else None,
            created=container.metadata.get("creation_time"),
        )


def read_frames(
    path: Path, from_s: float = 0, to_s: float = math.inf
) -> Generator[VideoFrame, None, None]:
    """Yield the valid frames of a video in presentation order. Corrupt frames are skipped.

    Args:
        path: The video file.
        from_s: The timestamp at which to start.
        to_s: The timestamp at which to stop. The first frame at or after it is the last one.

    Raises:
        MediaError: The file is unreadable, or is truncated or corrupt in this interval. In the
            latter case, the error is raised after the last valid frame.
    """
    with _open_video(path) as (file, container, stream):
        stream.codec_context.options = dict(_DECODER_OPTIONS)
        stream.codec_context.thread_type = "AUTO"
        # Threads block on reference frames, so FFmpeg's default of one per core leaves cores idle.
        stream.codec_context.thread_count = min(4 * get_available_cpu_count(), _MAX_THREAD_COUNT)
        decoder = _StreamDecoder(container, stream, from_s, to_s)
        frame_count = 0
        try:
            for frame, time_s in decoder:
                yield VideoFrame(convert_video_frame(frame, str(path)), time_s)
                frame_count += 1
                if time_s >= to_s:
                    is_complete = not decoder.is_corrupt
                    break
            else:
                is_complete = decoder.is_complete and not _is_truncated(file, container)
        except av.FFmpegError as error:
            _LOGGER.debug("Decoding of %s failed after %d frames: %s", path, frame_count, error)
            is_complete = False
    if is_complete:
        return
    if frame_count == 0:
        raise MediaError("not a readable video.", path=path)
    raise MediaError(
        f"the video is truncated or corrupt; only {format_count(frame_count, 'frame')} "
        "could be decoded.",
        path=path,
    )


@contextmanager
def open_video_writer(
    path: Path, size_hw: tuple[int, int]
) -> Iterator[Callable[[UInt8Array, float], None]]:
    """Yield a function `write_frame(image_bgr, time_s)` that appends to an H.264 MP4 file.

    Args:
        path: The output file. It is created atomically when the context exits without an error.
        size_hw: The frame height and width, which are rounded up to even numbers.
    """
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        av.open(file, "w", "mp4") as container,
    ):
        stream = container.add_stream("h264", _DEFAULT_FPS, {"preset": "ultrafast", "crf": "23"})
        height, width = size_hw
        stream.codec_context.height = height + height % 2
        stream.codec_context.width = width + width % 2
        stream.codec_context.time_base = _MILLISECOND
        timestamp_ms = -1

        def write_frame(image_bgr: UInt8Array, time_s: float) -> None:
            nonlocal timestamp_ms
            timestamp_ms = max(timestamp_ms + 1, round(time_s * 1000))
            frame = av.VideoFrame.from_ndarray(image_bgr, format="bgr24")
            frame.pts = timestamp_ms
            frame.time_base = _MILLISECOND
            container.mux(stream.encode(frame))

        yield write_frame
        container.mux(stream.encode())


@contextmanager
def open_container(
    path: Path, *, telemetry_only: bool = False
) -> Iterator[tuple[BinaryIO, InputContainer]]:
    """Yield the open video file and its container.

    Args:
        path: The video file.
        telemetry_only: Whether to disable the decoders, which FFmpeg otherwise runs to probe the
            streams, and to read in small blocks, which suits small packets that are far apart.

    Raises:
        MediaError: The file is unreadable or in an unsupported format.
    """
    container_options = dict(_CONTAINER_OPTIONS)
    if telemetry_only:
        container_options["codec_whitelist"] = "none"
    try:
        with (
            open_input(path) as named_file,
            # Given a file name, FFmpeg assumes the format of the suffix and scans all of an
            # invalid file. Reopening the descriptor removes the name.
            os.fdopen(named_file.fileno(), "rb", buffering=0, closefd=False) as file,
            av.open(
                file,
                "r",
                options=_DECODER_OPTIONS,
                container_options=container_options,
                buffer_size=_TELEMETRY_BUFFER_BYTES if telemetry_only else _VIDEO_BUFFER_BYTES,
                **METADATA_DECODING_OPTIONS,
            ) as container,
        ):
            yield file, container
    except av.FFmpegError as error:
        raise MediaError("not a readable video.", path=path) from error
    except OSError as error:
        raise MediaError(f"{error.strerror}.", path=path) from error


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[BinaryIO, InputContainer, av.VideoStream]]:
    with open_container(path) as (file, container):
        yield file, container, _select_video_stream(path, container)


def _select_video_stream(path: Path, container: InputContainer) -> av.VideoStream:
    stream = next(iter(container.streams.video), None)
    if stream is None or stream.codec_context is None:
        raise MediaError("the file has no video stream that FFmpeg can decode.", path=path)
    size_hw = (stream.codec_context.height, stream.codec_context.width)
    validate_image_size(size_hw, str(path), _MAX_FRAME_MEGAPIXELS)
    if 0 in size_hw:  # FFmpeg reports 0 for a frame size that exceeds `max_pixels`
        raise MediaError(
            f"the frame size is unreadable or exceeds {_MAX_FRAME_MEGAPIXELS} million pixels.",
            path=path,
        )
    return stream


class _StreamDecoder:
    """A single-pass iterable of (frame, time_s) that skips and records corrupt frames.

    Attributes:
        is_corrupt: Whether a packet or frame in the requested interval was corrupt.
    """

    def __init__(
        self, container: InputContainer, stream: av.VideoStream, from_s: float, to_s: float
    ) -> None:
        self.is_corrupt = False
        self._container = container
        self._stream = stream
        self._from_s = from_s
        self._to_s = to_s
        self._frame_interval_s = 1 / float(stream.average_rate or _DEFAULT_FPS)
        self._frame_count = 0
        self._packet_count = 0
        self._end_s = 0.0

    def __iter__(self) -> Iterator[tuple[av.VideoFrame, float]]:
        has_artifacts = False
        for frame in self._decode_frames():
            time_s = frame.time
            if time_s is None:
                time_s = self._frame_count * self._frame_interval_s
            self._frame_count += 1
            # The decoder conceals missing data, and the artifacts propagate to the next keyframe.
            has_artifacts = frame.is_corrupt or (has_artifacts and not frame.key_frame)
            if self._from_s != 0 and time_s < self._from_s:
                continue
            if has_artifacts:
                self.is_corrupt = True
            else:
                yield frame, time_s

    @property
    def is_complete(self) -> bool:
        """Whether the stream was decoded without errors to the length that its header declares.

        MP4 declares a frame count, AVI a count of frame intervals, and MKV a duration.
        """
        if self.is_corrupt or self._frame_count == 0:
            return False
        declared_frame_count = self._stream.frames
        duration_s = (self._container.duration or 0) / av.time_base
        if not declared_frame_count:
            return self._end_s > duration_s - _DURATION_TOLERANCE_S
        if self._packet_count >= declared_frame_count:
            return True
        expected_end_s = declared_frame_count * self._frame_interval_s
        if "mp4" in self._container.format.name:  # a trimmed MP4 contains frames that are hidden
            expected_end_s = min(expected_end_s, duration_s)
        return self._end_s > expected_end_s - self._frame_interval_s / 2

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        start_time = self._container.start_time
        if self._from_s > 0 and start_time is not None:  # raw H.264 has no timestamps to seek by
            self._seek_keyframe(start_time / av.time_base)
        for packet in self._container.demux():
            time_s = get_packet_time(packet)
            if time_s is not None:
                duration_s = float((packet.duration or 0) * (packet.time_base or 0))
                self._end_s = max(self._end_s, time_s + duration_s)
            if packet.stream is not self._stream:
                continue
            if packet.size > 0:
                self._packet_count += 1
            if packet.is_corrupt and self._from_s <= (time_s or 0) <= self._to_s:
                self.is_corrupt = True
            yield from self._stream.decode(packet)

    def _seek_keyframe(self, start_s: float) -> None:
        """Seek so that the next keyframe is at or before `from_s`.

        MPEG-TS has no index, so a seek can end at any packet. The margin grows until it suffices.
        """
        min_target_s = min(start_s, 0)  # AVI rejects a negative timestamp
        margin_s = _INITIAL_SEEK_MARGIN_S
        while True:
            target_s = max(self._from_s - margin_s, min_target_s)
            target = int(target_s * av.time_base)
            self._container.seek(target)
            keyframe_s = self._find_next_keyframe_time()
            if target_s <= start_s or (keyframe_s is not None and keyframe_s <= self._from_s):
                self._container.seek(target)
                return
            margin_s *= 4

    def _find_next_keyframe_time(self) -> float | None:
        for packet in self._container.demux(self._stream):
            if packet.is_keyframe:
                return get_packet_time(packet)
        return None


def get_packet_time(packet: "av.Packet[Any]") -> float | None:
    """Return the presentation timestamp of `packet` in seconds, if it has one."""
    return None if packet.pts is None else float(packet.pts * (packet.time_base or 0))


def _is_truncated(file: BinaryIO, container: InputContainer) -> bool:
    """Return whether the file's structure shows a truncation that the demuxer does not report."""
    if container.format.name == "mpegts":
        return _has_partial_ts_packet(file)
    return "matroska" in container.format.name and _has_partial_matroska_segment(file)


def _has_partial_matroska_segment(file: BinaryIO) -> bool:
    """Return whether an MKV or WebM file is shorter than its segment. A live one has no size."""
    file_size = file.seek(0, os.SEEK_END)
    offset = 0
    for element_id in _MATROSKA_ELEMENT_IDS:
        file.seek(offset)
        header = file.read(len(element_id) + 8)
        size_field = header.removeprefix(element_id)
        if size_field == header or not size_field:
            return False
        # The position of the first set bit gives the length of the size, and is not part of it.
        field_length = 9 - size_field[0].bit_length()
        unknown_size = (1 << 7 * field_length) - 1
        size = int.from_bytes(size_field[:field_length], "big") & unknown_size
        if size == unknown_size:
            return False
        offset += len(element_id) + field_length + size
    return offset > file_size


def _has_partial_ts_packet(file: BinaryIO) -> bool:
    """Return whether an MPEG-TS file ends inside a packet.

    MPEG-TS declares no length, but its packets have a fixed size and start with a sync byte.
    """
    file.seek(-max(_TS_PACKET_SIZES), os.SEEK_END)
    tail = file.read()
    return not any(tail[-size:].startswith(_TS_SYNC_BYTE) for size in _TS_PACKET_SIZES)
