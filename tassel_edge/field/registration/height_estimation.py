"""The camera's height above the canopy, which sets the scale of a survey.

The stated height is measured from the take-off point, which can be metres above or below the field.
So the offset between the two has a posterior distribution, from the GPS track, laser ranges and the
crop's own sizes. It has two hypotheses: the stated height is about right, or it is not.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import ndtr

from tassel_edge.array_types import Float64Array
from tassel_edge.errors import WarningMessage
from tassel_edge.field.registration.crop_scale import CropMeasurements, compute_normal_density
from tassel_edge.field.registration.gps_scale import estimate_track_scale
from tassel_edge.field.registration.pairwise import RectifiedView
from tassel_edge.field.registration.pose_graph import ConnectedComponent
from tassel_edge.field.registration.pose_priors import compute_cruising_height
from tassel_edge.field.settings import Settings
from tassel_edge.geometry.similarity import ComplexPoints, to_xy

_LOG_FACTORS = np.linspace(-4, 4, 4001)  # the candidate heights, relative to the prior's center
_STATED_HEIGHT_SIGMA_M = 0.5  # the barometer and the canopy height, on level ground
_TAKEOFF_OFFSET_SIGMA_M = 4
_OFFSET_PROBABILITY = 0.3
_EXPLICIT_OFFSET_PROBABILITY = 0.03  # where the user or a neighboring view gives the height
_GROSS_OFFSET_FRACTION = 0.1  # of the offsets, which can have any size
_NEIGHBOR_SIGMA_M = 0.3
_TERRAIN_SLOPE_SIGMA = 0.05
# A laser beam hits the top of the canopy, or a leaf at any depth, or the soil of an alley.
_LASER_SIGMA_M = 0.25
_LASER_PROBABILITIES = 0.55, 0.25, 0.2
_LASER_OUTLIER_DENSITY = 1e-4  # per metre
_MAX_BAROMETRIC_ERROR = 0.75  # relative to a laser range; beyond it the barometer is ignored
_LASER_WINDOW_RADIUS = 3  # views, in capture order
_MAX_LASER_SAMPLE_COUNT = 32
_MAX_INDEPENDENT_LASER_COUNT = 8
# A GPS track that is more precise measures the scale, and the crop's assumed sizes would bias it.
_MAX_MEASURED_SIGMA = 0.05
# Bounds on the posterior probability that the stated height is right.
_MAX_OVERRIDE_PROBABILITY = 0.3
_MAX_WARNING_PROBABILITY = 0.5


@dataclass(frozen=True, slots=True, kw_only=True)
class HeightEstimate:
    """The height of the camera above the tassels, and the uncertainty of the resulting scale.

    Attributes:
        height_m: The cruising height, or None if no view has a focal length.
        offset_m: The amount by which it exceeds the stated height, or None without one.
        scale_interval: The 95% interval of the true scale, as factors of the estimated one.
        stated_weight: The fraction of the scale that comes from the stated height.
        warnings: The warnings about a stated height that no measurement verifies.
    """

    height_m: float | None = None
    offset_m: float | None = None
    scale_interval: tuple[float, float] = (1, 1)
    stated_weight: float = 0
    warnings: tuple[WarningMessage, ...] = ()

    def apply_scale(self, factor: float, sigma: float | None = None) -> "HeightEstimate":
        """Return the estimate after a correction of the scale, whose error is `sigma` if known."""
        height_m, offset_m = self.height_m, self.offset_m
        if height_m and offset_m is not None:
            offset_m += (factor - 1) * height_m
        scaled = replace(self, height_m=height_m and factor * height_m, offset_m=offset_m)
        if sigma is None:
            return scaled
        interval = math.exp(-2 * sigma), math.exp(2 * sigma)
        return replace(scaled, scale_interval=interval, stated_weight=0, warnings=())


class _Prior(NamedTuple):
    """The expected offset of the true height from the stated one."""

    offset_m: float
    sigma_m: float
    offset_probability: float  # that the offset is unrelated to `offset_m`


class _Posterior(NamedTuple):
    offset_m: float
    interval_m: tuple[float, float]  # of the offset
    prior_probability: float  # that the prior's expected offset is about right
    prior_weight: float  # the derivative of `offset_m` with respect to that of the prior


class _ComponentScale:
    """The evidence for the scale of one component, as a function of the height offset."""

    def __init__(
        self,
        component: ConnectedComponent,
        views: list[RectifiedView],
        stated_heights_m: Float64Array,
        gps_positions: ComplexPoints,
        settings: Settings,
    ) -> None:
        self.component = component
        self.views = [views[index] for index in component.view_indices]
        self._canopy_height_m = settings.canopy_height_m
        self.heights_m = abs(component.scaled_rotations).astype(float)
        stated_m = stated_heights_m[component.view_indices]
        self.has_stated_height = bool(np.isfinite(stated_m).any())
        if not self.has_stated_height:
            stated_m = self.heights_m
        self.view_stated_m = stated_m
        # Area weights discount a climb.
        weights = np.isfinite(stated_m) * self.heights_m**2
        self.stated_m = float(np.average(np.nan_to_num(stated_m), weights=weights))
        self._mean_height_m = float(np.average(self.heights_m, weights=weights))
        relief_m = np.nan_to_num(self.heights_m - self._mean_height_m - stated_m + self.stated_m)
        self.relief_sigma_m = math.sqrt(np.average(relief_m**2, weights=weights))
        self.focal_sigma = max(v.pose.lens.focal_sigma if v.pose.lens else 0 for v in self.views)

        self.track = None
        if component.coordinate_system == "map":
            positions = gps_positions[component.view_indices]
            self.track = estimate_track_scale(
                self.views, component.nadirs, self.heights_m, positions
            )
        ranges_m = _list_laser_ranges_m(self.views)
        indices = np.flatnonzero(np.isfinite(ranges_m))
        self._laser_indices = indices[:: len(indices) // _MAX_LASER_SAMPLE_COUNT + 1]
        self.ranges_m = ranges_m[self._laser_indices]
        self.range_offsets_m = self.ranges_m - stated_m[self._laser_indices]

    @property
    def track_sigma(self) -> float:
        """The relative error of the scale from the GPS track alone."""
        return self.track.sigma / max(self.track.factor, 1e-9) if self.track else math.inf

    def compute_factors(self, offsets_m: Float64Array) -> Float64Array:
        """Return the factor on the component's scale for each height offset."""
        return np.asarray((self.stated_m + offsets_m).clip(min=0.1) / self._mean_height_m)

    def compute_track_log_likelihood(self, offsets_m: Float64Array) -> Float64Array:
        if not self.track:
            return np.zeros(len(offsets_m))
        return (
            -0.5 * ((self.compute_factors(offsets_m) - self.track.factor) / self.track.sigma) ** 2
        )

    def compute_laser_log_likelihood(self, offsets_m: Float64Array) -> Float64Array:
        """Return the sum over the laser ranges, each of which is an upper bound on its height."""
        heights_m = np.outer(self.compute_factors(offsets_m), self.heights_m[self._laser_indices])
        depths_m = self.ranges_m - heights_m
        sigma_m = _LASER_SIGMA_M
        canopy_m = max(self._canopy_height_m, sigma_m)
        top, leaf, soil = _LASER_PROBABILITIES
        density = _LASER_OUTLIER_DENSITY + top * compute_normal_density(depths_m, sigma_m)
        density += (
            leaf * (ndtr(depths_m / sigma_m) - ndtr((depths_m - canopy_m) / sigma_m)) / canopy_m
        )
        density += soil * compute_normal_density(depths_m - canopy_m, 2 * sigma_m)
        return np.asarray(np.log(density).sum(axis=1))


