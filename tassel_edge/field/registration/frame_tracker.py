"""Visual odometry: the position of each video frame along a continuous track.

Chaining the motion between consecutive frames integrates the wind, so a hovering camera would seem
to travel. Each frame is aligned to an anchor frame instead, and the error of a track grows with the
distance that the camera moves, but not with time.
"""

import math
from collections import deque
from typing import NamedTuple

from tassel_edge.field.registration.frame_motion import (
    FrameMotion,
    GrayFrame,
    estimate_feature_motion,
    estimate_flow_motion,
)
from tassel_edge.geometry.ground_projection import get_image_corners
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D, to_complex_points

MAX_PREDICTION_S = 0.5  # the longest interval over which the velocity predicts the motion
# Distances from an anchor, relative to the shorter side of a frame.
_ANCHOR_SPACING = 0.15
_MAX_ALIGNMENT_DISTANCE = 0.22
_MAX_ANCHOR_DISTANCE = 1  # beyond it, an anchor is discarded
_MAX_ANCHOR_COUNT = 32
_ANCHOR_TIMEOUT_S = 0.5  # an anchor that fails for this long no longer resembles the canopy


class TrackPoint(NamedTuple):
    """The position of one frame on its track.

    Attributes:
        time_s: The time of the frame.
        size_hw: The size of the grayscale frame.
        track_from_gray: The transform to the grayscale pixels of the track's first frame.
        sway_px: The median motion of the canopy relative to that transform, or 0 if unknown.
    """

    time_s: float
    size_hw: tuple[int, int]
    track_from_gray: Similarity2D
    sway_px: float = 0

    @property
    def center(self) -> complex:
        """The center of the frame, in track coordinates."""
        return self.track_from_gray.transform_points(complex(*self.size_hw[::-1]) / 2)

    @property
    def corners(self) -> ComplexPoints:
        """The corners of the frame, in track coordinates."""
        corners_px = to_complex_points(get_image_corners(*self.size_hw[::-1]))
        return self.track_from_gray.transform_points(corners_px)

    @property
    def side(self) -> float:
        """The length of the frame's shorter side, in track coordinates."""
        return min(self.size_hw) * self.track_from_gray.scale

    def compute_distance(self, other: "TrackPoint") -> float:
        """Return the offset and scale change to `other`, relative to the frame's shorter side."""
        return abs(other.center - self.center) / self.side + abs(math.log(other.side / self.side))


class _Reference(NamedTuple):
    frame: GrayFrame
    point: TrackPoint


class FrameTracker:
    """Tracks frames relative to the first one, which is `frame` at `time_s`."""

    def __init__(self, frame: GrayFrame, time_s: float) -> None:
        height, width = frame.gray.shape
        self._previous = _Reference(frame, TrackPoint(time_s, (height, width), Similarity2D()))
        self._velocity = 0j  # of the frame's center, in its own pixels per second
        self._anchors = deque([self._previous], _MAX_ANCHOR_COUNT)
        # It stands in for the anchors while a gust or the light makes them unrecognizable.
        self._fallback_anchor: _Reference | None = None
        self._anchored_point = self.point  # of the latest frame that is an anchor or matched one

    @property
    def point(self) -> TrackPoint:
        """The position of the latest frame that was tracked."""
        return self._previous.point

    def track_frame(
        self, frame: GrayFrame, time_s: float, stationary_since_s: float = math.inf
    ) -> TrackPoint | None:
        """Return the position of the next frame, or None if it matches no earlier one.

        Args:
            frame: The frame.
            time_s: Its time.
            stationary_since_s: The time since which telemetry shows no movement. It is used only
                where no anchor matches, so a GPS position that has frozen does not stop a track.
        """
        if frame.gray.shape != self.point.size_hw:
            return None
        elapsed_s = max(1e-3, abs(time_s - self.point.time_s))
        step = Similarity2D(1, self._velocity * elapsed_s if elapsed_s < MAX_PREDICTION_S else 0)
        predicted = TrackPoint(time_s, self.point.size_hw, self.point.track_from_gray @ step)

        point = anchored = self._align_to_anchor(frame, predicted)
        if not point and (chained := self._align_to_previous(frame, predicted)):
            anchored = self._align_to_anchor(frame, chained)
            point = anchored or chained

        last_anchored = self._anchored_point
        has_timed_out = not anchored and time_s - last_anchored.time_s >= _ANCHOR_TIMEOUT_S
        may_be_drift = not point or point.compute_distance(last_anchored) < _ANCHOR_SPACING
        if has_timed_out and may_be_drift and stationary_since_s <= last_anchored.time_s:
            point = last_anchored._replace(time_s=time_s)  # a zero-velocity update
        if not point:
            return None

        if not anchored or self._fallback_anchor:
            # A recent frame has a similar deflection, so the sway relative to it is too small.
            point = point._replace(sway_px=max(point.sway_px, self.point.sway_px))
        displacement = point.center - self.point.center
        self._velocity = displacement / point.track_from_gray.scaled_rotation / elapsed_s
        self._previous = _Reference(frame, point)
        if not self._find_anchor(point, _ANCHOR_SPACING):
            self._add_anchor(self._previous)
        elif has_timed_out:
            self._fallback_anchor = self._previous
        elif not anchored:
            return point
        self._anchored_point = point
        return point

    def _align_to_anchor(self, frame: GrayFrame, estimate: TrackPoint) -> TrackPoint | None:
        anchor = self._find_anchor(estimate, _MAX_ALIGNMENT_DISTANCE)
        if anchor and (point := _align_frame(frame, estimate, anchor)):
            self._fallback_anchor = None
            return point
        return self._fallback_anchor and _align_frame(frame, estimate, self._fallback_anchor)

    def _align_to_previous(self, frame: GrayFrame, estimate: TrackPoint) -> TrackPoint | None:
        if point := _align_frame(frame, estimate, self._previous):
            return point
        motion = estimate_feature_motion(self._previous.frame, frame)
        return motion and _apply_motion(self.point, motion, estimate.time_s)

    def _find_anchor(self, point: TrackPoint, max_distance: float) -> _Reference | None:
        """Return the anchor that is nearest to `point`, if it is within `max_distance`."""
        anchor = min(self._anchors, key=lambda anchor: point.compute_distance(anchor.point))
        return anchor if point.compute_distance(anchor.point) <= max_distance else None

    def _add_anchor(self, anchor: _Reference) -> None:
        """Add `anchor`, and discard those that the camera has left behind."""
        nearby = [
            other
            for other in self._anchors
            if anchor.point.compute_distance(other.point) < _MAX_ANCHOR_DISTANCE
        ]
        self._anchors = deque([*nearby, anchor], _MAX_ANCHOR_COUNT)
        self._fallback_anchor = None


def _align_frame(
    frame: GrayFrame, estimate: TrackPoint, reference: _Reference
) -> TrackPoint | None:
    """Return the `estimate` of the position of `frame`, refined by optical flow; or None."""
    prediction = reference.point.track_from_gray.inverse() @ estimate.track_from_gray
    motion = estimate_flow_motion(reference.frame, frame, prediction)
    return motion and _apply_motion(reference.point, motion, estimate.time_s)


def _apply_motion(reference: TrackPoint, motion: FrameMotion, time_s: float) -> TrackPoint:
    track_from_gray = reference.track_from_gray @ motion.reference_from_current
    return TrackPoint(time_s, reference.size_hw, track_from_gray, motion.sway_px)
