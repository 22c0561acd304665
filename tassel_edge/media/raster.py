"""Windowed reading of orthomosaics with rasterio, which the `field` extra installs."""

import itertools
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, unquote_to_bytes

import cv2
import numpy as np
import pyproj
import rasterio
from numpy.typing import ArrayLike, NDArray
from rasterio.enums import MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from tassel_edge.array_types import Float64Array, UInt8Array
from tassel_edge.errors import MediaError
from tassel_edge.io.files import open_input
from tassel_edge.media.bit_depth import compute_highlight_level, select_white_level, to_8_bit
from tassel_edge.media.geotiff import (
    compute_gsd,
    compute_valid_mask,
    find_bgr_bands,
    lacks_visible_bands,
)
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.raster_sidecars import find_prj_file, find_world_file, validate_tiff_sidecars

RasterWindow = tuple[int, int, int, int]  # left, top, width and height, in raster pixels

# A driver is always named, because formats such as VRT and WMS open other files and URLs.
_DRIVERS_BY_SIGNATURE = {
    b"\0\0\0\x0cjP  ": "JP2OpenJPEG",
    b"\xff\x4f\xff\x51": "JP2OpenJPEG",
    b"\xff\xd8\xff": "JPEG",
    b"\x89PNG": "PNG",
    b"BM": "BMP",
    b"RIFF": "WEBP",
}
_MAX_PRJ_MB = 1
_FOOT_M = 0.3048
_GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 128 << 20,  # bytes; the default is 5% of the physical memory
    # With a directory listing, GDAL would match the names of sidecars in any letter case.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # this code path does not report a truncated file
}
_SAMPLE_WINDOW_PX = 768
_SPARSE_GRID_SIZE = 7  # sample windows per side
_MIN_SAMPLE_VALID_FRACTION = 0.3
_PIXEL_SAMPLE_STRIDE = 17
_MIN_BORDER_PX = 48  # wider than any shadow
_MAX_SQUARE_ASPECT_RATIO = 1.01  # more elongated pixels are resampled

_MAX_SIDE_PX = 500_000  # 2.5 km at a GSD of 5 mm
_MAX_BAND_COUNT = 500  # enough for a hyperspectral cube
_MAX_BLOCK_MB = 2000  # GDAL decodes a complete tile or strip at a time
_MAX_PIXEL_ASPECT_RATIO = 10  # on the ground; equal steps in degrees reach this at 84 degrees north


