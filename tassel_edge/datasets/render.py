"""A fast 2D renderer of nadir maize images with exact boxes, for tests, checks and benchmarks."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tassel_edge.array_types import Float32Array, Float64Array, UInt8Array
from tassel_edge.datasets.synthetic.canvas import Canvas, compute_arcs, compute_ribbons
from tassel_edge.datasets.synthetic.plants import (
    CENTERLINE_POINT_COUNT,
    LEAF_WIDTH_PROFILE,
    paint_leaves,
    paint_tassels,
    sample_colors,
)
from tassel_edge.datasets.synthetic.style import RenderStyle

_ROW_SPACING = 4.4  # in tassel sizes
_PLANT_SPACING = 1.35  # in tassel sizes
_MIN_CANVAS_TASSEL_PX = 46  # smaller tassels are supersampled, so that branches stay thin
_LEAF_LAYER_LENGTH_FACTORS = 1.15, 1.1, 0.9, 0.55  # from the bottom layer to the top layer
_LEAVES_PER_LAYER = 3


@dataclass(frozen=True, slots=True, eq=False)
class RenderedField:
    """A rendered image and its ground truth.

    Attributes:
        image_bgr: The (height, width, 3) image.
        boxes_px: The (n, 4) left, top, right and bottom of each tassel, clipped to the image.
    """

    image_bgr: UInt8Array
    boxes_px: Float32Array


def render_field(
    seed: int = 0,
    *,
    size_hw: tuple[int, int] = (768, 1024),
    tassel_px: float = 48,
    tasselled: float = 0.9,
    tassels_at_px: ArrayLike | None = None,
    style: RenderStyle | None = None,
) -> RenderedField:
    """Render a nadir view of maize rows. The same arguments give the same image.

    Args:
        seed: The seed of the random number generator.
        size_hw: The height and width of the image.
        tassel_px: The median tassel size, as the square root of the box area.
        tasselled: The fraction of plants that have a tassel.
        tassels_at_px: The (x, y) center of every tassel, which overrides `tasselled`. Changing
            the coordinates changes nothing else in the image.
        style: The colors and plant shapes. The default is `RenderStyle()`.
    """
    style = style or RenderStyle()
    rng = np.random.default_rng(seed)
    supersampling = math.ceil(_MIN_CANVAS_TASSEL_PX / tassel_px)
    unit_px = tassel_px * supersampling
    canvas = Canvas(rng, (size_hw[0] * supersampling, size_hw[1] * supersampling), style.soil_bgr)

    _paint_ground(canvas, style, unit_px)
    plants_xy = _sample_plant_positions(canvas, unit_px * style.spacing)
    _paint_canopy(canvas, style, unit_px, plants_xy)
    if tassels_at_px is None:
        has_tassel = rng.random(len(plants_xy)) < tasselled
        centers_xy = _exclude_border_points(canvas, plants_xy[has_tassel], 0.25 * unit_px)
    else:
        centers_xy = np.reshape(tassels_at_px, (-1, 2)).astype(float) * supersampling
    boxes_canvas_px = paint_tassels(canvas, style, unit_px, centers_xy, rng.uniform(0, math.tau))
    canvas.apply_brightness_noise([unit_px * 3, unit_px / 16], 0.07)

    image_bgr = canvas.blur_and_resize(size_hw, style.blur * unit_px)
    boxes_px = (boxes_canvas_px / supersampling).clip(0, size_hw[::-1] * 2)
    return RenderedField(image_bgr, boxes_px.astype(np.float32))


def _exclude_border_points(
    canvas: Canvas, points_xy: Float64Array, margin_px: float
) -> Float64Array:
    """Drop points within `margin_px` of the border, where a tassel's label would be ambiguous."""
    distances_px = np.minimum(points_xy, canvas.size_hw[::-1] - points_xy).min(axis=1)
    return np.asarray(points_xy[distances_px > margin_px])


