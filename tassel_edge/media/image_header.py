"""A parser for image headers and metadata that does not decode pixels.

`PIL.Image.open` is unsuitable: it rejects a 200 MP photo or a float TIFF before it returns any tag.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from PIL import ExifTags, Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

# The exceptions that Pillow raises for a malformed file, or that a tag of the wrong type causes.
MALFORMED_FILE_ERRORS = (
    OSError,
    EOFError,
    SyntaxError,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    struct.error,
)
# When these are called directly, only the TIFF and WebP plugins enforce `Image.MAX_IMAGE_PIXELS`.
PILLOW_PLUGINS: dict[str, Callable[[BinaryIO], Image.Image]] = {
    "PNG": PngImageFile,
    "TIFF": TiffImageFile,
    "BMP": BmpImageFile,
    "WEBP": WebPImageFile,
    "JPEG2000": Jpeg2KImageFile,
}

_Tag = ExifTags.Base
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_2000_SIGNATURES = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")  # a JP2 file, a raw codestream
_GDAL_NODATA_TAG = 42113
_PNG_BIT_DEPTH_OFFSET = 24
_APP1_MARKER = 0xE1
_START_OF_SCAN_MARKER = 0xDA
_START_OF_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_EXIF_PREFIX = b"Exif\0\0"
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_EXTENDED_XMP_PREFIX = b"http://ns.adobe.com/xmp/extension/\0"
_EXTENDED_XMP_HEADER = struct.Struct(">32s4xI")  # the packet's GUID and the chunk's offset
_FLIR_PREFIX = b"FLIR\0"
# The clockwise rotation that makes the stored image upright, by EXIF orientation.
_ORIENTATION_ROTATIONS_DEG = {1: 0, 3: -180, 6: 90, 8: -90}
_MAX_JPEG_ITERATIONS = 100_000  # segments and padding bytes before the first scan
_MAX_XMP_BYTES = 1_000_000
_MAX_SEGMENTS_PER_KIND = 16  # of up to 64 KB each


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageHeader:
    """The format, size and metadata of an image file.

    Attributes:
        format: "JPEG", "PNG", "TIFF", "BMP", "WEBP" or "JPEG2000".
        size_hw: The stored height and width, before the EXIF orientation is applied.
        exif: The EXIF tags. For a TIFF, these are all tags, and the file must remain open.
        xmp: The concatenated XMP packets, or an empty string.
        is_grayscale: Whether the image has one color band.
        is_high_bit_depth: Whether a sample has more than 8 bits.
        nodata: The value that marks a pixel as invalid if all of its bands equal it.
        scan_offset: For a JPEG, the file offset of the first scan.
        has_flir_data: Whether a JPEG embeds radiometric data in FLIR's format.
    """

    format: str
    size_hw: tuple[int, int]
    exif: Image.Exif
    xmp: str
    is_grayscale: bool
    is_high_bit_depth: bool = False
    nodata: float | None = None
    scan_offset: int = 0
    has_flir_data: bool = False

    @property
    def orientation(self) -> int:
        """The EXIF orientation, 1 to 8. As in viewers and labeling tools, XMP's is ignored."""
        with suppress(*MALFORMED_FILE_ERRORS):
            orientation = self.exif[_Tag.Orientation]
            if orientation in range(1, 9):
                return int(orientation)
        return 1

    @property
    def is_mirrored(self) -> bool:
        """Whether the EXIF orientation includes a reflection."""
        return self.orientation not in _ORIENTATION_ROTATIONS_DEG

    @property
    def rotation_deg(self) -> int:
        """The clockwise rotation that makes the stored image upright, or 0 if it is mirrored."""
        return _ORIENTATION_ROTATIONS_DEG.get(self.orientation, 0)


def read_header(file: BinaryIO) -> ImageHeader | None:
    """Return the header of an image, or None if its signature is not that of a supported format.

    A corrupt header raises one of `MALFORMED_FILE_ERRORS`.

    Args:
        file: A seekable file at offset 0.
    """
    signature = file.read(16)
    if signature.startswith(b"\xff\xd8\xff"):
        return _read_jpeg_header(file)
    if signature.startswith(TIFF_SIGNATURES):
        return _read_tiff_header(file, signature)
    if signature.startswith(b"\x89PNG"):
        return _read_header_with_pillow(file, "PNG")
    if signature.startswith(b"BM"):
        return _read_header_with_pillow(file, "BMP")
    if signature.startswith(b"RIFF") and signature[8:12] == b"WEBP":
        return _read_header_with_pillow(file, "WEBP")
    if signature.startswith(_JPEG_2000_SIGNATURES):
        return _read_header_with_pillow(file, "JPEG2000")
    return None


def get_tag_values(tags: Image.Exif, tag: int) -> tuple[Any, ...]:
    """Return the values of `tag` as a tuple. Pillow returns a single value as a scalar."""
    values = tags.get(tag, ())
    return values if isinstance(values, tuple) else (values,)


