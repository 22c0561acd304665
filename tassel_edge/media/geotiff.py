"""The rules for the GSD, mask and band order of a GeoTIFF, independent of the decoder.

Both readers call these: `image_reader`, which decodes a complete file with the core dependencies,
and `raster`, which reads windows with rasterio. Each reader only supplies the values that it finds
in the file.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BGR_NAMES = ("blue", "green", "red")
_INFRARED_BAND_PATTERN = re.compile(
    r"(?<![a-z])(nir|red[ _-]?edge|re|[ls]wir|thermal|g?ndvi|ndre)(?![a-z])|infrared", re.IGNORECASE
)


def compute_gsd(pixel_wh_m: tuple[float, float]) -> float:
    """Return the GSD in m/px. This is the longer pixel side, because upsampling adds no detail.

    Args:
        pixel_wh_m: The width and height of the center pixel on the ground, not in map units.
    """
    return max(pixel_wh_m)


def lacks_visible_bands(labels: Sequence[str | None]) -> bool:
    """Return whether the bands are labeled as infrared, except for fewer than three.

    Args:
        labels: The description of each band, or its color interpretation.
    """
    names = [(label or "").strip().lower() for label in labels]
    infrared_count = sum(bool(_INFRARED_BAND_PATTERN.search(name)) for name in names)
    other_count = sum(name != "alpha" for name in names) - infrared_count
    return infrared_count > 0 and other_count < len(_BGR_NAMES)


def find_bgr_bands(
    descriptions: Sequence[str | None], color_interpretations: Sequence[str]
) -> list[int] | None:
    """Return the 0-based indices of the blue, green and red bands, or None if ambiguous.

    Descriptions take precedence, because GDAL assigns default color interpretations. Three
    unlabeled bands are red, green and blue.

    Args:
        descriptions: The description of each band.
        color_interpretations: GDAL's color interpretation of each band, such as "red" or "alpha".
    """
    for labels in (descriptions, color_interpretations):
        names = [(label or "").strip().lower() for label in labels]
        if all(name in names for name in _BGR_NAMES):
            return [names.index(name) for name in _BGR_NAMES]
    color_band_count = sum(name != "alpha" for name in color_interpretations)
    return [2, 1, 0] if color_band_count == 3 else None


def compute_valid_mask(
    bands_chw: NDArray[Any],
    *,
    alpha: NDArray[Any] | None,
    nodata: float | None,
    mask_band: NDArray[Any] | None,
) -> NDArray[np.bool_] | None:
    """Return a mask that is True at valid pixels, or None if no masking rule applies.

    A pixel is invalid if its alpha or its mask value is 0, if all color bands equal `nodata`, or
    if any color band is not finite. GDAL's own mask applies only one of these rules to a file.

    Args:
        bands_chw: The color bands, with shape (band, height, width).
        alpha: The alpha band, if the file has one.
        nodata: The nodata value, if the file has one.
        mask_band: The internal mask or the `.msk` sidecar, if the file has one.
    """
    masks = [band > 0 for band in (alpha, mask_band) if band is not None]
    if nodata is not None:
        masks.append((bands_chw != nodata).any(axis=0))
    if bands_chw.dtype.kind == "f":
        masks.append(np.isfinite(bands_chw).all(axis=0))
    if not masks:
        return None
    valid_mask = masks[0]
    for mask in masks[1:]:
        valid_mask &= mask
    return valid_mask
