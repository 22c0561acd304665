"""The tassel count and coverage of each plot in a survey."""

from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from tassel_edge.field.plots.reader import Plot
from tassel_edge.field.survey import Survey
from tassel_edge.geometry.local_projection import LocalProjection
from tassel_edge.geometry.similarity import ComplexPoints

_MIN_FULL_COVERAGE = 0.98
_MIN_COVERAGE_WITH_TASSELS = 0.001  # a plot that contains a tassel never has zero coverage
# In a narrower plot, over a quarter of the tassels could belong to a neighboring plot.
_MIN_WIDTH_IN_SIGMAS = 4
_MAX_SAMPLES_PER_SIDE = 200


@dataclass(frozen=True, slots=True, eq=False)
class PlotCount:
    """The tassels of one plot on one date.

    Attributes:
        plot: The plot.
        area_m2: The area of the entire plot.
        coverage: The fraction of that area that the imagery covers.
        tassel_indices: The indices of its tassels in `Survey.tassels`.
        is_too_narrow: Whether its width is too small for the survey's position accuracy.
        plant_count: The number of plants in the entire plot, if known.
    """

    plot: Plot
    area_m2: float
    coverage: float
    tassel_indices: NDArray[np.intp]
    is_too_narrow: bool
    plant_count: float | None

    @property
    def count(self) -> int | None:
        """The number of tassels in the covered area, or None if `coverage` is 0."""
        return len(self.tassel_indices) if self.coverage else None

    @property
    def tassels_per_m2(self) -> float | None:
        if not self.coverage:
            return None
        return len(self.tassel_indices) / (self.coverage * self.area_m2)

    @property
    def tassels_per_plant(self) -> float | None:
        if not self.coverage or not self.plant_count:
            return None
        return len(self.tassel_indices) / (self.coverage * self.plant_count)

    @property
    def is_fully_covered(self) -> bool:
        return self.coverage >= _MIN_FULL_COVERAGE

    @property
    def is_unreliable(self) -> bool:
        """Whether the count can include many tassels of neighboring plots."""
        return self.is_too_narrow and self.coverage > 0

    @property
    def flags(self) -> str:
        """The value of the `flags` column in plots.csv."""
        return "; ".join(self.list_flags())

    def list_flags(self) -> list[str]:
        flags = []
        if not self.is_fully_covered:
            flags.append("partly seen" if self.coverage else "not seen")
        if self.is_unreliable:
            flags.append("unreliable: too narrow for the position's accuracy")
        return flags


def count_plots(
    plots: list[Plot], survey: Survey, projection: LocalProjection, plants_per_m2: float | None
) -> list[PlotCount]:
    """Return the count of each plot in a georeferenced survey, in the order of `plots`.

    Args:
        plots: The plots.
        survey: A survey whose `coordinate_system` is `map`.
        projection: The projection of the survey's coordinates.
        plants_per_m2: The plant density of plots that have no stand count.
    """
    points_m: ComplexPoints = survey.tassels["point"]
    east_order = np.argsort(points_m.real)
    sorted_east_m = points_m.real[east_order]
    counts = []
    for plot in plots:
        outline = plot.project_outline(projection)
        area_m2 = plot.area_m2
        plant_count = plot.stand_count or (plants_per_m2 and plants_per_m2 * area_m2)
        if outline.is_empty:
            counts.append(PlotCount(plot, area_m2, 0, east_order[:0], False, plant_count))
            continue

        west_m, _, east_m, _ = outline.bounds
        start, stop = sorted_east_m.searchsorted([west_m, east_m])
        candidates = east_order[start:stop]
        is_inside = shapely.contains_xy(
            outline, points_m.real[candidates], points_m.imag[candidates]
        )
        tassel_indices = np.sort(candidates[is_inside])

        width_m = 2 * shapely.maximum_inscribed_circle(outline).length
        sample_points = _sample_polygon(outline, min(survey.counter.cell, width_m / 4))
        coverage = float(survey.counter.compute_coverage(sample_points).mean())
        if len(tassel_indices):
            coverage = max(coverage, _MIN_COVERAGE_WITH_TASSELS)
        is_too_narrow = width_m < _MIN_WIDTH_IN_SIGMAS * (survey.position_sigma_m or 0)
        counts.append(
            PlotCount(plot, area_m2, round(coverage, 3), tassel_indices, is_too_narrow, plant_count)
        )
    return counts


def _sample_polygon(outline: shapely.Geometry, min_step_m: float) -> ComplexPoints:
    """Return the points of a regular grid inside `outline`, and always one interior point."""
    west, south, east, north = outline.bounds
    step_m = max(min_step_m, max(east - west, north - south) / _MAX_SAMPLES_PER_SIDE)
    x, y = np.meshgrid(
        np.arange(west + step_m / 2, east, step_m), np.arange(south + step_m / 2, north, step_m)
    )
    grid_points = (x + 1j * y)[shapely.contains_xy(outline, x, y)]
    return np.append(grid_points, complex(*outline.point_on_surface().coords[0]))
