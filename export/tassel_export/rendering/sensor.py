"""The camera model: lens, motion, exposure, noise and in-camera processing."""

import math
from typing import cast

import cv2
import numpy as np
from cv2.typing import MatLike

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_export.rendering.sampling import sample_log_uniform


def develop_image(
    rng: np.random.Generator, radiance_rgb: Float32Array, depth_m: Float32Array, *, is_sharp: bool
) -> UInt8Array:
    """Return a BGR image. `is_sharp` excludes defocus and motion blur.

    Blur is applied to linear light, as in a lens, so that bright branches and highlights widen.
    """
    radiance: MatLike = radiance_rgb
    # A telephoto image is blurrier, and exposure for its highlights underexposes the canopy.
    is_telephoto = not is_sharp and rng.random() < 0.25
    if not is_sharp:
        sigma_px = rng.uniform(1.2, 2) if is_telephoto else sample_log_uniform(rng, 0.3, 1.1)
        radiance = _apply_defocus(rng, radiance, depth_m, sigma_px)
        if rng.random() < 0.15:
            kernel = build_motion_kernel(rng.uniform(2, 6), rng.uniform(0, math.pi))
            radiance = cv2.filter2D(radiance, -1, kernel)
    radiance = _apply_lens_effects(rng, radiance)
    image_rgb = _apply_tone_curve(rng, radiance, is_low_key=is_telephoto)

    noise_sigma = sample_log_uniform(rng, 0.002, 0.016)
    noise = rng.standard_normal(radiance_rgb.shape, np.float32)
    noise *= noise_sigma
    image_rgb = image_rgb + cv2.GaussianBlur(noise, (3, 3), rng.uniform(0.3, 0.8))
    if rng.random() < 0.5:
        amount = rng.uniform(0.2, 1.2)
        blurred = cv2.GaussianBlur(image_rgb, (0, 0), rng.uniform(0.7, 1.6))
        image_rgb = cv2.addWeighted(image_rgb, 1 + amount, blurred, -amount, 0)
    image_bgr = cv2.cvtColor(image_rgb.clip(0, 1), cv2.COLOR_RGB2BGR)
    return cast(UInt8Array, cv2.convertScaleAbs(image_bgr, alpha=255))


def build_motion_kernel(length_px: float, angle_rad: float) -> Float32Array:
    """Return a centered line kernel that sums to 1."""
    radius = math.ceil(length_px / 2)
    ys, xs = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    along = np.abs(xs * math.cos(angle_rad) + ys * math.sin(angle_rad))
    across = np.abs(ys * math.cos(angle_rad) - xs * math.sin(angle_rad))
    weights = (length_px / 2 + 0.5 - along).clip(0, 1) * (1 - across).clip(0, 1)
    return np.asarray(weights / weights.sum(), np.float32)


def _apply_defocus(
    rng: np.random.Generator, radiance: MatLike, depth_m: Float32Array, sigma_px: float
) -> MatLike:
    """Blur by `sigma_px`, and sometimes add blur that increases with `depth_m`."""
    focused = cv2.GaussianBlur(radiance, (0, 0), sigma_px)
    if rng.random() < 0.6:
        return focused
    nearest_m = np.percentile(depth_m[::8, ::8], 10)
    weights = cv2.blur(((depth_m - nearest_m) / 1.5).clip(0, 1).astype(np.float32), (5, 5))
    defocused = cv2.GaussianBlur(focused, (0, 0), rng.uniform(0.8, 2))
    return cv2.blendLinear(defocused, focused, weights, 1 - weights)


def _apply_lens_effects(rng: np.random.Generator, radiance: MatLike) -> MatLike:
    """Apply lateral chromatic aberration, bloom, and the gradient of vignetting or a cloud."""
    height, width = radiance.shape[:2]
    red, green, blue = cv2.split(radiance)
    shift_px = rng.normal(0, 0.2, (2, 1))
    red, blue = (
        cv2.warpAffine(
            channel, np.hstack([np.eye(2), shift]), (width, height), borderMode=cv2.BORDER_REPLICATE
        )
        for channel, shift in ((red, shift_px), (blue, -shift_px))
    )
    radiance = cv2.merge([red, green, blue])
    bloom = rng.uniform(0, 0.25)
    halo = cv2.GaussianBlur(radiance, (0, 0), rng.uniform(1.5, 3))
    radiance = cv2.addWeighted(radiance, 1 - bloom, halo, bloom, 0)
    gains = np.exp(rng.normal(0, rng.choice([0.05, 0.3]), (2, 2, 1))).repeat(3, axis=2)
    return cv2.multiply(radiance, cv2.resize(gains.astype(np.float32), (width, height)))


def _apply_tone_curve(rng: np.random.Generator, radiance: MatLike, *, is_low_key: bool) -> MatLike:
    """Apply exposure, highlight compression, gamma encoding and a random black level."""
    levels = (0.04, 0.08, 0.2) if is_low_key else (0.05, 0.2, 0.36)
    mean_level = math.exp(rng.triangular(*np.log(levels)))
    white_balance = np.exp(rng.normal(0, [0.09, 0, 0.14]))
    gains = white_balance * mean_level / max(1e-6, cv2.mean(radiance)[1])
    exposed = np.maximum(cv2.transform(radiance, np.diag(gains)), np.float32(1e-6))
    shoulder = np.float32(rng.uniform(1.2, 3))
    powered = exposed**shoulder
    encoded = (powered / (1 + powered)) ** np.float32(1 / shoulder / rng.uniform(1.5, 2.4))
    black_level = np.float32((0.14 if is_low_key else rng.choice([0, 0.12])) * rng.random())
    return cast(MatLike, np.maximum(encoded - black_level, 0.3 * encoded) / (1 - black_level))
