"""Photometric augmentation that simulates other cameras, illumination and codecs."""

import math
from typing import cast

import cv2
import numpy as np
from cv2.typing import MatLike

from tassel_edge.array_types import Float64Array, UInt8Array
from tassel_edge.media.drawing import encode_jpeg
from tassel_export.rendering.sampling import sample_log_uniform
from tassel_export.rendering.sensor import build_motion_kernel

_NORMALIZED_LEVELS = np.arange(256)[:, None] / 255
_LUMA_WEIGHTS_BGR = np.array([0.114, 0.587, 0.299])
_GRAYSCALE_MATRIX = np.tile(_LUMA_WEIGHTS_BGR, (3, 1))
# The cross product with the gray axis. A rotation about that axis shifts the hue.
_HUE_ROTATION_GENERATOR = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
_TASSEL_COLOR_SHIFTS_BGR = np.array(
    [
        [1.7, 0.8, 0.5],  # white
        [1.1, -0.3, 0.3],  # pink
        [0.3, 0.4, -0.6],  # green
    ]
)
# The probability per crop of each color defect of a camera or an image decoder.
_COLOR_DEFECT_PROBABILITIES = {
    "channel-swap": 0.03,
    "grayscale": 0.03,
    "white-balance": 0.03,
    "underexposure": 0.04,
}


def recolor_image(image_bgr: UInt8Array, rng: np.random.Generator) -> UInt8Array:
    """Randomize saturation, hue, exposure, contrast, white balance, haze, tassel and soil color."""
    mean_bgr = np.array(cv2.mean(image_bgr)[:3]) + 1
    # At reduced strength, an image keeps approximately the colors of its source camera.
    strength = 0.3 if rng.random() < 0.45 else 1
    color_matrix = _sample_color_matrix(mean_bgr, strength, rng)
    lookup_table = _sample_tone_curves(mean_bgr, strength, rng)
    recolored = cast(UInt8Array, cv2.LUT(cv2.transform(image_bgr, color_matrix), lookup_table))
    if strength == 1 and rng.random() < 0.15:
        return _add_sunlit_soil(recolored, rng)
    return recolored


def _sample_color_matrix(
    mean_bgr: Float64Array, strength: float, rng: np.random.Generator
) -> Float64Array:
    saturation = sample_log_uniform(rng, 0.3, 2) ** strength
    hue_rotation = rng.normal(0, 0.2 * strength) * _HUE_ROTATION_GENERATOR
    matrix = _GRAYSCALE_MATRIX + saturation * (np.eye(3) - _GRAYSCALE_MATRIX + hue_rotation)
    if strength == 1 and rng.random() < 0.35:
        # Tassels are redder than leaves, so a shift in proportion to the excess red recolors only
        # the tassels.
        excess_red_weights = np.array([0, -1, min(1.5, mean_bgr[1] / mean_bgr[2])])
        shift_bgr = rng.dirichlet([0.5] * 3) @ _TASSEL_COLOR_SHIFTS_BGR
        matrix = matrix @ (np.eye(3) + np.outer(shift_bgr, excess_red_weights))
    return np.asarray(matrix)


def _sample_tone_curves(
    mean_bgr: Float64Array, strength: float, rng: np.random.Generator
) -> UInt8Array:
    """Return a lookup table that applies a random gamma, per-channel gain and haze."""
    # A random fraction of the gamma that maps the mean luma to 0.5, as auto-exposure would.
    mean_luma = np.clip(_LUMA_WEIGHTS_BGR @ mean_bgr / 255, 0.15, 0.7)
    exposure_gamma = math.log(0.5) / math.log(mean_luma)
    gamma = (exposure_gamma ** rng.random() * sample_log_uniform(rng, 0.7, 1.35)) ** strength
    gain = (sample_log_uniform(rng, 0.75, 1.5) * np.exp(rng.normal(0, 0.05, 3))) ** strength
    haze = strength * (0, 0, 0.3, -0.2)[rng.integers(4)] * rng.random()
    return _to_lookup_table(255 * (haze + (1 - haze) * gain * _NORMALIZED_LEVELS**gamma))


def _to_lookup_table(curves: Float64Array) -> UInt8Array:
    return curves.clip(0, 255).astype(np.uint8).reshape(256, 1, 3)


