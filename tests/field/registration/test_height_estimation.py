"""Scale and positions on slopes, with a take-off offset, laser ranges or a surface model."""

import numpy as np
import pytest
import rasterio

from projected_surveys import (
    ProjectedField,
    count_projected_views,
    plan_cameras,
    replace_observation,
    replace_pose,
)
from simulators.flights import CANOPY_HEIGHT_M, FIELD_PROJECTION
from tassel_edge import SettingError
from tassel_edge.field import count_field
from tassel_edge.field.plots.statistics import compute_sample_statistics

SAMPLE_CAMERAS = plan_cameras(1, 5, spacing_m=(12, 0))


def compute_position_errors_m(survey, field):
    true_points = field.tassels_m[:, :2] @ (1, 1j)
    return abs(survey.tassels["point"][:, None] - true_points).min(axis=1)


def list_heights_m(survey):
    return [placement.gsd * SAMPLE_CAMERAS[0].focal_px for _, placement in survey.views]


def write_surface_model(path, gradient, *, pixel_m=1, unit=None, band_count=1):
    """Write the elevations of a plane that is 300 m high at the origin, up to 40 m east of it."""
    transform = rasterio.Affine(pixel_m, 0, -40, 0, -pixel_m, 40)
    rows, columns = np.indices((80 // pixel_m, 80 // pixel_m)) + 0.5
    elevations_m = (
        300 + gradient[0] * (pixel_m * columns - 40) + gradient[1] * (40 - pixel_m * rows)
    )
    layout = *rows.shape, band_count, FIELD_PROJECTION.crs.to_wkt(), transform, "float32"
    with rasterio.open(path, "w", "GTiff", *layout) as file:
        file.write(np.float32([elevations_m / (0.3048 if unit else 1)] * band_count))
        file.units = [unit] * band_count
    return path


@pytest.mark.parametrize("takeoff_offset_m", [5, -5])
def test_rtk_survey_on_slope_has_true_positions_count_and_area(takeoff_offset_m):
    field = ProjectedField(1, plan_cameras(2, 7), gradient=(-0.09, 0.05))

    survey = count_projected_views(
        field.create_observations(sway_m=0.08, takeoff_offset_m=takeoff_offset_m)
    )

    assert survey.count == pytest.approx(len(field.list_visible_tassels()), rel=0.02)
    assert survey.area_m2 == pytest.approx(field.compute_area_m2(), rel=0.02)
    assert np.median(compute_position_errors_m(survey, field)) < 0.08  # the amplitude of the sway
    assert survey.warnings == []


def test_tracked_keyframes_on_slope_have_true_area():
    field = ProjectedField(2, plan_cameras(1, 12, spacing_m=(1.5, 0)), gradient=(-0.1, 0))
    views = field.create_observations(takeoff_offset_m=5, gps_sigma_m=0.1)
    for index, camera in enumerate(field.cameras):
        shift_px = 1.5 * camera.focal_px / (field.get_height_m(camera) + 1)  # on the leaves
        motion = np.array([[1, 0, shift_px], [0, 1, 0], [0, 0, 1]]) if index else None
        views[index] = replace_observation(
            views[index], time_s=0.3 * index, previous_from_image=motion, has_features=False
        )

    survey = count_projected_views(views)

    assert survey.count == pytest.approx(len(field.list_visible_tassels()), rel=0.02)
    assert survey.area_m2 == pytest.approx(field.compute_area_m2(), rel=0.04)


def test_intervals_cover_true_density_with_noisy_gps_and_takeoff_offset():
    covered_count = 0
    for seed in range(8):
        field = ProjectedField(seed, plan_cameras(1, 5))
        views = field.create_observations(takeoff_offset_m=seed - 3, gps_sigma_m=0.5)
        low, high = count_projected_views(views).intervals.tassels_per_m2
        covered_count += low < len(field.list_visible_tassels()) / field.compute_area_m2() < high
        assert high < 3 * low  # the offsets alone span a factor of 4
    assert covered_count >= 7


@pytest.mark.parametrize("takeoff_offset_m", [5, -5])
def test_crop_corrects_height_of_sample_photos_and_warns(takeoff_offset_m):
    field = ProjectedField(3, SAMPLE_CAMERAS)

    survey = count_projected_views(field.create_observations(takeoff_offset_m=takeoff_offset_m))

    low, high = compute_sample_statistics(survey).interval
    assert survey.area_m2 == pytest.approx(field.compute_area_m2(), rel=0.05)
    assert low < len(field.list_visible_tassels()) / field.compute_area_m2() < high
    assert "height-contradicted" in [warning.kind for warning in survey.warnings]


@pytest.mark.parametrize("row_spacing_m", [0.5, 0.65, 0.9])
def test_unusual_row_spacing_does_not_override_correct_height(row_spacing_m):
    views = ProjectedField(4, SAMPLE_CAMERAS, row_spacing_m=row_spacing_m).create_observations()

    survey = count_projected_views(views)

    assert (survey.height_m, survey.warnings) == (pytest.approx(10), [])


def test_crop_does_not_override_explicit_altitude():
    views = ProjectedField(3, SAMPLE_CAMERAS).create_observations()

    assert count_projected_views(views, altitude_m=17.5).height_m == pytest.approx(15)


@pytest.mark.parametrize(
    ("depths_m", "takeoff_offset_m"),
    [
        ([2.5], 0),
        ([0, 2.5, 0.1, 1.4, 0], 0),
        ([0, 2.5, 0.1, 2.5, 0], -3),
        ([0, 0, 2.5, 0, 0], None),
    ],
    ids=["one-photo", "samples", "takeoff-offset", "no-barometer"],
)
def test_laser_return_from_alley_does_not_raise_height(depths_m, takeoff_offset_m):
    views = ProjectedField(5, SAMPLE_CAMERAS[: len(depths_m)]).create_observations()
    altitude_m = None if takeoff_offset_m is None else 12.5 + takeoff_offset_m
    views = [
        replace_pose(
            view,
            canopy_distance_m=10 + depth_m,
            height_m=10 + depth_m + CANOPY_HEIGHT_M,
            relative_altitude_m=altitude_m,
        )
        for view, depth_m in zip(views, depths_m, strict=True)
    ]

    assert list_heights_m(count_projected_views(views)) == pytest.approx([10] * len(views), abs=0.3)


@pytest.mark.parametrize(("pixel_m", "unit"), [(1, None), (10, None), (1, "ft")])
def test_surface_model_gives_heights_of_sample_photos(pixel_m, unit, tmp_path):
    field = ProjectedField(6, SAMPLE_CAMERAS[:3], gradient=(-0.1, 0.05))
    path = write_surface_model(tmp_path / "dem.tif", field.gradient, pixel_m=pixel_m, unit=unit)

    survey = count_projected_views(
        field.create_observations(takeoff_offset_m=5), surface_model=path, takeoff_elevation_m=295
    )

    assert survey.area_m2 == pytest.approx(field.compute_area_m2(), rel=0.005)
    assert compute_position_errors_m(survey, field).max() < 0.15
    assert survey.warnings == []


def test_photos_outside_surface_model_are_reported(tmp_path):
    views = ProjectedField(6, SAMPLE_CAMERAS).create_observations()

    survey = count_projected_views(
        views, surface_model=write_surface_model(tmp_path / "a.tif", (0, 0))
    )

    (warning,) = survey.warnings
    assert (warning.kind, warning.endswith("of 4.jpg.")) == ("surface-model-incomplete", True)


def test_invalid_surface_options_are_rejected(tmp_path):
    color_path = write_surface_model(tmp_path / "a.tif", (0, 0), band_count=3)

    with pytest.raises(SettingError, match="one band of elevations"):
        count_field(tmp_path, surface_model=color_path)
    with pytest.raises(SettingError, match="requires surface_model"):
        count_field(tmp_path, takeoff_elevation_m=300)
