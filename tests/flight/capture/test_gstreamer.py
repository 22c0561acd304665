"""GStreamer capture, with a fake `cv2.VideoCapture`."""

import cv2
import pytest

from simulators.vehicle import wait_until
from tassel_edge import BackendUnavailableError
from tassel_edge.flight import Flight


def test_csi_source_without_gstreamer_raises_with_install_hint():
    if cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        pytest.skip("the installed OpenCV has GStreamer support")

    with pytest.raises(BackendUnavailableError, match=r"no GStreamer.*make install-jetson"):
        Flight("csi:0")


def test_stalled_pipeline_is_released_and_reopened(small_field, detector, notices, monkeypatch):
    captures = []

    class FakeVideoCapture:
        """Returns one frame, then times out."""

        def __init__(self, pipeline, api, properties):
            assert all(capture.is_released for capture in captures)
            assert pipeline.startswith("nvarguscamerasrc sensor-id=1 ")
            assert pipeline.count("appsink") == 1
            assert api == cv2.CAP_GSTREAMER
            assert cv2.CAP_PROP_READ_TIMEOUT_MSEC in properties[::2]
            self.is_released = False
            self._grab_results = iter([True, False])
            captures.append(self)

        def isOpened(self):
            return True

        def grab(self):
            return next(self._grab_results)

        def retrieve(self):
            return True, small_field.image_bgr.copy()

        def release(self):
            self.is_released = True

    monkeypatch.setattr(cv2, "VideoCapture", FakeVideoCapture)
    monkeypatch.setattr(cv2.videoio_registry, "hasBackend", lambda _: True)

    with Flight("csi:1", detector=detector, on_notice=notices.append) as flight:
        wait_until(lambda: flight.status.frames > 1)

    assert captures[-1].is_released
