"""Loop closure: aligning a view's tassels to those that an earlier pass counted."""

import numpy as np

from tassel_edge.field.registration.constellation import SearchRegion, match_constellations
from tassel_edge.field.registration.pairwise import MIN_FIT_POINT_COUNT, RectifiedView
from tassel_edge.geometry.similarity import ComplexPoints, Similarity2D

_MIN_MATCHED_FRACTION = 0.6
# The drift to search, in tassel sizes, and the significance that a match within it needs. In evenly
# spaced rows, the best of many offsets has some matches by chance.
_SEARCHES = (1, 0.8), (4, 1.8), (12, 2.8)


def close_loop(
    view: RectifiedView, ground_from_view: Similarity2D, counted_tassels: ComplexPoints
) -> Similarity2D | None:
    """Return `ground_from_view`, corrected to align the view with `counted_tassels`.

    Returns None unless most of the `counted_tassels` within the view match one of its detections.
    """
    counted = ground_from_view.inverse().transform_points(counted_tassels)
    is_visible = view.placement.compute_border_distance_px(counted) > 0
    if min(int(is_visible.sum()), len(view.tassels)) < MIN_FIT_POINT_COUNT:
        return None

    unit = view.tassel_size
    for radius, min_significance in _SEARCHES:
        match = match_constellations(
            view.tassels / unit,
            counted / unit,
            is_visible,
            SearchRegion(radius),
            diagonal=view.diagonal / unit,
            min_significance=min_significance,
        )
        if match is None:
            continue
        detected, expected = view.tassels[match.indices[0]], counted[match.indices[1]]
        mean_offset = (expected - detected).mean()
        visible_count = len(view.select_visible_points(counted - mean_offset))
        if len(detected) >= max(MIN_FIT_POINT_COUNT, _MIN_MATCHED_FRACTION * visible_count):
            # The matches can lie along one edge, so the corners regularize rotation and scale.
            corners = view.placement.compute_footprint()[::2]
            return ground_from_view @ Similarity2D.fit_points(
                np.append(detected, corners), np.append(expected, corners + mean_offset)
            )
    return None
