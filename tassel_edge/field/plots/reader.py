"""Reading and validating plot outlines."""

import statistics
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
import shapely

from tassel_edge.array_types import Float64Array
from tassel_edge.errors import DatasetError
from tassel_edge.field.plots.vector_files import VectorFeature, read_layer
from tassel_edge.formatting import format_name_list
from tassel_edge.geometry.local_projection import LocalProjection
from tassel_edge.geometry.similarity import to_xy
from tassel_edge.io.csv_table import find_column
from tassel_edge.io.number_parsing import (
    find_ambiguous_separator,
    infer_decimal_separator,
    is_missing_value,
    parse_number,
)
from tassel_edge.io.table import match_columns

# A Shapefile truncates attribute names to ten characters.
ID_COLUMNS = (
    *("plot_id", "plot", "plot_no", "plot_number", "plot_numbe", "plot_name", "plot_code"),
    *("parzelle", "parzellennummer", "parzellen", "parcelle", "parcela", "parcella", "perceel"),
    *("小区", "小区号", "делянка", "id", "name"),
)
_STAND_COLUMNS = (
    *("stand", "stand_count", "stand_coun", "plants", "plant_count", "plant_coun", "plant_stand"),
    *("final_stand", "plants_per_plot", "pflanzen", "pflanzenzahl", "anzahl_pflanzen"),
    *("stand_plants", "plantes", "plantas", "piante", "estande", "株数"),
)
# Far above any crop, and far below a crop whose counts are misread by a factor of 1,000.
MAX_PLANTS_PER_M2 = 500
_MAX_SPAN_DEG = 1
_MAX_PROJECTION_RADIUS_M = 500_000
_WGS84 = pyproj.Geod(ellps="WGS84")


@dataclass(frozen=True, slots=True, eq=False)
class Plot:
    """One plot of a trial.

    Attributes:
        id: The identifier, which is unique within its file.
        outline: The polygon, in WGS 84 longitude and latitude.
        attributes: The attributes of its feature in the file.
        stand_count: The number of plants, if the file has it.
        has_explicit_id: Whether `id` is from the file. Otherwise it is the 1-based feature index.
    """

    id: str
    outline: shapely.Geometry
    attributes: dict[str, Any]
    stand_count: float | None
    has_explicit_id: bool = True

    @property
    def area_m2(self) -> float:
        return float(_WGS84.geometry_area_perimeter(shapely.orient_polygons(self.outline))[0])

    def swap_axes(self) -> "Plot":
        """Return the plot with its longitudes and latitudes exchanged."""
        return replace(self, outline=shapely.transform(self.outline, lambda xy: xy[:, ::-1]))

    def project_outline(self, projection: LocalProjection) -> shapely.Geometry:
        """Return the outline in meters, or an empty polygon if it is too far from the origin."""
        with np.errstate(invalid="ignore"):
            points_m = projection.to_ground(shapely.get_coordinates(self.outline))
        if not (abs(points_m) < _MAX_PROJECTION_RADIUS_M).all():
            return shapely.Polygon()
        return shapely.transform(self.outline, lambda _: to_xy(points_m))


def read_plots(path: Path, id_column: str | None = None) -> list[Plot]:
    """Return the plots in a vector file, reprojected to WGS 84.

    Args:
        path: GeoJSON, a GeoPackage, a Shapefile that can be zipped, KML or KMZ, in any CRS.
        id_column: The attribute that identifies a plot. By default, the first of `ID_COLUMNS`.

    Raises:
        DatasetError: The file is unreadable, a plot is invalid, or two plots have the same ID.
    """
    features, crs = read_layer(path)
    columns = features[0].attributes
    if id_column and not find_column(columns, id_column):
        raise DatasetError(
            f"the plots have no attribute {id_column}. Their attributes are {', '.join(columns)}.",
            path=path,
        )
    if id_column not in columns:
        candidates = (id_column,) if id_column else ID_COLUMNS
        id_column = next(iter(match_columns(columns, candidates)), None)
    try:
        to_wgs84 = pyproj.Transformer.from_crs(pyproj.CRS(crs).to_2d(), "OGC:CRS84", always_xy=True)
    except (pyproj.exceptions.ProjError, UnicodeError) as error:
        raise DatasetError("its CRS cannot be transformed to WGS 84.", path=path) from error

    plots = []
    for number, feature in enumerate(features, 1):
        plot_id = _get_plot_id(feature, id_column, number)
        if not plot_id:
            raise DatasetError(f"plot number {number} has no {id_column or 'id'}.", path=path)
        outline = _reproject_outline(feature.outline, to_wgs84, path, plot_id)
        has_explicit_id = bool(id_column) or feature.id is not None
        plots.append(Plot(plot_id, outline, feature.attributes, None, has_explicit_id))

    _require_unique_ids(plots, id_column, path)
    stand_columns = match_columns(columns, _STAND_COLUMNS)
    if len(stand_columns) > 1:
        raise DatasetError(
            f"each of the attributes {format_name_list(stand_columns)} could be the stand count. "
            "Rename the correct one to stand.",
            path=path,
        )
    return _assign_stand_counts(plots, stand_columns[0], path) if stand_columns else plots


