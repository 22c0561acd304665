from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest

from tassel_edge.detections import DetectionWarning
from tassel_edge.field.registration.keyframes import FrameDefect
from tassel_edge.flight.events import Notifier
from tassel_edge.flight.pipeline.health_monitor import HealthMonitor
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.pose import Pose


@pytest.fixture
def monitor(notices):
    return HealthMonitor(Notifier(notices.append))


def check_frame(monitor, time_s, warning_kinds=()):
    image = ImagePyramid.from_array(np.zeros((32, 32, 3), np.uint8))
    detections = SimpleNamespace(warnings=[DetectionWarning(kind, "") for kind in warning_kinds])
    monitor.check_frame(image, Pose(), detections, time_s)


@pytest.mark.parametrize(
    ("warning_kind", "topic"),
    [("coarse", "height"), ("blurred", "image"), ("exposure", "image"), ("grayscale", "image")],
)
def test_monitor_reports_detection_warning_and_recovery_once(warning_kind, topic, monitor, notices):
    for time_s, warning_kinds in enumerate([[], [warning_kind], [warning_kind], [], []]):
        check_frame(monitor, time_s, warning_kinds)

    assert [notice.is_fault for notice in notices if notice.topic == topic] == [True, False]


@pytest.mark.parametrize("defect", get_args(FrameDefect))
def test_monitor_reports_defect_only_after_one_second(defect, monitor, notices):
    for time_s, frame_defect in enumerate([defect, defect, defect, None]):
        monitor.record_tracking_result(time_s, frame_defect)
        check_frame(monitor, time_s)

    assert [notice.message for notice in notices if notice.topic == "count"] == [
        "Counting.",
        f"Not counting: the video is {defect}.",
        "Counting.",
    ]
