import os
from contextlib import closing
from pathlib import Path

import pytest

from flight.helpers import IMAGE_SIZE_WH
from flight.timing import ManualClock, extend_timeouts, install_clock
from simulators.flights import CameraState, SimulatedField
from simulators.vehicle import FakeMavlinkEndpoint, MavlinkSender
from tassel_edge import Detector
from tassel_edge.datasets.render import render_field
from tassel_edge.flight.mavlink.connection import MAX_STATUSTEXT_BYTES, STATUSTEXT_PREFIX


@pytest.fixture(scope="module", autouse=True)
def extended_timeouts():
    """A test of a timeout shortens that one again."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        extend_timeouts(monkeypatch.setattr)
        yield


@pytest.fixture
def clock(monkeypatch):
    clock = ManualClock()
    install_clock(clock, monkeypatch.setattr)
    return clock


@pytest.fixture
def child_python_path(monkeypatch):
    """A child process can then import `flight.timing` and `flight.log_simulation`."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)


@pytest.fixture(scope="session")
def simulated_field():
    return SimulatedField(21, 15, 6)


@pytest.fixture(scope="session")
def hover_state():
    return CameraState(4, 3, size_wh=IMAGE_SIZE_WH)


@pytest.fixture(scope="session")
def hover_image(simulated_field, hover_state):
    return simulated_field.render_image(hover_state)


@pytest.fixture(scope="session")
def small_field():
    """A rendered image with tassels at the model's size, for tests that need only some count."""
    field = render_field(seed=1, size_hw=(320, 416), tassel_px=31)
    field.image_bgr.flags.writeable = False
    return field


@pytest.fixture(scope="session")
def fixed_scale_detector():
    """It skips the scale search, which dominates the run time on sparse images."""
    with Detector(tassel_px=31) as detector:
        yield detector


@pytest.fixture
def mavlink_endpoint():
    with closing(FakeMavlinkEndpoint()) as endpoint:
        yield endpoint


@pytest.fixture
def autopilot(mavlink_endpoint, clock):
    return MavlinkSender(mavlink_endpoint.write, clock=clock)


@pytest.fixture
def notices():
    """A list for `on_notice`. At teardown, each summary in it must fit in a STATUSTEXT."""
    notices = []
    yield notices
    for notice in notices:
        assert notice.summary
        assert notice.message.startswith(notice.summary)
        if notice.topic != "link":
            assert len((STATUSTEXT_PREFIX + notice.summary).encode("ascii")) <= MAX_STATUSTEXT_BYTES
