"""The position, normal and albedo of the visible surface at each pixel."""

import math
from typing import NamedTuple

import numpy as np

from tassel_edge.array_types import Float32Array, Float64Array, Int32Array
from tassel_export.rendering.camera import Camera
from tassel_export.rendering.geometry import Blades
from tassel_export.rendering.jit import compile_kernel
from tassel_export.rendering.sampling import sample_log_uniform
from tassel_export.rendering.variety import sample_leaf_albedo
from tassel_export.rendering.visibility import GROUND_ID, VisibilityBuffer

GROUND = 0
BLADE = 1
TUBE = 2
_NOISE_SIZE = 128  # a power of two
_SOIL_WAVELENGTHS_M = (0.008, 0.025, 0.08, 0.5)
_MIDRIB_ALBEDO_RGB = (0.36, 0.46, 0.22)
_LESION_ALBEDO_RGB = (0.42, 0.37, 0.14)


class Surfaces(NamedTuple):
    """A geometry buffer. Normals are unit vectors, on either side of the surface."""

    positions_m: Float32Array  # (H, W, 3)
    normals: Float32Array  # (H, W, 3)
    albedo_rgb: Float32Array  # (H, W, 3)
    materials: Int32Array  # (H, W) GROUND, BLADE or TUBE


def resolve_surfaces(
    rng: np.random.Generator, buffer: VisibilityBuffer, camera: Camera
) -> Surfaces:
    """Return the geometry buffer, and replace the infinite ground depth in `buffer` in place."""
    positions_m = np.empty((*camera.size_hw, 3), np.float32)
    _unproject_pixels(buffer.depth_m, camera.position_m, camera.axes, camera.focal_px, positions_m)
    return apply_materials(rng, buffer, positions_m, camera)


def apply_materials(
    rng: np.random.Generator, buffer: VisibilityBuffer, positions_m: Float32Array, camera: Camera
) -> Surfaces:
    """Return the geometry buffer of the samples in `buffer`, which lie at `positions_m`."""
    surfaces = Surfaces(
        positions_m,
        np.empty_like(positions_m),
        np.empty_like(positions_m),
        np.full(positions_m.shape[:2], GROUND, np.int32),
    )
    noise = rng.standard_normal((_NOISE_SIZE, _NOISE_SIZE), np.float32)
    soil_hue = np.cumprod([1, rng.uniform(0.55, 0.97), rng.uniform(0.55, 1)])
    _resolve_ground(
        buffer.primitive_ids,
        noise,
        soil_hue * sample_log_uniform(rng, 0.025, 0.45),
        rng.uniform(0.02, 0.22, len(_SOIL_WAVELENGTHS_M)),
        sample_leaf_albedo(rng) * 1.2,
        float(rng.choice([-3, 0.3, 1.5, 9], p=[0.08, 0.17, 0.2, 0.55])),
        surfaces,
    )
    for first_id, mesh in buffer.meshes:
        pixel_arguments = first_id, buffer.primitive_ids, buffer.grid_positions
        if not len(mesh.albedo_rgb):
            continue
        if isinstance(mesh, Blades):
            normals = _compute_vertex_normals(mesh.vertices_m)
            texture_arguments = (
                float(mesh.midrib_contrast),
                rng.uniform(0.07, 0.17),
                float(mesh.spot_fraction),
            )
            _compute_blade_surfaces(
                *pixel_arguments, normals, mesh.albedo_rgb, noise, *texture_arguments, surfaces
            )
        else:
            _resolve_tubes(*pixel_arguments, mesh.albedo_rgb, camera.axes, surfaces)
    return surfaces


