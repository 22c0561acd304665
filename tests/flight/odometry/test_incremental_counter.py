"""The live count over long flights, from projected ground-truth boxes."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from simulators.flights import (
    ALTITUDE_M,
    CANOPY_HEIGHT_M,
    LEAF_HEIGHT_M,
    build_pose,
    generate_smooth_noise,
    plan_lawnmower_route,
    simulate_flight,
)
from tassel_edge.field import Settings
from tassel_edge.field.observation import ImageObservation
from tassel_edge.field.registration.pairwise import RectifiedView
from tassel_edge.flight.odometry.incremental_counter import IncrementalCounter
from tassel_edge.geometry.similarity import (
    Similarity2D,
    to_complex_points,
)
from tassel_edge.media.pose import Pose

CORNERS_PX = np.array([(0, 0, 1), (800, 0, 1), (800, 600, 1), (0, 600, 1)])


def simulate_count(
    route,
    *,
    tasselled=0.9,
    dropped_frames=range(0),
    gps=True,
    gps_jump_frames=range(0),
    slope=0,
    sway_m=0,
    seed=0,
    **pose_errors,
):
    """Return the counter and its relative error, with 1 m of GPS drift and unreported tilt.

    The ground falls eastward by `slope`.
    """
    rng = np.random.default_rng(seed)
    cameras = simulate_flight(seed, route, 0.7, period=30)
    positions_m = np.stack(np.meshgrid(np.arange(-5, 70, 0.23), np.arange(-5, 25, 0.75)), -1)
    positions_m = positions_m[rng.random(positions_m.shape[:2]) < tasselled]
    tassels = np.c_[
        positions_m + rng.normal(0, 0.05, positions_m.shape),
        rng.normal(CANOPY_HEIGHT_M, 0.1, len(positions_m)) - slope * positions_m[:, 0],
    ]
    errors_m = np.transpose([generate_smooth_noise(rng, len(cameras), 0.7, 1500) for _ in range(2)])
    errors_m[list(gps_jump_frames)] += 100
    counter = IncrementalCounter()
    tree = KDTree(tassels[:, :2])
    visible_indices = set()
    previous = None
    for index, camera in enumerate(cameras):
        if index in dropped_frames:
            previous = None
            continue
        nearby = np.array(tree.query_ball_point((camera.east_m, camera.north_m), 4), int)
        phases = tassels[nearby, :2] @ [[1.5, 1], [1, -1.5]] + index * np.array([1.3, 0.9])
        swayed = tassels[nearby] + np.c_[sway_m * np.sin(phases), np.zeros(len(nearby))]
        pixels = camera.project(swayed) + rng.normal(0, 1.5, (len(nearby), 2))
        inside = ((pixels > 0) & (pixels < camera.size_wh)).all(axis=1)
        visible_indices.update(nearby[inside].tolist())
        motion = None
        if previous:
            leaf_height_m = LEAF_HEIGHT_M - slope * camera.east_m
            rays = (
                CORNERS_PX
                @ (
                    previous.image_from_ground(leaf_height_m)
                    @ np.linalg.inv(camera.image_from_ground(leaf_height_m))
                ).T
            )
            corner_pairs = (
                to_complex_points(CORNERS_PX[:, :2]),
                to_complex_points(rays[:, :2] / rays[:, 2:]),
            )
            motion = Similarity2D.fit_points(*corner_pairs).to_matrix()
        pose = build_pose(camera, errors_m[index], **pose_errors) if gps else Pose()
        observation = ImageObservation(
            source="",
            size_hw=(600, 800),
            boxes_px=np.c_[pixels[inside] - 15, pixels[inside] + 15],
            scores=np.ones(inside.sum()),
            tassel_px=31,
            time_s=0.15 * index,
            previous_from_image=motion,
        )
        counter.add(RectifiedView(observation, Settings().resolve_pose(pose)), None)
        previous = camera
    return counter, counter.counter.count / len(visible_indices) - 1


def compute_count_error(route, **conditions):
    return simulate_count(route, **conditions)[1]


OVERLAPPING_ROUTE = plan_lawnmower_route(0, 0, 40, 4, 2)
DISJOINT_ROUTE = plan_lawnmower_route(0, 0, 60, 4, 4)


@pytest.mark.parametrize(
    ("route", "conditions"),
    [
        (OVERLAPPING_ROUTE, {}),
        (OVERLAPPING_ROUTE, {"gps": False}),
        (OVERLAPPING_ROUTE, {"altitude_m": ALTITUDE_M + 1.5, "compass_deg": 8}),
        (OVERLAPPING_ROUTE, {"lens": None}),
        (OVERLAPPING_ROUTE, {"gps_jump_frames": range(2, 6)}),
        (OVERLAPPING_ROUTE, {"gps_jump_frames": range(30, 140)}),
        (OVERLAPPING_ROUTE, {"dropped_frames": range(70, 85)}),
        ([(0, 0), (20, 0), (20, 15), (0, 15), (0, 0), (20, 0)], {}),
    ],
    ids=["plain", "no-gps", "wrong-tags", "no-lens", "glitch", "jump", "lost-video", "loop"],
)
def test_relative_count_error_is_below_three_percent(route, conditions):
    assert compute_count_error(route, **conditions) == pytest.approx(0, abs=0.03)


@pytest.mark.parametrize(("route", "tasselled"), [(DISJOINT_ROUTE, 0.9), (OVERLAPPING_ROUTE, 0.1)])
def test_count_error_without_loop_closure_is_below_five_percent(route, tasselled):
    assert compute_count_error(route, tasselled=tasselled) == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize("takeoff_offset_m", [-5, 5])
def test_count_and_height_hold_on_slope_in_wind_after_takeoff_from_other_ground(takeoff_offset_m):
    """The flight ends 14 m east, where the ground is 1.4 m lower."""
    route = plan_lawnmower_route(0, 0, 14, 4, 2)

    counter, error = simulate_count(
        route, slope=0.1, sway_m=0.05, altitude_m=ALTITUDE_M + takeoff_offset_m
    )

    assert error == pytest.approx(0, abs=0.03)
    assert counter.height_offset_m == pytest.approx(1.4 - takeoff_offset_m, abs=1)
