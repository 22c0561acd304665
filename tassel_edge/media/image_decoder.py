"""Decoding of image files to upright 8-bit BGR pixels. Masked pixels are set to black.

libjpeg-turbo decodes JPEGs and Pillow decodes the other 8-bit files, because OpenCV fills in the
missing pixels of a corrupt file without an error, which would lower the count. OpenCV decodes
higher bit depths, which Pillow would truncate to the most significant byte.

A corrupt file raises one of `MALFORMED_FILE_ERRORS`.
"""

import io
import logging
import re
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags

from tassel_edge.array_types import UInt8Array
from tassel_edge.media.bit_depth import compute_highlight_level, select_white_level, to_8_bit
from tassel_edge.media.geotiff import compute_valid_mask
from tassel_edge.media.image_header import PILLOW_PLUGINS, ImageHeader, get_tag_values
from tassel_edge.media.tiff_tags import (
    RGB_FILE_BGR_BANDS,
    compute_pixel_data_end,
    read_bgr_bands,
    read_mask_band,
)

_LOGGER = logging.getLogger(__name__)

# The libjpeg warnings that indicate data loss. Cameras cause others, such as for a few padding
# bytes. simplejpeg provides no error code, only the message.
_JPEG_DATA_LOSS_PATTERN = re.compile(
    r"premature end|bad \w+ code|instead of RST|\d{4} extraneous bytes before marker 0xd",
    re.IGNORECASE,
)
_JPEG_END_MARKER = b"\xff\xd9"
_MAX_JPEG_DOWNSAMPLE_FACTOR = 8
_MIN_DOWNSAMPLED_JPEG_SIDE_PX = 64  # a smaller JPEG is always decoded at full resolution
_EXTRA_SAMPLE_UNSPECIFIED = 0  # a TIFF band that is not alpha, such as near infrared
_WHITE_LEVEL_GRID_PX = 512  # the maximum side of the subsample that determines the white level
_CONVERSION_ROW_COUNT = 512  # bounds the size of the temporary float array
# The `flipCode` of `cv2.flip` by EXIF orientation. Orientations 5 to 8 are transposed first.
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


