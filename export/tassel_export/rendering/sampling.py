"""Random distributions that NumPy's generator does not provide."""

import math

import numpy as np
from numpy.typing import ArrayLike

from tassel_edge.array_types import Float64Array


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def sample_palette(rng: np.random.Generator, palette_rgb: ArrayLike) -> Float64Array:
    """Return a random convex combination of `palette_rgb`, usually dominated by 1 or 2 colors."""
    colors_rgb = np.asarray(palette_rgb, float)
    return np.asarray(rng.dirichlet([0.25] * len(colors_rgb)) @ colors_rgb)


def jitter_color(
    rng: np.random.Generator, color_rgb: ArrayLike, count: int, sigma: float = 0.12
) -> Float64Array:
    """Return (count, 3) variations that differ in brightness by `sigma`, and less in hue."""
    log_gains = rng.normal(0, sigma, (count, 1)) + rng.normal(0, 0.4 * sigma, (count, 3))
    return np.asarray(np.exp(log_gains) * color_rgb)
