"""The capture stage, which reads a video source and reopens it after a failure."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing

from tassel_edge.errors import MediaError
from tassel_edge.flight.capture.sources import FrameGenerator, VideoSource
from tassel_edge.flight.capture.timeouts import READ_TIMEOUT_S
from tassel_edge.flight.events import Notifier
from tassel_edge.flight.pipeline.drop_oldest_queue import DropOldestQueue
from tassel_edge.flight.pipeline.frames import CapturedFrame
from tassel_edge.media.video import VideoFrame

_LOGGER = logging.getLogger(__name__)
_RECONNECT_INTERVAL_S = 0.25


class CaptureStage:
    """Puts the frames of `source` in `output_queue`.

    Args:
        source: The video source.
        output_queue: The input of the detection stage.
        delay_s: The camera's latency, which is subtracted from each timestamp; None if unknown.
        is_video_frozen: Returns True if a live source must be reopened because it is frozen.
        notifier: Receives the notices on the topic "video".

    Attributes:
        corrupt_frame_count: The number of frames that were discarded as corrupt.
    """

    def __init__(
        self,
        source: VideoSource,
        *,
        output_queue: DropOldestQueue[CapturedFrame],
        delay_s: float | None,
        is_video_frozen: Callable[[], bool],
        notifier: Notifier,
    ) -> None:
        self.corrupt_frame_count = 0
        self._source = source
        self._output_queue = output_queue
        self._delay_s = delay_s
        self._is_video_frozen = is_video_frozen
        self._notifier = notifier

    def run(self, stop_event: threading.Event) -> None:
        """Capture until `stop_event` is set or a file ends. Live sources have unlimited retries."""
        if not self._source.is_live:
            self._replay_file(stop_event)
            return
        while not stop_event.is_set():
            _LOGGER.debug("Opening the %s source", self._source.kind)
            try:
                with closing(self._source.read_frames()) as frames:
                    self._capture_live_frames(frames, stop_event)
            except MediaError as error:
                self._report_no_video(str(error))
            stop_event.wait(_RECONNECT_INTERVAL_S)

    def _replay_file(self, stop_event: threading.Event) -> None:
        with closing(self._source.read_frames()) as frames:
            for frame in frames:
                if _wait_for_timestamp(frame, stop_event):
                    return
                self._forward_frame(frame)

    def _capture_live_frames(self, frames: FrameGenerator, stop_event: threading.Event) -> None:
        """Forward `frames` until the stream ends or freezes, or `stop_event` is set."""
        kind = self._source.kind
        first_valid_s = None
        last_valid_s = time.monotonic()
        for frame in frames:
            if _wait_for_timestamp(frame, stop_event):
                return
            if frame is not None:
                last_valid_s = time.monotonic()
                if first_valid_s is None:
                    first_valid_s = last_valid_s
                self._notifier.report_normal_status("video", f"{kind} video is coming in.")
                # Immediately after reopening, the frozen state describes the previous connection.
                if self._is_video_frozen() and last_valid_s - first_valid_s > READ_TIMEOUT_S:
                    _LOGGER.info("Reopening the %s source, because its video is frozen", kind)
                    return
            elif time.monotonic() - last_valid_s > READ_TIMEOUT_S:
                self._notifier.report_failure(
                    "video", f"{kind} video is corrupt.", "No frame can be counted."
                )
            self._forward_frame(frame)
        self._report_no_video("The stream has ended.")

    def _forward_frame(self, frame: VideoFrame | None) -> None:
        if frame is None:
            self.corrupt_frame_count += 1
        else:
            captured = CapturedFrame.from_arrival(frame.image, frame.time_s, self._delay_s)
            self._output_queue.put(captured)

    def _report_no_video(self, cause: str) -> None:
        self._notifier.report_failure("video", f"No {self._source.kind} video.", cause)


def _wait_for_timestamp(frame: VideoFrame | None, stop_event: threading.Event) -> bool:
    """Block until the timestamp of `frame`, and return whether `stop_event` is set."""
    return stop_event.wait(0 if frame is None else frame.time_s - time.monotonic())
