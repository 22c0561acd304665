"""Conversion of 16-bit and floating-point samples to 8 bits.

The data type does not give the range in use (12-bit data is stored as uint16), so the white level
is estimated from the samples.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import UInt8Array

_STANDARD_WHITE_LEVELS = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))
_HIGHLIGHT_PERCENTILE = 99.5  # excludes specular reflections and hot pixels
_MIN_HIGHLIGHT_LEVEL = 1e-6  # an image without a higher one is black
_MAX_ATTENUATION = 2  # the largest accepted ratio of the white level to the highlight level


def compute_highlight_level(samples: NDArray[Any]) -> float:
    """Return the 99.5th percentile of the positive, finite `samples`, or 0 if there are none.

    Zeros are excluded because they can be an unmasked border.
    """
    positive_samples = samples[(samples > 0) & np.isfinite(samples)]
    if positive_samples.size == 0:
        return 0
    return float(np.percentile(positive_samples, _HIGHLIGHT_PERCENTILE))


def select_white_level(highlight_level: float) -> float:
    """Return the maximum of the smallest standard range that contains `highlight_level`.

    For example, this is 4095 for 12-bit data. It is `highlight_level` itself if the samples use
    less than half of that range, as the reflectances of a canopy do, or exceed every range.
    """
    for white_level in _STANDARD_WHITE_LEVELS:
        if highlight_level <= white_level + 0.5:
            is_too_dark = _MIN_HIGHLIGHT_LEVEL < highlight_level < white_level / _MAX_ATTENUATION
            return highlight_level if is_too_dark else white_level
    return highlight_level


def to_8_bit(samples: NDArray[Any], white_level: float) -> UInt8Array:
    """Return `samples` scaled so that `white_level` is 255, then clipped. NaN becomes 0."""
    with np.errstate(over="ignore"):  # nodata in a float raster is often the minimum float32
        scaled = np.nan_to_num(samples * np.float32(255 / white_level), copy=False)
    scaled.clip(0, 255, out=scaled)
    return np.asarray(np.rint(scaled, out=scaled), np.uint8)
