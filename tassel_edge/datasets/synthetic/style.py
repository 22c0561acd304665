"""The appearance parameters of a rendered field."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tassel_edge.array_types import Float64Array

_SOIL_PALETTE_BGR = [(50, 70, 100), (45, 55, 65), (150, 175, 200), (60, 80, 150), (185, 195, 205)]
_LEAF_PALETTE_BGR = [
    (55, 125, 75),
    (90, 135, 85),
    (45, 150, 110),
    (125, 175, 135),
    (60, 160, 70),
    (120, 150, 90),
]
_TASSEL_PALETTE_BGR = [
    (115, 195, 205),  # straw
    (125, 205, 190),  # newly emerged
    (205, 232, 235),  # white
    (160, 175, 215),  # pink
    (135, 210, 170),  # green
    (110, 160, 195),  # after pollen shed
    (165, 215, 210),  # cream
]


@dataclass(frozen=True, slots=True)
class RenderStyle:
    """Colors, plant shapes and lighting. The defaults are a mature crop in diffuse light.

    Lengths are in tassel sizes, of about 0.17 m.

    Attributes:
        soil_bgr: The base color of the soil.
        leaf_bgr: The base color of the leaves.
        tassel_bgr: The base color of the tassels.
        leaf_length: The nominal leaf length.
        leaf_width: The half-width of a leaf, as a fraction of its length.
        midrib_contrast: How much lighter the midrib is than the blade, from 0 to 1.
        specular_fraction: The fraction of leaves that reflect the sky.
        senescent_fraction: The fraction of leaves that have yellowed.
        shadow: The shadow opacity, from 0 to 1.
        spacing: The plant spacing, relative to 0.23 m within rows that are 0.75 m apart.
        litter: The number of straws per unit area.
        weeds: The number of weeds per unit area.
        branch_count: The nominal number of branches per tassel.
        branch_width: The width of a tassel branch.
        branch_angle_rad: The angle between a branch and the spike. It is small at emergence.
        branch_bend_rad: The increase of that angle from the base of a branch to its tip.
        lean: The tilt of the tassels, from 0 (top view) to 1 (side view).
        log_size_sigma: The standard deviation of the logarithm of the tassel size.
        blur: The standard deviation of the Gaussian lens blur.
    """

    soil_bgr: ArrayLike = _SOIL_PALETTE_BGR[0]
    leaf_bgr: ArrayLike = _LEAF_PALETTE_BGR[0]
    tassel_bgr: ArrayLike = _TASSEL_PALETTE_BGR[0]
    leaf_length: float = 2.4
    leaf_width: float = 0.06
    midrib_contrast: float = 0.3
    specular_fraction: float = 0.25
    senescent_fraction: float = 0
    shadow: float = 0.5
    spacing: float = 1
    litter: float = 1.0
    weeds: float = 0.05
    branch_count: int = 8
    branch_width: float = 0.04
    branch_angle_rad: float = 0.85
    branch_bend_rad: float = 0.3
    lean: float = 0.25
    log_size_sigma: float = 0.16
    blur: float = 0.016

    @classmethod
    def from_rng(cls, rng: np.random.Generator) -> "RenderStyle":
        """Return a style whose parameters are sampled with `rng`."""
        branch_count = int(rng.integers(4, 20))
        return cls(
            soil_bgr=_sample_palette(rng, _SOIL_PALETTE_BGR),
            leaf_bgr=_sample_palette(rng, _LEAF_PALETTE_BGR),
            tassel_bgr=_sample_palette(rng, _TASSEL_PALETTE_BGR),
            leaf_length=rng.uniform(1.4, 3.4),
            leaf_width=rng.uniform(0.045, 0.085),
            midrib_contrast=rng.uniform(0, 1),
            specular_fraction=rng.uniform(0, 0.7),
            senescent_fraction=rng.choice([0, 0, 0.2]) * rng.random(),
            shadow=rng.uniform(0.1, 0.75),
            spacing=rng.uniform(0.7, 1.5),
            litter=rng.choice([0, 1, 5, 5]) * rng.random(),
            weeds=rng.choice([0, 0.3, 1]) * rng.random(),
            branch_count=branch_count,
            branch_width=rng.uniform(0.018, 0.075 - 0.0015 * branch_count),
            branch_angle_rad=rng.uniform(0.35, 1.2),
            branch_bend_rad=rng.uniform(0, 1.1),
            lean=rng.choice([0.2, 0.5, 1]) * rng.uniform(0.5, 1),
            log_size_sigma=rng.uniform(0.1, 0.26),
            blur=rng.uniform(0.006, 0.022),
        )


def _sample_palette(
    rng: np.random.Generator, palette_bgr: Sequence[tuple[int, int, int]]
) -> Float64Array:
    """Return a random convex combination of the colors, with a random brightness."""
    weights = rng.dirichlet([0.2] * len(palette_bgr))
    return np.asarray(weights @ palette_bgr * rng.uniform(0.85, 1.15))
