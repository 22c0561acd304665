"""The warnings about a whole count. Surveys and plots produce their own."""

from collections.abc import Iterator

from tassel_edge.errors import WarningMessage
from tassel_edge.field.ingest.job import JobPlan
from tassel_edge.field.observation import SkippedInput
from tassel_edge.field.settings import Settings
from tassel_edge.field.survey import ObservationRef, Survey
from tassel_edge.formatting import format_count, format_name_list


def collect_count_warnings(
    plan: JobPlan,
    settings: Settings,
    refs: list[ObservationRef],
    surveys: list[Survey],
    skipped: list[SkippedInput],
) -> Iterator[WarningMessage]:
    """Yield the warnings of the detector and the surveys, and then those about the inputs."""
    for detector_warning in plan.detector_warnings:
        yield WarningMessage(detector_warning.kind, detector_warning.message)
    for survey in surveys:
        prefix = f"{survey.date or 'Undated'}: " if len(surveys) > 1 else ""
        for warning in survey.warnings:
            yield WarningMessage(warning.kind, prefix + warning)
    yield from _check_flight_logs(plan, settings, refs, len(surveys))

    if failed_sources := {item.source for item in skipped if item.is_failure}:
        yield WarningMessage(
            "inputs-failed",
            f"The count excludes all or part of {format_count(len(failed_sources), 'file')} "
            "that failed.",
        )
    needs_map = settings.plots or settings.scout or settings.control_points
    if needs_map and any(survey.coordinate_system != "map" for survey in surveys):
        yield WarningMessage(
            "georeferencing-required",
            "Plots, ground control points and waypoints require georeferenced imagery.",
        )


def _check_flight_logs(
    plan: JobPlan, settings: Settings, refs: list[ObservationRef], survey_count: int
) -> Iterator[WarningMessage]:
    log_paths = plan.flight_log_paths
    if log_paths and (settings.model or settings.threshold or settings.tassel_px or settings.scout):
        yield WarningMessage(
            "detector-options-ignored",
            "A flight log stores the tassels that were found in flight, so model, threshold and "
            "tassel_px have no effect on it.",
        )
    undated_paths = {
        ref.task.path
        for ref in refs
        if not ref.observation.pose.time and not plan.task_dates[ref.task]
    }
    undated_names = sorted(path.name for path in log_paths & undated_paths)
    if undated_names and len(log_paths) > survey_count:
        yield WarningMessage(
            "undated-flight-logs",
            f"Flight logs without a date ({format_name_list(undated_names)}) are counted in one "
            "survey with the other logs. If their dates differ, pass them as separate sources, "
            "and set dates (--date).",
        )
