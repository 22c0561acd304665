"""Georeferencing photos and video frames in the best available coordinate system."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import shapely

from tassel_edge.errors import WarningMessage
from tassel_edge.field.observation import Features, ImageObservation, SkippedInput
from tassel_edge.field.registration.height_estimation import HeightEstimate, estimate_heights
from tassel_edge.field.registration.pairwise import RectifiedView
from tassel_edge.field.registration.pose_graph import ConnectedComponent, CoordinateSystem
from tassel_edge.field.registration.surface_model import read_surface_planes
from tassel_edge.field.registration.view_graph import register_views
from tassel_edge.field.settings import Settings
from tassel_edge.formatting import format_name_list
from tassel_edge.geometry.ground_projection import Placement, compute_heading_rotation
from tassel_edge.geometry.local_projection import LocalProjection
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D, to_xy

_COORDINATE_SYSTEMS: tuple[CoordinateSystem, ...] = "map", "metres", "pixels"  # best first
_MAX_HEADING_ERROR_DEG = 30
_DEFAULT_FOOTPRINT_RADIUS_M = 5
_MAX_BRIDGED_VIEW_COUNT = 2
_GPS_POSITION = "GPS position"


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ImageLayout:
    """The placements of a survey's photos and frames. `Survey` describes the other attributes.

    Attributes:
        placements: The placement of each image that has one, by ascending index.
        component_labels: The connected component of each of `placements`.
        component_count: The number of connected components, each with an independent error.
        is_sampled: Whether the images are separate sample photos that are not meant to overlap.
    """

    coordinate_system: CoordinateSystem = "map"
    placements: dict[int, Placement] = field(default_factory=dict)
    component_labels: list[int] = field(default_factory=list)
    component_count: int = 0
    is_sampled: bool = False
    position_sigma_m: float | None = None
    height: HeightEstimate = field(default_factory=HeightEstimate)
    unregistered: list[str] = field(default_factory=list)
    tie_error_px: float | None = None
    warnings: list[WarningMessage] = field(default_factory=list)
    skipped: list[SkippedInput] = field(default_factory=list)


def georeference_images(
    observations: list[ImageObservation],
    projection: LocalProjection | None,
    settings: Settings,
    load_features: Callable[[int], Features],
    on_progress: Callable[[float], object],
    *,
    has_mosaic: bool,
) -> ImageLayout:
    """Register `observations` to each other, and place them in one coordinate system.

    Args:
        observations: The photos and frames, in capture order.
        projection: The map projection, or None if no observation has a position.
        settings: The user's overrides of the metadata.
        load_features: Returns the features of the observation with a given index.
        on_progress: Receives the completed fraction, from 0 to 1.
        has_mosaic: Whether the survey also has an orthomosaic, which requires map coordinates.
    """
    views = [RectifiedView(image, settings.resolve_pose(image.pose)) for image in observations]
    gps_positions = _project_gps_positions(views, projection)
    warnings = []
    if settings.surface_model:
        views = _apply_surface_model(views, gps_positions, projection, settings)
        warnings += _list_surface_model_warnings(views)
    registration = register_views(views, gps_positions, load_features, on_progress)

    system = "map" if has_mosaic else _choose_coordinate_system(views, registration.components)
    components = _drop_bridged_views(_select_components(registration.components, system))
    height = HeightEstimate()
    if components and system != "pixels":
        components, height = estimate_heights(components, views, gps_positions, settings)
    placements = _place_components(views, components, system)
    unplaced = (image for index, image in enumerate(observations) if index not in placements)
    skipped = list(_list_skipped_files(unplaced))
    if not components:
        return ImageLayout(skipped=skipped)

    unmatched = [
        int(component.view_indices[0])
        for component in components
        if len(component.view_indices) == 1
    ]
    isolated = _find_isolated_views(placements, 0.9) if system == "map" else set(unmatched)
    is_sampled = (
        not has_mosaic
        and all(observations[index].time_s is None for index in placements)
        and 2 * len(isolated.intersection(unmatched)) > len(placements)
    )
    if is_sampled and system == "map":
        # Only GPS can show that photos are separate, and it must at any plausible height.
        separate = _find_isolated_views(placements, 0.9 * height.scale_interval[1])
        unmatched = [index for index in unmatched if index not in separate]
    unregistered = [observations[index].name for index in unmatched] if len(views) > 1 else []

    warnings += _list_metadata_warnings(views, system)
    if unregistered or not is_sampled:
        warnings += _list_matching_warnings(len(components), unregistered, system)
    warnings += _list_heading_warnings(views, components)

    label_by_view = {
        index: label
        for label, component in enumerate(components)
        for index in component.view_indices.tolist()
    }
    position_sigma_m = None
    if system == "map":
        largest = max(components, key=lambda component: len(component.view_indices))
        position_sigma_m = _estimate_position_sigma_m(views, largest, height)
    return ImageLayout(
        coordinate_system=system,
        placements=dict(sorted(placements.items())),
        component_labels=[label_by_view[index] for index in sorted(placements)],
        component_count=len(components),
        is_sampled=is_sampled,
        position_sigma_m=position_sigma_m,
        height=height,
        unregistered=unregistered,
        tie_error_px=registration.tie_error_px,
        warnings=warnings,
        skipped=skipped,
    )


def _apply_surface_model(
    views: list[RectifiedView],
    gps_positions: ComplexPoints,
    projection: LocalProjection | None,
    settings: Settings,
) -> list[RectifiedView]:
    """Return `views` with the height and slope of the ground, where the surface model has them."""
    if not projection or not settings.surface_model:
        return views
    radii_m = [
        0.35 * view.diagonal * view.pose.height_m
        if view.pose.height_m and view.pose.lens
        else _DEFAULT_FOOTPRINT_RADIUS_M
        for view in views
    ]
    path = Path(settings.surface_model)
    planes = read_surface_planes(path, gps_positions, np.array(radii_m), projection)
    elevations_m = [plane.elevation_m for plane in planes if plane]
    if not elevations_m:
        return views
    takeoff_m = settings.takeoff_elevation_m
    if takeoff_m is None:
        takeoff_m = float(np.median(elevations_m))
    corrected = list(views)
    for index, (view, plane) in enumerate(zip(views, planes, strict=True)):
        if plane:
            pose = settings.resolve_pose(view.observation.pose, plane.elevation_m - takeoff_m)
            corrected[index] = RectifiedView(view.observation, pose, plane.slope)
    return corrected


def _list_surface_model_warnings(views: list[RectifiedView]) -> list[WarningMessage]:
    names = [view.observation.name for view in views if view.surface_slope is None]
    if not names:
        return []
    message = f"surface_model has no elevation at the GPS position of {format_name_list(names)}."
    return [WarningMessage("surface-model-incomplete", message)]


def _drop_bridged_views(components: list[ConnectedComponent]) -> list[ConnectedComponent]:
    """Drop each unmatched view without a position whose neighbors in capture order overlap.

    Such a view is blurred or obstructed, and as separate ground it would be counted twice.
    """
    bridged: set[int] = set()
    for component in components:
        indices = component.view_indices
        gaps = np.diff(indices)
        for rank in np.flatnonzero((gaps > 1) & (gaps <= _MAX_BRIDGED_VIEW_COUNT + 1)):
            bridged.update(range(indices[rank] + 1, indices[rank + 1]))
    return [
        component
        for component in components
        if component.coordinate_system == "map"
        or not bridged.issuperset(component.view_indices.tolist())
    ]


def _estimate_position_sigma_m(
    views: list[RectifiedView], component: ConnectedComponent, height: HeightEstimate
) -> float:
    """Return the component's position error, with that which the error of its scale causes."""
    diagonal_m = (
        np.median(abs(component.scaled_rotations)) * views[component.view_indices[0]].diagonal
    )
    radius_m = math.hypot(component.nadirs.std(), diagonal_m / 4)
    scale_sigma = np.ptp(height.scale_interval) / 4
    return math.hypot(component.position_sigma_m, scale_sigma * radius_m)


