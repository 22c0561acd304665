"""Sun and sky light, with a shadow map for each direction."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tassel_edge.array_types import Float32Array, Float64Array
from tassel_export.rendering import rasterizer
from tassel_export.rendering.camera import Camera
from tassel_export.rendering.geometry import Blades, Mesh, get_mesh_points
from tassel_export.rendering.jit import compile_kernel
from tassel_export.rendering.materials import BLADE, TUBE, Surfaces
from tassel_export.rendering.sampling import sample_log_uniform

_SKY_LIGHT_COUNT = 8
_MAX_SHADOW_MAP_SIZE = 2048
_LEAF_TRANSMISSION_RGB = (1.25, 1.25, 0.35)  # relative to the albedo
_SCATTERED_RGB = (0.8, 1.0, 0.55)  # the color of light transmitted by leaves


class _LeafOptics(NamedTuple):
    """The reflectance and transmittance parameters of a scene's leaves."""

    gloss: float
    shininess: float
    translucency: float
    canopy_height_m: float


class _Light(NamedTuple):
    direction: Float64Array  # towards the light
    color_rgb: Float64Array
    map_from_world: Float64Array  # (4, 3), to the shadow map's column, row and depth
    shadow_map: Float32Array
    cell_m: float


def shade_surfaces(
    rng: np.random.Generator,
    surfaces: Surfaces,
    meshes: Sequence[Mesh],
    camera: Camera,
    canopy_height_m: float,
    *,
    sky_stride: int = 2,
) -> Float32Array:
    """Return each pixel's linear RGB radiance, under a random sky.

    The sky directions are divided among the pixels of each square of side `sky_stride` (1 or 2),
    so the image must be downsampled by that factor.
    """
    optics = _LeafOptics(
        gloss=sample_log_uniform(rng, 0.03, 0.33),
        shininess=rng.uniform(8, 50),
        translucency=rng.uniform(0.35, 1.1),
        canopy_height_m=canopy_height_m,
    )
    sun_strength = rng.choice([0, rng.uniform(0.2, 1), rng.uniform(1, 7)], p=[0.3, 0.2, 0.5])
    receivers_m = surfaces.positions_m[::16, ::16].reshape(-1, 3)
    radiance = np.zeros_like(surfaces.albedo_rgb)

    sky_rgb = np.array([0.85, 1, 1.25] if sun_strength > 1 else [1, 1, 1.03])
    sky_rgb *= sky_stride**2 / _SKY_LIGHT_COUNT
    sky_casters = [_decimate_blades(mesh, 4) for mesh in meshes if isinstance(mesh, Blades)]
    first_azimuth_rad = rng.uniform(0, math.tau)
    for index in range(_SKY_LIGHT_COUNT):
        # Stratified in proportion to the light that level ground receives.
        elevation_rad = math.asin(
            math.sqrt(0.12 + 0.88 * (index + rng.random()) / _SKY_LIGHT_COUNT)
        )
        direction = _to_direction(elevation_rad, first_azimuth_rad + 2.4 * index)
        light = _build_light(direction, sky_rgb, sky_casters, receivers_m, 8 * camera.gsd_m)
        first_xy = index % sky_stride, index // sky_stride % sky_stride
        _add_light(surfaces, light, optics, camera.position_m, *first_xy, sky_stride, radiance)
    if sun_strength:
        direction = _to_direction(math.radians(rng.uniform(18, 80)), rng.uniform(0, math.tau))
        sun_rgb = sun_strength * np.array([1.06, 1, 0.88]) ** rng.uniform(0.5, 2.5)
        casters = [
            _decimate_blades(mesh, 2) if isinstance(mesh, Blades) else mesh for mesh in meshes
        ]
        light = _build_light(direction, sun_rgb, casters, receivers_m, 2.5 * camera.gsd_m)
        _add_light(surfaces, light, optics, camera.position_m, 0, 0, 1, radiance)

    scattering = sample_log_uniform(rng, 0.02, 0.25) * (1 + 0.4 * sun_strength)
    # Approximates the shadows of the lower leaves, which are not modeled.
    extinction_per_m = rng.uniform(0, 1.5) * min(1, canopy_height_m / 1.5)
    _add_canopy_light(surfaces, scattering, extinction_per_m, canopy_height_m, radiance)
    return radiance


