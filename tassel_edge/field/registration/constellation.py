"""Matching the tassel constellations of two views, given an approximate transform between them.

Wind and parallax move a tassel by as much as the distance to its neighbor in the row, so single
matches are ambiguous. The offset is therefore the peak of the kernel correlation of the two point
sets (Tsin and Kanade, 2004). All lengths are in tassel sizes.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from tassel_edge.geometry.similarity import ComplexPoints, to_complex_points, to_xy

_KERNEL_SIGMA = 0.35
_BIN_SIZE = 0.25
_MAX_MATCH_DISTANCE = 0.75
# Offsets along a row all correlate well, so a peak is compared with the best of this annulus.
_ANNULUS_RADII = 1.5, 3.5
# The search uses a compact patch, which errors of rotation and slope distort little.
_PATCH_POINT_COUNT = 200
_PATCH_GROWTH_FACTOR = 3
_ITERATIONS_PER_PATCH = 6
_OUTLIER_WEIGHT = 0.1  # the kernel value at which a point is as likely unmatched as matched
_DEFORMATION_SIGMA = 0.02  # of the linear and quadratic terms, relative to the image diagonal


class SearchRegion(NamedTuple):
    """The possible errors of a prediction: offsets within `radius` of a line segment."""

    radius: float
    start: complex = 0
    end: complex = 0
    max_rotation_rad: float = 0

    @property
    def center(self) -> complex:
        return (self.start + self.end) / 2

    def contains_offsets(self, offsets: ComplexPoints) -> NDArray[np.bool_]:
        direction = self.end - self.start
        projections = ((offsets - self.start) * direction.conjugate()).real
        fractions = (projections / max(abs(direction) ** 2, 1e-12)).clip(0, 1)
        return np.asarray(abs(offsets - self.start - fractions * direction) <= self.radius)


class ConstellationMatch(NamedTuple):
    """The tassels that two views share.

    Attributes:
        indices: (2, n) indices of the matched reference points and predictions.
        residual: The root mean square distance between them, after alignment.
        significance: The margin of the correlation peak over its annulus, in standard deviations.
    """

    indices: NDArray[np.intp]
    residual: float
    significance: float


def match_constellations(
    reference: ComplexPoints,
    predictions: ComplexPoints,
    is_in_overlap: NDArray[np.bool_],
    region: SearchRegion,
    *,
    diagonal: float,
    min_significance: float,
) -> ConstellationMatch | None:
    """Match `predictions` to `reference`, or return None if no offset in `region` is significant.

    Args:
        reference: The tassels of one view.
        predictions: The tassels of the other view, approximately in the frame of `reference`.
        is_in_overlap: Which of `predictions` are expected within the first view.
        region: The errors of `predictions` to search.
        diagonal: The length of the image diagonal.
        min_significance: The lowest `ConstellationMatch.significance` to accept.
    """
    if len(reference) < 2 or is_in_overlap.sum() < 2:
        return None
    center = complex(predictions[is_in_overlap].mean())
    order = np.lexsort((abs(predictions - center), ~is_in_overlap))
    patch = predictions[order[: min(_PATCH_POINT_COUNT, is_in_overlap.sum())]]
    tree = KDTree(to_xy(reference))

    rotation_step_rad = 2 * _KERNEL_SIGMA / max(float(patch.std()), 1)
    step_count = math.ceil(region.max_rotation_rad / rotation_step_rad)
    rotations = np.exp(1j * rotation_step_rad * np.arange(-step_count, step_count + 1))
    peaks = [
        (*_find_correlation_peak(tree, center + rotation * (patch - center), region), rotation)
        for rotation in rotations
    ]
    significance, offset, rotation = max(peaks, key=lambda peak: peak[0])
    if significance < min_significance:
        return None

    shifted = center + offset + rotation * (predictions[order] - center)
    aligned = _align_points(tree, shifted, len(patch), diagonal)
    distances, nearest = tree.query(to_xy(aligned))
    _, nearest_aligned = KDTree(to_xy(aligned)).query(tree.data[nearest])
    is_matched = (distances < _MAX_MATCH_DISTANCE) & (nearest_aligned == np.arange(len(aligned)))
    if is_matched.sum() < 2:
        return None
    residual = math.sqrt(np.mean(distances[is_matched] ** 2))
    return ConstellationMatch(np.stack([nearest, order])[:, is_matched], residual, significance)


def _find_correlation_peak(
    reference: KDTree, points: ComplexPoints, region: SearchRegion
) -> tuple[float, complex]:
    """Return the significance and the value of the offset that best aligns `points`."""
    radius = abs(region.end - region.start) / 2 + region.radius + _ANNULUS_RADII[1] + 1
    half_side = math.ceil(radius / _BIN_SIZE)
    side = 2 * half_side + 1
    centered = points + region.center
    pairs = KDTree(to_xy(centered)).sparse_distance_matrix(reference, radius, output_type="ndarray")
    offsets = to_complex_points(reference.data[pairs["j"]]) - centered[pairs["i"]]
    columns, rows = np.rint(to_xy(offsets) / _BIN_SIZE).astype(int).T + half_side
    votes = np.bincount(rows * side + columns, minlength=side**2).reshape(side, side)

    sigma_bins = _KERNEL_SIGMA / _BIN_SIZE
    blurred = cv2.GaussianBlur(votes.astype(np.float32), (0, 0), sigma_bins)
    correlation = np.asarray(blurred) * np.float32(math.tau * sigma_bins**2)
    distances = abs(_create_offset_grid(math.ceil(_ANNULUS_RADII[1] / _BIN_SIZE)))
    annulus = (distances >= _ANNULUS_RADII[0]) & (distances <= _ANNULUS_RADII[1])
    background = cv2.dilate(correlation, annulus.astype(np.uint8))
    # The variance of a sum of Gaussian kernels at Poisson points is half of its mean.
    significances = (correlation - background) / np.sqrt(correlation.clip(min=1) / 2)

    candidates = region.center + _create_offset_grid(half_side)
    significances[~region.contains_offsets(candidates)] = -np.inf
    best = significances.argmax()
    return float(significances.flat[best]), complex(candidates.flat[best])


def _create_offset_grid(half_side: int) -> ComplexPoints:
    steps = _BIN_SIZE * np.arange(-half_side, half_side + 1)
    return np.asarray(steps + 1j * steps[:, None])


def _align_points(
    reference: KDTree, points: ComplexPoints, patch_size: int, diagonal: float
) -> ComplexPoints:
    """Deform `points` onto `reference` by expectation maximization with soft assignments.

    The deformation is affine, plus the quadratic terms of a change of perspective. It is fitted to
    the first `patch_size` points, and then to more and more of them.
    """
    normalized = (points - points[:patch_size].mean()) / diagonal
    terms = np.ones_like(points), normalized, normalized.conj(), normalized**2, abs(normalized) ** 2
    basis = np.column_stack(terms)
    stiffness = (_KERNEL_SIGMA / (_DEFORMATION_SIGMA * diagonal)) ** 2
    regularizer = np.diag([1e-6, *[stiffness] * (len(terms) - 1)])
    reference_points = to_complex_points(reference.data)
    neighbor_count = min(3, len(reference_points))

    aligned = points
    while True:
        patch = slice(patch_size)
        for _ in range(_ITERATIONS_PER_PATCH):
            distances, nearest = reference.query(to_xy(aligned[patch]), neighbor_count)
            weights = np.exp(-0.5 * (distances / _KERNEL_SIGMA) ** 2)
            weights /= weights.sum(axis=1, keepdims=True) + _OUTLIER_WEIGHT
            displacements = reference_points[nearest] - points[patch, None]
            adjoint = basis[patch].conj().T
            coefficients = np.linalg.solve(
                (adjoint * weights.sum(axis=1)) @ basis[patch] + regularizer,
                adjoint @ (weights * displacements).sum(axis=1),
            )
            aligned = points + basis @ coefficients
        if patch_size >= len(points):
            return aligned
        patch_size *= _PATCH_GROWTH_FACTOR