def _require_unique_ids(plots: list[Plot], id_column: str | None, path: Path) -> None:
    ((plot_id, plot_count),) = Counter(plot.id for plot in plots).most_common(1)
    if plot_count == 1:
        return
    advice = f"Give each plot a different {id_column or 'id'}."
    for column in plots[0].attributes:
        values = {str(plot.attributes[column]) for plot in plots} - {"", "None"}
        if len(values) == len(plots) and column != id_column:
            advice = (
                f"Set plot_id (--plot-id) to an attribute with unique values, such as {column}."
            )
            break
    raise DatasetError(
        f"{plot_count} plots have the {id_column or 'id'} {plot_id}. {advice}", path=path
    )


def _get_plot_id(feature: VectorFeature, id_column: str | None, number: int) -> str:
    """Return the ID of a feature, or an empty string if its `id_column` is null."""
    value = feature.attributes[id_column] if id_column else feature.id
    if value is None:
        return "" if id_column else str(number)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()


def _reproject_outline(
    outline: shapely.Geometry | None, to_wgs84: pyproj.Transformer, path: Path, plot_id: str
) -> shapely.Geometry:
    """Validate `outline`, and return it in WGS 84. `path` and `plot_id` are for error messages."""
    if outline is None or outline.is_empty or "Polygon" not in outline.geom_type:
        raise DatasetError(f"plot {plot_id} is not a polygon.", path=path)
    lon_lat_deg = np.column_stack(to_wgs84.transform(*shapely.get_coordinates(outline).T))
    if not _is_within_bounds(lon_lat_deg):  # the latitude can be first
        lon_lat_deg = lon_lat_deg[:, ::-1]
    if not _is_within_bounds(lon_lat_deg):
        raise DatasetError(
            f"plot {plot_id} is outside the bounds of the file's CRS. If its coordinates are in "
            "meters, set the file's CRS.",
            path=path,
        )
    if np.ptp(lon_lat_deg, axis=0).max() > _MAX_SPAN_DEG:
        raise DatasetError(
            f"plot {plot_id} spans more than {_MAX_SPAN_DEG} degree. If its coordinates are in "
            "meters, set the file's CRS.",
            path=path,
        )
    if not outline.is_valid:
        cause = shapely.is_valid_reason(outline).partition("[")[0].lower()
        raise DatasetError(f"plot {plot_id} is invalid ({cause}).", path=path)
    return shapely.set_coordinates(outline, lon_lat_deg)


def _is_within_bounds(lon_lat_deg: Float64Array) -> bool:
    return bool((np.abs(lon_lat_deg) <= (180, 90)).all())


def _assign_stand_counts(plots: list[Plot], column: str, path: Path) -> list[Plot]:
    """Return `plots` with their stand counts. Blank, NA, zero and negative values are missing."""
    texts = {plot: value for plot in plots if isinstance(value := plot.attributes[column], str)}
    decimal = infer_decimal_separator(texts.values())
    # Otherwise `1.200` is 1200 plants, and `38.000` is 38, if the plots are too small for 38,000.
    areas_per_plant_m2 = [
        plot.area_m2 / abs(parse_number(text, is_grouped=True) or 1)
        for plot, text in texts.items()
        if find_ambiguous_separator(text)
    ]
    is_grouping_plausible = statistics.median(areas_per_plant_m2 or [0]) > 1 / MAX_PLANTS_PER_M2

    assigned_plots = []
    for plot in plots:
        text = str(plot.attributes[column])
        is_grouped = find_ambiguous_separator(text) != decimal if decimal else is_grouping_plausible
        stand_count = parse_number(text, is_grouped=is_grouped and plot in texts)
        if stand_count is None and not is_missing_value(text):
            raise DatasetError(
                f"the stand count ({column}) of plot {plot.id} must be a number or blank, "
                f"got '{text[:60]}'.",
                path=path,
            )
        assigned_plots.append(replace(plot, stand_count=max(stand_count or 0, 0) or None))
    return assigned_plots
