"""Reading of image files as `ImagePyramid` objects, with their camera metadata."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
from PIL import Image

from tassel_edge.array_types import UInt8Array
from tassel_edge.errors import MediaError
from tassel_edge.io.files import open_input
from tassel_edge.media.exif import parse_pose
from tassel_edge.media.false_color import describe_non_rgb_pixels
from tassel_edge.media.geotiff import compute_gsd
from tassel_edge.media.image_decoder import decode_jpeg, decode_non_jpeg
from tassel_edge.media.image_header import MALFORMED_FILE_ERRORS, ImageHeader, read_header
from tassel_edge.media.image_kind import (
    SINGLE_BAND,
    describe_non_rgb_name,
    describe_non_rgb_tags,
    may_hold_sensor_data,
)
from tassel_edge.media.image_pyramid import ImagePyramid, validate_image_size
from tassel_edge.media.photo_tags import PhotoTags
from tassel_edge.media.pose import Pose
from tassel_edge.media.tiff_tags import (
    describe_unsupported_layout,
    is_geotiff,
    read_geotiff_pixel_size,
)

_LOGGER = logging.getLogger(__name__)
_MAX_FILE_MB = 2000  # an uncompressed 150 MP float32 RGB image is 1,800 MB


class NonRgbImageError(MediaError):
    """An image is a map or comes from another sensor, so it is skipped and not counted."""


class Photo(NamedTuple):
    """An image and its camera metadata.

    Attributes:
        image: The upright image. Its GSD is only an estimate, because altitudes are often wrong.
        pose: The camera pose.
        orientation_warning: A sentence that says why the camera orientation is unknown, if the
            photo has orientation tags that cannot be interpreted.
    """

    image: ImagePyramid
    pose: Pose
    orientation_warning: str | None


def read_photo(path: Path) -> Photo:
    """Read an image file and its metadata. A JPEG is decoded on first use.

    Args:
        path: A JPEG, PNG, TIFF, BMP or WebP file. The format is detected from its content.

    Raises:
        MediaError: The file is unreadable, corrupt, unsupported or too large.
    """
    with _open_tags(path) as (file, tags):
        return _create_photo(path, file, tags)


def read_rgb_photo(path: Path, *, allow_plain_grayscale: bool = False) -> Photo:
    """Return `read_photo(path)`, if its tags, its name and its colors are those of an RGB view.

    The colors are checked when the image is decoded, so that the check needs no second decoding.

    Args:
        path: The image file.
        allow_plain_grayscale: Whether to accept a grayscale image that has 8 bits per sample, and
            neither camera tags nor GeoTIFF tags.

    Raises:
        NonRgbImageError: The image is not an RGB view. Decoding the image can also raise this.
        MediaError: The file is unreadable, corrupt, unsupported or too large.
    """
    with _open_tags(path) as (file, tags):
        allows_grayscale = allow_plain_grayscale and not may_hold_sensor_data(tags)

        def reject_kind(kind: str | None) -> None:
            if kind and not (allows_grayscale and kind == SINGLE_BAND):
                raise NonRgbImageError(f"The image is {kind}.", path=path)

        reject_kind(describe_non_rgb_tags(tags))
        reject_kind(describe_non_rgb_name(path))
        photo = _create_photo(path, file, tags)

    def decode_and_check(downsample_factor: int) -> tuple[UInt8Array, int]:
        pixels, decoded_factor = photo.image.decode(downsample_factor)
        reject_kind(describe_non_rgb_pixels(pixels))
        return pixels, decoded_factor

    return photo._replace(image=replace(photo.image, decode=decode_and_check))


def open_image(path: Path) -> ImagePyramid:
    """Return the image of `read_photo(path)`, with its EXIF orientation applied."""
    return read_photo(path).image


@contextmanager
def _open_tags(path: Path) -> Iterator[tuple[BinaryIO, PhotoTags]]:
    """Yield the open file and its tags. Those of a TIFF are read lazily from that file."""
    with _wrap_image_errors(path), open_input(path, _MAX_FILE_MB) as file:
        if not file.peek(1):
            raise MediaError("the file is empty.", path=path)
        header = read_header(file)
        if header is None:
            raise MediaError("not a readable JPEG, PNG, TIFF, BMP or WebP image.", path=path)
        yield file, PhotoTags(header)


def _create_photo(path: Path, file: BinaryIO, tags: PhotoTags) -> Photo:
    header = tags.header
    _validate_header(path, header)
    file.seek(0)
    # Without a size, `read` copies the content again to join it to the buffered bytes.
    image = _create_pyramid(path, file.read(path.stat().st_size), header)
    pose, unknown_attitude_reason = parse_pose(tags)
    orientation_warning = None
    if unknown_attitude_reason:
        orientation_warning = (
            f"The camera orientation is unknown, because {unknown_attitude_reason}. "
            "The photo is assumed to point straight down."
        )
    if pixel_wh_m := _read_pixel_size(path, header, pose):
        width_m, height_m = pixel_wh_m
        aspect_ratio = width_m / height_m if width_m != height_m else 1
        image = replace(image, gsd_m=compute_gsd(pixel_wh_m), pixel_aspect_ratio=aspect_ratio)
    return Photo(image, pose, orientation_warning)


def _validate_header(path: Path, header: ImageHeader) -> None:
    validate_image_size(header.size_hw, str(path))
    if header.format == "TIFF" and (reason := describe_unsupported_layout(header)):
        raise MediaError(
            f"{reason}. Save it as 8-bit RGB or, for an orthomosaic, use tassel-count.", path=path
        )


def _create_pyramid(path: Path, content: bytes, header: ImageHeader) -> ImagePyramid:
    if header.format != "JPEG":
        return ImagePyramid.from_array(decode_non_jpeg(path, content, header), str(path))

    def decode_level(downsample_factor: int) -> tuple[UInt8Array, int]:
        with _wrap_image_errors(path):
            return decode_jpeg(content, header, downsample_factor)

    is_transposed = header.orientation > 4
    size_hw = header.size_hw[::-1] if is_transposed else header.size_hw
    return ImagePyramid(size_hw, decode_level, name=str(path))


def _read_pixel_size(path: Path, header: ImageHeader, pose: Pose) -> tuple[float, float] | None:
    """Return the width and height of a pixel on the ground, in meters."""
    try:
        if is_geotiff(header):
            return read_geotiff_pixel_size(header)
    except MALFORMED_FILE_ERRORS as error:
        _LOGGER.debug("Ignoring the malformed GSD metadata of %s: %r", path, error)
        return None
    if pose.height_m is None or pose.lens is None:
        return None
    gsd_m = pose.lens.compute_gsd(pose.height_m, header.size_hw)
    return gsd_m, gsd_m


@contextmanager
def _wrap_image_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions of the file system and the decoders to `MediaError`."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise MediaError(
            "the image exceeds Pillow's pixel limit for this format. "
            "Save it as JPEG or PNG or, for an orthomosaic, use tassel-count.",
            path=path,
        ) from error
    except MemoryError as error:
        raise MediaError("not enough memory to decode the image.", path=path) from error
    except (*MALFORMED_FILE_ERRORS, cv2.error) as error:
        # Operating system errors have a `strerror`. Pillow's `OSError` instances do not.
        reason = getattr(error, "strerror", None) or "the image is truncated or corrupt"
        raise MediaError(f"{reason}.", path=path) from error
