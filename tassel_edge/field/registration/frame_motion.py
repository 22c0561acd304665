"""Estimating the camera motion between two video frames."""

import math
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.field.observation import Features
from tassel_edge.field.registration.features import (
    extract_features,
    find_ransac_inliers,
    match_features,
)
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D, to_complex_points, to_xy

_THUMBNAIL_FACTOR = 0.5
_THUMBNAIL_CONTRAST = 40  # the standard deviation of a thumbnail's values
_WINDOW_PX = 11  # small enough to follow a canopy that the wind shears
_MIN_POINT_COUNT = 20
_MAX_PHOTOMETRIC_ERROR = 0.5 * _THUMBNAIL_CONTRAST
_MAX_ROUND_TRIP_ERROR_PX = 1
# Between unrelated frames of real rows, up to 11% of the points pass both of those checks.
_MIN_TRACKED_FRACTION = 0.3
_MAX_SWAY_FRACTION = 0.08  # of the shorter side
_LOG_SCALE_SIGMA = 0.02  # between nearby frames, unless the camera climbs or descends


class GrayFrame:
    """A grayscale frame of at most FRAME_SIDE_PX, and what tracking derives from it on demand."""

    def __init__(self, gray: UInt8Array) -> None:
        self.gray = gray

    @cached_property
    def thumbnail(self) -> UInt8Array:
        """A band-pass image at half the size.

        It has neither the fine detail that fluttering leaves change, nor the brightness and
        contrast that clouds and automatic exposure change.
        """
        size_wh = [max(1, round(side * _THUMBNAIL_FACTOR)) for side in self.gray.shape[::-1]]
        small = cv2.resize(self.gray, size_wh, interpolation=cv2.INTER_AREA).astype(np.float32)
        detail = cv2.GaussianBlur(small, (0, 0), 1.2) - cv2.blur(small, (51, 51))
        gain = _THUMBNAIL_CONTRAST / max(float(detail.std()), 1e-3)
        return np.asarray((128 + gain * detail).clip(0, 255), np.uint8)

    @cached_property
    def features(self) -> Features:
        return extract_features(self.gray)


class FrameMotion(NamedTuple):
    """The motion between a frame and an earlier reference frame.

    Attributes:
        reference_from_current: The transform between their grayscale pixels.
        sway_px: The median displacement that the transform leaves, from wind and parallax.
    """

    reference_from_current: Similarity2D
    sway_px: float


def estimate_flow_motion(
    reference: GrayFrame, current: GrayFrame, prediction: Similarity2D
) -> FrameMotion | None:
    """Refine the `prediction` of the motion by optical flow. Return None if it is too far off.

    Wind moves patches of the canopy coherently, and RANSAC would follow one such patch. The plants
    are rooted, so this fits the mean motion of all of them instead.
    """
    # OpenCV's origin is the center of the first pixel.
    thumbnail_from_gray = Similarity2D(_THUMBNAIL_FACTOR, -0.5 - 0.5j)
    predicted = thumbnail_from_gray @ prediction @ thumbnail_from_gray.inverse()
    height, width = current.thumbnail.shape
    grid = np.meshgrid(np.linspace(0.06, 0.94, 12) * width, np.linspace(0.08, 0.92, 8) * height)
    starts_px = np.stack(grid, -1).reshape(-1, 2).astype(np.float32)
    reference_px = to_xy(predicted.transform_points(to_complex_points(starts_px)))
    border_px = np.minimum(reference_px, (width, height) - reference_px).min(axis=1)
    starts_px = starts_px[border_px > _WINDOW_PX / 2]
    if len(starts_px) < _MIN_POINT_COUNT:
        return None

    warped = cv2.warpAffine(
        reference.thumbnail,
        predicted.to_matrix()[:2],
        (width, height),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderValue=[128],
    )
    ends_px, is_tracked = _track_points(current.thumbnail, np.asarray(warped), starts_px)
    returns_px, _ = _track_points(np.asarray(warped), current.thumbnail, ends_px)
    is_tracked &= np.linalg.norm(returns_px - starts_px, axis=1) < _MAX_ROUND_TRIP_ERROR_PX
    if is_tracked.mean() < _MIN_TRACKED_FRACTION:
        return None

    correction, sway_px = _fit_mean_motion(starts_px[is_tracked], ends_px[is_tracked])
    if sway_px > _MAX_SWAY_FRACTION * min(height, width):
        return None
    # The points that sway the most are those that are lost, so the others understate the sway.
    total_sway_px = sway_px / float(is_tracked.mean())
    tracked_points = to_complex_points(starts_px[is_tracked])
    transform = _regularize_scale(predicted @ correction, total_sway_px, tracked_points)
    return FrameMotion(
        thumbnail_from_gray.inverse() @ transform @ thumbnail_from_gray, sway_px / _THUMBNAIL_FACTOR
    )


def estimate_feature_motion(reference: GrayFrame, current: GrayFrame) -> FrameMotion | None:
    """Return the motion from SIFT matches, which is slow but needs no prediction; or None."""
    current_px, reference_px = match_features(current.features, reference.features)
    is_inlier = find_ransac_inliers(current_px, reference_px, 0.01 * reference.gray.shape[1])
    if is_inlier is None:
        return None
    matches = to_complex_points(current_px[is_inlier]), to_complex_points(reference_px[is_inlier])
    return FrameMotion(Similarity2D.fit_points(*matches), sway_px=0)


def _track_points(
    source: UInt8Array, target: UInt8Array, points_px: Float32Array
) -> tuple[Float32Array, NDArray[np.bool_]]:
    """Return the Lucas-Kanade position of each point in `target`, and whether it looks the same."""
    target_px, status, errors = cv2.calcOpticalFlowPyrLK(
        source,
        target,
        points_px,
        points_px.copy(),
        winSize=(_WINDOW_PX, _WINDOW_PX),
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 0.03),
    )
    is_tracked = np.where(status, errors, np.inf)[:, 0] < _MAX_PHOTOMETRIC_ERROR
    return np.asarray(target_px, np.float32), is_tracked


def _fit_mean_motion(starts_px: Float32Array, ends_px: Float32Array) -> FrameMotion:
    """Return the least-squares fit, without the points beyond three times the median residual."""
    starts, ends = to_complex_points(starts_px), to_complex_points(ends_px)
    transform = Similarity2D(1, complex(*np.median(ends_px - starts_px, axis=0)))
    for _ in range(3):
        residuals_px = abs(transform.transform_points(starts) - ends)
        sway_px = float(np.median(residuals_px))
        is_inlier = residuals_px <= 3 * sway_px
        transform = Similarity2D.fit_points(starts[is_inlier], ends[is_inlier])
    return FrameMotion(transform, sway_px)


def _regularize_scale(
    transform: Similarity2D, sway_px: float, points: ComplexPoints
) -> Similarity2D:
    """Return `transform` without the change of scale that the sway of `points` can account for.

    A gust compresses the canopy across much of a frame, which looks like a change of height.
    """
    log_scale = math.log(transform.scale)
    noise_variance = (0.5 * sway_px / float(points.std())) ** 2
    prior_variance = _LOG_SCALE_SIGMA**2 + max(0, log_scale**2 - 4 * noise_variance)
    factor = math.exp(-log_scale * noise_variance / (noise_variance + prior_variance))
    return transform @ Similarity2D(factor, complex(points.mean()) * (1 - factor))
