"""Baked lighting: the radiance of every surface is computed once, and then looked up per view."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tassel_edge.array_types import Float32Array, Int32Array
from tassel_export.rendering.camera import Camera
from tassel_export.rendering.geometry import Blades, Mesh, get_mesh_points
from tassel_export.rendering.jit import compile_kernel
from tassel_export.rendering.lighting import shade_surfaces
from tassel_export.rendering.materials import apply_materials
from tassel_export.rendering.visibility import GROUND_ID, VisibilityBuffer

GROUND_TEXEL_M = 0.015
_BLADE_TEXELS = 41, 9  # along and across; an odd width puts a texel on the midrib
_SHADOW_GSD_M = 0.003
_OVERHEAD_DISTANCE_M = 1000


@dataclass(frozen=True, slots=True, eq=False)
class BakedLighting:
    """Linear RGB radiance, as seen from above.

    Attributes:
        textures_rgb: For each mesh, (primitive, along, across, 3). A tube is one texel wide.
        ground_rgb: (y, x, 3), with texels of `GROUND_TEXEL_M` from the origin.
    """

    textures_rgb: list[Float32Array]
    ground_rgb: Float32Array


def bake_lighting(
    rng: np.random.Generator,
    meshes: Sequence[Mesh],
    size_m: tuple[float, float],
    canopy_height_m: float,
) -> BakedLighting:
    """Shade `meshes`, and the level ground from the origin to `size_m`, under a random sky."""
    ground_xy_m = np.meshgrid(*(np.arange(0, side_m, GROUND_TEXEL_M) for side_m in size_m))
    texels_m = [_compute_texel_positions(mesh) for mesh in meshes]
    texels_m.append(np.stack([*ground_xy_m, np.zeros_like(ground_xy_m[0])], -1, dtype=np.float32))
    # All texels form one image of a single row.
    positions_m = np.concatenate([texels.reshape(-1, 3) for texels in texels_m])[None]
    starts = np.cumsum([0, *(texels.size // 3 for texels in texels_m[:-1])])

    buffer = VisibilityBuffer.allocate(positions_m.shape[:2])
    first_id = 0
    for mesh, texels, start in zip(meshes, texels_m, starts, strict=False):
        span = np.s_[0, start : start + texels.size // 3]
        primitive_ids = buffer.primitive_ids[span].reshape(texels.shape[:3])
        primitive_ids[:] = first_id + np.arange(len(texels))[:, None, None]
        grid_positions = buffer.grid_positions[span].reshape(texels.shape)
        row_count, column_count = _get_grid_shape(mesh)
        grid_positions[..., 0] = np.linspace(0, row_count - 1, texels.shape[1])[:, None]
        grid_positions[..., 1] = np.linspace(0, column_count - 1, texels.shape[2])
        grid_positions[..., 2] = 0
        buffer.meshes.append((first_id, mesh))
        first_id += len(texels)

    camera = Camera.look_at(
        0,
        distance_m=_OVERHEAD_DISTANCE_M,
        gsd_m=_SHADOW_GSD_M,
        size_hw=positions_m.shape[:2],
        tilt_rad=0,
        roll_rad=0,
    )
    surfaces = apply_materials(rng, buffer, positions_m, camera)
    radiance = shade_surfaces(rng, surfaces, meshes, camera, canopy_height_m, sky_stride=1)
    *textures_rgb, ground_rgb = (
        part.reshape(texels.shape)
        for part, texels in zip(np.split(radiance[0], starts[1:]), texels_m, strict=True)
    )
    return BakedLighting(textures_rgb, ground_rgb)


def _get_grid_shape(mesh: Mesh) -> tuple[int, int]:
    """Return the number of vertices along and across each primitive."""
    shape = get_mesh_points(mesh).shape
    return shape[1], shape[2] if isinstance(mesh, Blades) else 1


def _compute_texel_positions(mesh: Mesh) -> Float32Array:
    if not isinstance(mesh, Blades):
        return mesh.points_m[:, :, None]
    along, across = map(_build_interpolation_matrix, _BLADE_TEXELS, _get_grid_shape(mesh))
    positions_m = np.einsum("ai,bj,nijk->nabk", along, across, mesh.vertices_m, optimize=True)
    return np.ascontiguousarray(positions_m, np.float32)


def _build_interpolation_matrix(texel_count: int, vertex_count: int) -> Float32Array:
    offsets = np.linspace(0, vertex_count - 1, texel_count)[:, None] - np.arange(vertex_count)
    return np.asarray((1 - np.abs(offsets)).clip(min=0), np.float32)


def resolve_radiance(
    buffer: VisibilityBuffer,
    textures_rgb: Sequence[Float32Array],
    texture_indices: Sequence[Int32Array],
    ground_rgb: Float32Array,
) -> Float32Array:
    """Return the linear RGB image of `buffer`, downsampled by two.

    Args:
        buffer: The drawn meshes, which can be subsets of the baked ones.
        textures_rgb: The texture of each mesh in `buffer`.
        texture_indices: For each mesh in `buffer`, the texture index of each primitive.
        ground_rgb: The image of the bare ground, at the size of the result.
    """
    radiance = np.zeros_like(ground_rgb)
    _add_ground(buffer.primitive_ids, ground_rgb, radiance)
    for (first_id, mesh), texture_rgb, indices in zip(
        buffer.meshes, textures_rgb, texture_indices, strict=True
    ):
        row_count, column_count = _get_grid_shape(mesh)
        _add_texture(
            first_id,
            buffer.primitive_ids,
            buffer.grid_positions,
            texture_rgb,
            indices,
            (texture_rgb.shape[1] - 1) / (row_count - 1),
            (texture_rgb.shape[2] - 1) / max(1, column_count - 1),
            radiance,
        )
    return radiance


@compile_kernel
def _add_ground(
    primitive_ids: Int32Array, ground_rgb: Float32Array, radiance: Float32Array
) -> None:
    for y in range(primitive_ids.shape[0]):
        for x in range(primitive_ids.shape[1]):
            if primitive_ids[y, x] == GROUND_ID:
                for channel in range(3):
                    radiance[y // 2, x // 2, channel] += ground_rgb[y // 2, x // 2, channel] / 4


@compile_kernel
def _add_texture(
    first_id: int,
    primitive_ids: Int32Array,
    grid_positions: Float32Array,
    texture_rgb: Float32Array,
    texture_indices: Int32Array,
    texels_per_row: float,
    texels_per_column: float,
    radiance: Float32Array,
) -> None:
    """Add the bilinear sample of each pixel that shows this mesh."""
    last_row, last_column = texture_rgb.shape[1] - 1, texture_rgb.shape[2] - 1
    for y in range(primitive_ids.shape[0]):
        for x in range(primitive_ids.shape[1]):
            primitive = primitive_ids[y, x] - first_id
            if not 0 <= primitive < len(texture_indices):
                continue
            index = texture_indices[primitive]
            along = grid_positions[y, x, 0] * texels_per_row
            across = grid_positions[y, x, 1] * texels_per_column
            row, column = int(along), int(across)
            next_row, next_column = min(row + 1, last_row), min(column + 1, last_column)
            down, right = along - row, across - column
            for channel in range(3):
                upper = texture_rgb[index, row, column, channel] * (1 - right)
                upper += texture_rgb[index, row, next_column, channel] * right
                lower = texture_rgb[index, next_row, column, channel] * (1 - right)
                lower += texture_rgb[index, next_row, next_column, channel] * right
                radiance[y // 2, x // 2, channel] += (upper + down * (lower - upper)) / 4
