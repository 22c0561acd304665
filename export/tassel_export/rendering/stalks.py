"""The stems, leaves and ears of maize, and of the tall grasses that resemble it."""

import math

import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import Float32Array, Float64Array
from tassel_export.rendering.geometry import (
    Blades,
    Tubes,
    build_tubes,
    sweep_blades,
    trace_curves,
)
from tassel_export.rendering.planting import Stand
from tassel_export.rendering.sampling import jitter_color, sample_palette
from tassel_export.rendering.variety import LeafTraits

_DRY_ALBEDO_RGB = np.array([0.4, 0.33, 0.14])
_SILK_ALBEDOS_RGB = [(0.55, 0.58, 0.25), (0.5, 0.2, 0.18), (0.16, 0.07, 0.04)]
_SILKS_PER_EAR = 10


def build_leaves(
    rng: np.random.Generator,
    stand: Stand,
    traits: LeafTraits,
    *,
    maturity: Float64Array,
    leaves_per_plant: int,
    gsd_m: float,
    plant_scale: float = 1,
) -> Blades:
    """Build the upper leaves of each plant, in two opposite ranks.

    `maturity` has one value per plant: at 0 its top leaves form an upright whorl, and at 1
    they are open.
    """
    plant_count = len(stand.tops_m)
    count = plant_count * leaves_per_plant
    # Top leaves come first, so that the rasterizer rejects most hidden pixels by depth.
    rank = np.arange(leaves_per_plant).repeat(plant_count)
    plant_indices = np.tile(np.arange(plant_count), leaves_per_plant)
    unfolding = np.maximum(maturity[plant_indices], rank / 5).clip(max=1)

    origins_m = stand.tops_m[plant_indices]
    depth_m = 0.04 + rank * traits.internode_m * (0.5 + 0.5 * unfolding)
    origins_m[:, 2] = np.maximum(origins_m[:, 2] - depth_m * plant_scale, 0.03)
    plant_azimuth_rad = rng.uniform(0, math.tau, plant_count)
    if rng.random() < 0.5:  # crowded plants turn their leaves across the row
        plant_azimuth_rad = rng.normal(stand.row_azimuth_rad + math.pi / 2, 0.6, plant_count)
    azimuth_rad = rng.normal(
        plant_azimuth_rad[plant_indices] + math.pi * rank, rng.uniform(0.25, 0.8)
    )
    growth = (rank / 3.5).clip(max=1)
    length_m = traits.length_m * (0.45 + 0.55 * growth) * rng.uniform(0.8, 1.12, count)
    width_m = traits.width_m * (0.62 + 0.38 * growth) * rng.uniform(0.85, 1.1, count)
    openness = 0.35 + 0.65 * unfolding
    point_count = int(np.clip(0.16 * plant_scale / gsd_m, 9, 29))
    curves = trace_curves(
        origins_m,
        azimuth_rad=azimuth_rad,
        inclination_rad=traits.inclination_rad * openness * rng.uniform(0.65, 1.35, count)
        + 0.03 * rank,
        bend_rad=traits.bend_rad * openness * rng.uniform(0.25, 1.45, count),
        bend_exponent=rng.uniform(1.2, 3.2, count),
        sway_rad=rng.normal(0, 0.35, count),
        length_m=length_m * plant_scale,
        point_count=point_count,
    )

    along = np.linspace(0, 1, point_count)
    base_profile = 0.5 + 0.5 * np.sqrt((along / 0.3).clip(max=1))
    tip_profile = 1 - ((along - 0.35) / 0.65).clip(min=0) ** rng.uniform(1.5, 3)
    half_widths_m = np.outer(width_m * plant_scale / 2, base_profile * tip_profile.clip(min=0.03))
    twist_rad = rng.normal(0, traits.twist_rad, (count, 1)) * along**1.5
    wave_rad = (length_m[:, None] * along)[..., None] * rng.uniform(30, 65, (count, 1, 2))
    wave_rad += rng.uniform(0, math.tau, (count, 1, 2))
    vertices_m = sweep_blades(
        curves,
        half_widths_m,
        twist_rad=twist_rad + rng.normal(0, 0.2, (count, 1)),
        fold=rng.uniform(0.15, 0.8, (count, 1)) * (1.1 - 0.7 * along) * rng.uniform(0.6, 1.4),
        ripple=traits.ripple * np.sin(wave_rad.astype(np.float32)),
    )

    albedo_rgb = jitter_color(rng, traits.albedo_rgb, plant_count, 0.09)[plant_indices]
    albedo_rgb *= jitter_color(rng, 1, count)
    # The youngest leaves of a whorl are pale, and are the most frequent false positives.
    paleness = rng.uniform(0, 1.4) * np.exp(-rank / 1.2) * (1.15 - maturity[plant_indices])
    albedo_rgb *= 1 + np.outer(paleness, [1.1, 0.75, 0.15])
    return Blades(
        vertices_m,
        _apply_senescence(rng, albedo_rgb, traits.senescence, rank, along),
        midrib_contrast=rng.uniform(0.05, 0.8),
        spot_fraction=rng.choice([0, 0, 0.02, 0.08]) + 0.1 * traits.senescence,
    )


