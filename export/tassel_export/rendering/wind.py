"""The motion of plants in wind."""

import math
from dataclasses import dataclass

import numpy as np

from tassel_edge.array_types import Float64Array, Int32Array

_GUST_WAVELENGTH_M = 5
_GUST_FREQUENCY_HZ = 0.7
# The squares of the two weights sum to 1, so the sum has the power of one sinusoid.
_GUST_WEIGHT = 0.8
_PLANT_WEIGHT = 0.6
_CROSSWIND_RATIO = 0.5
_FLUTTER_RATIO = 0.5


@dataclass(frozen=True, slots=True, eq=False)
class Wind:
    """Waves that travel across the canopy, plus each plant's own oscillation.

    Attributes:
        sway_m: The amplitude of a plant's top along the wind: sqrt(2) times its RMS displacement.
            Across the wind, and at a leaf tip relative to its stem, the amplitude is half of that.
        axes: (2, 2) the unit vectors along and across the wind.
        gust_phases_rad: (plant, 2) along and across the wind, like the next two.
    """

    sway_m: float
    axes: Float64Array
    gust_phases_rad: Float64Array
    plant_phases_rad: Float64Array
    plant_frequencies_hz: Float64Array

    @classmethod
    def from_rng(cls, rng: np.random.Generator, plants_xy_m: Float64Array, sway_m: float) -> "Wind":
        azimuth_rad = rng.uniform(0, math.tau)
        cos, sin = math.cos(azimuth_rad), math.sin(azimuth_rad)
        axes = np.array([[cos, sin], [-sin, cos]])
        return cls(
            sway_m,
            axes,
            gust_phases_rad=-math.tau / _GUST_WAVELENGTH_M * plants_xy_m @ axes.T,
            plant_phases_rad=rng.uniform(0, math.tau, plants_xy_m.shape),
            plant_frequencies_hz=rng.uniform(0.8, 1.3, plants_xy_m.shape),
        )

    def compute_sway(self, time_s: float) -> Float64Array:
        """Return the (plant, 3) displacement of each plant's top, in meters."""
        gusts = np.sin(self.gust_phases_rad + math.tau * _GUST_FREQUENCY_HZ * time_s)
        plants = np.sin(self.plant_phases_rad + math.tau * self.plant_frequencies_hz * time_s)
        amplitudes_m = self.sway_m * np.array([1, _CROSSWIND_RATIO])
        sway_xy_m = (_GUST_WEIGHT * gusts + _PLANT_WEIGHT * plants) * amplitudes_m @ self.axes
        return np.column_stack([sway_xy_m, np.zeros(len(sway_xy_m))])

    def compute_flutter(self, leaf_indices: Int32Array, time_s: float) -> Float64Array:
        """Return the (leaf, 3) displacement of each leaf tip relative to its stem, in meters."""
        # Irrational multiples of the index are equidistributed, so they need no stored state.
        phases = np.outer(leaf_indices, np.sqrt([2, 3, 5])) % 1
        frequencies_hz = 1.5 + np.outer(leaf_indices, np.sqrt([7, 11, 13])) % 1
        amplitude_m = _FLUTTER_RATIO * self.sway_m / math.sqrt(3)
        return np.asarray(amplitude_m * np.sin(math.tau * (phases + frequencies_hz * time_s)))
