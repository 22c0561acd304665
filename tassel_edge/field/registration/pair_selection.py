"""Selecting the pairs of views to match. Each view has a bounded number of candidates."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from tassel_edge.field.registration.pairwise import RectifiedView
from tassel_edge.field.registration.pose_graph import ConnectedComponent
from tassel_edge.geometry.similarity import ComplexPoints, to_xy

ViewPair = tuple[int, int]  # two view indices, in ascending order

_NEAREST_VIEW_COUNT = 40
_MAX_LOOP_CLOSURE_COUNT = 3  # for each view
# The path length over the distance between two views, above which they are on different passes.
_MIN_LOOP_PATH_RATIO = 1.3
_MAX_TAKEOFF_OFFSET_M = 10  # the height above the field can exceed the stated one by this
_DENSE_SEARCH_RADIUS = 12  # views, in capture order


def find_consecutive_pairs(
    views: list[RectifiedView], gps_positions: ComplexPoints
) -> Iterator[ViewPair]:
    """Yield the consecutive views with features that optical flow does not already connect."""
    for first, second in itertools.pairwise(_list_views_with_features(views).tolist()):
        is_tracked = views[second].observation.previous_from_image is not None
        if not is_tracked and _can_overlap(views, gps_positions, first, second):
            yield first, second


def find_nearby_pairs(
    views: list[RectifiedView], components: list[ConnectedComponent], gps_positions: ComplexPoints
) -> Iterator[ViewPair]:
    """Yield the views that overlap according to the current estimate of their positions."""
    map_positions = gps_positions.copy()
    for component in components:
        indices = component.view_indices
        if component.coordinate_system == "map":
            map_positions[indices] = component.nadirs
            continue
        transforms = component.get_transforms()
        for first, second in _find_nearest_pairs(views, indices, component.nadirs):
            distance = abs(transforms[first].nadir - transforms[second].nadir)
            if distance < 0.75 * transforms[first].scale * views[first].diagonal:
                yield first, second

    located = np.flatnonzero(np.isfinite(map_positions))
    for first, second in _find_nearest_pairs(views, located, map_positions[located]):
        if _can_overlap(views, map_positions, first, second):
            yield first, second


def find_unlocated_pairs(
    views: list[RectifiedView], components: list[ConnectedComponent], gps_positions: ComplexPoints
) -> Iterator[ViewPair]:
    """Pair both ends of each component that has no GPS with their neighbors in capture order."""
    if len(components) < 2:
        return
    candidates = _list_views_with_features(views)
    for component in components:
        if np.isfinite(gps_positions[component.view_indices]).any():
            continue
        members = [
            index
            for index in component.view_indices.tolist()
            if views[index].observation.has_features
        ]
        # A component of several views can be a whole pass, so distant views are sampled too.
        sparse_stride = 4 if len(members) > 1 else 99
        steps = [
            *range(1, _DENSE_SEARCH_RADIUS),
            *range(_DENSE_SEARCH_RADIUS, 10 * _DENSE_SEARCH_RADIUS, sparse_stride),
        ]
        for end in {members[0], members[-1]}:
            ranks = candidates.searchsorted(end) + np.outer([-1, 1], steps).ravel()
            neighbors = candidates[ranks[(ranks >= 0) & (ranks < len(candidates))]]
            for neighbor in np.setdiff1d(neighbors, members).tolist():
                yield min(end, neighbor), max(end, neighbor)


def _list_views_with_features(views: list[RectifiedView]) -> NDArray[np.intp]:
    return np.flatnonzero([view.observation.has_features for view in views])


def _can_overlap(
    views: list[RectifiedView], positions: ComplexPoints, first: int, second: int
) -> bool:
    """Return False only if the `positions` and footprints of two views rule out any overlap."""
    max_distance_m = 0.0
    for view in (views[first], views[second]):
        if not (view.pose.height_m and view.pose.lens):
            return True
        max_height_m = view.pose.height_m + _MAX_TAKEOFF_OFFSET_M
        max_distance_m += 0.45 * max_height_m * view.diagonal + 2 * view.pose.accuracy_m
    distance_m = abs(positions[first] - positions[second])
    return bool(np.isnan(distance_m) or distance_m <= max_distance_m)


def _find_nearest_pairs(
    views: list[RectifiedView], indices: NDArray[np.intp], positions: ComplexPoints
) -> Iterator[ViewPair]:
    """Pair each view with its nearest on other passes; and a photo with one more on its own."""
    has_features = [views[index].observation.has_features for index in indices]
    indices = indices[has_features]
    positions = positions[has_features]
    if len(indices) < 2:
        return
    positions_xy = to_xy(positions)
    _, nearest = KDTree(positions_xy).query(positions_xy, min(len(indices), _NEAREST_VIEW_COUNT))
    path_lengths = np.concatenate([[0], abs(np.diff(positions)).cumsum()])
    for rank, neighbors in enumerate(nearest):
        neighbors = neighbors[abs(neighbors - rank) > 1]
        path_distances = abs(path_lengths[neighbors] - path_lengths[rank])
        distances = abs(positions[neighbors] - positions[rank])
        is_other_pass = path_distances > _MIN_LOOP_PATH_RATIO * distances
        selected = list(neighbors[is_other_pass][:_MAX_LOOP_CLOSURE_COUNT])
        if views[indices[rank]].observation.previous_from_image is None:
            selected.extend(neighbors[~is_other_pass][:1])
        for neighbor in selected:
            yield int(indices[min(rank, neighbor)]), int(indices[max(rank, neighbor)])
