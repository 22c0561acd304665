"""Selecting the keyframes of a video segment, and running detection on them."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tassel_edge.detections import DetectionWarning
from tassel_edge.detector import Detector
from tassel_edge.errors import MediaError, TasselError, TooCoarseError
from tassel_edge.field.ingest.tasks import VideoTask
from tassel_edge.field.observation import Features, ImageObservation, SkippedInput
from tassel_edge.field.registration.features import (
    FRAME_SIDE_PX,
    downscale_to_gray,
    extract_features,
)
from tassel_edge.field.registration.keyframes import Keyframe, KeyframeSelector
from tassel_edge.field.settings import TILT_SKIP_REASON, CameraOverrides, is_too_tilted
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.pose import Pose
from tassel_edge.media.video import VideoFrame, probe_video, read_frames
from tassel_edge.media.video_telemetry import VideoTelemetry, find_srt_sidecar, read_video_telemetry

_MAX_INTERVAL_GAP_S = 0.5  # skipped frames within this time are reported as one interval


class _SkippedFrame(NamedTuple):
    reason: str
    time_s: float


class _SegmentReader:
    """Decodes one video segment into keyframes, and records the frames that it skips."""

    def __init__(self, task: VideoTask) -> None:
        self._task = task
        self._video_info = probe_video(task.path)
        self._creation_time = _parse_creation_time(self._video_info.created)
        self._telemetry = _load_telemetry(task.path)
        self.telemetry_warnings = tuple(
            DetectionWarning("telemetry", warning) for warning in self._telemetry.warnings
        )
        self._selector = KeyframeSelector[VideoFrame]()
        self._tilted_frames: list[_SkippedFrame] = []
        self.read_error: MediaError | None = None

    def get_pose(self, frame: VideoFrame) -> Pose:
        elapsed_s = frame.time_s - self._video_info.start_s
        pose = self._telemetry.interpolate_pose(elapsed_s, frame.image.size_hw)
        return replace(pose, time=pose.time or self._creation_time)

    def read_keyframes(self) -> Iterator[Keyframe[VideoFrame]]:
        """Yield the keyframes. A decoding error ends the iteration and sets `read_error`."""
        start_s, end_s = self._task.span_s
        offset_s = self._video_info.start_s
        seek_s = start_s + offset_s if start_s else 0
        try:
            # The next segment starts with the last frame of this one.
            with closing(read_frames(self._task.path, seek_s, end_s + offset_s)) as frames:
                for frame in frames:
                    pose = self.get_pose(frame)
                    if is_too_tilted(pose):
                        self._tilted_frames.append(_SkippedFrame(TILT_SKIP_REASON, frame.time_s))
                    else:
                        yield from self._selector.push(frame, pose)
        except MediaError as error:
            self.read_error = error
        yield from self._selector.finish()

    def list_skipped_frames(self) -> list[_SkippedFrame]:
        defective_frames = [
            _SkippedFrame(f"The frames are {defect}.", time_s)
            for time_s, defect in self._selector.defects
        ]
        return self._tilted_frames + defective_frames


def extract_video_segment(
    task: VideoTask, detector: Detector, camera_overrides: CameraOverrides
) -> Iterator[tuple[ImageObservation, Features | None] | SkippedInput]:
    """Yield the observation and features of each keyframe, and then the skipped intervals.

    Raises:
        TooCoarseError: The GSD of every keyframe is too large.
    """
    reader = _SegmentReader(task)
    pending_keyframes: deque[tuple[Keyframe[VideoFrame], Pose]] = deque()

    def read_images() -> Iterator[ImagePyramid]:
        for keyframe in reader.read_keyframes():
            pose = reader.get_pose(keyframe.frame)
            pending_keyframes.append((keyframe, pose))
            yield camera_overrides.attach_gsd(keyframe.frame.image, pose)

    coarse_frames = []
    previous_error = None
    has_observations = False
    for outcome in detector.attempt_each(read_images()):
        keyframe, pose = pending_keyframes.popleft()
        frame = keyframe.frame
        if isinstance(outcome, TooCoarseError):  # for example, in transit at a high altitude
            coarse_frames.append(_SkippedFrame("The frames' GSD is too large.", frame.time_s))
            previous_error = outcome
            continue
        if isinstance(outcome, TasselError):
            raise outcome
        previous_from_image = keyframe.previous_from_image
        features = keyframe.features
        if previous_error:  # the keyframe that this one was tracked from was skipped
            previous_error = None
            previous_from_image = None
            features = extract_features(*downscale_to_gray(frame.image, FRAME_SIDE_PX))
        _, detections = outcome
        observation = ImageObservation.from_detections(
            task.path,
            detections,
            frame.image,
            warnings=detections.warnings + reader.telemetry_warnings,
            pose=pose,
            time_s=frame.time_s,
            previous_from_image=previous_from_image,
        )
        has_observations = True
        yield observation.with_preview(frame.image), features

    if reader.read_error:
        yield SkippedInput.from_error(task.path, reader.read_error)
    if previous_error and not has_observations:
        raise previous_error
    yield from _group_skipped_frames(task.path, coarse_frames + reader.list_skipped_frames())


def _parse_creation_time(tag: object) -> str | None:
    """Return a container's creation time in ISO 8601, without its fraction and time zone."""
    try:
        return datetime.fromisoformat(str(tag)[:19]).isoformat()
    except ValueError:
        return None


def _load_telemetry(video_path: Path) -> VideoTelemetry:
    paths = filter(None, [video_path, find_srt_sidecar(video_path)])
    return _read_cached_telemetry(video_path, tuple(path.stat().st_ctime_ns for path in paths))


@functools.lru_cache(maxsize=2)
def _read_cached_telemetry(video_path: Path, ctimes_ns: tuple[int, ...]) -> VideoTelemetry:
    """Read the telemetry once for all segments. `ctimes_ns` only invalidates the cache."""
    return read_video_telemetry(video_path)


def _group_skipped_frames(path: Path, frames: list[_SkippedFrame]) -> Iterator[SkippedInput]:
    """Yield one time interval for each series of frames that were skipped for the same reason."""
    for reason, group in itertools.groupby(sorted(frames), lambda frame: frame.reason):
        times_s = np.array([frame.time_s for frame in group])
        split_indices = np.flatnonzero(np.diff(times_s) > _MAX_INTERVAL_GAP_S) + 1
        for interval_s in np.split(times_s, split_indices):
            yield SkippedInput(f"{path}, {interval_s[0]:.2f} to {interval_s[-1]:.2f} s", reason)