def _read_jpeg_header(file: BinaryIO) -> ImageHeader:
    offset = 2
    frame_header = b""
    prefixes = (_EXIF_PREFIX, _XMP_PREFIX, _EXTENDED_XMP_PREFIX, _FLIR_PREFIX)
    payloads: dict[bytes, list[bytes]] = {prefix: [] for prefix in prefixes}
    for _ in range(_MAX_JPEG_ITERATIONS):
        file.seek(offset)
        first_byte, marker, length = struct.unpack(">BBH", file.read(4))
        if first_byte != 0xFF or marker in {0, 0xFF}:  # padding, which libjpeg also skips
            offset += 1
            continue
        if marker == _START_OF_SCAN_MARKER:
            height, width, channel_count = struct.unpack_from(">xHHB", frame_header)
            return ImageHeader(
                format="JPEG",
                size_hw=(height, width),
                exif=_parse_exif(next(iter(payloads[_EXIF_PREFIX]), None)),
                xmp=_decode_xmp(_join_xmp(payloads[_XMP_PREFIX], payloads[_EXTENDED_XMP_PREFIX])),
                is_grayscale=channel_count == 1,
                scan_offset=offset,
                has_flir_data=bool(payloads[_FLIR_PREFIX]),
            )
        if marker in _START_OF_FRAME_MARKERS and not frame_header:
            frame_header = file.read(6)
        elif marker == _APP1_MARKER:
            segment = file.read(max(0, length - 2))
            for prefix in prefixes:
                if segment.startswith(prefix) and len(payloads[prefix]) < _MAX_SEGMENTS_PER_KIND:
                    payloads[prefix].append(segment.removeprefix(prefix))
        offset += 2 + length
    raise SyntaxError("the JPEG has no start-of-scan marker")


def _join_xmp(packets: list[bytes], extension_segments: list[bytes]) -> bytes:
    """Return a JPEG's standard XMP packets, followed by the extended packet that they refer to."""
    standard_xmp = b"".join(packet.rstrip(b"\0") for packet in packets)
    chunks_by_offset = {}
    for segment in extension_segments:
        if len(segment) > _EXTENDED_XMP_HEADER.size:
            guid, offset = _EXTENDED_XMP_HEADER.unpack_from(segment)
            if guid in standard_xmp:
                chunks_by_offset[offset] = segment[_EXTENDED_XMP_HEADER.size :]
    return standard_xmp + b"".join(chunk for _, chunk in sorted(chunks_by_offset.items()))


def _read_tiff_header(file: BinaryIO, signature: bytes) -> ImageHeader:
    tags = Image.Exif()
    tags.bigtiff = b"+" in signature[:4]
    tags.endian = "<" if signature.startswith(b"II") else ">"
    file_header = signature if tags.bigtiff else signature[:8]
    tags.load_from_fp(file, ImageFileDirectory_v2(file_header).next)
    is_monochrome = tags.get(_Tag.PhotometricInterpretation) in {0, 1}
    return ImageHeader(
        format="TIFF",
        size_hw=(int(tags[_Tag.ImageLength]), int(tags[_Tag.ImageWidth])),
        exif=tags,
        xmp=_decode_xmp(tags.get(_Tag.XMLPacket)),
        is_grayscale=is_monochrome and tags.get(_Tag.SamplesPerPixel, 1) < 3,
        is_high_bit_depth=max(get_tag_values(tags, _Tag.BitsPerSample), default=1) > 8,
        nodata=float(tags[_GDAL_NODATA_TAG]) if _GDAL_NODATA_TAG in tags else None,
    )


def _read_header_with_pillow(file: BinaryIO, format_name: str) -> ImageHeader:
    bit_depth = 8
    if format_name == "PNG":  # Pillow's mode does not give the bit depth
        file.seek(_PNG_BIT_DEPTH_OFFSET)
        bit_depth = file.read(1)[0]
    file.seek(0)
    image = PILLOW_PLUGINS[format_name](file)
    nodata = image.info.get("transparency") if image.mode.startswith(("L", "I")) else None
    if nodata:
        # Pillow scales 2-bit and 4-bit grayscale samples to 8 bits, but not the transparent value.
        nodata *= max(1, 255 // (2**bit_depth - 1))
    return ImageHeader(
        format=format_name,
        size_hw=(image.height, image.width),
        exif=_parse_exif(image.info.get("exif")),
        xmp=_decode_xmp(image.info.get("xmp")),
        is_grayscale=Image.getmodebase(image.mode) == "L",
        is_high_bit_depth=bit_depth > 8,
        nodata=nodata,
    )


def _parse_exif(payload: bytes | None) -> Image.Exif:
    """Return the tags in `payload`, or no tags if it is missing or malformed."""
    exif = Image.Exif()
    try:
        exif.load(payload or b"")
    except MALFORMED_FILE_ERRORS:
        return Image.Exif()
    return exif


def _decode_xmp(packet: object) -> str:
    if isinstance(packet, bytes):
        return packet[:_MAX_XMP_BYTES].decode(errors="replace")
    return packet[:_MAX_XMP_BYTES] if isinstance(packet, str) else ""
