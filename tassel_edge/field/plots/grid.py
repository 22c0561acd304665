"""Generating the plot outlines of a trial from its four corners and its field book."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely

from tassel_edge.array_types import Float64Array
from tassel_edge.errors import DatasetError, SettingError
from tassel_edge.field.plots.reader import ID_COLUMNS
from tassel_edge.field.plots.vector_files import MAX_PLOT_COUNT
from tassel_edge.geometry.local_projection import LocalProjection
from tassel_edge.geometry.similarity import ComplexPoints, to_xy
from tassel_edge.io.csv_table import CsvRow, normalize_column_name
from tassel_edge.io.files import write_atomically
from tassel_edge.io.number_parsing import parse_number
from tassel_edge.io.output_directory import OutputDirectory
from tassel_edge.io.table import is_annotation, is_total_label, match_columns, read_table
from tassel_edge.media.pose import validate_position

_FieldBook = dict[tuple[int, int], dict[str, str]]  # the attributes of each (range, row)
_RANGE_COLUMNS = "range", "rng", "range_id", "field_range", "rango"
_ROW_COLUMNS = "row", "row_id", "field_row", "pass", "column", "col", "reihe", "fila", "linha"
_MAX_SIDE_M = 10_000
_ROOT_MEMBERS: dict[str, object] = {"type": "FeatureCollection", "generator": "tassel-data plots"}
# A GIS editor reformats the file when it saves, so an edited grid no longer starts with this.
_FILE_HEADER = json.dumps(_ROOT_MEMBERS).removesuffix("}")


def write_plot_grid(
    path: Path,
    corners_lon_lat_deg: Sequence[tuple[float, float]],
    ranges: int,
    rows: int,
    *,
    field_book: Path | None = None,
    alley_m: float = 0,
) -> int:
    """Write a grid of plot outlines as GeoJSON, and return the number of plots.

    Args:
        path: The output file. An existing file is replaced only if it is an unedited grid.
        corners_lon_lat_deg: The trial's four corners, in order along its boundary. The first is at
            range 1, row 1, and the second at the last row of range 1.
        ranges: The number of plots from the front of the trial to the back.
        rows: The number of plots in each range.
        field_book: A CSV file or a workbook with the columns `range` and `row`. Only its plots are
            written, with its columns as their attributes.
        alley_m: The width of the gap between consecutive ranges.

    Raises:
        SettingError: An argument is out of range, or `path` is a file that must not be replaced.
        DatasetError: The field book is malformed.
    """
    _validate_grid_arguments(path, corners_lon_lat_deg, ranges, rows)
    projection = LocalProjection(*corners_lon_lat_deg[0])
    corners_m = projection.to_ground(corners_lon_lat_deg)
    _validate_boundary(corners_m)
    inset = _compute_alley_inset(corners_m, ranges, alley_m)

    if field_book:
        entries = _read_field_book(field_book, ranges, rows)
    else:
        positions = itertools.product(range(1, ranges + 1), range(1, rows + 1))
        entries = {position: {} for position in positions}
    has_plot_ids = _has_id_column(entries)

    features = []
    for (range_number, row_number), attributes in entries.items():
        range_fractions = (range_number - np.array([1 - inset, 1 - inset, inset, inset])) / ranges
        row_fractions = (row_number - np.array([1, 0, 0, 1])) / rows
        ring_m = _interpolate_corners(corners_m, range_fractions, row_fractions)
        outline = shapely.orient_polygons(shapely.Polygon(projection.to_lon_lat(ring_m).round(9)))
        properties: dict[str, object] = {**attributes} or {"range": range_number, "row": row_number}
        if not has_plot_ids:
            properties = {"plot_id": f"R{range_number}P{row_number}", **properties}
        features.append(
            {"type": "Feature", "properties": properties, "geometry": outline.__geo_interface__}
        )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(_ROOT_MEMBERS | {"features": features}))
    return len(features)


def _validate_grid_arguments(
    path: Path, corners_lon_lat_deg: Sequence[tuple[float, float]], ranges: int, rows: int
) -> None:
    are_valid_positions = all(validate_position(*corner) for corner in corners_lon_lat_deg)
    if len(corners_lon_lat_deg) != 4 or not are_valid_positions:
        raise SettingError(
            "corners_lon_lat_deg (--corner) must be four (longitude, latitude) pairs in degrees, "
            f"got {list(corners_lon_lat_deg)}."
        )
    if min(ranges, rows) < 1 or ranges * rows > MAX_PLOT_COUNT:
        raise SettingError(
            f"ranges and rows must be positive, with a product of at most {MAX_PLOT_COUNT:,} "
            f"plots, got {ranges} and {rows}.",
            parameters=["ranges", "rows"],
        )
    OutputDirectory(path.parent).require_header(path.name, _FILE_HEADER)
    if path.suffix.lower() not in {".geojson", ".json"}:
        raise SettingError("the output file must have the suffix .geojson or .json.", path=path)


def _validate_boundary(corners_m: ComplexPoints) -> None:
    boundary = shapely.Polygon(to_xy(corners_m))
    is_convex = 0 < boundary.convex_hull.area <= 1.001 * boundary.area
    if not abs(corners_m).max() < _MAX_SIDE_M or not is_convex:
        raise SettingError(
            "corners_lon_lat_deg (--corner) must be in order along the boundary of a convex "
            f"trial, and within {_MAX_SIDE_M:,} m of the first corner."
        )


def _compute_alley_inset(corners_m: ComplexPoints, ranges: int, alley_m: float) -> float:
    """Return the fraction of a range's length that the alley removes at each end."""
    front_first, front_last, back_last, back_first = corners_m
    summed_sides_m = abs(back_first - front_first + back_last - front_last)
    inset = float(alley_m / summed_sides_m * ranges)
    if not 0 <= inset < 0.5:
        raise SettingError(
            "alley_m must be at least 0 and less than the length of a range "
            f"({summed_sides_m / 2 / ranges:.3g} m), got {alley_m:g}.",
            parameters=["alley_m"],
        )
    return inset


