"""Splitting input files into tasks that can run independently."""

import itertools
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from tassel_edge.detections import Detections, DetectionWarning
from tassel_edge.detector import Detector
from tassel_edge.field import flight_log
from tassel_edge.field.ingest.shared_scale import SharedScale, estimate_survey_scale
from tassel_edge.field.observation import SkippedInput
from tassel_edge.field.settings import CameraOverrides
from tassel_edge.inference.tiling import split_interval
from tassel_edge.media.file_formats import VIDEO_SUFFIXES
from tassel_edge.media.image_kind import describe_non_rgb_name
from tassel_edge.media.video import probe_video

JOB_FILE_NAME = "job.sqlite"
_LOGGER = logging.getLogger(__name__)
_SEGMENT_DURATION_S = 60
_WINDOW_SIDE_IN_TASSELS = 64
_MIN_WINDOW_SIDE_IN_TASSELS = 12  # takes precedence over _MAX_WINDOW_SIDE_PX
_MAX_WINDOW_SIDE_PX = 2048
_WINDOW_HALO_IN_TASSELS = 3
_SCALE_SAMPLE_COUNT = 7
_SCALE_SAMPLE_STRIDE = 4


@dataclass(frozen=True, slots=True)
class PhotoTask:
    """Detection and feature extraction on one photo.

    Attributes:
        path: The photo.
        shared_scale: The scale of the photos in its directory, if one was measured.
    """

    kind: ClassVar[str] = "photo"

    path: Path
    shared_scale: SharedScale | None = None


@dataclass(frozen=True, slots=True)
class VideoTask:
    """Keyframe selection and detection on one segment of a video.

    Attributes:
        path: The video.
        span_s: The start and end of the segment, from the start of the video.
    """

    kind: ClassVar[str] = "video"

    path: Path
    span_s: tuple[float, float]


@dataclass(frozen=True, slots=True)
class MosaicTask:
    """Detection on one window of an orthomosaic. Only `window` differs within a mosaic.

    Attributes:
        path: The raster.
        window: The left, top, width and height, in raster pixels.
        white_level: The band value that maps to 255.
        shared_scale: The scale of the mosaic, if one was measured.
        warnings: The warnings from measuring that scale.
    """

    kind: ClassVar[str] = "mosaic"

    path: Path
    window: tuple[int, int, int, int]
    white_level: float
    shared_scale: SharedScale | None
    warnings: tuple[DetectionWarning, ...]


@dataclass(frozen=True, slots=True)
class FlightLogTask:
    """Reading the stored detections of one segment of a flight log.

    Attributes:
        path: The flight log.
        span_s: The start and end of the segment, from the start of the flight.
    """

    kind: ClassVar[str] = "flight"

    path: Path
    span_s: tuple[float, float]


Task = PhotoTask | VideoTask | MosaicTask | FlightLogTask


def assign_survey_scales(
    tasks: Collection[Task], detector: Detector, camera_overrides: CameraOverrides
) -> list[Task]:
    """Return `tasks` in the same order, with one shared scale for the photos of each directory."""
    photos_by_directory = defaultdict(list)
    for task in tasks:
        if isinstance(task, PhotoTask):
            photos_by_directory[task.path.parent].append(task.path)
    scales = {}
    for directory, paths in photos_by_directory.items():
        scales[directory] = estimate_survey_scale(sorted(paths), detector, camera_overrides)
        _LOGGER.debug("Shared scale of the photos in %s: %s.", directory, scales[directory])
    return [
        replace(task, shared_scale=scales[task.path.parent])
        if isinstance(task, PhotoTask)
        else task
        for task in tasks
    ]


def plan_file_tasks(path: Path) -> list[Task | SkippedInput]:
    """Return the tasks and skipped inputs of a photo, a video or a flight log."""
    suffix = path.suffix.lower()
    if suffix in VIDEO_SUFFIXES:
        if kind := describe_non_rgb_name(path):
            return [SkippedInput(str(path), f"The video is {kind}.")]
        duration_s = probe_video(path).duration_s or 0
        return [VideoTask(path, span_s) for span_s in _split_into_segments(duration_s)]
    if suffix == flight_log.FLIGHT_LOG_SUFFIX:
        return list(_plan_flight_log_tasks(path))
    return [PhotoTask(path)]


