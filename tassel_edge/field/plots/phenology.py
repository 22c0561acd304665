"""Estimating each plot's date of 50% tasseling."""

import datetime
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tassel_edge.field.plots.counts import PlotCount

TasselingStatus = Literal[
    "reached", "provisional", "before", "not reached", "too few dates", "low coverage"
]
TasselingBasis = Literal["50% of the stand", "50% of the peak"]
_MIN_COVERAGE = 0.5
_MAX_PLATEAU_RATIO = 1.1  # of the last count to the earlier maximum
# Leaves alone give about 0.1 false positives per square meter, and maize has 3 to 10 tassels.
_FALSE_POSITIVES_PER_M2 = 0.2
_FALSE_POSITIVE_SIGMAS = 3
_FALSE_POSITIVE_FLAG = "too few tassels to distinguish from false positives"


@dataclass(frozen=True, slots=True)
class TasselingEstimate:
    """One plot's date of 50% tasseling.

    Attributes:
        curve: The date and count of each usable survey, extrapolated to the entire plot.
        basis: The reference count that 50% refers to.
        status: Whether and how reliably the curve crosses 50%.
        date: The date of the crossing. If `status` is `before`, the date of the first survey.
        flags: The plot's flags on any date, and the reason if its detections were disregarded.
    """

    curve: list[tuple[datetime.date, float]]
    basis: TasselingBasis
    status: TasselingStatus
    date: datetime.date | None = None
    flags: tuple[str, ...] = ()


def estimate_tasseling_date(
    counts: Sequence[tuple[datetime.date, PlotCount]],
) -> TasselingEstimate:
    """Interpolate the date of 50% tasseling linearly from one plot's `counts`, sorted by date."""
    curve = [
        (survey_date, len(count.tassel_indices) / count.coverage)
        for survey_date, count in counts
        if count.coverage >= _MIN_COVERAGE
    ]
    totals = [total for _, total in curve]
    plant_count = counts[0][1].plant_count
    basis: TasselingBasis = "50% of the stand" if plant_count else "50% of the peak"
    flags = tuple(dict.fromkeys(flag for _, count in counts for flag in count.list_flags()))
    min_date_count = 1 if plant_count else 2
    if len(counts) < min_date_count:
        return TasselingEstimate(curve, basis, "too few dates", flags=flags)
    if len(curve) < min_date_count:
        return TasselingEstimate(curve, basis, "low coverage", flags=flags)

    target = (plant_count or max(totals)) / 2
    crossing_index = next(
        (index for index, total in enumerate(totals) if total >= target > 0), None
    )
    if crossing_index is not None and not any(
        _exceeds_false_positives(count) for _, count in counts if count.coverage >= _MIN_COVERAGE
    ):
        crossing_index = None
        flags += (_FALSE_POSITIVE_FLAG,)
    if crossing_index is None:
        is_last_date_covered = curve[-1][0] == counts[-1][0]
        status: TasselingStatus = "not reached" if is_last_date_covered else "low coverage"
        return TasselingEstimate(curve, basis, status, flags=flags)
    if crossing_index == 0:
        return TasselingEstimate(curve, basis, "before", curve[0][0], flags)

    start_date, start_total = curve[crossing_index - 1]
    end_date, end_total = curve[crossing_index]
    elapsed_days = (end_date - start_date).days * (target - start_total) / (end_total - start_total)
    crossing_date = start_date + datetime.timedelta(round(elapsed_days))
    is_rising = not plant_count and totals[-1] > _MAX_PLATEAU_RATIO * max(totals[:-1])
    status = "provisional" if is_rising else "reached"
    return TasselingEstimate(curve, basis, status, crossing_date, flags)


def _exceeds_false_positives(count: PlotCount) -> bool:
    """Return whether `count` is improbably high for a Poisson count of false positives."""
    expected_count = _FALSE_POSITIVES_PER_M2 * count.coverage * count.area_m2
    upper_bound = expected_count + _FALSE_POSITIVE_SIGMAS * math.sqrt(expected_count) + 1
    return len(count.tassel_indices) > upper_bound
