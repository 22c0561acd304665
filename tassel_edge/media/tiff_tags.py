"""Parsers for TIFF, GeoTIFF and GDAL tags that need neither GDAL nor PROJ.

They supply the inputs of the rules in `geotiff`, as rasterio does in `raster`.
"""

import io
import logging
import math
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from tassel_edge.io.files import open_input
from tassel_edge.media.geotiff import find_bgr_bands, lacks_visible_bands
from tassel_edge.media.image_header import MALFORMED_FILE_ERRORS, ImageHeader, get_tag_values
from tassel_edge.media.image_pyramid import MAX_SIDE_PX
from tassel_edge.media.pose import METERS_PER_DEGREE

_LOGGER = logging.getLogger(__name__)
_Tag = ExifTags.Base

_PIXEL_SCALE_TAG = 33550
_TIE_POINT_TAG = 33922
_TRANSFORMATION_TAG = 34264
_GEO_KEY_DIRECTORY_TAG = 34735
_GEO_ASCII_PARAMETERS_TAG = 34737
_GDAL_METADATA_TAG = 42112

_MODEL_TYPE_KEY = 1024
_PROJECTED_CRS_KEY = 3072
_LINEAR_UNIT_KEY = 3076
_MODEL_TYPE_GEOGRAPHIC = 2
_FOOT_UNIT_CODES = {9002, 9003}  # international and US survey
_METERS_PER_FOOT = 0.3048
_WEB_MERCATOR_EPSG_CODES = {3857, 3785}
# ArcGIS writes a user-defined CRS, which only its citation identifies.
_WEB_MERCATOR_CITATION_PATTERN = re.compile(r"(web|pseudo)[-_ ]mercator", re.IGNORECASE)
_WEB_MERCATOR_RADIUS_M = 6_378_137
_MAX_GSD_M = 1e6

_PHOTOMETRIC_MIN_IS_BLACK = 1
_PHOTOMETRIC_RGB = 2
_PHOTOMETRIC_YCBCR = 6
_PLANAR_SEPARATE = 2
_SAMPLE_FORMAT_FLOAT = 3
_SUBFILE_OVERVIEW = 1
_SUBFILE_MASK = 4
_MAX_DIRECTORY_COUNT = 64  # bounds the search for a mask in a cyclic chain of IFDs

# None, LZW, Deflate, PackBits and legacy Deflate.
_HIGH_BIT_DEPTH_COMPRESSIONS = {1, 5, 8, 32773, 32946}
# Also CCITT, JPEG, LZMA and Zstandard.
_8_BIT_COMPRESSIONS = {*_HIGH_BIT_DEPTH_COMPRESSIONS, 2, 3, 4, 6, 7, 34925, 50000}
_BAND_METADATA_PATTERN = re.compile(r'sample="(\d)" role="(description|colorinterp)">\s*([^<]*)')
RGB_FILE_BGR_BANDS = [2, 1, 0]  # the indices of blue, green and red in a standard RGB file


def is_geotiff(header: ImageHeader) -> bool:
    """Return whether the file has a GeoKey directory."""
    return _GEO_KEY_DIRECTORY_TAG in header.exif


def read_geotiff_pixel_size(header: ImageHeader) -> tuple[float, float] | None:
    """Return the width and height of a pixel in meters, or None if they are implausible.

    Degrees and Web Mercator units are converted at the latitude of the image center. Any other
    projection is assumed to have a scale factor of 1, as UTM and state plane zones do within 0.1%.
    """
    key_directory = header.exif[_GEO_KEY_DIRECTORY_TAG]
    geo_keys = dict(zip(key_directory[4::4], key_directory[7::4], strict=False))
    column_step, row_step, center_y = _read_map_transform(header)

    x_unit_m: float
    y_unit_m: float
    if geo_keys.get(_MODEL_TYPE_KEY) == _MODEL_TYPE_GEOGRAPHIC:
        x_unit_m = METERS_PER_DEGREE * math.cos(math.radians(center_y))
        y_unit_m = METERS_PER_DEGREE
    elif _is_web_mercator(header, geo_keys):
        x_unit_m = y_unit_m = 1 / math.cosh(center_y / _WEB_MERCATOR_RADIUS_M)  # cos(latitude)
    elif geo_keys.get(_LINEAR_UNIT_KEY) in _FOOT_UNIT_CODES:
        x_unit_m = y_unit_m = _METERS_PER_FOOT
    else:
        x_unit_m = y_unit_m = 1

    width_m = math.hypot(column_step[0] * x_unit_m, column_step[1] * y_unit_m)
    height_m = math.hypot(row_step[0] * x_unit_m, row_step[1] * y_unit_m)
    if not (0 < width_m < _MAX_GSD_M and 0 < height_m < _MAX_GSD_M):
        return None
    return width_m, height_m


