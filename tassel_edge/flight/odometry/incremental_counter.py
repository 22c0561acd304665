"""The live count: each view is placed once, when it arrives, and added to a `FieldCounter`.

A view is registered to the previous one. Over ground that an earlier pass covered, loop closure
aligns it. Elsewhere GPS corrects the drift, in steps that are too small to open a seam.
"""

import cmath
import logging
from collections import deque
from typing import NamedTuple

import numpy as np

from tassel_edge.field.counter import CELL_SIZE_IN_TASSELS, FieldCounter
from tassel_edge.field.observation import Features
from tassel_edge.field.registration.pairwise import (
    MIN_FIT_POINT_COUNT,
    PoseGraphEdge,
    RectifiedView,
    create_flow_edge,
    create_matched_edge,
    refine_flow_edge,
)
from tassel_edge.flight.odometry.gps_alignment import GpsAligner
from tassel_edge.flight.odometry.loop_closure import close_loop
from tassel_edge.flight.odometry.slope_estimation import SlopedView, SlopeEstimator
from tassel_edge.geometry.ground_projection import compute_heading_rotation
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D

_LOGGER = logging.getLogger(__name__)

_TASSEL_SIZE = 0.17  # in ground units, which are therefore approximately metres
_MAX_CORRECTION_STEP = 0.2 * _TASSEL_SIZE  # the largest displacement of a corner in one view
# Limits on the ratio between the measured and the nominal tassel size.
_MAX_UNCORRECTED_SCALE_RATIO = 1.3
_MAX_INITIAL_SCALE_RATIO = 2
_MAX_TRACKED_SCALE_RATIO = 10
_MAX_LOG_ROTATION_ERROR = 0.4  # between GPS and odometry, in radians or log scale
_FLOW_LOG_ROTATION_SIGMA = 0.02  # between keyframes, in radians or log scale
_RELOCALIZATION_VIEW_COUNT = 8
_MAX_RECENT_VIEW_COUNT = 200  # more than the number of views that overlap any one view
_MAX_PASS_PATH_RATIO = 1.3  # the path length over the distance, within one straight pass
_COMPONENT_OFFSET = 10_000j  # separates ground areas whose relative position is unknown


class _PlacedView(NamedTuple):
    view: SlopedView
    ground_from_view: Similarity2D


