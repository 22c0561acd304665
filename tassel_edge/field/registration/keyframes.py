"""Keyframe selection: tracking a video, and keeping the few frames that cover all its ground."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

import cv2
import numpy as np
import shapely

from tassel_edge.array_types import Float64Array
from tassel_edge.field.observation import Features
from tassel_edge.field.registration.features import (
    FRAME_SIDE_PX,
    downscale_to_gray,
)
from tassel_edge.field.registration.frame_motion import GrayFrame
from tassel_edge.field.registration.frame_tracker import MAX_PREDICTION_S, FrameTracker, TrackPoint
from tassel_edge.field.registration.hover_detection import HoverDetector
from tassel_edge.geometry.similarity import Similarity2D, to_xy
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.pose import Pose

FrameDefect = Literal["blank", "blurred", "not trackable"]

_TRACKING_STEP_FRACTION = 0.04  # the motion between tracked frames, relative to the shorter side
_MAX_TRACKING_STRIDE = 5  # frames
_MIN_KEYFRAME_OVERLAP = 0.7
# Features are extracted once the overlap with the last keyframe that has them falls to this.
_MAX_FEATURE_OVERLAP = 0.82
# Uncovered ground forces a keyframe if it exceeds the first fraction of a frame, and more than the
# second fraction of it is about to leave the view.
_MIN_UNCOVERED_FRACTION = 0.012
_MAX_LOST_FRACTION = 0.02
_MIN_FINAL_UNCOVERED_FRACTION = 0.003  # for the last frame of a track
_MAX_FOOTPRINT_COUNT = 64
_MAX_STATIC_DISPLACEMENT_PX = 0.3
_MIN_SHARPNESS_GAIN = 1.5  # over the last keyframe
_MIN_RELATIVE_SHARPNESS = 0.35  # relative to the 85th percentile of recent frames


class _TimedImage(Protocol):
    @property
    def image(self) -> ImagePyramid: ...
    @property
    def time_s(self) -> float: ...


FrameT = TypeVar("FrameT", bound=_TimedImage)


@dataclass(frozen=True, slots=True)
class Keyframe(Generic[FrameT]):
    """A frame that was selected for counting.

    Attributes:
        frame: The frame, as it was pushed.
        previous_from_image: The 3 x 3 transform to the previous keyframe's pixels, or None at the
            start of a track.
        features: SIFT features. They are costly, so only widely spaced keyframes have them.
    """

    frame: FrameT
    previous_from_image: Float64Array | None
    features: Features | None


@dataclass(slots=True)
class _TrackedFrame(Generic[FrameT]):
    frame: FrameT
    gray_frame: GrayFrame
    scale_factor: float
    sharpness: float
    point: TrackPoint
    is_keyframe: bool = False

    @property
    def track_from_image(self) -> Similarity2D:
        return self.point.track_from_gray @ Similarity2D(self.scale_factor)

    @property
    def footprint(self) -> shapely.Polygon:
        return shapely.Polygon(to_xy(self.point.corners))

    @property
    def certain_footprint(self) -> shapely.Polygon:
        """The footprint without the margin that the sway of the canopy can account for."""
        margin = self.point.sway_px * self.point.track_from_gray.scale
        return self.footprint.buffer(-margin)


class KeyframeSelector(Generic[FrameT]):
    """Selects keyframes from frames that arrive at arbitrary intervals.

    Args:
        max_latency_s: The longest time that uncovered ground waits for a keyframe.

    Attributes:
        defects: The time and the defect of each tracked frame that had one.
        tracker: The visual odometry of the current track. A new track has a new one.
    """

    def __init__(self, max_latency_s: float = math.inf) -> None:
        self.defects: list[tuple[float, FrameDefect]] = []
        self.tracker: FrameTracker | None = None
        self._max_latency_s = max_latency_s
        self._hover_detector = HoverDetector()
        self._last_tracked: _TrackedFrame[FrameT] | None = None
        self._last_keyframe: _TrackedFrame[FrameT] | None = None
        self._keyframe_footprints: list[shapely.Polygon] = []  # those that overlap the last one
        self._covered = shapely.Polygon()  # their union
        self._feature_footprint = shapely.Polygon()  # of the last keyframe that has features
        self._uncovered = shapely.Polygon()  # tracked ground that no keyframe covers yet
        self._sharpness_history: deque[float] = deque(maxlen=20)
        self._skipped_frame: FrameT | None = None  # the latest frame, if it was not tracked
        self._skipped_count = 0
        self._last_push_s = -math.inf
        self._next_tracking_s = -math.inf

    def push(self, frame: FrameT, pose: Pose) -> Iterator[Keyframe[FrameT]]:
        """Add the next frame with its telemetry, and yield any keyframes that it completes."""
        self._hover_detector.add_pose(frame.time_s, pose)
        next_frame_s = frame.time_s + abs(frame.time_s - self._last_push_s)
        self._last_push_s = frame.time_s
        self._skipped_frame = frame
        self._skipped_count += 1
        if next_frame_s > self._next_tracking_s or self._skipped_count >= _MAX_TRACKING_STRIDE:
            yield from self._track_frame(frame)

    def finish(self) -> Iterator[Keyframe[FrameT]]:
        """Yield the remaining keyframes at the end of the video."""
        if self._skipped_frame:
            yield from self._track_frame(self._skipped_frame)
        yield from self._end_track()

    def _track_frame(self, frame: FrameT) -> Iterator[Keyframe[FrameT]]:
        self._skipped_frame = None
        self._skipped_count = 0
        tracker = self.tracker
        elapsed_s = max(1e-3, abs(frame.time_s - tracker.point.time_s)) if tracker else math.inf
        can_skip = elapsed_s < MAX_PREDICTION_S  # after that, a defective frame is used

        gray, scale_factor = downscale_to_gray(frame.image, FRAME_SIDE_PX)
        sharpness = float(cv2.meanStdDev(cv2.Laplacian(gray, cv2.CV_16S))[1][0, 0])
        if defect := self._detect_defect(sharpness):
            self.defects.append((frame.time_s, defect))
            if defect == "blank" or can_skip:
                return

        previous = self._last_tracked
        gray_frame = GrayFrame(gray)
        point = None
        if tracker:
            stationary_since_s = self._hover_detector.stationary_since_s
            point = tracker.track_frame(gray_frame, frame.time_s, stationary_since_s)
            if point is None:
                self.defects.append((frame.time_s, "not trackable"))
        if previous is None or point is None:
            if not can_skip:
                yield from self._end_track()
                self.tracker = FrameTracker(gray_frame, frame.time_s)
                point = self.tracker.point
                current = _TrackedFrame(frame, gray_frame, scale_factor, sharpness, point)
                self._last_tracked = current
                yield self._create_keyframe(current)
            return

        displacement_px = abs(point.corners - previous.point.corners).max()
        displacement_px /= point.track_from_gray.scale
        step_px = _TRACKING_STEP_FRACTION * min(gray.shape)
        interval_s = step_px * elapsed_s / max(displacement_px, 1e-6)
        self._next_tracking_s = frame.time_s + min(interval_s, MAX_PREDICTION_S / 2)

        current = _TrackedFrame(frame, gray_frame, scale_factor, sharpness, point)
        if displacement_px < _MAX_STATIC_DISPLACEMENT_PX and not _is_sharper(current, previous):
            # If the video is frozen, only the first of the identical frames has the right pose.
            current = previous
        self._last_tracked = current
        yield from self._select_keyframes(previous, current, frame.time_s)

    def _detect_defect(self, sharpness: float) -> FrameDefect | None:
        if sharpness < 1:
            return "blank"
        self._sharpness_history.append(sharpness)
        if sharpness < _MIN_RELATIVE_SHARPNESS * np.percentile(self._sharpness_history, 85):
            return "blurred"
        return None

    def _select_keyframes(
        self, previous: _TrackedFrame[FrameT], current: _TrackedFrame[FrameT], time_s: float
    ) -> Iterator[Keyframe[FrameT]]:
        footprint = current.footprint
        min_uncovered_area = _MIN_UNCOVERED_FRACTION * footprint.area
        uncovered_area = self._uncovered.area
        is_losing_ground = (
            uncovered_area > min_uncovered_area
            and (self._uncovered - footprint).area > _MAX_LOST_FRACTION * uncovered_area
        )
        keyframe_footprint = self._keyframe_footprints[-1]
        min_overlap_area = _MIN_KEYFRAME_OVERLAP * max(footprint.area, keyframe_footprint.area)
        has_low_overlap = (footprint & keyframe_footprint).area < min_overlap_area
        if (is_losing_ground or has_low_overlap) and not previous.is_keyframe:
            yield self._create_keyframe(previous)
        if current.is_keyframe:
            return

        self._uncovered |= current.certain_footprint - self._covered
        keyframe = self._last_keyframe
        assert keyframe
        is_overdue = time_s - keyframe.frame.time_s >= self._max_latency_s
        has_new_ground = self._uncovered.area > min_uncovered_area
        if (is_overdue and has_new_ground) or _is_sharper(current, keyframe):
            yield self._create_keyframe(current)

    def _create_keyframe(self, tracked: _TrackedFrame[FrameT]) -> Keyframe[FrameT]:
        motion = None
        if previous := self._last_keyframe:
            motion = (previous.track_from_image.inverse() @ tracked.track_from_image).to_matrix()
        footprint = tracked.footprint
        tracked.is_keyframe = True
        self._last_keyframe = tracked
        overlapping = [other for other in self._keyframe_footprints if other.intersects(footprint)]
        self._keyframe_footprints = [*overlapping[-_MAX_FOOTPRINT_COUNT:], footprint]
        self._covered = shapely.union_all(self._keyframe_footprints)
        self._uncovered = shapely.Polygon()

        overlap_area = (footprint & self._feature_footprint).area
        if motion is not None and overlap_area > _MAX_FEATURE_OVERLAP * footprint.area:
            return Keyframe(tracked.frame, motion, None)
        self._feature_footprint = footprint
        points_px, descriptors = tracked.gray_frame.features
        features = Features(points_px / np.float32(tracked.scale_factor), descriptors)
        return Keyframe(tracked.frame, motion, features)

    def _end_track(self) -> Iterator[Keyframe[FrameT]]:
        last = self._last_tracked
        if last and not last.is_keyframe:
            uncovered = last.certain_footprint - self._covered
            if uncovered.area > _MIN_FINAL_UNCOVERED_FRACTION * last.footprint.area:
                yield self._create_keyframe(last)
        self._last_keyframe = None
        self._keyframe_footprints = []
        self._next_tracking_s = -math.inf


def _is_sharper(frame: _TrackedFrame[FrameT], other: _TrackedFrame[FrameT]) -> bool:
    """Return whether `frame` is worth counting again, as after the camera has focused."""
    return frame.sharpness > _MIN_SHARPNESS_GAIN * other.sharpness
