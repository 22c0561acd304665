"""Distractors in and around a field: other crops, grass, shrubs, trees and crop residue."""

import math

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_export.rendering.camera import Camera
from tassel_export.rendering.geometry import (
    Blades,
    Mesh,
    Tubes,
    build_spheres,
    build_tubes,
    sweep_blades,
    trace_curves,
)
from tassel_export.rendering.planting import scatter_plants
from tassel_export.rendering.sampling import jitter_color, sample_log_uniform, sample_palette
from tassel_export.rendering.variety import sample_leaf_albedo

_OVATE_PROFILE = np.array([0.15, 0.85, 1, 0.7, 0.05])
_GRASS_PROFILE = np.array([0.7, 1, 1, 0.9, 0.7, 0.45, 0.1])
_STRAW_ALBEDOS_RGB = [(0.5, 0.42, 0.26), (0.55, 0.52, 0.45), (0.3, 0.22, 0.12), (0.6, 0.55, 0.3)]
_SEED_ALBEDOS_RGB = [(0.45, 0.42, 0.16), (0.3, 0.38, 0.12), (0.4, 0.28, 0.2), (0.55, 0.52, 0.4)]
_GRAIN_ALBEDOS_RGB = [(0.35, 0.13, 0.06), (0.6, 0.5, 0.4), (0.35, 0.42, 0.14), (0.5, 0.35, 0.12)]
_FLOWER_ALBEDOS_RGB = [(0.75, 0.65, 0.04), (0.75, 0.75, 0.7), (0.5, 0.55, 0.2)]
_MAX_BLADE_COUNT = 16_000  # limits the render time of a scene


