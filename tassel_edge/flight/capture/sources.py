"""Parsing of video sources. A source can contain a password, so messages never include a URL."""

import os
import re
import time
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl

from tassel_edge.errors import MediaError
from tassel_edge.flight.capture import ffmpeg, gstreamer
from tassel_edge.media.video import VideoFrame, probe_video, read_frames

# Timestamps are on the `time.monotonic` clock. None represents a corrupt frame.
FrameGenerator = Generator[VideoFrame | None, None, None]
_V4L2_PATTERN = re.compile(r"(?:v4l2:|(?=/dev/(?:video|v4l/)))(?P<device>[^?]+)\??(?P<query>.*)")
_LIVE_SOURCE_FORMATS = "an rtsp:// URL, /dev/videoN, csi:N or a GStreamer pipeline"


class VideoSource(NamedTuple):
    """A video source that can be opened repeatedly.

    Attributes:
        kind: The name of the source type in notices.
        read_frames: Opens the source and yields its frames. A failure raises MediaError.
        is_live: False for a file, which is not reopened.
    """

    kind: str
    read_frames: Callable[[], FrameGenerator]
    is_live: bool = True


def parse_source(source: str) -> VideoSource:
    """Return the `VideoSource` for `source`. A camera is not opened, as it may still be booting.

    Raises:
        MediaError: `source` is neither a live source nor a readable video file.
        BackendUnavailableError: `source` requires GStreamer, and OpenCV was built without it.
    """
    if re.match(r"rtsps?://", source, re.IGNORECASE):
        return VideoSource("RTSP", partial(ffmpeg.read_rtsp_frames, source))
    if match := _V4L2_PATTERN.fullmatch(source):
        options = dict(parse_qsl(match["query"]))
        return VideoSource("V4L2", partial(ffmpeg.read_v4l2_frames, match["device"], options))
    if os.path.isfile(source):  # noqa: PTH113 (Path.is_file raises OSError for a long pipeline)
        path = Path(source)
        probe_video(path)
        return VideoSource("file", partial(_replay_file, path), is_live=False)
    if pipeline := gstreamer.build_pipeline(source):
        return VideoSource("GStreamer", partial(gstreamer.read_pipeline_frames, pipeline))
    may_contain_password = re.search(r"[:@=]", source)
    if may_contain_password or not source:
        raise MediaError(f"source must be an existing file, {_LIVE_SOURCE_FORMATS}.")
    raise MediaError(f"no such file. A live source must be {_LIVE_SOURCE_FORMATS}.", path=source)


def _replay_file(path: Path) -> FrameGenerator:
    """Yield the frames of `path`, with timestamps shifted so that the first is the current time."""
    offset_s = None
    with closing(read_frames(path)) as frames:
        for image, time_s in frames:
            if offset_s is None:
                offset_s = time.monotonic() - time_s
            yield VideoFrame(image, time_s + offset_s)
