"""Conversion of a remote device's timestamps to `time.monotonic`."""

import math

_MAX_DRIFT_RATE = 0.02  # the fraction by which the remote clock may run slower than the local one


class ClockOffsetEstimator:
    """Estimates the offset of a remote clock as the minimum of (arrival time - timestamp).

    Transport latency only increases that difference, so the minimum is the best estimate.
    """

    def __init__(self) -> None:
        self._offset_s = math.inf
        self._last_arrival_s = -math.inf

    def to_local_time(self, timestamp_s: float, arrival_s: float) -> float:
        """Update the offset, and return the message's local arrival time at minimum latency."""
        max_offset_s = self._offset_s + _MAX_DRIFT_RATE * (arrival_s - self._last_arrival_s)
        self._offset_s = min(max_offset_s, arrival_s - timestamp_s)
        self._last_arrival_s = arrival_s
        return timestamp_s + self._offset_s
