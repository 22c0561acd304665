import threading

import pytest

from flight.timing import DEFAULT_JOIN_TIMEOUT_S
from tassel_edge.flight.pipeline.thread_group import ThreadGroup


def simulate_join(clock, monkeypatch, *, processing_s):
    """Return the simulated duration of `join` for a flight whose three I/O threads never exit."""

    def advance_clock(_, timeout=None):
        clock.advance(processing_s if timeout is None else timeout)

    group = ThreadGroup(on_error=pytest.fail)
    group.start_thread("detect", lambda: None)
    for name in ("log", "mavlink", "capture"):
        group.start_thread(name, lambda: None, join_timeout_s=DEFAULT_JOIN_TIMEOUT_S)
    start_s = clock.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "join", advance_clock)
        group.join()
    return clock.monotonic() - start_s


def test_join_of_blocked_threads_takes_less_than_three_seconds(clock, monkeypatch):
    assert simulate_join(clock, monkeypatch, processing_s=0.9) < 3


def test_join_extends_timeout_after_slow_processing(clock, monkeypatch):
    assert 11 < simulate_join(clock, monkeypatch, processing_s=10) < 13
