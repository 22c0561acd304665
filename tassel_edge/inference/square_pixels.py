"""Detection in an image whose pixels are not square on the ground, such as a GeoTIFF in degrees."""

import math
from dataclasses import replace
from typing import cast

import cv2
import numpy as np

from tassel_edge.array_types import UInt8Array
from tassel_edge.detections import Detections
from tassel_edge.media.image_pyramid import ImagePyramid

_ASPECT_RATIO_TOLERANCE = 0.02


def resample_to_square_pixels(image: ImagePyramid) -> ImagePyramid:
    """Return `image` with its finer axis downsampled to its GSD, or `image` if that is close."""
    aspect_ratio = image.pixel_aspect_ratio
    if math.isclose(aspect_ratio, 1, rel_tol=_ASPECT_RATIO_TOLERANCE):
        return image
    height, width = image.size_hw
    exact_wh = width * min(1, aspect_ratio), height / max(1, aspect_ratio)
    size_wh = [max(1, round(side)) for side in exact_wh]
    image_bgr = cv2.resize(image.read_level(), size_wh, interpolation=cv2.INTER_AREA)
    return ImagePyramid.from_array(cast(UInt8Array, image_bgr), image.name).with_gsd(image.gsd_m)


def resize_detections(detections: Detections, size_hw: tuple[int, int]) -> Detections:
    """Return `detections` in the pixels of the same image at `size_hw`, except `tassel_px`."""
    if detections.size_hw == size_hw:
        return detections
    scale_y, scale_x = np.divide(size_hw, detections.size_hw, dtype=np.float32)
    boxes_px = detections.boxes_px * np.array([scale_x, scale_y] * 2)
    return replace(detections, boxes_px=boxes_px, size_hw=size_hw)
