"""One estimate of tassel size for all the photos of a survey, or all the windows of a mosaic.

Per-image estimates vary randomly, and so would the counts of the same area. An image with few or
no tassels gives no estimate.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tassel_edge.detector import Detector
from tassel_edge.errors import MediaError, TooCoarseError
from tassel_edge.field.settings import CameraOverrides, is_too_tilted
from tassel_edge.inference.scale_selection import rescale_shared_px
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.image_reader import read_rgb_photo

_MIN_PHOTO_COUNT = 3
_MAX_SAMPLE_COUNT = 5
_MIN_BOX_COUNT = 5
# The estimate is in every task key. Quantizing it means that adding a photo usually leaves the
# cached results valid.
_STEPS_PER_OCTAVE = 6


class SharedScale(NamedTuple):
    """The tassel size that was measured in a reference image.

    Attributes:
        tassel_px: The size of a tassel in the reference image.
        size_hw: The height and width of the reference image.
        gsd_m: Its GSD from metadata, in meters per pixel.
    """

    tassel_px: float
    size_hw: tuple[int, int]
    gsd_m: float | None = None

    def apply_to_image(self, image: ImagePyramid) -> ImagePyramid:
        """Return `image` with this scale, unless its size shows that another camera took it."""
        if sorted(image.size_hw) != sorted(self.size_hw):
            return image
        reference_px_per_m = self.gsd_m and 1 / self.gsd_m
        image_px_per_m = image.gsd_m and 1 / image.gsd_m
        tassel_px = rescale_shared_px(self.tassel_px, reference_px_per_m, image_px_per_m)
        return image.with_shared_scale(tassel_px)


def estimate_survey_scale(
    paths: Sequence[Path], detector: Detector, camera_overrides: CameraOverrides
) -> SharedScale | None:
    """Return the median scale of a sample of photos, or None if none of them shows tassels."""
    if len(paths) < _MIN_PHOTO_COUNT:
        return None
    sample_count = min(len(paths), _MAX_SAMPLE_COUNT)
    estimates = []
    for index in range(sample_count):
        path = paths[(2 * index + 1) * len(paths) // (2 * sample_count)]
        with suppress(MediaError, TooCoarseError):  # the photo's own task reports the error
            if estimate := _measure_photo_scale(path, detector, camera_overrides):
                estimates.append(estimate)
    estimates.sort(key=lambda estimate: estimate.tassel_px)
    return estimates[(len(estimates) - 1) // 2] if estimates else None


def _measure_photo_scale(
    path: Path, detector: Detector, camera_overrides: CameraOverrides
) -> SharedScale | None:
    image, pose, _ = read_rgb_photo(path)
    if is_too_tilted(pose):
        return None
    image = camera_overrides.attach_gsd(image, pose)
    detections = detector.detect(image, threshold=detector.info.threshold)
    is_measured = detections.scale_source == "search" and len(detections) >= _MIN_BOX_COUNT
    if not is_measured or not detections.tassel_px:
        return None
    object_px = detector.info.object_px
    tassel_px = object_px * _quantize_log_scale(detections.tassel_px / object_px)
    gsd_m = image.gsd_m and _quantize_log_scale(image.gsd_m)
    return SharedScale(tassel_px, image.size_hw, gsd_m)


def _quantize_log_scale(value: float) -> float:
    return math.pow(2, round(math.log2(value) * _STEPS_PER_OCTAVE) / _STEPS_PER_OCTAVE)
