"""Two dates of one 3D field, with other light, wind and tassels, and with wrong metadata."""

from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import pytest

from simulators.flights import CameraState
from simulators.rendered_flights import to_render_camera
from tassel_edge.field.alignment.date_alignment import align_surveys
from tassel_edge.field.ingest.tasks import PhotoTask
from tassel_edge.field.observation import ImageObservation
from tassel_edge.field.registration.height_estimation import HeightEstimate
from tassel_edge.field.survey import ObservationRef, Survey, count_views
from tassel_edge.geometry.ground_projection import Placement
from tassel_edge.geometry.similarity import Similarity2D, to_complex_points
from tassel_edge.media.pose import Lens, Pose
from tassel_export.rendering import MaizeField

HEIGHT_M = 25
CENTER = 3 + 3j
CAMERA = CameraState(3, 3, altitude_m=HEIGHT_M + 2.5, size_wh=(280, 280), focal_px=1250)
TASSEL_PX = 9


def build_reference(day, size_hw, centers_px):
    boxes_px = np.c_[centers_px - TASSEL_PX / 2, centers_px + TASSEL_PX / 2].astype(np.float32)
    observation = ImageObservation(
        source=f"{day}.jpg",
        size_hw=size_hw,
        boxes_px=boxes_px,
        scores=np.ones(len(boxes_px), np.float32),
        tassel_px=TASSEL_PX,
    )
    return ObservationRef(PhotoTask(Path(str(day))), 0, observation)


class RenderedDate:
    """One photo of the field, with its true tassels as detections."""

    def __init__(self, day, seed=3, tasselled_fraction=0.95):
        self.day = day
        field = MaizeField(
            seed,
            (6, 6),
            sway_m=0.05,
            tasselled_fraction=tasselled_fraction,
            row_azimuth_deg=20,
            light_seed=day,
        )
        self.image_bgr = field.render_image(to_render_camera(CAMERA), time_s=day)
        self.centers_px = CAMERA.project(field.locate_tassels(day))

    def build_survey(self, rotation_deg=0, offset_m=0, scale=1, sigma_m=2, has_tassels=True):
        """Return the survey, with the given errors of its heading, position and height."""
        centers_px = self.centers_px if has_tassels else self.centers_px[:0]
        pose = Pose(lens=Lens(CAMERA.focal_px / np.hypot(*CAMERA.size_wh)))
        scaled_rotation = scale * HEIGHT_M * np.exp(1j * np.radians(rotation_deg))
        placement = Placement.from_pose(CAMERA.size_wh, pose).apply_transform(
            Similarity2D(scaled_rotation, CENTER + offset_m)
        )
        views = [(build_reference(self.day, CAMERA.size_wh, centers_px), placement)]
        return Survey(
            date=date(2027, 7, self.day),
            views=views,
            counter=count_views(views),
            position_sigma_m=sigma_m,
        )


@pytest.fixture(scope="module")
def early():
    return RenderedDate(15, tasselled_fraction=0.4)


@pytest.fixture(scope="module")
def late():
    return RenderedDate(27)


@pytest.fixture(scope="module")
def load_preview(early, late):
    previews = {"15": early.image_bgr, "27": late.image_bgr}
    return lambda task, _: previews[task.path.name]


def load_no_preview(task, index):
    return None


def measure_error_m(survey):
    """Return the largest distance of the photo's corners from their true positions."""
    corners_px = np.array([(0, 0), (280, 0), (280, 280), (0, 280)])
    expected = CENTER + to_complex_points(corners_px - 140).conj() * HEIGHT_M / CAMERA.focal_px
    return abs(survey.views[0][1].to_ground(corners_px) - expected).max()


def list_warning_kinds(survey):
    return [warning.kind for warning in survey.warnings]


@pytest.mark.parametrize(
    ("rotation_deg", "offset_m", "scale"), [(29, 1.5 - 1j, 0.95), (-10, -2j, 1.2), (170, 1, 1)]
)
def test_later_date_moves_onto_earlier(early, late, load_preview, rotation_deg, offset_m, scale):
    surveys = [early.build_survey(), late.build_survey(rotation_deg, offset_m, scale)]

    first, second = align_surveys(surveys, load_preview)

    assert measure_error_m(first) < 0.001
    assert measure_error_m(second) < 0.15
    assert second.area_m2 == pytest.approx(first.area_m2, rel=0.05)
    assert list_warning_kinds(second) == ["dates-aligned"]
    assert first.position_sigma_m == pytest.approx(second.position_sigma_m, rel=0.01)
    assert first.position_sigma_m > 2  # either heading can be the wrong one


