"""The HTML report: one self-contained page that works offline."""

import base64
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import cv2
import jinja2
import numpy as np
import shapely

from tassel_edge.array_types import Float32Array
from tassel_edge.field.outputs.density import compute_density_map
from tassel_edge.field.outputs.thumbnails import render_thumbnails
from tassel_edge.field.outputs.waypoints import SCOUTING_NOTICE, select_scouting_tassels
from tassel_edge.field.plots.phenology import TasselingEstimate
from tassel_edge.field.result import FieldCount
from tassel_edge.field.survey import Survey
from tassel_edge.formatting import escape_unprintable, format_count

_MAX_MAP_SIDE_PX = 400
_MAX_MARKER_COUNT = 4000  # a survey with more tassels is drawn without markers
_COLOR_SCALE_PERCENTILE = 98
_THUMBNAIL_COUNT = 18
_THUMBNAIL_VIEW_COUNT = 4
# The viewBox of a tasseling curve in the template.
_CURVE_WIDTH = 100
_CURVE_HEIGHT = 24


class _MapFigure(NamedTuple):
    """The SVG map of a survey. Coordinates are in density pixels, from the top left."""

    image_uri: str
    width: int
    height: int
    max_density: float  # at the end of the color scale
    plot_outlines: list[tuple[str, str]]  # each plot ID, and the points of its polygon
    marker_path: str
    scale_bar_length: float  # in the survey's unit
    scale_bar_fraction: float  # of the map's width


def render_report(result: FieldCount) -> str:
    """Return the HTML of report.html."""
    summary = result.get_summary()
    survey_sections = [
        survey_summary
        | {"map": _build_map_figure(result, survey), "thumbnails": _sample_thumbnails(survey)}
        for survey_summary, survey in zip(summary["dates"], result.surveys, strict=True)
    ]
    scouting = None
    if result.settings.scout:
        latest_survey = result.surveys[-1]
        tassel_indices = select_scouting_tassels(latest_survey, result.plots.get(latest_survey))
        scouting = {"notice": SCOUTING_NOTICE, "count": len(tassel_indices)}
    return _load_template().render(
        summary=summary,
        surveys=survey_sections[::-1],
        plots=list(result.iterate_plot_records()),
        tasseling=result.tasseling,
        scouting=scouting,
        format_count=format_count,
        format_curve_points=_format_curve_points,
    )


@functools.cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: "" if value is None else escape_unprintable(value),
    )
    return environment.get_template("report.html.j2")


def _encode_data_uri(mime_type: str, content: bytes) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"


def _build_map_figure(result: FieldCount, survey: Survey) -> _MapFigure:
    densities, top_left, pixel_size = compute_density_map(survey, _MAX_MAP_SIDE_PX)

    def format_points(points_xy: Iterable[tuple[float, float]]) -> str:
        return " ".join(
            f"{(x - top_left.real) / pixel_size:.2f},{(top_left.imag - y) / pixel_size:.2f}"
            for x, y in points_xy
        )

    plot_outlines = []
    if result.projection:
        for plot_count in result.plots.get(survey, ()):
            for polygon in shapely.get_parts(plot_count.plot.project_outline(result.projection)):
                plot_outlines.append((plot_count.plot.id, format_points(polygon.exterior.coords)))
    marker_path = ""
    if survey.count <= _MAX_MARKER_COUNT:
        marker_path = "".join(
            f"M{format_points([(point.real, point.imag)])}h0" for point in survey.tassels["point"]
        )

    image_png, max_density = _render_density_png(densities)
    height, width = densities.shape
    scale_bar_length = 10 ** math.floor(math.log10(width * pixel_size / 2))
    return _MapFigure(
        image_uri=_encode_data_uri("image/png", image_png),
        width=width,
        height=height,
        max_density=max_density,
        plot_outlines=plot_outlines,
        marker_path=marker_path,
        scale_bar_length=scale_bar_length,
        scale_bar_fraction=scale_bar_length / (width * pixel_size),
    )


def _render_density_png(densities: Float32Array) -> tuple[bytes, float]:
    """Return a color-mapped PNG in which NaN is transparent, and the color scale's maximum."""
    is_covered = np.isfinite(densities)
    max_density = 0.0
    if is_covered.any():
        max_density = float(np.percentile(densities[is_covered], _COLOR_SCALE_PERCENTILE))
    levels = (255 * np.nan_to_num(densities / (max_density or 1)).clip(0, 1)).astype(np.uint8)
    alpha = is_covered * np.uint8(255)
    image_bgra = np.dstack([cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS), alpha])
    return cv2.imencode(".png", image_bgra)[1].tobytes(), max_density


def _sample_thumbnails(survey: Survey) -> list[tuple[str, str]]:
    """Return the data URI and the image name of randomly sampled tassels.

    The sample comes from a few views only, because each view has to be decoded again.
    """
    rng = np.random.default_rng(0)
    view_indices = survey.tassels["view"]
    # Any later keyframe of a video segment can require decoding hundreds of frames.
    is_first_in_task = np.array([ref.observation_index == 0 for ref, _ in survey.views])
    preferred_views = view_indices[is_first_in_task[view_indices]]
    if len(preferred_views):
        sampled_views = rng.permutation(preferred_views)[:_THUMBNAIL_VIEW_COUNT]
    else:
        sampled_views = view_indices[:1]
    candidates = np.flatnonzero(np.isin(view_indices, sampled_views))
    tassel_indices = np.sort(rng.permutation(candidates)[:_THUMBNAIL_COUNT]).tolist()

    thumbnails = []
    for index, jpeg in zip(tassel_indices, render_thumbnails(survey, tassel_indices), strict=True):
        if jpeg:
            ref, _ = survey.views[view_indices[index]]
            thumbnails.append((_encode_data_uri("image/jpeg", jpeg), ref.observation.name))
    return thumbnails


def _format_curve_points(estimate: TasselingEstimate) -> str:
    """Return the `points` attribute of the SVG polyline for a tasseling curve."""
    if len(estimate.curve) < 2:
        return ""
    first_date = estimate.curve[0][0]
    span_days = (estimate.curve[-1][0] - first_date).days
    peak = max(total for _, total in estimate.curve) or 1
    points = []
    for survey_date, total in estimate.curve:
        x = _CURVE_WIDTH * (survey_date - first_date).days / span_days
        y = _CURVE_HEIGHT - _CURVE_HEIGHT * total / peak
        points.append(f"{x:.0f},{y:.1f}")
    return " ".join(points)
