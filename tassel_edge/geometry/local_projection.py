"""A local map projection in metres."""

import numpy as np
import pyproj
from numpy.typing import ArrayLike

from tassel_edge.array_types import Float64Array
from tassel_edge.geometry.similarity import ComplexPoints, to_complex_points


class LocalProjection:
    """A transverse Mercator projection centered on one site.

    Unlike UTM, it has unit scale at the site, and its grid north there is true north.
    """

    def __init__(self, lon_deg: float, lat_deg: float) -> None:
        self.crs = pyproj.CRS(
            proj="tmerc", lon_0=round(lon_deg, 5), lat_0=round(lat_deg, 5), datum="WGS84"
        )
        self._projection = pyproj.Proj(self.crs)

    def to_ground(self, lon_lat_deg: ArrayLike) -> ComplexPoints:
        """Project WGS 84 (longitude, latitude) pairs to east + north * 1j, in metres."""
        lon_deg, lat_deg = np.reshape(lon_lat_deg, (-1, 2)).T.tolist()
        return to_complex_points(np.column_stack(self._projection(lon_deg, lat_deg)))

    def to_lon_lat(self, points: ComplexPoints) -> Float64Array:
        """Convert ground points to (n, 2) WGS 84 longitude and latitude, in degrees."""
        return np.column_stack(
            self._projection(points.real.tolist(), points.imag.tolist(), inverse=True)
        )
