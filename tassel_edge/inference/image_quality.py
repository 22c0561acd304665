"""Detecting the image defects that reduce recall: blur, incorrect exposure and missing color.

Defects are measured on a few small patches that are scaled to a fixed tassel size. The cost is
therefore bounded at any image size, and the limits are independent of the camera.
docs/model-card.md gives the count error at each limit.
"""

import functools
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.detections import DetectionWarning
from tassel_edge.media.image_pyramid import ImagePyramid

_PATCH_COUNT = 4
_PATCH_SIDE_PX = 96
_PATCH_TASSEL_PX = 31
_GRID_PATCH_SIDE_PX = 56
_MIN_GRID_SPACING_PX = 192
_MAX_GRID_SIZE = 5  # patches per side
_SAMPLE_STEP_PX = 3
# The (y, x) lags of the second differences: four fine lags, then two coarse lags.
_LAGS_YX = np.array([(0, 2), (2, 0), (1, 1), (1, -1), (0, 6), (6, 0)])
_FINE_LAG_GAINS = np.array([1, 1, 3, 3])  # a diagonal lag is shorter, and has a third of the energy
_MIN_COARSE_ENERGY = 200  # sharpness is undefined for an image with less texture, such as water
_MIN_LOCAL_COARSE_ENERGY = 20  # strong defocus leaves little, but a nodata margin has none

_MIN_SHARPNESS = 0.06
_MIN_LOCAL_SHARPNESS = 0.035  # a sharp photo also has soft corners and smooth leaves
_MIN_HIGHLIGHT_LEVEL = 80
_WHITE_LEVEL = 245
_MAX_CLIPPED_FRACTION = 0.22


class ImageQuality(NamedTuple):
    """Quality metrics of the sampled patches.

    Attributes:
        sharpness: The ratio of fine to coarse detail energy, in the direction where it is lowest.
            It is None if the patches are too small or have too little texture.
        highlight_level: The 99th percentile of luma, from 0 to 255.
        clipped_fraction: The fraction of pixels that are saturated to white.
        has_color: Whether the channels of any sampled pixel differ.
    """

    sharpness: float | None
    highlight_level: int
    clipped_fraction: float
    has_color: bool


def list_quality_warnings(
    image: ImagePyramid, tassel_px: float, boxes_px: Float32Array
) -> list[DetectionWarning]:
    """Return a warning for each defect of `image`. The arguments are as for `measure_quality`."""
    quality = measure_quality(image, tassel_px, boxes_px)
    if quality.highlight_level < _MIN_HIGHLIGHT_LEVEL:
        message = (
            "The image is underexposed, so the count may be low: 99% of its pixels are at or "
            f"below level {quality.highlight_level} of 255."
        )
        return [DetectionWarning("exposure", message)]
    warnings = []
    if quality.clipped_fraction > _MAX_CLIPPED_FRACTION:
        message = (
            "The image is overexposed, so the count may be low: "
            f"{quality.clipped_fraction:.0%} of its pixels are clipped to white."
        )
        warnings.append(DetectionWarning("exposure", message))
    if blur_message := _describe_blur(image, tassel_px, quality.sharpness):
        warnings.append(DetectionWarning("blurred", blur_message))
    if not quality.has_color and quality.sharpness is not None:
        message = (
            "The image is grayscale, so the count may be low. "
            "If it is an NV12 or I420 buffer, convert it to BGR."
        )
        warnings.append(DetectionWarning("grayscale", message))
    return warnings


def measure_quality(image: ImagePyramid, tassel_px: float, boxes_px: Float32Array) -> ImageQuality:
    """Return the quality metrics of four patches of `image`.

    Args:
        image: The image.
        tassel_px: The tassel size in source pixels.
        boxes_px: The high-confidence detections. Patches are centered on these, which avoids sky
            and nodata. With fewer than four, they are at fixed positions near the image center.
    """
    centers_yx = _select_patch_centers(image, boxes_px)
    patches_bgr = _read_patches(image, tassel_px, centers_yx, _PATCH_SIDE_PX)
    luma = _convert_to_luma(patches_bgr)
    histogram = np.bincount(luma[:, ::_SAMPLE_STEP_PX, ::_SAMPLE_STEP_PX].ravel(), minlength=256)
    cumulative = histogram.cumsum() / histogram.sum()
    colors_bgr = patches_bgr[:, ::8, ::8]
    return ImageQuality(
        sharpness=_measure_sharpness(luma),
        highlight_level=int(cumulative.searchsorted(0.99)),
        clipped_fraction=float(1 - cumulative[_WHITE_LEVEL - 1]),
        has_color=bool((colors_bgr[..., 1:] != colors_bgr[..., :1]).any()),
    )