def _interpolate_corners(
    corners_m: ComplexPoints, range_fractions: Float64Array, row_fractions: Float64Array
) -> ComplexPoints:
    """Return the bilinear interpolation of the trial's corners at each pair of fractions."""
    front_first, front_last, back_last, back_first = corners_m
    front_m = front_first + row_fractions * (front_last - front_first)
    back_m = back_first + row_fractions * (back_last - back_first)
    return np.asarray((1 - range_fractions) * front_m + range_fractions * back_m)


def _has_id_column(entries: _FieldBook) -> bool:
    columns = match_columns(next(iter(entries.values())), ID_COLUMNS)
    if not columns:
        return False
    # A column with duplicates identifies varieties, or plots within a replicate.
    plot_ids = {attributes[columns[0]] for attributes in entries.values()} - {""}
    return len(plot_ids) == len(entries) or normalize_column_name(columns[0]) == "plotid"


def _read_field_book(path: Path, ranges: int, rows: int) -> _FieldBook:
    table = read_table(path, [_RANGE_COLUMNS, _ROW_COLUMNS])
    position_columns = table.require_column(_RANGE_COLUMNS), table.require_column(_ROW_COLUMNS)
    id_columns = match_columns(table.columns, ID_COLUMNS)
    entries: _FieldBook = {}
    for table_row in table.rows:
        if _is_non_plot_row(table_row, position_columns, id_columns):
            continue
        range_number, row_number = map(table_row.get_count, position_columns)
        description = f"range {range_number}, row {row_number}"
        if not (1 <= range_number <= ranges and 1 <= row_number <= rows):
            raise table_row.create_error(
                f"{description} is outside the trial of {ranges} ranges and {rows} rows."
            )
        if (range_number, row_number) in entries:
            raise table_row.create_error(f"{description} is listed twice.")
        entries[range_number, row_number] = table_row.cells
    if not entries:
        raise DatasetError("no row has a range number and a row number.", path=path)
    return entries


def _is_non_plot_row(
    row: CsvRow, position_columns: Sequence[str], id_columns: Sequence[str]
) -> bool:
    """Return whether `row` is a total, a mean, a row of units or a note, and not a plot."""
    if any(is_total_label(row.cells[column]) for column in id_columns):
        return True
    has_position = all(parse_number(row.cells[column]) is not None for column in position_columns)
    return not has_position and is_annotation(row, position_columns[0])
