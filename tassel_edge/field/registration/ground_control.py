"""Ground control points: surveyed targets that correct the georeferencing of a survey."""

import datetime
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_edge.errors import DatasetError
from tassel_edge.field.observation import ImageObservation
from tassel_edge.field.registration.coordinate_parsing import parse_lon_lat
from tassel_edge.field.settings import Settings
from tassel_edge.geometry.ground_projection import Placement
from tassel_edge.geometry.local_projection import LocalProjection
from tassel_edge.geometry.similarity import Similarity2D
from tassel_edge.io.csv_table import CsvRow
from tassel_edge.io.date_parsing import TableDate
from tassel_edge.io.number_parsing import is_missing_value, parse_number
from tassel_edge.io.table import Table, is_annotation, is_total_label, read_table

_LON_COLUMNS = (
    "lon",
    "longitude",
    "long",
    "lng",
    "lon_deg",
    "longitud",
    "längengrad",
    "länge",
    "经度",
)
_LAT_COLUMNS = "lat", "latitude", "lat_deg", "latitud", "breitengrad", "breite", "纬度"
_MAP_LON_COLUMNS = "map_lon", "map_longitude", "map_long"
_MAP_LAT_COLUMNS = "map_lat", "map_latitude"
_SOURCE_COLUMNS = "source", "image", "image_name", "photo", "file", "file_name", "bild", "foto"
_X_COLUMNS = "x_px", "pixel_x", "x_pixel", "image_x", "im_x", "x"
_Y_COLUMNS = "y_px", "pixel_y", "y_pixel", "image_y", "im_y", "y"
_HEIGHT_COLUMNS = "above_soil_m", "above_soil", "height_above_soil"
_CONTROL_POINT_SIGMA_M = 0.05
_ROTATION_SIGMA = 0.03  # the heading and scale error that a translation leaves uncorrected
_MAX_OFFSET_M = 50
_MAX_SWAP_RADIUS_M = 10_000
_MAX_HEIGHT_M = 5


@dataclass(frozen=True, slots=True, eq=False)
class ControlPoint:
    """One row of a control-point file.

    Attributes:
        row: The row, for error messages.
        surveyed_lon_lat_deg: The true position.
        date: The flight that it applies to, if given.
        source: The photo or orthomosaic that shows it, or "" if it was read from the output map.
        observed_xy: Its pixel coordinates in `source`, or else its longitude and latitude on
            the output map.
        above_soil_m: The height of the target.
    """

    row: CsvRow
    surveyed_lon_lat_deg: tuple[float, float]
    date: TableDate | None
    source: str
    observed_xy: tuple[float, float]
    above_soil_m: float = 0

    def applies_to(self, flight_date: datetime.date | None) -> bool:
        return self.date is None or self.date.can_equal(flight_date)


class GroundCorrection(NamedTuple):
    """The transform to apply to a survey, and the standard deviations after it.

    `scale_sigma` is relative, and is None if the transform is only a translation.
    """

    transform: Similarity2D
    position_sigma_m: float
    scale_sigma: float | None


def read_control_points(path: Path) -> list[ControlPoint]:
    """Read a table of ground control points. docs/fields.md lists its columns."""
    table = read_table(path, [_LON_COLUMNS, _LAT_COLUMNS, _SOURCE_COLUMNS + _MAP_LON_COLUMNS])
    lon_column = table.require_column(_LON_COLUMNS)
    rows = []
    for row in table.rows:
        is_summary = is_total_label(next(iter(row.cells.values())))
        if not is_summary and (
            parse_number(row.cells[lon_column]) or not is_annotation(row, lon_column)
        ):
            rows.append(row)
    if not rows:
        raise DatasetError("no row has a longitude and a latitude.", path=path)
    return [
        _parse_control_point(table, row, point_date)
        for row, point_date in zip(rows, table.parse_dates(rows), strict=True)
    ]


