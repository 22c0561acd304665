"""Matching one patch of canopy between two dates.

Leaves grow and light changes between dates, so local features do not match. The rows give the
rotation and scale. The pattern of plants within the rows then gives the translation, by correlation
of the tassels' positions and of the canopy's brightness.
"""

import cmath
import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import cv2
import numpy as np
from scipy import fft, optimize

from tassel_edge.array_types import Float32Array, Float64Array
from tassel_edge.field.orthoimage import PixelGrid, PreviewLoader, render_orthoimage
from tassel_edge.field.survey import Survey
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D, to_complex_points

_PIXEL_M = 0.05
_SIDE_PX = 256
PATCH_SIDE_M = _PIXEL_M * _SIDE_PX
_FFT_SIZE_HW = 2 * _SIDE_PX, 2 * _SIDE_PX
_BLACK_LEVEL = 8  # limits the contrast of noise in shadows
_DETAIL_SIGMA_M = 0.04
_BACKGROUND_SIGMA_M = 0.4

_ROW_SPACING_RANGE_M = 0.3, 1.6
_MIN_ROW_COUNT = 4
_MIN_ROW_PEAK_RATIO = 25  # to the mean power at those spacings
_MAX_SCALE_RATIO = 1.7  # a ratio of 2 is a harmonic

_MIN_OVERLAP_M2 = 4
_MIN_OVERLAP_FRACTION = 0.2
_PEAK_RADIUS_M = 0.5
_MIN_PEAK_SIGMAS = 7
# With few tassels the correlation is not normally distributed, so the peak must also be unique.
_MIN_PEAK_RATIO = 1.7


class CanopyPatch(NamedTuple):
    """A square of ground, `PATCH_SIDE_M` wide.

    Attributes:
        grid: Its pixels.
        layers: (2, H, W) the high-pass filtered tassel density and log brightness, 0 if unknown.
        coverage: (H, W) 1 where the survey covers the ground, and 0 elsewhere.
    """

    grid: PixelGrid
    layers: Float32Array
    coverage: Float32Array


class PatchMatch(NamedTuple):
    """The result of `match_patches`.

    Attributes:
        row_rotation_rad: The smallest rotation that makes the rows parallel, if both show rows.
        target_from_source: The transform that aligns the plants, if they match.
        points: Source points with the centroid and spread of the matched ground.
    """

    row_rotation_rad: float | None
    target_from_source: Similarity2D | None = None
    points: ComplexPoints = np.empty(0, complex)


class _Rows(NamedTuple):
    wave_vector: complex  # in cycles per metre; its sign is arbitrary
    is_distinct: bool  # whether it is reliable without a match of the plants


def render_patch(survey: Survey, center: complex, load_preview: PreviewLoader) -> CanopyPatch:
    grid = PixelGrid(center - (1 - 1j) * PATCH_SIDE_M / 2, _PIXEL_M, (_SIDE_PX, _SIDE_PX))
    pixel_coverage = survey.counter.compute_coverage(grid.compute_centers().ravel())
    coverage = pixel_coverage.reshape(grid.size_hw).astype(np.float32)

    offsets_px = (survey.tassels["point"] - grid.top_left) / _PIXEL_M
    density, _, _ = np.histogram2d(
        -offsets_px.imag, offsets_px.real, _SIDE_PX, [(0, _SIDE_PX), (0, _SIDE_PX)]
    )
    image_bgr, is_valid = render_orthoimage(survey, grid, load_preview)
    brightness = np.log(image_bgr[..., 1].astype(np.float32) + _BLACK_LEVEL)
    layers = [
        _remove_background(density.astype(np.float32), coverage),
        _remove_background(brightness, coverage * is_valid),
    ]
    return CanopyPatch(grid, np.array(layers), coverage)


