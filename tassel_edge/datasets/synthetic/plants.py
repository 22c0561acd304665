"""Drawing leaves and tassels. `unit_px` is the size of a tassel on the canvas."""

import math

import numpy as np
from numpy.typing import ArrayLike

from tassel_edge.array_types import Float64Array
from tassel_edge.datasets.synthetic.canvas import Canvas, compute_ribbons
from tassel_edge.datasets.synthetic.style import RenderStyle

CENTERLINE_POINT_COUNT = 9
LEAF_WIDTH_PROFILE = np.array([0.45, 0.75, 0.95, 1, 1, 0.9, 0.7, 0.42, 0.04])  # from base to tip
_SKY_BGR = 225, 228, 210
_MIDRIB_BGR = 180, 228, 210
_SENESCENT_BGR = 105, 180, 195
_SEGMENT_FRACTIONS = np.linspace(0, 1, CENTERLINE_POINT_COUNT - 1)  # from base to tip


def sample_colors(
    rng: np.random.Generator, base_bgr: ArrayLike, count: int, brightness_sigma: float
) -> Float64Array:
    """Return (count, 3) colors with log-normal brightness and hue variation around `base_bgr`."""
    gains = np.exp(rng.normal(0, brightness_sigma, (count, 1)) + rng.normal(0, 0.04, (count, 3)))
    return np.asarray(gains * base_bgr, float)


def paint_leaves(
    canvas: Canvas,
    style: RenderStyle,
    unit_px: float,
    centerlines: Float64Array,
    shadow_offset_xy: Float64Array,
) -> None:
    """Paint a two-tone blade, a specular highlight and a midrib along each of `centerlines`."""
    rng = canvas.rng
    count = len(centerlines)
    lengths_px = np.linalg.norm(np.diff(centerlines, axis=1), axis=-1).sum(axis=1, keepdims=True)
    half_widths_px = (
        lengths_px * style.leaf_width * rng.uniform(0.65, 1.35, (count, 1)) * LEAF_WIDTH_PROFILE
    )
    left_px, right_px = half_widths_px * rng.uniform(0.7, 1.3, (2, *half_widths_px.shape))
    blades = compute_ribbons(centerlines, left_px, right_px)
    canvas.draw_shadows(blades + shadow_offset_xy, style.shadow)

    leaf_bgr = sample_colors(rng, style.leaf_bgr, count, 0.16)
    senescence = (rng.random((count, 1)) < style.senescent_fraction) * rng.random((count, 1))
    leaf_bgr += senescence * (_SENESCENT_BGR - leaf_bgr)
    is_specular = rng.random((count, 1)) < style.specular_fraction
    reflectance = is_specular * rng.uniform(0.1, 0.7, (count, 1))
    highlight_offsets = np.linspace(0, 1, CENTERLINE_POINT_COUNT) - rng.random((count, 1))
    highlight_falloff = np.abs(highlight_offsets) * rng.uniform(2, 9, (count, 1))
    highlight_px = left_px * np.clip(1.6 - highlight_falloff, 0, 1)
    midrib_px = np.maximum(0.005 * unit_px, half_widths_px * rng.uniform(0.06, 0.16))

    polygon_layers = [
        blades,
        compute_ribbons(centerlines, left_px, 0),
        compute_ribbons(centerlines, highlight_px, 0),
        compute_ribbons(centerlines, midrib_px, 0),
    ]
    color_layers = [
        leaf_bgr * rng.uniform(0.7, 0.95, (count, 1)),
        leaf_bgr + 0.3 * reflectance * (_SKY_BGR - leaf_bgr),
        leaf_bgr + reflectance * (_SKY_BGR - leaf_bgr),
        leaf_bgr + style.midrib_contrast * (_MIDRIB_BGR - leaf_bgr),
    ]
    # The layers are interleaved, so that each leaf is complete before the next one occludes it.
    canvas.fill_polygons(
        np.stack(polygon_layers, axis=1).reshape(-1, 2 * CENTERLINE_POINT_COUNT, 2),
        np.stack(color_layers, axis=1).reshape(-1, 3),
    )