def measure_local_sharpness(image: ImagePyramid, tassel_px: float) -> float | None:
    """Return the lowest sharpness among the 2 x 2 neighborhoods of a regular grid of patches.

    A blurred region has few detections, so the patches of `measure_quality` avoid it. The result
    is None if the image is too small for a grid, or has no neighborhood of textured patches.
    """
    row_count, column_count = (
        min(_MAX_GRID_SIZE, side_px // _MIN_GRID_SPACING_PX)
        for side_px in image.get_scaled_size(_PATCH_TASSEL_PX / tassel_px)
    )
    if min(row_count, column_count) < 2:
        return None
    height, width = image.size_hw
    centers_yx = [
        (height * (row + 0.5) / row_count, width * (column + 0.5) / column_count)
        for row in range(row_count)
        for column in range(column_count)
    ]
    luma = _convert_to_luma(_read_patches(image, tassel_px, centers_yx, _GRID_PATCH_SIDE_PX))
    grid = _measure_energies(luma).reshape(row_count, column_count, -1)
    neighborhoods = np.array([grid[:-1, :-1], grid[:-1, 1:], grid[1:, :-1], grid[1:, 1:]])
    is_textured = _get_coarse_energy(neighborhoods).min(axis=0) >= _MIN_LOCAL_COARSE_ENERGY
    if not is_textured.any():
        return None
    return float(_compute_sharpness(neighborhoods.mean(axis=0)[is_textured]).min())


def _describe_blur(image: ImagePyramid, tassel_px: float, sharpness: float | None) -> str | None:
    """Return the warning message if all or part of `image` is blurred."""
    if sharpness is not None and sharpness < _MIN_SHARPNESS:
        return (
            "The image is blurred, out of focus or upsampled, so the count may be low: its "
            f"sharpness is {sharpness:.3f}, and the minimum is {_MIN_SHARPNESS}."
        )
    local_sharpness = measure_local_sharpness(image, tassel_px)
    if local_sharpness is not None and local_sharpness < _MIN_LOCAL_SHARPNESS:
        return (
            "Part of the image is blurred or out of focus, so the count may be low: its "
            f"sharpness is {local_sharpness:.3f}, and the minimum is {_MIN_LOCAL_SHARPNESS}."
        )
    return None


def _select_patch_centers(image: ImagePyramid, boxes_px: Float32Array) -> list[tuple[float, float]]:
    if len(boxes_px) < _PATCH_COUNT:
        height, width = image.size_hw
        return [(height * y, width * x) for y in (0.3, 0.7) for x in (0.3, 0.7)]
    sampled_px = boxes_px[:: len(boxes_px) // _PATCH_COUNT][:_PATCH_COUNT].tolist()
    return [((top + bottom) / 2, (left + right) / 2) for left, top, right, bottom in sampled_px]


def _read_patches(
    image: ImagePyramid, tassel_px: float, centers_yx: list[tuple[float, float]], side_px: int
) -> UInt8Array:
    """Return one patch for each center, with shape (patch, height, width, 3)."""
    scale_factor = _PATCH_TASSEL_PX / tassel_px
    patches = []
    for center_yx in centers_yx:
        region = image.get_square_region(scale_factor, side_px, center_yx)
        patches.append(image.read_region(scale_factor, *region))
    # A pyramid level can be one pixel smaller than the scaled size.
    row_count = min(patch.shape[0] for patch in patches)
    column_count = min(patch.shape[1] for patch in patches)
    return np.array([patch[:row_count, :column_count] for patch in patches])


def _convert_to_luma(patches_bgr: UInt8Array) -> UInt8Array:
    luma = cv2.cvtColor(patches_bgr.reshape(-1, *patches_bgr.shape[2:]), cv2.COLOR_BGR2GRAY)
    return np.asarray(luma, np.uint8).reshape(patches_bgr.shape[:3])


def _measure_sharpness(luma: UInt8Array) -> float | None:
    """Return `ImageQuality.sharpness` of all the patches in `luma` together."""
    if min(luma.shape[1:]) < _PATCH_SIDE_PX // 2:
        return None
    energies = _measure_energies(luma).mean(axis=0)
    if _get_coarse_energy(energies) < _MIN_COARSE_ENERGY:
        return None
    return float(_compute_sharpness(energies))


def _measure_energies(luma: UInt8Array) -> Float32Array:
    """Return the mean squared second difference of each patch at each of `_LAGS_YX`."""
    patches = luma.reshape(len(luma), -1)
    centers, before, after = (
        patches.take(indices, axis=1).astype(np.float32)
        for indices in _build_sample_indices(*luma.shape[1:])
    )
    differences = before + after - 2 * centers
    return np.asarray(np.einsum("pij,pij->pi", differences, differences) / centers.shape[-1])


def _get_coarse_energy(energies: Float32Array) -> Float32Array:
    return np.asarray(energies[..., len(_FINE_LAG_GAINS) :].mean(axis=-1))


def _compute_sharpness(energies: Float32Array) -> Float32Array:
    fine_energy = (energies[..., : len(_FINE_LAG_GAINS)] * _FINE_LAG_GAINS).min(axis=-1)
    return np.asarray(fine_energy / _get_coarse_energy(energies), np.float32)


@functools.lru_cache(maxsize=4)
def _build_sample_indices(height: int, width: int) -> tuple[NDArray[np.intp], ...]:
    """Return the flat indices of a sample grid, and of the pixels one lag before and after it."""
    margin = _LAGS_YX.max()
    inner = slice(margin, -margin, _SAMPLE_STEP_PX)
    centers = np.arange(height * width).reshape(height, width)[inner, inner].reshape(1, -1)
    offsets = (_LAGS_YX @ [width, 1])[:, None]
    return centers, centers - offsets, centers + offsets
