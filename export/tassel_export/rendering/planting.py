"""Plant positions: in rows, strips and plots, or uniformly random."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import Float64Array
from tassel_export.rendering.camera import Camera

_MARGIN_M = 0.65  # the distance that leaves extend into the image from a plant outside it


@dataclass(frozen=True, slots=True, eq=False)
class Stand:
    tops_m: Float64Array  # (plant, 3)
    row_indices: NDArray[np.int64]
    row_azimuth_rad: float

    def select_plants(self, mask: NDArray[np.bool_]) -> "Stand":
        return Stand(self.tops_m[mask], self.row_indices[mask], self.row_azimuth_rad)


def plant_rows(
    rng: np.random.Generator,
    camera: Camera,
    *,
    height_m: float,
    row_spacing_m: float,
    plant_spacing_m: float,
) -> Stand:
    """Return rows at a random azimuth on the visible ground, with gaps and sometimes an alley."""
    bounds_m = camera.compute_ground_bounds(height_m, _MARGIN_M)
    radius_m = float(np.linalg.norm(bounds_m[1] - bounds_m[0])) / 2 + row_spacing_m
    along_m, across_m = np.meshgrid(
        np.arange(-radius_m, radius_m, plant_spacing_m),
        np.arange(-radius_m, radius_m, row_spacing_m) + rng.uniform(0, row_spacing_m),
    )
    row_count = len(along_m)
    along_m += rng.uniform(0, plant_spacing_m, (row_count, 1))
    row_indices = np.broadcast_to(np.arange(row_count)[:, None], along_m.shape)
    is_present = rng.random(along_m.shape) > rng.choice([0.02, 0.06, 0.2])
    if rng.random() < 0.18:
        offsets_m = along_m if rng.random() < 0.6 else across_m
        is_present &= np.abs(offsets_m - rng.uniform(-1.5, 1.5)) > rng.uniform(0.3, 0.9)

    azimuth_rad = rng.uniform(0, math.pi)
    if rng.random() < 0.5:  # flights and plot images are usually aligned with the rows
        azimuth_rad = rng.choice([0, math.pi / 2]) + rng.normal(0, 0.05)
    cos, sin = math.cos(azimuth_rad), math.sin(azimuth_rad)
    xy_m = np.stack([along_m, across_m], -1)[is_present] @ [[cos, sin], [-sin, cos]]
    xy_m += bounds_m.mean(axis=0) + rng.normal(0, rng.uniform(0.01, 0.028) * height_m, xy_m.shape)
    row_gains = rng.normal(1, rng.choice([0.01, 0.03, 0.07]), row_count)
    plant_gains = rng.normal(1, rng.uniform(0.015, 0.055), len(xy_m))
    heights_m = height_m * row_gains[row_indices[is_present]] * plant_gains
    stand = Stand(np.column_stack([xy_m, heights_m]), row_indices[is_present], azimuth_rad)
    return stand.select_plants(camera.find_visible_plants(stand.tops_m, _MARGIN_M))


def plant_field(
    rng: np.random.Generator,
    size_m: tuple[float, float],
    *,
    height_m: float,
    row_spacing_m: float,
    plant_spacing_m: float,
    row_azimuth_rad: float,
) -> Stand:
    """Return rows that fill the rectangle from the origin to `size_m`, with missing plants."""
    radius_m = math.hypot(*size_m) / 2
    along_m, across_m = np.meshgrid(
        np.arange(-radius_m, radius_m, plant_spacing_m),
        np.arange(-radius_m, radius_m, row_spacing_m),
    )
    along_m += rng.uniform(0, plant_spacing_m, (len(along_m), 1))
    row_indices = np.indices(along_m.shape)[0].ravel()
    points = (along_m + 1j * across_m).ravel() * np.exp(1j * row_azimuth_rad)
    xy_m = np.column_stack([points.real, points.imag]) + np.divide(size_m, 2)
    xy_m += rng.normal(0, 0.02 * height_m, xy_m.shape)
    heights_m = height_m * rng.normal(1, 0.02, len(along_m))[row_indices]
    heights_m *= rng.normal(1, 0.035, len(xy_m))
    is_present = ((xy_m > 0) & (xy_m < size_m)).all(axis=1) & (rng.random(len(xy_m)) > 0.06)
    stand = Stand(np.column_stack([xy_m, heights_m]), row_indices, row_azimuth_rad)
    return stand.select_plants(is_present)


def scatter_plants(
    rng: np.random.Generator,
    camera: Camera,
    *,
    height_m: float,
    count_per_m2: float,
    max_count: int,
) -> Float64Array:
    """Return the tops of plants at random positions on the visible ground."""
    margin_m = min(_MARGIN_M, 0.1 + height_m / 2)
    bounds_m = camera.compute_ground_bounds(height_m, margin_m)
    count = min(max_count, rng.poisson(count_per_m2 * np.prod(bounds_m[1] - bounds_m[0])))
    xy_m = rng.uniform(bounds_m[0], bounds_m[1], (count, 2))
    tops_m = np.column_stack([xy_m, height_m * rng.uniform(0.65, 1.1, count)])
    return np.asarray(tops_m[camera.find_visible_plants(tops_m, margin_m)])