def paint_tassels(
    canvas: Canvas,
    style: RenderStyle,
    unit_px: float,
    centers_xy: Float64Array,
    lean_azimuth_rad: float,
) -> Float64Array:
    """Paint a tassel at each of `centers_xy`, and return the (n, 4) bounding boxes.

    `lean_azimuth_rad` is the mean direction, on the canvas, in which the tassels lean.
    """
    rng = canvas.rng
    centerline_arrays = [np.empty((0, CENTERLINE_POINT_COUNT, 2))]
    branch_counts = []
    boxes_px = np.empty((len(centers_xy), 4))
    for index, center_xy in enumerate(centers_xy):
        azimuth_rad = lean_azimuth_rad + rng.normal(0, 1.6 - 1.4 * style.lean)
        branches = _sample_tassel_centerlines(rng, style, azimuth_rad)
        min_xy = branches.min(axis=(0, 1))
        max_xy = branches.max(axis=(0, 1))
        extent_xy = max_xy - min_xy + style.branch_width
        size_px = unit_px * math.exp(style.log_size_sigma * min(max(rng.normal(), -2), 2))
        scale = min(size_px / math.sqrt(extent_xy.prod()), 1.6 * size_px / extent_xy.max())
        centerline_arrays.append(center_xy + (branches - (min_xy + max_xy) / 2) * scale)
        branch_counts.append(len(branches))
        half_size_xy = 0.5 * (extent_xy * scale)
        boxes_px[index, :2] = center_xy - half_size_xy
        boxes_px[index, 2:] = center_xy + half_size_xy

    centerlines = np.concatenate(centerline_arrays)
    half_widths_px = (
        style.branch_width * unit_px / 2 * rng.uniform(0.35, 1.15, centerlines.shape[:2])
    )
    polygons = compute_ribbons(centerlines, half_widths_px, half_widths_px)
    tassel_bgr = sample_colors(rng, style.tassel_bgr, len(centers_xy), 0.09)
    branch_bgr = tassel_bgr.repeat(branch_counts, axis=0)
    shadow_offset_xy = rng.normal(0, 0.05 * unit_px, 2)
    canvas.draw_shadows(polygons + shadow_offset_xy, rng.uniform(0.2, 0.8) * style.shadow)
    colors_bgr = sample_colors(rng, branch_bgr, len(polygons), 0.05 + 0.15 * style.shadow)
    canvas.fill_polygons(polygons, colors_bgr)
    return boxes_px


def _sample_tassel_centerlines(
    rng: np.random.Generator, style: RenderStyle, lean_azimuth_rad: float
) -> Float64Array:
    """Return the (n, points, 2) projected centerlines of a central spike and lateral branches."""
    count = max(3, round(style.branch_count * rng.uniform(0.55, 1.3)))
    base_azimuths_rad = (np.arange(count) + rng.normal(0, 0.5, count)) * math.tau / count
    base_azimuths_rad += rng.uniform(0, math.tau)
    azimuths_rad = base_azimuths_rad[:, None] + rng.normal(0, 0.3, (count, 1)) * _SEGMENT_FRACTIONS
    base_angles_rad = (
        style.branch_angle_rad * rng.uniform(0.7, 1.2) * rng.uniform(0.6, 1.4, (count, 1))
    )
    bends_rad = style.branch_bend_rad * rng.uniform(0, 1.5, (count, 1))
    polar_angles_rad = base_angles_rad + bends_rad * _SEGMENT_FRACTIONS
    lengths = rng.uniform(0.45, 0.85, (count, 1, 1))
    base_heights = rng.uniform(0, 0.3, (count, 1, 1))
    # Branch 0 is the central spike.
    polar_angles_rad[0] *= 0.15
    lengths[0] = rng.uniform(0.7, 1)
    base_heights[0] = 0.25

    radii = np.sin(polar_angles_rad)
    directions = np.stack(
        [radii * np.cos(azimuths_rad), radii * np.sin(azimuths_rad), np.cos(polar_angles_rad)], -1
    )
    segments = directions * lengths / len(_SEGMENT_FRACTIONS)
    points_xyz = np.concatenate([base_heights * [0, 0, 1], segments], axis=1).cumsum(axis=1)

    tilt_rad = min(1, style.lean * rng.uniform(0.5, 1.5)) * 1.35
    projection = np.array([[math.cos(tilt_rad), 0], [0, 1], [math.sin(tilt_rad), 0]])
    cos, sin = math.cos(lean_azimuth_rad), math.sin(lean_azimuth_rad)
    return np.asarray(points_xyz @ projection @ [[cos, sin], [-sin, cos]])
