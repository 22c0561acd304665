import cv2
import numpy as np
import pytest

from simulators.flights import CameraState
from simulators.rendered_flights import Conditions, plan_survey, render_flight, to_render_camera
from tassel_edge.detections import compute_box_centers
from tassel_export.rendering import MaizeField

SWAY_M = 0.08
CAMERA = CameraState(2, 2, yaw_deg=30, altitude_m=8.5, size_wh=(400, 300), focal_px=1100)


@pytest.fixture(scope="module")
def field():
    return MaizeField(1, (4, 4), slope=(0.2, -0.1), sway_m=SWAY_M, tasselled_fraction=0.5)


def test_tassels_follow_the_slope(field):
    design = np.c_[field.tassels_m[:, :2] - 2, np.ones(len(field.tassels_m))]

    *slope, height_m = np.linalg.lstsq(design, field.tassels_m[:, 2], rcond=None)[0]

    assert slope == pytest.approx([0.2, -0.1], abs=0.04)
    assert height_m == pytest.approx(2.5, abs=0.2)


def test_sway_has_the_given_amplitude(field):
    displacements_m = np.concatenate(
        [field.locate_tassels(time_s) - field.tassels_m for time_s in np.arange(0, 20, 0.13)]
    )

    variances_m2 = np.linalg.eigvalsh(np.cov(displacements_m[:, :2].T))

    assert np.sqrt(2 * variances_m2) == pytest.approx([SWAY_M / 2, SWAY_M], rel=0.05)


@pytest.mark.parametrize("time_s", [0, 0.6])
def test_detections_lie_at_the_projected_tassels(field, detector, time_s):
    image_bgr = field.render_image(to_render_camera(CAMERA), time_s)

    centers_px = compute_box_centers(detector.detect(image_bgr).boxes_px)

    def measure_error_px(tassels_m):
        offsets_px = centers_px[:, None] - CAMERA.project(tassels_m)
        return np.median(np.linalg.norm(offsets_px, axis=2).min(axis=1))

    assert len(centers_px) >= 8
    assert measure_error_px(field.locate_tassels(time_s)) < 5 < measure_error_px(field.tassels_m)


def test_culling_keeps_every_plant_in_view(field):
    wide_camera = CameraState(**vars(CAMERA) | {"size_wh": (640, 540)})

    image_bgr, wide_bgr = (
        field.render_image(to_render_camera(camera)) for camera in (CAMERA, wide_camera)
    )

    gray, crop = (
        cv2.cvtColor(image, cv2.COLOR_BGR2GRAY).ravel()
        for image in (image_bgr, wide_bgr[120:-120, 120:-120])
    )
    assert np.corrcoef(gray, crop)[0, 1] > 0.99  # the exposure and the noise differ


def test_render_flight_caches_images_and_consistent_truth(tmp_path):
    plan = plan_survey(pass_count=2, photos_per_pass=2, overlap=0.5, size_wh=(240, 180))

    flight = render_flight(2, plan, Conditions(slope=0), tmp_path)
    modified_ns = flight.image_paths[0].stat().st_mtime_ns
    cached = render_flight(2, plan, Conditions(slope=0), tmp_path)

    assert cached.image_paths[0].stat().st_mtime_ns == modified_ns
    assert len(cached.image_paths) == len(cached.cameras) == 4
    # Pose noise of about 0.1 m changes the footprint of so small a survey.
    assert cached.footprint.area == pytest.approx(1.5**2 * 240 * 180 * 0.0055**2, rel=0.2)
    assert 5 < len(cached.tassels_m) / cached.footprint.area < 10
