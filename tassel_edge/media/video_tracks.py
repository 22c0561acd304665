"""Reading of the subtitle and data tracks of a video file, without its video packets."""

import codecs
import logging
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import av
from av.stream import Discard

from tassel_edge.errors import MediaError
from tassel_edge.media.telemetry import MAX_CUE_COUNT, MAX_TELEMETRY_MB
from tassel_edge.media.video import get_packet_time, open_container

_LOGGER = logging.getLogger(__name__)

_ASS_CODECS = ("ass", "ssa")
_TEXT_CODECS = ("mov_text", "subrip", "srt", "text", "webvtt", *_ASS_CODECS)


class Track(NamedTuple):
    """A subtitle or data track.

    Attributes:
        stream_index: The index of the stream in the container.
        subtitle_codec: FFmpeg's name of the subtitle codec, or None for a data track.
    """

    stream_index: int
    subtitle_codec: str | None


def list_tracks(path: Path) -> list[Track]:
    """Return the text subtitle tracks of a video, followed by its data tracks.

    Args:
        path: The video file.

    Raises:
        MediaError: The file is not a readable video.
    """
    with open_container(path, telemetry_only=True) as (_, container):
        subtitle_tracks = [
            Track(stream.index, stream.codec_context.name)
            for stream in container.streams.subtitles
            if stream.codec_context and stream.codec_context.name in _TEXT_CODECS
        ]
        return subtitle_tracks + [Track(stream.index, None) for stream in container.streams.data]


def read_packets(path: Path, track: Track) -> Generator[tuple[float, bytes], None, None]:
    """Yield the time, relative to the start of the video, and the payload of each packet.

    In MP4 and MOV, the demuxer seeks past the other tracks. Matroska has no index of packets, so
    its demuxer reads the entire file. A truncated file ends the iteration without an error.

    Args:
        path: The video file.
        track: One of its tracks.

    Raises:
        MediaError: The file is not a readable video, or the track exceeds a size limit.
    """
    with open_container(path, telemetry_only=True) as (_, container):
        start_s = (container.start_time or 0) / av.time_base
        for stream in container.streams:
            if stream.index != track.stream_index:
                stream.discard = Discard.all
        packets = container.demux(container.streams[track.stream_index])
        total_bytes = 0
        try:
            for index, packet in enumerate(packets):
                total_bytes += packet.size
                # The demuxer appends one empty packet.
                if index > MAX_CUE_COUNT or total_bytes > MAX_TELEMETRY_MB * 1e6:
                    raise MediaError(
                        f"track {track.stream_index} exceeds the limit of {MAX_CUE_COUNT:,} "
                        f"packets or {MAX_TELEMETRY_MB} MB of telemetry.",
                        path=path,
                    )
                time_s = get_packet_time(packet)
                if time_s is not None and not packet.is_corrupt:
                    yield time_s - start_s, bytes(packet)
        except av.FFmpegError as error:  # `read_frames` reports the truncation
            _LOGGER.debug("Demuxing of track %d of %s failed: %s", track.stream_index, path, error)


def read_subtitles(path: Path, track: Track) -> Generator[tuple[float, str], None, None]:
    """Yield the start time and the text of each subtitle. See `read_packets` for the arguments."""
    for time_s, payload in read_packets(path, track):
        text = _decode_subtitle(payload, track.subtitle_codec)
        if text.strip():  # MP4 fills the interval between two subtitles with an empty one
            yield time_s, text


def _decode_subtitle(payload: bytes, codec: str | None) -> str:
    if codec == "mov_text":
        # A 16-bit length precedes the text, and style boxes follow it. Some cameras omit both.
        length = int.from_bytes(payload[:2], "big")
        if length <= len(payload) - 2:
            payload = payload[2 : 2 + length]
    encoding = "utf-16" if payload.startswith(codecs.BOM_UTF16_BE) else "utf-8"
    text = payload.decode(encoding, "replace")
    return text.replace("\\N", "\n") if codec in _ASS_CODECS else text
