"""Registering all the views of a survey: matching, optimization and outlier rejection in turn."""

import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tassel_edge.field.observation import Features
from tassel_edge.field.registration.edge_errors import compute_edge_errors, compute_tie_residuals
from tassel_edge.field.registration.edge_prediction import EdgePredictor
from tassel_edge.field.registration.pair_selection import (
    ViewPair,
    find_consecutive_pairs,
    find_nearby_pairs,
    find_unlocated_pairs,
)
from tassel_edge.field.registration.pairwise import (
    PoseGraphEdge,
    RectifiedView,
    create_matched_edge,
    create_predicted_edge,
    create_tracked_edge,
)
from tassel_edge.field.registration.pose_graph import ConnectedComponent, optimize_pose_graph
from tassel_edge.geometry.plane_projection import PlaneProjection
from tassel_edge.geometry.similarity import ComplexPoints, fit_scaled_rotation
from tassel_edge.system import get_available_cpu_count

_LOGGER = logging.getLogger(__name__)

_MAX_ROUND_COUNT = 3
_PAIRS_PER_BATCH = 64
_EXPECTED_PAIRS_PER_VIEW = 4  # for progress reports
_FEATURE_CACHE_SIZE = 128
_PARALLAX_SAMPLE_COUNT = 15
_PARALLAX_PRIOR_WEIGHT = 0.25


@dataclass(frozen=True, slots=True, eq=False)
class Registration:
    """The connected components of a survey, and the median residual of their tie points."""

    components: list[ConnectedComponent]
    tie_error_px: float | None


def register_views(
    views: list[RectifiedView],
    gps_positions: ComplexPoints,
    load_features: Callable[[int], Features],
    on_progress: Callable[[float], object] = lambda _: None,
) -> Registration:
    """Estimate the ground transform of every view, in time that is linear in their number.

    Args:
        views: The views, in capture order.
        gps_positions: The position of each view in metres, or NaN.
        load_features: Returns the features of the view with a given index.
        on_progress: Receives the completed fraction, from 0 to 1.
    """
    graph = _ViewGraph(views, gps_positions, load_features, on_progress)
    consecutive_pairs = set(find_consecutive_pairs(views, gps_positions))
    graph.match_features(consecutive_pairs)
    components = graph.optimize_and_reject_outliers()
    for _ in range(_MAX_ROUND_COUNT):
        nearby_pairs = consecutive_pairs.union(find_nearby_pairs(views, components, gps_positions))
        unlocated_pairs = set(find_unlocated_pairs(views, components, gps_positions))
        if not graph.add_edges(nearby_pairs, unlocated_pairs, components):
            break
        components = graph.optimize_and_reject_outliers()
    _LOGGER.info("Registered %d views in %d connected components", len(views), len(components))
    return Registration(components, graph.compute_tie_error_px(components))


