"""Writing the output files of a count."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from tassel_edge.errors import WarningMessage
from tassel_edge.field.orthoimage import PreviewLoader
from tassel_edge.field.outputs.density import compute_density_map, write_density_geotiff
from tassel_edge.field.outputs.overview import write_overview
from tassel_edge.field.outputs.report import render_report
from tassel_edge.field.outputs.waypoints import write_waypoints
from tassel_edge.field.result import FieldCount, Record
from tassel_edge.io.csv_table import write_csv
from tassel_edge.io.output_transaction import OutputSet, open_transaction

_OUTPUT_PATTERNS = (
    "summary.json",
    "tassels.csv",
    "tassels.geojson",
    "plots.csv",
    "samples.csv",
    "tasselling.csv",
    "report.html",
    "density.tif",
    "density-????-??-??.tif",
    "overview.tif",
    "overview-????-??-??.tif",
    "waypoints.gpx",
    "waypoints.kml",
    "waypoints/T????.jpg",
)
COUNT_OUTPUTS = OutputSet("tassel-count", "summary.json", _OUTPUT_PATTERNS)
_SOURCE_COLUMNS = "source", "time_s", "x_px", "y_px"
_TASSEL_COLUMNS = "date", "lon", "lat", "x", "y", "score", "plot_id", *_SOURCE_COLUMNS
_EMPTY_PLOT_COLUMNS = "plot_id", "date", "count", "coverage", "area_m2", "tassels_per_m2"
_MAX_DENSITY_SIDE_PX = 4096


def write_outputs(
    output_directory: Path, result: FieldCount, load_preview: PreviewLoader
) -> list[WarningMessage]:
    """Replace the outputs of an earlier count in `output_directory` with those of `result`.

    Returns:
        A warning if earlier outputs were moved to a backup directory.
    """
    with open_transaction(output_directory, COUNT_OUTPUTS) as transaction:
        directory = transaction.staging_directory
        _write_tables(directory, result)
        _write_rasters(directory, result, load_preview)
        if result.settings.scout and result.surveys[-1].coordinate_system == "map":
            write_waypoints(directory, result)
        (directory / "report.html").write_text(render_report(result), "utf-8")
        (directory / "summary.json").write_text(json.dumps(result.get_summary(), indent=2))
        transaction.commit()
    return transaction.warnings


def _write_tables(directory: Path, result: FieldCount) -> None:
    write_csv(directory / "tassels.csv", _TASSEL_COLUMNS, _iterate_all_tassels(result))
    _write_geojson(directory / "tassels.geojson", _iterate_all_tassels(result))

    plot_records = list(result.iterate_plot_records())
    plot_columns = list(dict.fromkeys(column for record in plot_records for column in record))
    write_csv(directory / "plots.csv", plot_columns or _EMPTY_PLOT_COLUMNS, plot_records)

    optional_tables = {
        "samples.csv": list(result.iterate_sample_records()),
        "tasselling.csv": list(result.iterate_tasseling_records()),
    }
    for name, records in optional_tables.items():
        if records:
            write_csv(directory / name, list(records[0]), records)


def _iterate_all_tassels(result: FieldCount) -> Iterator[Record]:
    for survey in result.surveys:
        yield from result.iterate_tassel_records(survey)


def _write_rasters(directory: Path, result: FieldCount, load_preview: PreviewLoader) -> None:
    for survey in result.surveys:
        if not result.projection or survey.coordinate_system != "map":
            continue
        suffix = ".tif" if survey is result.surveys[-1] else f"-{survey.date or '0000-00-00'}.tif"
        density = compute_density_map(survey, _MAX_DENSITY_SIDE_PX)
        write_density_geotiff(directory / f"density{suffix}", density, result.projection)
        write_overview(directory / f"overview{suffix}", survey, result.projection, load_preview)


def _write_geojson(path: Path, records: Iterable[Record]) -> None:
    """Write RFC 7946 point features. A tassel that is not georeferenced has a null geometry."""
    with path.open("w") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        separator = "\n"
        for record in records:
            lon_lat_deg = [record.pop("lon"), record.pop("lat")]
            point = None if None in lon_lat_deg else {"type": "Point", "coordinates": lon_lat_deg}
            feature = {"type": "Feature", "geometry": point, "properties": record}
            file.write(separator + json.dumps(feature))
            separator = ",\n"
        file.write("\n]}\n")