def _split_into_segments(duration_s: float) -> Iterator[tuple[float, float]]:
    """Return the (start_s, end_s) of each segment. The last one ends at infinity."""
    segment_count = max(1, round(duration_s / _SEGMENT_DURATION_S))
    starts_s = [_SEGMENT_DURATION_S * index for index in range(segment_count)]
    return itertools.pairwise([*starts_s, math.inf])


def _plan_flight_log_tasks(path: Path) -> Iterator[Task | SkippedInput]:
    log_info = flight_log.read_log_info(path)
    if log_info is None:
        yield SkippedInput(str(path), "The database is not a flight log.")
        return
    if not log_info.is_closed:
        if log_info.has_wal:
            reason = "The log was not closed, because of a power loss or a disk failure."
        else:
            reason = "The log was not closed. If it has a -wal sidecar file, copy that too."
        yield SkippedInput(f"{path}, after {log_info.last_view_s or 0:.2f} s", reason)
    if log_info.last_view_s is None:
        yield SkippedInput(str(path), "The flight log has no keyframes, so it covers no ground.")
        return
    for span_s in _split_into_segments(log_info.last_view_s):
        yield FlightLogTask(path, span_s)
    yield from flight_log.read_fault_intervals(path)


def plan_mosaic_tasks(path: Path, detector: Detector) -> list[MosaicTask]:
    """Return one task for each window of a georeferenced raster that has valid pixels."""
    from tassel_edge.media.raster import open_raster

    with open_raster(path) as raster:
        assert raster
        candidate_count = _SCALE_SAMPLE_STRIDE * _SCALE_SAMPLE_COUNT
        candidate_windows = list(itertools.islice(raster.iterate_sample_windows(), candidate_count))
        white_level = raster.estimate_white_level()
        samples = [
            detector.detect(raster.read_window(window, white_level)[0])
            for window in candidate_windows[::_SCALE_SAMPLE_STRIDE]
        ]
        size_hw = raster.size_hw
        pixel_wh_m = raster.pixel_wh_m

    sample = _select_median_scale_sample(samples)
    tassel_px = sample.tassel_px or detector.info.object_px
    _LOGGER.debug("Scale of %s: tassel_px=%.1f (%s).", path, tassel_px, sample.scale_source)
    is_measured = sample.scale_source == "search"
    shared_scale = SharedScale(tassel_px, sample.size_hw) if is_measured else None
    warnings = tuple(warning for warning in sample.warnings if warning.kind == "scale-assumed")
    return [
        MosaicTask(path, window, white_level, shared_scale, warnings)
        for window in _plan_windows(size_hw, pixel_wh_m, tassel_px)
    ]


def _plan_windows(
    size_hw: tuple[int, int], pixel_wh_m: tuple[float, float], tassel_px: float
) -> list[tuple[int, int, int, int]]:
    """Return overlapping windows that cover a raster, each square on the ground."""
    max_side_px = max(_MAX_WINDOW_SIDE_PX, _MIN_WINDOW_SIDE_IN_TASSELS * tassel_px)
    side_px = min(_WINDOW_SIDE_IN_TASSELS * tassel_px, max_side_px)
    halo_px = _WINDOW_HALO_IN_TASSELS * tassel_px
    stretch_x, stretch_y = np.divide(pixel_wh_m, min(pixel_wh_m))
    tops, height = split_interval(
        size_hw[0], round(side_px / stretch_y), round(halo_px / stretch_y)
    )
    lefts, width = split_interval(
        size_hw[1], round(side_px / stretch_x), round(halo_px / stretch_x)
    )
    return [(left, top, width, height) for top, left in itertools.product(tops, lefts)]


def _select_median_scale_sample(samples: list[Detections]) -> Detections:
    """Return the sample with the median scale, among those with a measured scale if any have."""
    samples = [sample for sample in samples if sample.scale_source == "search"] or samples
    median_px = statistics.median_low(sample.tassel_px or 0 for sample in samples)
    return next(sample for sample in samples if (sample.tassel_px or 0) == median_px)
