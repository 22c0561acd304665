"""The two geometric primitives of all plants: blades and tubes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tassel_edge.array_types import Float32Array, Float64Array, Int32Array

NO_TASSEL = -1
_ACROSS_BLADE = np.linspace(-1, 1, 5, dtype=np.float32)


class Curves(NamedTuple):
    """Center lines and their local frames. Each array is (curve, point, 3)."""

    points_m: Float32Array
    sides: Float32Array
    normals: Float32Array


@dataclass(frozen=True, slots=True, eq=False)
class Blades:
    """Leaves, each a grid of vertices."""

    vertices_m: Float32Array  # (blade, along, across, 3)
    albedo_rgb: Float32Array  # (blade, along, 3)
    midrib_contrast: float = 0  # 0 hides the midrib
    spot_fraction: float = 0  # the approximate fraction of the area that has lesions


@dataclass(frozen=True, slots=True, eq=False)
class Tubes:
    """Polylines with a radius at each point. Two equal points make a sphere."""

    points_m: Float32Array  # (tube, point, 3)
    radii_m: Float32Array  # (tube, point); a point of radius 0 is not drawn
    albedo_rgb: Float32Array  # (tube, point, 3)
    tassel_ids: Int32Array  # (tube,) the tassel that each belongs to, or NO_TASSEL


Mesh = Blades | Tubes


def get_mesh_points(mesh: Mesh) -> Float32Array:
    """Return the vertices of blades, or the center lines of tubes, without a copy."""
    return mesh.vertices_m if isinstance(mesh, Blades) else mesh.points_m


def trace_curves(
    origins_m: ArrayLike,
    *,
    azimuth_rad: ArrayLike,
    inclination_rad: ArrayLike,
    length_m: ArrayLike,
    point_count: int,
    bend_rad: ArrayLike = 0,
    bend_exponent: ArrayLike = 1.5,
    sway_rad: ArrayLike = 0,
) -> Curves:
    """Trace one curve from each origin. The other arguments are scalars or per-curve arrays.

    At the fraction s of its length, a curve's angle from the vertical is
    `inclination_rad + bend_rad * s ** bend_exponent`.
    """
    origins = np.asarray(origins_m, np.float32)

    def to_column(values: ArrayLike) -> Float32Array:
        return np.broadcast_to(np.asarray(values, np.float32), len(origins))[:, None]

    fraction = np.linspace(0, 1, point_count, dtype=np.float32)
    polar = to_column(inclination_rad) + to_column(bend_rad) * fraction ** to_column(bend_exponent)
    heading = to_column(azimuth_rad) + to_column(sway_rad) * fraction**2
    sin_polar = np.sin(polar)
    cos_polar = np.cos(polar)
    sin_heading = np.sin(heading)
    cos_heading = np.cos(heading)
    tangents = np.stack([sin_polar * cos_heading, sin_polar * sin_heading, cos_polar], -1)
    sides = np.stack([-sin_heading, cos_heading, np.zeros_like(heading)], -1)
    normals = np.stack([-cos_polar * cos_heading, -cos_polar * sin_heading, sin_polar], -1)
    steps_m = tangents * (to_column(length_m) / (point_count - 1))[..., None]
    steps_m[:, 0] = origins
    return Curves(steps_m.cumsum(axis=1), sides, normals)


def sweep_blades(
    curves: Curves,
    half_widths_m: ArrayLike,
    *,
    twist_rad: ArrayLike = 0,
    fold: ArrayLike = 0.2,
    ripple: ArrayLike = 0,
) -> Float32Array:
    """Return the vertices of a blade along each curve.

    Args:
        half_widths_m: (curve, point).
        twist_rad: (curve, point) rotation about the center line.
        fold: (curve, point) height of the edges above the midrib, in half widths.
        ripple: (curve, point, 2) additional height of the left and right edge, in half widths.
    """
    shape = curves.points_m.shape[:2]
    twist = np.broadcast_to(np.asarray(twist_rad, np.float32), shape)[..., None]
    widths = np.broadcast_to(np.asarray(half_widths_m, np.float32), shape)[..., None]
    cos, sin = widths * np.cos(twist), widths * np.sin(twist)
    sides = curves.sides * cos + curves.normals * sin
    normals = curves.normals * cos - curves.sides * sin
    edge_ripple = np.broadcast_to(np.asarray(ripple, np.float32), (*shape, 2))
    lift = np.asarray(fold, np.float32)[..., None] * np.abs(_ACROSS_BLADE)
    lift = lift + edge_ripple[..., (_ACROSS_BLADE > 0).astype(int)] * _ACROSS_BLADE**2
    vertices_m = sides[:, :, None] * _ACROSS_BLADE[:, None] + normals[:, :, None] * lift[..., None]
    return np.asarray(vertices_m + curves.points_m[:, :, None], np.float32)


def build_tubes(
    points_m: ArrayLike,
    radii_m: ArrayLike,
    albedo_rgb: ArrayLike,
    tassel_ids: ArrayLike = NO_TASSEL,
) -> Tubes:
    """Broadcast each attribute to the shape that `Tubes` documents."""
    points = np.ascontiguousarray(points_m, np.float32)
    return Tubes(
        points,
        np.broadcast_to(radii_m, points.shape[:2]).astype(np.float32, order="C"),
        np.broadcast_to(albedo_rgb, points.shape).astype(np.float32, order="C"),
        np.broadcast_to(tassel_ids, len(points)).astype(np.int32),
    )


def build_spheres(
    centers_m: Float64Array | Float32Array,
    radii_m: Float64Array,
    albedo_rgb: Float64Array,
    tassel_ids: ArrayLike = NO_TASSEL,
) -> Tubes:
    points_m = centers_m[:, None].repeat(2, axis=1)
    return build_tubes(points_m, radii_m[:, None], albedo_rgb[:, None], tassel_ids)
