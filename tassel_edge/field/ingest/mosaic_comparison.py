"""Comparing two rasters on the ground: do they show the same image, and does one contain the other?

Only small windows are read, so the cost does not depend on the size of the rasters.
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np

from tassel_edge.array_types import Float32Array, Float64Array
from tassel_edge.media.raster import Raster, RasterWindow, open_raster

_CONTENT_GRID_SIZE = 4  # windows per side
_CONTENT_WINDOW_PX = 128  # in the coarser raster
_MAX_SOURCE_WINDOW_PX = 2048  # in the finer raster
_MIN_COMMON_PIXEL_COUNT = 100
_BLUR_SIGMA_PX = 2  # hides the differences between resampling and compression methods
# The maximum difference between standardized images. Removing the tassels gives about 5.
_MAX_COPY_DIFFERENCE = 2.5
_MIN_COPY_CORRELATION = 0.9
_COVERAGE_GRID_SIZE = 24
_COVERAGE_WINDOW_PX = 16
_MIN_TEXTURE_RANGE = 8  # a window with a smaller range of values is padding


def has_same_content(path: Path, other_path: Path) -> bool:
    """Return whether two rasters are copies of one orthomosaic, where both have valid pixels.

    Leaves move and grow, so the mosaics of two flights never correlate at the scale of pixels.
    """
    with open_raster(path) as first, open_raster(other_path) as second:
        assert first
        assert second
        fine, coarse = sorted([first, second], key=lambda raster: max(raster.pixel_wh_m))
        gsd_ratio = max(coarse.pixel_wh_m) / min(fine.pixel_wh_m)
        side_px = min(_CONTENT_WINDOW_PX, math.ceil(_MAX_SOURCE_WINDOW_PX / gsd_ratio))
        height, width = fine.size_hw
        overlap = _project_window((0, 0, width, height), fine, coarse)
        if overlap is None:
            return False
        white_levels = coarse.estimate_white_level(), fine.estimate_white_level()
        for grid_size in (_CONTENT_GRID_SIZE, 3 * _CONTENT_GRID_SIZE):  # masks can hide most ground
            pairs = [
                pair
                for window in _create_grid(overlap, grid_size, side_px)
                if (pair := _read_common_pixels(window, coarse, fine, white_levels)) is not None
            ]
            if pairs:
                return _is_same_image(np.hstack(pairs))
    return False


def is_covered(path: Path, other_paths: Sequence[Path]) -> bool:
    """Return whether the rasters of `other_paths` have valid pixels wherever `path` has imagery."""
    with ExitStack() as stack:
        raster, *others = filter(
            None, [stack.enter_context(open_raster(each)) for each in (path, *other_paths)]
        )
        height, width = raster.size_hw
        white_level = raster.estimate_white_level()
        for window in _create_grid((0, 0, width, height), _COVERAGE_GRID_SIZE, _COVERAGE_WINDOW_PX):
            gray, mask = _read_gray_window(raster, window, white_level)
            if not mask.all() or np.ptp(gray) < _MIN_TEXTURE_RANGE:
                continue
            if not any(_has_valid_pixels(window, raster, other) for other in others):
                return False
    return True


def _is_same_image(pixel_pairs: Float32Array) -> bool:
    deviations = pixel_pairs.std(axis=1, keepdims=True)
    if not deviations.all():
        return False
    first, second = (pixel_pairs - pixel_pairs.mean(axis=1, keepdims=True)) / deviations
    is_correlated = np.mean(first * second) > _MIN_COPY_CORRELATION
    return bool(is_correlated and abs(first - second).max() < _MAX_COPY_DIFFERENCE)


def _has_valid_pixels(window: RasterWindow, source: Raster, target: Raster) -> bool:
    target_window = _project_window(window, source, target)
    return target_window is not None and bool(target.read_valid_mask(target_window).any())


def _read_common_pixels(
    window: RasterWindow, coarse: Raster, fine: Raster, white_levels: tuple[float, float]
) -> Float32Array | None:
    """Return the blurred values of both rasters in a window of `coarse`, with shape (2, n)."""
    fine_window = _project_window(window, coarse, fine)
    if fine_window is None:
        return None
    gray, mask = _read_gray_window(coarse, window, white_levels[0])
    fine_gray, fine_mask = _read_gray_window(fine, fine_window, white_levels[1])

    # Within a window, the mapping between two projections is affine.
    size_wh = window[2:]
    points_px = np.array([[0, 0], [size_wh[0], 0], [0, size_wh[1]]], float)
    fine_points_px = fine.to_raster_px(coarse.to_lon_lat(points_px + window[:2])) - fine_window[:2]
    fine_from_coarse = cv2.getAffineTransform(  # OpenCV's origin is the center of a pixel
        (points_px - 0.5).astype(np.float32), (fine_points_px - 0.5).astype(np.float32)
    )
    kernel_px = 2 * int(max(coarse.pixel_wh_m) / max(fine.pixel_wh_m) / 2) + 1
    warped_gray, warped_mask = (
        cv2.warpAffine(
            cv2.blur(band, (kernel_px, kernel_px)),
            fine_from_coarse,
            size_wh,
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        )
        for band in (fine_gray, fine_mask)
    )
    coarse_values, fine_values, validity = (
        cv2.GaussianBlur(band, (0, 0), _BLUR_SIGMA_PX)
        for band in (gray, warped_gray, mask * warped_mask)
    )
    is_common = validity > 0.999
    if is_common.sum() < _MIN_COMMON_PIXEL_COUNT:
        return None
    return np.array([coarse_values[is_common], fine_values[is_common]], np.float32)


def _read_gray_window(
    raster: Raster, window: RasterWindow, white_level: float
) -> tuple[Float32Array, Float32Array]:
    """Return the luminance and the mask, 0 or 1, both with the size of `window`."""
    image, mask = raster.read_window(window, white_level)
    gray = cv2.resize(cv2.cvtColor(image.read_level(), cv2.COLOR_BGR2GRAY), window[2:])
    return gray.astype(np.float32), (mask > 0).astype(np.float32)


def _project_window(window: RasterWindow, source: Raster, target: Raster) -> RasterWindow | None:
    """Return the window of `target` that bounds `window` of `source`, or None if it is outside."""
    left, top, width, height = window
    corners_px = list(itertools.product((left, left + width), (top, top + height)))
    points_px: Float64Array = target.to_raster_px(source.to_lon_lat(corners_px))
    if not np.isfinite(points_px).all():
        return None
    points_px = points_px.clip(0, target.size_hw[::-1])
    left, top = np.floor(points_px.min(axis=0)).astype(int).tolist()
    right, bottom = np.ceil(points_px.max(axis=0)).astype(int).tolist()
    return (left, top, right - left, bottom - top) if right > left and bottom > top else None


def _create_grid(bounds: RasterWindow, grid_size: int, side_px: int) -> list[RasterWindow]:
    """Return evenly spaced windows in row order, in which JPEG and PNG files decode fastest."""
    left, top, width, height = bounds
    window_width, window_height = min(side_px, width), min(side_px, height)
    lefts = np.unique(np.linspace(left, left + width - window_width, grid_size, dtype=int))
    tops = np.unique(np.linspace(top, top + height - window_height, grid_size, dtype=int))
    return [(x, y, window_width, window_height) for y in tops.tolist() for x in lefts.tolist()]