def estimate_heights(
    components: list[ConnectedComponent],
    views: list[RectifiedView],
    gps_positions: ComplexPoints,
    settings: Settings,
) -> tuple[list[ConnectedComponent], HeightEstimate]:
    """Return `components`, which are in metres, at their most probable scales; and the estimate.

    The component with the best GPS track measures the height offset, and the others start from the
    offset of its nearest view. Without such a track, all the components share one offset.
    """
    stated_heights_m = _list_stated_heights_m(views)
    scales = [
        _ComponentScale(component, views, stated_heights_m, gps_positions, settings)
        for component in components
    ]
    best = min(scales, key=lambda scale: scale.track_sigma)
    is_measured = best.track_sigma < _MAX_MEASURED_SIGMA
    group = [best] if is_measured else [s for s in scales if s.has_stated_height] or [best]
    is_explicit = settings.altitude_m is not None or settings.takeoff_elevation_m is not None
    relief_sigma_m = max(scale.relief_sigma_m for scale in group)
    shared_prior = _Prior(
        0,
        math.hypot(_STATED_HEIGHT_SIGMA_M, 2 * relief_sigma_m, best.focal_sigma * best.stated_m),
        _EXPLICIT_OFFSET_PROBABILITY if is_explicit else _OFFSET_PROBABILITY,
    )
    crop = None
    # Another model can detect another crop.
    if settings.has_bundled_model and not is_measured:
        indices = [index for scale in group for index in scale.component.view_indices.tolist()]
        crop = CropMeasurements.from_views(views, indices)
    has_laser = any(len(scale.ranges_m) for scale in group)
    trusts_crop = bool(crop and crop.has_rows and not is_explicit)
    shared = _compute_posterior(group, shared_prior, crop, trusts_crop=trusts_crop)

    posteriors = dict.fromkeys(group, shared)
    if is_measured:
        others = [scale for scale in scales if scale is not best]
        priors = _list_neighbor_priors(others, best, shared)
    else:
        others = [
            scale
            for scale in scales
            if scale not in posteriors or (len(group) > 1 and (scale.track or len(scale.ranges_m)))
        ]
        priors = [_create_sample_prior(group, shared)] * len(others)
    for scale, prior in zip(others, priors, strict=True):
        posteriors[scale] = _compute_posterior([scale], prior)

    factors = np.array(
        [
            scale.compute_factors(
                np.array([posteriors[scale].offset_m, *posteriors[scale].interval_m])
            )
            for scale in scales
        ]
    )
    scaled = [
        scale.component.apply_scale(f) for scale, f in zip(scales, factors[:, 0], strict=True)
    ]
    weights = [(abs(component.scaled_rotations) ** 2).sum() for component in scaled]
    low, high = np.average(factors[:, 1:] / factors[:, :1], axis=0, weights=weights).tolist()
    heights_m = [
        transform.scale
        for component in scaled
        for index, transform in component.get_transforms().items()
        if views[index].pose.lens
    ]
    warnings: tuple[WarningMessage, ...] = ()
    is_doubted = shared.prior_probability < _MAX_WARNING_PROBABILITY
    if is_doubted and group[0].has_stated_height and not (is_measured or has_laser):
        warnings = (_create_height_warning(group, shared),)
    return scaled, HeightEstimate(
        height_m=compute_cruising_height(heights_m) if heights_m else None,
        offset_m=shared.offset_m if group[0].has_stated_height else None,
        scale_interval=(low, high),
        stated_weight=shared.prior_weight,
        warnings=warnings,
    )