class _ViewGraph:
    """The views of a survey, and the edges that have been accepted between them."""

    def __init__(
        self,
        views: list[RectifiedView],
        gps_positions: ComplexPoints,
        load_features: Callable[[int], Features],
        on_progress: Callable[[float], object],
    ) -> None:
        self._views = views
        self._gps_positions = gps_positions
        self._load_features = functools.lru_cache(_FEATURE_CACHE_SIZE)(load_features)
        self._on_progress = on_progress
        tracked_edges = (create_tracked_edge(views, index) for index in range(len(views)))
        self._edges = list(filter(None, tracked_edges))
        # Each method tests a pair once, and none tests a pair that has had an edge.
        self._tested_pairs: dict[str, set[ViewPair]] = defaultdict(set)
        self._matched_pairs = {(edge.first, edge.second) for edge in self._edges}

    def add_edges(
        self,
        nearby_pairs: set[ViewPair],
        unlocated_pairs: set[ViewPair],
        components: list[ConnectedComponent],
    ) -> int:
        """Match pairs by each method in turn, cheapest first. Return the number of new edges."""
        initial_edge_count = len(self._edges)
        predictor = EdgePredictor(self._views, components, self._edges)
        connected_pairs = {pair for pair in nearby_pairs if predictor.are_connected(*pair)}
        for pair in self._select_untested_pairs("loop closure", connected_pairs):
            prediction = predictor.predict_loop_closure(*pair)
            self._add_edge(create_predicted_edge(self._views, *pair, prediction))

        self.match_features(nearby_pairs | unlocated_pairs)

        for pair in self._select_untested_pairs("wide search", nearby_pairs):
            edges = (
                create_predicted_edge(self._views, *pair, prediction)
                for prediction in predictor.iterate_wide_predictions(*pair)
            )
            self._add_edge(next(filter(None, edges), None))
        return len(self._edges) - initial_edge_count

    def match_features(self, pairs: set[ViewPair]) -> None:
        """Add the edges of the untested `pairs` whose image features match."""
        new_pairs = self._select_untested_pairs("features", pairs)
        with ThreadPoolExecutor(get_available_cpu_count()) as pool:
            for start in range(0, len(new_pairs), _PAIRS_PER_BATCH):
                futures = []
                for first, second in new_pairs[start : start + _PAIRS_PER_BATCH]:
                    features = self._load_features(first), self._load_features(second)
                    futures.append(
                        pool.submit(create_matched_edge, self._views, first, second, features)
                    )
                for future in futures:
                    self._add_edge(future.result())

    def _select_untested_pairs(self, method: str, pairs: set[ViewPair]) -> list[ViewPair]:
        """Return the `pairs` that `method` has yet to test, and record them as tested."""
        new_pairs = pairs - self._matched_pairs - self._tested_pairs[method]
        self._tested_pairs[method] |= new_pairs
        return sorted(new_pairs)

    def _add_edge(self, edge: PoseGraphEdge | None) -> None:
        if edge:
            self._edges.append(edge)
            self._matched_pairs.add((edge.first, edge.second))
            expected_pair_count = _EXPECTED_PAIRS_PER_VIEW * len(self._views)
            self._on_progress(min(1, len(self._matched_pairs) / expected_pair_count))

    def optimize_and_reject_outliers(self) -> list[ConnectedComponent]:
        """Optimize the graph repeatedly, removing edges that contradict other edges or GPS."""
        while True:
            edges = _transfer_parallax(self._edges)
            edge_views = (
                np.array([(edge.first, edge.second) for edge in edges], int).reshape(-1, 2).T
            )
            components = []
            errors = np.zeros(len(edges))
            for view_indices, edge_indices in _split_graph(len(self._views), edge_views):
                members = [edges[index] for index in edge_indices]
                component = optimize_pose_graph(
                    self._views, view_indices, members, self._gps_positions
                )
                components.append(component)
                errors[edge_indices] = compute_edge_errors(
                    self._views, component, members, self._gps_positions
                )
            # An outlier raises the errors of adjacent edges, so remove only each view's worst.
            max_error_by_view = np.zeros(len(self._views))
            np.maximum.at(max_error_by_view, edge_views.ravel(), np.tile(errors, 2))
            is_outlier = (errors > 1) & (errors >= max_error_by_view[edge_views].max(axis=0))
            if not is_outlier.any():
                return components
            _LOGGER.debug("Rejected the matches between views %s", edge_views.T[is_outlier])
            self._edges = list(itertools.compress(self._edges, ~is_outlier))

    def compute_tie_error_px(self, components: list[ConnectedComponent]) -> float | None:
        """Return the median tie-point residual, or None if there are no edges."""
        if not self._edges:
            return None
        transforms: dict[int, PlaneProjection] = {}
        for component in components:
            transforms |= component.get_transforms()
        errors_px = [
            abs(compute_tie_residuals(edge, transforms)) / self._views[edge.first].gsd
            for edge in _transfer_parallax(self._edges)
        ]
        return float(np.median(np.concatenate(errors_px)))


def _split_graph(
    view_count: int, edge_views: NDArray[np.int_]
) -> Iterator[tuple[NDArray[np.intp], list[int]]]:
    """Yield the indices of the views and of the edges of each connected component."""
    graph = sparse.csr_matrix((np.ones(edge_views.shape[1]), edge_views), (view_count, view_count))
    _, labels = sparse.csgraph.connected_components(graph, directed=False)
    edge_indices_by_label = defaultdict(list)
    for edge_index, label in enumerate(labels[edge_views[0]].tolist()):
        edge_indices_by_label[label].append(edge_index)
    order = np.argsort(labels, kind="stable")
    for view_indices in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        yield view_indices, edge_indices_by_label[labels[view_indices[0]]]


def _transfer_parallax(edges: list[PoseGraphEdge]) -> list[PoseGraphEdge]:
    """Return `edges`, with those on the leaves moved to the plane of the tassels.

    The parallax per unit of baseline is that of the edges nearest in capture order that have one.
    """
    measured = sorted((e for e in edges if e.parallax is not None), key=lambda edge: edge.first)
    if not measured:
        return edges
    view_indices = np.array([edge.first for edge in measured])
    parallaxes = np.array([edge.parallax for edge in measured])
    baselines = np.array([edge.first_from_second.translation for edge in measured]) - parallaxes
    corrected = []
    for edge in edges:
        if edge.is_on_tassels:
            corrected.append(edge)
            continue
        start = max(0, int(view_indices.searchsorted(edge.first)) - _PARALLAX_SAMPLE_COUNT // 2)
        nearest = slice(start, start + _PARALLAX_SAMPLE_COUNT)
        # A sample without parallax limits the extrapolation from much shorter baselines.
        baseline = edge.first_from_second.translation
        ratio = fit_scaled_rotation(
            np.append(baselines[nearest], _PARALLAX_PRIOR_WEIGHT * baseline),
            np.append(parallaxes[nearest], 0),
        )
        corrected.append(edge.apply_offset(ratio.real * baseline))
    return corrected
