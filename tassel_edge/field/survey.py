"""The georeferenced count of one date's imagery."""

import itertools
import math
import re
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from tassel_edge.errors import WarningMessage
from tassel_edge.field.counter import CELL_SIZE_IN_TASSELS, FieldCounter, TasselRecords
from tassel_edge.field.ingest.tasks import Task
from tassel_edge.field.intervals import SurveyIntervals, estimate_intervals
from tassel_edge.field.mosaic_overlap import (
    ALIGNMENT_ERROR_M,
    align_to_mosaic,
    compute_uncovered_mask,
)
from tassel_edge.field.observation import Features, ImageObservation, SkippedInput
from tassel_edge.field.registration.georeferencing import ImageLayout, georeference_images
from tassel_edge.field.registration.ground_control import (
    ControlPoint,
    find_referenced_points,
    fit_ground_control,
)
from tassel_edge.field.registration.height_estimation import HeightEstimate
from tassel_edge.field.registration.pose_graph import CoordinateSystem
from tassel_edge.field.settings import Settings
from tassel_edge.geometry.ground_projection import Placement, get_image_corners
from tassel_edge.geometry.local_projection import LocalProjection
from tassel_edge.geometry.similarity import Similarity2D, to_xy
from tassel_edge.media.pose import GPS_ACCURACY_M

_MIN_OWNED_AREA_RATIO = 0.25  # relative to the mean over all views
MIN_COARSE_GSD_RATIO = 1.1  # mosaics whose GSDs differ by less have the same resolution


class ObservationRef(NamedTuple):
    """An observation, with the task that produced it and its index in that task's result."""

    task: Task
    observation_index: int
    observation: ImageObservation


_PlacedView = tuple[ObservationRef, Placement]


@dataclass(eq=False, kw_only=True)
class Survey:
    """The count of one date.

    Attributes:
        date: The capture date, if known.
        coordinate_system: The meaning of ground coordinates: `map`, `metres` or `pixels`.
        kind: `video`, `photos`, `samples`, `mosaic` or `flight`; or several, comma-separated.
        views: Each counted image and its placement, in the order of `counter`.
        counter: The deduplicated tassels and the covered ground.
        position_sigma_m: The standard deviation of georeferenced positions.
        height: The height of the camera above the tassels.
        component_labels: The connected component of each of `views`; empty with an orthomosaic.
        unregistered: The names of the images that match no other image.
        tie_error_px: The median registration residual.
        warnings: The reasons why the count or its positions can be inaccurate.
        skipped: The images that could not be placed.
    """

    date: date | None
    coordinate_system: CoordinateSystem = "map"
    kind: str = ""
    views: list[_PlacedView] = field(default_factory=list)
    counter: FieldCounter = field(default_factory=FieldCounter)
    position_sigma_m: float | None = None
    height: HeightEstimate = field(default_factory=HeightEstimate)
    component_labels: list[int] = field(default_factory=list)
    unregistered: list[str] = field(default_factory=list)
    tie_error_px: float | None = None
    warnings: list[WarningMessage] = field(default_factory=list)
    skipped: list[SkippedInput] = field(default_factory=list)

    @property
    def count(self) -> int:
        """The number of distinct tassels."""
        return self.counter.count

    @property
    def area_m2(self) -> float | None:
        """The covered area, or None if the scale is unknown."""
        return None if self.coordinate_system == "pixels" else self.counter.area

    @property
    def height_m(self) -> float | None:
        """The cruising height of the camera above the tassels, if it is known."""
        return self.height.height_m

    @cached_property
    def intervals(self) -> SurveyIntervals | None:
        """The 95% intervals of the count, area and density; None with an orthomosaic."""
        if not self.component_labels:
            return None
        return estimate_intervals(
            [(reference.observation, placement) for reference, placement in self.views],
            self.counter,
            self.component_labels,
            self.height.scale_interval,
            coordinate_system=self.coordinate_system,
            is_sampled=self.kind == "samples",
        )

    @cached_property
    def tassels(self) -> TasselRecords:
        """The records of `FieldCounter.tassels`."""
        return self.counter.tassels()


