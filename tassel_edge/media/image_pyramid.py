"""An immutable image that is decoded lazily, at the lowest resolution that each read needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import cv2
import numpy as np

from tassel_edge.array_types import UInt8Array
from tassel_edge.errors import MediaError

MAX_SIDE_PX = 65_500  # the limit of JPEG, so that every image can be saved with its boxes
_MAX_MEGAPIXELS = 500
# Upsampling a pyramid level by up to this factor does not reduce detection accuracy.
_MAX_UPSAMPLE_FACTOR = 1.1
_MAX_WARP_SOURCE_PX = 2**15 - 2  # OpenCV 4 indexes the source of a warp with 16-bit integers


class Region(NamedTuple):
    """A rectangle in the pixels of a scaled image."""

    origin_yx: tuple[int, int]
    size_hw: tuple[int, int]


@dataclass(frozen=True, slots=True, eq=False)
class ImagePyramid:
    """An upright BGR image, cached at power-of-two downsample factors.

    Copies that `with_gsd` and `with_shared_scale` return share the cache.

    Attributes:
        size_hw: The height and width at full resolution.
        decode: Takes a downsample factor. Returns the image downsampled by that factor or by a
            smaller power of two, and the factor that it applied.
        name: The path or description that error messages show.
        gsd_m: The ground sample distance from metadata, in metres per pixel.
        is_video_frame: Whether the image can reuse the scale of the previous frame of a stream.
        shared_tassel_px: The tassel size that was measured on the rest of its survey or mosaic.
        pixel_aspect_ratio: The width of a pixel on the ground, divided by its height.
    """

    size_hw: tuple[int, int]
    decode: Callable[[int], tuple[UInt8Array, int]] = field(repr=False)
    name: str = "image"
    gsd_m: float | None = None
    is_video_frame: bool = False
    shared_tassel_px: float | None = None
    pixel_aspect_ratio: float = 1
    _levels: dict[int, UInt8Array] = field(default_factory=dict, repr=False)

    @classmethod
    def from_array(
        cls,
        image_bgr: UInt8Array,
        name: str = "image",
        *,
        is_video_frame: bool = False,
        copy: bool = False,
    ) -> "ImagePyramid":
        """Wrap a BGR or grayscale array. A contiguous BGR array is copied only if `copy` is set."""
        _validate_array(image_bgr, name)
        if image_bgr.shape[2:] != (3,):
            pixels = np.ascontiguousarray(np.dstack([image_bgr] * 3))
        elif copy:
            pixels = np.array(image_bgr, order="C")
        else:
            pixels = np.ascontiguousarray(image_bgr)
        return cls(image_bgr.shape[:2], lambda _: (pixels, 1), name, is_video_frame=is_video_frame)

    def with_gsd(self, gsd_m: float | None) -> "ImagePyramid":
        return replace(self, gsd_m=gsd_m)

    def with_shared_scale(self, tassel_px: float | None) -> "ImagePyramid":
        return replace(self, shared_tassel_px=tassel_px)

    def get_scaled_size(self, scale_factor: float) -> tuple[int, int]:
        """Return the height and width of the image at `scale_factor`."""
        height, width = self.size_hw
        return max(1, round(height * scale_factor)), max(1, round(width * scale_factor))

    def get_full_region(self, scale_factor: float) -> Region:
        return Region((0, 0), self.get_scaled_size(scale_factor))

    def get_square_region(
        self, scale_factor: float, side_px: int, center_yx: tuple[float, float] | None = None
    ) -> Region:
        """Return a square of the scaled image, shifted and clipped to lie within it.

        `center_yx` is in full-resolution pixels, and defaults to the center of the image.
        """
        height, width = self.get_scaled_size(scale_factor)
        if center_yx is None:
            center_y, center_x = height / 2, width / 2
        else:
            center_y, center_x = center_yx[0] * scale_factor, center_yx[1] * scale_factor
        top = int(max(0, min(center_y - side_px / 2, height - side_px)))
        left = int(max(0, min(center_x - side_px / 2, width - side_px)))
        return Region((top, left), (min(height, side_px), min(width, side_px)))

    def read_level(self, downsample_factor: int = 1) -> UInt8Array:
        """Return the image downsampled by a power of two. The caller must not modify the array."""
        if not any(cached_factor <= downsample_factor for cached_factor in self._levels):
            pixels, decoded_factor = self.decode(downsample_factor)
            self._levels[decoded_factor] = pixels
        if downsample_factor not in self._levels:
            larger = self.read_level(downsample_factor // 2)
            if min(larger.shape[:2]) < 2:
                larger = np.pad(larger, ((0, 1), (0, 1), (0, 0)), mode="edge")
            halved = cv2.resize(larger, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            self._levels[downsample_factor] = cast(UInt8Array, halved)
        return self._levels[downsample_factor]

    def read_region(
        self,
        scale_factor: float,
        origin_yx: tuple[int, int] = (0, 0),
        size_hw: tuple[int, int] | None = None,
    ) -> UInt8Array:
        """Return a region of the scaled image, clipped to it. The caller must not modify it."""
        top, left = origin_yx
        scaled_height, scaled_width = self.get_scaled_size(scale_factor)
        height, width = size_hw or (scaled_height, scaled_width)
        height = min(height, scaled_height - top)
        width = min(width, scaled_width - left)

        downsample_factor = get_downsample_factor(scale_factor)
        pixels = self.read_level(downsample_factor)
        level_scale = scale_factor * downsample_factor
        if level_scale == 1:
            return pixels[top : top + height, left : left + width]

        step = _MAX_WARP_SOURCE_PX // 2
        y, x = (max(0, int(edge / level_scale) - 1) // step * step for edge in origin_yx)
        pixels = pixels[y : y + _MAX_WARP_SOURCE_PX, x : x + _MAX_WARP_SOURCE_PX]
        # OpenCV's origin is the center of the first pixel, and here it is the corner.
        offset = (level_scale - 1) / 2
        region_from_level = np.array(
            [
                [level_scale, 0, offset + x * level_scale - left],
                [0, level_scale, offset + y * level_scale - top],
            ]
        )
        region = cv2.warpAffine(
            pixels, region_from_level, (width, height), borderMode=cv2.BORDER_REPLICATE
        )
        return cast(UInt8Array, region)


def get_downsample_factor(scale_factor: float) -> int:
    """Return the factor of the smallest pyramid level that resolves `scale_factor`."""
    return 1 << max(0, math.floor(math.log2(_MAX_UPSAMPLE_FACTOR / scale_factor)))


def validate_image_size(
    size_hw: tuple[int, int], name: str, max_megapixels: int = _MAX_MEGAPIXELS
) -> None:
    """Raise `MediaError` if `size_hw` exceeds the limits. Call this before allocating pixels."""
    height, width = size_hw
    if max(size_hw) > MAX_SIDE_PX or height * width > max_megapixels * 1e6:
        raise MediaError(
            f"{width} x {height} is too many pixels. The limits are {max_megapixels} megapixels "
            f"and {MAX_SIDE_PX:,} px per side; only an orthomosaic in tassel-count can be larger.",
            path=name,
        )


def _validate_array(array: UInt8Array, name: str) -> None:
    if not isinstance(array, np.ndarray):
        raise MediaError(f"{name}: expected a path or an array, got {type(array).__name__}.")
    hint = _get_array_format_hint(array)
    if hint:
        raise MediaError(
            f"{name}: expected a uint8 array of height x width x 3 (BGR), "
            f"got {array.dtype} of shape {array.shape}. {hint}"
        )
    validate_image_size(array.shape[:2], name)


def _get_array_format_hint(array: UInt8Array) -> str | None:
    """Return how to convert an array whose layout is ambiguous, or None if it is supported."""
    shape = array.shape
    if len(shape) not in {2, 3} or 0 in shape:
        return "Pass one image at a time, of at least one pixel."
    if shape[2:] == (4,):
        return "Drop the fourth channel, and make sure that blue is first."
    if shape[2:] not in {(), (1,), (3,)}:
        return "If channels come first, transpose it."
    if array.dtype != np.uint8:
        return "Scale it to 0..255, and convert it."
    return None
