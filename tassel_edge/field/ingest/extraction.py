"""Running one task: extracting the detections, poses and features of its images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from tassel_edge.array_types import UInt8Array
from tassel_edge.detections import Detections, DetectionWarning, compute_box_centers
from tassel_edge.detector import Detector
from tassel_edge.detector_config import DetectorConfig
from tassel_edge.errors import MediaError, TooCoarseError
from tassel_edge.field.flight_log import read_observations
from tassel_edge.field.ingest.tasks import MosaicTask, PhotoTask, Task, VideoTask
from tassel_edge.field.ingest.video_extraction import extract_video_segment
from tassel_edge.field.observation import Features, ImageObservation, SkippedInput
from tassel_edge.field.registration.features import (
    PHOTO_SIDE_PX,
    downscale_to_gray,
    extract_features,
)
from tassel_edge.field.settings import TILT_SKIP_REASON, CameraOverrides, is_too_tilted
from tassel_edge.geometry.ground_projection import get_image_corners
from tassel_edge.media.image_reader import NonRgbImageError, read_rgb_photo

_ExtractedItem = tuple[ImageObservation, Features | None] | SkippedInput


@dataclass(frozen=True, slots=True)
class ExtractionConfig:
    """The settings that every task of a count runs with.

    Attributes:
        detector: The detector options, with the effective threshold and an absolute model path.
        camera_overrides: The altitude and field of view that replace the images' metadata.
    """

    detector: DetectorConfig
    camera_overrides: CameraOverrides


@dataclass(frozen=True, slots=True)
class TaskResult:
    """The output of one task.

    Attributes:
        observations: One observation for each image.
        features: The features of each observation, or None where it has none.
        skipped: The files and time intervals that the task excluded.
    """

    observations: list[ImageObservation] = field(default_factory=list)
    features: list[Features | None] = field(default_factory=list)
    skipped: list[SkippedInput] = field(default_factory=list)


def run_task(task: Task, detector: Detector, camera_overrides: CameraOverrides) -> TaskResult:
    """Return the result of `task`, which is independent of other tasks and of their order.

    After a read error, the result contains the earlier observations and the failure.
    """
    result = TaskResult()
    try:
        for item in _extract_items(task, detector, camera_overrides):
            if isinstance(item, SkippedInput):
                result.skipped.append(item)
                continue
            observation, features = item
            result.observations.append(replace(observation, has_features=features is not None))
            result.features.append(features)
    except NonRgbImageError as error:
        result.skipped.append(SkippedInput(str(task.path), error.reason))
    except (MediaError, TooCoarseError) as error:
        result.skipped.append(SkippedInput.from_error(task.path, error))
    return result


def _extract_items(
    task: Task, detector: Detector, camera_overrides: CameraOverrides
) -> Iterator[_ExtractedItem]:
    if isinstance(task, PhotoTask):
        yield _extract_photo(task, detector, camera_overrides)
    elif isinstance(task, VideoTask):
        yield from extract_video_segment(task, detector, camera_overrides)
    elif isinstance(task, MosaicTask):
        if observation := _extract_mosaic_window(task, detector):
            yield observation, None
    else:
        yield from read_observations(task.path, *task.span_s)


def _extract_photo(
    task: PhotoTask, detector: Detector, camera_overrides: CameraOverrides
) -> _ExtractedItem:
    image, pose, orientation_warning = read_rgb_photo(task.path)
    if is_too_tilted(pose):
        return SkippedInput(str(task.path), TILT_SKIP_REASON)
    image = camera_overrides.attach_gsd(image, pose)
    if task.shared_scale:
        image = task.shared_scale.apply_to_image(image)
    detections = detector.detect(image)
    if orientation_warning:
        warning = DetectionWarning("telemetry", orientation_warning)
        detections = replace(detections, warnings=(*detections.warnings, warning))
    features = extract_features(*downscale_to_gray(image, PHOTO_SIDE_PX))
    observation = ImageObservation.from_detections(task.path, detections, image, pose=pose)
    return observation.with_preview(image), features


def _extract_mosaic_window(task: MosaicTask, detector: Detector) -> ImageObservation | None:
    """Return the observation of a mosaic window, or None if all of its pixels are masked."""
    from tassel_edge.media.raster import open_raster

    left, top, width, height = task.window
    with open_raster(task.path) as raster:
        assert raster
        image, valid_mask = raster.read_window(task.window, task.white_level)
        corners = raster.to_lon_lat(np.add(get_image_corners(width, height), (left, top)))
    if not valid_mask.any():
        return None
    if task.shared_scale:
        image = image.with_shared_scale(task.shared_scale.tassel_px)
    detections = detector.detect(image)

    # A window without tassels does not invalidate the mosaic's scale, and nodata pixels would
    # trigger an exposure warning.
    is_partly_masked = not valid_mask.all()
    ignored_kinds = {"scale-assumed", "exposure"} if is_partly_masked else {"scale-assumed"}
    warnings = [warning for warning in detections.warnings if warning.kind not in ignored_kinds]
    observation = ImageObservation.from_detections(
        task.path,
        detections,
        warnings=(*task.warnings, *warnings),
        window=task.window,
        corners_lon_lat_deg=corners,
    ).with_preview(image)
    if is_partly_masked:
        return _apply_valid_mask(observation, detections, valid_mask, origin_xy=(left, top))
    return observation


def _apply_valid_mask(
    observation: ImageObservation,
    detections: Detections,
    valid_mask: UInt8Array,
    origin_xy: tuple[int, int],
) -> ImageObservation:
    """Drop the boxes whose centers are masked, and attach the mask at one cell per tassel size."""
    height, width = valid_mask.shape
    centers_px = observation.to_source_px(compute_box_centers(detections.boxes_px)) - origin_xy
    x, y = centers_px.astype(int).T
    unmasked = detections[valid_mask[y.clip(max=height - 1), x.clip(max=width - 1)] > 0]
    size_wh = [math.ceil(side / observation.tassel_px) for side in observation.size_hw[::-1]]
    downsampled_mask = cv2.resize(valid_mask, size_wh, interpolation=cv2.INTER_AREA)
    return replace(
        observation,
        boxes_px=unmasked.boxes_px,
        scores=unmasked.scores,
        valid_mask=np.asarray(downsampled_mask, np.uint8),
    )
