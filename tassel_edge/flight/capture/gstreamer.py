"""GStreamer capture through OpenCV, for a Jetson's CSI cameras and hardware decoder."""

import re
import time
from collections.abc import Generator
from typing import cast

import cv2

from tassel_edge.array_types import UInt8Array
from tassel_edge.errors import BackendUnavailableError, MediaError
from tassel_edge.flight.capture.timeouts import OPEN_TIMEOUT_S, READ_TIMEOUT_S
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.video import VideoFrame

_CSI_PIPELINE_TEMPLATE = (
    "nvarguscamerasrc sensor-id={} ! video/x-raw(memory:NVMM),width=1920,height=1080,framerate=30/1"
    " ! nvvidconv ! video/x-raw,format=BGRx"
)
_BGR_APPSINK = (
    " ! videoconvert ! video/x-raw,format=BGR ! appsink max-buffers=1 drop=true sync=false"
)
_FIRST_FRAME_ATTEMPT_COUNT = 3  # a camera that is starting up can exceed READ_TIMEOUT_S


def build_pipeline(source: str) -> str | None:
    """Return the pipeline for `source`, or None if `source` is neither csi:N nor a pipeline.

    Raises:
        BackendUnavailableError: OpenCV was built without GStreamer.
    """
    if csi_match := re.fullmatch(r"csi:(?://)?(\d+)", source):
        source = _CSI_PIPELINE_TEMPLATE.format(csi_match[1])
    if not re.match(r"\s*\w+\s+(.*\s)?!\s", source, re.DOTALL):
        return None
    if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        raise BackendUnavailableError(
            "The installed OpenCV has no GStreamer support, which all PyPI builds omit. On a "
            "Jetson, run `make install-jetson` to use JetPack's OpenCV. On other machines, use an "
            "rtsp:// or /dev/videoN source."
        )
    return source if "appsink" in source else source + _BGR_APPSINK


def read_pipeline_frames(pipeline: str) -> Generator[VideoFrame, None, None]:
    """Yield the frames of `pipeline`, timestamped on arrival, and raise MediaError on a timeout."""
    properties = [
        cv2.CAP_PROP_OPEN_TIMEOUT_MSEC,
        OPEN_TIMEOUT_S * 1000,
        cv2.CAP_PROP_READ_TIMEOUT_MSEC,
        READ_TIMEOUT_S * 1000,
    ]
    capture = cv2.VideoCapture(pipeline, cv2.CAP_GSTREAMER, properties)
    try:
        if not capture.isOpened():
            raise MediaError("The pipeline failed to start. Run gst-launch-1.0 for the cause.")
        has_frame = any(capture.grab() for _ in range(_FIRST_FRAME_ATTEMPT_COUNT))
        while has_frame:
            arrival_s = time.monotonic()
            is_retrieved, image_bgr = capture.retrieve()
            if is_retrieved:
                image = ImagePyramid.from_array(
                    cast(UInt8Array, image_bgr), "video", is_video_frame=True
                )
                yield VideoFrame(image, arrival_s)
            has_frame = capture.grab()
        raise MediaError("The source timed out.")
    finally:
        capture.release()
