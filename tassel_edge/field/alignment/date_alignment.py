"""Moving each date onto the most accurate one, so that a plot holds the same plants on all dates.

Where dates disagree or cannot be matched, their stated position accuracy is lowered.
"""

import cmath
import math
import statistics
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tassel_edge.errors import WarningMessage
from tassel_edge.field.alignment.canopy_matching import (
    PATCH_SIDE_M,
    PatchMatch,
    match_patches,
    render_patch,
)
from tassel_edge.field.alignment.view_groups import ViewGroup, find_view_groups
from tassel_edge.field.orthoimage import PreviewLoader
from tassel_edge.field.survey import Survey, count_views
from tassel_edge.formatting import format_name_list
from tassel_edge.geometry.similarity import Similarity2D

_MAX_PATCH_COUNT = 8  # for each group
_SIGMA_TOLERANCE = 1.05  # dates whose errors differ by less are equally accurate
_MAX_PATCH_RESIDUAL_M = 1
_MATCH_SIGMA_M = 0.1
_MATCH_SCALE_SIGMA = 0.01
# Plants lean and grow between dates, so a smaller displacement is not an error of position.
_MIN_DISPLACEMENT_M = 0.15
_MAX_ROW_ROTATION_RAD = math.radians(45)  # a larger one can be that of a headland's rows
_MAX_NEGLIGIBLE_SIGMA_M = 0.25


@dataclass(eq=False)
class _AlignedDate:
    """A survey, and its current position error."""

    survey: Survey
    sigma_m: float
    groups: list[ViewGroup] = field(init=False)

    def __post_init__(self) -> None:
        self.groups = find_view_groups(self.survey)

    @property
    def total_sigma_m(self) -> float:
        """The error of the largest group, including those of its scale and of a compass bias."""
        group = self.groups[0]
        relative_sigma = math.hypot(group.heading_sigma_rad, self.scale_sigma)
        return math.hypot(self.sigma_m, relative_sigma * group.radius_m)

    @property
    def scale_sigma(self) -> float:
        return max(abs(math.log(factor)) for factor in self.survey.height.scale_interval) / 2


class _GroupMatch(NamedTuple):
    """The comparison of one group with an overlapping date.

    Attributes:
        target: That date.
        rotation_rad: The rotation from the group to it, if the rows or the plants match.
        transform: The transform from the group to it, if the plants match.
        residual_m: The RMS distance between matched patches after `transform`.
    """

    target: _AlignedDate
    rotation_rad: float | None
    transform: Similarity2D | None = None
    residual_m: float = 0


def align_surveys(surveys: list[Survey], load_preview: PreviewLoader) -> list[Survey]:
    """Return `surveys`, which are sorted by date, aligned to the earliest of the most accurate.

    A date is matched to the nearest in time that is already aligned, because the canopy changes.
    """
    indices = [index for index, survey in enumerate(surveys) if survey.coordinate_system == "map"]
    if len(indices) < 2:
        return surveys
    dates = {i: _AlignedDate(surveys[i], surveys[i].position_sigma_m or 0) for i in indices}
    max_sigma_m = _SIGMA_TOLERANCE * min(item.total_sigma_m for item in dates.values())
    reference_index = next(index for index in indices if dates[index].total_sigma_m <= max_sigma_m)

    aligned_indices = [reference_index]
    for index in sorted(indices, key=lambda index: abs(index - reference_index))[1:]:
        max_sigma_m = _SIGMA_TOLERANCE * dates[index].sigma_m
        targets = [
            dates[other]
            for other in sorted(aligned_indices, key=lambda other: abs(other - index))
            if other == reference_index or dates[other].sigma_m <= max_sigma_m
        ]
        dates[index] = _align_date(dates[index], targets, load_preview)
        aligned_indices.append(index)
    return [
        replace(dates[index].survey, position_sigma_m=dates[index].sigma_m)
        if index in dates
        else survey
        for index, survey in enumerate(surveys)
    ]