@compile_kernel
def _compute_vertex_normals(vertices_m: Float32Array) -> Float32Array:
    normals = np.empty_like(vertices_m)
    blade_count, row_count, column_count, _ = vertices_m.shape
    for blade in range(blade_count):
        grid = vertices_m[blade]
        for row in range(row_count):
            before, after = max(row - 1, 0), min(row + 1, row_count - 1)
            for column in range(column_count):
                left, right = max(column - 1, 0), min(column + 1, column_count - 1)
                ux = grid[after, column, 0] - grid[before, column, 0]
                uy = grid[after, column, 1] - grid[before, column, 1]
                uz = grid[after, column, 2] - grid[before, column, 2]
                vx = grid[row, right, 0] - grid[row, left, 0]
                vy = grid[row, right, 1] - grid[row, left, 1]
                vz = grid[row, right, 2] - grid[row, left, 2]
                x, y, z = uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx
                _store_unit_vector(normals[blade], row, column, x, y, z)
    return normals


@compile_kernel
def _store_unit_vector(
    vectors: Float32Array, row: int, column: int, x: float, y: float, z: float
) -> None:
    scale = 1 / math.sqrt(x * x + y * y + z * z + 1e-30)
    vectors[row, column, 0] = x * scale
    vectors[row, column, 1] = y * scale
    vectors[row, column, 2] = z * scale


@compile_kernel
def _sample_noise(noise: Float32Array, x: float, y: float) -> float:
    """Interpolate the periodic `noise` table bilinearly at (x, y)."""
    column, row = math.floor(x), math.floor(y)
    mask = _NOISE_SIZE - 1
    right, down = x - column, y - row
    upper = noise[row & mask, column & mask] * (1 - right)
    upper += noise[row & mask, (column + 1) & mask] * right
    lower = noise[(row + 1) & mask, column & mask] * (1 - right)
    lower += noise[(row + 1) & mask, (column + 1) & mask] * right
    return float(upper + down * (lower - upper))


@compile_kernel
def _unproject_pixels(
    depth_m: Float32Array,
    camera_m: Float32Array,
    axes: Float32Array,
    focal_px: float,
    positions_m: Float32Array,
) -> None:
    height, width = depth_m.shape
    for y in range(height):
        down = (y + 0.5 - height / 2) / focal_px
        for x in range(width):
            right = (x + 0.5 - width / 2) / focal_px
            ray_z = right * axes[0, 2] + down * axes[1, 2] + axes[2, 2]
            depth_m[y, x] = min(depth_m[y, x], camera_m[2] / max(-ray_z, 0.02) + 0.01)
            for axis in range(3):
                ray = right * axes[0, axis] + down * axes[1, axis] + axes[2, axis]
                positions_m[y, x, axis] = camera_m[axis] + ray * depth_m[y, x]


@compile_kernel
def _resolve_ground(
    primitive_ids: Int32Array,
    noise: Float32Array,
    soil_rgb: Float64Array,
    contrasts: Float64Array,
    turf_rgb: Float64Array,
    turf_threshold: float,
    surfaces: Surfaces,
) -> None:
    """Texture the ground with clods and, where its noise exceeds `turf_threshold`, with turf."""
    positions_m, normals, albedo_rgb, _ = surfaces
    for y in range(primitive_ids.shape[0]):
        for x in range(primitive_ids.shape[1]):
            if primitive_ids[y, x] != GROUND_ID:
                continue
            east_m, north_m = positions_m[y, x, 0], positions_m[y, x, 1]
            log_gain = 0.0
            for octave, wavelength_m in enumerate(_SOIL_WAVELENGTHS_M):
                value = _sample_noise(noise, east_m / wavelength_m, north_m / wavelength_m)
                log_gain += contrasts[octave] * value
            clod = _sample_noise(noise, 50 + north_m / 0.025, east_m / 0.025)
            patch = _sample_noise(noise, 50 + north_m / 0.3, east_m / 0.3)
            is_turf = patch + 1.2 * clod > turf_threshold
            gain = math.exp(log_gain)
            for channel in range(3):
                albedo_rgb[y, x, channel] = gain * (turf_rgb if is_turf else soil_rgb)[channel]
            _store_unit_vector(normals, y, x, 2 * contrasts[1] * clod, log_gain, 1.0)


