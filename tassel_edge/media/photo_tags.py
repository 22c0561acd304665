"""Typed access to the EXIF tags and XMP properties of a photo."""

import math
from collections.abc import Mapping
from contextlib import suppress

from PIL import ExifTags

from tassel_edge.media.camera_conventions import get_convention
from tassel_edge.media.image_header import MALFORMED_FILE_ERRORS, ImageHeader
from tassel_edge.media.xmp import parse_xmp

_Tag = ExifTags.Base
_MAX_MAGNITUDE = 1e9  # larger numbers are placeholders or corrupt
_MAX_NAME_LENGTH = 64


class PhotoTags:
    """The metadata of one photo. Missing and placeholder numbers are NaN.

    Args:
        header: The image header. For a TIFF, the file must remain open.

    Attributes:
        header: The image header.
        xmp: The XMP properties, as `parse_xmp` returns them.
        exif: The tags of the EXIF directory, or none if it is malformed.
        gps: The tags of the GPS directory, or none if it is malformed.
        camera_name: The make and the model, separated by a space.
        convention: The conventions of that camera.
    """

    def __init__(self, header: ImageHeader) -> None:
        self.header = header
        self.xmp = parse_xmp(header.xmp)
        self.exif = _read_directory(header, ExifTags.IFD.Exif)
        self.gps = _read_directory(header, ExifTags.IFD.GPSInfo)
        self.camera_name = f"{self._read_name(_Tag.Make)} {self._read_name(_Tag.Model)}".strip()
        self.convention = get_convention(self.camera_name)

    def get_text(self, *keys: str) -> str:
        """Return the lowercased value of the first XMP property in `keys` that exists, or ""."""
        return next((self.xmp[key][0].lower() for key in keys if key in self.xmp), "")

    def parse_number(self, *keys: str) -> float:
        """Return the first valid number among the XMP properties `keys`."""
        numbers = (parse_number(self.xmp[key][0]) for key in keys if key in self.xmp)
        return next(filter(math.isfinite, numbers), math.nan)

    def parse_positive_number(self, *keys: str) -> float:
        """Return the first positive number among the XMP properties `keys`."""
        numbers = (parse_positive_number(self.xmp[key][0]) for key in keys if key in self.xmp)
        return next(filter(math.isfinite, numbers), math.nan)

    def parse_numbers(self, key: str) -> list[float]:
        """Return the numbers of an XMP array or comma-separated list, or [] if one is invalid.

        A list can start with a `date;` prefix.
        """
        tokens = self.xmp.get(key, [""])
        if "," in tokens[0]:
            tokens = tokens[0].rpartition(";")[2].split(",")
        numbers = [parse_number(token) for token in tokens]
        return numbers if all(map(math.isfinite, numbers)) else []

    def parse_exif_number(self, tag: int) -> float:
        """Return the positive number in the EXIF tag `tag`."""
        return parse_positive_number(self.exif.get(tag))

    def parse_recorded_size_wh(self) -> tuple[float, float]:
        """Return the EXIF pixel dimensions, which many editors do not update after a resize."""
        return (
            self.parse_exif_number(_Tag.ExifImageWidth),
            self.parse_exif_number(_Tag.ExifImageHeight),
        )

    def _read_name(self, tag: ExifTags.Base) -> str:
        name = ""
        with suppress(*MALFORMED_FILE_ERRORS):
            name = str(self.header.exif[tag]).strip("\0 ")
        return (name or self.get_text(f"tiff:{tag.name}"))[:_MAX_NAME_LENGTH]


def parse_number(value: object) -> float:
    """Return a decimal number or an XMP rational such as "25/2" as a float, or NaN if invalid."""
    with suppress(ValueError, ZeroDivisionError):
        numerator, _, denominator = str(value).partition("/")
        number = float(numerator) / float(denominator or 1)
        if abs(number) < _MAX_MAGNITUDE:
            return number
    return math.nan


def parse_positive_number(value: object) -> float:
    """Return `value` as `parse_number` does, or NaN if it is not positive."""
    number = parse_number(value)
    return number if number > 1 / _MAX_MAGNITUDE else math.nan


def _read_directory(header: ImageHeader, tag: int) -> Mapping[int, object]:
    with suppress(*MALFORMED_FILE_ERRORS):
        return header.exif.get_ifd(tag)
    return {}