def _align_date(
    source: _AlignedDate, targets: list[_AlignedDate], load_preview: PreviewLoader
) -> _AlignedDate:
    """Return `source` moved onto `targets`, and raise their `sigma_m` where they disagree."""
    matches = {
        group: match
        for group in source.groups
        if (match := _match_group(source.survey, group, targets, load_preview))
    }
    if not matches:
        return source
    for target in targets:
        errors_m = [
            _estimate_target_error_m(source, group, match)
            for group, match in matches.items()
            if match.target is target and match.rotation_rad is not None
        ]
        if errors_m:
            target.sigma_m = math.sqrt(np.mean(np.square(errors_m)))

    compass_rotations_rad = [
        match.rotation_rad
        for group, match in matches.items()
        if group.depends_on_compass and match.rotation_rad is not None
    ]
    compass_bias_rad = None
    if compass_rotations_rad:
        compass_bias_rad = cmath.phase(np.exp(1j * np.array(compass_rotations_rad)).sum())
    transforms = {}
    sigmas_m = []
    scale_sigmas = []
    for group in source.groups:
        match = matches.get(group)
        if match and match.transform:
            transform = match.transform
            sigma_m = math.hypot(match.target.sigma_m, match.residual_m, _MATCH_SIGMA_M)
        else:
            rotation_rad = match.rotation_rad if match else None
            transform, sigma_m = _rotate_group(source, group, rotation_rad, compass_bias_rad)
        if _measure_displacement_m(group, transform) > _MIN_DISPLACEMENT_M:
            transforms[group] = transform
        elif match and match.transform:  # the dates confirm each other
            sigma_m = min(sigma_m, source.sigma_m)
        sigmas_m.append(sigma_m)
        if match and match.transform and group in transforms:
            scale_sigmas.append(math.hypot(match.target.scale_sigma, _MATCH_SCALE_SIGMA))
        else:
            scale_sigmas.append(source.scale_sigma)

    warnings = _list_warnings(source.survey, matches, transforms, max(sigmas_m))
    survey = replace(source.survey, warnings=[*source.survey.warnings, *warnings])
    # A group that is scaled to another date takes the error of that date's scale.
    scale_sigma = None if max(scale_sigmas) == source.scale_sigma else max(scale_sigmas)
    return _AlignedDate(_move_groups(survey, transforms, scale_sigma), max(sigmas_m))


def _match_group(
    survey: Survey, group: ViewGroup, targets: list[_AlignedDate], load_preview: PreviewLoader
) -> _GroupMatch | None:
    """Return the first match of the plants, or else of the rows; or None without an overlap."""
    best_match = None
    for target in targets:
        patch_matches = [
            match_patches(
                render_patch(survey, center, load_preview),
                render_patch(target.survey, center, load_preview),
            )
            for center in _select_patch_centers(group, target.survey)
        ]
        if not patch_matches:
            continue
        if fit := _fit_transform(patch_matches):
            return _GroupMatch(target, cmath.phase(fit[0].scaled_rotation), *fit)
        rotations_rad = [
            match.row_rotation_rad
            for match in patch_matches
            if match.row_rotation_rad is not None
            and abs(match.row_rotation_rad) < _MAX_ROW_ROTATION_RAD
        ]
        if best_match is None or best_match.rotation_rad is None:
            rotation_rad = statistics.median(rotations_rad) if rotations_rad else None
            best_match = _GroupMatch(target, rotation_rad)
    return best_match


def _select_patch_centers(group: ViewGroup, target: Survey) -> list[complex]:
    """Return the centers of widely spaced views that overlap `target`, the most central first."""
    view_centers = group.footprints.mean(axis=1)
    points = np.column_stack([view_centers, group.footprints])
    is_covered = target.counter.compute_coverage(points.ravel()).reshape(points.shape) > 0
    is_candidate = is_covered[:, 0] if is_covered[:, 0].any() else is_covered.any(axis=1)
    candidates = view_centers[is_candidate]
    if not len(candidates):
        return []
    centers = [complex(candidates[abs(candidates - candidates.mean()).argmin()])]
    while len(centers) < _MAX_PATCH_COUNT:
        distances_m = abs(candidates[:, None] - centers).min(axis=1)
        if distances_m.max() < PATCH_SIDE_M / 2:
            break
        centers.append(complex(candidates[distances_m.argmax()]))
    return centers


def _fit_transform(patch_matches: list[PatchMatch]) -> tuple[Similarity2D, float] | None:
    """Return the transform that fits the matched patches except outliers, and its RMS residual."""
    point_pairs = [
        (match.points, match.target_from_source.transform_points(match.points))
        for match in patch_matches
        if match.target_from_source
    ]
    min_count = len(point_pairs) // 2 + 1
    while len(point_pairs) >= min_count:
        source_points, target_points = np.swapaxes(point_pairs, 0, 1)
        transform = Similarity2D.fit_points(source_points.ravel(), target_points.ravel())
        residuals_m = abs(transform.transform_points(source_points) - target_points).mean(axis=1)
        if residuals_m.max() < _MAX_PATCH_RESIDUAL_M:
            return transform, math.sqrt(np.mean(residuals_m**2))
        del point_pairs[residuals_m.argmax()]
    return None


