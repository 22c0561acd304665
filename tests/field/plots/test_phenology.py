from datetime import date

import numpy as np
import pytest
import shapely

from tassel_edge.field.plots.counts import PlotCount
from tassel_edge.field.plots.phenology import estimate_tasseling_date
from tassel_edge.field.plots.reader import Plot


@pytest.mark.parametrize(
    ("counts", "stand_count", "expected_status", "expected_day"),
    [
        ((0, 10, 30), 40, "reached", 16),
        ((25, 35, 40), 40, "before", 10),
        ((0, 5, 15), 40, "not reached", None),
        ((0, 0, 0), None, "not reached", None),
        ((0, 30, 31), None, "reached", 12),
        ((0, 10, 30), None, "provisional", 15),
        ((None, None, 30), None, "low coverage", None),
        ((0, 5, None), 40, "low coverage", None),
    ],
)
def test_estimate_tasseling_date_interpolates_without_extrapolating(
    counts, stand_count, expected_status, expected_day
):
    plot = Plot("A", shapely.box(0, 0, 1, 1), {}, stand_count)
    series = []
    for day, count in zip((10, 14, 18), counts, strict=True):
        coverage = 0 if count is None else 1
        plot_count = PlotCount(plot, 1, coverage, np.arange(count or 0), False, stand_count)
        series.append((date(2027, 7, day), plot_count))

    estimate = estimate_tasseling_date(series)

    assert estimate.status == expected_status
    assert estimate.date == (date(2027, 7, expected_day) if expected_day else None)
    assert estimate.basis.endswith("stand" if stand_count else "peak")


def build_series(counts, area_m2, stand_count=None, *, is_too_narrow=False):
    plot = Plot("A", shapely.box(0, 0, 1, 1), {}, stand_count)
    return [
        (
            date(2027, 7, day),
            PlotCount(plot, area_m2, 1, np.arange(count), is_too_narrow, stand_count),
        )
        for day, count in enumerate(counts, 10)
    ]


@pytest.mark.parametrize(
    ("counts", "area_m2", "stand_count"),
    [((0, 1, 1), 1, None), ((1, 2, 2), 15, None), ((3, 14, 11), 100, None), ((0, 2, 2), 15, 3)],
)
def test_false_positives_give_no_date(counts, area_m2, stand_count):
    estimate = estimate_tasseling_date(build_series(counts, area_m2, stand_count))

    assert (estimate.status, estimate.date) == ("not reached", None)
    assert "false positives" in estimate.flags[0]


def test_estimate_keeps_plot_flags():
    estimate = estimate_tasseling_date(build_series((0, 15, 30, 30), 15, is_too_narrow=True))

    assert estimate.date == date(2027, 7, 11)
    assert estimate.flags == ("unreliable: too narrow for the position's accuracy",)


def test_single_date_without_stand_count_is_too_few():
    assert estimate_tasseling_date(build_series([30], 15)).status == "too few dates"
