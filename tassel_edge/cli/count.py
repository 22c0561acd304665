"""The `tassel-count` command."""

import json
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tassel_edge.cli.common import (
    JsonOption,
    create_app,
    print_stderr,
    require_extra,
    show_progress,
)
from tassel_edge.detector_config import DetectorConfig
from tassel_edge.formatting import format_count


def count_tassels(
    sources: Annotated[
        list[Path],
        Argument(
            help="Videos, photos, GeoTIFF orthomosaics, flight logs, or directories of them.",
            readable=False,
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="Output directory for the report, tables and maps.")
    ],
    plots: Annotated[
        Path | None,
        Option(help="Plot boundaries, as GeoJSON, GeoPackage, KML, KMZ or a (zipped) Shapefile."),
    ] = None,
    plot_id: Annotated[
        str | None,
        Option(
            help="Attribute in --plots that identifies each plot. "
            "Default: the first present of plot_id, plot, plot_no, plot_number, id and name."
        ),
    ] = None,
    canopy_height_m: Annotated[
        float | None,
        Option(
            help="Height of the tassels above the ground, in meters. "
            "Default: 2.5, or the value stored in a flight log."
        ),
    ] = None,
    altitude_m: Annotated[
        float | None,
        Option(help="Camera height above the ground, in meters. Default: from the metadata."),
    ] = None,
    fov_deg: Annotated[
        float | None,
        Option(help="Diagonal field of view, in degrees. Default: from the metadata."),
    ] = None,
    accuracy_m: Annotated[
        float | None,
        Option(
            help="Horizontal position accuracy, in meters, such as 0.03 for RTK. "
            "Default: from the metadata, or 2."
        ),
    ] = None,
    surface_model: Annotated[
        Path | None,
        Option(
            help="GeoTIFF of ground elevations, in meters. "
            "Default: the relief is measured where views overlap."
        ),
    ] = None,
    takeoff_elevation_m: Annotated[
        float | None,
        Option(
            help="Elevation of the take-off point in the datum of --surface-model, in meters. "
            "Default: the median elevation below the images."
        ),
    ] = None,
    dates: Annotated[
        list[datetime] | None,
        Option(
            "--date",
            formats=["%Y-%m-%d"],
            help="Survey date. Repeat it once per source, in the same order. "
            "Default: from the capture time or the path.",
        ),
    ] = None,
    control_points: Annotated[
        Path | None,
        Option(help="CSV file or workbook of ground control points for georeferencing."),
    ] = None,
    hand_counts: Annotated[
        Path | None,
        Option(help="CSV file or workbook of manual plot counts. Requires --plots."),
    ] = None,
    scout: Annotated[
        bool,
        Option(
            "--scout",
            help="Export the tassels that remain in --plots after detasseling as waypoints.",
        ),
    ] = False,
    plants_per_m2: Annotated[
        float | None,
        Option(help="Plant density, in plants per square meter, for plots with no stand count."),
    ] = None,
    scheduler: Annotated[
        str | None,
        Option(help="Address of a dask.distributed scheduler. Default: run on this machine."),
    ] = None,
    as_json: JsonOption = False,
    *,
    detector_config: DetectorConfig,
) -> None:
    """Count and map the unique tassels in a field. An interrupted job resumes when rerun."""
    with (
        require_extra("cluster" if scheduler else "field"),
        show_progress("Counting") as on_progress,
    ):
        from tassel_edge.field import count_field

        result = count_field(
            sources,
            output,
            on_progress=on_progress,
            plots=plots,
            plot_id=plot_id,
            altitude_m=altitude_m,
            fov_deg=fov_deg,
            accuracy_m=accuracy_m,
            surface_model=surface_model,
            takeoff_elevation_m=takeoff_elevation_m,
            dates=tuple(timestamp.date() for timestamp in dates or ()),
            control_points=control_points,
            hand_counts=hand_counts,
            scout=scout,
            plants_per_m2=plants_per_m2,
            scheduler=scheduler,
            canopy_height_m=canopy_height_m,
            **asdict(detector_config),
        )
    for skipped_input in result.skipped:
        severity = "error" if skipped_input.is_failure else "skipped"
        print_stderr(f"{severity}: {skipped_input.source}: {skipped_input.reason}")
    for warning in result.warnings:
        print_stderr(f"warning: {warning}")

    summary = result.get_summary()
    if as_json:
        print(json.dumps(summary))
    else:
        for survey_summary in summary["dates"]:
            _print_survey_summary(survey_summary)
    print_stderr(f"Wrote the report to {output / 'report.html'}.")
    if any(skipped_input.is_failure for skipped_input in result.skipped):
        raise typer.Exit(1)


def _print_survey_summary(summary: dict[str, Any]) -> None:
    """Print one entry of the `dates` list in summary.json."""
    line = f"{summary['count']} tassels"
    if summary["date"]:
        line = f"{summary['date']}: {line}"
    if summary["tassels_per_m2"] is not None:
        line += f" on {summary['area_m2']:,.0f} m2, {summary['tassels_per_m2']:.2f} per m2"
    print(f"{line} ({summary['kind']}, {format_count(summary['views'], 'view')})")

    if summary["tassels_per_m2_interval"]:
        low, high = summary["tassels_per_m2_interval"]
        print(f"  95% interval from scale and registration: {low:.2f} to {high:.2f} per m2")

    correction = summary["hand_counts"]
    if correction:
        print(
            f"  {correction['bias']:+.1%} against your counts of "
            f"{format_count(correction['plots'], 'plot')}; "
            f"the bias-corrected count is {correction['corrected_count']}"
        )


app = create_app(count_tassels, example="tassel-count DCIM/100MEDIA -o field --plots trial.geojson")
