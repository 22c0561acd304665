"""`count_field`: from input files to a count and its output files."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import NamedTuple

from tassel_edge.errors import SettingError
from tassel_edge.field.alignment.date_alignment import align_surveys
from tassel_edge.field.count_warnings import collect_count_warnings
from tassel_edge.field.flight_log import read_canopy_height
from tassel_edge.field.ingest.date_grouping import group_by_date
from tassel_edge.field.ingest.job import JobPlan, load_results, plan_job, run_pending_tasks
from tassel_edge.field.ingest.task_cache import TaskCache
from tassel_edge.field.ingest.tasks import JOB_FILE_NAME
from tassel_edge.field.outputs.waypoints import collect_scouting_warnings
from tassel_edge.field.outputs.writer import COUNT_OUTPUTS, write_outputs
from tassel_edge.field.plots.analysis import analyze_plots
from tassel_edge.field.plots.reader import Plot, read_plots
from tassel_edge.field.plots.statistics import HandCounts, read_hand_counts
from tassel_edge.field.registration.ground_control import (
    ControlPoint,
    read_control_points,
    validate_control_points,
)
from tassel_edge.field.registration.surface_model import validate_surface_model
from tassel_edge.field.result import FieldCount
from tassel_edge.field.settings import Settings
from tassel_edge.field.survey import ObservationRef, Survey, build_survey
from tassel_edge.geometry.local_projection import LocalProjection
from tassel_edge.io.output_directory import OutputDirectory
from tassel_edge.io.output_transaction import recover_outputs
from tassel_edge.media.pose import DEFAULT_CANOPY_HEIGHT_M

_PathLike = str | os.PathLike[str]
_ProgressCallback = Callable[[float], object]
_DETECTION_TIME_FRACTION = 0.8  # registration takes the rest


class _InputTables(NamedTuple):
    plots: list[Plot]
    hand_counts: HandCounts
    control_points: list[ControlPoint]


def count_field(
    source: _PathLike | Sequence[_PathLike],
    output: _PathLike | None = None,
    *,
    canopy_height_m: float | None = None,
    altitude_m: float | None = None,
    fov_deg: float | None = None,
    accuracy_m: float | None = None,
    surface_model: str | Path | None = None,
    takeoff_elevation_m: float | None = None,
    dates: Sequence[date] = (),
    plots: str | Path | None = None,
    plot_id: str | None = None,
    control_points: str | Path | None = None,
    hand_counts: str | Path | None = None,
    scout: bool = False,
    plants_per_m2: float | None = None,
    model: str | Path | None = None,
    backend: str = "auto",
    threshold: float | None = None,
    tassel_px: float | None = None,
    threads: int | None = None,
    window_px: int | None = None,
    scheduler: str | None = None,
    on_progress: _ProgressCallback = lambda _: None,
) -> FieldCount:
    """Count each tassel once in videos, photos, orthomosaics and flight logs.

    Args:
        source: A file, a directory that is searched recursively, or a sequence of either.
        output: The directory for the report, the tables and job.sqlite, from which an interrupted
            count resumes. Earlier outputs are replaced together, and any that were edited are
            moved to a backup subdirectory. By default no files are written.
        canopy_height_m: The height of the tassels above the ground. By default, the value in the
            flight logs if there are any, and otherwise 2.5.
        altitude_m: The height of the camera above the ground. It overrides the metadata.
        fov_deg: The camera's diagonal field of view. It overrides the metadata.
        accuracy_m: The accuracy of positions, such as 0.03 for RTK. It overrides the metadata.
        surface_model: A georeferenced raster of ground elevations, such as a GeoTIFF. It gives the
            relief below photos that do not overlap; that below the others is measured.
        takeoff_elevation_m: The elevation of the take-off point, in the datum of `surface_model`.
            By default, the median elevation below the images.
        dates: One capture date for each source, in order. They override the metadata.
        plots: The plot outlines, as GeoJSON, GeoPackage, KML, KMZ or a (zipped) Shapefile.
        plot_id: The attribute in `plots` that identifies a plot.
        control_points: A CSV file or workbook of ground control points.
        hand_counts: A CSV file or workbook of manual counts of some `plots`, to estimate the bias.
        scout: Whether to write the tassels within `plots`, the female rows of a seed field, as
            waypoints. This lowers the default threshold to 0.6 of the model's.
        plants_per_m2: The plant density of plots that have no stand count.
        model: An ONNX file, an engine or the name of a bundled model, as for `Detector`.
        backend: The name of the inference backend, as for `Detector`.
        threshold: The minimum detection score. By default, the model's.
        tassel_px: The size of a tassel in the source images. By default it is estimated.
        threads: The total number of CPU threads for inference. By default, all available cores.
            With `scheduler`, it is the number for each worker, and defaults to 1.
        window_px: For an Ultralytics model, the side of its tiles in source pixels.
        scheduler: The address of a dask.distributed scheduler to run detection on.
        on_progress: Called with the completed fraction of the count, from 0 to 1.

    Returns:
        The result. An unreadable input is listed in its `skipped`, and the others are counted.

    Raises:
        SettingError: An option is invalid, or an output would replace another program's file.
        DatasetError: `plots`, `control_points` or `hand_counts` is malformed.
        MediaError: No input could be counted.
        TooCoarseError: No input could be counted, because the GSD is too large.
    """
    settings = Settings(
        canopy_height_m=DEFAULT_CANOPY_HEIGHT_M if canopy_height_m is None else canopy_height_m,
        altitude_m=altitude_m,
        fov_deg=fov_deg,
        accuracy_m=accuracy_m,
        surface_model=surface_model,
        takeoff_elevation_m=takeoff_elevation_m,
        dates=tuple(dates),
        plots=plots,
        plot_id=plot_id,
        control_points=control_points,
        hand_counts=hand_counts,
        scout=scout,
        plants_per_m2=plants_per_m2,
        model=model,
        backend=backend,
        threshold=threshold,
        tassel_px=tassel_px,
        threads=threads,
        window_px=window_px,
        scheduler=scheduler,
    )
    sources = _resolve_sources(source, settings)
    output_directory = None if output is None else Path(output).resolve()
    backup_warnings = []
    if output_directory:
        backup_warnings += recover_outputs(output_directory, COUNT_OUTPUTS)
        _validate_output(output_directory, sources, settings)
    # Read the tables first, so that an error in one is not raised after hours of detection.
    tables = _read_input_tables(settings)
    if surface_model:
        validate_surface_model(Path(surface_model))

    plan = plan_job(sources, settings)
    if canopy_height_m is None and plan.flight_log_paths:
        settings = replace(settings, canopy_height_m=read_canopy_height(plan.flight_log_paths))
    with closing(_open_task_cache(plan, output_directory)) as cache:
        result = _run_job(plan, cache, settings, tables, on_progress)
        if output_directory:
            backup_warnings += write_outputs(output_directory, result, cache.load_preview)
    result.warnings += backup_warnings  # these describe the directory, so no output has them
    on_progress(1)
    return result


def _resolve_sources(source: _PathLike | Sequence[_PathLike], settings: Settings) -> list[Path]:
    sources = [source] if isinstance(source, str | os.PathLike) else source
    paths = [Path(path).resolve() for path in sources]
    if settings.dates and len(settings.dates) != len(paths):
        raise SettingError(
            f"dates (--date) must have one date for each source: expected {len(paths)}, "
            f"got {len(settings.dates)}."
        )
    return paths


def _validate_output(output_directory: Path, sources: list[Path], settings: Settings) -> None:
    """Raise `SettingError` if an output would replace an input or another program's file."""
    paths = settings.plots, settings.hand_counts, settings.control_points, settings.surface_model
    inputs = sources + [Path(path) for path in paths if path]
    OutputDirectory(output_directory, inputs).require_replaceable(COUNT_OUTPUTS.patterns)