def read_bgr_bands(header: ImageHeader) -> list[int]:
    """Return the 0-based indices of the blue, green and red bands of a TIFF."""
    photometric = header.exif.get(_Tag.PhotometricInterpretation)
    if photometric not in {_PHOTOMETRIC_RGB, _PHOTOMETRIC_YCBCR}:
        return RGB_FILE_BGR_BANDS
    return find_bgr_bands(*_read_band_labels(header)) or RGB_FILE_BGR_BANDS


def has_infrared_bands(header: ImageHeader) -> bool:
    """Return whether GDAL's band labels show that infrared replaces red, green or blue."""
    if _GDAL_METADATA_TAG not in header.exif or header.exif.get(_Tag.SamplesPerPixel) not in {3, 4}:
        return False
    labels = zip(*_read_band_labels(header), strict=True)
    return lacks_visible_bands([description or color for description, color in labels])


def describe_unsupported_layout(header: ImageHeader) -> str | None:
    """Return why Pillow and OpenCV would decode a TIFF incorrectly, or None if it is supported."""
    tags = header.exif
    photometric = tags.get(_Tag.PhotometricInterpretation)
    band_count = tags.get(_Tag.SamplesPerPixel, 1)
    if any(labels[0].startswith("blue") for labels in _read_band_labels(header)):
        return "the bands are stored blue first"
    if max(read_bgr_bands(header)) > 2:
        return "red, green and blue are not the first three bands"

    compression = tags.get(_Tag.Compression, 1)
    is_high_bit_depth = header.is_high_bit_depth
    supported = _HIGH_BIT_DEPTH_COMPRESSIONS if is_high_bit_depth else _8_BIT_COMPRESSIONS
    if compression not in supported:
        return f"TIFF compression type {compression} is not supported"

    sample_formats = get_tag_values(tags, _Tag.SampleFormat)
    bit_depths = get_tag_values(tags, _Tag.BitsPerSample)
    if (_SAMPLE_FORMAT_FLOAT, 16) in zip(sample_formats, bit_depths, strict=False):
        return "float16 samples are not supported"

    is_standard_layout = (photometric, band_count) in {
        (_PHOTOMETRIC_MIN_IS_BLACK, 1),
        (_PHOTOMETRIC_RGB, 3),
        (_PHOTOMETRIC_RGB, 4),
    }
    if (
        band_count > 4
        or (photometric == _PHOTOMETRIC_MIN_IS_BLACK and band_count > 2)
        or (is_high_bit_depth and not is_standard_layout)
    ):
        return f"the band layout (band count {band_count}) is not grayscale, RGB or RGBA"

    is_planar = band_count > 1 and tags.get(_Tag.PlanarConfiguration) == _PLANAR_SEPARATE
    if is_high_bit_depth and is_planar:
        return "planar storage is not supported for more than 8 bits per sample"
    return None


def compute_pixel_data_end(header: ImageHeader) -> int:
    """Return the file offset at which the last strip or tile of a TIFF ends."""
    tags = header.exif
    offsets = get_tag_values(tags, _Tag.StripOffsets) + get_tag_values(tags, _Tag.TileOffsets)
    sizes = get_tag_values(tags, _Tag.StripByteCounts) + get_tag_values(tags, _Tag.TileByteCounts)
    return max(map(sum, zip(offsets, sizes, strict=False)), default=0)


def read_mask_band(path: Path, content: bytes, header: ImageHeader) -> NDArray[Any] | None:
    """Return the internal mask of a TIFF, or else its `.msk` sidecar, in the stored orientation.

    A mask that cannot be decoded is ignored, like other malformed metadata.

    Args:
        path: The TIFF file.
        content: Its bytes.
        header: Its header.
    """
    try:
        mask_tags = _find_mask_directory(content, header.exif.bigtiff)
        if mask_tags is not None:
            return _decode_internal_mask(content, mask_tags, header.size_hw)
        return _read_sidecar_mask(path.with_name(f"{path.name}.msk"), header.size_hw)
    except (*MALFORMED_FILE_ERRORS, zlib.error, Image.DecompressionBombError) as error:
        _LOGGER.info("Ignoring the unreadable mask of %s: %s", path, error)
        return None


def _read_map_transform(
    header: ImageHeader,
) -> tuple[tuple[float, float], tuple[float, float], float]:
    """Return the (x, y) step per column, the step per row and the center's y, in map units."""
    tags = header.exif
    height, width = header.size_hw
    if _TRANSFORMATION_TAG in tags:
        matrix = [float(value) for value in tags[_TRANSFORMATION_TAG]]  # 4 x 4, row-major
        center_y = matrix[7] + matrix[4] * width / 2 + matrix[5] * height / 2
        return (matrix[0], matrix[4]), (matrix[1], matrix[5]), center_y

    scale_x, scale_y = map(float, tags.get(_PIXEL_SCALE_TAG, (0, 0))[:2])
    center_y = 0
    tie_point = get_tag_values(tags, _TIE_POINT_TAG)
    if len(tie_point) >= 6:
        _, tie_row, _, _, tie_y, _ = tie_point[:6]
        center_y = tie_y - (height / 2 - tie_row) * scale_y
    return (scale_x, 0), (0, -scale_y), center_y


