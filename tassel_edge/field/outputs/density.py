"""The density map: tassels per unit of covered area, on a regular grid."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from tassel_edge.array_types import Float32Array
from tassel_edge.field.survey import Survey
from tassel_edge.geometry.local_projection import LocalProjection
from tassel_edge.geometry.similarity import ComplexPoints

_MIN_PIXEL_COVERAGE = 0.25
_SMOOTHING_SIGMA_CELLS = 3  # about one row spacing, so that crop rows do not appear as stripes


class DensityMap(NamedTuple):
    """A raster of tassel density, in the coordinates of a survey.

    Attributes:
        values: The densities, with north at the top. NaN marks pixels with too little coverage.
        top_left: The position of the raster's top left corner.
        pixel_size: The side of a pixel.
    """

    values: Float32Array
    top_left: complex
    pixel_size: float


def compute_density_map(survey: Survey, max_side_px: int) -> DensityMap:
    """Return the smoothed density of `survey`, with at most about `max_side_px` pixels a side."""
    cell_size = survey.counter.cell
    footprints = [placement.compute_footprint() for _, placement in survey.views]
    corners_cells = np.concatenate(footprints) / cell_size
    west = np.floor(corners_cells.real.min()) - 1
    north = np.ceil(corners_cells.imag.max()) + 1
    extent_hw = np.array([north - corners_cells.imag.min(), corners_cells.real.max() - west]) + 1
    cells_per_px = max(1, np.ceil(extent_hw.max() / max_side_px))
    top_left = complex(west, north) * cell_size
    pixel_size = float(cells_per_px * cell_size)

    def to_pixel_indices(points: ComplexPoints) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        offsets_px = (points - top_left) / pixel_size
        return (-offsets_px.imag).astype(int), offsets_px.real.astype(int)

    size_hw = (extent_hw // cells_per_px + 1).astype(int)
    areas = np.zeros(size_hw, np.float32)
    for cell_centers, covered_areas in survey.counter.iterate_covered_cells():
        np.add.at(areas, to_pixel_indices(cell_centers), covered_areas)
    counts = np.zeros(size_hw, np.float32)
    np.add.at(counts, to_pixel_indices(survey.tassels["point"]), 1)

    is_uncovered = areas <= _MIN_PIXEL_COVERAGE * min(pixel_size**2, areas.max())
    sigma_px = _SMOOTHING_SIGMA_CELLS / cells_per_px
    counts = gaussian_filter(counts, sigma_px, mode="constant")
    areas = gaussian_filter(areas, sigma_px, mode="constant")
    areas[is_uncovered] = np.nan
    return DensityMap(counts / areas, top_left, pixel_size)


def write_density_geotiff(path: Path, density: DensityMap, projection: LocalProjection) -> None:
    """Write `density` as a single-band float32 GeoTIFF, in the CRS of `projection`."""
    import rasterio

    values, top_left, pixel_size = density
    profile = {
        "driver": "GTiff",
        "height": values.shape[0],
        "width": values.shape[1],
        "count": 1,
        "crs": projection.crs.to_wkt(),
        "transform": rasterio.Affine(pixel_size, 0, top_left.real, 0, -pixel_size, top_left.imag),
        "dtype": "float32",
        "nodata": np.nan,
        "compress": "deflate",
    }
    # Python opens the file, because GDAL accepts only paths that are valid UTF-8.
    with path.open("wb") as file, rasterio.open(file, "w", **profile) as dataset:
        dataset.write(values, 1)
        dataset.set_band_description(1, "tassels per square metre")