class Raster:
    """An open georeferenced raster. Use `open_raster` to create one.

    Attributes:
        path: The file.
        size_hw: The height and width in pixels.
        pixel_wh_m: The width and height of the center pixel on the WGS 84 ellipsoid.
    """

    def __init__(self, path: Path, dataset: Any, crs: pyproj.CRS) -> None:
        self.path = path
        self.size_hw: tuple[int, int] = dataset.shape
        self._dataset = dataset
        self._validate_limits()
        self._color_interpretations: list[str] = [color.name for color in dataset.colorinterp]
        self._wgs84_from_crs = pyproj.Transformer.from_crs(crs, "OGC:CRS84", always_xy=True)
        self.pixel_wh_m = self._measure_pixel_size(crs.name)

    @property
    def is_grayscale(self) -> bool:
        """Whether the raster has fewer than three bands."""
        return bool(self._dataset.count < 3)

    @property
    def is_infrared(self) -> bool:
        """Whether the band labels show that infrared takes the role of red, green or blue."""
        labels = zip(self._dataset.descriptions, self._color_interpretations, strict=True)
        return lacks_visible_bands([description or color for description, color in labels])

    @property
    def is_8_bit_rgb(self) -> bool:
        """Whether the bands are those of an RGB camera's mosaic, unlike a reflectance map's."""
        return bool(self._dataset.dtypes[0] == "uint8" and self._dataset.count <= 4)

    @property
    def is_lossy(self) -> bool:
        """Whether the format or the compression method usually discards detail."""
        method = self._dataset.profile.get("compress") or self._dataset.driver
        return bool(re.search("jpeg|webp", method, re.IGNORECASE))

    def to_lon_lat(self, points_px: ArrayLike) -> Float64Array:
        """Return the WGS 84 longitude and latitude of each point, with shape (n, 2).

        Args:
            points_px: Points (x, y) in raster pixels, with shape (n, 2).
        """
        crs_from_raster = np.reshape(self._dataset.transform, (3, 3))[:2]
        x, y = crs_from_raster[:, :2] @ np.asarray(points_px, float).T + crs_from_raster[:, 2:]
        return np.column_stack(self._wgs84_from_crs.transform(x, y))

    def to_raster_px(self, lon_lat_deg: Float64Array) -> Float64Array:
        """Return the (x, y) raster position of each of the (n, 2) points. Inverts `to_lon_lat`."""
        lons_deg, lats_deg = lon_lat_deg.T
        x, y = self._wgs84_from_crs.transform(lons_deg, lats_deg, direction="INVERSE")
        raster_from_crs = np.reshape(~self._dataset.transform, (3, 3))[:2]
        return np.asarray(raster_from_crs @ [x, y, np.ones_like(x)]).T

    def sample_elevations_m(self, points_px: Float64Array) -> Float64Array:
        """Return the first band at (n, 2) raster positions, in meters; NaN where it has no data."""
        dataset = self._dataset
        values = np.full(len(points_px), math.nan)
        is_inside = ((points_px >= 0) & (points_px < self.size_hw[::-1])).all(axis=1)
        for index in np.flatnonzero(is_inside):
            window = Window(*points_px[index].astype(int).tolist(), 1, 1)
            values[index] = dataset.read(1, window=window).item()
        values[values == dataset.nodata] = math.nan
        is_feet = re.search("ft|f(oo|ee)t", dataset.units[0] or "", re.IGNORECASE)
        unit_m = _FOOT_M if is_feet else 1
        return np.asarray(unit_m * (values * dataset.scales[0] + dataset.offsets[0]))

    def iterate_sample_windows(self) -> Iterator[RasterWindow]:
        """Yield small windows that contain valid pixels, in order of distance from the center.

        The windows come from a sparse grid or, if that yields none, from a grid without gaps.
        """
        has_samples = False
        for window in self._iterate_valid_windows(_SPARSE_GRID_SIZE, _MIN_SAMPLE_VALID_FRACTION):
            has_samples = True
            yield window
        if not has_samples:
            dense_grid_size = math.ceil(max(self.size_hw) / _SAMPLE_WINDOW_PX)
            yield from self._iterate_valid_windows(dense_grid_size, 0)

    def read_valid_mask(self, window: RasterWindow) -> NDArray[np.bool_]:
        """Return the valid-pixel mask of `window`, as `geotiff.compute_valid_mask` defines it.

        Args:
            window: The left, top, width and height in raster pixels.
        """
        band_indices = [0] if self.is_grayscale else self._find_bgr_bands()
        return self._compute_window_mask(self._read_bands(band_indices, window), window)

    def estimate_white_level(self) -> float:
        """Return the sample value that maps to 255. All windows of the raster share it."""
        if self._dataset.dtypes[0] == "uint8":
            return 255
        highlight_level = 0.0
        for window in itertools.islice(self.iterate_sample_windows(), _SPARSE_GRID_SIZE**2):
            bands, valid_mask = self._read_bgr_bands_and_mask(window)
            subsample = bands[:, valid_mask][:, ::7]
            highlight_level = max(highlight_level, compute_highlight_level(subsample))
        return select_white_level(highlight_level)

    def read_window(
        self, window: RasterWindow, white_level: float
    ) -> tuple[ImagePyramid, UInt8Array]:
        """Read `window` as an 8-bit BGR image.

        Args:
            window: The left, top, width and height in raster pixels.
            white_level: The sample value that maps to 255.

        Returns:
            The image, resampled to square pixels and black at invalid pixels, and the mask, which
            is 255 at valid pixels and 0 elsewhere. The mask is not resampled.
        """
        bands, valid_mask = self._read_bgr_bands_and_mask(window)
        if bands.dtype != np.uint8 or white_level != 255:
            bands = to_8_bit(bands, white_level)
        mask = valid_mask.view(np.uint8) * np.uint8(255)
        image_bgr: Any = cv2.merge([band & mask for band in bands])
        short_side_m = min(self.pixel_wh_m)
        if max(self.pixel_wh_m) > _MAX_SQUARE_ASPECT_RATIO * short_side_m:
            window_wh_m = np.multiply(window[2:], self.pixel_wh_m)
            size_wh = np.rint(window_wh_m / short_side_m).astype(int).tolist()
            image_bgr = cv2.resize(image_bgr, size_wh, interpolation=cv2.INTER_CUBIC)
        image = ImagePyramid.from_array(image_bgr, str(self.path))
        return image.with_gsd(compute_gsd(self.pixel_wh_m)), mask

    def sample_pixels(self, windows: Iterable[RasterWindow]) -> UInt8Array:
        """Return a subsample of the valid pixels in `windows` as 8-bit BGR, with shape (n, 3)."""
        samples = []
        for window in windows:
            bands, valid_mask = self._read_bgr_bands_and_mask(window)
            samples.append(bands[:, valid_mask][:, ::_PIXEL_SAMPLE_STRIDE].T)
        pixels = np.concatenate(samples)
        return pixels if pixels.dtype == np.uint8 else to_8_bit(pixels, self.estimate_white_level())

    def _validate_limits(self) -> None:
        dataset = self._dataset
        height, width = self.size_hw
        if max(height, width) > _MAX_SIDE_PX or dataset.count > _MAX_BAND_COUNT:
            raise MediaError(
                f"{width} x {height} pixels in {dataset.count} bands exceeds the limits of "
                f"{_MAX_SIDE_PX:,} on a side and {_MAX_BAND_COUNT} bands.",
                path=self.path,
            )
        dtype = dataset.dtypes[0]
        if "complex" in dtype:
            raise MediaError(f"the data type {dtype} is not supported.", path=self.path)
        pixel_bytes = dataset.count * np.dtype(dtype).itemsize
        if math.prod(dataset.block_shapes[0]) * pixel_bytes > _MAX_BLOCK_MB * 1e6:
            raise MediaError(
                f"the block size exceeds the limit of {_MAX_BLOCK_MB:,} MB. "
                "Save the raster in tiles, for example with `gdal_translate -co TILED=YES`.",
                path=self.path,
            )

    def _measure_pixel_size(self, crs_name: str) -> tuple[float, float]:
        # Even a map unit named "metre" can differ from a ground meter, so use geodesic distances.
        center_px = np.divide(self.size_hw[::-1], 2)
        center, right, below = self.to_lon_lat(center_px + np.array([[0, 0], [1, 0], [0, 1]]))
        ellipsoid = pyproj.Geod(ellps="WGS84")
        _, _, width_m = ellipsoid.inv(*center, *right)
        _, _, height_m = ellipsoid.inv(*center, *below)
        if not 0 < width_m * height_m < math.inf:
            raise MediaError(
                f"the coordinates are outside the domain of the CRS, {crs_name}.", path=self.path
            )
        if max(width_m, height_m) > _MAX_PIXEL_ASPECT_RATIO * min(width_m, height_m):
            raise MediaError(
                f"the pixel size is {width_m:.2g} x {height_m:.2g} m, which exceeds the aspect "
                f"ratio limit of {_MAX_PIXEL_ASPECT_RATIO}. Check the CRS and the geotransform.",
                path=self.path,
            )
        return width_m, height_m

    def _iterate_valid_windows(
        self, grid_size: int, min_valid_fraction: float
    ) -> Iterator[RasterWindow]:
        for window in self._create_sample_grid(grid_size):
            _, valid_mask = self._read_bgr_bands_and_mask(window)
            if valid_mask.mean() > min_valid_fraction:
                yield window

    def _create_sample_grid(self, grid_size: int) -> list[RasterWindow]:
        """Return the distinct windows of a square grid, sorted by distance from the center."""
        height, width = (min(side_px, _SAMPLE_WINDOW_PX) for side_px in self.size_hw)
        max_top = self.size_hw[0] - height
        max_left = self.size_hw[1] - width
        normalized_positions = sorted(
            itertools.product(np.linspace(0, 1, grid_size), repeat=2),
            key=lambda position: math.dist(position, (0.5, 0.5)),
        )
        windows = [
            (int(x * max_left), int(y * max_top), width, height) for x, y in normalized_positions
        ]
        return list(dict.fromkeys(windows))

    def _read_bgr_bands_and_mask(
        self, window: RasterWindow
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        bands = self._read_bands(self._find_bgr_bands(), window)
        valid_mask = self._compute_window_mask(bands, window)
        if valid_mask.all():
            valid_mask &= ~_detect_unmasked_border(bands)
        return bands, valid_mask

    def _read_bands(self, band_indices: list[int], window: RasterWindow) -> NDArray[Any]:
        band_numbers = [index + 1 for index in band_indices]
        return np.asarray(self._dataset.read(band_numbers, window=Window(*window)))

    def _compute_window_mask(self, bands: NDArray[Any], window: RasterWindow) -> NDArray[np.bool_]:
        alpha = None
        if "alpha" in self._color_interpretations:
            alpha = self._read_bands([self._color_interpretations.index("alpha")], window)[0]
        mask_band = None
        if self._has_mask_band():
            mask_band = self._dataset.dataset_mask(window=Window(*window))
        valid_mask = compute_valid_mask(
            bands, alpha=alpha, nodata=self._dataset.nodata, mask_band=mask_band
        )
        return np.ones(bands.shape[1:], bool) if valid_mask is None else valid_mask

    def _has_mask_band(self) -> bool:
        """Return whether GDAL's mask is stored, instead of derived from alpha or nodata."""
        flags = set(self._dataset.mask_flag_enums[0])
        return flags != {MaskFlags.nodata} and not flags & {MaskFlags.all_valid, MaskFlags.alpha}

    def _find_bgr_bands(self) -> list[int]:
        bgr_bands = find_bgr_bands(self._dataset.descriptions, self._color_interpretations)
        if bgr_bands is None:
            raise MediaError(
                f"cannot identify red, green and blue among the {self._dataset.count} bands. "
                "Set their color interpretation, for example with `gdal_edit -colorinterp_1 red`.",
                path=self.path,
            )
        return bgr_bands


@contextmanager
def open_raster(path: Path) -> Iterator[Raster | None]:
    """Yield the open raster, or None if the image is not georeferenced.

    The geotransform can come from a world file, and the CRS from a .prj or .aux.xml file.

    Args:
        path: A TIFF, JPEG 2000, JPEG, PNG, BMP or WebP file.

    Raises:
        MediaError: The file is corrupt, exceeds a limit, or has invalid or incomplete
            georeferencing.
    """
    try:
        with rasterio.Env(**_GDAL_OPTIONS):
            validate_tiff_sidecars(path)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", NotGeoreferencedWarning)
                dataset = _open_dataset(path.absolute())
            with dataset:
                # GDAL would open this file with any driver, when it looks for a mask.
                if "OVERVIEW_FILE" in map(str.upper, dataset.tags(ns="OVERVIEWS")):
                    raise MediaError(
                        "the metadata refers to another file as OVERVIEW_FILE. Save a copy "
                        "without it, for example with `gdal_translate`.",
                        path=path,
                    )
                crs = _read_crs(path, dataset)
                yield Raster(path, dataset, crs.to_2d()) if crs else None
    except RasterioError as error:
        raise MediaError("the image is truncated or corrupt.", path=path) from error
    except OSError as error:
        raise MediaError(f"{error.strerror}.", path=error.filename or path) from error
    except pyproj.exceptions.ProjError as error:
        raise MediaError("the CRS cannot be transformed to WGS 84.", path=path) from error


def _read_crs(path: Path, dataset: Any) -> pyproj.CRS | None:
    """Return the CRS, or None if the image has neither a world file nor complete georeferencing."""
    has_transform = not dataset.transform.is_identity
    if has_transform and dataset.crs:
        return pyproj.CRS(dataset.crs.to_wkt())
    if has_transform and (prj_path := find_prj_file(path)):
        return _read_prj_file(prj_path)
    world_path = find_world_file(path)
    if world_path is None:
        return None
    if has_transform:
        cause = (
            f"the world file {world_path.name} gives no CRS. Write the CRS to "
            f"{path.stem}.prj, as WKT or as a code such as EPSG:32615"
        )
    else:
        cause = f"the world file {world_path.name} is not six lines of one number each. Correct it"
    raise MediaError(f"{cause}, or remove the world file to count without positions.", path=path)


def _read_prj_file(path: Path) -> pyproj.CRS:
    with open_input(path, _MAX_PRJ_MB) as file:
        text = file.read().decode("utf-8-sig", errors="replace").strip()
    try:
        # PROJ strings are not accepted, because they can name grid files and URLs.
        if match := re.fullmatch(r"EPSG:\s*(\d+)", text, re.IGNORECASE):
            return pyproj.CRS.from_epsg(match[1])
        return pyproj.CRS.from_wkt(text)
    except pyproj.exceptions.CRSError as error:
        raise MediaError(
            "not a valid CRS. Write it as WKT or as a code such as EPSG:32615.", path=path
        ) from error


def _select_driver(path: Path) -> str:
    with open_input(path) as file:
        header = file.read(8)
    for signature, driver in _DRIVERS_BY_SIGNATURE.items():
        if header.startswith(signature):
            return driver
    return "GTiff"


def _open_dataset(path: Path) -> Any:
    def open_quoted_path(quoted_path: str, mode: str = "rb") -> IO[Any]:
        return Path(os.fsdecode(unquote_to_bytes(quoted_path))).open(mode)

    driver = _select_driver(path)
    try:
        return rasterio.open(path, driver=driver)
    except UnicodeEncodeError:  # GDAL requires UTF-8 paths; old SD cards can use other encodings
        return rasterio.open(quote(os.fsencode(path)), driver=driver, opener=open_quoted_path)


def _detect_unmasked_border(bands: NDArray[Any]) -> NDArray[np.bool_] | np.bool_:
    """Return a mask of large pure black or white regions, which pad mosaics that have no mask."""
    stride = 4
    subsample = bands[:, ::stride, ::stride]
    max_value = 1 if bands.dtype.kind == "f" else np.iinfo(bands.dtype).max
    is_saturated = (subsample == 0).all(axis=0) | (subsample == max_value).all(axis=0)
    kernel_px = _MIN_BORDER_PX // stride + 1
    kernel = np.ones((kernel_px, kernel_px), np.uint8)
    border_mask = cv2.morphologyEx(is_saturated.view(np.uint8), cv2.MORPH_OPEN, kernel)
    if not border_mask.any():
        return np.False_
    _, height, width = bands.shape
    return np.asarray(cv2.resize(border_mask, (width, height), interpolation=cv2.INTER_NEAREST) > 0)
