"""The uncertainty of a count: its bias against hand counts, and its spread across sample photos."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from tassel_edge.array_types import Float64Array
from tassel_edge.field.intervals import widen_interval
from tassel_edge.field.plots.counts import PlotCount
from tassel_edge.field.plots.hand_counts import HandCounts as HandCounts
from tassel_edge.field.plots.hand_counts import read_hand_counts as read_hand_counts
from tassel_edge.field.survey import Survey

ConfidenceInterval = tuple[float, float]


@dataclass(frozen=True, slots=True)
class BiasEstimate:
    """The bias of a survey's count against hand counts.

    Attributes:
        plot_count: The number of plots that were compared.
        bias: The ratio of the detected count to the hand count, minus 1.
        corrected_count: The survey's count with the bias removed.
        interval: The 95% confidence interval of `corrected_count`, or None for a single plot.
    """

    plot_count: int
    bias: float
    corrected_count: int
    interval: ConfidenceInterval | None


@dataclass(frozen=True, slots=True)
class SampleStatistics:
    """The tassel density across photos that do not overlap.

    Attributes:
        photo_count: The number of photos.
        mean_per_m2: The mean of their densities.
        sd_per_m2: The sample standard deviation, or None for a single photo.
        interval: The 95% interval of the mean, with the error of the scale; None for one photo.
    """

    photo_count: int
    mean_per_m2: float
    sd_per_m2: float | None
    interval: ConfidenceInterval | None


def estimate_bias(
    hand_counts: Mapping[str, float], total_count: int, plot_counts: Sequence[PlotCount]
) -> BiasEstimate | None:
    """Apply the ratio estimator to the fully covered plots that have a hand count.

    Args:
        hand_counts: The hand counts for the survey's date, by plot ID.
        total_count: The survey's count, which the estimate corrects.
        plot_counts: The survey's plot counts.

    Returns:
        The estimate, or None if the detected or hand counts of those plots sum to 0.
    """
    pairs = [
        (len(count.tassel_indices), hand_counts[count.plot.id])
        for count in plot_counts
        if count.is_fully_covered and count.plot.id in hand_counts
    ]
    detected, reference = np.reshape(pairs, (-1, 2)).T
    if not detected.sum() or not reference.sum():
        return None
    ratio = float(reference.sum() / detected.sum())
    linearized_totals = total_count * (ratio + (reference - ratio * detected) / detected.mean())
    return BiasEstimate(
        plot_count=len(pairs),
        bias=1 / ratio - 1,
        corrected_count=round(ratio * total_count),
        interval=_compute_mean_interval(linearized_totals),
    )


def compute_sample_statistics(survey: Survey) -> SampleStatistics | None:
    """Return the density statistics of sample photos with a known area, or None otherwise."""
    if survey.kind != "samples" or survey.area_m2 is None:
        return None
    densities = np.array(
        [len(ref.observation.scores) / placement.area for ref, placement in survey.views]
    )
    mean_per_m2 = float(densities.mean())
    interval = _compute_mean_interval(densities)
    if interval:  # all the photos share the error of the scale, so their spread does not show it
        low_scale, high_scale = survey.height.scale_interval
        factors = 1 / high_scale**2, 1 / low_scale**2
        interval = widen_interval(mean_per_m2, interval[1] - mean_per_m2, factors)
    return SampleStatistics(
        photo_count=len(densities),
        mean_per_m2=mean_per_m2,
        sd_per_m2=float(densities.std(ddof=1)) if len(densities) > 1 else None,
        interval=interval,
    )


def _compute_mean_interval(values: Float64Array) -> ConfidenceInterval | None:
    """Return the 95% Student's t interval of the mean, clipped at 0."""
    if len(values) < 2:
        return None
    margin = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / math.sqrt(len(values))
    return max(0, float(values.mean() - margin)), float(values.mean() + margin)