def validate_control_points(
    points: Sequence[ControlPoint],
    observations_by_date: Mapping[datetime.date | None, list[ImageObservation]],
) -> None:
    """Raise `DatasetError` unless each of `points` identifies exactly one flight and image."""
    for point in points:
        observations = [
            observation
            for flight_date, flight_observations in observations_by_date.items()
            if point.applies_to(flight_date)
            for observation in flight_observations
        ]
        sources = {
            observation.source for observation in observations if _is_source(point, observation)
        }
        if not observations or (point.source and not sources):
            raise point.row.create_error("no photo or orthomosaic matches its source and date.")
        matched_dates = [day for day in observations_by_date if day and point.applies_to(day)]
        if point.date and len(matched_dates) > 1 and len(sources) != 1:
            raise point.date.create_ambiguity_error(matched_dates)
        identifies_flight = point.source or point.date or len(observations_by_date) == 1
        if len(sources) > 1 or not identifies_flight:
            raise point.row.create_error(
                "it matches several flights. Add its date, or the directory of source."
            )
        if point.source and all(_locate_in_image(point, image) is None for image in observations):
            raise point.row.create_error(f"x_px and y_px are outside {point.source}.")


def find_referenced_points(
    points: Sequence[ControlPoint], observations: Sequence[ImageObservation]
) -> list[ControlPoint]:
    """Return the `points` whose `source` is the file of one of `observations`."""
    return [
        point
        for point in points
        if any(_is_source(point, observation) for observation in observations)
    ]


def fit_ground_control(
    points: Sequence[ControlPoint],
    flight_date: datetime.date | None,
    views: Sequence[tuple[ImageObservation, Placement]],
    projection: LocalProjection,
    settings: Settings,
) -> GroundCorrection | None:
    """Return the correction for one flight, or None if none of `points` applies to it.

    Three or more widely spaced points give a similarity transform, and fewer give a translation.
    """
    observed_by_point = {}
    for point in points:
        if point.applies_to(flight_date):
            position = _locate_on_ground(point, views, projection, settings)
            if position is not None:
                observed_by_point[point] = position
    if not observed_by_point:
        return None

    used_points = list(observed_by_point)
    observed = np.array(list(observed_by_point.values()))
    surveyed = np.array(
        [
            _project_either_axis_order(point.surveyed_lon_lat_deg, position, projection)
            for point, position in observed_by_point.items()
        ]
    )
    offsets = surveyed - observed
    for point, offset_m in zip(used_points, abs(offsets), strict=True):
        if not offset_m < _MAX_OFFSET_M:
            raise point.row.create_error(
                f"the point is {offset_m:.0f} m from its position in the imagery, and the limit is "
                f"{_MAX_OFFSET_M} m. Check its coordinates, and their signs.",
            )

    footprints = np.array([placement.compute_footprint() for _, placement in views])
    survey_radius_m = math.sqrt(np.mean(abs(footprints - observed.mean()) ** 2))
    fits_rotation = len(observed) > 2 and observed.std() > survey_radius_m / 4
    if fits_rotation:
        transform = Similarity2D.fit_points(observed, surveyed)
        degrees_of_freedom = len(observed) - 2
    else:
        transform = Similarity2D(translation=complex(offsets.mean()))
        degrees_of_freedom = max(1, len(observed) - 1)
    squared_residuals = abs(transform.transform_points(observed) - surveyed) ** 2
    residual_m = math.sqrt(squared_residuals.sum() / degrees_of_freedom)
    if fits_rotation and residual_m > max(1, observed.std() / 4):
        raise used_points[abs(offsets - offsets.mean()).argmax()].row.create_error(
            f"no similarity transform fits the control points: the residual is {residual_m:.1f} m. "
            "Check whether the coordinates of two rows are mixed up.",
        )
    rotation_error_m = 0 if fits_rotation else _ROTATION_SIGMA * survey_radius_m
    sigma_m = math.hypot(_CONTROL_POINT_SIGMA_M, residual_m, rotation_error_m)
    scale_sigma = sigma_m / observed.std() / math.sqrt(len(observed)) if fits_rotation else None
    return GroundCorrection(transform, sigma_m, scale_sigma)