def build_survey(
    survey_date: date | None,
    references: list[ObservationRef],
    projection: LocalProjection | None,
    settings: Settings,
    control_points: list[ControlPoint],
    load_features: Callable[[Task, int], Features],
    on_progress: Callable[[float], object],
) -> Survey:
    """Georeference the observations of one date, and count their tassels.

    Args:
        survey_date: The capture date, if known.
        references: The observations, in capture order.
        projection: The map projection, or None if no observation has a position.
        settings: The user's overrides of the metadata.
        control_points: The ground control points of all dates.
        load_features: Returns the features of an observation, given its task and index.
        on_progress: Receives the completed fraction, from 0 to 1.
    """
    tiles = _place_mosaic_tiles(references, projection)
    images = [reference for reference in references if reference.task.kind != "mosaic"]
    images, copies = _partition_photo_copies(images)

    def load_image_features(index: int) -> Features:
        return load_features(images[index].task, images[index].observation_index)

    layout = ImageLayout()
    if images:
        layout = georeference_images(
            [image.observation for image in images],
            projection,
            settings,
            load_image_features,
            on_progress,
            has_mosaic=bool(tiles),
        )
    views = [(images[index], placement) for index, placement in layout.placements.items()]

    mosaic_sigma_m = settings.accuracy_m or GPS_ACCURACY_M
    skipped: list[SkippedInput] = []
    if tiles and views:
        relative_sigma_m = math.hypot(layout.position_sigma_m or 0, mosaic_sigma_m)
        views, skipped = _exclude_mosaic_ground(
            views, layout.component_labels, count_views(tiles), relative_sigma_m
        )
        if not views:
            layout = ImageLayout(skipped=layout.skipped)
    views = tiles + views

    position_sigma_m = layout.position_sigma_m
    component_count = layout.component_count
    if tiles:
        position_sigma_m = max(position_sigma_m or 0, mosaic_sigma_m)
        component_count += 1

    warnings = list(layout.warnings)
    height = layout.height
    if control_points and projection and layout.coordinate_system == "map":
        placed = [(reference.observation, placement) for reference, placement in views]
        correction = fit_ground_control(control_points, survey_date, placed, projection, settings)
        if correction:
            views = [
                (reference, placement.apply_transform(correction.transform))
                for reference, placement in views
            ]
            # Separate components have independent errors, which one transform cannot correct.
            if component_count == 1:
                position_sigma_m = correction.position_sigma_m
                if correction.scale_sigma:
                    height = height.apply_scale(correction.transform.scale, correction.scale_sigma)
        warnings += _list_unused_point_warnings(control_points, references, views)
    counter = count_views(views)
    warnings += height.warnings
    warnings += _summarize_image_warnings(views, counter)

    return Survey(
        date=survey_date,
        coordinate_system=layout.coordinate_system,
        kind="samples" if layout.is_sampled else _format_source_kinds(views),
        views=views,
        counter=counter,
        position_sigma_m=position_sigma_m,
        height=height,
        component_labels=[] if tiles else layout.component_labels,
        unregistered=layout.unregistered,
        tie_error_px=layout.tie_error_px,
        warnings=warnings,
        skipped=copies + skipped + layout.skipped,
    )


def _place_mosaic_tiles(
    references: list[ObservationRef], projection: LocalProjection | None
) -> list[_PlacedView]:
    tiles = []
    for reference in references:
        if reference.task.kind != "mosaic":
            continue
        observation = reference.observation
        assert projection
        assert observation.corners_lon_lat_deg is not None
        corners = projection.to_ground(observation.corners_lon_lat_deg)
        center = complex(corners.mean())
        # OpenCV takes float32 points, which are precise only near the origin.
        homography = cv2.getPerspectiveTransform(
            get_image_corners(*observation.size_hw[::-1]).astype(np.float32),
            to_xy(corners - center).astype(np.float32),
        )
        centered = Placement(observation.size_hw, np.asarray(homography, float), 0)
        tiles.append((reference, centered.apply_transform(Similarity2D(translation=center))))
    return _mask_coarse_tiles(tiles)


def _mask_coarse_tiles(tiles: list[_PlacedView]) -> list[_PlacedView]:
    """Return `tiles` with the ground masked that a mosaic with a smaller GSD also covers.

    The counter prefers the view with the nearest center, which is arbitrary among mosaic windows.
    """
    gsds = np.array([placement.gsd for _, placement in tiles])
    if not tiles or gsds.max() < MIN_COARSE_GSD_RATIO * gsds.min():
        return tiles
    counter = FieldCounter(_compute_cell_size(tiles))
    pending_indices = deque(np.argsort(gsds).tolist())
    masked_tiles = list(tiles)
    for index in list(pending_indices):
        while MIN_COARSE_GSD_RATIO * gsds[pending_indices[0]] <= gsds[index]:
            finer_reference, finer_placement = tiles[pending_indices.popleft()]
            observation = finer_reference.observation
            counter.add(observation.boxes_px[:0], finer_placement, observation.valid_mask)
        if counter.view_count:
            masked_tiles[index] = _mask_covered_ground(tiles[index], counter)
    return masked_tiles


def _mask_covered_ground(
    view: _PlacedView, mosaic: FieldCounter, margin_m: float = 0
) -> _PlacedView:
    reference, placement = view
    valid_mask = compute_uncovered_mask(reference.observation, placement, mosaic, margin_m)
    observation = replace(reference.observation, valid_mask=valid_mask)
    return reference._replace(observation=observation), placement