def _is_web_mercator(header: ImageHeader, geo_keys: dict[int, int]) -> bool:
    if geo_keys.get(_PROJECTED_CRS_KEY) in _WEB_MERCATOR_EPSG_CODES:
        return True
    citation = str(header.exif.get(_GEO_ASCII_PARAMETERS_TAG, ""))
    return _WEB_MERCATOR_CITATION_PATTERN.search(citation) is not None


def _read_band_labels(header: ImageHeader) -> tuple[list[str], list[str]]:
    """Return the lowercase descriptions and color interpretations of the first four bands."""
    descriptions = ["", "", "", ""]
    color_interpretations = ["red", "green", "blue", "alpha"]
    metadata = str(header.exif.get(_GDAL_METADATA_TAG, "")).lower()
    for band, role, label in _BAND_METADATA_PATTERN.findall(metadata):
        labels = descriptions if role == "description" else color_interpretations
        if int(band) < len(labels):
            labels[int(band)] = label
    return descriptions, color_interpretations


def _find_mask_directory(content: bytes, is_bigtiff: bool) -> ImageFileDirectory_v2 | None:
    """Return the image file directory (IFD) of the first image's mask, if it has one."""
    file = io.BytesIO(content)
    directory = ImageFileDirectory_v2(content[: 16 if is_bigtiff else 8])
    for index in range(_MAX_DIRECTORY_COUNT):
        if not directory.next:
            break
        file.seek(directory.next)
        directory.load(file)
        subfile_type = directory.get(_Tag.NewSubfileType, 0)
        if subfile_type == _SUBFILE_MASK:
            return directory
        is_next_page = index > 0 and not subfile_type & _SUBFILE_OVERVIEW
        if is_next_page:
            break
    return None


def _decode_internal_mask(
    content: bytes, tags: ImageFileDirectory_v2, size_hw: tuple[int, int]
) -> NDArray[Any]:
    """Decode a mask in GDAL's format: 1 bit per pixel, Deflate-compressed, in strips or tiles.

    Pillow and OpenCV support neither this photometric interpretation nor sparse files.
    """
    _validate_mask_size((tags[_Tag.ImageLength], tags[_Tag.ImageWidth]), size_hw)
    if tags.get(_Tag.BitsPerSample, (1,)) != (1,) or tags.get(_Tag.Predictor, 1) != 1:
        raise ValueError("the mask must have 1 bit per sample and no predictor")
    height, width = size_hw
    block_width = tags.get(_Tag.TileWidth, width)
    block_height = tags.get(_Tag.TileLength) or tags.get(_Tag.RowsPerStrip, height)
    if block_width > MAX_SIDE_PX:
        raise ValueError(f"the tile width {block_width} exceeds {MAX_SIDE_PX}")
    offsets = tags.get(_Tag.TileOffsets) or tags[_Tag.StripOffsets]
    sizes = tags.get(_Tag.TileByteCounts) or tags[_Tag.StripByteCounts]
    origins = (
        (top, left)
        for top in range(0, height, block_height)
        for left in range(0, width, block_width)
    )
    row_size = math.ceil(block_width / 8)

    mask_band = np.zeros(size_hw, np.uint8)
    for (top, left), offset, size in zip(origins, offsets, sizes, strict=True):
        if size == 0:  # a sparse file omits blocks that are all zero
            continue
        block = mask_band[top : top + block_height, left : left + block_width]
        row_count, column_count = block.shape
        packed_bytes = zlib.decompressobj().decompress(
            content[offset : offset + size], max_length=row_count * row_size
        )
        packed_rows = np.frombuffer(packed_bytes, np.uint8).reshape(row_count, row_size)
        block[:] = np.unpackbits(packed_rows, axis=1, count=column_count)
    return mask_band


def _read_sidecar_mask(mask_path: Path, size_hw: tuple[int, int]) -> NDArray[Any] | None:
    if not mask_path.is_file():
        return None
    with open_input(mask_path) as file:
        image = TiffImageFile(file)
        _validate_mask_size((image.height, image.width), size_hw)
        return np.asarray(image.convert("L"))


def _validate_mask_size(mask_size_hw: tuple[int, int], image_size_hw: tuple[int, int]) -> None:
    if mask_size_hw != image_size_hw:
        raise ValueError(f"the mask size {mask_size_hw} is not the image size {image_size_hw}")
