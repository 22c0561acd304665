"""Planning the tasks of a count, running those that are not cached, and loading their results."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from tassel_edge.detections import DetectionWarning
from tassel_edge.detector import Detector
from tassel_edge.errors import MediaError, TasselError, TooCoarseError
from tassel_edge.field.ingest import executors
from tassel_edge.field.ingest.extraction import ExtractionConfig
from tassel_edge.field.ingest.source_planning import plan_sources
from tassel_edge.field.ingest.task_cache import TaskCache
from tassel_edge.field.ingest.tasks import FlightLogTask, Task, assign_survey_scales
from tassel_edge.field.observation import SkippedInput
from tassel_edge.field.settings import Settings
from tassel_edge.field.survey import ObservationRef
from tassel_edge.formatting import format_count
from tassel_edge.io.files import compute_sha256

_LOGGER = logging.getLogger(__name__)
# In scouting, a false positive costs one inspection, but a false negative costs seed purity.
_SCOUTING_THRESHOLD_FACTOR = 0.6


@dataclass(frozen=True, slots=True, kw_only=True)
class JobPlan:
    """The tasks of a count, and the settings that they run with.

    Attributes:
        task_dates: Each task once, with the date override of its source.
        skipped: The inputs that planning excluded.
        config: The settings that every task runs with.
        model_sha256: The hash of the model file that the detector selected.
        detector_warnings: The warnings from opening the detector.
    """

    task_dates: dict[Task, date | None]
    skipped: list[SkippedInput]
    config: ExtractionConfig
    model_sha256: str
    detector_warnings: tuple[DetectionWarning, ...]

    @property
    def flight_log_paths(self) -> set[Path]:
        return {task.path for task in self.task_dates if isinstance(task, FlightLogTask)}


def plan_job(sources: list[Path], settings: Settings) -> JobPlan:
    """Split `sources` into tasks, and measure the scales that their images share."""
    with Detector.from_config(settings.detector_config) as detector:
        task_dates, skipped = plan_sources(sources, settings.dates, detector)
        if not settings.tassel_px:
            tasks = assign_survey_scales(task_dates, detector, settings.camera_overrides)
            task_dates = dict(zip(tasks, task_dates.values(), strict=True))
        return JobPlan(
            task_dates=task_dates,
            skipped=skipped,
            config=_build_extraction_config(settings, detector),
            model_sha256=compute_sha256(detector.model_path),
            detector_warnings=detector.warnings,
        )


def run_pending_tasks(
    plan: JobPlan, cache: TaskCache, scheduler: str | None, on_progress: Callable[[float], object]
) -> None:
    """Run the tasks that have no result in `cache`, and save each result as it arrives."""
    task_count = len(plan.task_dates)
    pending_tasks = [task for task in plan.task_dates if not cache.has_result(task)]
    cached_count = task_count - len(pending_tasks)
    _LOGGER.info("%d of %d tasks have cached results.", cached_count, task_count)
    if scheduler:
        results = executors.run_on_cluster(pending_tasks, plan.config, scheduler)
    else:
        results = executors.run_on_threads(pending_tasks, plan.config)
    with closing(results):
        for completed_count, (task, result) in enumerate(results, cached_count + 1):
            cache.save_result(task, result)
            on_progress(completed_count / task_count)


def load_results(
    plan: JobPlan, cache: TaskCache
) -> tuple[list[ObservationRef], list[SkippedInput]]:
    """Return the observations of every task in task order, and all the skipped inputs.

    Raises:
        MediaError: There are no observations.
        TooCoarseError: There are no observations, and the first failure is a GSD that is too large.
    """
    refs = []
    skipped = list(plan.skipped)
    for task in plan.task_dates:
        for index, observation in enumerate(cache.load_observations(task)):
            refs.append(ObservationRef(task, index, observation))
        skipped += cache.load_skipped_inputs(task)
    if not refs:
        raise _create_empty_count_error(skipped)
    return refs, skipped


def _build_extraction_config(settings: Settings, detector: Detector) -> ExtractionConfig:
    threshold = detector.threshold
    if settings.scout and not settings.threshold:
        threshold *= _SCOUTING_THRESHOLD_FACTOR
    model = settings.model
    if model and Path(model).is_file():
        model = detector.model_path.resolve()  # a dask worker has another working directory
    detector_config = replace(settings.detector_config, model=model, threshold=threshold)
    return ExtractionConfig(detector_config, settings.camera_overrides)


def _create_empty_count_error(skipped: list[SkippedInput]) -> TasselError:
    """Return an error that describes the first failure, or else the first skipped input."""
    if not skipped:
        return MediaError("Nothing was counted: no source contains a valid image.")
    cause = next((item for item in skipped if item.is_failure), skipped[0])
    outcome = "Nothing was counted."
    if len(skipped) > 1:
        outcome = f"Nothing was counted ({format_count(len(skipped) - 1, 'other input')} skipped)."
    if not cause.is_failure:  # its source can be a time interval, which is not a path
        return MediaError(f"{outcome} {cause.source}: {cause.reason}")
    error_type = TooCoarseError if cause.is_coarse else MediaError
    return error_type(f"{cause.reason} {outcome}", path=cause.source)