def _get_variance_fraction(sigma: float, other_sigma: float) -> float:
    """Return the expected fraction of a disagreement that is the error of the first estimate."""
    return sigma**2 / max(1e-12, sigma**2 + other_sigma**2)


def _estimate_target_error_m(source: _AlignedDate, group: ViewGroup, match: _GroupMatch) -> float:
    """Return the position error of `match.target`, given its disagreement with `group`."""
    target = match.target
    translation_error_m = 0.0
    if match.transform:
        distance_m = abs(match.transform.transform_points(group.center) - group.center)
        if distance_m > _MIN_DISPLACEMENT_M:
            fraction = _get_variance_fraction(target.sigma_m, source.sigma_m)
            translation_error_m = fraction * distance_m
    rotation_error_m = abs(match.rotation_rad or 0) * group.radius_m
    if rotation_error_m < _MIN_DISPLACEMENT_M:
        rotation_error_m = 0
    fraction = _get_variance_fraction(target.groups[0].heading_sigma_rad, group.heading_sigma_rad)
    return math.hypot(max(target.sigma_m, translation_error_m), fraction * rotation_error_m)


def _rotate_group(
    source: _AlignedDate,
    group: ViewGroup,
    row_rotation_rad: float | None,
    compass_bias_rad: float | None,
) -> tuple[Similarity2D, float]:
    """Return the rotation of a group whose plants match no other date, and its position error."""
    rotation_rad = compass_bias_rad if row_rotation_rad is None else row_rotation_rad
    if not group.depends_on_compass:  # its GPS track is more reliable than its rows
        return Similarity2D(), source.sigma_m
    if rotation_rad is None:
        return Similarity2D(), math.hypot(source.sigma_m, group.heading_sigma_rad * group.radius_m)
    rotation = cmath.rect(1, rotation_rad)
    # The other date's heading can be the wrong one.
    sigma_m = math.hypot(source.sigma_m, rotation_rad / 2 * group.radius_m)
    return Similarity2D(rotation, group.center * (1 - rotation)), sigma_m


def _measure_displacement_m(group: ViewGroup, transform: Similarity2D) -> float:
    displacements_m = abs(transform.transform_points(group.footprints) - group.footprints)
    return math.sqrt(np.mean(displacements_m**2))


def _move_groups(
    survey: Survey, transforms: dict[ViewGroup, Similarity2D], scale_sigma: float | None
) -> Survey:
    if not transforms:
        return survey
    views = list(survey.views)
    for group, transform in transforms.items():
        for index in group.view_indices:
            reference, placement = views[index]
            views[index] = reference, placement.apply_transform(transform)
    scales = [new.gsd / old.gsd for (_, new), (_, old) in zip(views, survey.views, strict=True)]
    height = survey.height.apply_scale(float(np.median(scales)), scale_sigma)
    return replace(survey, views=views, counter=count_views(views), height=height)


def _list_warnings(
    survey: Survey,
    matches: dict[ViewGroup, _GroupMatch],
    transforms: dict[ViewGroup, Similarity2D],
    sigma_m: float,
) -> list[WarningMessage]:
    warnings = []
    if transforms:
        distance_m = max(map(_measure_displacement_m, transforms, transforms.values()))
        angle_deg = max(abs(np.angle(t.scaled_rotation, deg=True)) for t in transforms.values())
        scale_change = max(abs(transform.scale - 1) for transform in transforms.values())
        dates = sorted({str(match.target.survey.date or "Undated") for match in matches.values()})
        message = (
            f"To align it with {format_name_list(dates)}, the imagery was moved by up to "
            f"{distance_m:.1f} m, including {angle_deg:.0f} degrees of rotation and "
            f"{scale_change:.0%} of scale. Plots that were drawn on its original positions no "
            "longer fit: draw them on overview.tif."
        )
        warnings.append(WarningMessage("dates-aligned", message))
    unmatched_names = [
        survey.views[group.view_indices[0]][0].observation.name
        for group, match in matches.items()
        if not match.transform
    ]
    if unmatched_names and sigma_m > _MAX_NEGLIGIBLE_SIGMA_M:
        message = (
            f"The plants around {format_name_list(unmatched_names)} match no other date, so a plot "
            f"can hold other plants on this date. The position accuracy is {sigma_m:.2g} m."
        )
        warnings.append(WarningMessage("dates-not-aligned", message))
    return warnings