def _read_input_tables(settings: Settings) -> _InputTables:
    plots = read_plots(Path(settings.plots), settings.plot_id) if settings.plots else []
    hand_counts = {}
    if settings.hand_counts:
        hand_counts = read_hand_counts(Path(settings.hand_counts), plots, settings.plot_id)
    control_points = []
    if settings.control_points:
        control_points = read_control_points(Path(settings.control_points))
    return _InputTables(plots, hand_counts, control_points)


def _open_task_cache(plan: JobPlan, output_directory: Path | None) -> TaskCache:
    path = None
    if output_directory and plan.task_dates:
        output_directory.mkdir(parents=True, exist_ok=True)
        path = output_directory / JOB_FILE_NAME
    return TaskCache(path, plan.config, plan.model_sha256)


def _run_job(
    plan: JobPlan,
    cache: TaskCache,
    settings: Settings,
    tables: _InputTables,
    on_progress: _ProgressCallback,
) -> FieldCount:
    """Run detection, register the images of each date, and count the plots."""
    on_detection_progress = _scale_progress(on_progress, 0, _DETECTION_TIME_FRACTION)
    run_pending_tasks(plan, cache, settings.scheduler, on_detection_progress)
    refs, skipped = load_results(plan, cache)

    projection = _create_projection(refs)
    surveys = _build_surveys(
        group_by_date(refs, plan.task_dates),
        projection,
        settings,
        tables.control_points,
        cache,
        _scale_progress(on_progress, _DETECTION_TIME_FRACTION, 1),
    )
    surveys = align_surveys(surveys, cache.load_preview)
    for survey in surveys:
        skipped += survey.skipped

    analysis = analyze_plots(
        tables.plots,
        tables.hand_counts,
        surveys,
        projection,
        settings.plants_per_m2,
        settings.accuracy_m,
    )
    warnings = [*collect_count_warnings(plan, settings, refs, surveys, skipped), *analysis.warnings]
    if settings.scout:
        warnings += collect_scouting_warnings(
            surveys[-1], tables.plots, analysis.counts.get(surveys[-1]), settings.plants_per_m2
        )
    return FieldCount(
        settings=settings,
        projection=projection,
        surveys=surveys,
        skipped=list(dict.fromkeys(skipped)),
        warnings=warnings,
        plots=analysis.counts,
        biases=analysis.biases,
        tasseling=analysis.tasseling,
    )


