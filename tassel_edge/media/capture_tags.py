"""The header fields that tell a camera's photo from an image that software generated."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image

from tassel_edge.io.files import open_input
from tassel_edge.media.image_header import MALFORMED_FILE_ERRORS, read_header
from tassel_edge.media.tiff_tags import is_geotiff


class CaptureTags(NamedTuple):
    """A summary of an image header. The defaults describe an unreadable file.

    Attributes:
        size_hw: The stored height and width.
        time: The EXIF capture time, unparsed.
        software: The name of the program that wrote the file.
        has_position: Whether the image has an EXIF GPS position.
        is_geotiff: Whether it has GeoTIFF tags.
    """

    size_hw: tuple[int, int] | None = None
    time: str | None = None
    software: str | None = None
    has_position: bool = False
    is_geotiff: bool = False


def read_capture_tags(path: Path) -> CaptureTags:
    """Read the header of an image. Errors are ignored, because decoding reports them."""
    with suppress(*MALFORMED_FILE_ERRORS, Image.DecompressionBombError), open_input(path) as file:
        if header := read_header(file):
            camera_tags = header.exif.get_ifd(ExifTags.IFD.Exif)
            return CaptureTags(
                size_hw=header.size_hw,
                time=camera_tags.get(ExifTags.Base.DateTimeOriginal),
                software=header.exif.get(ExifTags.Base.Software),
                has_position=ExifTags.GPS.GPSLatitude in header.exif.get_ifd(ExifTags.IFD.GPSInfo),
                is_geotiff=is_geotiff(header),
            )
    return CaptureTags()
