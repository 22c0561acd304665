"""Pose-graph optimization: georeferencing connected views by nonlinear least squares.

Each view is projected onto its own plane, whose distance and slope are unknowns, so the planes
follow the canopy. Edges constrain the relative projections to a few centimetres. GPS, heights and
headings are much less accurate, and constrain the absolute position, scale and rotation.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tassel_edge.field.registration.least_squares import Derivative, LinearSystem
from tassel_edge.field.registration.pairwise import PoseGraphEdge, RectifiedView
from tassel_edge.field.registration.pose_priors import COMPASS_SIGMA_RAD, PosePriors
from tassel_edge.geometry.plane_projection import PlaneProjection
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D

# Metres east and north; metres with an unknown origin and rotation; or pixels.
CoordinateSystem = Literal["map", "metres", "pixels"]

_MAX_ITERATION_COUNT = 12
_CONVERGED_STEP = 3e-4
_TRACKED_EDGE_COST_FACTOR = 1e-3
_HEIGHT_OFFSET_SIGMA_M = 5
_SIZE_SIGMA = 0.3  # of the logarithm of a view's tassel size
# The difference between the slopes of two overlapping views, and its growth with their baseline.
_SLOPE_DIFFERENCE_SIGMA = 0.02
_CURVATURE_SIGMA = 0.05
_MAX_INVERSE_DEPTH_CHANGE = 0.5  # from the nadir to a corner; at 1 the corner is on the horizon


@dataclass(frozen=True, slots=True, eq=False)
class ConnectedComponent:
    """Views that edges connect, and the `PlaneProjection` from each to the ground.

    Attributes:
        view_indices: The index of each view among all the views of the survey.
        scaled_rotations: The rotation and scale of each projection.
        nadirs: The translation of each projection.
        slopes: The slope of each projection.
        coordinate_system: The meaning of the ground coordinates.
        position_sigma_m: The standard deviation of absolute positions, if they are georeferenced.
            It excludes the error of the scale.
    """

    view_indices: NDArray[np.intp]
    scaled_rotations: ComplexPoints
    nadirs: ComplexPoints
    slopes: ComplexPoints
    coordinate_system: CoordinateSystem
    position_sigma_m: float = math.nan

    def get_transforms(self) -> dict[int, PlaneProjection]:
        """Return the projection from each rectified view to the ground, by view index."""
        parameters = self.scaled_rotations.tolist(), self.nadirs.tolist(), self.slopes.tolist()
        return dict(zip(self.view_indices.tolist(), map(PlaneProjection, *parameters), strict=True))

    def apply_scale(self, factor: float) -> "ConnectedComponent":
        """Return this component, enlarged by `factor` about the mean of its nadirs."""
        center = self.nadirs.mean()
        return replace(
            self,
            scaled_rotations=factor * self.scaled_rotations,
            nadirs=center + factor * (self.nadirs - center),
        )


def optimize_pose_graph(
    views: list[RectifiedView],
    view_indices: NDArray[np.intp],
    edges: list[PoseGraphEdge],
    gps_positions: ComplexPoints,
) -> ConnectedComponent:
    """Estimate the ground projection of each view of one connected component.

    Args:
        views: All the views of the survey.
        view_indices: The views of this component.
        edges: The edges between them.
        gps_positions: The position of each of `views` in metres, or NaN.
    """
    views = [views[index] for index in view_indices]
    gps_positions = gps_positions[view_indices]
    node_by_view = {int(view_index): node for node, view_index in enumerate(view_indices)}
    node_pairs = [(node_by_view[edge.first], node_by_view[edge.second]) for edge in edges]
    edge_nodes = np.array(node_pairs, int).reshape(-1, 2)

    rotations, nadirs = _initialize_from_spanning_tree(len(views), edge_nodes, edges)
    priors = PosePriors(views, gps_positions, nadirs)
    rotation = priors.estimate_global_rotation(rotations) if priors.has_scale else 1 / views[0].gsd
    rotations = rotations * rotation
    nadirs = nadirs * rotation

    has_gps = np.isfinite(gps_positions)
    slopes = np.zeros_like(nadirs)
    coordinate_system: CoordinateSystem = "metres" if priors.has_scale else "pixels"
    if priors.has_scale and priors.has_heading and has_gps.any():
        coordinate_system = "map"
        offsets = (gps_positions - nadirs)[has_gps]
        nadirs += complex(np.median(offsets.real), np.median(offsets.imag))
        slopes = priors.surface_slopes * abs(rotations) / rotations
    else:
        gps_positions = np.full_like(gps_positions, complex(math.nan, math.nan))

    optimizer = _Optimizer(views, priors, gps_positions, rotations, nadirs, slopes)
    if edges:
        optimizer.optimize_poses(edge_nodes, edges)
    rotations, nadirs, slopes = optimizer.rotations, optimizer.nadirs, optimizer.slopes
    position_sigma_m = math.nan
    if coordinate_system == "map":
        radius_m = nadirs.std() + np.median(abs(rotations)) * views[0].diagonal / 4
        position_sigma_m = priors.estimate_position_sigma_m(radius_m)
    return ConnectedComponent(
        view_indices, rotations, nadirs, slopes, coordinate_system, position_sigma_m
    )


def _initialize_from_spanning_tree(
    node_count: int, edge_nodes: NDArray[np.int_], edges: list[PoseGraphEdge]
) -> tuple[ComplexPoints, ComplexPoints]:
    """Return each view's scaled rotation and nadir in the frame of the first view."""
    costs = [edge.sigma * (_TRACKED_EDGE_COST_FACTOR if edge.is_tracked else 1) for edge in edges]
    graph = sparse.csr_matrix((costs, edge_nodes.T), (node_count, node_count))
    tree = sparse.csgraph.minimum_spanning_tree(graph)
    order, parents = sparse.csgraph.breadth_first_order(tree, 0, directed=False)

    transform_by_nodes = {
        (first, second): edge.first_from_second
        for (first, second), edge in zip(edge_nodes.tolist(), edges, strict=True)
    }
    transforms = [Similarity2D()] * node_count
    for child in order[1:].tolist():
        parent = int(parents[child])
        if (parent, child) in transform_by_nodes:
            parent_from_child = transform_by_nodes[parent, child]
        else:
            parent_from_child = transform_by_nodes[child, parent].inverse()
        transforms[child] = transforms[parent] @ parent_from_child
    rotations, nadirs = np.array(transforms, complex).T
    return rotations, nadirs


