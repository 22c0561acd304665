"""A pinhole camera and its footprint on the ground."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import Float32Array, Float64Array

NEAR_PLANE_M = 0.4
_MAX_RANGE = 2.2  # in camera distances; an oblique view would otherwise reach the horizon


@dataclass(frozen=True, slots=True, eq=False)
class Camera:
    position_m: Float32Array
    axes: Float32Array  # rows: the right, down and forward axes, in world coordinates
    focal_px: float
    size_hw: tuple[int, int]
    distance_m: float  # to the look-at point

    @classmethod
    def look_at(
        cls,
        target_height_m: float,
        *,
        distance_m: float,
        gsd_m: float,
        size_hw: tuple[int, int],
        tilt_rad: float,
        roll_rad: float,
    ) -> "Camera":
        """Return a camera aimed at a point above the origin, with a GSD of `gsd_m` at that point.

        A `tilt_rad` of 0 is nadir.
        """
        forward = np.array([0, math.sin(tilt_rad), -math.cos(tilt_rad)])
        level_right = np.array([1.0, 0, 0])
        right = math.cos(roll_rad) * level_right
        right += math.sin(roll_rad) * np.cross(forward, level_right)
        axes = np.array([right, np.cross(forward, right), forward], np.float32)
        position_m = np.array([0, 0, target_height_m]) - distance_m * forward
        return cls(position_m.astype(np.float32), axes, distance_m / gsd_m, size_hw, distance_m)

    @property
    def gsd_m(self) -> float:
        return self.distance_m / self.focal_px

    def project_points(self, points_m: Float32Array | Float64Array) -> Float32Array:
        """Return x_px, y_px and depth_m along the last axis."""
        points_camera = (points_m.reshape(-1, 3) - self.position_m) @ self.axes.T
        px_per_m = self.focal_px / np.maximum(points_camera[:, 2], NEAR_PLANE_M)
        points_camera[:, 0] = points_camera[:, 0] * px_per_m + self.size_hw[1] / 2
        points_camera[:, 1] = points_camera[:, 1] * px_per_m + self.size_hw[0] / 2
        return np.asarray(points_camera.reshape(points_m.shape), np.float32)

    def find_visible_plants(
        self, tops_m: Float64Array, margin_m: float, ground_heights_m: Float64Array | float = 0
    ) -> NDArray[np.bool_]:
        """Return a mask of the plants that can be in view or cast a shadow.

        The z of `tops_m` is relative to `ground_heights_m`.
        """
        is_visible = np.zeros(len(tops_m), bool)
        center_xy = np.array(self.size_hw[::-1]) / 2
        for height_fraction in (1, 0.5, 0):
            points_m = tops_m * [1, 1, height_fraction]
            points_m[:, 2] += ground_heights_m
            projected = self.project_points(points_m)
            depth_m = projected[:, 2]
            margin_px = margin_m * self.focal_px / np.maximum(depth_m, NEAR_PLANE_M)
            is_inside = np.abs(projected[:, :2] - center_xy) < center_xy + margin_px[:, None]
            is_in_range = (depth_m > 1) & (depth_m < _MAX_RANGE * self.distance_m + 3)
            is_visible |= is_inside.all(axis=1) & is_in_range
        return is_visible

    def compute_ground_bounds(self, height_m: float, margin_m: float) -> Float64Array:
        """Return the (min, max) x and y of the view frustum between the ground and `height_m`."""
        height_px, width_px = self.size_hw
        corners = [(x * width_px / 2, y * height_px / 2) for x in (-1, 1) for y in (-1, 1)]
        rays = np.column_stack([np.array(corners) / self.focal_px, np.ones(4)]) @ self.axes
        descent = np.maximum(-rays[:, 2], 1e-3)
        depths_m = np.array([[self.position_m[2] - height_m], [self.position_m[2]]]) / descent
        depths_m = depths_m.clip(0, _MAX_RANGE * self.distance_m + 3)
        points_m = (self.position_m + depths_m[..., None] * rays).reshape(-1, 3)[:, :2]
        return np.array([points_m.min(axis=0) - margin_m, points_m.max(axis=0) + margin_m])
