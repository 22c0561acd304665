"""Patches that make a flight independent of the machine's speed.

A flight drops frames when detection lags, and times out on a slow camera, port or disk. On a
loaded machine both happen at random, so every test controls them. `set_attribute` is
`monkeypatch.setattr` in a test, and the built-in `setattr` in a child process.
"""

import sys
import time

from tassel_edge.flight import flight
from tassel_edge.flight.capture import ffmpeg
from tassel_edge.flight.pipeline.drop_oldest_queue import DropOldestQueue

EXTENDED_TIMEOUT_S = 120
DEFAULT_JOIN_TIMEOUT_S = flight._JOIN_TIMEOUT_S


class ManualClock:
    """A replacement for the `time` module. Only `advance` changes the result of `monotonic`."""

    sleep = staticmethod(time.sleep)

    def __init__(self):
        self._now_s = 1000.0

    def monotonic(self):
        return self._now_s

    def advance(self, duration_s):
        self._now_s += duration_s


def install_clock(clock, set_attribute):
    """Replace the `time` module with `clock` in all modules of `tassel_edge.flight`."""
    for name, module in list(sys.modules.items()):
        if name.startswith("tassel_edge.flight.") and getattr(module, "time", None) is time:
            set_attribute(module, "time", clock)


def extend_timeouts(set_attribute=setattr):
    """Extend the timeouts that expire in real time, even with a `ManualClock`."""
    set_attribute(flight, "_JOIN_TIMEOUT_S", EXTENDED_TIMEOUT_S)
    set_attribute(flight, "_MAVLINK_OPEN_TIMEOUT_S", EXTENDED_TIMEOUT_S)
    for name in ("OPEN_TIMEOUT_S", "READ_TIMEOUT_S", "_MAX_LAG_S"):
        set_attribute(ffmpeg, name, EXTENDED_TIMEOUT_S)


def disable_frame_dropping(set_attribute=setattr):
    """Make a video source block until the detection stage has taken its previous frame."""
    put_item = DropOldestQueue.put

    def put_item_when_not_full(queue, item):
        queue.wait_until_not_full()
        put_item(queue, item)

    set_attribute(DropOldestQueue, "put", put_item_when_not_full)
