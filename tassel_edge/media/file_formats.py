"""The suffixes of image and video files, and what to do about those that are not supported."""

from typing import NamedTuple

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".jfi", ".jif", ".mpo"}
    | {".png", ".tif", ".tiff", ".btf", ".gtif", ".geotiff", ".bmp", ".dib", ".webp"}
    | {".jp2", ".jpf", ".jpx", ".j2k", ".j2c"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".mov", ".qt", ".m4v", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".flv", ".mxf"}
    | {".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".vob", ".wmv", ".asf"}
    | {".h264", ".264", ".h265", ".265", ".hevc"}
)


class UnsupportedFormat(NamedTuple):
    """A format that is recognized, but not decoded.

    Attributes:
        kind: A noun phrase for a file in this format.
        advice: How to convert the file, or None if it never holds countable imagery.
        is_video: Whether it converts to a video, and not to an image.
    """

    kind: str
    advice: str | None = None
    is_video: bool = False


_EXPORT_ADVICE = "Export it with its metadata as a JPEG of the same name, in the same directory."
_RASTER_ADVICE = "Export it as a GeoTIFF of the same name, in the same directory."
_VIDEO_ADVICE = "Convert it to an MP4 of the same name, in the same directory."
_SUFFIXES_BY_FORMAT = {
    UnsupportedFormat("a raw image", _EXPORT_ADVICE): (
        ".dng .3fr .arw .cr2 .cr3 .crw .fff .gpr .iiq .nef .nrw .orf .pef .raf .raw .rw2 .rwl "
        ".sr2 .srf .srw .x3f"
    ),
    UnsupportedFormat("a HEIF image", _EXPORT_ADVICE): ".heic .heif .hif",
    UnsupportedFormat("an AVIF image", _EXPORT_ADVICE): ".avif",
    UnsupportedFormat("a JPEG XL image", _EXPORT_ADVICE): ".jxl",
    UnsupportedFormat("an image in an unsupported format", _EXPORT_ADVICE): (
        ".exr .gif .jxr .pam .pcx .pgm .pnm .ppm .psb .psd .qoi .tga"
    ),
    UnsupportedFormat("a raster in an unsupported format", _RASTER_ADVICE): (
        ".bil .bip .bsq .ecw .img .ntf .sid"
    ),
    UnsupportedFormat("a video in an unsupported format", _VIDEO_ADVICE, is_video=True): (
        ".braw .dav .dv .ivf .mjpeg .mjpg .ogv .r3d .rm .rmvb .y4m"
    ),
    UnsupportedFormat("a low-resolution proxy"): ".lrf .lrv",
    UnsupportedFormat("a thumbnail"): ".thm .scr",
    UnsupportedFormat("an overview of a raster"): ".ovr .rrd",
    UnsupportedFormat("a virtual raster, which only refers to other files"): ".vrt",
    UnsupportedFormat("an archive of map tiles"): ".mbtiles .pmtiles",
    UnsupportedFormat("thermal imagery"): ".irg .seq .csq",
    UnsupportedFormat("a 360-degree recording"): ".360 .insp .insv .osv",
}
UNSUPPORTED_FORMATS = {
    suffix: file_format
    for file_format, suffixes in _SUFFIXES_BY_FORMAT.items()
    for suffix in suffixes.split()
}