def test_date_without_tassels_moves_onto_more_accurate_date(early, late, load_preview):
    surveys = [early.build_survey(20, 1j, has_tassels=False), late.build_survey(sigma_m=0.03)]

    first, second = align_surveys(surveys, load_preview)

    assert measure_error_m(first) < 0.15
    assert measure_error_m(second) < 0.001
    assert first.position_sigma_m < 1


def test_date_with_doubtful_height_takes_the_scale_of_the_other(early, late, load_preview):
    surveys = [
        replace(early.build_survey(scale=1.3), height=HeightEstimate(scale_interval=(0.6, 1.1))),
        replace(late.build_survey(), height=HeightEstimate(scale_interval=(0.97, 1.03))),
    ]

    first, second = align_surveys(surveys, load_preview)

    assert max(measure_error_m(first), measure_error_m(second)) < 0.15
    assert first.height.scale_interval == pytest.approx((0.97, 1.03), abs=0.01)


def build_large_survey(day, tassels, ground_from_true):
    """Return 40 x 30 m of overlapping photos, with a random 70% of `tassels` detected."""
    tassels = tassels[np.random.default_rng(day).random(len(tassels)) < 0.7]
    views = []
    for nadir in (np.arange(5, 40, 7.5) + 1j * np.arange(5, 30, 7)[:, None]).ravel():
        placement = Placement.from_pose((500, 500), Pose(lens=Lens(1 / np.sqrt(2))))
        placement = placement.apply_transform(Similarity2D(10, nadir))
        centers_px = placement.to_image(tassels[placement.compute_border_distance_px(tassels) > 0])
        reference = build_reference(day, (500, 500), centers_px)
        views.append((reference, placement.apply_transform(ground_from_true)))
    return Survey(
        date=date(2027, 7, day), views=views, counter=count_views(views), position_sigma_m=2
    )


def test_large_survey_moves_as_one_body():
    rng = np.random.default_rng(0)
    tassels = rng.uniform(0, 40, 7000) + 0.76j * rng.integers(0, 40, 7000)
    error = Similarity2D(1.03 * np.exp(0.04j), 1.5 - 2j)
    surveys = [
        build_large_survey(15, tassels, Similarity2D()),
        build_large_survey(27, tassels, error),
    ]

    first, second = align_surveys(surveys, load_no_preview)

    nadirs = [[placement.nadir for _, placement in survey.views] for survey in (first, second)]
    assert nadirs[1] == pytest.approx(nadirs[0], abs=0.05)


def test_flight_logs_are_aligned_by_their_tassels(early, late):
    surveys = [early.build_survey(), late.build_survey(-25, 1 + 1j)]

    assert measure_error_m(align_surveys(surveys, load_no_preview)[1]) < 0.15


@pytest.mark.parametrize(("offset_m", "expected_sigma_m"), [(0, 0.03), (1.2, 0.6)])
def test_rtk_dates_keep_their_accuracy_only_if_they_agree(
    early, late, load_preview, offset_m, expected_sigma_m
):
    surveys = [early.build_survey(sigma_m=0.03), late.build_survey(0, offset_m, sigma_m=0.03)]

    aligned = align_surveys(surveys, load_preview)

    assert [survey.position_sigma_m for survey in aligned] == pytest.approx(
        [expected_sigma_m] * 2, rel=0.1
    )
    assert bool(aligned[1].warnings) == bool(offset_m)


def test_other_plants_in_parallel_rows_correct_only_the_heading(early):
    surveys = [early.build_survey(), RenderedDate(27, seed=4).build_survey(25)]

    _, second = align_surveys(surveys, load_no_preview)

    assert measure_error_m(second) < 0.15
    assert list_warning_kinds(second) == ["dates-aligned", "dates-not-aligned"]


def test_date_without_rows_or_plants_loses_accuracy(early, late):
    surveys = [early.build_survey(sigma_m=0.03), late.build_survey(sigma_m=0.03, has_tassels=False)]

    _, second = align_surveys(surveys, load_no_preview)

    assert measure_error_m(second) < 0.001
    assert second.position_sigma_m > 0.5
    assert list_warning_kinds(second) == ["dates-not-aligned"]


def test_dates_of_separate_ground_are_unchanged(early, late, load_preview):
    surveys = [early.build_survey(), late.build_survey(offset_m=50)]

    aligned = align_surveys(surveys, load_preview)

    assert [survey.views for survey in aligned] == [survey.views for survey in surveys]
    assert [(survey.position_sigma_m, survey.warnings) for survey in aligned] == [(2, [])] * 2
