"""The visibility buffer (the nearest primitive per pixel), and the tassel boxes from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import Float32Array, Int32Array
from tassel_export.rendering.camera import NEAR_PLANE_M, Camera
from tassel_export.rendering.geometry import NO_TASSEL, Blades, Mesh, Tubes
from tassel_export.rendering.rasterizer import rasterize_blades, rasterize_tubes

GROUND_ID = -1


class TasselMasks(NamedTuple):
    """Measurements of each tassel's pixels, indexed by tassel ID."""

    boxes_px: Float32Array  # of the visible pixels; meaningless where there are none
    visible_areas_px: NDArray[np.intp]
    unoccluded_areas_px: NDArray[np.intp]  # with only tassels drawn
    in_frame_fractions: Float32Array  # of the area of its unclipped bounding box
    pixels_xy: NDArray[np.intp]  # (pixel, 2) every visible pixel of a tassel
    pixel_tassel_ids: Int32Array  # (pixel,)


@dataclass(frozen=True, slots=True, eq=False)
class VisibilityBuffer:
    depth_m: Float32Array  # (H, W); infinite on the ground
    primitive_ids: Int32Array  # (H, W)
    grid_positions: Float32Array  # (H, W, 3), see `rasterizer`
    meshes: list[tuple[int, Mesh]]  # each with the ID of its first primitive

    @classmethod
    def allocate(cls, size_hw: tuple[int, int]) -> "VisibilityBuffer":
        return cls(
            np.full(size_hw, 1e9, np.float32),
            np.full(size_hw, GROUND_ID, np.int32),
            np.empty((*size_hw, 3), np.float32),
            [],
        )

    def draw_mesh(self, mesh: Mesh, camera: Camera) -> None:
        first_id = sum(len(drawn.albedo_rgb) for _, drawn in self.meshes)
        targets = first_id, self.depth_m, self.primitive_ids, self.grid_positions
        if isinstance(mesh, Blades):
            rasterize_blades(camera.project_points(mesh.vertices_m), *targets)
        else:
            points = camera.project_points(mesh.points_m)
            depth_m = points[..., 2]
            radii_px = mesh.radii_m * np.float32(camera.focal_px) / depth_m.clip(min=NEAR_PLANE_M)
            rasterize_tubes(points, radii_px * (depth_m > NEAR_PLANE_M), *targets)
        self.meshes.append((first_id, mesh))


def draw_meshes(meshes: Sequence[Mesh], camera: Camera) -> tuple[VisibilityBuffer, TasselMasks]:
    """Rasterize `meshes`, with the tassels first to measure their unoccluded areas."""
    buffer = VisibilityBuffer.allocate(camera.size_hw)
    tassels = [
        mesh for mesh in meshes if isinstance(mesh, Tubes) and (mesh.tassel_ids != NO_TASSEL).any()
    ]
    for tubes in tassels:
        buffer.draw_mesh(tubes, camera)
    tassel_of_primitive = np.concatenate([np.empty(0, int), *(mesh.tassel_ids for mesh in tassels)])
    tassel_count = tassel_of_primitive.max(initial=-1) + 1
    ys, xs = np.nonzero(buffer.primitive_ids != GROUND_ID)
    primitive_ids = buffer.primitive_ids[ys, xs]
    tassel_ids = tassel_of_primitive[primitive_ids]
    for mesh in meshes:
        if mesh not in tassels:
            buffer.draw_mesh(mesh, camera)

    is_visible = buffer.primitive_ids[ys, xs] == primitive_ids
    visible_xy = np.column_stack([xs, ys])[is_visible]
    boxes_px = _compute_bounds(visible_xy, tassel_ids[is_visible], tassel_count)
    boxes_px[:, 2:] += 1
    return buffer, TasselMasks(
        boxes_px,
        np.bincount(tassel_ids[is_visible], minlength=tassel_count),
        np.bincount(tassel_ids, minlength=tassel_count),
        _compute_in_frame_fractions(tassels[:1], camera, tassel_count),
        visible_xy,
        tassel_ids[is_visible],
    )


def _compute_in_frame_fractions(
    branches: list[Tubes], camera: Camera, tassel_count: int
) -> Float32Array:
    fractions = np.zeros(tassel_count, np.float32)
    for tubes in branches:
        tube, point = np.nonzero(tubes.radii_m)
        points_px = camera.project_points(tubes.points_m[tube, point])[:, :2]
        boxes_px = _compute_bounds(points_px, tubes.tassel_ids[tube], tassel_count)
        clipped_boxes_px = boxes_px.clip(0, camera.size_hw[::-1] * 2)
        clipped_wh = clipped_boxes_px[:, 2:] - clipped_boxes_px[:, :2]
        unclipped_wh = boxes_px[:, 2:] - boxes_px[:, :2]
        fractions[:] = (clipped_wh / (unclipped_wh + 1e-3)).prod(axis=1)
    return fractions


def _compute_bounds(
    points_xy: Float32Array | NDArray[np.intp], group_ids: Int32Array, group_count: int
) -> Float32Array:
    """Return the left, top, right and bottom of each group's points."""
    bounds = np.full((4, group_count), 1e6, np.float32)
    bounds[2:] *= -1
    for axis, values in enumerate(points_xy.T.astype(np.float32)):
        np.minimum.at(bounds[axis], group_ids, values)
        np.maximum.at(bounds[2 + axis], group_ids, values)
    return bounds.T
