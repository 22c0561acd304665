"""Real-time tassel counting on board a drone. This package requires the `fly` extra."""

from tassel_edge.flight.camera import Camera
from tassel_edge.flight.events import FrameResult, Notice, Status
from tassel_edge.flight.flight import Flight

__all__ = ["Camera", "Flight", "FrameResult", "Notice", "Status"]