def _paint_ground(canvas: Canvas, style: RenderStyle, unit_px: float) -> None:
    """Paint the soil texture, crop residue and weeds."""
    rng = canvas.rng
    area = math.prod(canvas.size_hw) / unit_px**2
    canvas.apply_brightness_noise([unit_px * 2, unit_px / 3, unit_px / 12], 0.1)

    def sample_clusters(point_count: float, cluster_size: int, sigma: float) -> Float64Array:
        centers_xy = canvas.sample_points(point_count / cluster_size).repeat(cluster_size, axis=0)
        return centers_xy + rng.normal(0, sigma * unit_px, centers_xy.shape)

    def paint_blades(
        roots_xy: Float64Array,
        length: float,
        bend_sigma_rad: float,
        half_widths: ArrayLike,
        color_bgr: ArrayLike,
    ) -> None:
        count = len(roots_xy)
        lengths_px = length * unit_px * rng.uniform(0.3, 1.6, count)
        bends_rad = rng.normal(0, bend_sigma_rad, count)
        headings_rad = rng.uniform(0, math.tau, count)
        centerlines = compute_arcs(
            roots_xy, headings_rad, lengths_px, bends_rad, CENTERLINE_POINT_COUNT
        )
        half_widths_px = np.multiply(half_widths, unit_px * rng.uniform(0.5, 1.5, (count, 1)))
        polygons = compute_ribbons(centerlines, half_widths_px, half_widths_px)
        canvas.draw_shadows(polygons + 0.06 * unit_px, style.shadow)
        canvas.fill_polygons(polygons, sample_colors(rng, color_bgr, count, 0.22))

    straw_bgr = np.array([170, 185, 195]) + rng.uniform(-35, 25) * np.array([1, 0.1, -0.4])
    straws_xy = sample_clusters(style.litter * area, 12, 0.7)
    paint_blades(straws_xy, rng.uniform(0.3, 1), 0.4, 0.012, straw_bgr)
    weed_bgr = np.multiply(style.leaf_bgr, rng.uniform([0.7, 0.9, 0.9], [1.2, 1.3, 1.7]))
    weeds_xy = sample_clusters(8 * style.weeds * area, 40, 0.35)
    paint_blades(weeds_xy, rng.uniform(0.1, 0.4), 0.8, 0.035 * LEAF_WIDTH_PROFILE, weed_bgr)


def _sample_plant_positions(canvas: Canvas, unit_px: float) -> Float64Array:
    """Return stalk positions in randomly oriented rows, with a margin outside the canvas."""
    rng = canvas.rng
    size_xy = np.array(canvas.size_hw[::-1])
    radius = math.hypot(*size_xy) / unit_px / 2 + _ROW_SPACING
    plant_offsets = np.arange(-radius, radius, _PLANT_SPACING)
    row_offsets = np.arange(-radius, radius, _ROW_SPACING * rng.uniform(0.75, 1)) + rng.random()
    grid = np.stack(np.meshgrid(plant_offsets, row_offsets), -1).reshape(-1, 2)
    grid += rng.uniform(-1, 1, grid.shape) * [0.3, 0.6]

    angle_rad = rng.uniform(0, math.pi)
    cos, sin = math.cos(angle_rad), math.sin(angle_rad)
    offsets_px: Float64Array = grid @ np.array([[cos, sin], [-sin, cos]]) * unit_px
    is_visible = (np.abs(offsets_px) < size_xy / 2 + 2 * unit_px).all(axis=1)
    return np.asarray(offsets_px[is_visible] + size_xy / 2)


def _paint_canopy(
    canvas: Canvas, style: RenderStyle, unit_px: float, plants_xy: Float64Array
) -> None:
    """Paint the leaf layers from the bottom up. Each layer darkens those below it."""
    rng = canvas.rng
    shadow_offset_xy = rng.normal(0, 0.12, 2) * style.leaf_length * unit_px
    canopy_cover = min(1, style.leaf_length / 2.4 / style.spacing) ** 2
    for length_factor in _LEAF_LAYER_LENGTH_FACTORS:
        canvas.scale_brightness(1 - 0.3 * style.shadow * canopy_cover)
        length_px = style.leaf_length * length_factor * unit_px
        centerlines = _sample_leaf_centerlines(rng, plants_xy, length_px)
        paint_leaves(canvas, style, unit_px, centerlines, shadow_offset_xy)
        canvas.apply_brightness_noise([unit_px * 0.45], 0.04 + 0.14 * style.shadow)


def _sample_leaf_centerlines(
    rng: np.random.Generator, plants_xy: Float64Array, length_px: float
) -> Float64Array:
    count = _LEAVES_PER_LAYER * len(plants_xy)
    lengths_px = length_px * rng.uniform(0.6, 1.25, count)
    root_offsets_xy = rng.normal(0, 0.05, (count, 2)) * lengths_px[:, None]
    roots_xy = plants_xy.repeat(_LEAVES_PER_LAYER, axis=0) + root_offsets_xy
    headings_rad = rng.uniform(0, math.tau, count)
    bends_rad = rng.normal(0, 0.7, count)
    return compute_arcs(roots_xy, headings_rad, lengths_px, bends_rad, CENTERLINE_POINT_COUNT)
