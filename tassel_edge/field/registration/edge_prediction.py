"""Predicting the transform between two views, to guide the matching of their tassels."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from tassel_edge.field.registration.pairwise import EdgePrediction, PoseGraphEdge, RectifiedView
from tassel_edge.field.registration.pose_graph import ConnectedComponent
from tassel_edge.geometry.plane_projection import PlaneProjection
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D

_MAX_DRIFT_FRACTION = 0.06  # of the image diagonal, between views of one component
_MAX_SEARCH_FRACTION = 0.5
_MAX_SEARCH_IN_TASSELS = 40  # bounds the time of a search
_MAX_ROTATION_RAD = math.radians(6)
_MAX_HEIGHT_ERROR_FRACTION = 0.6


class EdgePredictor:
    """Predicts edges from the current estimate of the views' positions.

    Args:
        views: The views, in capture order.
        components: Their connected components.
        edges: The edges that connect them.
    """

    def __init__(
        self,
        views: list[RectifiedView],
        components: list[ConnectedComponent],
        edges: Iterable[PoseGraphEdge],
    ) -> None:
        self._views = views
        self._transforms: dict[int, PlaneProjection] = {}
        self._component_by_view: dict[int, ConnectedComponent] = {}
        for component in components:
            transforms = component.get_transforms()
            self._transforms |= transforms
            self._component_by_view |= dict.fromkeys(transforms, component)
        self._motion_by_view = {
            edge.first: edge.first_from_second for edge in edges if edge.second == edge.first + 1
        }

    def are_connected(self, first: int, second: int) -> bool:
        return self._component_by_view[first] is self._component_by_view[second]

    def predict_loop_closure(self, first: int, second: int) -> EdgePrediction:
        """Return the prediction for two connected views, whose only error is accumulated drift."""
        max_offset = _MAX_DRIFT_FRACTION * self._views[first].diagonal
        return self._predict_from_transforms(first, second, max_offset, 0)

    def iterate_wide_predictions(self, first: int, second: int) -> Iterator[EdgePrediction]:
        """Yield predictions with large errors, from GPS and from the motion of adjacent views."""
        view = self._views[first]
        max_offset = min(
            _MAX_SEARCH_FRACTION * view.diagonal, _MAX_SEARCH_IN_TASSELS * view.tassel_size
        )
        systems = {self._component_by_view[index].coordinate_system for index in (first, second)}
        if systems == {"map"} or self.are_connected(first, second):
            transform = self._transforms[first]
            distance = abs(self._transforms[second].nadir - transform.nadir)
            error = _MAX_HEIGHT_ERROR_FRACTION * distance + 3 * view.pose.accuracy_m
            offset = min(max_offset, error / transform.scale + _MAX_DRIFT_FRACTION * view.diagonal)
            yield self._predict_from_transforms(first, second, offset, _MAX_ROTATION_RAD)
        if second == first + 1 and not self.are_connected(first, second):
            motion = self._motion_by_view.get(first - 1) or self._motion_by_view.get(second)
            translation = motion.translation if motion else 0
            shift = Similarity2D(translation=translation)
            yield EdgePrediction(shift.transform_points, max_offset, _MAX_ROTATION_RAD)

    def _predict_from_transforms(
        self, first: int, second: int, max_offset: float, max_rotation_rad: float
    ) -> EdgePrediction:
        def transform_points(points: ComplexPoints) -> ComplexPoints:
            ground_points = self._transforms[second].transform_points(points)
            return np.asarray(self._transforms[first].back_project_points(ground_points))

        return EdgePrediction(transform_points, max_offset, max_rotation_rad)