@compile_kernel
def _interpolate_grid(
    grids: Float32Array, blade: int, along: float, across: float, axis: np.intp
) -> float:
    row = min(int(along), grids.shape[1] - 2)
    column = min(int(across), grids.shape[2] - 2)
    down, right = along - row, across - column
    upper = (
        grids[blade, row, column, axis] * (1 - right) + grids[blade, row, column + 1, axis] * right
    )
    lower = grids[blade, row + 1, column, axis] * (1 - right)
    lower += grids[blade, row + 1, column + 1, axis] * right
    return float(upper + down * (lower - upper))


@compile_kernel
def _compute_blade_surfaces(
    first_id: int,
    primitive_ids: Int32Array,
    grid_positions: Float32Array,
    vertex_normals: Float32Array,
    blade_albedo_rgb: Float32Array,
    noise: Float32Array,
    midrib_contrast: float,
    midrib_width: float,
    spot_fraction: float,
    surfaces: Surfaces,
) -> None:
    _, normals, albedo_rgb, materials = surfaces
    blade_count, row_count, column_count, _ = vertex_normals.shape
    for y in range(primitive_ids.shape[0]):
        for x in range(primitive_ids.shape[1]):
            blade = primitive_ids[y, x] - first_id
            if not 0 <= blade < blade_count:
                continue
            along, across = grid_positions[y, x, 0], grid_positions[y, x, 1]
            _store_unit_vector(
                normals,
                y,
                x,
                _interpolate_grid(vertex_normals, blade, along, across, np.intp(0)),
                _interpolate_grid(vertex_normals, blade, along, across, np.intp(1)),
                _interpolate_grid(vertex_normals, blade, along, across, np.intp(2)),
            )
            to_tip = along / (row_count - 1)
            to_edge = 2 * across / (column_count - 1) - 1
            vein_gain = 1 + 0.08 * _sample_noise(
                noise, 9 * to_edge + 3.3 * blade, 3 * to_tip + blade
            )
            midrib = 1.5 - abs(to_edge) / (midrib_width * (1.1 - 0.7 * to_tip))
            midrib = midrib_contrast * min(1.0, max(0.0, midrib))
            lesion = 0.0
            if spot_fraction > 0:
                lesion = _sample_noise(noise, 4 * to_edge + blade, 40 * to_tip + 7.7 * blade)
                lesion = min(1.0, max(0.0, 2 * (lesion - 1.5 + 6 * spot_fraction)))
            row = min(int(along), row_count - 2)
            for channel in range(3):
                value = blade_albedo_rgb[blade, row, channel] * (1 + row - along)
                value += blade_albedo_rgb[blade, row + 1, channel] * (along - row)
                value *= vein_gain
                value += midrib * (_MIDRIB_ALBEDO_RGB[channel] - value)
                albedo_rgb[y, x, channel] = value + lesion * (_LESION_ALBEDO_RGB[channel] - value)
            materials[y, x] = BLADE


@compile_kernel
def _resolve_tubes(
    first_id: int,
    primitive_ids: Int32Array,
    grid_positions: Float32Array,
    tube_albedo_rgb: Float32Array,
    axes: Float32Array,
    surfaces: Surfaces,
) -> None:
    _, normals, albedo_rgb, materials = surfaces
    for y in range(primitive_ids.shape[0]):
        for x in range(primitive_ids.shape[1]):
            tube = primitive_ids[y, x] - first_id
            if not 0 <= tube < len(tube_albedo_rgb):
                continue
            point = int(grid_positions[y, x, 0] + 0.5)
            right, down = grid_positions[y, x, 1], grid_positions[y, x, 2]
            forward = -math.sqrt(max(0.0, 1 - right * right - down * down))
            for axis in range(3):
                normal = right * axes[0, axis] + down * axes[1, axis] + forward * axes[2, axis]
                normals[y, x, axis] = normal
                albedo_rgb[y, x, axis] = tube_albedo_rgb[tube, point, axis]
            materials[y, x] = TUBE
