import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import run_python
from tassel_edge.field import FieldCounter, Placement
from tassel_edge.geometry.similarity import Similarity2D
from tassel_edge.media.pose import Attitude, Lens, Pose

BARREL_LENS = Lens(0.6, (0.01, -0.005), (-0.2, 0.05, 0.001, -0.001, 0))


def add_view(counter, tassels, placement):
    pixels = placement.to_image(tassels)[placement.compute_border_distance_px(tassels) > 0]
    counter.add(np.c_[pixels - 5, pixels + 5], placement)


@given(st.integers(0, 999), st.integers(1, 8))
def test_counter_counts_each_tassel_once_in_any_view_order(seed, view_count):
    rng = np.random.default_rng(seed)
    tassels = rng.uniform(-20, 20, (3000, 2)) @ [1, 1j]
    rectified = Placement.from_pose(
        (600, 800), Pose(lens=Lens(1), attitude=Attitude.of_gimbal(0, -80, 0))
    )
    rotations = 10 * np.exp(2j * np.pi * rng.random(view_count))
    translations = rng.normal(0, 3, (view_count, 2)) @ [1, 1j]
    transforms = map(Similarity2D, rotations, translations)
    placements = [rectified.apply_transform(transform) for transform in transforms]
    counter = FieldCounter(0.2)
    for placement in placements:
        add_view(counter, tassels, placement)

    border_distances_px = np.max(
        [placement.compute_border_distance_px(tassels) for placement in placements], axis=0
    )
    counted = counter.tassels()["point"]
    assert len(np.unique(counted.round(4))) == len(counted) == counter.count
    # Where two image borders cross, neither view covers the cell completely.
    assert (border_distances_px > 30).sum() <= counter.count <= (border_distances_px > 0).sum()
    assert counter.count >= (border_distances_px > 0).sum() - view_count + 1


@pytest.mark.parametrize("order", [1, -1])
def test_high_resolution_view_replaces_low_resolution_view(order):
    rectified = Placement.from_pose((600, 800), Pose())
    counter = FieldCounter()
    tassels = np.array([0, 1, 1j]) + 0.1
    for visible, placement in [
        (tassels[:0], rectified.apply_transform(Similarity2D(20, 0))),
        (tassels, rectified.apply_transform(Similarity2D(5, 0))),
    ][::order]:
        pixels = placement.to_image(visible)
        counter.add(np.c_[pixels - 5, pixels + 5], placement, is_frame=True)

    assert counter.count == 3


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("sharpness", "expected_area"), [(0.05, 4 * 6), (0.17, 6 * 6), (None, 6 * 6)]
)
def test_overlap_is_assigned_to_distinctly_sharper_view(order, sharpness, expected_area):
    """The views are 8 x 6 m and overlap by half. The other one has a sharpness of 0.2."""
    rectified = Placement.from_pose((600, 800), Pose())
    counter = FieldCounter(0.1)

    for east, view_sharpness in [(0, sharpness), (4, 0.2)][::order]:
        placement = rectified.apply_transform(Similarity2D(10, east))
        counter.add(np.empty((0, 4)), placement, sharpness=view_sharpness)

    expected_areas = [expected_area, 12 * 6 - expected_area]
    assert counter.compute_owned_areas()[::order] == pytest.approx(expected_areas, abs=1)


def test_repeated_view_adds_no_area():
    transform = Similarity2D(10 * np.exp(0.5j), 3j)
    placement = Placement.from_pose((600, 800), Pose()).apply_transform(transform)
    counter = FieldCounter()

    for _ in range(3):
        counter.add(np.empty((0, 4)), placement)

    assert counter.area == pytest.approx(6 * 8, rel=0.005)
    assert counter.compute_coverage(np.array([3j, 30])).tolist() == [1, 0]


def test_distorted_placement_round_trips_and_excludes_distant_points():
    placement = Placement.from_pose((600, 800), Pose(lens=BARREL_LENS))
    pixels = np.random.default_rng(0).random((50, 2)) * (800, 600)

    assert placement.to_image(placement.to_ground(pixels)) == pytest.approx(pixels, abs=0.5)
    assert (placement.compute_border_distance_px(np.linspace(1.5, 9, 200) + 0j) < 0).all()


def test_counter_imports_no_field_extra_dependency():
    script = "import sys; from tassel_edge.field import FieldCounter; print(*sys.modules)"

    assert not {"rasterio", "scipy", "shapely", "pyproj"} & {*run_python(script).stdout.split()}


def test_counter_counts_seam_tassels_once_despite_position_noise():
    rng = np.random.default_rng(0)
    counter = FieldCounter(0.25)
    on_seam = 1j * np.arange(-2, 2, 0.25)

    for east in (-1, 1):
        placement = Placement.from_pose((600, 800), Pose()).apply_transform(Similarity2D(10, east))
        add_view(counter, on_seam + rng.normal(0, 0.02, len(on_seam)), placement)

    assert sorted(counter.tassels()["point"].imag) == pytest.approx(on_seam.imag)
