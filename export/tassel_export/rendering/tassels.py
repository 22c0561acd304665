"""Tassels: a central spike and its branches, from emergence to anthesis."""

import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import Float64Array
from tassel_export.rendering.geometry import Tubes, build_spheres, build_tubes, trace_curves
from tassel_export.rendering.sampling import jitter_color
from tassel_export.rendering.variety import TasselTraits

_EMERGING_ALBEDO_RGB = np.array([0.36, 0.46, 0.16])
_POINTS_PER_BRANCH = 25
_ANTHERS_PER_BRANCH = 30
_SHEATH_DEPTH_M = 0.04  # below the plant's top by more than this, the whorl encloses the tassel


def build_tassels(
    rng: np.random.Generator, tops_m: Float64Array, maturity: Float64Array, traits: TasselTraits
) -> list[Tubes]:
    """Build a tassel on each top. Its index in `tops_m` is its tassel ID.

    At a `maturity` near 0, only the tips of a tight bundle extend above the whorl.
    """
    tassel_count = len(tops_m)
    branch_counts = 1 + np.rint(traits.branch_count * rng.uniform(0.55, 1.45, tassel_count))
    tassel_ids = np.arange(tassel_count).repeat(branch_counts.astype(int))
    is_spike = np.diff(tassel_ids, prepend=-1) > 0
    count = len(tassel_ids)

    size = np.exp(rng.normal(-0.03, rng.uniform(0.08, 0.2), tassel_count)).clip(0.55, 1.35)
    hidden_m = 0.9 * traits.branch_length_m * size
    bases_m = tops_m.copy()
    bases_m[:, 2] += (traits.peduncle_m + hidden_m) * maturity - hidden_m
    origins_m = bases_m[tassel_ids]
    origins_m[:, 2] += rng.uniform(0, rng.uniform(0.03, 0.11), count) * ~is_spike
    openness = ((maturity - 0.1) / 0.75).clip(0.14, 1) * rng.uniform(0.65, 1.3, tassel_count)
    spread_rad = traits.spread_rad * openness[tassel_ids] * rng.uniform(0.45, 1.3, count)
    droop_rad = traits.droop_rad * openness[tassel_ids] * rng.uniform(0.2, 1.4, count)
    relative_length = np.where(
        is_spike, rng.uniform(1.4, 1.9, count), rng.uniform(0.65, 1.15, count)
    )
    # Successive branches diverge by about the golden angle.
    azimuth_rad = rng.normal(2.4 * np.arange(count), rng.uniform(0.3, 1.2))
    points_m = trace_curves(
        origins_m,
        azimuth_rad=azimuth_rad,
        inclination_rad=np.where(is_spike, rng.uniform(0, 0.1, count), spread_rad),
        bend_rad=np.where(is_spike, rng.uniform(0, 0.3, count), droop_rad),
        bend_exponent=rng.uniform(1, 2, count),
        sway_rad=rng.normal(0, rng.uniform(0.05, 0.4), count),
        length_m=traits.branch_length_m * size[tassel_ids] * relative_length,
        point_count=_POINTS_PER_BRANCH,
    ).points_m
    lean = rng.normal(rng.normal(0, 0.08, 2), rng.uniform(0.04, 0.26), (tassel_count, 2))
    rise_m = points_m[..., 2:] - bases_m[tassel_ids, None, 2:]
    points_m[..., :2] += lean[tassel_ids, None] * rise_m

    spikelets = rng.normal(0, 1, (count, _POINTS_PER_BRANCH))
    taper = 1.1 - 0.45 * np.linspace(-0.7, 1, _POINTS_PER_BRANCH) ** 2
    thickness = np.where(is_spike, 1.45, 1) * rng.uniform(0.85, 1.2, tassel_count)[tassel_ids]
    radii_m = traits.branch_radius_m * np.outer(thickness, taper)
    radii_m *= (1 + traits.roughness * spikelets).clip(min=0.3)
    radii_m *= points_m[..., 2] > tops_m[tassel_ids, 2:] - _SHEATH_DEPTH_M

    albedo_rgb = _sample_albedos(rng, traits, maturity)[tassel_ids] * jitter_color(
        rng, 1, count, 0.05
    )
    point_albedo_rgb = albedo_rgb[:, None] * np.exp(0.12 * spikelets)[..., None]
    branches = build_tubes(points_m, radii_m, point_albedo_rgb, tassel_ids)
    peduncle_points_m = np.stack([tops_m - [0, 0, 0.1], bases_m], axis=1)
    meshes = [branches, build_tubes(peduncle_points_m, 0.0035, 0.7 * _EMERGING_ALBEDO_RGB)]
    if traits.anther_albedo_rgb is not None:
        is_shedding = (maturity > 0.7) & (rng.random(tassel_count) < 0.7)
        meshes.append(
            _build_anthers(rng, branches, is_shedding[tassel_ids], traits.anther_albedo_rgb)
        )
    return meshes


def _sample_albedos(
    rng: np.random.Generator, traits: TasselTraits, maturity: Float64Array
) -> Float64Array:
    """Return each tassel's albedo, which turns from green to its variety's as it matures."""
    count = len(maturity)
    blend = rng.random((count, 1)) ** 3
    mature_rgb = traits.albedo_rgb + blend * (traits.other_albedo_rgb - traits.albedo_rgb)
    ripeness = (0.3 + maturity[:, None]).clip(max=1)
    albedo_rgb = _EMERGING_ALBEDO_RGB + ripeness * (mature_rgb - _EMERGING_ALBEDO_RGB)
    return np.asarray(albedo_rgb * jitter_color(rng, 1, count))


def _build_anthers(
    rng: np.random.Generator,
    branches: Tubes,
    is_shedding: NDArray[np.bool_],
    albedo_rgb: Float64Array,
) -> Tubes:
    """Hang anthers from the branches that are shedding pollen."""
    branch = np.flatnonzero(is_shedding).repeat(_ANTHERS_PER_BRANCH)
    count = len(branch)
    point = rng.integers(_POINTS_PER_BRANCH // 5, _POINTS_PER_BRANCH, count)
    centers_m = branches.points_m[branch, point] + rng.normal([0, 0, -0.004], 0.004, (count, 3))
    radii_m = rng.uniform(0.001, 0.0022, count) * (branches.radii_m[branch, point] > 0)
    albedos_rgb = jitter_color(rng, albedo_rgb, count)
    return build_spheres(centers_m, radii_m, albedos_rgb, branches.tassel_ids[branch])


def estimate_emerged_fraction(maturity: float) -> float:
    """Approximate a tassel's box size at this maturity, as a fraction of its open size."""
    return min(1, 0.4 + 0.6 * maturity)