def _list_stated_heights_m(views: list[RectifiedView]) -> Float64Array:
    """Return each view's height above the canopy according to its barometer, or NaN.

    A view that has only a laser range takes the median of its neighbors', which an alley does not
    raise.
    """
    heights_m = np.array([view.pose.lens and view.pose.height_m for view in views], float)
    ranges_m = _list_laser_ranges_m(views)
    barometric_m = np.array([view.pose.relative_altitude_m for view in views], float)
    has_barometer = abs(barometric_m - ranges_m) < _MAX_BAROMETRIC_ERROR * ranges_m
    heights_m[has_barometer] = barometric_m[has_barometer]
    for index in np.flatnonzero(np.isfinite(ranges_m) & ~has_barometer):
        neighbors = slice(max(0, index - _LASER_WINDOW_RADIUS), index + _LASER_WINDOW_RADIUS + 1)
        heights_m[index] = np.nanquantile(ranges_m[neighbors], 0.5, method="lower")
    return heights_m


def _list_laser_ranges_m(views: list[RectifiedView]) -> Float64Array:
    return np.array([view.pose.lens and view.pose.canopy_distance_m for view in views], float)


def _compute_posterior(
    group: list[_ComponentScale],
    prior: _Prior,
    crop: CropMeasurements | None = None,
    *,
    trusts_crop: bool = False,
) -> _Posterior:
    """Estimate the height offset that the components of `group` share.

    While the prior's offset is plausible, the crop's sizes only affect the interval. They can make
    it implausible only if `trusts_crop`.
    """
    stated_m = float(np.median([scale.stated_m for scale in group]))
    heights_m = max(stated_m + prior.offset_m, 0.5) * np.exp(_LOG_FACTORS)
    offsets_m = heights_m - stated_m
    deviations_m = offsets_m - prior.offset_m

    log_likelihood = np.zeros(len(offsets_m))
    for scale in group:
        log_likelihood += scale.compute_track_log_likelihood(offsets_m)
    with_laser = [scale for scale in group if len(scale.ranges_m)]
    with_laser = with_laser[:: len(with_laser) // _MAX_LASER_SAMPLE_COUNT + 1]
    range_count = sum(len(scale.ranges_m) for scale in with_laser)
    for scale in with_laser:
        weight = min(1, _MAX_INDEPENDENT_LASER_COUNT / range_count)
        log_likelihood += weight * scale.compute_laser_log_likelihood(offsets_m)
    likelihood = np.exp(log_likelihood - log_likelihood.max())

    # These are densities per metre. That of a gross offset is uniform in the height's logarithm.
    gross_density = 1 / (np.ptp(_LOG_FACTORS) * heights_m)
    offset_density = _GROSS_OFFSET_FRACTION * gross_density
    offset_density += (1 - _GROSS_OFFSET_FRACTION) * compute_normal_density(
        deviations_m, math.hypot(_TAKEOFF_OFFSET_SIGMA_M, prior.sigma_m)
    )
    if_right = (1 - prior.offset_probability) * likelihood
    if_right *= compute_normal_density(deviations_m, prior.sigma_m)
    if_wrong = prior.offset_probability * offset_density * likelihood
    if not group[0].has_stated_height:
        if_right, if_wrong = 0 * likelihood, gross_density * likelihood

    crop_likelihood = np.ones(len(offsets_m))
    if crop and crop.view_indices:
        crop_likelihood = crop.compute_likelihood(_compute_view_heights_m(group, crop, offsets_m))
    masses = (if_right + if_wrong) * crop_likelihood * heights_m
    prior_probability = float((if_right * crop_likelihood * heights_m).sum() / masses.sum())
    quantile_indices = masses.cumsum().searchsorted(masses.sum() * np.array([0.025, 0.975]))
    low_m, high_m = offsets_m[quantile_indices].tolist()

    measured_probability = (if_right @ heights_m) / ((if_right + if_wrong) @ heights_m)
    decisive_probability = prior_probability if trusts_crop else measured_probability
    prior_weight = 0.0
    if decisive_probability > _MAX_OVERRIDE_PROBABILITY:
        offset_m = float(offsets_m[if_right.argmax()])
        variance_m2 = np.average((offsets_m - offset_m) ** 2, weights=if_right)
        prior_weight = min(1, float(variance_m2) / prior.sigma_m**2)
    else:
        offset_m = float(offsets_m[(if_wrong * crop_likelihood).argmax()])
    interval_m = min(low_m, offset_m), max(high_m, offset_m)
    return _Posterior(offset_m, interval_m, prior_probability, prior_weight)


def _compute_view_heights_m(
    group: list[_ComponentScale], crop: CropMeasurements, offsets_m: Float64Array
) -> Float64Array:
    """Return the height of each view of `crop` (columns) for each of `offsets_m` (rows)."""
    members = {
        index: (scale, height_m)
        for scale in group
        for index, height_m in zip(
            scale.component.view_indices.tolist(), scale.heights_m, strict=True
        )
    }
    sampled = (members[index] for index in crop.view_indices)
    return np.column_stack([height_m * s.compute_factors(offsets_m) for s, height_m in sampled])


def _list_neighbor_priors(
    scales: list[_ComponentScale], measured: _ComponentScale, posterior: _Posterior
) -> list[_Prior]:
    """Return a prior for each of `scales`: the offset at the nearest view of `measured`."""
    factor = measured.compute_factors(np.array(posterior.offset_m))
    offsets_m = factor * measured.heights_m - measured.view_stated_m
    offsets_m = np.nan_to_num(offsets_m, nan=posterior.offset_m)
    sigma_m = math.hypot(_NEIGHBOR_SIGMA_M, np.ptp(posterior.interval_m) / 4)
    tree = KDTree(to_xy(measured.component.nadirs))
    priors = []
    for scale in scales:
        if not measured.has_stated_height:
            priors.append(_Prior(0, _STATED_HEIGHT_SIGMA_M, _OFFSET_PROBABILITY))
        elif scale.component.coordinate_system == "map":
            distances_m, nearest = tree.query(to_xy(scale.component.nadirs))
            terrain_sigma_m = _TERRAIN_SLOPE_SIGMA * distances_m.mean()
            total_sigma_m = math.hypot(sigma_m, terrain_sigma_m)
            offset_m = float(offsets_m[nearest].mean())
            priors.append(_Prior(offset_m, total_sigma_m, _EXPLICIT_OFFSET_PROBABILITY))
        else:
            total_sigma_m = math.hypot(sigma_m, measured.relief_sigma_m)
            priors.append(_Prior(posterior.offset_m, total_sigma_m, _EXPLICIT_OFFSET_PROBABILITY))
    return priors


def _create_sample_prior(group: list[_ComponentScale], shared: _Posterior) -> _Prior:
    """Return the prior of one of several separate components, about their `shared` offset."""
    sigma_m = math.hypot(_NEIGHBOR_SIGMA_M, np.ptp(shared.interval_m) / 4)
    range_offsets_m = np.concatenate([scale.range_offsets_m for scale in group])
    range_offsets_m = range_offsets_m[np.isfinite(range_offsets_m)]
    if len(range_offsets_m) > 2:
        # Alleys only lengthen ranges, so the spread of the shorter ones is the terrain's relief.
        low_m, median_m = np.quantile(range_offsets_m, [0.16, 0.5])
        sigma_m = math.hypot(sigma_m, median_m - low_m)
    return _Prior(shared.offset_m, sigma_m, _EXPLICIT_OFFSET_PROBABILITY)


def _create_height_warning(group: list[_ComponentScale], posterior: _Posterior) -> WarningMessage:
    stated_m = float(np.median([scale.stated_m for scale in group]))
    low_m, high_m = (stated_m + offset_m for offset_m in posterior.interval_m)
    return WarningMessage(
        "height-contradicted",
        f"The stated height is {stated_m:.1f} m above the canopy, but the tassel size and any row "
        f"spacing suggest {low_m:.1f} to {high_m:.1f} m, and no long GPS track of overlapping "
        f"views measures it. Areas and densities assume {stated_m + posterior.offset_m:.1f} m. If "
        "the take-off point was above or below the field, pass altitude_m (--altitude-m).",
    )