def decode_jpeg(
    content: bytes, header: ImageHeader, downsample_factor: int
) -> tuple[UInt8Array, int]:
    """Return the pixels of a JPEG and the downsample factor that was applied.

    libjpeg-turbo decodes directly to 1/2, 1/4 or 1/8 scale, in about half the time.

    Args:
        content: The bytes of the file.
        header: Its header.
        downsample_factor: The maximum factor to apply, a power of two.
    """
    height, width = header.size_hw
    applied_factor = min(downsample_factor, _MAX_JPEG_DOWNSAMPLE_FACTOR)
    if min(height, width) < _MIN_DOWNSAMPLED_JPEG_SIDE_PX:
        applied_factor = 1
    try:
        pixels = simplejpeg.decode_jpeg(
            content,
            "BGR",
            min_height=-(-height // applied_factor),
            min_width=-(-width // applied_factor),
        )
    except ValueError as error:
        # Only the first warning is reported, so a benign one can precede a truncation.
        is_truncated = content.rfind(_JPEG_END_MARKER) < header.scan_offset
        if is_truncated or _JPEG_DATA_LOSS_PATTERN.search(str(error)):
            raise
        _LOGGER.debug("Decoding a JPEG with OpenCV, because libjpeg-turbo reported: %s", error)
        pixels = _decode_with_opencv(content, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        applied_factor = 1
    return _apply_orientation(pixels, header.orientation), applied_factor


def decode_non_jpeg(path: Path, content: bytes, header: ImageHeader) -> UInt8Array:
    """Return the pixels of a PNG, TIFF, BMP or WebP file at full resolution.

    Args:
        path: The file, which locates the `.msk` sidecar of a TIFF.
        content: Its bytes.
        header: Its header.
    """
    if header.format == "TIFF":
        return _decode_tiff(path, content, header)
    if header.format == "PNG":
        PILLOW_PLUGINS["PNG"](io.BytesIO(content)).verify()  # decoding skips the checksums
    return _apply_orientation(_decode_pixels(content, header, None), header.orientation)


def _decode_tiff(path: Path, content: bytes, header: ImageHeader) -> UInt8Array:
    if compute_pixel_data_end(header) > len(content):
        raise EOFError  # before libtiff prints its own error to stderr
    mask_band = read_mask_band(path, content, header)
    if mask_band is not None:
        # Pillow and OpenCV apply the orientation of a TIFF to its pixels, but not to its mask.
        mask_band = _apply_orientation(mask_band, header.orientation)
    pixels = _decode_pixels(content, header, mask_band)
    bgr_bands = read_bgr_bands(header)
    if bgr_bands == RGB_FILE_BGR_BANDS:
        return pixels
    return pixels[..., [2 - band for band in bgr_bands]]  # the decoder reversed the band order


def _decode_pixels(
    content: bytes, header: ImageHeader, mask_band: NDArray[Any] | None
) -> UInt8Array:
    if header.is_high_bit_depth:
        samples = _decode_high_bit_depth_samples(content, header)
        valid_mask = _compute_image_mask(samples, header, mask_band)
        pixels = _convert_to_8_bit(samples[..., :3], valid_mask)
    else:
        samples = _decode_8_bit_samples(content, header)
        valid_mask = _compute_image_mask(samples, header, mask_band)
        pixels = cast(UInt8Array, cv2.cvtColor(samples, cv2.COLOR_RGB2BGR))
    if valid_mask is None:
        return pixels
    return pixels * valid_mask[..., None]


def _decode_8_bit_samples(content: bytes, header: ImageHeader) -> NDArray[Any]:
    """Return RGB or RGBA samples."""
    image = PILLOW_PLUGINS[header.format](io.BytesIO(content))
    # The transparent value of a grayscale image is `header.nodata`.
    has_alpha = image.has_transparency_data and image.mode != "L"
    mode = "RGBA" if has_alpha else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _decode_high_bit_depth_samples(content: bytes, header: ImageHeader) -> NDArray[Any]:
    """Return grayscale, BGR or BGRA samples, with a channel axis."""
    samples = np.atleast_3d(_decode_with_opencv(content, cv2.IMREAD_UNCHANGED))
    if get_tag_values(header.exif, ExifTags.Base.ExtraSamples) == (_EXTRA_SAMPLE_UNSPECIFIED,):
        return samples[..., :3]
    return samples


def _compute_image_mask(
    samples: NDArray[Any], header: ImageHeader, mask_band: NDArray[Any] | None
) -> NDArray[np.bool_] | None:
    bands_chw = np.moveaxis(samples, -1, 0)
    alpha = bands_chw[3] if len(bands_chw) == 4 else None
    return compute_valid_mask(bands_chw[:3], alpha=alpha, nodata=header.nodata, mask_band=mask_band)


def _convert_to_8_bit(samples: NDArray[Any], valid_mask: NDArray[np.bool_] | None) -> UInt8Array:
    """Return `samples` as 8-bit BGR, scaled by the white level of the valid pixels."""
    height, width = samples.shape[:2]
    grid = np.s_[:: 1 + height // _WHITE_LEVEL_GRID_PX, :: 1 + width // _WHITE_LEVEL_GRID_PX]
    subsample = samples[grid] if valid_mask is None else samples[grid][valid_mask[grid]]
    white_level = select_white_level(compute_highlight_level(subsample))
    pixels = np.empty((height, width, 3), np.uint8)
    for top in range(0, height, _CONVERSION_ROW_COUNT):
        rows = slice(top, top + _CONVERSION_ROW_COUNT)
        pixels[rows] = to_8_bit(samples[rows], white_level)
    return pixels


def _decode_with_opencv(content: bytes, flags: int) -> NDArray[Any]:
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if pixels is None:
        raise ValueError("cv2.imdecode returned None")
    return pixels


def _apply_orientation(pixels: Any, orientation: int) -> UInt8Array:
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    if orientation in _FLIP_CODES:
        pixels = cv2.flip(pixels, _FLIP_CODES[orientation])
    return cast(UInt8Array, pixels)
