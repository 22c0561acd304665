"""The traits that differ between maize varieties, and between dates."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_export.rendering.sampling import sample_log_uniform, sample_palette

_TASSEL_ALBEDOS_RGB = [
    (0.36, 0.42, 0.10),  # yellow-green
    (0.50, 0.45, 0.11),  # yellow
    (0.52, 0.48, 0.17),  # straw
    (0.58, 0.54, 0.26),  # cream
    (0.62, 0.63, 0.45),  # white
    (0.45, 0.33, 0.14),  # tan
    (0.52, 0.36, 0.27),  # pink
    (0.28, 0.16, 0.13),  # purple
    (0.29, 0.40, 0.14),  # green
    (0.44, 0.52, 0.24),  # pale green
]
_ANTHER_ALBEDOS_RGB = [(0.6, 0.55, 0.15), (0.5, 0.55, 0.2), (0.45, 0.22, 0.2), (0.4, 0.27, 0.1)]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class LeafTraits:
    albedo_rgb: Float64Array
    length_m: float
    width_m: float
    inclination_rad: float  # from the vertical, at the stem
    bend_rad: float  # accumulated at the tip
    twist_rad: float
    ripple: float
    internode_m: float
    senescence: float  # from 0, green, to 1, dry


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class TasselTraits:
    albedo_rgb: Float64Array
    other_albedo_rgb: Float64Array  # of a few plants
    anther_albedo_rgb: Float64Array | None  # None outside anthesis
    branch_count: int
    branch_length_m: float
    branch_radius_m: float
    spread_rad: float  # of open branches from the central spike
    droop_rad: float
    peduncle_m: float  # the height of a mature tassel above the flag leaf
    roughness: float  # of the spikelets

    def estimate_size_m(self, tilt_rad: float) -> float:
        """Approximate an open tassel's box size in a view with this tilt."""
        width_m = 0.04 + 1.15 * self.branch_length_m * math.sin(self.spread_rad + 0.15)
        height_m = 1.4 * self.branch_length_m * math.sin(tilt_rad) + 0.5 * width_m
        return max(0.11, math.sqrt(width_m * max(width_m, height_m)))


def sample_leaf_albedo(rng: np.random.Generator) -> Float64Array:
    """Return a random RGB leaf albedo between blue-green and olive."""
    hue = np.array([rng.uniform(0.28, 0.85), 1, rng.uniform(0.1, 0.6)])
    return np.asarray(hue * sample_log_uniform(rng, 0.08, 0.23))


def sample_leaf_traits(rng: np.random.Generator) -> LeafTraits:
    erectness = rng.random()
    return LeafTraits(
        albedo_rgb=sample_leaf_albedo(rng),
        length_m=rng.uniform(0.6, 0.98),
        width_m=rng.uniform(0.068, 0.135),
        inclination_rad=math.radians(44 - 30 * erectness + rng.uniform(-5, 5)),
        bend_rad=math.radians(rng.uniform(55, 135) * (1 - 0.55 * erectness)),
        twist_rad=rng.uniform(0.4, 1.3),
        ripple=rng.uniform(0.04, 0.33),
        internode_m=rng.uniform(0.11, 0.17),
        senescence=rng.choice([0, 0.1, 0.35, 0.9], p=[0.62, 0.24, 0.1, 0.04]) * rng.uniform(0.5, 1),
    )


def sample_tassel_traits(rng: np.random.Generator) -> TasselTraits:
    brightness = rng.uniform(0.68, 1.2)
    branch_count = int(rng.choice([2, 4, 5, 6, 7, 8, 10, 13, 18]))
    is_shedding = rng.random() < 0.35
    return TasselTraits(
        albedo_rgb=sample_palette(rng, _TASSEL_ALBEDOS_RGB) * brightness,
        other_albedo_rgb=sample_palette(rng, _TASSEL_ALBEDOS_RGB) * brightness,
        anther_albedo_rgb=sample_palette(rng, _ANTHER_ALBEDOS_RGB) if is_shedding else None,
        branch_count=branch_count,
        branch_length_m=rng.uniform(0.12, 0.24),
        branch_radius_m=rng.uniform(0.0021, 0.0058 - 0.0001 * branch_count),
        spread_rad=math.radians(rng.triangular(5, 35, 72)),
        droop_rad=rng.choice([0.25, 0.6, 1.3], p=[0.45, 0.4, 0.15]) * rng.random(),
        peduncle_m=rng.uniform(0, 0.16),
        roughness=rng.uniform(0.08, 0.35),
    )


def sample_compact_tassel_traits(rng: np.random.Generator) -> TasselTraits:
    """Sample a variety whose short, thick branches stay close to the spike."""
    return replace(
        sample_tassel_traits(rng),
        branch_count=int(rng.integers(6, 17)),
        branch_length_m=rng.uniform(0.11, 0.18),
        branch_radius_m=rng.uniform(0.004, 0.007),
        spread_rad=math.radians(rng.uniform(8, 26)),
        droop_rad=rng.uniform(0, 0.2),
    )
