"""`Flight` with RTK telemetry, and video whose delay is not stated."""

import numpy as np
import pytest

from flight.helpers import deliver_state, process_frame
from simulators.flights import FIELD_PROJECTION, CameraState
from tassel_edge.field import count_field
from tassel_edge.field.flight_log import read_observations
from tassel_edge.flight import Camera, Flight

DELAY_S = 0.3
SPEED_M_S = 3
SIZE_WH = (320, 240)
FOV_DEG = 2 * np.degrees(np.arctan(np.hypot(*SIZE_WH) / 2 / CameraState.focal_px))
RTK_FIX_TYPE = 6


def compute_east_m(time_s):
    """The aircraft flies east, and reverses at 3 m/s2 from 3 s on."""
    return 2 + SPEED_M_S * time_s - 1.5 * max(0, time_s - 3) ** 2


@pytest.fixture
def record_flight(
    simulated_field, mavlink_endpoint, autopilot, clock, fixed_scale_detector, notices, tmp_path
):
    def record_flight(duration_s):
        """Return the results of a flight, and the true east position of each frame."""
        results, true_east_m = [], []
        with Flight(
            log=tmp_path,
            mavlink=mavlink_endpoint.url,
            camera=Camera(fov_deg=FOV_DEG),
            detector=fixed_scale_detector,
            on_result=results.append,
            on_notice=notices.append,
        ) as flight:
            autopilot.send_heartbeat()
            for time_s in np.arange(-2.5, duration_s, 0.125):
                autopilot.send_fix_type(RTK_FIX_TYPE)
                deliver_state(flight, autopilot, compute_east_m(time_s), 3)
                if time_s >= 0:
                    true_east_m.append(compute_east_m(time_s - DELAY_S))
                    state = CameraState(true_east_m[-1], 3, size_wh=SIZE_WH)
                    process_frame(flight, simulated_field.render_image(state))
                clock.advance(0.125)
        return results, true_east_m

    return record_flight


def get_east_m(pose):
    return FIELD_PROJECTION(*pose.lon_lat_deg)[0]


def test_turn_measures_delay_and_corrects_earlier_keyframes(record_flight, notices, tmp_path):
    results, true_east_m = record_flight(5.5)

    assert get_east_m(results[0].pose) == pytest.approx(true_east_m[0] + 0.9, abs=0.02)
    assert get_east_m(results[-1].pose) == pytest.approx(true_east_m[-1], abs=0.1)
    assert [notice.is_fault for notice in notices if notice.topic == "delay"][-1] is False
    observations = [each for each, _ in read_observations(next(tmp_path.glob("*.sqlite")), 0, 99)]
    errors_m = [
        get_east_m(observation.pose) - compute_east_m(observation.time_s - 2.5 - DELAY_S)
        for observation in observations
    ]
    # The correction is linear, so it misses up to 0.14 m of the first deceleration.
    assert np.abs(errors_m).max() < 0.25
    assert np.median(np.abs(errors_m)) < 0.08
    assert max(observation.pose.accuracy_m for observation in observations) < 0.2


def test_unmeasured_delay_lowers_stated_accuracy(record_flight, tmp_path):
    results, _ = record_flight(1)

    error_m = SPEED_M_S * DELAY_S
    assert results[-1].pose.accuracy_m == pytest.approx(error_m, rel=0.05)
    assert count_field(tmp_path).get_summary()["position_accuracy_m"] > 0.95 * error_m
