"""The 95% intervals of a survey's count, area and density.

They cover the errors of scale, registration and deduplication. The detector's own bias is the same
in every view, so only hand counts reveal it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from tassel_edge.detections import compute_box_centers
from tassel_edge.field.counter import FieldCounter
from tassel_edge.field.observation import ImageObservation
from tassel_edge.field.registration.pose_graph import CoordinateSystem
from tassel_edge.geometry.ground_projection import Placement
from tassel_edge.geometry.similarity import to_xy

Interval = tuple[float, float]

_Z_SCORE = 1.96
_MAX_SAMPLE_COUNT = 50_000  # detections
# Where views overlap, the count depends on which of them is used and on where the seams fall.
_VARIANCE_PER_TASSEL = 0.15
_SEAM_SIGMA = 0.01
_UNREGISTERED_SIGMA = 0.15  # relative to the count of a component that only GPS places


class SurveyIntervals(NamedTuple):
    """The intervals of one survey. Those of the area and density are None without a scale."""

    tassel_count: Interval
    area_m2: Interval | None
    tassels_per_m2: Interval | None


def estimate_intervals(
    views: Sequence[tuple[ImageObservation, Placement]],
    counter: FieldCounter,
    component_labels: Sequence[int],
    scale_interval: Interval,
    *,
    coordinate_system: CoordinateSystem,
    is_sampled: bool,
) -> SurveyIntervals:
    """Return the intervals of a survey of photos and frames.

    Args:
        views: The views, in the order of `counter`.
        counter: Their deduplicated tassels.
        component_labels: The connected component of each view.
        scale_interval: The interval of the true scale, as factors of that of `views`.
        coordinate_system: The meaning of their ground coordinates.
        is_sampled: Whether they are sample photos, which are not meant to overlap.
    """
    count = counter.count
    labels = np.array(component_labels)
    component_counts = np.sort(np.bincount(labels[counter.tassels()["view"]], minlength=1))
    mean_count, overlapped_count = _count_over_all_views(views)
    variance = _VARIANCE_PER_TASSEL * overlapped_count + (_SEAM_SIGMA * overlapped_count) ** 2
    if coordinate_system == "map" and not is_sampled:
        variance += float(((_UNREGISTERED_SIGMA * component_counts[:-1]) ** 2).sum())
    margin = math.hypot(_Z_SCORE * math.sqrt(variance), count - mean_count)

    min_count = count - margin
    if coordinate_system != "map":  # the other components can all lie within the largest
        min_count -= component_counts[:-1].sum()
    count_interval = max(0, float(min_count)), count + margin
    if coordinate_system == "pixels" or not counter.area:
        return SurveyIntervals(count_interval, None, None)

    low_factor, high_factor = (scale**2 for scale in scale_interval)
    area_m2 = counter.area
    density_interval = widen_interval(
        count / area_m2, margin / area_m2, (1 / high_factor, 1 / low_factor)
    )
    area_interval = low_factor * area_m2, high_factor * area_m2
    return SurveyIntervals(count_interval, area_interval, density_interval)


def widen_interval(value: float, margin: float, factors: Interval) -> Interval:
    """Return `value` +- `margin`, widened by an independent error between the two `factors`."""
    below, above = (math.hypot(margin, value * (factor - 1)) for factor in factors)
    return max(0, value - below), value + above


def _count_over_all_views(
    views: Sequence[tuple[ImageObservation, Placement]],
) -> tuple[float, float]:
    """Return the count with all the views of a point weighted equally, and its part in overlaps.

    The counter prefers the center of a view, so this shows the effect of the viewing angle.
    """
    points = np.concatenate(
        [placement.to_ground(compute_box_centers(image.boxes_px)) for image, placement in views]
    )
    if not len(points):
        return 0, 0
    sample = points[:: math.ceil(len(points) / _MAX_SAMPLE_COUNT)]
    footprints = shapely.polygons([to_xy(placement.compute_footprint()) for _, placement in views])
    _, point_indices = shapely.STRtree(shapely.points(to_xy(sample))).query(footprints, "contains")
    view_counts = np.bincount(point_indices, minlength=len(sample)).clip(min=1)
    weights = len(points) / len(sample) / view_counts
    return float(weights.sum()), float(weights[view_counts > 1].sum())
