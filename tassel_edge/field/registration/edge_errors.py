"""Measuring how much each edge contradicts the optimized pose graph, or GPS."""

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_edge.field.registration.pairwise import PoseGraphEdge, RectifiedView
from tassel_edge.field.registration.pose_graph import ConnectedComponent
from tassel_edge.geometry.plane_projection import PlaneProjection
from tassel_edge.geometry.similarity import ComplexPoints


def compute_tie_residuals(
    edge: PoseGraphEdge, transforms: dict[int, PlaneProjection]
) -> ComplexPoints:
    """Return the offset between the two projections of each tie point, in the first view's unit."""
    from_first = transforms[edge.first].transform_points(edge.tie_points[0])
    from_second = transforms[edge.second].transform_points(edge.tie_points[1])
    return np.asarray((from_first - from_second) / transforms[edge.first].scale)


def compute_edge_errors(
    views: list[RectifiedView],
    component: ConnectedComponent,
    edges: list[PoseGraphEdge],
    gps_positions: ComplexPoints,
) -> Float64Array:
    """Return each edge's residual over its tolerance. A match to the wrong row exceeds 1."""
    transforms = component.get_transforms()
    first_views = [views[edge.first] for edge in edges]
    baselines = np.array([edge.first_from_second.translation for edge in edges], complex)
    tolerances = 2 * np.array([edge.sigma for edge in edges]) + 0.03 * abs(baselines)
    residuals = np.array([abs(compute_tie_residuals(edge, transforms).mean()) for edge in edges])
    errors = residuals / (tolerances + 1.5 * np.array([view.tassel_size for view in first_views]))

    if edges and component.coordinate_system == "map":
        first_transforms = [transforms[edge.first] for edge in edges]
        heights_m = np.array([transform.scale for transform in first_transforms])
        baselines_m = np.array(
            [
                transform.transform_points(baseline) - transform.nadir
                for transform, baseline in zip(first_transforms, baselines.tolist(), strict=True)
            ]
        )
        gps_baselines_m = np.array(
            [gps_positions[e.second] - gps_positions[e.first] for e in edges]
        )
        gps_tolerances_m = 3 * np.array(
            [
                views[edge.first].pose.accuracy_m + views[edge.second].pose.accuracy_m
                for edge in edges
            ]
        )
        is_long = np.isfinite(gps_baselines_m) & (abs(baselines_m) > gps_tolerances_m)
        scale = _estimate_median_scale(
            (gps_baselines_m[is_long] / baselines_m[is_long]).real,
            (first_views[0].pose.height_m or heights_m[0]) / heights_m[0],
        )
        tolerances += [
            0.03 if view.pose.attitude and view.pose.lens else 0.15 for view in first_views
        ]
        residuals_m = abs(scale * baselines_m - gps_baselines_m)
        errors = np.fmax(
            errors, residuals_m / (abs(scale) * heights_m * tolerances + gps_tolerances_m)
        )
    return np.where([edge.is_tracked for edge in edges], 0, errors)


def _estimate_median_scale(ratios: Float64Array, stated_ratio: float) -> float:
    """Return the median of the `ratios` of GPS baselines to those of the graph, or 1 without any.

    A small graph absorbs a wrong edge into its scale, and a median does not. `stated_ratio`, that
    of the stated height, decides between two middle values.
    """
    if not len(ratios):
        return 1
    return float(np.median(ratios if len(ratios) % 2 else np.append(ratios, stated_ratio)))
