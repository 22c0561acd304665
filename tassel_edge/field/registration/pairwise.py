"""Pairwise registration: the transform between two views, on the plane of the tassels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_edge.detections import compute_box_centers, compute_box_sizes
from tassel_edge.field.observation import Features, ImageObservation
from tassel_edge.field.registration.constellation import SearchRegion, match_constellations
from tassel_edge.field.registration.features import find_ransac_inliers, match_features
from tassel_edge.geometry.ground_projection import Placement
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D, to_xy
from tassel_edge.media.pose import Pose

MIN_FIT_POINT_COUNT = 12  # fewer matches determine a translation, but not a rotation or a scale
_MIN_SIZE_SAMPLE_COUNT = 8
_MAX_TIE_POINT_COUNT = 24
_CONSTRAINT_GRID_SIDE = 4
# The displacement of tassels beyond that of the image features, as a fraction of the latter.
_MIN_PARALLAX = -0.1
_MAX_PARALLAX = 0.5
_MIN_MATCHED_FRACTION = 0.4  # of the tassels in the overlap
_RELIABLE_MATCH_COUNT = 6
_MIN_WEAK_INLIER_COUNT = 5  # this few feature matches need the confirmation of the tassels
# The less other evidence there is of an overlap, the more significant a constellation must be.
# Between unrelated photos of real rows, the best offset has a significance of up to 1.8.
_MIN_REFINEMENT_SIGNIFICANCE = 1.2
_MIN_CONFIRMATION_SIGNIFICANCE = 2
_MIN_SEARCH_SIGNIFICANCE = 2.8


class RectifiedView:
    """An observation, projected as if the camera pointed straight down.

    Lengths are in the unit of `Placement.from_pose`.

    Attributes:
        placement: The projection between the image and the rectified view.
        gsd: The length of one pixel.
        tassel_size: The typical side of a tassel's box.
        diagonal: The length of the image diagonal.
        surface_slope: The downhill gradient, east + north * 1j, if a surface model gives it.
    """

    def __init__(
        self, observation: ImageObservation, pose: Pose, surface_slope: complex | None = None
    ) -> None:
        self.observation = observation
        self.pose = pose
        self.surface_slope = surface_slope
        self.placement = Placement.from_pose(observation.size_hw, pose)
        self.gsd = self.placement.gsd
        self.tassel_size = observation.tassel_px * self.gsd
        self.diagonal = math.hypot(*observation.size_hw) * self.gsd

    @cached_property
    def tassels(self) -> ComplexPoints:
        """The center of each detection."""
        return self.placement.to_ground(compute_box_centers(self.observation.boxes_px))

    @cached_property
    def median_box_size(self) -> float:
        """The median size of the detections, or NaN if there are too few to measure it."""
        if len(self.tassels) < _MIN_SIZE_SAMPLE_COUNT:
            return math.nan
        return float(np.median(compute_box_sizes(self.observation.boxes_px))) * self.gsd

    def select_visible_points(self, points: ComplexPoints) -> ComplexPoints:
        """Return the `points` at which a tassel would not be truncated by the image border."""
        distances_px = self.placement.compute_border_distance_px(points)
        return np.asarray(points[distances_px > self.observation.tassel_px / 2])


class Constraints(NamedTuple):
    """The means of an edge's matches within a few cells, which the pose graph fits.

    Attributes:
        points: (2, n) corresponding points, in the frames of the two views.
        sigmas: (n,) standard deviations, in the unit of the first view.
    """

    points: ComplexPoints
    sigmas: Float64Array


@dataclass(frozen=True, slots=True, eq=False)
class PoseGraphEdge:
    """The measured transform between two rectified views.

    Attributes:
        first: The index of one view.
        second: The index of the other view.
        first_from_second: The similarity that best relates their coordinate frames.
        tie_points: (2, n) a sample of the matches, in the frames of `first` and `second`.
        constraints: The summary of all the matches.
        sigma: The standard deviation of the translation, in the unit of `first`.
        is_tracked: Whether optical flow connects the views, which rules out a one-row mismatch.
        is_on_tassels: Whether the edge holds on the plane of the tassels, and not of the leaves.
        parallax: The displacement of the tassels beyond that of the image features, if both match.
    """

    first: int
    second: int
    first_from_second: Similarity2D
    tie_points: ComplexPoints
    constraints: Constraints
    sigma: float
    is_tracked: bool = False
    is_on_tassels: bool = False
    parallax: complex | None = None

    def apply_offset(self, offset: complex) -> "PoseGraphEdge":
        """Return this edge with its points in the first view displaced by `offset`."""
        offsets = np.array([[offset], [0]])
        return replace(
            self,
            first_from_second=Similarity2D(translation=offset) @ self.first_from_second,
            tie_points=self.tie_points + offsets,
            constraints=self.constraints._replace(points=self.constraints.points + offsets),
        )


class EdgePrediction(NamedTuple):
    """The expected transform between two views, and the bounds of its error.

    Attributes:
        transform_points: Maps points from the frame of the second view to that of the first.
        max_offset: The largest error of the translation, in the unit of the first view.
        max_rotation_rad: The largest error of the rotation.
    """

    transform_points: Callable[[ComplexPoints], ComplexPoints]
    max_offset: float
    max_rotation_rad: float = 0


class _TasselMatches(NamedTuple):
    points: ComplexPoints  # (2, n), in the frames of the two views
    residual: float


def create_tracked_edge(views: list[RectifiedView], index: int) -> PoseGraphEdge | None:
    """Return the edge from the previous view to `views[index]`, if it was tracked from there."""
    edge = create_flow_edge(views, index)
    return edge and refine_flow_edge(views, edge)


def refine_flow_edge(views: list[RectifiedView], edge: PoseGraphEdge) -> PoseGraphEdge:
    """Return `edge` refitted to the tassels, or unchanged if they do not match."""
    return _refine_on_tassels(views, edge, _MIN_REFINEMENT_SIGNIFICANCE) or edge


def create_flow_edge(views: list[RectifiedView], index: int) -> PoseGraphEdge | None:
    """Return the edge from the previous view by optical flow alone, which is on the leaves."""
    view = views[index]
    motion = view.observation.previous_from_image
    if motion is None:
        return None
    previous = views[index - 1]
    fractions = np.linspace(0.05, 0.95, 7)
    grid = np.stack(np.meshgrid(fractions, fractions), -1).reshape(-1, 2)
    current_px = grid * view.observation.size_hw[::-1]
    previous_px = current_px @ motion[:2, :2].T + motion[:2, 2]
    tie_points = np.stack(
        [previous.placement.to_ground(previous_px), view.placement.to_ground(current_px)]
    )
    is_in_overlap = previous.placement.compute_border_distance_px(tie_points[0]) > 0
    if is_in_overlap.sum() > 3:
        tie_points = tie_points[:, is_in_overlap]
    return _create_feature_edge(views, index - 1, index, tie_points, is_tracked=True)


def create_matched_edge(
    views: list[RectifiedView], first: int, second: int, features: tuple[Features, Features]
) -> PoseGraphEdge | None:
    """Return the edge between two views from their `features`, or None if they do not match."""
    first_px, second_px = match_features(*features)
    tie_points = np.stack(
        [views[first].placement.to_ground(first_px), views[second].placement.to_ground(second_px)]
    )
    tolerance = 0.008 * views[first].diagonal
    source, target = to_xy(tie_points[1]), to_xy(tie_points[0])
    is_inlier = find_ransac_inliers(source, target, tolerance, _MIN_WEAK_INLIER_COUNT)
    if is_inlier is None:
        return None
    edge = _create_feature_edge(views, first, second, tie_points[:, is_inlier], is_tracked=False)
    if find_ransac_inliers(source[is_inlier], target[is_inlier], 2 * tolerance) is None:
        return _refine_on_tassels(views, edge, _MIN_CONFIRMATION_SIGNIFICANCE)
    return _refine_on_tassels(views, edge, _MIN_REFINEMENT_SIGNIFICANCE) or edge


def create_predicted_edge(
    views: list[RectifiedView], first: int, second: int, prediction: EdgePrediction
) -> PoseGraphEdge | None:
    """Return the edge between two views from their tassels alone, or None if they do not match."""
    view = views[first]
    region = SearchRegion(
        prediction.max_offset / view.tassel_size, max_rotation_rad=prediction.max_rotation_rad
    )
    predictions = prediction.transform_points(views[second].tassels)
    is_wide = prediction.max_rotation_rad > 0
    min_significance = _MIN_SEARCH_SIGNIFICANCE if is_wide else _MIN_CONFIRMATION_SIGNIFICANCE
    matches = _match_tassels(view, views[second], predictions, region, min_significance)
    if matches is None or not _is_well_distributed(view, matches):
        return None
    return _create_tassel_edge(views, first, second, matches)


def _create_feature_edge(
    views: list[RectifiedView], first: int, second: int, matches: ComplexPoints, *, is_tracked: bool
) -> PoseGraphEdge:
    transform = Similarity2D.fit_points(matches[1], matches[0])
    sigma = 0.003 * views[first].diagonal + 0.03 * abs(transform.translation)
    means, counts = _average_by_cell(matches)
    constraints = Constraints(means, sigma * np.sqrt(counts.sum() / counts))
    tie_points = _sample_tie_points(matches)
    return PoseGraphEdge(first, second, transform, tie_points, constraints, sigma, is_tracked)


def _create_tassel_edge(
    views: list[RectifiedView], first: int, second: int, matches: _TasselMatches
) -> PoseGraphEdge:
    tassel_size = views[first].tassel_size
    means, counts = _average_by_cell(matches.points)
    # Neighboring plants sway together, so averaging removes only a part of the residual.
    sigmas = np.hypot(matches.residual * np.sqrt(1 / counts + 0.25), 0.05 * tassel_size)
    return PoseGraphEdge(
        first,
        second,
        Similarity2D.fit_points(matches.points[1], matches.points[0]),
        _sample_tie_points(matches.points),
        Constraints(means, sigmas),
        sigma=0.15 * tassel_size,
        is_on_tassels=True,
    )


def _refine_on_tassels(
    views: list[RectifiedView], edge: PoseGraphEdge, min_significance: float
) -> PoseGraphEdge | None:
    """Return an `edge` of image features refitted to the tassels, or None if they do not match.

    Image features lie on leaves and soil. Tassels are nearer the camera and have more parallax, so
    a seam registered on the leaves loses a strip of them: 10% for a camera 10 m above tassels that
    are 1 m above the leaves.
    """
    view, other = views[edge.first], views[edge.second]
    transform = edge.first_from_second
    # Parallax displaces tassels along the baseline, so search a strip in that direction.
    baseline = transform.translation / view.tassel_size
    half_width = 0.5 + 0.008 * view.diagonal / view.tassel_size
    region = SearchRegion(half_width, _MIN_PARALLAX * baseline, _MAX_PARALLAX * baseline)
    predictions = transform.transform_points(other.tassels)
    matches = _match_tassels(view, other, predictions, region, min_significance)
    if matches is None:
        return None

    parallax = complex((matches.points[0] - transform.transform_points(matches.points[1])).mean())
    if _is_well_distributed(view, matches):
        refined = _create_tassel_edge(views, edge.first, edge.second, matches)
    else:
        refined = edge.apply_offset(parallax)
        if matches.points.shape[1] >= _RELIABLE_MATCH_COUNT:
            sigma = 0.15 * view.tassel_size
            points, sigmas = refined.constraints
            constraints = Constraints(points, sigmas * sigma / edge.sigma)
            refined = replace(refined, sigma=sigma, constraints=constraints)
    return replace(refined, is_tracked=edge.is_tracked, is_on_tassels=True, parallax=parallax)


def _match_tassels(
    first: RectifiedView,
    second: RectifiedView,
    predictions: ComplexPoints,
    region: SearchRegion,
    min_significance: float,
) -> _TasselMatches | None:
    """Match the tassels of two views, given `predictions` of the second's in the first's frame."""
    unit = first.tassel_size
    border_distances_px = first.placement.compute_border_distance_px(predictions)
    is_in_overlap = border_distances_px > 0
    if is_in_overlap.sum() < 2 * MIN_FIT_POINT_COUNT:
        is_in_overlap = border_distances_px > -region.radius * first.observation.tassel_px
    match = match_constellations(
        first.tassels / unit,
        predictions / unit,
        is_in_overlap,
        region,
        diagonal=first.diagonal / unit,
        min_significance=min_significance,
    )
    if match is None:
        return None
    points = np.stack([first.tassels[match.indices[0]], second.tassels[match.indices[1]]])
    transform = Similarity2D.fit_points(points[1], points[0])
    # A blurred view shows fewer of the tassels, so the smaller count is the reference.
    overlap_count = min(
        len(first.select_visible_points(transform.transform_points(second.tassels))),
        len(second.select_visible_points(transform.inverse().transform_points(first.tassels))),
    )
    if points.shape[1] < _MIN_MATCHED_FRACTION * overlap_count:
        return None
    return _TasselMatches(points, match.residual * unit)


def _is_well_distributed(view: RectifiedView, matches: _TasselMatches) -> bool:
    """Return whether `matches` determine a rotation and a scale, and not only a translation."""
    points = matches.points[0]
    return len(points) >= MIN_FIT_POINT_COUNT and points.std() > 0.08 * view.diagonal


def _average_by_cell(matches: ComplexPoints) -> tuple[ComplexPoints, Float64Array]:
    """Return the (2, n) means and the number of `matches` in each occupied cell of a grid."""
    xy = to_xy(matches[1])
    fractions = (xy - xy.min(axis=0)) / (1.001 * np.ptp(xy, axis=0) + 1e-12)
    cells = np.floor(fractions * _CONSTRAINT_GRID_SIDE) @ (1, _CONSTRAINT_GRID_SIDE)
    membership = cells[:, None] == np.unique(cells)
    counts = membership.sum(axis=0).astype(float)
    return matches @ membership / counts, counts


def _sample_tie_points(matches: ComplexPoints) -> ComplexPoints:
    count = matches.shape[1]
    return matches[:, np.linspace(0, count - 1, min(count, _MAX_TIE_POINT_COUNT)).astype(int)]