def _project_gps_positions(
    views: list[RectifiedView], projection: LocalProjection | None
) -> ComplexPoints:
    """Return the GPS position of each view in metres, or NaN."""
    positions = np.full(len(views), complex(math.nan, math.nan))
    indices = [index for index, view in enumerate(views) if view.pose.lon_lat_deg]
    if projection and indices:
        lon_lat_deg = np.array([views[index].pose.lon_lat_deg for index in indices])
        positions[indices] = projection.to_ground(lon_lat_deg)
    return positions


def _choose_coordinate_system(
    views: list[RectifiedView], components: list[ConnectedComponent]
) -> CoordinateSystem:
    """Return the best coordinate system that is available for at least half of the detections."""
    weights = np.array([1 + 100 * len(view.observation.scores) for view in views])
    for system in _COORDINATE_SYSTEMS[:-1]:
        selected = _select_components(components, system)
        weight = sum(weights[component.view_indices].sum() for component in selected)
        if 2 * weight >= weights.sum():
            return system
    return "pixels"


def _select_components(
    components: list[ConnectedComponent], system: CoordinateSystem
) -> list[ConnectedComponent]:
    """Return the components in `system` or a better one. The others could be counted twice."""
    accepted_systems = _COORDINATE_SYSTEMS[: _COORDINATE_SYSTEMS.index(system) + 1]
    return [
        component for component in components if component.coordinate_system in accepted_systems
    ]


