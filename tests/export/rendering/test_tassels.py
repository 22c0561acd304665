from dataclasses import replace

import numpy as np

from tassel_export.rendering.geometry import NO_TASSEL
from tassel_export.rendering.tassels import build_tassels
from tassel_export.rendering.variety import sample_tassel_traits


def test_tassel_height_and_width_increase_with_maturity():
    rng = np.random.default_rng(0)
    traits = replace(sample_tassel_traits(rng), spread_rad=0.9, branch_count=10)
    tops_m = np.float64([[0, 0, 2], [0, 0, 2]])

    branches, peduncles, *_ = build_tassels(rng, tops_m, np.array([0.15, 1]), traits)

    emerging_m, mature_m = (branches.points_m[branches.tassel_ids == index] for index in (0, 1))
    assert emerging_m[..., 2].max() < mature_m[..., 2].max()
    assert np.ptp(emerging_m[..., :2]) < np.ptp(mature_m[..., :2]) / 2
    assert set(peduncles.tassel_ids) == {NO_TASSEL}