def match_patches(source: CanopyPatch, target: CanopyPatch) -> PatchMatch:
    """Match two patches that have the same grid."""
    source_rows, target_rows = _find_rows(source), _find_rows(target)
    row_transform = None
    row_rotation_rad = None
    if source_rows and target_rows:
        row_transform = (source_rows.wave_vector / target_rows.wave_vector).conjugate()
        row_transform *= math.copysign(1, row_transform.real)
        if source_rows.is_distinct and target_rows.is_distinct:
            row_rotation_rad = cmath.phase(row_transform)

    centers = source.grid.compute_centers()
    center = complex(centers.mean())
    for scaled_rotation in _iterate_hypotheses(row_transform):
        rotated_from_source = Similarity2D(scaled_rotation, center * (1 - scaled_rotation))
        rotated = _warp_patch(source, rotated_from_source)
        translation = _find_translation(rotated, target)
        if translation is None:
            continue
        target_from_source = Similarity2D(translation=translation) @ rotated_from_source
        is_shared = _warp_patch(target, target_from_source.inverse()).coverage * source.coverage > 0
        shared = centers[is_shared]
        points = shared.mean() + shared.std() * np.array([1, 1j, -1, -1j])
        refined = _refine_transform(source, target, target_from_source, points)
        return PatchMatch(row_rotation_rad, refined, points)
    return PatchMatch(row_rotation_rad)


def _blur_image(image: Float32Array, sigma_px: float) -> Float32Array:
    return cast(Float32Array, cv2.GaussianBlur(image, (0, 0), sigma_px))


def _remove_background(values: Float32Array, weights: Float32Array) -> Float32Array:
    """Return `values` minus their local mean, with unit norm unless they are constant."""
    sigma_px = _BACKGROUND_SIGMA_M / _PIXEL_M
    background = _blur_image(values * weights, sigma_px) / (_blur_image(weights, sigma_px) + 1e-6)
    detail = _blur_image((values - background) * weights, _DETAIL_SIGMA_M / _PIXEL_M)
    return np.asarray(detail / max(1e-3, float(np.linalg.norm(detail))), np.float32)


def _find_rows(patch: CanopyPatch) -> _Rows | None:
    """Return the strongest periodic pattern at a plausible row spacing."""
    power = np.sum(np.abs(fft.fft2(patch.layers, _FFT_SIZE_HW)) ** 2, axis=0)
    frequencies = fft.fftfreq(_FFT_SIZE_HW[0], _PIXEL_M)
    wave_vectors = frequencies - 1j * frequencies[:, None]
    min_spacing_m, max_spacing_m = _ROW_SPACING_RANGE_M
    extent_m = math.sqrt(patch.coverage.sum()) * _PIXEL_M
    min_frequency = max(1 / max_spacing_m, _MIN_ROW_COUNT / max(extent_m, _PIXEL_M))
    is_plausible = (abs(wave_vectors) > min_frequency) & (abs(wave_vectors) < 1 / min_spacing_m)
    if not power[is_plausible].any():
        return None
    peak_index = np.argmax(power * is_plausible)
    # The centroid of the main lobe is more precise than its highest bin.
    is_near = abs(wave_vectors - wave_vectors.flat[peak_index]) < 1 / extent_m
    return _Rows(
        complex(np.average(wave_vectors[is_near], weights=power[is_near] ** 2)),
        is_distinct=power.flat[peak_index] > _MIN_ROW_PEAK_RATIO * power[is_plausible].mean(),
    )


def _iterate_hypotheses(row_transform: complex | None) -> Iterator[complex]:
    """Yield scaled rotations from the source to the target, the most probable first."""
    if row_transform is None:
        yield 1
        return
    rotation = row_transform / abs(row_transform)
    if 1 / _MAX_SCALE_RATIO < abs(row_transform) < _MAX_SCALE_RATIO:
        yield from (row_transform, rotation, 1, -row_transform)
    else:
        yield from (rotation, 1, -rotation)


def _warp_patch(patch: CanopyPatch, transform: Similarity2D) -> CanopyPatch:
    """Return `patch` with its content moved by `transform`, on the same grid."""
    first_center = patch.grid.top_left + (1 - 1j) * _PIXEL_M / 2
    ground_from_pixel = Similarity2D(_PIXEL_M, first_center).to_matrix() @ np.diag([1, -1, 1])
    matrix = np.linalg.inv(ground_from_pixel) @ transform.to_matrix() @ ground_from_pixel
    *layers, coverage = (
        cast(Float32Array, cv2.warpAffine(image, matrix[:2], patch.grid.size_hw))
        for image in (*patch.layers, patch.coverage)
    )
    return CanopyPatch(patch.grid, np.array(layers), coverage)


