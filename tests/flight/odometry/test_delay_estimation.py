"""The video delay from simulated odometry and telemetry."""

import numpy as np
import pytest

from simulators.flights import FIELD_PROJECTION, generate_smooth_noise
from tassel_edge.field.registration.frame_tracker import TrackPoint
from tassel_edge.flight import Camera
from tassel_edge.flight.odometry.delay_estimation import DelayEstimator
from tassel_edge.geometry.similarity import Similarity2D
from tassel_edge.media.pose import Pose

TIMES_S = np.arange(-6, 16, 0.02)
HEIGHT_M = 10
GSD_M = 0.02  # of the grayscale frames
TURN = 5 * np.exp(1j * np.interp(TIMES_S, [6, 9], [0, np.pi]))
VELOCITIES = {
    "turn": TURN,
    "start": np.interp(TIMES_S, [5, 8], [0, 5]) + 0j,
    "reversal": np.interp(TIMES_S, [5, 10], [4, -4]) * 1j,
    "straight": np.full(len(TIMES_S), 5 + 0j),
    "hover": np.zeros(len(TIMES_S), complex),
}


def estimate_delay(route, delay_s, mount="gimbal", seed=0, gps_jump_m=0):
    """Return the estimate with 4 cm of sway, 5 cm of GPS noise and a wrong compass."""
    rng = np.random.default_rng(seed)

    def generate_noise(sigma, period_s):
        real, imaginary = (
            generate_smooth_noise(rng, len(TIMES_S), sigma, period_s / 0.02) for _ in range(2)
        )
        return real + 1j * imaginary

    velocities = VELOCITIES[route]
    positions = velocities.cumsum() * 0.02
    gps_positions = positions + generate_noise(0.05, 5) + gps_jump_m * (TIMES_S > 7)
    # A multirotor tilts toward its acceleration and against drag, and its camera looks backward.
    thrust = np.gradient(velocities, TIMES_S) + 0.2 * velocities
    tilts = -np.convolve(thrust, np.full(15, 1 / 15), "same") / 9.81
    centers = positions + generate_noise(0.04, 1.5) + HEIGHT_M * tilts * (mount == "fixed")
    camera = Camera(mount=mount)

    def get_pose(time_s):
        position, tilt = (np.interp(time_s, TIMES_S, each) for each in (gps_positions, tilts))
        angles_deg = 8, *np.degrees(np.arctan([tilt.imag, -tilt.real]))
        lon_lat_deg = FIELD_PROJECTION(position.real, position.imag, inverse=True)
        return Pose(lon_lat_deg, attitude=camera.compute_attitude(angles_deg))

    estimator = DelayEstimator(get_pose)
    for time_s in np.arange(0, 15, 0.1):
        center_px = np.interp(time_s - delay_s, TIMES_S, centers).conjugate() / GSD_M
        arrival_s = time_s + rng.uniform(-0.005, 0.005)
        point = TrackPoint(arrival_s, (270, 480), Similarity2D(1, center_px))
        estimator.add_point(point, starts_track=time_s == 0)
    return estimator.estimate


@pytest.mark.parametrize(
    ("route", "delay_s", "mount"),
    [
        ("turn", 0.3, "gimbal"),
        ("turn", 0.05, "fixed"),
        ("start", 1.2, "gimbal"),
        ("reversal", 0.15, "gimbal"),
        ("reversal", 0.6, "fixed"),
    ],
)
def test_one_maneuver_measures_delay(route, delay_s, mount):
    estimate = estimate_delay(route, delay_s, mount)

    assert estimate.is_measured
    assert estimate.delay_s == pytest.approx(delay_s, abs=min(0.05, 2 * estimate.sigma_s))


@pytest.mark.parametrize(("route", "gps_jump_m"), [("straight", 0), ("straight", 2), ("hover", 0)])
def test_constant_velocity_leaves_delay_unmeasured(route, gps_jump_m):
    assert not estimate_delay(route, 0.3, gps_jump_m=gps_jump_m).is_measured