def _parse_control_point(table: Table, row: CsvRow, point_date: TableDate | None) -> ControlPoint:
    surveyed_lon_lat_deg = _parse_position(table, row, _LON_COLUMNS, _LAT_COLUMNS)
    source_column = table.find_column(_SOURCE_COLUMNS)
    source = row.cells[source_column] if source_column else ""
    has_map_position = table.find_column(_MAP_LON_COLUMNS) is not None
    if has_map_position and (is_missing_value(source) or not table.find_column(_X_COLUMNS)):
        source = ""
        observed_xy = _parse_position(table, row, _MAP_LON_COLUMNS, _MAP_LAT_COLUMNS)
    elif source:
        observed_xy = (
            row.get_number(table.require_column(_X_COLUMNS)),
            row.get_number(table.require_column(_Y_COLUMNS)),
        )
    else:
        raise row.create_error(
            "the point has no position in the imagery. Add source, x_px and y_px, or map_lon and "
            "map_lat."
        )
    above_soil_m = 0.0
    height_column = table.find_column(_HEIGHT_COLUMNS)
    if height_column and not is_missing_value(row.cells[height_column]):
        if re.search(r"\b(cm|mm|ft)\b", height_column, re.IGNORECASE):
            raise row.create_error(f"{height_column} must be in meters, and named above_soil_m.")
        above_soil_m = row.get_number(height_column)
    if not 0 <= above_soil_m <= _MAX_HEIGHT_M:
        raise row.create_error(
            f"above_soil_m must be between 0 and {_MAX_HEIGHT_M}, got {above_soil_m:g}."
        )
    return ControlPoint(row, surveyed_lon_lat_deg, point_date, source, observed_xy, above_soil_m)


def _parse_position(
    table: Table, row: CsvRow, lon_names: Sequence[str], lat_names: Sequence[str]
) -> tuple[float, float]:
    lon_column, lat_column = table.require_column(lon_names), table.require_column(lat_names)
    lon_text, lat_text = row.cells[lon_column], row.cells[lat_column]
    lon_lat_deg = parse_lon_lat(lon_text, lat_text)
    if lon_lat_deg is None:
        raise row.create_error(
            f"{lon_column} and {lat_column} must be WGS 84 degrees, got '{lon_text[:60]}' and "
            f"'{lat_text[:60]}'."
        )
    return lon_lat_deg


def _project_either_axis_order(
    lon_lat_deg: tuple[float, float], expected: complex, projection: LocalProjection
) -> complex:
    """Project a position, with its axes swapped if only that brings it near `expected`."""
    with np.errstate(invalid="ignore"):
        position, swapped = projection.to_ground([lon_lat_deg, lon_lat_deg[::-1]])
    is_swapped = abs(swapped - expected) < _MAX_SWAP_RADIUS_M and not (
        abs(position - expected) < _MAX_SWAP_RADIUS_M
    )
    return complex(swapped if is_swapped else position)


def _is_source(point: ControlPoint, observation: ImageObservation) -> bool:
    """Return whether `observation` is a still image whose path ends with `point.source`."""
    if not point.source or observation.time_s is not None:
        return False
    # macOS stores the accents in file names as separate characters.
    suffix_parts = Path(unicodedata.normalize("NFC", point.source).replace("\\", "/")).parts
    source_parts = Path(unicodedata.normalize("NFC", observation.source)).parts
    return source_parts[-len(suffix_parts) :] == suffix_parts


def _locate_on_ground(
    point: ControlPoint,
    views: Sequence[tuple[ImageObservation, Placement]],
    projection: LocalProjection,
    settings: Settings,
) -> complex | None:
    """Return the uncorrected ground position of `point`, or None if no view contains it."""
    if not point.source:
        return _project_either_axis_order(point.observed_xy, views[0][1].nadir, projection)
    for observation, placement in views:
        point_px = _locate_in_image(point, observation)
        if point_px is None:
            continue
        offset = complex(placement.to_ground(point_px)[0]) - placement.nadir
        # A photo is projected onto the plane of the tassels, so extend the ray down to the target.
        pose = settings.resolve_pose(observation.pose)
        height_m = pose.height_m
        if pose.lens:  # the placement's height is estimated, and not only stated
            height_m = placement.gsd / Placement.from_pose(observation.size_hw, pose).gsd
        if height_m and not observation.window:
            offset *= 1 + (settings.canopy_height_m - point.above_soil_m) / height_m
        return placement.nadir + offset
    return None


def _locate_in_image(point: ControlPoint, observation: ImageObservation) -> Float64Array | None:
    """Return the pixel coordinates of `point` in a photo or an orthomosaic tile that has it."""
    if not _is_source(point, observation):
        return None
    size_wh = observation.size_hw[::-1]
    top_left, bottom_right = observation.to_source_px(np.array([(0, 0), size_wh]))
    fraction_xy: Float64Array = (point.observed_xy - top_left) / (bottom_right - top_left)
    if not ((fraction_xy >= 0) & (fraction_xy <= 1)).all():
        return None
    return fraction_xy * size_wh
