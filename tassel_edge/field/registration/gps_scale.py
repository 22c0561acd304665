"""Measuring the scale of registered views from their GPS track, and its standard error.

GPS drifts slowly, and drift along a straight pass looks like an error of scale. The scatter about a
least-squares fit therefore understates the error. The fit is instead generalized least squares,
averaged over models of white noise plus drift, each weighted by its marginal likelihood.
"""

import itertools
import math
from datetime import datetime
from typing import NamedTuple

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_edge.field.registration.pairwise import RectifiedView
from tassel_edge.field.registration.pose_priors import get_tilt_sigma_rad
from tassel_edge.geometry.similarity import ComplexPoints

_MAX_SAMPLE_COUNT = 48  # longer tracks are averaged in blocks
_DEFAULT_INTERVAL_S = 2
_MAX_RESIDUAL_IN_MEDIANS = 6
# The standard deviations per axis, as fractions of the stated accuracy.
_NOISE_FRACTIONS = 0.03, 0.06, 0.12, 0.25, 0.5, 1, 2
_DRIFT_FRACTIONS = 0.1, 0.3, 0.7
_CORRELATION_TIMES_S = 40, 150, 600
_REGISTRATION_SIGMA = 0.005  # the scale error of the views themselves, relative to the tassels


class TrackScale(NamedTuple):
    """The factor by which the GPS track is longer than the views' track, and its standard error."""

    factor: float
    sigma: float


def estimate_track_scale(
    views: list[RectifiedView],
    nadirs: ComplexPoints,
    heights_m: Float64Array,
    gps_positions: ComplexPoints,
) -> TrackScale | None:
    """Compare the `nadirs` of connected views with their `gps_positions`, which can be NaN.

    Returns None unless the track is long enough to say anything about the scale.
    """
    residuals_m = abs(gps_positions - nadirs)
    if np.isfinite(residuals_m).sum() < 2:
        return None
    accuracy_m = float(np.median([view.pose.accuracy_m for view in views]))
    max_residual_m = _MAX_RESIDUAL_IN_MEDIANS * np.nanmedian(residuals_m) + accuracy_m
    indices = np.flatnonzero(residuals_m <= max_residual_m)
    if not nadirs[indices].std() > 0.25 * accuracy_m:
        return None

    blocks = np.array_split(indices, min(len(indices), _MAX_SAMPLE_COUNT))
    series = nadirs, gps_positions, _compute_capture_times_s(views)
    source, target, times_s = (np.array([x[block].mean() for block in blocks]) for x in series)
    tilt_sigma_m = np.median(heights_m * [get_tilt_sigma_rad(view.pose) for view in views])
    block_sizes = np.array([len(block) for block in blocks])
    lags_s = abs(times_s[:, None] - times_s).astype(float)
    covariances = np.array(
        [
            np.diag(((noise * accuracy_m) ** 2 + tilt_sigma_m**2) / block_sizes)
            + (drift * accuracy_m) ** 2 * correlation
            for correlation in _list_drift_correlations(lags_s)
            for noise, drift in itertools.product(_NOISE_FRACTIONS, _DRIFT_FRACTIONS)
        ]
    )

    # The columns are the translation, the scaled rotation, and the observations.
    columns = np.column_stack([np.ones(len(source)), source - source.mean(), target - source])
    products = columns.conj().T @ np.linalg.solve(covariances, columns[None])
    normal_matrices, right_sides = products[:, :2, :2], products[:, :2, 2:]
    solutions = np.linalg.solve(normal_matrices, right_sides)
    costs = (products[:, 2, 2] - (right_sides.conj() * solutions).sum(axis=(1, 2))).real
    log_determinants = np.linalg.slogdet(covariances)[1] + np.linalg.slogdet(normal_matrices)[1]
    log_likelihoods = -costs / 2 - log_determinants
    weights = np.exp(log_likelihoods - log_likelihoods.max())

    factors = abs(1 + solutions[:, 1, 0])
    factor = float(np.average(factors, weights=weights))
    variances = np.linalg.inv(normal_matrices)[:, 1, 1].real + (factors - factor) ** 2
    sigma = math.sqrt(np.average(variances, weights=weights) + _REGISTRATION_SIGMA**2)
    return TrackScale(factor, sigma)


def _list_drift_correlations(lags_s: Float64Array) -> list[Float64Array]:
    """Return the correlation matrices of a raw receiver's drift, and of a filtered one's."""
    correlations = []
    for correlation_time_s in _CORRELATION_TIMES_S:
        lags = lags_s / correlation_time_s
        correlations.append(np.exp(-lags))  # Gauss-Markov
        correlations.append((1 + 4 * lags) * np.exp(-4 * lags))  # Matern 3/2, which is smooth
    return correlations


def _compute_capture_times_s(views: list[RectifiedView]) -> Float64Array:
    """Return the time of each view since the first, with a default for unknown intervals."""
    timestamps_s = np.array([_get_timestamp_s(view) for view in views])
    intervals_s = np.diff(timestamps_s)
    # EXIF times are whole seconds, so only a constant time is a sign of a stopped clock.
    is_known = (intervals_s >= 0) & (intervals_s > 0).any()
    return np.append(0, np.where(is_known, intervals_s, _DEFAULT_INTERVAL_S).cumsum())


def _get_timestamp_s(view: RectifiedView) -> float:
    if view.observation.time_s is not None:
        return view.observation.time_s
    try:
        time = datetime.fromisoformat(view.pose.time or "")
    except ValueError:
        return math.nan
    return (time.replace(tzinfo=None) - datetime.min).total_seconds()