def _compute_whitened_spectrum(layer: Float32Array) -> ComplexPoints:
    """Return the spectrum without the peaks of the rows, which match at any multiple of a row."""
    spectrum = fft.fftshift(fft.rfft2(layer, _FFT_SIZE_HW), axes=0)
    local_power = _blur_image(np.abs(spectrum) ** 2, 2) + np.float32(1e-12)
    background_power = np.exp(cv2.blur(np.log(local_power), (31, 31)))
    gains = np.minimum(1, 1.5 * background_power / local_power) ** 0.75
    return np.asarray(fft.ifftshift(spectrum * gains, axes=0))


def _correlate_spectra(source: ComplexPoints, target: ComplexPoints) -> Float32Array:
    """Return the cross-correlation, with a translation of zero at the center."""
    return np.asarray(fft.fftshift(fft.irfft2(target * source.conj())), np.float32)


def _correlate_layers(source: Float32Array, target: Float32Array) -> Float32Array:
    """Return a cross-correlation whose noise is uniform, even if a layer is partly bare ground."""
    correlation = _correlate_spectra(*map(_compute_whitened_spectrum, (source, target)))
    energies = [_blur_image(layer**2, _BACKGROUND_SIGMA_M / _PIXEL_M) for layer in (source, target)]
    variances = _correlate_spectra(*fft.rfft2(energies, _FFT_SIZE_HW))
    return np.asarray(correlation / np.sqrt(variances.clip(min=0.05 * variances.max())))


def _find_translation(source: CanopyPatch, target: CanopyPatch) -> complex | None:
    """Return the translation of `source` onto `target`, if the correlation has a clear peak."""
    overlaps_px = _correlate_spectra(*fft.rfft2([source.coverage, target.coverage], _FFT_SIZE_HW))
    min_overlap_px = max(
        _MIN_OVERLAP_M2 / _PIXEL_M**2, _MIN_OVERLAP_FRACTION * float(overlaps_px.max())
    )
    is_allowed = overlaps_px > min_overlap_px
    if not is_allowed.any():
        return None

    scores = []
    for source_layer, target_layer in zip(source.layers, target.layers, strict=True):
        if source_layer.any() and target_layer.any():
            correlation = _correlate_layers(source_layer, target_layer)
            scores.append(correlation * is_allowed / correlation[is_allowed].std())
    if len(scores) > 1:  # a layer can be mere noise, such as false positives before tasseling
        scores.insert(0, np.sum(scores, axis=0))

    offsets_m = (np.arange(_FFT_SIZE_HW[0]) - _SIDE_PX) * _PIXEL_M
    translations = offsets_m - 1j * offsets_m[:, None]
    for score in scores:
        peak = score.max()
        distances_m = abs(translations - translations.flat[score.argmax()])
        is_significant = peak > _MIN_PEAK_SIGMAS * score[is_allowed].std()
        if is_significant and peak > _MIN_PEAK_RATIO * score[distances_m > _PEAK_RADIUS_M].max():
            is_top = (distances_m < _PEAK_RADIUS_M) & (score > peak / 2)
            return complex(np.average(translations[is_top], weights=score[is_top] - peak / 2))
    return None


def _refine_transform(
    source: CanopyPatch, target: CanopyPatch, transform: Similarity2D, points: ComplexPoints
) -> Similarity2D:
    """Return the transform near `transform` that maximizes the correlation of the layers.

    The parameters are the displacements, in pixels, of two opposite `points`.
    """
    anchors = points[::2]

    def build_transform(displacements_px: Float64Array) -> Similarity2D:
        displacements_m = _PIXEL_M * to_complex_points(displacements_px)
        return Similarity2D.fit_points(
            anchors, transform.transform_points(anchors) + displacements_m
        )

    def compute_cost(displacements_px: Float64Array) -> float:
        layers = _warp_patch(source, build_transform(displacements_px)).layers
        return -float(np.vdot(layers, target.layers) / np.linalg.norm(layers))

    options = {"initial_simplex": np.eye(5, 4), "xatol": 0.1, "fatol": math.inf, "maxfev": 150}
    solution = optimize.minimize(compute_cost, np.zeros(4), method="Nelder-Mead", options=options)
    return build_transform(solution.x)