def _create_projection(refs: list[ObservationRef]) -> LocalProjection | None:
    """Return a projection with its origin at the first known position, or None if there is none."""
    for ref in refs:
        observation = ref.observation
        if observation.corners_lon_lat_deg is not None:
            return LocalProjection(*observation.corners_lon_lat_deg[0].tolist())
        if observation.pose.lon_lat_deg:
            return LocalProjection(*observation.pose.lon_lat_deg)
    return None


def _build_surveys(
    refs_by_date: dict[date | None, list[ObservationRef]],
    projection: LocalProjection | None,
    settings: Settings,
    control_points: list[ControlPoint],
    cache: TaskCache,
    on_progress: _ProgressCallback,
) -> list[Survey]:
    observations_by_date = {
        survey_date: [ref.observation for ref in refs] for survey_date, refs in refs_by_date.items()
    }
    validate_control_points(control_points, observations_by_date)
    date_count = len(refs_by_date)
    return [
        build_survey(
            survey_date,
            refs,
            projection,
            settings,
            control_points,
            cache.load_features,
            _scale_progress(on_progress, index / date_count, (index + 1) / date_count),
        )
        for index, (survey_date, refs) in enumerate(refs_by_date.items())
    ]


def _scale_progress(on_progress: _ProgressCallback, start: float, end: float) -> _ProgressCallback:
    """Return a callback that maps a stage's progress from [0, 1] to [`start`, `end`]."""
    return lambda fraction: on_progress(start + (end - start) * fraction)
