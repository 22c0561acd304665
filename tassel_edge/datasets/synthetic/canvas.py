"""Drawing primitives for foliage: curved polygons, shadows and brightness noise."""

from collections.abc import Sequence
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tassel_edge.array_types import Float32Array, Float64Array, Int32Array, UInt8Array

_SUBPIXEL_BITS = 3


def compute_arcs(
    roots_xy: Float64Array,
    headings_rad: Float64Array,
    lengths_px: Float64Array,
    bends_rad: Float64Array,
    point_count: int,
) -> Float64Array:
    """Return (n, point_count, 2) polylines with constant curvature.

    Args:
        roots_xy: The (n, 2) start points.
        headings_rad: The (n,) initial directions.
        lengths_px: The (n,) arc lengths.
        bends_rad: The (n,) total changes of direction.
        point_count: The number of points in each polyline.
    """
    segment_count = point_count - 1
    angles_rad = headings_rad[:, None] + bends_rad[:, None] * np.linspace(0, 1, segment_count)
    directions = np.stack([np.cos(angles_rad), np.sin(angles_rad)], -1)
    segments = directions * lengths_px[:, None, None] / segment_count
    return np.concatenate([roots_xy[:, None], segments], axis=1).cumsum(axis=1)


def compute_ribbons(
    centerlines: Float64Array, left_widths_px: ArrayLike, right_widths_px: ArrayLike
) -> Float64Array:
    """Return (n, 2 * points, 2) polygons, offset by the widths from (n, points, 2) centerlines."""
    tangents = np.gradient(centerlines, axis=1)
    tangent_lengths = np.linalg.norm(tangents, axis=-1, keepdims=True)
    normals = tangents[..., ::-1] * [1, -1] / (tangent_lengths + 1e-9)
    left_edges = centerlines + normals * np.expand_dims(left_widths_px, -1)
    right_edges = centerlines - normals * np.expand_dims(right_widths_px, -1)
    return np.concatenate([left_edges, right_edges[:, ::-1]], axis=1)


class Canvas:
    """A BGR image to draw on. Coordinates are in pixels, from the top-left corner.

    Attributes:
        rng: The random number generator for everything that is drawn.
        size_hw: The height and width.
        pixels: The (height, width, 3) image, which the methods modify in place.
    """

    def __init__(
        self, rng: np.random.Generator, size_hw: tuple[int, int], background_bgr: ArrayLike
    ) -> None:
        self.rng = rng
        self.size_hw = size_hw
        height, width = size_hw
        # Repeating a row is much faster than broadcasting three values to every pixel.
        row = np.full((1, width, 3), np.clip(background_bgr, 0, 255), np.uint8)
        self.pixels: UInt8Array = row.repeat(height, axis=0)

    def sample_points(self, count: float) -> Float64Array:
        """Return `int(count)` uniformly distributed (x, y) points."""
        return self.rng.random((int(count), 2)) * self.size_hw[::-1]

    def fill_polygons(self, polygons: Float64Array, colors_bgr: Float64Array) -> None:
        """Fill each of the (n, points, 2) `polygons` with its color, in order."""
        for polygon, color_bgr in zip(_to_fixed_point(polygons), colors_bgr.tolist(), strict=True):
            cv2.fillPoly(self.pixels, [polygon], color_bgr, cv2.LINE_8, _SUBPIXEL_BITS)

    def draw_shadows(self, polygons: Float64Array, opacity: float) -> None:
        """Darken the pixels inside `polygons` by `opacity`, from 0 to 1."""
        if not len(polygons):
            return
        gain = np.full(self.size_hw, 255, np.uint8)
        shadow_gain = [255 * (1 - opacity)]
        # One call per polygon, because fillPoly leaves the overlaps within one call unfilled.
        for polygon in _to_fixed_point(polygons):
            cv2.fillPoly(gain, [polygon], shadow_gain, cv2.LINE_8, _SUBPIXEL_BITS)
        self._multiply_by_gain(cv2.blur(gain, (3, 3)), unit_gain=255)

    def scale_brightness(self, gain: float) -> None:
        """Multiply every pixel by `gain`."""
        cv2.convertScaleAbs(self.pixels, self.pixels, gain)

    def apply_brightness_noise(self, cell_sizes_px: Sequence[float], sigma: float) -> None:
        """Multiply the image by smooth log-normal noise, once for each of `cell_sizes_px`."""
        height, width = self.size_hw
        for cell_size_px in cell_sizes_px:
            grid_hw = int(height / cell_size_px) + 2, int(width / cell_size_px) + 2
            noise: Float32Array = self.rng.standard_normal(grid_hw, np.float32)
            grid_gain = (128 * np.exp(sigma * noise)).clip(0, 255).astype(np.uint8)
            gain = cv2.resize(grid_gain, (width, height), interpolation=cv2.INTER_CUBIC)
            self._multiply_by_gain(gain, unit_gain=128)

    def blur_and_resize(self, size_hw: tuple[int, int], sigma_px: float) -> UInt8Array:
        """Return a copy of the image with a Gaussian lens blur, downsampled to `size_hw`."""
        image_bgr = cv2.GaussianBlur(self.pixels, (0, 0), sigma_px)
        return cast(UInt8Array, cv2.resize(image_bgr, size_hw[::-1], interpolation=cv2.INTER_AREA))

    def _multiply_by_gain(self, gain: NDArray[Any], unit_gain: int) -> None:
        """Multiply all channels by the single-channel image `gain / unit_gain`."""
        gain_bgr = cv2.cvtColor(gain, cv2.COLOR_GRAY2BGR)
        cv2.multiply(self.pixels, gain_bgr, self.pixels, scale=1 / unit_gain)


def _to_fixed_point(polygons: Float64Array) -> Int32Array:
    return np.rint((polygons - 0.5) * (1 << _SUBPIXEL_BITS)).astype(np.int32)
