"""RTSP and V4L2 capture through PyAV."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any

import av

from tassel_edge.errors import MediaError
from tassel_edge.flight.capture.timeouts import OPEN_TIMEOUT_S, READ_TIMEOUT_S
from tassel_edge.flight.clock_sync import ClockOffsetEstimator
from tassel_edge.media.video import METADATA_DECODING_OPTIONS, VideoFrame
from tassel_edge.media.yuv import convert_video_frame

_MAX_LAG_S = 2
_POLL_INTERVAL_S = 0.002
# By default, FFmpeg probes a stream for several seconds before it returns the first packet.
_LOW_LATENCY_OPTIONS = {"probesize": "32", "analyzeduration": "1", "fpsprobesize": "0"}
# A blocking V4L2 read never times out. This flag has no name in the `fflags` option.
_AVFMT_FLAG_NONBLOCK = "4"


def read_rtsp_frames(url: str) -> Generator[VideoFrame | None, None, None]:
    """Yield the frames of the RTSP stream at `url`, and None for each corrupt frame."""
    options = {"rtsp_flags": "prefer_tcp", "allowed_media_types": "video"}
    return _read_frames(url, "rtsp", options)


def read_v4l2_frames(
    device: str, options: dict[str, str]
) -> Generator[VideoFrame | None, None, None]:
    """Yield the frames of `device`, opened with FFmpeg's `options`, and None for corrupt frames."""
    return _read_frames(device, "v4l2", options | {"fflags": _AVFMT_FLAG_NONBLOCK})


def _read_frames(
    address: str, format_name: str, options: dict[str, str]
) -> Generator[VideoFrame | None, None, None]:
    try:
        with av.open(
            address,
            "r",
            format_name,
            container_options=_LOW_LATENCY_OPTIONS | options,
            timeout=(OPEN_TIMEOUT_S, READ_TIMEOUT_S),
            **METADATA_DECODING_OPTIONS,
        ) as container:
            stream = next(iter(container.streams.video), None)
            if stream is None or stream.codec_context is None:
                raise MediaError("The source has no video stream that FFmpeg can decode.")
            with closing(_read_packets(container, stream)) as packets:
                yield from _decode_packets(stream, packets)
    # PyAV's exceptions are not chained, because they contain `address` and any password in it.
    except (av.ExitError, _ReadTimeoutError):
        raise MediaError("The source timed out.") from None
    except av.FFmpegError as error:
        raise MediaError(f"{error.strerror}.") from None


class _ReadTimeoutError(Exception):
    """A non-blocking source returned no packet within READ_TIMEOUT_S."""


def _read_packets(container: Any, stream: Any) -> Generator[Any, None, None]:
    last_packet_s = time.monotonic()
    while time.monotonic() - last_packet_s < READ_TIMEOUT_S:
        with suppress(BlockingIOError):
            for packet in map(_copy_packet, container.demux(stream)):
                last_packet_s = time.monotonic()
                if packet.size:
                    yield packet
            return
        time.sleep(_POLL_INTERVAL_S)
    raise _ReadTimeoutError


def _copy_packet(packet: Any) -> Any:
    """Return a copy of `packet` that remains valid after the container is closed.

    A V4L2 packet, and any raw frame decoded from it, points into a memory-mapped driver buffer.
    """
    copy: Any = av.Packet(packet.size)
    copy.update(packet)
    copy.pts = packet.pts
    copy.dts = packet.dts
    copy.is_corrupt = packet.is_corrupt
    return copy


def _decode_packets(stream: Any, packets: Iterator[Any]) -> Iterator[VideoFrame | None]:
    """Yield the decoded frames, and None for each from a corrupt frame until the next keyframe.

    Inter frames are predicted from earlier frames, so corruption propagates to them.
    """
    decoder = stream.codec_context
    # Frame threading adds latency, and slice threading disables the check for missing slices.
    decoder.thread_count = 1
    clock_offset = ClockOffsetEstimator()
    is_valid = False
    for packet in packets:
        arrival_s = time.monotonic()
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            is_valid = False
            yield None
            continue
        for frame in frames:
            if frame.is_corrupt or packet.is_corrupt:
                is_valid = False
            elif frame.key_frame:
                is_valid = True
            time_s = arrival_s
            if frame.pts is not None:
                time_s = clock_offset.to_local_time(float(frame.pts * stream.time_base), arrival_s)
            if arrival_s - time_s > _MAX_LAG_S:
                # The capture stage reopens the source, which discards the backlog.
                raise MediaError(
                    f"The stream lags by more than {_MAX_LAG_S} s: "
                    "the network or the decoder is too slow."
                )
            yield VideoFrame(convert_video_frame(frame, "video"), time_s) if is_valid else None
