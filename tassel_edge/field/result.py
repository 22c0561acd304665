"""The result of a field count, and its summary and table rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from tassel_edge.detections import compute_box_centers
from tassel_edge.errors import WarningMessage
from tassel_edge.field import stored_formats
from tassel_edge.field.intervals import Interval
from tassel_edge.field.observation import SkippedInput
from tassel_edge.field.plots.counts import PlotCount
from tassel_edge.field.plots.phenology import TasselingEstimate
from tassel_edge.field.plots.statistics import BiasEstimate, compute_sample_statistics
from tassel_edge.field.settings import Settings
from tassel_edge.field.survey import Survey
from tassel_edge.geometry.local_projection import LocalProjection

Record = dict[str, Any]
_HEIGHT_ERROR_M = 0.5


@dataclass(eq=False, kw_only=True)
class FieldCount:
    """The result of `count_field`. Counts of different dates are never added together.

    Attributes:
        settings: The options that the count ran with.
        projection: The local map projection, or None if no input is georeferenced.
        surveys: One survey for each capture date, sorted by date.
        skipped: The files and time intervals that the count excludes.
        warnings: The warnings, each a string with a `kind` attribute.
        plots: The count of each plot, for each georeferenced survey.
        biases: The bias against hand counts, for the same surveys.
        tasseling: The date of 50% tasseling by plot ID, if there are several dates.
    """

    settings: Settings
    projection: LocalProjection | None
    surveys: list[Survey]
    skipped: list[SkippedInput]
    warnings: list[WarningMessage]
    plots: dict[Survey, list[PlotCount]]
    biases: dict[Survey, BiasEstimate | None]
    tasseling: dict[str, TasselingEstimate]

    @property
    def count(self) -> int:
        """The number of tassels on the latest date."""
        return self.surveys[-1].count

    @property
    def area_m2(self) -> float | None:
        """The area that the imagery of the latest date covers, or None if its scale is unknown."""
        return self.surveys[-1].area_m2

    def get_summary(self) -> Record:
        """Return the content of summary.json."""
        dates = [_summarize_survey(survey, self.biases.get(survey)) for survey in self.surveys]
        summary = stored_formats.Summary(
            **msgspec.structs.asdict(dates[-1]),
            canopy_height_m=self.settings.canopy_height_m,
            altitude_m=self.settings.altitude_m,
            scouting=self.settings.scout,
            dates=dates,
            warnings=[str(warning) for warning in self.warnings],
            skipped=[
                stored_formats.SummarySkippedInput(
                    source=skipped.source, reason=skipped.reason, is_failure=skipped.is_failure
                )
                for skipped in self.skipped
            ],
        )
        return dict(stored_formats.to_builtins(summary))

    def iterate_tassel_records(self, survey: Survey) -> Iterator[Record]:
        """Yield the rows of tassels.csv for `survey`, in the order of `survey.tassels`."""
        tassels = survey.tassels
        plot_ids = np.full(len(tassels), None, object)
        for plot_count in self.plots.get(survey, ()):
            plot_ids[plot_count.tassel_indices] = plot_count.plot.id
        lon_lat_deg = None
        if self.projection and survey.coordinate_system == "map":
            lon_lat_deg = self.projection.to_lon_lat(tassels["point"]).round(8)
        is_y_down = survey.coordinate_system == "pixels"

        view_starts = tassels["view"].searchsorted(np.arange(len(survey.views) + 1))
        for view_index, (ref, _) in enumerate(survey.views):
            start, stop = view_starts[view_index : view_index + 2]
            observation = ref.observation
            box_indices = tassels["box"][start:stop]
            centers_px = compute_box_centers(observation.boxes_px[box_indices])
            source_centers_px = observation.to_source_px(centers_px).round(1).tolist()
            scores = observation.scores[box_indices].tolist()
            for index, (x_px, y_px), score in zip(
                range(start, stop), source_centers_px, scores, strict=True
            ):
                point = complex(tassels["point"][index])
                lon, lat = (None, None) if lon_lat_deg is None else lon_lat_deg[index].tolist()
                yield {
                    "date": _format_date(survey),
                    "lon": lon,
                    "lat": lat,
                    "x": round(point.real, 3),
                    "y": round(-point.imag if is_y_down else point.imag, 3),
                    "score": round(score, 3),
                    "plot_id": plot_ids[index],
                    "source": observation.source,
                    "time_s": _round_optional(observation.time_s, 3),
                    "x_px": x_px,
                    "y_px": y_px,
                }

    def iterate_plot_records(self) -> Iterator[Record]:
        """Yield the rows of plots.csv: one for each plot and date."""
        for survey, plot_counts in self.plots.items():
            for plot_count in plot_counts:
                yield _build_plot_record(survey, plot_count)

    def iterate_tasseling_records(self) -> Iterator[Record]:
        """Yield the rows of tasselling.csv: one for each plot."""
        for plot_id, estimate in self.tasseling.items():
            yield {
                "plot_id": plot_id,
                "status": estimate.status,
                "date": estimate.date,
                "basis": estimate.basis,
                "flags": "; ".join(estimate.flags),
            }

    def iterate_sample_records(self) -> Iterator[Record]:
        """Yield the rows of samples.csv: one for each photo of a survey without overlap."""
        for survey in self.surveys:
            if survey.kind != "samples":
                continue
            for ref, placement in survey.views:
                count = len(ref.observation.scores)
                area_m2 = survey.area_m2 and placement.area
                yield {
                    "date": survey.date,
                    "source": ref.observation.source,
                    "count": count,
                    "area_m2": _round_optional(area_m2, 2),
                    "tassels_per_m2": _round_optional(area_m2 and count / area_m2, 3),
                }


def _build_plot_record(survey: Survey, plot_count: PlotCount) -> Record:
    plot = plot_count.plot
    record = {
        "plot_id": plot.id,
        "date": _format_date(survey),
        "count": plot_count.count,
        "coverage": plot_count.coverage,
        "area_m2": round(plot_count.area_m2, 2),
        "tassels_per_m2": _round_optional(plot_count.tassels_per_m2, 3),
        "tassels_per_plant": _round_optional(plot_count.tassels_per_plant, 5),
        "flags": plot_count.flags,
    }
    attributes = {}
    for name, value in plot.attributes.items():
        if name == "plot_id" and str(value) == plot.id:
            continue
        column = f"{name} (plot file)" if name in record else name
        attributes[column] = value
    return record | attributes


def _summarize_survey(survey: Survey, bias: BiasEstimate | None) -> stored_formats.SurveySummary:
    tassels_per_m2 = survey.count / survey.area_m2 if survey.area_m2 else None
    count_interval, area_interval, density_interval = survey.intervals or (None, None, None)
    is_registered = survey.kind not in {"mosaic", "samples"}
    return stored_formats.SurveySummary(
        date=_format_date(survey),
        kind=survey.kind,
        count=survey.count,
        area_m2=_round_optional(survey.area_m2, 2),
        tassels_per_m2=_round_optional(tassels_per_m2, 3),
        count_interval=count_interval and (round(count_interval[0]), round(count_interval[1])),
        area_m2_interval=_round_interval(area_interval, 2),
        tassels_per_m2_interval=_round_interval(density_interval, 3),
        density_bounds=_compute_density_bounds(survey, tassels_per_m2),
        height_above_canopy_m=_round_optional(survey.height_m, 2),
        height_correction_m=_round_optional(survey.height.offset_m, 2),
        coordinate_system=survey.coordinate_system,
        position_accuracy_m=_round_optional(survey.position_sigma_m, 2),
        view_count=len(survey.views),
        registered_count=len(survey.views) - len(survey.unregistered) if is_registered else None,
        unregistered=survey.unregistered,
        median_tie_error_px=_round_optional(survey.tie_error_px, 2),
        samples=_summarize_samples(survey),
        hand_counts=_summarize_bias(bias) if bias else None,
    )


def _summarize_samples(survey: Survey) -> stored_formats.SummarySamples | None:
    statistics = compute_sample_statistics(survey)
    if statistics is None:
        return None
    return stored_formats.SummarySamples(
        photo_count=statistics.photo_count,
        mean_per_m2=statistics.mean_per_m2,
        sd_per_m2=statistics.sd_per_m2,
        interval=statistics.interval,
    )


def _summarize_bias(bias: BiasEstimate) -> stored_formats.SummaryHandCounts:
    return stored_formats.SummaryHandCounts(
        plot_count=bias.plot_count,
        bias=bias.bias,
        corrected_count=bias.corrected_count,
        interval=bias.interval,
    )


def _compute_density_bounds(survey: Survey, tassels_per_m2: float | None) -> list[float] | None:
    """Return the lowest and highest density for a canopy height error of `_HEIGHT_ERROR_M`."""
    if tassels_per_m2 is None or not survey.height_m:
        return None
    # A taller canopy is closer to the camera, so the same tassels cover a smaller area.
    signs = np.array([1, -1])
    scale_factors = 1 + signs * survey.height.stated_weight * _HEIGHT_ERROR_M / survey.height_m
    return [round(float(bound), 3) for bound in tassels_per_m2 / scale_factors**2]


def _format_date(survey: Survey) -> str | None:
    return survey.date.isoformat() if survey.date else None


def _round_interval(interval: Interval | None, digits: int) -> Interval | None:
    return interval and (round(float(interval[0]), digits), round(float(interval[1]), digits))


def _round_optional(value: float | None, digits: int) -> float | None:
    return None if value is None else round(float(value), digits)
