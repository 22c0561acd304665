"""Detection of a frozen camera whose encoder keeps sending the last image."""

import itertools
from collections import deque
from typing import NamedTuple

import cv2
import pyproj

from tassel_edge.array_types import UInt8Array
from tassel_edge.field.registration.features import downscale_to_gray
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.pose import Pose

_THUMBNAIL_SIDE_PX = 160  # small enough to average out compression noise
# Relative to the image's standard deviation. Images of different ground differ by about 1.
_MAX_RELATIVE_DIFFERENCE = 0.1
_MIN_DISPLACEMENT_M = 0.5
_SAMPLE_COUNT = 3  # two displacements, because a single one may be a GPS jump
_WGS84 = pyproj.Geod(ellps="WGS84")


class _Sample(NamedTuple):
    thumbnail: UInt8Array
    lon_lat_deg: tuple[float, float] | None


class FreezeDetector:
    """Detects video that is static while the aircraft moves.

    Video from a hover is also static, so only the aircraft's position distinguishes the two.

    Attributes:
        is_frozen: Whether the latest samples have the same image at different positions.
    """

    def __init__(self) -> None:
        self.is_frozen = False
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLE_COUNT)

    def add_sample(self, image: ImagePyramid, pose: Pose) -> None:
        """Update `is_frozen`. The thresholds assume one call per second."""
        thumbnail, _ = downscale_to_gray(image, _THUMBNAIL_SIDE_PX)
        self._samples.append(_Sample(thumbnail, pose.lon_lat_deg))
        self.is_frozen = len(self._samples) == _SAMPLE_COUNT and all(
            _has_moved(previous, current) and _is_same_image(previous.thumbnail, current.thumbnail)
            for previous, current in itertools.pairwise(self._samples)
        )


def _has_moved(previous: _Sample, current: _Sample) -> bool:
    if not previous.lon_lat_deg or not current.lon_lat_deg:
        return False
    _, _, distance_m = _WGS84.inv(*previous.lon_lat_deg, *current.lon_lat_deg)
    return bool(distance_m > _MIN_DISPLACEMENT_M)


def _is_same_image(previous: UInt8Array, current: UInt8Array) -> bool:
    if previous.shape != current.shape:
        return False
    return bool(cv2.absdiff(previous, current).mean() <= _MAX_RELATIVE_DIFFERENCE * previous.std())
