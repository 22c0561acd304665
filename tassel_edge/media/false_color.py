"""Recognition of rendered maps, such as colorized NDVI, thermal and elevation maps, by color.

These have the same bands and data type as RGB imagery, and usually no tag that identifies them.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.media.image_kind import SINGLE_BAND

FALSE_COLOR_KIND = "a false-color map, such as a colorized index, thermal or elevation map"

_SAMPLE_COUNT = 2048
_MIN_SAMPLE_COUNT = 1024
_GRAY_CHROMA = 8
_PALETTE_COVERAGE = 0.9  # leaves out legends, labels and resampled edges
_MIN_CLASS_COUNT = 3
_MAX_CLASS_COUNT = 16
# An orthonormal basis of the plane that is perpendicular to gray.
_OPPONENT_FROM_BGR = np.array([(0, -0.707, 0.707), (-0.816, 0.408, 0.408)], np.float32)
_RAMP_COVERAGE = 0.75
_MIN_RAMP_SPREAD = 8  # below this standard deviation, quantization alone can leave a curve
_MIN_RAMP_COLOR_COUNT = 24
_SEGMENT_COUNT = 12
_KMEANS_ITERATION_COUNT = 5
# The limits of a ramp's width, relative to its spread and to the length of one segment. Foliage
# over uniform soil also approximates a curve, so a possible canopy has stricter limits. A pale
# ramp is short, so that JPEG noise makes its segments round.
_MAX_RAMP_WIDTHS = (0.09, 0.55)
_MAX_CANOPY_RAMP_WIDTHS = (0.05, 0.3)
_MAX_PALE_RAMP_WIDTHS = (0.12, math.inf)
_MIN_PALE_VALUE = 150
_MAX_RELATIVE_SHADE_VALUE = 0.6  # relative to the highlights, so independent of the exposure
# In real photos and orthomosaics, at most 8% of the pixels were vivid in a non-vegetation hue. In
# those of a canopy, the 5th percentile of brightness was at most 71.
_VIVID_CHROMA = 65
_MIN_VIVID_HUE_FRACTION = 0.3
_MAX_SHADOW_VALUE = 120
_MIN_SHADOW_FRACTION = 0.05
_MIN_CANOPY_FRACTION = 0.2
_MIN_BARE_SOIL_FRACTION = 0.9
# OpenCV's unit of hue is 2 degrees.
_SOIL_HUES = (3, 25)  # red-orange to yellow
_CROP_HUES = (26, 85)  # yellow to green
_CROP_AND_SOIL_HUES = (_SOIL_HUES[0], _CROP_HUES[1])


class ColorStatistics(NamedTuple):
    """A summary of the colors of an image.

    Attributes:
        green_fraction: The fraction of pixels that have the color of vegetation.
        shadow_fraction: The fraction of pixels that are dark.
        chroma: The median chroma.
    """

    green_fraction: float
    shadow_fraction: float
    chroma: float

    @classmethod
    def from_pixels(cls, pixels_bgr: UInt8Array) -> "ColorStatistics":
        blue, green, red = pixels_bgr.T.astype(int)
        return cls(
            green_fraction=float(np.mean((green > red) & (green > blue + _GRAY_CHROMA))),
            shadow_fraction=float(np.mean(pixels_bgr.max(axis=1) < _MAX_SHADOW_VALUE)),
            chroma=float(np.median(_compute_chroma(pixels_bgr))),
        )

    def is_false_color_of(self, other: "ColorStatistics") -> bool:
        """Return whether `other` shows a canopy that these colors, of the same ground, cannot.

        This finds the infrared composites and the shaded maps that `is_false_color` accepts.
        """
        if min(other.green_fraction, other.shadow_fraction) < _MIN_CANOPY_FRACTION:
            return False
        lacks_canopy = min(self.green_fraction, self.shadow_fraction) < _MIN_SHADOW_FRACTION
        return lacks_canopy or self.chroma > max(_VIVID_CHROMA, 2 * other.chroma)


def describe_non_rgb_pixels(image_bgr: UInt8Array) -> str | None:
    """Return the kind of image that its colors imply as a noun phrase, or None for an RGB view."""
    stride = max(1, math.isqrt(math.prod(image_bgr.shape[:2]) // _SAMPLE_COUNT))
    pixels_bgr = image_bgr[::stride, ::stride].reshape(-1, 3)
    if is_grayscale(pixels_bgr):
        return SINGLE_BAND
    return FALSE_COLOR_KIND if is_false_color(pixels_bgr) else None


def is_grayscale(pixels_bgr: UInt8Array) -> bool:
    """Return whether the three values of each of the (n, 3) pixels are equal."""
    return len(pixels_bgr) >= _MIN_SAMPLE_COUNT and not _compute_chroma(pixels_bgr).any()


def is_false_color(pixels_bgr: UInt8Array) -> bool:
    """Return whether the (n, 3) pixels come from a color map, and not from an RGB camera."""
    intensities = pixels_bgr @ np.ones(3, int)
    pixels_bgr = pixels_bgr[(intensities > 0) & (intensities < 3 * 255)]  # without margins
    pixels_bgr = np.ascontiguousarray(pixels_bgr[:: max(1, len(pixels_bgr) // _SAMPLE_COUNT)])
    if len(pixels_bgr) < _MIN_SAMPLE_COUNT:
        return False
    if np.median(_compute_chroma(pixels_bgr)) <= _GRAY_CHROMA:
        return False
    return (
        _has_unnatural_colors(pixels_bgr)
        or _has_class_palette(pixels_bgr)
        or _has_color_ramp(pixels_bgr)
    )


def _has_unnatural_colors(pixels_bgr: UInt8Array) -> bool:
    """Test hue and brightness, which lossy compression and hillshading preserve."""
    chroma = _compute_chroma(pixels_bgr)
    hues, _, values = cv2.cvtColor(pixels_bgr[None], cv2.COLOR_BGR2HSV)[0].T
    is_dark = values < _MAX_SHADOW_VALUE
    if np.median(chroma) > _VIVID_CHROMA and is_dark.mean() < _MIN_SHADOW_FRACTION:
        # A canopy always has shadows, but bare soil need not.
        return bool(_is_in_range(hues, _SOIL_HUES).mean() < _MIN_BARE_SOIL_FRACTION)
    has_natural_hue = _is_in_range(hues, _CROP_AND_SOIL_HUES)
    is_vivid = chroma > _VIVID_CHROMA
    # Shaded vegetation or soil shows that the vivid area is a real object, such as a tarpaulin.
    shadow_fraction = np.mean(has_natural_hue & is_dark & ~is_vivid)
    vivid_fraction = np.mean(is_vivid & ~has_natural_hue)
    return bool(vivid_fraction > _MIN_VIVID_HUE_FRACTION and shadow_fraction < _MIN_SHADOW_FRACTION)


def _has_class_palette(pixels_bgr: UInt8Array) -> bool:
    """Return whether the colors are a few vivid classes."""
    indices = _find_palette_indices(pixels_bgr @ np.array([1 << 16, 1 << 8, 1]), _PALETTE_COVERAGE)
    if not _MIN_CLASS_COUNT <= len(indices) <= _MAX_CLASS_COUNT:
        return False
    return bool(np.median(_compute_chroma(pixels_bgr[indices])) > _VIVID_CHROMA)


def _find_palette_indices(packed_colors: NDArray[np.int_], coverage: float) -> NDArray[np.intp]:
    """Return one index for each of the most frequent colors, which make up `coverage` of all."""
    _, indices, counts = np.unique(packed_colors, return_index=True, return_counts=True)
    order = np.argsort(-counts)
    color_count = 1 + np.searchsorted(counts[order].cumsum(), coverage * len(packed_colors))
    return indices[order[:color_count]]


def _has_color_ramp(pixels_bgr: UInt8Array) -> bool:
    """Return whether the colors lie on a curve when brightness is ignored. A photo's fill an area.

    Blending a ramp with white or with a hillshade keeps its opponent colors on a curve.
    Multiplying it by a hillshade keeps its chromaticities on one.
    """
    colors = pixels_bgr.astype(np.float32)
    opponent_colors = colors @ _OPPONENT_FROM_BGR.T
    if opponent_colors.var(axis=0).sum() < _MIN_RAMP_SPREAD**2:
        return False
    chromaticities = opponent_colors / (colors @ np.ones((3, 1), np.float32) + 3)
    limits = _select_ramp_limits(pixels_bgr)
    if not any(_is_curve(points, *limits) for points in (opponent_colors, chromaticities)):
        return False
    # Strong JPEG compression reduces a photo to a few opponent colors, which have no width either.
    packed_colors = np.diff(pixels_bgr.astype(int)) @ np.array([1 << 9, 1])
    return len(_find_palette_indices(packed_colors, _RAMP_COVERAGE)) >= _MIN_RAMP_COLOR_COUNT


def _select_ramp_limits(pixels_bgr: UInt8Array) -> tuple[float, float]:
    hues, _, values = cv2.cvtColor(pixels_bgr[None], cv2.COLOR_BGR2HSV)[0].T
    if np.mean(values < _MIN_PALE_VALUE) < _MIN_SHADOW_FRACTION:
        return _MAX_PALE_RAMP_WIDTHS
    is_shaded = values < _MAX_RELATIVE_SHADE_VALUE * np.sort(values)[len(values) * 9 // 10]
    if np.mean(is_shaded & _is_in_range(hues, _CROP_HUES)) > _MIN_SHADOW_FRACTION:
        return _MAX_CANOPY_RAMP_WIDTHS
    return _MAX_RAMP_WIDTHS


def _is_curve(points: Float32Array, max_spread_ratio: float, max_segment_ratio: float) -> bool:
    """Return whether `_RAMP_COVERAGE` of the (n, 2) points lie on a narrow curve.

    The segments of the curve are k-means clusters. The length and the width of each are the
    standard deviations along its principal axes.

    Args:
        points: The points.
        max_spread_ratio: The maximum width, relative to the standard deviation of all points.
        max_segment_ratio: The maximum width, relative to the mean length of a segment. This
            rejects separate clusters, such as a canopy and a lake.
    """
    centered = points - points.mean(axis=0)
    variances, axes = np.linalg.eigh(centered.T @ centered / len(points))
    # Initial labels along the major axis make the result deterministic.
    ranks = np.argsort(np.argsort(centered @ axes[:, -1]))
    initial_labels = (ranks[:, None] * _SEGMENT_COUNT // len(points)).astype(np.int32)
    criteria = (cv2.TERM_CRITERIA_MAX_ITER, _KMEANS_ITERATION_COUNT, 0)
    _, label_column, centers = cv2.kmeans(
        centered, _SEGMENT_COUNT, initial_labels, criteria, 1, cv2.KMEANS_USE_INITIAL_LABELS
    )
    labels = np.asarray(label_column, int).ravel()
    x, y = (centered - centers[labels]).T
    point_counts = np.bincount(labels).clip(min=1)
    xx, xy, yy = (np.bincount(labels, product) / point_counts for product in (x * x, x * y, y * y))
    eigenvalue_offsets = np.hypot((xx - yy) / 2, xy)
    lengths = np.sqrt((xx + yy) / 2 + eigenvalue_offsets)
    widths = np.sqrt(((xx + yy) / 2 - eigenvalue_offsets).clip(min=0))
    width = np.sort(widths[labels])[int(_RAMP_COVERAGE * len(points))]
    spread = math.sqrt(variances.sum())
    return bool(width < min(max_spread_ratio * spread, max_segment_ratio * lengths.mean()))


def _is_in_range(hues: UInt8Array, hue_range: tuple[int, int]) -> NDArray[np.bool_]:
    return (hues >= hue_range[0]) & (hues <= hue_range[1])


def _compute_chroma(pixels_bgr: UInt8Array) -> UInt8Array:
    """Return the range of each pixel's three values, faster than `np.ptp` along a short axis."""
    return np.asarray(np.ptp(np.ascontiguousarray(pixels_bgr.T), axis=0))