class _Optimizer:
    """Gauss-Newton refinement of the projections of connected views.

    The unknowns of a view are the complex logarithm of its scaled rotation (log scale + angle *
    1j), its nadir and its slope. Two more are shared: the offset of the stated heights plus that
    of the headings times 1j, and the logarithm of the tassel size.
    """

    def __init__(
        self,
        views: list[RectifiedView],
        priors: PosePriors,
        gps_positions: ComplexPoints,
        rotations: ComplexPoints,
        nadirs: ComplexPoints,
        slopes: ComplexPoints,
    ) -> None:
        self._priors = priors
        self._gps_positions = gps_positions
        self._surface_slopes = slopes * rotations / abs(rotations)
        self._anchor_rotation = rotations[0]
        self._log_box_sizes = np.log([view.median_box_size for view in views])
        radii = np.array([abs(view.placement.compute_footprint()).max() for view in views])
        self._max_slopes = _MAX_INVERSE_DEPTH_CHANGE / radii
        self.rotations = rotations
        self.nadirs = nadirs
        self.slopes = self._clip_slopes(slopes)

        self._bias = complex(_compute_finite_median(abs(rotations) - priors.heights_m))
        self._log_size = _compute_finite_median(np.log(abs(rotations)) + self._log_box_sizes)
        columns = np.arange(3 * len(views)).reshape(3, -1)
        self._rotation_columns, self._nadir_columns, self._slope_columns = columns
        self._bias_column = columns.size
        self._size_column = columns.size + 1

    def optimize_poses(self, edge_nodes: NDArray[np.int_], edges: list[PoseGraphEdge]) -> None:
        """Update `rotations`, `nadirs` and `slopes` until they converge."""
        points = np.concatenate([edge.constraints.points for edge in edges], axis=1)
        sigmas = np.concatenate([edge.constraints.sigmas for edge in edges])
        first, second = edge_nodes.repeat([len(e.constraints.sigmas) for e in edges], axis=0).T
        baselines = np.array([abs(edge.first_from_second.translation) for edge in edges])
        for _ in range(_MAX_ITERATION_COUNT):
            system = LinearSystem(self._size_column + 1)
            first_points, first_derivatives = self._project_points(first, points[0], 1)
            second_points, second_derivatives = self._project_points(second, points[1], -1)
            residuals = first_points + second_points
            # These are relative to the first view's scale, or a smaller map would reduce the cost.
            scale_derivative = Derivative(self._rotation_columns[first], -residuals)
            system.add_residuals(
                residuals,
                [*first_derivatives, *second_derivatives, scale_derivative],
                sigma=sigmas * abs(self.rotations[first]),
            )
            self._add_slope_priors(system, edge_nodes, baselines)
            self._add_metadata_priors(system)
            self._add_position_priors(system)

            step = system.solve_step()
            self.rotations = self.rotations * np.exp(step[self._rotation_columns])
            self.nadirs = self.nadirs + step[self._nadir_columns]
            self.slopes = self._clip_slopes(self.slopes + step[self._slope_columns])
            self._bias += step[self._bias_column]
            self._log_size += step[self._size_column].real
            if abs(step[self._rotation_columns]).max() < _CONVERGED_STEP:
                break

    def _clip_slopes(self, slopes: ComplexPoints) -> ComplexPoints:
        return np.asarray(slopes / np.maximum(1, abs(slopes) / self._max_slopes))

    def _project_points(
        self, nodes: NDArray[np.int_], points: ComplexPoints, sign: int
    ) -> tuple[ComplexPoints, list[Derivative]]:
        """Return `sign` times the ground position of each point, and the derivatives of that."""
        inverse_depths = 1 - (points * self.slopes[nodes].conj()).real
        offsets = sign * points * self.rotations[nodes] / inverse_depths
        by_depth = offsets / inverse_depths / 2
        return sign * self.nadirs[nodes] + offsets, [
            Derivative(self._rotation_columns[nodes], offsets),
            Derivative(self._nadir_columns[nodes], sign),
            Derivative(self._slope_columns[nodes], by_depth * points.conj(), by_depth * points),
        ]

    def _add_slope_priors(
        self, system: LinearSystem, edge_nodes: NDArray[np.int_], baselines: NDArray[np.float64]
    ) -> None:
        """Keep the slopes near those of the surface model or else near zero, and smooth."""
        directions = self.rotations / abs(self.rotations)
        residuals = self.slopes * directions - self._surface_slopes
        system.add_residuals(
            residuals,
            [Derivative(self._slope_columns, directions)],
            sigma=self._priors.slope_sigmas,
        )
        first, second = edge_nodes.T
        # An error of the tilt distorts a view as a slope does.
        tilt_sigmas_rad = self._priors.tilt_sigmas_rad[edge_nodes].sum(axis=1)
        terrain_sigmas = _SLOPE_DIFFERENCE_SIGMA + _CURVATURE_SIGMA * baselines
        system.add_residuals(
            residuals[first] - residuals[second],
            [
                Derivative(self._slope_columns[first], directions[first]),
                Derivative(self._slope_columns[second], -directions[second]),
            ],
            sigma=np.hypot(terrain_sigmas, tilt_sigmas_rad),
            is_robust=True,
        )

    def _add_metadata_priors(self, system: LinearSystem) -> None:
        """Relate the scales and rotations to the stated heights, headings and tassel sizes."""
        priors = self._priors
        scales = abs(self.rotations)
        # The parts are assigned separately, so that a NaN in one does not propagate to the other.
        residuals = np.empty(len(scales), complex)
        residuals.real = scales - self._bias.real - priors.heights_m
        heading_errors_rad = np.angle(self.rotations) - self._bias.imag - priors.angles_rad
        residuals.imag = (heading_errors_rad + math.pi) % math.tau - math.pi
        system.add_residuals(
            residuals,
            [
                Derivative(self._rotation_columns, (scales + 1) / 2, (scales - 1) / 2),
                Derivative(self._bias_column, -1),
            ],
            sigma=priors.height_sigmas_m,
            imaginary_sigma=priors.heading_sigma_rad,
            is_robust=True,
        )
        system.add_residuals(
            np.array([self._bias]),
            [Derivative(self._bias_column, 1)],
            sigma=_HEIGHT_OFFSET_SIGMA_M,
            imaginary_sigma=COMPASS_SIGMA_RAD,
        )
        # Without heights or GPS, only this bounds the drift of the scale along a pass.
        system.add_residuals(
            np.log(scales) + self._log_box_sizes - self._log_size + 0j,
            [Derivative(self._rotation_columns, 1), Derivative(self._size_column, -1)],
            sigma=_SIZE_SIGMA,
            imaginary_sigma=math.inf,
            is_robust=True,
        )

    def _add_position_priors(self, system: LinearSystem) -> None:
        """Relate the nadirs to the GPS positions, or else fix the first view."""
        residuals = self.nadirs - self._gps_positions
        if np.isfinite(residuals).any():
            system.add_residuals(
                residuals,
                [Derivative(self._nadir_columns, 1)],
                sigma=self._priors.estimate_gps_sigmas_m(residuals),
                is_robust=True,
            )
            return
        rotation_residuals = np.log(self.rotations[:1] / self._anchor_rotation)
        system.add_residuals(rotation_residuals, [Derivative(0, 1)], sigma=0.01)
        system.add_residuals(
            self.nadirs[:1], [Derivative(self._nadir_columns[0], 1)], sigma=abs(self.rotations[0])
        )


def _compute_finite_median(values: NDArray[np.float64]) -> float:
    """Return the median of the finite `values`, or 0 if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if len(finite) else 0
