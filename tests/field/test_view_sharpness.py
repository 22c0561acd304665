"""Blurred photos among sharp ones."""

import cv2
import pytest

from simulators.flights import CameraState, write_photo
from tassel_edge.field import count_field


def write_transect(directory, maize, spacing_m, blur_px):
    """Write three RTK photos, each 4.4 m wide. The second has `blur_px` of motion blur."""
    cameras = [CameraState(2.5 + spacing_m * index, 3.5) for index in range(3)]
    for camera, kernel_px in zip(cameras, [1, blur_px, 1], strict=True):
        image = cv2.blur(maize.render_image(camera), (kernel_px, 1))
        write_photo(directory / f"{camera.east_m}.jpg", image, camera, RtkFlag=50)
    return cameras


@pytest.mark.parametrize("blur_px", [4, 16])
def test_sharp_neighbors_replace_blurred_photo(maize, tmp_path, blur_px):
    """The smaller blur is below the limit of the `blurred` warning."""
    cameras = write_transect(tmp_path, maize, 1.6, blur_px)

    result = count_field(tmp_path)

    assert result.count == maize.get_expected_count(cameras)
    assert (result.surveys[0].tassels["view"] == 1).mean() < 0.05
    assert "blurred" not in [warning.kind for warning in result.warnings]


def test_blurred_photo_that_covers_other_ground_warns(maize, tmp_path):
    write_transect(tmp_path, maize, 3, 16)

    assert "blurred" in [warning.kind for warning in count_field(tmp_path).warnings]