def _partition_photo_copies(
    images: list[ObservationRef],
) -> tuple[list[ObservationRef], list[SkippedInput]]:
    """Return `images` without the resized, converted or undistorted copies of a photo, and those.

    A copy has the same capture time and position, and a name that extends the original's stem.
    """
    photos_by_capture = defaultdict(list)
    for image in images:
        pose = image.observation.pose
        if image.task.kind == "photo" and pose.time and pose.lon_lat_deg:
            photos_by_capture[pose.time, pose.lon_lat_deg].append(image)
    copies = {}
    for photos in photos_by_capture.values():
        photos.sort(key=lambda photo: (-max(photo.observation.size_hw), len(str(photo.task.path))))
        for original, photo in itertools.combinations(photos, 2):
            stems = original.task.path.stem, photo.task.path.stem
            short_stem, long_stem = sorted(stems, key=len)
            if photo not in copies and re.match(rf"{re.escape(short_stem)}(\W|_\D|$)", long_stem):
                reason = f"The photo is a copy of {original.observation.source}."
                copies[photo] = SkippedInput(photo.observation.source, reason)
    return [image for image in images if image not in copies], list(copies.values())


def _exclude_mosaic_ground(
    views: list[_PlacedView],
    component_labels: list[int],
    mosaic: FieldCounter,
    relative_sigma_m: float,
) -> tuple[list[_PlacedView], list[SkippedInput]]:
    """Return `views` without the ground that `mosaic` may cover, and the affected files.

    A component whose tassels match the mosaic's is moved onto it. Any other loses a margin too,
    of twice `relative_sigma_m`, the standard deviation of its position relative to the mosaic.
    """
    max_offset_m = 2 * relative_sigma_m
    components = defaultdict(list)
    for (reference, placement), label in zip(views, component_labels, strict=True):
        components[label].append((reference.observation, placement))
    transforms = {
        label: align_to_mosaic(members, mosaic, max_offset_m)
        for label, members in components.items()
    }

    remaining = []
    masked_sources = set()
    for (reference, placement), label in zip(views, component_labels, strict=True):
        transform = transforms[label]
        view = reference, placement.apply_transform(transform) if transform else placement
        margin_m = ALIGNMENT_ERROR_M if transform else max_offset_m
        masked_view = _mask_covered_ground(view, mosaic, margin_m)
        observation = masked_view[0].observation
        if np.all(observation.valid_mask):
            remaining.append(view)
            continue
        masked_sources.add(observation.source)
        if np.any(observation.valid_mask):
            remaining.append(_mask_covered_ground(view, mosaic) if transform else masked_view)
    counted_sources = {reference.observation.source for reference, _ in remaining}
    return remaining, [
        SkippedInput(
            f"{source}, in part" if source in counted_sources else source,
            "An orthomosaic may cover the same ground.",
        )
        for source in sorted(masked_sources)
    ]


def _format_source_kinds(views: list[_PlacedView]) -> str:
    kinds = {reference.task.kind for reference, _ in views}
    return ", ".join(sorted("photos" if kind == "photo" else kind for kind in kinds))


def _compute_cell_size(views: list[_PlacedView]) -> float:
    return CELL_SIZE_IN_TASSELS * statistics.median(
        reference.observation.tassel_px * placement.gsd for reference, placement in views
    )


def count_views(views: list[_PlacedView]) -> FieldCounter:
    counter = FieldCounter(_compute_cell_size(views))
    for reference, placement in views:
        observation = reference.observation
        counter.add(
            observation.boxes_px,
            placement,
            observation.valid_mask,
            is_frame=observation.time_s is not None,
            sharpness=observation.sharpness,
        )
    return counter


def _list_unused_point_warnings(
    control_points: list[ControlPoint], references: list[ObservationRef], views: list[_PlacedView]
) -> list[WarningMessage]:
    all_images = [reference.observation for reference in references]
    placed_images = [reference.observation for reference, _ in views]
    used_points = find_referenced_points(control_points, placed_images)
    return [
        WarningMessage(
            "control-point-unused",
            f"{point.row.location}: this control point is unused, because its photo was skipped.",
        )
        for point in find_referenced_points(control_points, all_images)
        if point not in used_points
    ]


def _summarize_image_warnings(
    views: list[_PlacedView], counter: FieldCounter
) -> Iterator[WarningMessage]:
    """Yield the first detection warning of each kind, with the number of other occurrences.

    The blur of an image does not affect the count if sharper images have taken over its ground.
    """
    owned_areas = counter.compute_owned_areas()
    min_area = _MIN_OWNED_AREA_RATIO * owned_areas.mean()
    occurrences_by_kind = defaultdict(list)
    for (reference, _), owned_area in zip(views, owned_areas, strict=True):
        for warning in reference.observation.warnings:
            if warning.kind != "blurred" or owned_area >= min_area:
                occurrences_by_kind[warning.kind].append((reference.observation, warning))
    for kind, occurrences in occurrences_by_kind.items():
        observation, warning = occurrences[0]
        subject = observation.name
        if len(occurrences) > 1 and not observation.window:
            subject += f" and {len(occurrences) - 1} more"
        yield WarningMessage(kind, f"{subject}: {warning}")
