"""Recognition of the images of a flight that are not RGB views of the crop."""

import re
from pathlib import Path

from PIL import ExifTags

from tassel_edge.media.photo_tags import PhotoTags
from tassel_edge.media.tiff_tags import has_infrared_bands, is_geotiff

SINGLE_BAND = "a single band"
_THERMAL = "a thermal frame"
_BAND = "a multispectral band"
_COMPOSITE = "a multispectral composite"
_PANORAMA = "a panorama"

# Each pattern must match a whole stem. The name of a trial can contain a word such as "depth", so
# such a word counts only alone or next to a frame number.
_STEM_PATTERNS = {
    _THERMAL: (
        r"DJI_.*_(T|THRM)|DJI_\d{4}_R|DJI_\d{14}_\d{4}_T_.*"  # DJI, which can append a waypoint
        r"|IRX_\d+"  # Autel
        r"|\d{8}_\d{6}(_\d+)?_I?R"  # FLIR Vue and Duo
        r"|(.*\d[_. -])?(thermal|lwir)|(thermal|lwir)[_-]?\d+"
    ),
    _BAND: (
        r"DJI_.*_MS_(G|R|RE|NIR)"  # DJI Mavic 3M
        r"|IMG_[\d_]+_(GRE|GRN|RED|REG)"  # Parrot Sequoia and AeroVironment Quantix
        r"|.*\d[_. -](nir|red[_ -]?edge)"
    ),
    _COMPOSITE: (
        r"DJI_\d{14}_\d{4}_F(_.*)?"  # the vegetation index of a DJI Mavic 3M
        r"|(.*[_. -])?(g?ndvi|ndre|osavi)([_-]?\d+)?|.*\d[_. -]cir"
    ),
    "a screen capture": r"DJI_\d{14}_\d{4}_S(_.*)?",
    "a depth map": r"(.*\d(\.\w+)?[_. -])?(depth|disparity)|(.*[_. -])?depth[_-]?map([_-]?\d+)?",
    "an elevation model": (
        r"(.*[_. -])?(dsm|dtm|hillshade|shaded[_ -]?relief)|(.*\d[_. -])?(dem|chm)"
    ),
    _PANORAMA: r"PANO_?\d[\d_]*|(.*\d[_. -])?pano(rama)?",
}
# A key, a pattern that its lowercased value must start with, and the kind that this implies.
_XMP_RULES = (
    ("dji:ImageSource", r".*(infrared|thermal)", _THERMAL),
    ("dji:ImageSource", r".*ndvi", _COMPOSITE),
    ("dji:ImageSource", r"ms_", _BAND),
    ("skydio:CameraSource", r".*(infrared|thermal)", _THERMAL),
    ("parrot:CameraSpectrum", r"thermal|blended", _THERMAL),
    ("gpano:ProjectionType", r"equirectangular|cylindrical|spherical", _PANORAMA),
    ("parrot:PanoramaType", r"(?!none|unknown).", _PANORAMA),
    ("camera:CalibrationPicture", r"[1-9]", "an image of a calibration target"),
)
_BAND_NAME_KEYS = ("camera:BandName", "dji:BandName", "flir:BandName", "sentera:BandName")
_RGB_BAND_NAMES = ({"red", "green", "blue"}, {"r", "g", "b"}, {"rgb"}, {"redgreenblue"})
_MIN_INFRARED_NM = 700
# No RGB sensor of a camera that also has a thermal sensor writes these sizes.
_THERMAL_SIZES_HW = {(120, 160), (256, 320), (256, 336), (512, 640), (1024, 1280)}
# The model names of cameras with an infrared filter, such as MAPIR's "Survey3W_RGN".
_INFRARED_MODEL_PATTERN = re.compile(r"[_ ](nir|ngb|rgn|ocn|ndvi|ndre)$", re.IGNORECASE)
_APPLE_PANORAMA_RENDERING = 6


def describe_non_rgb_name(path: Path) -> str | None:
    """Return the kind of image that the name of `path` implies, or None if it implies none.

    The result is a noun phrase, such as "a thermal frame, according to its file name".
    """
    for kind, pattern in _STEM_PATTERNS.items():
        if re.fullmatch(pattern, path.stem, re.IGNORECASE):
            return f"{kind}, according to its file name"
    return None


def describe_non_rgb_tags(tags: PhotoTags) -> str | None:
    """Return the kind of image as a noun phrase, such as "a thermal frame", or None for RGB."""
    header = tags.header
    for key, pattern, kind in _XMP_RULES:
        if re.match(pattern, tags.get_text(key)):
            return kind
    if band_kind := _describe_non_rgb_bands(tags):
        return band_kind
    has_thermal_size = tags.convention.has_thermal_sensor and header.size_hw in _THERMAL_SIZES_HW
    if has_thermal_size or header.has_flir_data:
        return _THERMAL
    if _INFRARED_MODEL_PATTERN.search(tags.camera_name) or has_infrared_bands(header):
        return _COMPOSITE
    rendering = tags.parse_exif_number(ExifTags.Base.CustomRendered)
    if tags.camera_name.startswith("Apple") and rendering == _APPLE_PANORAMA_RENDERING:
        return _PANORAMA
    return SINGLE_BAND if header.is_grayscale else None


def may_hold_sensor_data(tags: PhotoTags) -> bool:
    """Return whether the image has camera tags, GeoTIFF tags or over 8 bits per sample."""
    is_camera_photo = (
        ExifTags.Base.DateTimeOriginal in tags.exif or ExifTags.GPS.GPSLatitude in tags.gps
    )
    return is_camera_photo or is_geotiff(tags.header) or tags.header.is_high_bit_depth


def _describe_non_rgb_bands(tags: PhotoTags) -> str | None:
    band_names = {
        name.strip().lower()
        for key in _BAND_NAME_KEYS
        for value in tags.xmp.get(key, ())
        for name in value.split(",")
    }
    if any(rgb_names <= band_names for rgb_names in _RGB_BAND_NAMES):
        return None
    if band_names & {"lwir", "thermal", "thermal ir"}:
        return _THERMAL
    if band_names:
        return _BAND if len(band_names) == 1 else _COMPOSITE
    wavelengths_nm = tags.parse_numbers("camera:CentralWavelength")
    if max(wavelengths_nm, default=0) >= _MIN_INFRARED_NM:
        return _BAND if len(wavelengths_nm) == 1 else _COMPOSITE
    return None
