"""A buffer of recent telemetry, and the interpolation of poses from it."""

import bisect
import math
import threading
from collections import deque
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tassel_edge.array_types import Float64Array
from tassel_edge.flight.camera import MAX_DELAY_S, Camera
from tassel_edge.geometry.local_offsets import compute_offset_m
from tassel_edge.media.pose import GPS_ACCURACY_M, Pose, validate_position

_RETENTION_S = MAX_DELAY_S + 5
_MAX_INTERPOLATION_GAP_S = 1.2  # a telemetry radio has gaps of 1 s
_MAX_EXTRAPOLATION_S = 0.6
# Relative to the interval between the last two samples, because a burst gives an unreliable slope.
_MAX_EXTRAPOLATION_RATIO = 10
_VELOCITY_INTERVAL_S = 0.3
_NEAREST_SAMPLE_TOLERANCE_S = 0.05  # applies where interpolation is impossible


class _Sample(NamedTuple):
    time_s: float
    values: Float64Array


class TimeSeries:
    """A thread-safe series of vector samples with linear interpolation.

    Args:
        angle_mask: True for each component that is an angle in degrees. Angles are interpolated
            along the shorter arc.

    Attributes:
        latest_time_s: The time of the newest sample, or -inf if there is none.
    """

    def __init__(self, angle_mask: ArrayLike) -> None:
        self.latest_time_s = -math.inf
        self._angle_mask = angle_mask
        self._samples: deque[_Sample] = deque()
        self._lock = threading.Lock()

    def add_sample(self, time_s: float, *values: float) -> None:
        """Append a sample, unless it is out of order. NaN represents an unknown value."""
        with self._lock:
            if time_s <= self.latest_time_s:
                return
            self._samples.append(_Sample(time_s, np.array(values, float)))
            self.latest_time_s = time_s
            while self._samples[0].time_s < time_s - _RETENTION_S:
                self._samples.popleft()

    def interpolate_values(self, time_s: float) -> Float64Array | None:
        """Return the values at `time_s`, or None if no samples are close enough to it."""
        neighbors = self._find_neighbors(time_s)
        if len(neighbors) == 2:
            start, end = neighbors
            interval_s = end.time_s - start.time_s
            extrapolation_s = min(_MAX_EXTRAPOLATION_S, _MAX_EXTRAPOLATION_RATIO * interval_s)
            is_in_range = start.time_s <= time_s <= end.time_s + extrapolation_s
            if is_in_range and interval_s <= _MAX_INTERPOLATION_GAP_S:
                change = self._wrap_angles(end.values - start.values)
                return self._wrap_angles(end.values + change * (time_s - end.time_s) / interval_s)
        for sample in neighbors:
            if abs(sample.time_s - time_s) <= _NEAREST_SAMPLE_TOLERANCE_S:
                return sample.values
        return None

    def _find_neighbors(self, time_s: float) -> list[_Sample]:
        """Return up to two consecutive samples: those around `time_s`, or else the nearest."""
        with self._lock:
            sample_count = len(self._samples)
            next_index = bisect.bisect_left(self._samples, time_s, key=attrgetter("time_s"))
            first_index = max(0, min(next_index - 1, sample_count - 2))
            end_index = min(first_index + 2, sample_count)
            return [self._samples[index] for index in range(first_index, end_index)]

    def _wrap_angles(self, values: Float64Array) -> Float64Array:
        return np.where(self._angle_mask, (values + 180) % 360 - 180, values)


class Telemetry:
    """The aircraft's recent state. All times are on the `time.monotonic` clock.

    Attributes:
        positions: Samples of (lon_deg, lat_deg, height_m).
        attitudes: Samples of (yaw_deg, pitch_deg, roll_deg).
        accuracy_m: The horizontal accuracy of the latest GPS fix type.
        unix_offset_s: Unix time minus monotonic time, or None until the autopilot reports it.
    """

    def __init__(self) -> None:
        self.positions = TimeSeries(angle_mask=[True, False, False])
        self.attitudes = TimeSeries(angle_mask=[True, True, True])
        self.accuracy_m = GPS_ACCURACY_M
        self.unix_offset_s: float | None = None

    def is_sample_pending(self, time_s: float) -> bool:
        """Return whether a series has a sample shortly before `time_s`, but none after it yet."""
        return any(
            time_s - _MAX_EXTRAPOLATION_S < series.latest_time_s < time_s
            for series in (self.positions, self.attitudes)
        )

    def estimate_velocity(self, time_s: float) -> complex | None:
        """Return the ground velocity at `time_s`, east + north * 1j in m/s, or None if unknown."""
        for start_s in (time_s - _VELOCITY_INTERVAL_S, time_s):
            start = self.positions.interpolate_values(start_s)
            end = self.positions.interpolate_values(start_s + _VELOCITY_INTERVAL_S)
            if start is not None and end is not None and np.isfinite([start[:2], end[:2]]).all():
                offset_m = compute_offset_m((start[0], start[1]), (end[0], end[1]))
                return offset_m / _VELOCITY_INTERVAL_S
        return None

    def interpolate_pose(self, time_s: float, camera: Camera) -> Pose:
        """Return the pose of `camera` at `time_s`, with None for each unknown field."""
        position = self.positions.interpolate_values(time_s)
        angles_deg = self.attitudes.interpolate_values(time_s)
        lon_deg, lat_deg, height_m = [math.nan] * 3 if position is None else position.tolist()
        yaw_pitch_roll_deg = None if angles_deg is None else tuple(angles_deg.tolist())
        return Pose(
            lon_lat_deg=validate_position(lon_deg, lat_deg),  # extrapolation can pass a pole
            accuracy_m=self.accuracy_m,
            height_m=None if math.isnan(height_m) else height_m,
            attitude=camera.compute_attitude(yaw_pitch_roll_deg),
            lens=camera.lens,
        )