class IncrementalCounter:
    """Counts tassels from keyframes as they arrive.

    Attributes:
        counter: The deduplicated tassels.
    """

    def __init__(self) -> None:
        self.counter = FieldCounter(CELL_SIZE_IN_TASSELS * _TASSEL_SIZE)
        self._previous: _PlacedView | None = None
        self._views_with_features: deque[tuple[_PlacedView, Features]] = deque(
            maxlen=_RELOCALIZATION_VIEW_COUNT
        )
        self._recent_nadirs: deque[complex] = deque(maxlen=_MAX_RECENT_VIEW_COUNT)
        self._slope_estimator = SlopeEstimator()
        self._gps = GpsAligner()
        self._ground_from_map: Similarity2D | None = None
        self._is_map_calibrated = False  # whether its scale is from GPS, and not from the height
        self._is_off_map = False  # in a component that started without a GPS position

    @property
    def height_offset_m(self) -> float:
        """The height above the canopy from the GPS track minus the stated one, or 0."""
        return self._gps.height_offset_m

    def add(self, view: RectifiedView, features: Features | None) -> None:
        """Place the next keyframe, and update the count."""
        view = self._slope_estimator.project_view(view)
        registered = self._register_view(view, features)
        if registered and not self._has_plausible_scale(view, registered):
            _LOGGER.debug("Odometry scale diverged at view %d", self.counter.view_count)
            registered = None
            self._ground_from_map = None

        previous_from_view = None
        if registered and self._previous:
            previous_from_view = self._previous.ground_from_view.inverse() @ registered
        self._gps.add_view(view, previous_from_view)
        if not (registered or view.pose.lon_lat_deg or len(view.tassels)):
            self._previous = None
            return

        estimate = registered or self._predict_from_gps(view)
        estimate, target = self._fuse_with_gps(view, estimate, is_registered=bool(registered))
        ground_from_view = close_loop(view, estimate, self._find_earlier_tassels(view, estimate))
        if ground_from_view:
            # GPS has drifted since the earlier pass.
            self._align_map(ground_from_view, keeps_rotation=True)
        else:
            ground_from_view = self._correct_drift(view, estimate, target)

        placement = view.placement.apply_transform(ground_from_view)
        observation = view.observation
        self.counter.add(
            observation.boxes_px, placement, is_frame=True, sharpness=observation.sharpness
        )
        self._recent_nadirs.append(ground_from_view.translation)
        self._previous = _PlacedView(view, ground_from_view)
        if features:
            self._views_with_features.appendleft((self._previous, features))

    def _register_view(self, view: SlopedView, features: Features | None) -> Similarity2D | None:
        """Return the transform of `view` from tracking or else from feature matching."""
        if previous := self._previous:
            pair: list[RectifiedView] = [previous.view, view]
            if flow_edge := create_flow_edge(pair, 1):
                edge = refine_flow_edge(pair, flow_edge)
                self._slope_estimator.add_edge(previous.view, view, edge)
                return previous.ground_from_view @ _fuse_edges(edge, flow_edge)
        if not features:
            return None
        for earlier, earlier_features in self._views_with_features:
            match = create_matched_edge([earlier.view, view], 0, 1, (earlier_features, features))
            if match:
                return earlier.ground_from_view @ match.first_from_second
        return None

    def _has_plausible_scale(self, view: RectifiedView, ground_from_view: Similarity2D) -> bool:
        # Before the first tassels, as at take-off, the tassel size and the scale are assumptions.
        if self.counter.count < MIN_FIT_POINT_COUNT:
            return _is_scale_within(view, ground_from_view, _MAX_INITIAL_SCALE_RATIO)
        return _is_scale_within(view, ground_from_view, _MAX_TRACKED_SCALE_RATIO)

    def _predict_from_gps(self, view: RectifiedView) -> Similarity2D:
        """Return a transform for an unregistered `view` from its GPS position.

        Without one, the view starts a new component, at a multiple of _COMPONENT_OFFSET.
        """
        scale = _TASSEL_SIZE / view.tassel_size
        gps_position = self._gps.gps_position
        if self._ground_from_map is None or gps_position is None:
            return Similarity2D(scale, self.counter.view_count * _COMPONENT_OFFSET)

        rotation = 1 + 0j
        if self._previous:
            rotation = self._previous.ground_from_view.scaled_rotation
            previous_heading = compute_heading_rotation(self._previous.view.pose)
            heading = compute_heading_rotation(view.pose)
            if previous_heading and heading:
                rotation *= heading / previous_heading
        position = self._ground_from_map.transform_points(gps_position)
        return Similarity2D(rotation * scale / abs(rotation), position)

    def _fuse_with_gps(
        self, view: RectifiedView, estimate: Similarity2D, *, is_registered: bool
    ) -> tuple[Similarity2D, Similarity2D]:
        """Return the updated `estimate`, and the transform that drift correction should approach.

        Where odometry and GPS disagree, odometry is trusted, because GPS positions can jump.
        """
        if not is_registered:
            self._is_off_map = self._gps.gps_position is None and self._ground_from_map is not None
        map_from_view = self._gps.estimate_map_from_view()
        if not map_from_view:
            return estimate, _normalize_scale(view, estimate)

        target = self._ground_from_map and self._ground_from_map @ map_from_view
        needs_relocalization = self._is_off_map or not is_registered
        if (
            target
            and needs_relocalization
            and _is_scale_within(view, target, _MAX_INITIAL_SCALE_RATIO)
        ):
            self._is_off_map = False
            return target, target

        # Until GPS has measured the scale, a correction toward the stated height could warp it.
        rotations_agree = False
        if target and self._is_map_calibrated:
            log_rotation_error = cmath.log(target.scaled_rotation / estimate.scaled_rotation)
            rotations_agree = abs(log_rotation_error) < _MAX_LOG_ROTATION_ERROR
            max_distance = estimate.scale * view.diagonal + 3 * view.pose.accuracy_m
            if rotations_agree and abs(target.translation - estimate.translation) < max_distance:
                return estimate, target
        self._align_map(estimate, keeps_rotation=rotations_agree)
        return estimate, estimate

    def _align_map(self, ground_from_view: Similarity2D, *, keeps_rotation: bool) -> None:
        """Update the map transform so that GPS agrees with the latest view's `ground_from_view`."""
        map_from_view = self._gps.estimate_map_from_view()
        if not map_from_view:
            return
        if self._ground_from_map and keeps_rotation:
            rotation = self._ground_from_map.scaled_rotation
        else:
            rotation = ground_from_view.scaled_rotation / map_from_view.scaled_rotation
            self._is_map_calibrated = self._gps.is_calibrated
        translation = ground_from_view.translation - rotation * map_from_view.translation
        self._ground_from_map = Similarity2D(rotation, translation)

    def _find_earlier_tassels(
        self, view: RectifiedView, ground_from_view: Similarity2D
    ) -> ComplexPoints:
        """Return the counted tassels around `view`, except those of the current straight pass."""
        nadirs = np.array([ground_from_view.translation, *reversed(self._recent_nadirs)])
        path_lengths = abs(np.diff(nadirs)).cumsum()
        is_straight = path_lengths <= _MAX_PASS_PATH_RATIO * abs(nadirs[1:] - nadirs[0])
        pass_view_count = int(np.append(is_straight, False).argmin())
        tassels = self.counter.find_nearby_tassels(view.placement.apply_transform(ground_from_view))
        is_earlier = tassels["view"] < self.counter.view_count - pass_view_count
        return np.asarray(tassels["point"][is_earlier])

    def _correct_drift(
        self, view: RectifiedView, estimate: Similarity2D, target: Similarity2D
    ) -> Similarity2D:
        """Return `estimate`, moved toward `target` by at most _MAX_CORRECTION_STEP."""
        log_rotation = cmath.log(target.scaled_rotation / estimate.scaled_rotation)
        radius = estimate.scale * view.diagonal / 2
        log_rotation *= min(1, _MAX_CORRECTION_STEP / max(abs(log_rotation) * radius, 1e-9))

        offset = target.translation - estimate.translation
        motion = 0j
        if self._previous:
            motion = estimate.translation - self._previous.ground_from_view.translation
        if motion:  # an along-track correction would stretch the ground, and bias the count
            offset = 1j * motion * (offset / motion).imag
        offset *= min(1, _MAX_CORRECTION_STEP / max(abs(offset), 1e-9))
        return Similarity2D(
            estimate.scaled_rotation * cmath.exp(log_rotation), estimate.translation + offset
        )


