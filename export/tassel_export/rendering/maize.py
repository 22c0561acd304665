"""Maize fields, from seedlings to senescence."""

from dataclasses import replace

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_export.rendering import vegetation
from tassel_export.rendering.camera import Camera
from tassel_export.rendering.geometry import Blades, Mesh, get_mesh_points
from tassel_export.rendering.planting import Stand, plant_rows
from tassel_export.rendering.stalks import build_ears, build_leaves, build_stems
from tassel_export.rendering.tassels import build_tassels
from tassel_export.rendering.variety import TasselTraits, sample_leaf_traits

_MIN_EMERGED_MATURITY = 0.1
_ROWS_PER_MALE_ROW = 4  # in a seed field


def build_maize_field(
    rng: np.random.Generator,
    camera: Camera,
    *,
    height_m: float,
    tassel_traits: TasselTraits,
    mean_maturity: float,
    tasselled_fraction: float,
) -> list[Mesh]:
    """Build a closed canopy. Some fields are lodged, detasselled or intercropped with soybean.

    Args:
        mean_maturity: 0 while the top leaves form a whorl, and 1 or more once tassels are open.
        tasselled_fraction: The fraction of the plants past emergence that have a tassel.
    """
    row_spacing_m = rng.uniform(0.42, 0.9)
    stand = plant_rows(
        rng,
        camera,
        height_m=height_m,
        row_spacing_m=row_spacing_m,
        plant_spacing_m=rng.uniform(0.085, 0.21) / row_spacing_m,
    )
    meshes: list[Mesh] = []
    if rng.random() < 0.12:
        is_maize = stand.row_indices % 4 < 2
        meshes += vegetation.build_soybean(rng, stand.tops_m[~is_maize] * [1, 1, 0.35])
        stand = stand.select_plants(is_maize)

    count = len(stand.tops_m)
    maturity = rng.normal(mean_maturity, rng.uniform(0.08, 0.35), count).clip(0, 1)
    has_tassel = (rng.random(count) < tasselled_fraction) & (maturity > _MIN_EMERGED_MATURITY)
    if rng.random() < 0.05:  # a seed field, in whose female rows a few tassels were missed
        has_tassel &= (stand.row_indices % _ROWS_PER_MALE_ROW == 0) | (rng.random(count) < 0.1)

    leaf_traits = sample_leaf_traits(rng)
    if mean_maturity < 1:
        leaf_traits = replace(leaf_traits, senescence=min(0.1, leaf_traits.senescence))
    plants: list[Mesh] = [
        *build_tassels(rng, stand.tops_m[has_tassel], maturity[has_tassel], tassel_traits),
        build_leaves(
            rng, stand, leaf_traits, maturity=maturity, leaves_per_plant=10, gsd_m=camera.gsd_m
        ),
        build_stems(stand.tops_m - [0, 0, 0.04], leaf_traits.albedo_rgb, 0.005),
        *build_ears(rng, stand.tops_m[maturity > 0.9], leaf_traits.albedo_rgb),
    ]
    lean = rng.normal(0, 0.55 if rng.random() < 0.08 else 0.05, 2)
    for mesh in plants:
        _lodge_mesh(mesh, lean, height_m)
    return plants + meshes


def _lodge_mesh(mesh: Mesh, lean: Float64Array, height_m: float) -> None:
    """Shear the mesh in place by `lean` meters per meter of height, about `height_m`."""
    points_m = get_mesh_points(mesh)
    rise_m = points_m[..., 2] - np.float32(height_m)
    for axis in range(2):
        points_m[..., axis] += rise_m * np.float32(lean[axis])


def build_seedlings(rng: np.random.Generator, camera: Camera, height_m: float) -> list[Mesh]:
    """Build rows of young maize, with visible ground between them."""
    stand = plant_rows(
        rng,
        camera,
        height_m=height_m,
        row_spacing_m=rng.uniform(0.45, 0.9),
        plant_spacing_m=rng.uniform(0.15, 0.4),
    )
    return [_build_whorls(rng, camera, stand, plant_scale=0.1 + 0.75 * height_m)]


def build_sorghum(rng: np.random.Generator, camera: Camera, height_m: float) -> list[Mesh]:
    """Build rows of sorghum, with maize-like leaves and compact heads."""
    stand = plant_rows(
        rng,
        camera,
        height_m=height_m,
        row_spacing_m=rng.uniform(0.45, 0.8),
        plant_spacing_m=rng.uniform(0.12, 0.3),
    )
    leaves = _build_whorls(rng, camera, stand, plant_scale=rng.uniform(0.65, 0.9))
    return [vegetation.build_sorghum_heads(rng, stand.tops_m), leaves]


def _build_whorls(
    rng: np.random.Generator, camera: Camera, stand: Stand, plant_scale: float
) -> Blades:
    traits = sample_leaf_traits(rng)
    traits = replace(traits, albedo_rgb=traits.albedo_rgb * rng.uniform(1, 1.8), senescence=0)
    return build_leaves(
        rng,
        stand,
        traits,
        maturity=rng.uniform(0, 0.8, len(stand.tops_m)),
        leaves_per_plant=int(rng.integers(4, 9)),
        gsd_m=camera.gsd_m,
        plant_scale=plant_scale,
    )
