"""The small JPEG copy of each image that a job keeps, so that no source is decoded twice."""

from typing import cast

import simplejpeg

from tassel_edge.array_types import UInt8Array
from tassel_edge.media.drawing import encode_jpeg
from tassel_edge.media.image_pyramid import ImagePyramid

_TASSEL_PX = 8  # about 2 cm per pixel, which resolves plants and rows
_MAX_SIDE_PX = 1024
_JPEG_QUALITY = 75


def compute_preview_scale(size_hw: tuple[int, int], tassel_px: float) -> float:
    """Return the size of an image's preview, relative to the image."""
    return min(1, _TASSEL_PX / tassel_px, _MAX_SIDE_PX / max(size_hw))


def encode_preview(image: ImagePyramid, tassel_px: float) -> bytes:
    scale_factor = compute_preview_scale(image.size_hw, tassel_px)
    return encode_jpeg(image.read_region(scale_factor), _JPEG_QUALITY)


def decode_preview(content: bytes) -> UInt8Array:
    """Return the BGR pixels of a preview.

    Raises:
        ValueError: `content` is not a valid JPEG.
    """
    return cast(UInt8Array, simplejpeg.decode_jpeg(content, "BGR", fastdct=True, fastupsample=True))