def _fuse_edges(edge: PoseGraphEdge, flow_edge: PoseGraphEdge) -> Similarity2D:
    """Return the transform between two keyframes, from `flow_edge` and its refined `edge`.

    Only tassels give the right translation. But they sway more than leaves, and nothing optimizes
    a live track afterward, so optical flow supplies a part of the rotation and the scale.
    """
    transform = edge.first_from_second
    targets, sources = edge.tie_points
    residuals = transform.transform_points(sources) - targets
    # Neighboring plants sway together, so their number hardly reduces the error.
    variance = (0.5 * residuals.std() / sources.std()) ** 2
    log_difference = cmath.log(flow_edge.first_from_second.scaled_rotation / transform[0])
    # A difference beyond both errors is real, as in a climb, where the leaves are farther away.
    flow_variance = max(_FLOW_LOG_ROTATION_SIGMA**2, abs(log_difference) ** 2 - 4 * variance)
    factor = cmath.exp(log_difference * variance / (variance + flow_variance))
    return transform @ Similarity2D(factor, complex(sources.mean()) * (1 - factor))


def _compute_scale_ratio(view: RectifiedView, ground_from_view: Similarity2D) -> float:
    """Return the size of the view's tassels on the ground, over the nominal size."""
    return ground_from_view.scale * view.tassel_size / _TASSEL_SIZE


def _is_scale_within(view: RectifiedView, ground_from_view: Similarity2D, max_ratio: float) -> bool:
    return 1 / max_ratio < _compute_scale_ratio(view, ground_from_view) < max_ratio


def _normalize_scale(view: RectifiedView, ground_from_view: Similarity2D) -> Similarity2D:
    """Rescale a transform to the nominal tassel size, which bounds scale drift without GPS."""
    if _is_scale_within(view, ground_from_view, _MAX_UNCORRECTED_SCALE_RATIO):
        return ground_from_view
    return ground_from_view @ Similarity2D(1 / _compute_scale_ratio(view, ground_from_view))
