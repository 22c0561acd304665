"""Registration of views whose image features or tassels fail to match."""

import numpy as np
import pytest

from projected_surveys import (
    ProjectedField,
    count_projected_views,
    plan_cameras,
    remove_features,
    remove_tassels,
    replace_observation,
)
from tassel_edge.media.pose import Pose


def remove_metadata(views):
    return [replace_observation(view, pose=Pose()) for view in views]


def list_warning_kinds(survey):
    return [warning.kind for warning in survey.warnings]


@pytest.mark.parametrize("has_metadata", [True, False])
def test_tassel_constellations_register_photos_without_feature_matches(has_metadata):
    field = ProjectedField(1, plan_cameras(1, 5))
    views = list(map(remove_features, field.create_observations(sway_m=0.05, gps_sigma_m=1)))

    survey = count_projected_views(views if has_metadata else remove_metadata(views))

    assert survey.unregistered == []
    assert survey.count == pytest.approx(len(field.list_visible_tassels()), rel=0.02)


def test_edge_on_leaves_takes_the_parallax_of_its_neighbors():
    """The leaves lie 1.2 m below the tassels, which would shorten two baselines by 0.2 m each."""
    views = ProjectedField(2, plan_cameras(1, 5, spacing_m=(3.4, 0))).create_observations()
    views[2] = remove_tassels(views[2])

    survey = count_projected_views(remove_metadata(views))

    baselines_px = abs(np.diff([placement.nadir for _, placement in survey.views]))
    assert baselines_px == pytest.approx([baselines_px[0]] * 4, rel=0.03)


def test_unmatched_photos_without_gps_are_reported():
    views = ProjectedField(3, plan_cameras(1, 6, spacing_m=(8, 0))).create_observations()

    survey = count_projected_views(remove_metadata(views))

    assert survey.count == sum(len(view.observation.scores) for view in views)
    assert len(survey.unregistered) == 6
    assert "disconnected" in list_warning_kinds(survey)
    assert survey.intervals.tassel_count[0] < survey.count / 4


def test_photos_that_gps_shows_to_be_separate_are_samples_without_warning():
    views = ProjectedField(3, plan_cameras(1, 4, spacing_m=(10, 0))).create_observations(
        gps_sigma_m=0.5
    )

    survey = count_projected_views(views)

    assert (survey.kind, survey.unregistered, survey.warnings) == ("samples", [], [])


def test_unmatched_photo_between_matching_neighbors_is_not_counted_twice():
    field = ProjectedField(4, plan_cameras(1, 5))
    views = field.create_observations()
    views[2] = ProjectedField(5, field.cameras).create_observations()[2]

    survey = count_projected_views(remove_metadata(views))

    assert survey.count == pytest.approx(len(field.list_visible_tassels()), rel=0.02)
    assert [skipped.source for skipped in survey.skipped] == ["2.jpg"]
