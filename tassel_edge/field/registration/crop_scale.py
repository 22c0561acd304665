"""The crop as a scale bar: the likelihood of a scale, given the tassel size and the row spacing."""

import math
from typing import NamedTuple

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_edge.field.registration.pairwise import RectifiedView
from tassel_edge.geometry.similarity import to_xy

# The median box measures 0.17 m in the one real field whose scale is known. The spread is assumed,
# as is the share of fields whose tassels are still emerging or have few branches.
_TASSEL_SIZE_PROBABILITIES = {0.175: 0.75, 0.115: 0.25}
_LOG_TASSEL_SIZE_SIGMA = 0.2
_OUTLIER_DENSITY = 0.003  # of a logarithm; detections can be other objects than tassels
# The assumed share of each spacing that planters are built for, and of all others.
_ROW_SPACING_PROBABILITIES = {0.755: 0.45, 0.7: 0.08, 0.6: 0.1, 0.5: 0.05, 0.93: 0.04}
_LOG_ROW_SPACING_SIGMA = 0.04
_OTHER_ROW_SPACING_PROBABILITIES = {0.72: 0.28}
_LOG_OTHER_ROW_SPACING_SIGMA = 0.35

_MAX_SAMPLE_COUNT = 16  # views
_MIN_ROW_POINT_COUNT = 25
# A shorter period is that of the plants within a row.
_ROW_SPACING_RANGE_IN_TASSELS = 2.0, 9.0
_ROW_WINDOW_IN_TASSELS = 40  # the side; perspective blurs the period in a larger window
_SPECTRUM_SIDE = 256
_SPECTRUM_BIN_IN_TASSELS = 0.7
_MIN_ROW_POWER = 10  # relative to random points, whose highest peak is about 7
_MIN_ROW_COHERENCE = 0.4


class CropMeasurements(NamedTuple):
    """Sizes in the crop, each in the unit of its rectified view, or NaN where there is none.

    Attributes:
        view_indices: The views that were sampled.
        tassel_sizes: The median box size in each.
        row_spacings: The distance between rows in each.
    """

    view_indices: list[int]
    tassel_sizes: Float64Array
    row_spacings: Float64Array

    @classmethod
    def from_views(cls, views: list[RectifiedView], indices: list[int]) -> "CropMeasurements":
        """Measure a sample of the views with `indices` that show enough tassels."""
        indices = [index for index in indices if math.isfinite(views[index].median_box_size)]
        indices = indices[:: max(1, math.ceil(len(indices) / _MAX_SAMPLE_COUNT))]
        return cls(
            indices,
            np.array([views[index].median_box_size for index in indices]),
            np.array([measure_row_spacing(views[index]) for index in indices]),
        )

    @property
    def has_rows(self) -> bool:
        return 3 * int(np.isfinite(self.row_spacings).sum()) > len(self.row_spacings)

    def compute_likelihood(self, heights_m: Float64Array) -> Float64Array:
        """Return the likelihood of each row of `heights_m`, which has a column for each view."""
        if not self.view_indices:
            return np.ones(len(heights_m))
        sizes_m = np.median(heights_m * self.tassel_sizes, axis=1)
        likelihood = _compute_mixture_density(
            sizes_m, _TASSEL_SIZE_PROBABILITIES, _LOG_TASSEL_SIZE_SIGMA
        )
        if not self.has_rows:
            return likelihood

        spacings_m = np.median((heights_m * self.row_spacings)[:, self.row_spacings > 0], axis=1)
        standard = _compute_mixture_density(
            spacings_m, _ROW_SPACING_PROBABILITIES, _LOG_ROW_SPACING_SIGMA
        )
        other = _compute_mixture_density(
            spacings_m, _OTHER_ROW_SPACING_PROBABILITIES, _LOG_OTHER_ROW_SPACING_SIGMA
        )
        return likelihood * (standard + other)


def measure_row_spacing(view: RectifiedView) -> float:
    """Return the period of the rows in the periodogram of a view's tassels, or NaN."""
    if len(view.tassels) < _MIN_ROW_POINT_COUNT:
        return math.nan
    xy = to_xy(view.tassels - view.tassels.mean()) / view.median_box_size
    xy = xy[abs(xy).max(axis=1) < _ROW_WINDOW_IN_TASSELS / 2]
    if len(xy) < _MIN_ROW_POINT_COUNT:
        return math.nan
    limit = _SPECTRUM_SIDE * _SPECTRUM_BIN_IN_TASSELS / 2
    histogram = np.histogram2d(xy[:, 0], xy[:, 1], _SPECTRUM_SIDE, [(-limit, limit)] * 2)[0]
    amplitudes = abs(np.fft.rfft2(histogram))
    row_frequencies = np.fft.fftfreq(_SPECTRUM_SIDE, _SPECTRUM_BIN_IN_TASSELS)
    column_frequencies = np.fft.rfftfreq(_SPECTRUM_SIDE, _SPECTRUM_BIN_IN_TASSELS)
    frequencies = np.hypot(row_frequencies[:, None], column_frequencies)
    min_spacing, max_spacing = _ROW_SPACING_RANGE_IN_TASSELS
    # A period must repeat within the points' extent, or it describes the outline of the crop.
    max_spacing = min(max_spacing, np.ptp(xy, axis=0).min() / 2.5)
    amplitudes[(frequencies * min_spacing > 1) | (frequencies * max_spacing < 1)] = 0
    peak = amplitudes.argmax()
    min_amplitude = max(math.sqrt(_MIN_ROW_POWER * len(xy)), _MIN_ROW_COHERENCE * len(xy))
    if amplitudes.flat[peak] < min_amplitude:
        return math.nan
    return float(view.median_box_size / frequencies.flat[peak])


def compute_normal_density(deviations: Float64Array, sigma: float) -> Float64Array:
    """Return the density of a normal distribution at `deviations` from its mean."""
    return np.asarray(np.exp(-0.5 * (deviations / sigma) ** 2) / (sigma * math.sqrt(math.tau)))


def _compute_mixture_density(
    values: Float64Array, probability_by_median: dict[float, float], sigma: float
) -> Float64Array:
    """Return the density of the logarithms of `values` in a mixture of log-normal distributions."""
    density = np.full(len(values), _OUTLIER_DENSITY)
    for median, probability in probability_by_median.items():
        density += probability * compute_normal_density(np.log(values / median), sigma)
    return density
