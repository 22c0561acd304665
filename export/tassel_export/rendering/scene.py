"""Scene composition, rendering and tassel annotation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, cast, get_args

import cv2
import numpy as np

from tassel_edge.array_types import Float32Array, Float64Array, UInt8Array
from tassel_edge.detections import compute_box_sizes
from tassel_export.rendering import maize, vegetation
from tassel_export.rendering.camera import Camera
from tassel_export.rendering.geometry import Mesh
from tassel_export.rendering.lighting import shade_surfaces
from tassel_export.rendering.materials import resolve_surfaces
from tassel_export.rendering.sampling import sample_log_uniform
from tassel_export.rendering.sensor import develop_image
from tassel_export.rendering.tassels import estimate_emerged_fraction
from tassel_export.rendering.variety import sample_compact_tassel_traits, sample_tassel_traits
from tassel_export.rendering.visibility import TasselMasks, draw_meshes

SceneKind = Literal[
    "tasselled",
    "emerging",
    "before-tasselling",
    "seedlings",
    "sorghum",
    "broadleaf",
    "grass",
    "reeds",
    "scrub",
    "trees",
    "compact",
]
_Builder = Callable[[np.random.Generator, Camera, float], list[Mesh]]

_SUPERSAMPLING = 2
_NOMINAL_TASSEL_M = 0.17
_COMPACT_FRAMING_M = 0.22
_MIN_CONTRAST = 13  # in 8-bit levels; a tassel with lower contrast is ignored
# The range of each maize scene's mean maturity.
_MATURITY_RANGES = {
    "tasselled": (0.75, 1.4),
    "emerging": (0.2, 0.6),
    "before-tasselling": (0, 0.6),
    "compact": (0.65, 1.1),
}
# For scenes without tassels: the builder, and the range of the canopy's height in meters.
_BACKGROUNDS: dict[str, tuple[_Builder, tuple[float, float]]] = {
    "seedlings": (maize.build_seedlings, (0.08, 1)),
    "sorghum": (maize.build_sorghum, (1, 1.8)),
    "broadleaf": (vegetation.build_broadleaf_crop, (0.3, 1)),
    "grass": (vegetation.build_grass, (0.12, 0.9)),
    "reeds": (vegetation.build_grass, (1.3, 2.4)),
    "scrub": (vegetation.build_scrub, (0.5, 3)),
    "trees": (vegetation.build_trees, (1, 2.5)),
}
SCENE_KINDS: tuple[SceneKind, ...] = get_args(SceneKind)


@dataclass(frozen=True, slots=True, eq=False)
class RenderedScene:
    """A rendered image and its ground truth. Boxes are (n, 4) left, top, right, bottom.

    Attributes:
        image_bgr: The (height, width, 3) image.
        boxes_px: The bounding box of each tassel's visible pixels.
        ignored_boxes_px: The boxes of occluded, truncated or low-contrast tassels, which count
            as neither positives nor negatives.
        gsd_m: The ground sample distance at the top of the canopy, in the center of the image.
    """

    image_bgr: UInt8Array
    boxes_px: Float32Array
    ignored_boxes_px: Float32Array
    gsd_m: float


class _Layout(NamedTuple):
    build_plants: Callable[[Camera], list[Mesh]]
    canopy_height_m: float
    tassel_m: float


def render_scene(
    seed: int,
    kind: SceneKind = "tasselled",
    *,
    size_hw: tuple[int, int] = (448, 448),
    tassel_px: float = 44,
    gsd_m: float | None = None,
    tilt_deg: float | None = None,
    tasselled_fraction: float | None = None,
    is_sharp: bool = False,
) -> RenderedScene:
    """Render one scene. The result is deterministic for the same arguments.

    Args:
        seed: The random seed of the variety, planting, weather and camera.
        kind: One of `SCENE_KINDS`. Only "tasselled", "emerging" and "compact" have tassels.
        size_hw: The height and width of the image, in pixels.
        tassel_px: The approximate size of a tassel's box. Ignored if `gsd_m` is given.
        gsd_m: The ground sample distance, in meters per pixel.
        tilt_deg: The camera's angle from nadir. By default it is random, up to 66.
        tasselled_fraction: The fraction of plants that have a tassel. By default it is random.
        is_sharp: Exclude defocus and motion blur.
    """
    rng = np.random.default_rng([seed, SCENE_KINDS.index(kind)])
    tilt_rad = math.radians(_sample_tilt_deg(rng) if tilt_deg is None else tilt_deg)
    layout = _sample_layout(rng, kind, tilt_rad, tasselled_fraction)
    gsd_m = gsd_m or layout.tassel_m / tassel_px
    is_oblique = tilt_rad > math.radians(45)
    distance_in_widths = rng.uniform(2.2, 5) if is_oblique else sample_log_uniform(rng, 1.5, 12)
    # A small tilt simulates an off-center region of a wide nadir photo, so it can have any roll.
    is_level = is_oblique or rng.random() < 0.4
    roll_rad = rng.normal(0, 0.05) if is_level else rng.uniform(0, math.tau)
    camera = Camera.look_at(
        layout.canopy_height_m + 0.1,
        distance_m=max(2.5, distance_in_widths * gsd_m * max(size_hw)),
        gsd_m=gsd_m / _SUPERSAMPLING,
        size_hw=(size_hw[0] * _SUPERSAMPLING, size_hw[1] * _SUPERSAMPLING),
        tilt_rad=tilt_rad,
        roll_rad=roll_rad,
    )
    max_straw_per_m2 = 400 if kind == "seedlings" else 50
    meshes = layout.build_plants(camera)
    meshes += vegetation.build_ground_cover(rng, camera, max_straw_per_m2)

    buffer, masks = draw_meshes(meshes, camera)
    surfaces = resolve_surfaces(rng, buffer, camera)
    radiance = shade_surfaces(rng, surfaces, meshes, camera, layout.canopy_height_m)
    image_bgr = develop_image(
        rng,
        cast(Float32Array, cv2.resize(radiance, size_hw[::-1], interpolation=cv2.INTER_AREA)),
        buffer.depth_m[::_SUPERSAMPLING, ::_SUPERSAMPLING],
        is_sharp=is_sharp,
    )
    boxes_px, ignored_boxes_px = _label_tassels(masks, image_bgr, layout.tassel_m / camera.gsd_m)
    return RenderedScene(image_bgr, boxes_px, ignored_boxes_px, gsd_m)


def _sample_tilt_deg(rng: np.random.Generator) -> float:
    tilts_deg = abs(rng.normal(0, 11)), rng.uniform(15, 45), rng.uniform(45, 66)
    return float(rng.choice(tilts_deg, p=[0.52, 0.26, 0.22]))


def _sample_layout(
    rng: np.random.Generator, kind: SceneKind, tilt_rad: float, tasselled_fraction: float | None
) -> _Layout:
    if kind in _BACKGROUNDS:
        build, height_range_m = _BACKGROUNDS[kind]
        height_m = sample_log_uniform(rng, *height_range_m)
        return _Layout(lambda camera: build(rng, camera, height_m), height_m, _NOMINAL_TASSEL_M)

    height_m = rng.uniform(1.6, 2.7)
    traits = sample_compact_tassel_traits(rng) if kind == "compact" else sample_tassel_traits(rng)
    maturity = rng.uniform(*_MATURITY_RANGES[kind])
    tassel_m = traits.estimate_size_m(tilt_rad) * estimate_emerged_fraction(maturity)
    if kind == "compact":  # the GSD of open tassels, so that leaves keep their usual size
        tassel_m = _COMPACT_FRAMING_M
    if kind == "before-tasselling":
        tasselled_fraction = 0
        tassel_m = _NOMINAL_TASSEL_M
    elif tasselled_fraction is None:
        tasselled_fraction = float(rng.choice([0.1, 0.5, 0.97], p=[0.08, 0.1, 0.82]))
    build_plants = partial(
        maize.build_maize_field,
        rng,
        height_m=height_m,
        tassel_traits=traits,
        mean_maturity=maturity,
        tasselled_fraction=tasselled_fraction,
    )
    return _Layout(build_plants, height_m, max(0.1, tassel_m))


def _label_tassels(
    masks: TasselMasks, image_bgr: UInt8Array, tassel_px: float
) -> tuple[Float32Array, Float32Array]:
    """Return the (labelled, ignored) boxes. `tassel_px` is in supersampled pixels."""
    is_present = (masks.visible_areas_px > 0.0015 * tassel_px**2) & (masks.in_frame_fractions > 0.2)
    is_ignored = (
        (masks.visible_areas_px < 0.3 * masks.unoccluded_areas_px)
        | (masks.visible_areas_px < 0.012 * tassel_px**2)
        | (compute_box_sizes(masks.boxes_px) < 0.22 * tassel_px)
        | (masks.in_frame_fractions < 0.45)
        | (_measure_contrasts(masks, image_bgr, tassel_px) < _MIN_CONTRAST)
    )
    boxes_px = masks.boxes_px / np.float32(_SUPERSAMPLING)
    return boxes_px[is_present & ~is_ignored], boxes_px[is_present & is_ignored]


def _measure_contrasts(masks: TasselMasks, image_bgr: UInt8Array, tassel_px: float) -> Float64Array:
    """Return the color distance between each tassel and its local mean, in 8-bit levels."""
    kernel_px = max(3, round(tassel_px / _SUPERSAMPLING / 2))
    local_mean_bgr = cv2.blur(image_bgr, (kernel_px, kernel_px))
    xs, ys = masks.pixels_xy.T // _SUPERSAMPLING
    differences = image_bgr[ys, xs].astype(float) - local_mean_bgr[ys, xs]
    sums = np.zeros((len(masks.boxes_px), 3))
    np.add.at(sums, masks.pixel_tassel_ids, differences)
    return np.asarray(np.linalg.norm(sums, axis=1) / masks.visible_areas_px.clip(min=1))
