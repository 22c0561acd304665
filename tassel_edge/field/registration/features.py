"""SIFT feature extraction and matching, and RANSAC verification of the matches."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import Float32Array, Float64Array, UInt8Array
from tassel_edge.field.observation import Features
from tassel_edge.media.image_pyramid import ImagePyramid, get_downsample_factor

# At these sizes, features are whole leaves and gaps. Finer detail changes too much with parallax.
PHOTO_SIDE_PX = 640
FRAME_SIDE_PX = 480

# Unrelated images of real canopy have up to 6 inliers by chance.
MIN_INLIER_COUNT = 10

# The strongest keypoints are glints and gaps between leaves, which change with the viewpoint, so
# the weaker ones are needed too.
_PIXELS_PER_FEATURE = 75
_MAX_FEATURE_COUNT = 3000
# Leaves look alike, so Lowe's ratio of 0.8 would discard most correct matches.
_MAX_DISTANCE_RATIO = 0.95
_DESCRIPTOR_NORM = 512
_QUERY_BLOCK_SIZE = 192  # so that a block of similarities stays in the CPU's cache
_RANSAC_ITERATION_COUNT = 10_000  # enough for an inlier fraction of 3%
_MIN_RELATIVE_SCALE = 0.4
_MAX_RELATIVE_SCALE = 2.5


def downscale_to_gray(image: ImagePyramid, max_side_px: int) -> tuple[UInt8Array, float]:
    """Return `image` in grayscale, at most `max_side_px` on a side, and its scale factor."""
    scale_factor = min(1, max_side_px / max(image.size_hw))
    downsample_factor = get_downsample_factor(scale_factor)
    gray = cv2.cvtColor(image.read_level(downsample_factor), cv2.COLOR_BGR2GRAY)
    level_scale = scale_factor * downsample_factor
    if level_scale != 1:
        gray = cv2.resize(gray, None, fx=level_scale, fy=level_scale, interpolation=cv2.INTER_AREA)
    return np.asarray(gray), scale_factor


def extract_features(gray: UInt8Array, scale_factor: float = 1) -> Features:
    """Return the SIFT features of `gray`, with their coordinates divided by `scale_factor`.

    ORB is unsuitable: its corners cluster on tassels, whose backgrounds shift with parallax.
    """
    feature_count = min(_MAX_FEATURE_COUNT, math.ceil(gray.size / _PIXELS_PER_FEATURE))
    sift = cv2.SIFT.create(feature_count, 3, 0.02, 10, 1.6, cv2.CV_8U)
    keypoints, descriptors = sift.detectAndCompute(gray, None)
    if not keypoints:
        descriptors = np.empty((0, 128))
    points_px = np.array([keypoint.pt for keypoint in keypoints], np.float32).reshape(-1, 2)
    return Features((points_px + 0.5) / np.float32(scale_factor), np.asarray(descriptors, np.uint8))


def match_features(first: Features, second: Features) -> tuple[Float64Array, Float64Array]:
    """Return the pixel coordinates, in each image, of mutually nearest descriptors.

    With a wide baseline most of the matches are wrong, so verify them with `find_ransac_inliers`.
    """
    if min(len(first.points_px), len(second.points_px)) < MIN_INLIER_COUNT:
        return np.empty((0, 2)), np.empty((0, 2))
    queries, candidates = _to_root_sift(first.descriptors), _to_root_sift(second.descriptors)
    nearest = np.empty(len(queries), np.intp)
    best, second_best = np.empty((2, len(queries)), np.float32)
    best_by_candidate = np.zeros(len(candidates), np.float32)
    for start in range(0, len(queries), _QUERY_BLOCK_SIZE):
        block = slice(start, start + _QUERY_BLOCK_SIZE)
        similarities = queries[block] @ candidates.T
        np.maximum(best_by_candidate, similarities.max(axis=0), out=best_by_candidate)
        nearest[block] = similarities.argmax(axis=1)
        maxima = np.arange(len(similarities)), nearest[block]
        best[block] = similarities[maxima]
        similarities[maxima] = 0
        second_best[block] = similarities.max(axis=1)
    # Many-to-one matches would be inliers of a degenerate transform with zero scale.
    is_mutual = best == best_by_candidate[nearest]
    # Between vectors of equal norm, these are half of the squared distances.
    best_distances = _DESCRIPTOR_NORM**2 - best
    second_distances = _DESCRIPTOR_NORM**2 - second_best
    is_distinctive = best_distances < _MAX_DISTANCE_RATIO**2 * second_distances
    accepted = np.flatnonzero(is_mutual & is_distinctive)
    # SIFT returns one keypoint for each dominant orientation at a position.
    _, unique_indices = np.unique(first.points_px[accepted], axis=0, return_index=True)
    accepted = accepted[unique_indices]
    first_px, second_px = first.points_px[accepted], second.points_px[nearest[accepted]]
    return first_px.astype(float), second_px.astype(float)


def find_ransac_inliers(
    source: Float64Array,
    target: Float64Array,
    tolerance: float,
    min_inlier_count: int = MIN_INLIER_COUNT,
) -> NDArray[np.bool_] | None:
    """Return the inlier mask of a similarity transform from `source` to `target` points.

    Returns None if there are too few distinct inliers, or if the scale change is implausible.
    """
    if len(source) < min_inlier_count:
        return None
    matrix, flags = cv2.estimateAffinePartial2D(
        source,
        target,
        ransacReprojThreshold=tolerance,
        maxIters=_RANSAC_ITERATION_COUNT,
        confidence=0.999,
    )
    if matrix is None or flags.sum() < min_inlier_count:
        return None
    if not _MIN_RELATIVE_SCALE < math.hypot(*matrix[:, 0]) < _MAX_RELATIVE_SCALE:
        return None
    is_inlier = np.asarray(flags[:, 0], bool)
    # Adjacent keypoints describe the same pixels, so they are not independent evidence.
    positions = np.unique(np.floor(target[is_inlier] / (2 * tolerance)), axis=0)
    return is_inlier if len(positions) >= 0.8 * min_inlier_count else None


def _to_root_sift(descriptors: UInt8Array) -> Float32Array:
    """Return RootSIFT descriptors (Arandjelovic and Zisserman, 2012) of norm _DESCRIPTOR_NORM.

    They are integers, whose dot products are exact in float32 and so do not depend on the BLAS.
    """
    histograms = descriptors.astype(np.float32)
    histograms /= histograms.sum(axis=1, keepdims=True).clip(min=1)
    return np.asarray(np.rint(_DESCRIPTOR_NORM * np.sqrt(histograms)), np.float32)
