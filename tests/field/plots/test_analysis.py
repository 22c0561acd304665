"""The plot warnings, on a survey of synthetic boxes."""

from datetime import date

import numpy as np
import pytest
import shapely

from tassel_edge.field.counter import FieldCounter
from tassel_edge.field.plots.analysis import analyze_plots
from tassel_edge.field.plots.reader import Plot
from tassel_edge.field.survey import Survey
from tassel_edge.geometry.ground_projection import Placement
from tassel_edge.geometry.local_projection import LocalProjection

PROJECTION = LocalProjection(11, 48)
PLOT = Plot(
    "A", shapely.Polygon(PROJECTION.to_lon_lat(np.array([1, 3, 3 + 4j, 1 + 4j]) + 1j)), {}, None
)


def build_survey(position_sigma_m):
    """Return 6 x 6 m with one tassel, which is in PLOT."""
    counter = FieldCounter(0.2)
    placement = Placement((600, 600), np.array([[0.01, 0, 0], [0, -0.01, 6], [0, 0, 1]]), 3 + 3j)
    counter.add(np.array([[190, 290, 210, 310]], np.float32), placement)
    return Survey(date=date(2027, 7, 8), counter=counter, position_sigma_m=position_sigma_m)


def test_latitude_first_plots_are_swapped_onto_imagery():
    survey = build_survey(0.03)

    analysis = analyze_plots([PLOT.swap_axes()], {}, [survey], PROJECTION, None)

    (count,) = analysis.counts[survey]
    assert (count.count, count.area_m2) == (1, pytest.approx(8, abs=0.01))
    assert [warning.kind for warning in analysis.warnings] == ["plot-axes-swapped"]


@pytest.mark.parametrize(
    ("position_sigma_m", "accuracy_m", "is_advised"),
    [(2, None, True), (2, 2, False), (1, None, False)],
)
def test_accuracy_option_is_advised_only_if_accuracy_is_assumed(
    position_sigma_m, accuracy_m, is_advised
):
    surveys = [build_survey(position_sigma_m)]

    (warning,) = analyze_plots([PLOT], {}, surveys, PROJECTION, None, accuracy_m).warnings

    assert ("--accuracy-m" in warning) == is_advised
