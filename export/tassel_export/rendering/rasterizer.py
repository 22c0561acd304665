"""Depth-buffered rasterization of blades and tubes. Vertices are (x_px, y_px, depth_m)."""

import math

import numpy as np

from tassel_edge.array_types import Float32Array, Int32Array
from tassel_export.rendering.jit import compile_kernel

# A primitive larger than this crosses the camera's near plane.
_MAX_EXTENT_PX = 600


@compile_kernel
def rasterize_blades(
    vertices: Float32Array,
    first_id: int,
    depth_m: Float32Array,
    primitive_ids: Int32Array,
    grid_positions: Float32Array,
) -> None:
    """Draw (blade, along, across, 3) grids into `depth_m`.

    Where a blade is nearest, `primitive_ids` is set to `first_id` plus its index, and
    `grid_positions` to the fractional vertex indices along and across it. For a shadow map, both
    are empty.
    """
    height, width = depth_m.shape
    has_attributes = len(primitive_ids) > 0
    for blade in range(vertices.shape[0]):
        for row in range(vertices.shape[1] - 1):
            for column in range(vertices.shape[2] - 1):
                # Each quad is two triangles, whose right angles lie at opposite corners.
                for corner in range(2):
                    step = 1 - 2 * corner
                    along, across = row + corner, column + corner
                    x = vertices[blade, along, across, 0]
                    y = vertices[blade, along, across, 1]
                    ux = vertices[blade, along + step, across, 0] - x
                    uy = vertices[blade, along + step, across, 1] - y
                    vx = vertices[blade, along, across + step, 0] - x
                    vy = vertices[blade, along, across + step, 1] - y
                    left = max(0, math.ceil(x + min(0, ux, vx) - 0.5))
                    right = min(width - 1, math.floor(x + max(0, ux, vx) - 0.5))
                    top = max(0, math.ceil(y + min(0, uy, vy) - 0.5))
                    bottom = min(height - 1, math.floor(y + max(0, uy, vy) - 0.5))
                    area = ux * vy - uy * vx
                    if left > right or top > bottom or abs(area) < 1e-6:
                        continue
                    if max(abs(ux), abs(uy), abs(vx), abs(vy)) > _MAX_EXTENT_PX:
                        continue
                    z = vertices[blade, along, across, 2]
                    uz = vertices[blade, along + step, across, 2] - z
                    vz = vertices[blade, along, across + step, 2] - z
                    inverse_area = 1 / area
                    for pixel_y in range(top, bottom + 1):
                        for pixel_x in range(left, right + 1):
                            dx, dy = pixel_x + 0.5 - x, pixel_y + 0.5 - y
                            u = (dx * vy - dy * vx) * inverse_area
                            v = (ux * dy - uy * dx) * inverse_area
                            depth = z + u * uz + v * vz
                            is_inside = (u >= 0) & (v >= 0) & (u + v <= 1.0001)
                            if is_inside & (depth < depth_m[pixel_y, pixel_x]):
                                depth_m[pixel_y, pixel_x] = depth
                                if has_attributes:
                                    primitive_ids[pixel_y, pixel_x] = first_id + blade
                                    grid_positions[pixel_y, pixel_x, 0] = along + step * u
                                    grid_positions[pixel_y, pixel_x, 1] = across + step * v


@compile_kernel
def rasterize_tubes(
    points: Float32Array,
    radii_px: Float32Array,
    first_id: int,
    depth_m: Float32Array,
    primitive_ids: Int32Array,
    grid_positions: Float32Array,
) -> None:
    """Draw each segment of (tube, point, 3) polylines as a capsule. See `rasterize_blades`.

    `grid_positions` is set to the fractional point index, then the pixel's x and y offset from
    the center line, in radii.
    """
    height, width = depth_m.shape
    has_attributes = len(primitive_ids) > 0
    for tube in range(points.shape[0]):
        for start in range(points.shape[1] - 1):
            start_radius, end_radius = radii_px[tube, start], radii_px[tube, start + 1]
            x, y, z = points[tube, start, 0], points[tube, start, 1], points[tube, start, 2]
            ux = points[tube, start + 1, 0] - x
            uy = points[tube, start + 1, 1] - y
            uz = points[tube, start + 1, 2] - z
            max_radius = max(start_radius, end_radius)
            if min(start_radius, end_radius) <= 0 or max(abs(ux), abs(uy)) > _MAX_EXTENT_PX:
                continue
            left = max(0, math.ceil(x + min(0, ux) - max_radius - 0.5))
            right = min(width - 1, math.floor(x + max(0, ux) + max_radius - 0.5))
            top = max(0, math.ceil(y + min(0, uy) - max_radius - 0.5))
            bottom = min(height - 1, math.floor(y + max(0, uy) + max_radius - 0.5))
            inverse_length_squared = 1 / (ux * ux + uy * uy + 1e-6)
            for pixel_y in range(top, bottom + 1):
                for pixel_x in range(left, right + 1):
                    dx, dy = pixel_x + 0.5 - x, pixel_y + 0.5 - y
                    u = min(1.0, max(0.0, (dx * ux + dy * uy) * inverse_length_squared))
                    radius = start_radius + u * (end_radius - start_radius)
                    dx, dy = dx - u * ux, dy - u * uy
                    depth = z + u * uz
                    if dx * dx + dy * dy < radius * radius and depth < depth_m[pixel_y, pixel_x]:
                        depth_m[pixel_y, pixel_x] = depth
                        if has_attributes:
                            primitive_ids[pixel_y, pixel_x] = first_id + tube
                            grid_positions[pixel_y, pixel_x, 0] = start + u
                            grid_positions[pixel_y, pixel_x, 1] = dx / radius
                            grid_positions[pixel_y, pixel_x, 2] = dy / radius


NO_PRIMITIVE_IDS: Int32Array = np.empty((0, 0), np.int32)
NO_GRID_POSITIONS: Float32Array = np.empty((0, 0, 3), np.float32)
