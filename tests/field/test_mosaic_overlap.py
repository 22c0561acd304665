"""An orthomosaic together with other imagery of the same date."""

from dataclasses import replace

import numpy as np
import pytest

from simulators.flights import CameraState, write_flight_video
from tassel_edge.field import count_field

MOSAIC_GSD_M = 0.17 / 31


@pytest.fixture
def write_strip_mosaic(maize, write_mosaic):
    def write_strip(west_m, east_m):
        """Write the field's first 6 m northward, with nodata outside the given range."""
        size_wh = round(east_m / MOSAIC_GSD_M), round(6 / MOSAIC_GSD_M)
        camera = CameraState(east_m / 2, 3, altitude_m=1002.5, size_wh=size_wh)
        camera.focal_px = 1000 / MOSAIC_GSD_M  # nearly orthographic
        image_rgb = maize.render_image(camera)[..., ::-1].clip(min=1)
        image_rgb[:, : round(west_m / MOSAIC_GSD_M)] = 0
        return write_mosaic(image_rgb, nodata=0)

    return write_strip


def write_video(directory, maize, gps_error_m):
    """Write a flight eastward over 8 m, and return its true camera states."""
    cameras = [CameraState(east_m, 3, size_wh=(560, 420)) for east_m in np.arange(1.6, 9.5, 0.3)]
    reported = [
        replace(camera, east_m=camera.east_m + gps_error_m, north_m=camera.north_m + gps_error_m)
        for camera in cameras
    ]
    write_flight_video(directory / "a.mp4", map(maize.render_image, cameras), reported, gps_m=0)
    return cameras


@pytest.mark.parametrize("bounds_m", [(0, 4), (3.5, 7.5)], ids=["start", "middle"])
def test_video_adds_only_ground_outside_mosaic(maize, write_strip_mosaic, tmp_path, bounds_m):
    cameras = write_video(tmp_path, maize, gps_error_m=1)
    write_strip_mosaic(*bounds_m)

    result = count_field(tmp_path)

    east_m, north_m, _ = maize.tassels_m.T
    is_in_mosaic = (bounds_m[0] < east_m) & (east_m < bounds_m[1]) & (north_m < 6)
    is_in_video = np.isin(east_m, maize.list_visible_tassels(cameras)[:, 0])
    assert result.count == pytest.approx((is_in_mosaic | is_in_video).sum(), rel=0.03)
    assert result.surveys[0].kind == "mosaic, video"
    assert [skipped.source for skipped in result.skipped] == [f"{tmp_path / 'a.mp4'}, in part"]


def test_video_that_does_not_match_mosaic_loses_margin_of_position_error(
    maize, ortho, write_mosaic, tmp_path
):
    """The mosaic shows other plants on the first 2.2 m, and the margin is about 5.7 m."""
    write_video(tmp_path, maize, gps_error_m=0)
    write_mosaic(ortho.image_bgr[:, :400, ::-1])

    (survey,) = count_field(tmp_path).surveys

    is_from_video = [
        survey.views[index][0].task.kind == "video" for index in survey.tassels["view"]
    ]
    mosaic_west_m = survey.tassels["point"][~np.array(is_from_video)].real.min()
    assert 7 < survey.tassels["point"][is_from_video].real.min() - mosaic_west_m < 8.5