def _to_direction(elevation_rad: float, azimuth_rad: float) -> Float64Array:
    horizontal = math.cos(elevation_rad) * np.array([math.cos(azimuth_rad), math.sin(azimuth_rad)])
    return np.append(horizontal, math.sin(elevation_rad))


def _decimate_blades(blades: Blades, step: int) -> Blades:
    row_count = blades.vertices_m.shape[1]
    rows = np.linspace(0, row_count - 1, max(3, row_count // step + 1)).round().astype(int)
    return Blades(np.ascontiguousarray(blades.vertices_m[:, rows, ::2]), blades.albedo_rgb)


def _build_light(
    direction: Float64Array,
    color_rgb: Float64Array,
    casters: Sequence[Mesh],
    receivers_m: Float32Array,
    min_cell_m: float,
) -> _Light:
    """Render the casters' depth along `direction`, over the area that `receivers_m` covers."""
    first_axis = np.cross(direction, [0.3, 0.95, 0.01])
    first_axis /= np.linalg.norm(first_axis)
    axes = np.column_stack([first_axis, np.cross(direction, first_axis), -direction])
    low_m, high_m = np.percentile(receivers_m @ axes[:, :2], [0.5, 99.5], axis=0)
    extent_m = high_m - low_m + 0.4
    cell_m = max(min_cell_m, float(extent_m.max()) / _MAX_SHADOW_MAP_SIZE)
    linear = (axes / [cell_m, cell_m, 1]).astype(np.float32)
    offset = np.append((0.2 - low_m) / cell_m, 0).astype(np.float32)
    shadow_map = np.full((extent_m[::-1] / cell_m).astype(int) + 1, 1e9, np.float32)
    targets = 0, shadow_map, rasterizer.NO_PRIMITIVE_IDS, rasterizer.NO_GRID_POSITIONS
    for mesh in casters:
        points_m = get_mesh_points(mesh)
        points = (points_m.reshape(-1, 3) @ linear + offset).reshape(points_m.shape)
        if isinstance(mesh, Blades):
            rasterizer.rasterize_blades(points, *targets)
        else:
            rasterizer.rasterize_tubes(points, mesh.radii_m / np.float32(cell_m), *targets)
    return _Light(
        direction, color_rgb, np.vstack([linear, offset]).astype(float), shadow_map, cell_m
    )


@compile_kernel
def _compute_lit_fraction(
    light: _Light, x_m: float, y_m: float, z_m: float, penumbra_cells: float, seed: int
) -> float:
    """Average two jittered samples of the shadow map."""
    matrix, shadow_map = light.map_from_world, light.shadow_map
    column = x_m * matrix[0, 0] + y_m * matrix[1, 0] + z_m * matrix[2, 0] + matrix[3, 0]
    row = x_m * matrix[0, 1] + y_m * matrix[1, 1] + z_m * matrix[2, 1] + matrix[3, 1]
    depth_m = x_m * matrix[0, 2] + y_m * matrix[1, 2] + z_m * matrix[2, 2]
    bias_m = 0.015 + 2.5 * light.cell_m
    bits = (seed * 2654435761 ^ seed >> 7) * 2246822519 >> 13
    dx = ((bits & 255) / 255 - 0.5) * penumbra_cells
    dy = ((bits >> 8 & 255) / 255 - 0.5) * penumbra_cells
    fraction = 0.0
    for sign in (-1, 1):
        sample_row = min(shadow_map.shape[0] - 1, max(0, int(row + sign * dy)))
        sample_column = min(shadow_map.shape[1] - 1, max(0, int(column + sign * dx)))
        fraction += 0.5 * (shadow_map[sample_row, sample_column] > depth_m - bias_m)
    return fraction


@compile_kernel
def _add_light(
    surfaces: Surfaces,
    light: _Light,
    optics: _LeafOptics,
    camera_m: Float32Array,
    first_x: int,
    first_y: int,
    step: int,
    radiance: Float32Array,
) -> None:
    """Add diffuse, transmitted and specular light to every `step`th pixel of both axes."""
    positions_m, normals, albedo_rgb, materials = surfaces
    height, width = materials.shape
    light_x, light_y, light_z = light.direction[0], light.direction[1], light.direction[2]
    color_rgb = light.color_rgb
    for y in range(first_y, height, step):
        for x in range(first_x, width, step):
            x_m, y_m, z_m = positions_m[y, x, 0], positions_m[y, x, 1], positions_m[y, x, 2]
            penumbra_cells = 2 + 4 * min(2.0, max(0.0, optics.canopy_height_m - z_m))
            lit = _compute_lit_fraction(light, x_m, y_m, z_m, penumbra_cells, y * width + x)
            if lit == 0:
                continue
            view_x, view_y, view_z = camera_m[0] - x_m, camera_m[1] - y_m, camera_m[2] - z_m
            normal_x, normal_y, normal_z = normals[y, x, 0], normals[y, x, 1], normals[y, x, 2]
            if normal_x * view_x + normal_y * view_y + normal_z * view_z < 0:
                normal_x, normal_y, normal_z = -normal_x, -normal_y, -normal_z
            cosine = normal_x * light_x + normal_y * light_y + normal_z * light_z

            specular = 0.0
            is_blade = materials[y, x] == BLADE
            if is_blade and cosine > 0:  # Blinn-Phong, with a Fresnel term
                scale = 1 / math.sqrt(view_x**2 + view_y**2 + view_z**2)
                half_x = light_x + view_x * scale
                half_y = light_y + view_y * scale
                half_z = light_z + view_z * scale
                length = math.sqrt(half_x**2 + half_y**2 + half_z**2) + 1e-9
                alignment = (normal_x * half_x + normal_y * half_y + normal_z * half_z) / length
                if alignment > 0.7:
                    lobe = math.exp(optics.shininess * (alignment - 1)) * optics.shininess / 20
                    fresnel = 1 + 12 * (1 - length / 2) ** 3
                    specular = optics.gloss * lobe * fresnel * min(1.0, 4 * cosine)
            if materials[y, x] == TUBE:  # spikelets scatter light around a branch
                cosine = 0.1 + 0.85 * max(cosine, -0.25 * cosine)
            for channel in range(3):
                diffuse = max(cosine, 0.0)
                if is_blade and cosine < 0:
                    diffuse = -cosine * optics.translucency * _LEAF_TRANSMISSION_RGB[channel]
                reflected = albedo_rgb[y, x, channel] * diffuse + specular
                radiance[y, x, channel] += lit * color_rgb[channel] * reflected


@compile_kernel
def _add_canopy_light(
    surfaces: Surfaces,
    scattering: float,
    extinction_per_m: float,
    canopy_height_m: float,
    radiance: Float32Array,
) -> None:
    """Add light scattered within the canopy, then attenuate all light with depth in it."""
    positions_m, _, albedo_rgb, materials = surfaces
    for y in range(materials.shape[0]):
        for x in range(materials.shape[1]):
            depth_m = max(0.0, canopy_height_m - positions_m[y, x, 2])
            ambient = scattering / (1 + depth_m)
            gain = 1 / (1 + (extinction_per_m * depth_m) ** 2)
            for channel in range(3):
                scattered = ambient * _SCATTERED_RGB[channel] * albedo_rgb[y, x, channel]
                radiance[y, x, channel] = gain * (radiance[y, x, channel] + scattered)