def _add_sunlit_soil(image_bgr: UInt8Array, rng: np.random.Generator) -> UInt8Array:
    """Replace the darkest pixels with bright soil, which has tassel-like shapes between leaves."""
    gray = cv2.cvtColor(image_bgr, cv2.COLOR_BGR2GRAY)
    luma = cv2.GaussianBlur(gray, (5, 5), rng.uniform(0.5, 1.5))
    threshold = np.float32(cv2.mean(luma)[0] * rng.uniform(0.45, 1))
    alpha = ((threshold - luma) / np.float32(rng.uniform(3, 20))).clip(0, 1)
    brightness = rng.uniform(120, 230)
    saturation = rng.uniform(0, 0.45)
    soil_bgr = brightness * (1 - saturation * np.array([1, rng.uniform(0.2, 0.7), 0]))
    texture_sigma = rng.uniform(0.03, 0.25)
    texture_shape = (*rng.integers(4, 40, 2), 1)
    texture = np.exp(rng.normal(0, texture_sigma, texture_shape)) * soil_bgr
    soil = cv2.resize(texture.clip(0, 255).astype(np.uint8), image_bgr.shape[1::-1])
    return cast(UInt8Array, cv2.blendLinear(image_bgr, soil, 1 - alpha, alpha))


def jitter_hsv(image_bgr: UInt8Array, rng: np.random.Generator) -> UInt8Array:
    """Apply random gains to hue, saturation and value, in the ranges that YOLO trainers use."""
    curves = 255 * _NORMALIZED_LEVELS * (1 + rng.uniform(-1, 1, 3) * [0.015, 0.7, 0.4])
    curves[:, 0] %= 180
    image_hsv = cv2.LUT(cv2.cvtColor(image_bgr, cv2.COLOR_BGR2HSV), _to_lookup_table(curves))
    return cast(UInt8Array, cv2.cvtColor(image_hsv, cv2.COLOR_HSV2BGR))


def degrade_image(image_bgr: UInt8Array, rng: np.random.Generator) -> UInt8Array:
    """Randomly apply blur or downsampling, sharpening, a color defect and JPEG compression."""
    image = _reduce_resolution(image_bgr, rng)
    if rng.random() < 0.3:
        amount = rng.uniform(0.3, 2)
        blurred = cv2.GaussianBlur(image, (7, 7), rng.uniform(0.6, 2))
        image = cv2.addWeighted(image, 1 + amount, blurred, -amount, 0)
    image = _apply_color_defect(image, rng)
    if rng.random() < 0.25:
        jpeg = encode_jpeg(cast(UInt8Array, image), int(rng.integers(40, 95)))
        image = cast(UInt8Array, cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR))
    return cast(UInt8Array, cv2.resize(image, image_bgr.shape[1::-1]))


def _reduce_resolution(image_bgr: UInt8Array, rng: np.random.Generator) -> MatLike:
    """Apply at most one of downsampling, defocus blur and motion blur."""
    selector = rng.random()
    if selector < 0.14:
        factor = sample_log_uniform(rng, 0.4, 0.85)
        return cv2.resize(image_bgr, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
    if selector < 0.22:
        return cv2.GaussianBlur(image_bgr, (7, 7), rng.uniform(0.4, 1.3))
    if selector < 0.28:
        kernel = build_motion_kernel(rng.uniform(2, 7), rng.uniform(0, math.pi))
        return cv2.filter2D(image_bgr, -1, kernel)
    return image_bgr


def _apply_color_defect(image_bgr: MatLike, rng: np.random.Generator) -> MatLike:
    probabilities = list(_COLOR_DEFECT_PROBABILITIES.values())
    defect = rng.choice(
        [*_COLOR_DEFECT_PROBABILITIES, "none"], p=[*probabilities, 1 - sum(probabilities)]
    )
    if defect == "channel-swap":
        matrix = np.eye(3)[::-1]
    elif defect == "grayscale":
        matrix = _GRAYSCALE_MATRIX
    elif defect == "white-balance":  # up to a daylight/tungsten mismatch, in either direction
        matrix = np.diag(np.array([1.6, 1, 0.7]) ** rng.uniform(-1.1, 1.1))
    elif defect == "underexposure":  # by 1.5 to 4.5 EV
        matrix = np.eye(3) * sample_log_uniform(rng, 0.24, 0.62)
    else:
        return image_bgr
    return cv2.transform(image_bgr, matrix)
