import numpy as np
import pytest

from tassel_edge.datasets.render import render_field
from tassel_edge.datasets.synthetic.style import RenderStyle
from tassel_edge.detections import compute_box_sizes


def test_render_field_is_deterministic_per_seed():
    first, repeated, other = (render_field(seed, size_hw=(200, 260)) for seed in (1, 1, 2))

    assert np.array_equal(repeated.image_bgr, first.image_bgr)
    assert not np.array_equal(other.image_bgr, first.image_bgr)


def test_render_field_median_box_size_equals_tassel_px(field):
    assert np.median(compute_box_sizes(field.boxes_px)) == pytest.approx(48, rel=0.1)


@pytest.mark.parametrize("seed", range(6))
def test_render_field_box_bounds_tassel_pixels(seed):
    magenta_style = RenderStyle(tassel_bgr=(255, 0, 255), lean=seed / 5)
    field = render_field(
        seed, size_hw=(200, 260), tassel_px=64, tassels_at_px=[(150, 90)], style=magenta_style
    )

    blue, green, _ = field.image_bgr.astype(int).transpose(2, 0, 1)
    ys, xs = np.nonzero(blue - green > 30)

    expected_box = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
    assert field.boxes_px[0].tolist() == pytest.approx(expected_box, abs=2)  # the blur is 1 px
