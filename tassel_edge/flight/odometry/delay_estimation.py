"""Estimating the video's delay, as the time shift that best aligns its motion with telemetry.

Each window of the visual-odometry track is fitted to the telemetry of every candidate delay. The
fit has a free scale, rotation and offset, so errors of the height, the compass and GPS cancel. At a
constant velocity every delay fits, so only windows with an acceleration or a turn are evidence.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_edge.field.registration.frame_tracker import TrackPoint
from tassel_edge.geometry.ground_projection import Placement, compute_heading_rotation
from tassel_edge.geometry.local_offsets import compute_offset_m
from tassel_edge.geometry.similarity import ComplexPoints
from tassel_edge.media.pose import Lens, Pose

_MAX_DELAY_S = 2
_CANDIDATE_DELAYS_S = np.linspace(0, _MAX_DELAY_S, 201)
_UNMEASURED_SIGMA_S = 0.3  # the delay of a typical RTSP camera
_MAX_MEASURED_SIGMA_S = 0.1
_MIN_SIGMA_S = 0.02  # the jitter of arrival times

_WINDOW_S = 3
_MIN_WINDOW_S = 2
_MIN_WINDOW_POINT_COUNT = 8
_UPDATE_INTERVAL_S = 0.5
_SAMPLE_INTERVAL_S = 0.05
_ODOMETRY_SIGMA = 0.005  # relative to the shorter side of a frame
_MIN_TILT_SIGMA_RAD = 0.001  # a tilt that varies by less explains no motion
# The squared residual of a constant velocity over that of the best delay.
_MIN_RESIDUAL_RATIO = 6
_WINDOW_WEIGHT = 2  # windows overlap, and the errors within one are correlated
_MIN_LOG_LIKELIHOOD = -30  # relative to the best, so that a changed delay can take over


class DelayEstimate(NamedTuple):
    """The latency from exposure to arrival, and its standard deviation."""

    delay_s: float = 0
    sigma_s: float = _UNMEASURED_SIGMA_S

    @property
    def is_measured(self) -> bool:
        return self.sigma_s <= _MAX_MEASURED_SIGMA_S


class _TelemetrySample(NamedTuple):
    time_s: float
    position: complex  # in metres
    tilt: complex  # the offset of the image's center from the nadir, per metre of height


class DelayEstimator:
    """Accumulates the evidence for each delay. Any thread can read `estimate`.

    Args:
        get_pose: Returns the camera's pose from telemetry, at a time within the last few seconds.

    Attributes:
        estimate: The current estimate.
    """

    def __init__(self, get_pose: Callable[[float], Pose]) -> None:
        self.estimate = DelayEstimate()
        self._get_pose = get_pose
        self._origin_deg = 0.0, 0.0  # of the positions in `_samples`
        self._points: deque[TrackPoint] = deque()
        self._samples: deque[_TelemetrySample] = deque(
            maxlen=math.ceil((_WINDOW_S + _MAX_DELAY_S + 1) / _SAMPLE_INTERVAL_S)
        )
        self._last_sample_s = -math.inf
        self._last_update_s = -math.inf
        self._log_likelihoods = np.zeros(len(_CANDIDATE_DELAYS_S))

    def add_point(self, point: TrackPoint, *, starts_track: bool) -> None:
        """Add the odometry of the next frame, whose `time_s` is its arrival time."""
        if starts_track:
            self._points.clear()
        self._points.append(point)
        while self._points[0].time_s < point.time_s - _WINDOW_S:
            self._points.popleft()
        if point.time_s - self._last_update_s < _UPDATE_INTERVAL_S:
            return
        self._last_update_s = point.time_s
        self._sample_telemetry(point.time_s)
        log_likelihoods = self._evaluate_window()
        if log_likelihoods is not None:
            self._update_estimate(log_likelihoods)

    def _sample_telemetry(self, end_s: float) -> None:
        """Extend `_samples` to `end_s`. They are contiguous, so an unknown position clears them."""
        start_s = max(self._last_sample_s + _SAMPLE_INTERVAL_S, end_s - _WINDOW_S - _MAX_DELAY_S)
        for time_s in np.arange(start_s, end_s, _SAMPLE_INTERVAL_S).tolist():
            self._last_sample_s = time_s
            pose = self._get_pose(time_s)
            if not pose.lon_lat_deg:
                self._samples.clear()
                continue
            if not self._samples:
                self._origin_deg = pose.lon_lat_deg
            position = compute_offset_m(self._origin_deg, pose.lon_lat_deg)
            self._samples.append(_TelemetrySample(time_s, position, _compute_tilt(pose)))

    def _evaluate_window(self) -> Float64Array | None:
        """Return the log likelihood of each candidate delay, or None without any evidence."""
        if not self._samples:
            return None
        start_s, end_s = self._samples[0].time_s + _MAX_DELAY_S, self._samples[-1].time_s
        points = [point for point in self._points if start_s <= point.time_s <= end_s]
        times_s = np.array([point.time_s for point in points])
        if len(points) < _MIN_WINDOW_POINT_COUNT or np.ptp(times_s) < _MIN_WINDOW_S:
            return None
        # Image rows increase downward, so the conjugate has the handedness of east and north.
        track = np.array([point.center / points[-1].side for point in points], complex).conj()

        sample_times_s, positions, tilts = np.array(self._samples, complex).T
        capture_times_s = times_s - _CANDIDATE_DELAYS_S[:, None]
        regressors = [
            np.interp(capture_times_s, sample_times_s.real, values) for values in (positions, tilts)
        ]
        residuals = _compute_residuals(np.stack(regressors, axis=-1), track)
        (constant_velocity_residual,) = _compute_residuals(times_s[None, :, None] + 0j, track)
        if constant_velocity_residual < _MIN_RESIDUAL_RATIO * residuals.min():
            return None
        return np.asarray(-_WINDOW_WEIGHT * np.log(residuals))

    def _update_estimate(self, log_likelihoods: Float64Array) -> None:
        total = self._log_likelihoods + log_likelihoods
        self._log_likelihoods = (total - total.max()).clip(min=_MIN_LOG_LIKELIHOOD)
        weights = np.exp(self._log_likelihoods)
        delay_s = float(np.average(_CANDIDATE_DELAYS_S, weights=weights))
        variance = np.average((_CANDIDATE_DELAYS_S - delay_s) ** 2, weights=weights)
        estimate = DelayEstimate(delay_s, math.hypot(math.sqrt(variance), _MIN_SIGMA_S))
        if estimate.is_measured:
            self.estimate = estimate


def _compute_tilt(pose: Pose) -> complex:
    rotation = compute_heading_rotation(pose)
    if rotation is None:
        return 0
    placement = Placement.from_pose((2, 2), replace(pose, lens=Lens(1)))
    return rotation * complex(placement.to_ground([1, 1])[0])


def _compute_residuals(regressors: ComplexPoints, track: ComplexPoints) -> Float64Array:
    """Return the mean squared residual of the (n,) `track` for each (n, k) set of `regressors`."""
    regressors = regressors - regressors.mean(axis=1, keepdims=True)
    targets = (track - track.mean())[:, None]
    adjoints = regressors.conj().transpose(0, 2, 1)
    ridge = len(track) * _MIN_TILT_SIGMA_RAD**2 * np.eye(regressors.shape[2])
    coefficients = np.linalg.solve(adjoints @ regressors + ridge, adjoints @ targets)
    errors = abs(regressors @ coefficients - targets)
    return np.asarray((errors**2).mean(axis=(1, 2)) + _ODOMETRY_SIGMA**2)
