import numpy as np
import pytest

from support import write_geotiff

GSD_M = 0.004


@pytest.mark.parametrize(("repeat_x", "repeat_y"), [(2, 1), (1, 3)])
def test_geotiff_with_non_square_pixels_gives_boxes_of_square_pixels(
    detector, field, tmp_path, repeat_x, repeat_y
):
    image_bgr = field.image_bgr[:480, :640]
    stretched_bgr = image_bgr.repeat(repeat_y, axis=0).repeat(repeat_x, axis=1)
    step = GSD_M / repeat_x, GSD_M / repeat_y
    expected = detector.detect(write_geotiff(tmp_path / "square.tif", image_bgr, GSD_M))

    actual = detector.detect(write_geotiff(tmp_path / "stretched.tif", stretched_bgr, step))

    assert len(expected) > 10
    assert actual.size_hw == stretched_bgr.shape[:2]
    np.testing.assert_allclose(actual.boxes_px, expected.boxes_px * ([repeat_x, repeat_y] * 2))
