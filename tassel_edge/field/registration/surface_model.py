"""The elevation and slope of the ground below each view, from a raster of elevations."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_edge.errors import MediaError, SettingError
from tassel_edge.geometry.local_projection import LocalProjection
from tassel_edge.geometry.similarity import ComplexPoints, to_xy

if TYPE_CHECKING:
    from tassel_edge.media.raster import Raster

_SAMPLES_PER_SIDE = 7
_MIN_VALID_FRACTION = 0.4
_MIN_RADIUS_IN_PIXELS = 1.5  # of a coarse model, whose pixels can exceed a footprint
_ELEVATION_RANGE_M = -500, 9000  # other values are nodata that the file does not declare


class SurfacePlane(NamedTuple):
    """The plane that fits the surface model around one position.

    Attributes:
        elevation_m: The elevation at the position.
        slope: The downhill gradient, as east + north * 1j.
    """

    elevation_m: float
    slope: complex


def validate_surface_model(path: Path) -> None:
    """Raise a `TasselError` unless `path` is a georeferenced raster of elevations."""
    with _open_surface_model(path):
        return


@contextmanager
def _open_surface_model(path: Path) -> Iterator["Raster"]:
    from tassel_edge.media.raster import open_raster

    with open_raster(path) as raster:
        if raster is None:
            raise MediaError("the surface model is not georeferenced.", path=path)
        if not raster.is_grayscale:
            raise SettingError(
                f"surface_model must have one band of elevations, but {path.name} is a color "
                "image. Export the elevation values, and not a rendering of them.",
                parameters=["surface_model"],
            )
        yield raster


def read_surface_planes(
    path: Path, positions: ComplexPoints, radii_m: Float64Array, projection: LocalProjection
) -> list[SurfacePlane | None]:
    """Return the plane within `radii_m` of each of `positions`, or None where there is no data."""
    steps = np.linspace(-1, 1, _SAMPLES_PER_SIDE)
    grid = (steps + 1j * steps[:, None]).ravel()
    planes: list[SurfacePlane | None] = []
    with _open_surface_model(path) as raster:
        min_radius_m = _MIN_RADIUS_IN_PIXELS * max(raster.pixel_wh_m)
        for position, radius_m in zip(positions.tolist(), radii_m.tolist(), strict=True):
            if math.isnan(position.real):
                planes.append(None)
                continue
            offsets = max(radius_m, min_radius_m) * grid
            points_px = raster.to_raster_px(projection.to_lon_lat(position + offsets))
            elevations_m = raster.sample_elevations_m(points_px)
            is_valid = (elevations_m > _ELEVATION_RANGE_M[0]) & (
                elevations_m < _ELEVATION_RANGE_M[1]
            )
            if is_valid.mean() < _MIN_VALID_FRACTION:
                planes.append(None)
                continue
            # Each value belongs to the center of its pixel.
            centers_deg = raster.to_lon_lat(np.floor(points_px[is_valid]) + 0.5)
            centers = projection.to_ground(centers_deg) - position
            planes.append(_fit_plane(centers, elevations_m[is_valid]))
    return planes


def _fit_plane(offsets: ComplexPoints, elevations_m: Float64Array) -> SurfacePlane:
    center, mean_m = offsets.mean(), elevations_m.mean()
    east, north = np.linalg.lstsq(to_xy(offsets - center), elevations_m - mean_m, rcond=1e-3)[0]
    return SurfacePlane(
        float(mean_m - east * center.real - north * center.imag), -complex(east, north)
    )
