"""Aligning other views to an orthomosaic, and masking the ground that it covers out of them."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from tassel_edge.array_types import UInt8Array
from tassel_edge.detections import compute_box_centers
from tassel_edge.field.counter import CELL_SIZE_IN_TASSELS, FieldCounter
from tassel_edge.field.observation import ImageObservation
from tassel_edge.field.registration.constellation import SearchRegion, match_constellations
from tassel_edge.field.registration.pairwise import MIN_FIT_POINT_COUNT
from tassel_edge.geometry.ground_projection import Placement
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D, to_xy

# Two views must overlap by a few cells, or the seam between them would lose area.
_SEAM_OVERLAP_CELLS = 2
ALIGNMENT_ERROR_M = 0.3  # the largest median residual of a view that `align_to_mosaic` accepts
_MAX_MATCHED_VIEW_COUNT = 6
_MAX_SEARCH_IN_TASSELS = 40  # bounds the time of a search
_MAX_ROTATION_RAD = math.radians(6)
_MIN_SIGNIFICANCE = 2.8


def align_to_mosaic(
    views: list[tuple[ImageObservation, Placement]], mosaic: FieldCounter, max_offset_m: float
) -> Similarity2D | None:
    """Return the transform that moves the tassels of connected `views` onto those of `mosaic`.

    Returns None if no view matches within `max_offset_m`, or if the matches contradict each other.
    """
    footprints = np.array([placement.compute_footprint() for _, placement in views])
    samples = (footprints + footprints.mean(axis=1, keepdims=True)) / 2
    coverage = mosaic.compute_coverage(samples.ravel()).reshape(samples.shape).mean(axis=1)
    if not coverage.any() or not mosaic.count:
        return None
    candidates = np.flatnonzero(coverage >= coverage.max() / 2)
    selected = candidates[:: math.ceil(len(candidates) / _MAX_MATCHED_VIEW_COUNT)]

    tree = KDTree(to_xy(mosaic.tassels()["point"]))
    tassel_size_m = mosaic.cell / CELL_SIZE_IN_TASSELS
    matches = [_match_view(views[index], tree, tassel_size_m, max_offset_m) for index in selected]
    point_pairs = [pairs for pairs in matches if pairs is not None]
    if not point_pairs:
        return None
    sources, targets = np.hstack(point_pairs)
    # The matches can be at one end of a long flight, whose rotation and scale GPS gives better.
    anchors = footprints[[0, -1], ::4].ravel()
    transform = Similarity2D.fit_points(
        np.append(sources, anchors), np.append(targets, anchors + (targets - sources).mean())
    )
    residual_m = max(np.median(abs(transform.transform_points(a) - b)) for a, b in point_pairs)
    return transform if residual_m <= ALIGNMENT_ERROR_M else None


def _match_view(
    view: tuple[ImageObservation, Placement],
    mosaic_tassels: KDTree,
    tassel_size_m: float,
    max_offset_m: float,
) -> ComplexPoints | None:
    """Return the (2, n) ground positions of the same tassels in a view and in the mosaic."""
    observation, placement = view
    points = placement.to_ground(compute_box_centers(observation.boxes_px))
    footprint = placement.compute_footprint()
    center = footprint.mean()
    radius_m = float(abs(footprint - center).max())
    nearby = mosaic_tassels.query_ball_point((center.real, center.imag), radius_m + max_offset_m)
    if min(len(nearby), len(points)) < MIN_FIT_POINT_COUNT:
        return None
    reference = mosaic_tassels.data[nearby] @ [1, 1j]
    distances_m, _ = mosaic_tassels.query(to_xy(points))
    search_radius = min(max_offset_m / tassel_size_m + 1, _MAX_SEARCH_IN_TASSELS)
    match = match_constellations(
        reference / tassel_size_m,
        points / tassel_size_m,
        distances_m < max_offset_m + 2 * tassel_size_m,
        SearchRegion(search_radius, max_rotation_rad=_MAX_ROTATION_RAD),
        diagonal=2 * radius_m / tassel_size_m,
        min_significance=_MIN_SIGNIFICANCE,
    )
    if match is None or match.indices.shape[1] < MIN_FIT_POINT_COUNT:
        return None
    return np.stack([points[match.indices[1]], reference[match.indices[0]]])


def compute_uncovered_mask(
    observation: ImageObservation, placement: Placement, mosaic: FieldCounter, margin_m: float = 0
) -> UInt8Array:
    """Return the observation's `valid_mask`, with 0 on the ground that `mosaic` covers.

    Args:
        observation: The view to mask.
        placement: Its projection onto the ground.
        mosaic: The covered ground.
        margin_m: The distance around the covered ground that is masked too.
    """
    height, width = observation.size_hw
    cell_px = mosaic.cell / placement.gsd
    row_count, column_count = math.ceil(height / cell_px), math.ceil(width / cell_px)
    y, x = np.indices((row_count, column_count)).reshape(2, -1) + 0.5
    centers = placement.to_ground(np.c_[x * width / column_count, y * height / row_count])
    if margin_m:
        is_hidden = _is_near_covered_ground(centers, mosaic, margin_m).reshape(row_count, -1)
    else:
        is_covered = mosaic.compute_coverage(centers).reshape(row_count, -1) > 0
        kernel = np.ones((2 * _SEAM_OVERLAP_CELLS + 1,) * 2, np.uint8)
        is_hidden = cv2.erode(is_covered.view(np.uint8), kernel) > 0
    valid_mask = np.where(is_hidden, 0, 255).astype(np.uint8)
    if observation.valid_mask is not None:
        valid_mask &= cv2.resize(observation.valid_mask, (column_count, row_count)).astype(np.uint8)
    return valid_mask


def _is_near_covered_ground(
    points: ComplexPoints, mosaic: FieldCounter, margin_m: float
) -> NDArray[np.bool_]:
    padding = math.ceil(margin_m / mosaic.cell)
    cells = np.floor(np.array([points.imag, points.real]) / mosaic.cell).astype(int)
    origin = cells.min(axis=1, keepdims=True) - padding
    north, east = np.indices(np.ptp(cells, axis=1) + 2 * padding + 1) + origin[..., None] + 0.5
    coverage = mosaic.compute_coverage(mosaic.cell * (east + 1j * north).ravel())
    is_uncovered = (coverage == 0).reshape(east.shape).view(np.uint8)
    distances = cv2.distanceTransform(is_uncovered, cv2.DIST_L2, cv2.DIST_MASK_5)
    rows, columns = cells - origin
    return np.asarray(distances[rows, columns] <= margin_m / mosaic.cell)