def _place_components(
    views: list[RectifiedView], components: list[ConnectedComponent], system: CoordinateSystem
) -> dict[int, Placement]:
    """Return each view's placement. Components without a map position are arranged in a row."""

    def is_unlocated(component: ConnectedComponent) -> bool:
        return component.coordinate_system != "map" or system == "pixels"

    placements: dict[int, Placement] = {}
    next_left = 0.0
    for component in sorted(components, key=is_unlocated):
        scale = 1.0
        if system == "pixels":
            # The unit is a pixel of the first image. Equal tassel sizes relate the components.
            tassel_size = views[component.view_indices[0]].tassel_size
            scale = (
                views[0].observation.tassel_px / tassel_size / abs(component.scaled_rotations[0])
            )
        component_placements = {
            index: views[index]
            .placement.apply_transform(transform)
            .apply_transform(Similarity2D(scale))
            for index, transform in component.get_transforms().items()
        }
        corners = np.concatenate(
            [placement.compute_footprint() for placement in component_placements.values()]
        )
        if is_unlocated(component):
            offset = complex(next_left - corners.real.min(), -corners.imag.max())
            corners = corners + offset
            component_placements = {
                index: placement.apply_transform(Similarity2D(translation=offset))
                for index, placement in component_placements.items()
            }
        next_left = max(next_left, corners.real.max() + 0.05 * np.ptp(corners.real))
        placements |= component_placements
    return placements


def _find_isolated_views(placements: dict[int, Placement], scale: float) -> set[int]:
    """Return the views whose footprints, multiplied by `scale`, intersect no other."""
    footprints = []
    for placement in placements.values():
        offsets = placement.compute_footprint() - placement.nadir
        footprints.append(shapely.Polygon(to_xy(placement.nadir + scale * offsets)))
    intersecting, _ = shapely.STRtree(footprints).query(footprints, "intersects")
    counts = np.bincount(intersecting, minlength=len(footprints))
    return {index for index, count in zip(placements, counts, strict=True) if count == 1}


def _list_skipped_files(unplaced: Iterable[ImageObservation]) -> Iterator[SkippedInput]:
    for _, observations in itertools.groupby(unplaced, lambda observation: observation.source):
        names = [observation.name for observation in observations]
        yield SkippedInput(
            format_name_list(names, max_count=1),
            "Its metadata does not georeference it, and it matches no counted image.",
        )


def _list_metadata_warnings(
    views: list[RectifiedView], system: CoordinateSystem
) -> list[WarningMessage]:
    views_by_missing_value = {
        _GPS_POSITION: [view for view in views if not view.pose.lon_lat_deg],
        "height above the canopy (--altitude-m)": [v for v in views if not v.pose.height_m],
        "focal length (--fov-deg)": [view for view in views if not view.pose.lens],
    }
    warnings = []
    if system != "map":
        mostly_missing = [
            name
            for name, affected in views_by_missing_value.items()
            if 2 * len(affected) > len(views)
        ]
        warnings.append(_create_not_georeferenced_warning(mostly_missing, system))

    views_by_missing_value["heading"] = [
        view for view in views if compute_heading_rotation(view.pose) is None
    ]
    for name, affected in views_by_missing_value.items():
        if 0 < 2 * len(affected) <= len(views):
            names = format_name_list([view.observation.name for view in affected])
            warnings.append(WarningMessage("missing-metadata", f"No {name} is stated for {names}."))
    return warnings


def _create_not_georeferenced_warning(
    missing_values: list[str], system: CoordinateSystem
) -> WarningMessage:
    causes = list(missing_values)
    if _GPS_POSITION not in missing_values:
        quantity = "scale" if missing_values else "heading"
        causes.append(f"GPS track long enough to estimate the {quantity}")
    effect = "Positions are not georeferenced"
    if system == "pixels":
        effect = "Positions are in pixels, and there is no area"
    return WarningMessage(
        "not-georeferenced", f"{effect}: the imagery has no {', nor '.join(causes)}."
    )


def _list_matching_warnings(
    component_count: int, unregistered: list[str], system: CoordinateSystem
) -> list[WarningMessage]:
    warnings = []
    if component_count > 1:
        handling = "positioned by GPS alone" if system == "map" else "counted as separate ground"
        message = (
            f"The images form {component_count} groups that do not match each other, and are "
            f"{handling}. Where they overlap, tassels may be missed or counted twice."
        )
        warnings.append(WarningMessage("disconnected", message))
    if unregistered:
        message = f"No other image matches {format_name_list(unregistered)}."
        warnings.append(WarningMessage("unregistered", message))
    return warnings


def _list_heading_warnings(
    views: list[RectifiedView], components: list[ConnectedComponent]
) -> list[WarningMessage]:
    names = []
    for component in _select_components(components, "map"):
        for index, transform in component.get_transforms().items():
            tag_rotation = compute_heading_rotation(views[index].pose)
            if tag_rotation is None:
                continue
            error_deg = np.angle(transform.scaled_rotation / tag_rotation, deg=True)
            if abs(error_deg) > _MAX_HEADING_ERROR_DEG:
                names.append(views[index].observation.name)
    if not names:
        return []
    message = f"Image matching overrode the heading tags of {format_name_list(names)}."
    return [WarningMessage("heading-overridden", message)]
