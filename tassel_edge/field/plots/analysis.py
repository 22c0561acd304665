"""The per-plot results of all the surveys of a count, and their warnings."""

from collections.abc import Iterator
from dataclasses import dataclass

from tassel_edge.errors import WarningMessage
from tassel_edge.field.plots.counts import PlotCount, count_plots
from tassel_edge.field.plots.hand_counts import HandCounts, group_hand_counts
from tassel_edge.field.plots.phenology import TasselingEstimate, estimate_tasseling_date
from tassel_edge.field.plots.reader import Plot
from tassel_edge.field.plots.statistics import BiasEstimate, estimate_bias
from tassel_edge.field.survey import Survey
from tassel_edge.formatting import format_count, format_name_list
from tassel_edge.geometry.local_projection import LocalProjection
from tassel_edge.media.pose import GPS_ACCURACY_M

_SWAPPED_AXES_WARNING = WarningMessage(
    "plot-axes-swapped",
    "The plots are on the imagery only with their latitudes and longitudes swapped, so they were "
    "swapped. If they are a grid with alleys, the alley width is inexact: create the grid again, "
    "with each corner as longitude,latitude.",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class PlotAnalysis:
    """The results of `analyze_plots`.

    Attributes:
        counts: The count of each plot, for each georeferenced survey.
        biases: The bias against hand counts, for the same surveys.
        tasseling: The date of 50% tasseling by plot ID, if there are several dates.
        warnings: The warnings about the plots and the hand counts.
    """

    counts: dict[Survey, list[PlotCount]]
    biases: dict[Survey, BiasEstimate | None]
    tasseling: dict[str, TasselingEstimate]
    warnings: list[WarningMessage]


def analyze_plots(
    plots: list[Plot],
    hand_counts: HandCounts,
    surveys: list[Survey],
    projection: LocalProjection | None,
    plants_per_m2: float | None,
    accuracy_m: float | None = None,
) -> PlotAnalysis:
    """Count the tassels of each plot in each georeferenced survey, and derive the statistics.

    Args:
        plots: The plots. The list can be empty.
        hand_counts: The hand counts. Those without a date refer to the latest survey.
        surveys: The surveys, sorted by date.
        projection: The projection of the georeferenced surveys.
        plants_per_m2: The plant density of plots that have no stand count.
        accuracy_m: The user's override of the position accuracy, if any.
    """
    warnings = list(_check_plot_ids(plots))
    counts = _count_surveys(plots, surveys, projection, plants_per_m2)
    if not _is_any_plot_covered(counts):
        swapped_plots = [plot.swap_axes() for plot in plots]
        swapped_counts = _count_surveys(swapped_plots, surveys, projection, plants_per_m2)
        if _is_any_plot_covered(swapped_counts):
            counts = swapped_counts
            warnings.append(_SWAPPED_AXES_WARNING)

    hand_counts_by_date, unmatched_dates = group_hand_counts(
        hand_counts, [survey.date for survey in surveys]
    )
    biases = {}
    for survey, plot_counts in counts.items():
        survey_hand_counts = hand_counts_by_date[survey.date]
        biases[survey] = estimate_bias(survey_hand_counts, survey.count, plot_counts)
        date_suffix = f" on {survey.date}" if len(surveys) > 1 else ""
        warnings += _check_position_accuracy(survey, plot_counts, accuracy_m, date_suffix)
        warnings += _check_coverage(plot_counts, survey_hand_counts, date_suffix)
    warnings += _check_hand_counts(hand_counts, unmatched_dates, has_bias=any(biases.values()))
    return PlotAnalysis(
        counts=counts,
        biases=biases,
        tasseling=_estimate_tasseling_dates(plots, counts),
        warnings=warnings,
    )


def _count_surveys(
    plots: list[Plot],
    surveys: list[Survey],
    projection: LocalProjection | None,
    plants_per_m2: float | None,
) -> dict[Survey, list[PlotCount]]:
    if not plots or not projection:
        return {}
    return {
        survey: count_plots(plots, survey, projection, plants_per_m2)
        for survey in surveys
        if survey.coordinate_system == "map"
    }


def _is_any_plot_covered(counts: dict[Survey, list[PlotCount]]) -> bool:
    return any(count.coverage for plot_counts in counts.values() for count in plot_counts)


def _estimate_tasseling_dates(
    plots: list[Plot], counts: dict[Survey, list[PlotCount]]
) -> dict[str, TasselingEstimate]:
    dated_counts = [(survey.date, counts[survey]) for survey in counts if survey.date]
    if len(dated_counts) < 2:
        return {}
    return {
        plot.id: estimate_tasseling_date(
            [(survey_date, plot_counts[index]) for survey_date, plot_counts in dated_counts]
        )
        for index, plot in enumerate(plots)
    }


def _check_plot_ids(plots: list[Plot]) -> Iterator[WarningMessage]:
    if len(plots) > 1 and plots[0].attributes and not plots[0].has_explicit_id:
        yield WarningMessage(
            "plot-ids-missing",
            "The plots have no ID attribute, so they are numbered in file order. "
            f"Set plot_id (--plot-id) to one of {', '.join(plots[0].attributes)}.",
        )


def _check_position_accuracy(
    survey: Survey, counts: list[PlotCount], accuracy_m: float | None, date_suffix: str
) -> Iterator[WarningMessage]:
    unreliable_count = sum(count.is_unreliable for count in counts)
    if not unreliable_count:
        return
    message = (
        f"The position accuracy{date_suffix} is {survey.position_sigma_m:.2g} m, so "
        f"{format_count(unreliable_count, 'plot')} may include tassels of neighboring plots. "
        "To improve it, list three or more widely spaced, precisely surveyed targets in "
        "control_points (--control-points)."
    )
    is_accuracy_assumed = accuracy_m is None and (survey.position_sigma_m or 0) >= GPS_ACCURACY_M
    if is_accuracy_assumed:
        message += " For RTK imagery, set accuracy_m (--accuracy-m) instead."
    yield WarningMessage("plots-too-narrow", message)


def _check_coverage(
    counts: list[PlotCount], hand_counts: dict[str, float], date_suffix: str
) -> Iterator[WarningMessage]:
    if not any(count.coverage for count in counts):
        yield WarningMessage(
            "plots-not-covered", f"The imagery{date_suffix} covers none of the plots."
        )
    unused_ids = [
        count.plot.id
        for count in counts
        if count.plot.id in hand_counts and not count.is_fully_covered
    ]
    if unused_ids:
        yield WarningMessage(
            "hand-counts-unused",
            f"Hand counts of {format_name_list(unused_ids)} are unused{date_suffix}: the imagery "
            "does not fully cover those plots.",
        )


def _check_hand_counts(
    hand_counts: HandCounts, unmatched_dates: list[str], *, has_bias: bool
) -> Iterator[WarningMessage]:
    if unmatched_dates:
        yield WarningMessage(
            "hand-counts-unused",
            f"Hand counts dated {format_name_list(unmatched_dates)} are unused: "
            "no survey has that date. Set their date column to the date of a survey.",
        )
    if hand_counts and not has_bias:
        yield WarningMessage(
            "bias-unavailable",
            "The bias cannot be estimated: no hand-counted plot is fully covered and contains "
            "tassels on the date of its count.",
        )