def _apply_senescence(
    rng: np.random.Generator,
    albedo_rgb: Float64Array,
    senescence: float,
    rank: NDArray[np.intp],
    along: Float64Array,
) -> Float32Array:
    """Return (leaf, point, 3) albedos. Leaves dry from their tips, and the lowest dry first."""
    count = len(albedo_rgb)
    dry_length = senescence * (3 + rank / 4) * rng.random(count) ** (6 - 5 * senescence)
    dryness = ((along - 1 + dry_length[:, None]) * 6).clip(0, 1)[..., None]
    dry_rgb = jitter_color(rng, _DRY_ALBEDO_RGB, count, 0.2)
    blended_rgb = albedo_rgb[:, None] + dryness * (dry_rgb - albedo_rgb)[:, None]
    return np.asarray(blended_rgb, np.float32)


def build_stems(tops_m: Float64Array, albedo_rgb: Float64Array, radius_m: float) -> Tubes:
    """Build a stem from each top to the ground. `radius_m` is at the top."""
    points_m = tops_m[:, None].repeat(5, axis=1)
    points_m[..., 2] *= np.linspace(1, 0, 5)
    return build_tubes(points_m, radius_m * np.linspace(1, 2.8, 5), albedo_rgb * [1.8, 1.55, 1.2])


def build_ears(
    rng: np.random.Generator, tops_m: Float64Array, leaf_albedo_rgb: Float64Array
) -> list[Tubes]:
    """Build one husk on each plant, with silks at its tip."""
    count = len(tops_m)
    azimuth_rad = rng.uniform(0, math.tau, count)
    husks = trace_curves(
        tops_m * [1, 1, rng.uniform(0.45, 0.65)],
        azimuth_rad=azimuth_rad,
        inclination_rad=rng.uniform(0.2, 0.6, count),
        length_m=rng.uniform(0.18, 0.28, count),
        point_count=4,
    )
    silk_count = count * _SILKS_PER_EAR
    silks = trace_curves(
        husks.points_m[:, -1].repeat(_SILKS_PER_EAR, axis=0),
        azimuth_rad=rng.normal(azimuth_rad.repeat(_SILKS_PER_EAR), 0.5),
        inclination_rad=rng.uniform(0.1, 1, silk_count),
        bend_rad=rng.uniform(1.5, 2.5, silk_count),
        bend_exponent=0.8,
        length_m=rng.uniform(0.05, 0.12, silk_count),
        point_count=5,
    )
    return [
        build_tubes(husks.points_m, [0.012, 0.024, 0.021, 0.008], leaf_albedo_rgb * [2.4, 2, 1.4]),
        build_tubes(silks.points_m, 0.0015, sample_palette(rng, _SILK_ALBEDOS_RGB)),
    ]
