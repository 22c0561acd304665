"""The groups of overlapping views in a survey, each of which moves as one body."""

import math
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tassel_edge.field.survey import Survey
from tassel_edge.geometry.similarity import ComplexPoints, to_xy

# Two real flights of one camera had compass errors of +10 and -19 degrees.
COMPASS_BIAS_SIGMA_RAD = math.radians(15)
_MOSAIC_HEADING_SIGMA_RAD = math.radians(0.5)


@dataclass(frozen=True, slots=True, eq=False)
class ViewGroup:
    """Views that are connected by their overlaps.

    Attributes:
        view_indices: Their indices in `Survey.views`.
        footprints: (view, point) the outline of each on the ground.
        heading_sigma_rad: The error of the group's rotation, which a long GPS track reduces.
    """

    view_indices: NDArray[np.intp]
    footprints: ComplexPoints
    heading_sigma_rad: float

    @property
    def center(self) -> complex:
        return complex(self.footprints.mean())

    @property
    def radius_m(self) -> float:
        """The RMS distance of the footprints' outlines from `center`."""
        return float(self.footprints.std())

    @property
    def depends_on_compass(self) -> bool:
        return self.heading_sigma_rad > COMPASS_BIAS_SIGMA_RAD / 3


def find_view_groups(survey: Survey) -> list[ViewGroup]:
    """Return the groups of a georeferenced survey, the largest first."""
    footprints = np.array([placement.compute_footprint() for _, placement in survey.views])
    nadirs = np.array([placement.nadir for _, placement in survey.views])
    polygons = shapely.polygons(to_xy(footprints.ravel()).reshape(len(footprints), -1, 2))
    pairs = shapely.STRtree(polygons).query(polygons, "intersects")
    adjacency = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)))
    group_count, labels = connected_components(adjacency, directed=False)

    groups = []
    for label in range(group_count):
        indices = np.flatnonzero(labels == label)
        baseline_m = max(1e-6, nadirs[indices].std() * math.sqrt(len(indices)))
        sigma_rad = min(COMPASS_BIAS_SIGMA_RAD, (survey.position_sigma_m or 0) / baseline_m)
        if survey.views[indices[0]][0].task.kind == "mosaic":
            sigma_rad = _MOSAIC_HEADING_SIGMA_RAD
        groups.append(ViewGroup(indices, footprints[indices], sigma_rad))
    return sorted(groups, key=lambda group: -len(group.view_indices))
