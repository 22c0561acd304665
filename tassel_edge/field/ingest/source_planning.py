"""Turning the sources of a count into tasks. Every other input is listed with a reason."""

import itertools
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path

from tassel_edge.detector import Detector
from tassel_edge.errors import MediaError
from tassel_edge.field.flight_log import FLIGHT_LOG_SUFFIX
from tassel_edge.field.ingest.date_grouping import parse_date_from_path
from tassel_edge.field.ingest.mosaic_selection import Mosaic, inspect_raster, select_mosaics
from tassel_edge.field.ingest.tasks import (
    JOB_FILE_NAME,
    MosaicTask,
    Task,
    plan_file_tasks,
    plan_mosaic_tasks,
)
from tassel_edge.field.observation import SkippedInput
from tassel_edge.media.capture_tags import read_capture_tags
from tassel_edge.media.file_formats import IMAGE_SUFFIXES
from tassel_edge.media.input_selection import SkippedFile, select_inputs
from tassel_edge.media.raster import open_raster
from tassel_edge.media.raster_sidecars import may_be_georeferenced


def plan_sources(
    sources: Sequence[Path], dates: Sequence[date], detector: Detector
) -> tuple[dict[Task, date | None], list[SkippedInput]]:
    """Return each task with its date override, and the skipped inputs.

    Args:
        sources: Files, and directories to search recursively.
        dates: The date override of each source, or an empty sequence.
        detector: The detector that measures the scale of each orthomosaic.
    """
    planned: list[tuple[Task | Mosaic, date | None]] = []
    skipped = []
    for item, source_date in _plan_inputs(sources, dates):
        if isinstance(item, SkippedInput):
            skipped.append(item)
        else:
            planned.append((item, source_date))

    tasks_by_mosaic: dict[Mosaic, list[MosaicTask]] = {}

    def plan_mosaic(mosaic: Mosaic) -> None:
        tasks_by_mosaic[mosaic] = plan_mosaic_tasks(mosaic.path, detector)

    skipped += select_mosaics(
        [item for item, _ in planned if isinstance(item, Mosaic)], plan_mosaic
    )
    task_dates: dict[Task, date | None] = {}
    for planned_item, source_date in planned:
        if isinstance(planned_item, Mosaic):
            task_dates |= dict.fromkeys(tasks_by_mosaic.get(planned_item, ()), planned_item.date)
        else:
            task_dates[planned_item] = source_date
    return task_dates, skipped


def _plan_inputs(
    sources: Sequence[Path], dates: Sequence[date]
) -> Iterator[tuple[Task | Mosaic | SkippedInput, date | None]]:
    """Yield the plan of each input. A file in several sources belongs to the first of them."""
    planned_paths = set()
    inputs_by_source = select_inputs(sources, [FLIGHT_LOG_SUFFIX])
    source_dates = dates or itertools.repeat(None)
    for source, inputs, source_date in zip(sources, inputs_by_source, source_dates, strict=False):
        if not inputs:
            reason = "the directory contains no images, videos or flight logs."
            yield SkippedInput(str(source), reason, is_failure=True), None
        for item in inputs:
            if isinstance(item, SkippedFile):
                yield SkippedInput(str(item.path), item.reason), None
            elif isinstance(item, MediaError):
                yield SkippedInput.from_error(item.path or source, item), None
            elif item not in planned_paths and (item == source or item.name != JOB_FILE_NAME):
                planned_paths.add(item)
                yield from zip(_plan_file(item, source_date), itertools.repeat(source_date))


def _plan_file(path: Path, source_date: date | None) -> Sequence[Task | Mosaic | SkippedInput]:
    if not path.exists():
        return [SkippedInput(str(path), "No such file or directory.", is_failure=True)]
    try:
        if _may_be_mosaic(path):
            with open_raster(path) as raster:
                if raster:
                    return [inspect_raster(raster, source_date or parse_date_from_path(path))]
        return plan_file_tasks(path)
    except MediaError as error:
        return [SkippedInput.from_error(path, error)]


def _may_be_mosaic(path: Path) -> bool:
    if path.suffix.lower() not in IMAGE_SUFFIXES or not may_be_georeferenced(path):
        return False
    # Some tools write an approximate world file for each photo. Registration is more accurate.
    tags = read_capture_tags(path)
    return tags.is_geotiff or not tags.has_position
