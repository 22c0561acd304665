from tassel_edge import MediaError
from tassel_edge.flight.capture.sources import VideoSource
from tassel_edge.flight.events import Notifier
from tassel_edge.flight.pipeline.capture_stage import CaptureStage
from tassel_edge.flight.pipeline.drop_oldest_queue import DropOldestQueue
from tassel_edge.media.video import VideoFrame


def test_capture_resumes_within_half_second_of_source_recovery(clock, notices):
    recovery_s = clock.monotonic() + 60.1
    output_queue = DropOldestQueue(max_size=1)

    def read_frames():
        if clock.monotonic() < recovery_s:
            raise MediaError("Connection refused.")
        yield VideoFrame("image", clock.monotonic())

    class FakeStopEvent:
        """Waits in simulated time, and is set by the first captured frame."""

        frame = None

        def is_set(self):
            self.frame = self.frame or output_queue.get(timeout_s=0)
            return self.frame is not None

        def wait(self, timeout_s):
            clock.advance(timeout_s)
            return self.is_set()

    stop_event = FakeStopEvent()
    stage = CaptureStage(
        VideoSource("RTSP", read_frames),
        output_queue=output_queue,
        delay_s=0,
        is_video_frozen=lambda: False,
        notifier=Notifier(notices.append),
    )

    stage.run(stop_event)

    assert 0 <= stop_event.frame.time_s - recovery_s < 0.5
    assert [notice.message for notice in notices] == [
        "No RTSP video. Connection refused.",
        "RTSP video is coming in.",
        "No RTSP video. The stream has ended.",
    ]