def build_foliage(
    rng: np.random.Generator,
    centers_m: Float64Array,
    *,
    radius_m: float,
    leaf_length_m: float,
    leaves_per_cluster: int,
    width_ratio: float = 0.6,
) -> Blades:
    """Build a cluster of broad leaves around each center."""
    leaves_per_cluster = min(leaves_per_cluster, _MAX_BLADE_COUNT // max(1, len(centers_m)) + 1)
    count = len(centers_m) * leaves_per_cluster
    offsets_m = rng.normal(0, [radius_m, radius_m, 0.6 * radius_m], (count, 3))
    origins_m = centers_m.repeat(leaves_per_cluster, axis=0) + offsets_m
    origins_m[:, 2] = np.abs(origins_m[:, 2])
    length_m = leaf_length_m * rng.uniform(0.55, 1.25, count)
    curves = trace_curves(
        origins_m,
        azimuth_rad=rng.normal(np.arctan2(offsets_m[:, 1], offsets_m[:, 0]), rng.uniform(0.2, 2)),
        inclination_rad=rng.normal(1.35, 0.4, count),
        bend_rad=rng.uniform(0, 0.7, count),
        length_m=length_m,
        point_count=len(_OVATE_PROFILE),
    )
    half_widths_m = np.outer(length_m * width_ratio / 2, _OVATE_PROFILE)
    vertices_m = sweep_blades(curves, half_widths_m, twist_rad=rng.normal(0, 0.45, (count, 1)))
    base_rgb = sample_leaf_albedo(rng) * rng.uniform(0.9, 1.8)
    albedo_rgb = jitter_color(rng, base_rgb, len(centers_m), rng.uniform(0.05, 0.35))
    albedo_rgb = albedo_rgb.repeat(leaves_per_cluster, axis=0) * jitter_color(rng, 1, count, 0.2)
    return Blades(
        vertices_m, albedo_rgb[:, None].repeat(len(_OVATE_PROFILE), axis=1).astype(np.float32)
    )


def build_soybean(rng: np.random.Generator, tops_m: Float64Array) -> list[Mesh]:
    leaf_length_m = rng.uniform(0.07, 0.13)
    return [
        build_foliage(
            rng, tops_m, radius_m=0.16, leaf_length_m=leaf_length_m, leaves_per_cluster=70
        )
    ]


def build_broadleaf_crop(rng: np.random.Generator, camera: Camera, height_m: float) -> list[Mesh]:
    """Build soybean, or a flowering crop such as canola."""
    tops_m = scatter_plants(
        rng, camera, height_m=height_m, count_per_m2=rng.uniform(3, 14), max_count=400
    )
    meshes = build_soybean(rng, tops_m)
    if rng.random() < 0.6:
        racemes_m = rng.normal(tops_m.repeat(4, axis=0) + np.array([0, 0, 0.2]), 0.12)
        albedo_rgb = sample_palette(rng, _FLOWER_ALBEDOS_RGB)
        spread_m = rng.uniform(0.012, 0.05)
        floret_count = int(rng.integers(12, 70))
        sigmas_m, radius_m = [spread_m] * 3, rng.uniform(0.005, 0.011)
        meshes.append(_build_clusters(rng, racemes_m, sigmas_m, floret_count, radius_m, albedo_rgb))
    return meshes


def build_sorghum_heads(rng: np.random.Generator, tops_m: Float64Array) -> Tubes:
    width_m = rng.uniform(0.012, 0.026)
    albedo_rgb = sample_palette(rng, _GRAIN_ALBEDOS_RGB)
    centers_m = tops_m + np.array([0, 0, rng.uniform(0.08, 0.25)])
    return _build_clusters(rng, centers_m, [width_m, width_m, 0.055], 160, 0.007, albedo_rgb)


def _build_clusters(
    rng: np.random.Generator,
    centers_m: Float64Array,
    sigmas_m: list[float],
    spheres_per_cluster: int,
    radius_m: float,
    albedo_rgb: Float64Array,
) -> Tubes:
    count = len(centers_m) * spheres_per_cluster
    offsets_m = rng.normal(0, 1, (count, 3)).clip(-1.8, 1.8) * sigmas_m
    return build_spheres(
        centers_m.repeat(spheres_per_cluster, axis=0) + offsets_m,
        radius_m * rng.uniform(0.6, 1.3, count),
        jitter_color(rng, albedo_rgb, count, 0.2),
    )


def build_grass(rng: np.random.Generator, camera: Camera, height_m: float) -> list[Mesh]:
    """Build tufts of narrow blades, often in seed: a lawn, a verge, rice or, if tall, reeds."""
    blades_per_tuft = int(rng.integers(8, 30))
    tops_m = scatter_plants(
        rng,
        camera,
        height_m=height_m,
        count_per_m2=sample_log_uniform(rng, 6, 40) / min(1, height_m),
        max_count=_MAX_BLADE_COUNT // blades_per_tuft,
    )
    count = len(tops_m) * blades_per_tuft
    blade_length_m = min(height_m, 0.55)
    origins_m = tops_m.repeat(blades_per_tuft, axis=0) + rng.normal(0, 0.02, (count, 3))
    origins_m[:, 2] = (origins_m[:, 2] * rng.uniform(0.6, 1, count) - blade_length_m).clip(min=0)
    curves = trace_curves(
        origins_m,
        azimuth_rad=rng.normal(rng.uniform(0, math.tau), rng.choice([0.8, 4, 4]), count),
        inclination_rad=rng.uniform(0.05, rng.uniform(0.4, 1.1), count),
        bend_rad=rng.uniform(0, rng.uniform(0.5, 2), count),
        length_m=blade_length_m * rng.uniform(0.6, 1.3, count),
        point_count=len(_GRASS_PROFILE),
    )
    half_width_m = rng.uniform(0.003, 0.007) * max(1, height_m)
    vertices_m = sweep_blades(
        curves, half_width_m * _GRASS_PROFILE, twist_rad=rng.normal(0, 0.6, (count, 1))
    )
    albedo_rgb = jitter_color(rng, sample_leaf_albedo(rng) * 1.5, len(tops_m), 0.2)
    albedo_rgb = albedo_rgb.repeat(blades_per_tuft, axis=0) * jitter_color(rng, 1, count)
    is_dry = rng.random(count) < rng.choice([0, 0.05, 0.3])
    albedo_rgb[is_dry] = sample_palette(rng, _STRAW_ALBEDOS_RGB)
    blades = Blades(
        vertices_m, albedo_rgb[:, None].repeat(len(_GRASS_PROFILE), axis=1).astype(np.float32)
    )
    is_seeding = rng.random(len(tops_m)) < rng.choice([0, 0.3, 1])
    return [_build_seed_heads(rng, tops_m[is_seeding], min(1.2, 0.4 + height_m / 2)), blades]


def _build_seed_heads(rng: np.random.Generator, tops_m: Float64Array, scale: float) -> Tubes:
    """Build single spikes, as of foxtail; or plumes that bend to one side, as of reed and rice."""
    is_plume = rng.random() < 0.5
    strand_count = int(rng.integers(5, 14)) if is_plume else 1
    heads_m = rng.normal(tops_m.repeat(2, axis=0), 0.07)
    count = len(heads_m) * strand_count
    azimuth_rad = rng.uniform(0, math.tau, len(heads_m)).repeat(strand_count)
    curves = trace_curves(
        heads_m.repeat(strand_count, axis=0),
        azimuth_rad=rng.normal(azimuth_rad, 0.2),
        inclination_rad=rng.uniform(0.2, 0.7, count),
        bend_rad=rng.uniform(1.2, 2.4, count) if is_plume else rng.uniform(0, 1.5, count),
        length_m=scale * rng.uniform(0.08, 0.22, count),
        point_count=9,
    )
    radius_m = rng.uniform(0.0015, 0.003) if is_plume else rng.uniform(0.003, 0.008)
    albedo_rgb = jitter_color(rng, sample_palette(rng, _SEED_ALBEDOS_RGB), count)
    radii_m = radius_m * rng.uniform(0.6, 1.3, (count, 9))
    return build_tubes(curves.points_m, radii_m, albedo_rgb[:, None])


def build_scrub(rng: np.random.Generator, camera: Camera, height_m: float) -> list[Mesh]:
    """Build shrubs, with dead wood and stones between them."""
    leaf_length_m = camera.gsd_m * sample_log_uniform(rng, 7, 36)
    radius_m = leaf_length_m * rng.uniform(0.4, 2)
    count_per_m2 = rng.uniform(0.15, 1) / (radius_m + leaf_length_m / 2) ** 2
    sprays_m = scatter_plants(
        rng, camera, height_m=height_m, count_per_m2=count_per_m2, max_count=1500
    )
    if rng.random() < 0.5:  # a crown's edge, which casts a patchy shadow on the ground
        sprays_m = sprays_m[sprays_m[:, :2] @ rng.normal(0, 1, 2) > rng.normal(0, 0.5)]
    foliage = build_foliage(
        rng,
        sprays_m,
        radius_m=radius_m,
        leaf_length_m=leaf_length_m,
        leaves_per_cluster=int(rng.integers(10, 40)),
        width_ratio=float(rng.choice([0.6, 0.4, 0.15])),
    )
    stones_m = scatter_plants(
        rng, camera, height_m=0, count_per_m2=float(rng.choice([0, 2, 20])), max_count=150
    )
    stone_radii_m = camera.gsd_m * np.exp(rng.uniform(1, 3.3, len(stones_m)))
    stone_albedo_rgb = jitter_color(rng, [0.45, 0.42, 0.36], len(stones_m), 0.25)
    branch_origins_m = sprays_m[: rng.choice([0, 3, 10])]
    return [
        foliage,
        build_spheres(stones_m, stone_radii_m, stone_albedo_rgb),
        *_build_dead_wood(rng, branch_origins_m, camera.gsd_m * rng.uniform(50, 170)),
    ]


def build_trees(rng: np.random.Generator, camera: Camera, height_m: float) -> list[Mesh]:
    """Build tree crowns whose leaves span one or two pixels, and some dead branches.

    Sizes follow the camera's GSD, since only their size in the image matters.
    """
    leaf_m = camera.gsd_m * rng.uniform(1.2, 3.5)
    spray_m = leaf_m * rng.uniform(2.5, 7)
    spray_count = int(rng.integers(15, 50))
    crown_m = spray_m * math.sqrt(spray_count) * rng.uniform(0.7, 1.2)
    count_per_m2 = rng.uniform(0.15, 0.5) / crown_m**2
    crowns_m = scatter_plants(
        rng, camera, height_m=height_m, count_per_m2=count_per_m2, max_count=5000 // spray_count
    )
    sprays_m = rng.normal(crowns_m.repeat(spray_count, axis=0), crown_m)
    albedo_rgb = jitter_color(rng, sample_leaf_albedo(rng) * 1.7, len(crowns_m), 0.25)
    albedo_rgb = jitter_color(rng, albedo_rgb.repeat(spray_count, axis=0), len(sprays_m), 0.2)
    leaves = _build_clusters(
        rng, sprays_m, [spray_m] * 3, 35, leaf_m, albedo_rgb.repeat(35, axis=0)
    )
    # Spheres cast no shadow from the sky, so flat leaves beneath them do.
    interior = build_foliage(
        rng,
        sprays_m - [0, 0, spray_m],
        radius_m=spray_m,
        leaf_length_m=2 * spray_m,
        leaves_per_cluster=3,
    )
    branch_origins_m = crowns_m[: rng.choice([0, 4, 20])] + np.array([0, 0, crown_m])
    return [
        leaves,
        interior,
        *_build_dead_wood(rng, branch_origins_m, camera.gsd_m * rng.uniform(20, 90)),
    ]


def _build_dead_wood(
    rng: np.random.Generator, origins_m: Float64Array, length_m: float
) -> list[Tubes]:
    """Build irregular dead branches that fork three times."""
    albedo_rgb = sample_palette(rng, _STRAW_ALBEDOS_RGB)
    azimuth_rad = rng.uniform(0, math.tau, len(origins_m))
    radius_m = length_m * rng.uniform(0.015, 0.05)
    generations = []
    for _ in range(4):
        count = len(origins_m)
        points_m = trace_curves(
            origins_m,
            azimuth_rad=azimuth_rad,
            inclination_rad=rng.uniform(0.9, 1.6, count),
            sway_rad=rng.normal(0, 0.8, count),
            length_m=length_m * rng.uniform(0.5, 1.4, count),
            point_count=6,
        ).points_m
        points_m[:, 1:] += rng.normal(0, 0.035 * length_m, (count, 5, 3))
        generations.append(build_tubes(points_m, radius_m, albedo_rgb))
        origins_m = points_m[:, [3, 5]].reshape(-1, 3).astype(float)
        azimuth_rad = rng.normal(azimuth_rad.repeat(2), 0.8)
        length_m *= 0.7
        radius_m *= 0.65
    return generations


def build_ground_cover(
    rng: np.random.Generator, camera: Camera, max_straw_per_m2: float
) -> list[Mesh]:
    """Build crop residue and weeds."""
    straw_per_m2 = rng.choice([0, 0.03, 0.2, 1]) * max_straw_per_m2
    origins_m = scatter_plants(
        rng, camera, height_m=0.02, count_per_m2=straw_per_m2, max_count=5000
    )
    count = len(origins_m)
    straws = trace_curves(
        origins_m,
        azimuth_rad=rng.normal(rng.uniform(0, math.tau), rng.choice([0.5, 4]), count),
        inclination_rad=rng.uniform(1.45, 1.57, count),
        sway_rad=rng.normal(0, 0.4, count),
        length_m=rng.uniform(0.03, rng.uniform(0.1, 0.45), count),
        point_count=4,
    )
    radii_m = rng.uniform(0.0012, rng.uniform(0.003, 0.009), (count, 1))
    albedo_rgb = jitter_color(rng, sample_palette(rng, _STRAW_ALBEDOS_RGB), count, 0.25)
    weeds_m = scatter_plants(
        rng, camera, height_m=0.1, count_per_m2=float(rng.choice([0, 0, 2, 12])), max_count=250
    )
    weeds = build_foliage(
        rng,
        weeds_m,
        radius_m=rng.uniform(0.005, 0.07),
        leaf_length_m=rng.uniform(0.03, 0.12),
        leaves_per_cluster=int(rng.integers(5, 20)),
        width_ratio=float(rng.choice([0.6, 0.3, 0.12])),
    )
    return [build_tubes(straws.points_m, radii_m, albedo_rgb[:, None]), weeds]
