"""The overview mosaic of a survey, as a Cloud Optimized GeoTIFF."""

import math
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tassel_edge.field.orthoimage import PixelGrid, PreviewLoader, render_orthoimage
from tassel_edge.field.preview import compute_preview_scale
from tassel_edge.field.survey import Survey
from tassel_edge.geometry.local_projection import LocalProjection
from tassel_edge.media.derived_products import OVERVIEW_SOFTWARE

# The compressed file is built in memory, at under one byte per pixel.
_MAX_PIXEL_COUNT = 50e6
_MAX_ORTHOMOSAIC_PIXEL_COUNT = 8e6  # the user has the original, and counting it is fast
_MAX_SIDE_PX = 32_768
_TILE_SIDE_PX = 256
_BLOCK_SIDE_PX = 4 * _TILE_SIDE_PX
_JPEG_QUALITY = 80
_GDAL_OPTIONS = {"GDAL_CACHEMAX": 32 * 2**20, "GDAL_TIFF_INTERNAL_MASK": True}


def write_overview(
    path: Path, survey: Survey, projection: LocalProjection, load_preview: PreviewLoader
) -> None:
    """Write the mosaic of a georeferenced survey, unless none of its views has a preview."""
    import rasterio
    import rasterio.shutil

    grid = _plan_grid(survey)
    top_left, pixel_size, (height, width) = grid
    profile = {
        "driver": "GTiff",
        "height": height,
        "width": width,
        "count": 3,
        "dtype": "uint8",
        "crs": projection.crs.to_wkt(),
        "transform": rasterio.Affine(pixel_size, 0, top_left.real, 0, -pixel_size, top_left.imag),
        "tiled": True,
        "blockxsize": _TILE_SIDE_PX,
        "blockysize": _TILE_SIDE_PX,
        "sparse_ok": True,
        "photometric": "ycbcr",
        "compress": "jpeg",
        "jpeg_quality": _JPEG_QUALITY,  # encoding twice at one quality loses almost nothing
    }
    # GDAL's COG driver only copies a complete dataset, and accepts only paths that are valid UTF-8.
    with (
        rasterio.Env(**_GDAL_OPTIONS),
        rasterio.MemoryFile() as tiled_file,
        rasterio.MemoryFile() as optimized_file,
    ):
        with tiled_file.open(**profile) as dataset:
            dataset.update_tags(TIFFTAG_SOFTWARE=OVERVIEW_SOFTWARE)
            if not _write_blocks(dataset, survey, grid, load_preview):
                return
        rasterio.shutil.copy(
            tiled_file.name,
            optimized_file.name,
            driver="COG",
            compress="JPEG",
            quality=_JPEG_QUALITY,
            blocksize=_TILE_SIDE_PX,
            overview_resampling="AVERAGE",
            sparse_ok=True,
        )
        with path.open("wb") as file:
            shutil.copyfileobj(optimized_file, file)


def _plan_grid(survey: Survey) -> PixelGrid:
    """Return a grid around all views, at the resolution of their previews if the limits allow."""
    corners = np.concatenate([placement.compute_footprint() for _, placement in survey.views])
    width, height = float(np.ptp(corners.real)), float(np.ptp(corners.imag))
    preview_gsd = statistics.median(
        placement.gsd / compute_preview_scale(placement.size_hw, reference.observation.tassel_px)
        for reference, placement in survey.views
    )
    max_pixel_count = _MAX_ORTHOMOSAIC_PIXEL_COUNT if survey.kind == "mosaic" else _MAX_PIXEL_COUNT
    pixel_size = max(
        preview_gsd, math.sqrt(width * height / max_pixel_count), max(width, height) / _MAX_SIDE_PX
    )
    size_hw = math.ceil(height / pixel_size), math.ceil(width / pixel_size)
    return PixelGrid(complex(corners.real.min(), corners.imag.max()), pixel_size, size_hw)


def _write_blocks(
    dataset: Any, survey: Survey, grid: PixelGrid, load_preview: PreviewLoader
) -> bool:
    """Render and write the blocks that contain imagery, and return whether there are any."""
    has_imagery = False
    for rows, columns in _iterate_blocks(grid):
        image_bgr, is_valid = render_orthoimage(
            survey, grid.crop_window(rows, columns), load_preview
        )
        if is_valid.any():
            window = (rows.start, rows.stop), (columns.start, columns.stop)
            dataset.write(image_bgr.transpose(2, 0, 1)[::-1], window=window)
            dataset.write_mask(is_valid, window=window)
            has_imagery = True
    return has_imagery


def _iterate_blocks(grid: PixelGrid) -> Iterator[tuple[slice, slice]]:
    height, width = grid.size_hw
    for top in range(0, height, _BLOCK_SIDE_PX):
        for left in range(0, width, _BLOCK_SIDE_PX):
            bottom, right = min(height, top + _BLOCK_SIDE_PX), min(width, left + _BLOCK_SIDE_PX)
            yield slice(top, bottom), slice(left, right)
