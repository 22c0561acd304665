import shutil

import cv2
import numpy as np
import pyproj
import pytest
import rasterio

from simulators.flights import FIELD_PROJECTION, CameraState, write_flight_video, write_photo
from tassel_edge.field import count_field
from tassel_edge.field.outputs import overview

SIZE_WH = 480, 360
RED_BGR = 0, 0, 255


def render_marked_image(maize, camera, marker_m):
    """Return a view with a red disk at `marker_m`, at the height of the tassels."""
    center_px = camera.project(np.array([[*marker_m, 2.5]]))[0].round().astype(int)
    return cv2.circle(maize.render_image(camera), center_px.tolist(), 30, RED_BGR, cv2.FILLED)


def locate_marker(path):
    """Return the east and north of the red pixels' centroid, in the simulated field."""
    with rasterio.open(path) as dataset:
        red, green, _ = dataset.read().astype(int)
        rows, columns = np.nonzero(red - green > 120)
        point = dataset.xy(rows.mean(), columns.mean())
        return pyproj.Transformer.from_crs(dataset.crs, FIELD_PROJECTION.crs).transform(*point)


def test_each_date_has_a_georeferenced_cog_of_the_covered_ground(maize, tmp_path, monkeypatch):
    monkeypatch.setattr(overview, "_BLOCK_SIDE_PX", 64)
    markers_m = {15: (5.9, 3.2), 20: (4.4, 3.9)}
    for day, marker_m in markers_m.items():
        for index in range(3):
            camera = CameraState(4.5 + 0.6 * index, 3.5, yaw_deg=35, size_wh=SIZE_WH)
            image = render_marked_image(maize, camera, marker_m)
            time = f"2027:07:{day} 10:00:00"
            write_photo(tmp_path / f"{day}-{index}.jpg", image, camera, time=time, RtkFlag=50)

    result = count_field(tmp_path, tmp_path / "out")

    earlier_path = tmp_path / "out/overview-2027-07-15.tif"
    assert locate_marker(earlier_path) == pytest.approx(markers_m[15], abs=0.05)
    assert locate_marker(tmp_path / "out/overview.tif") == pytest.approx(markers_m[20], abs=0.05)
    with rasterio.open(tmp_path / "out/overview.tif") as dataset:
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        valid_area_m2 = np.count_nonzero(dataset.dataset_mask()) * dataset.res[0] ** 2
    assert valid_area_m2 == pytest.approx(result.area_m2, rel=0.02)


def test_video_has_an_overview_within_the_pixel_limit(maize, tmp_path, monkeypatch):
    monkeypatch.setattr(overview, "_MAX_PIXEL_COUNT", 8000)
    cameras = [CameraState(3 + 0.15 * index, 3.5, size_wh=SIZE_WH) for index in range(30)]
    frames = [render_marked_image(maize, camera, (6, 3.8)) for camera in cameras]
    video = write_flight_video(tmp_path / "a.mp4", frames, cameras, gps_m=0)

    count_field(video, tmp_path / "out", accuracy_m=0.03)

    assert locate_marker(tmp_path / "out/overview.tif") == pytest.approx((6, 3.8), abs=0.1)
    with rasterio.open(tmp_path / "out/overview.tif") as dataset:
        assert dataset.width * dataset.height == pytest.approx(8000, rel=0.05)


def test_copied_overview_is_not_counted_as_an_orthomosaic(write_mosaic, crop_bgr, tmp_path):
    write_mosaic(crop_bgr[..., ::-1])
    first = count_field(tmp_path, tmp_path / "out")
    shutil.copy(tmp_path / "out/overview.tif", tmp_path / "for-qgis.tif")

    second = count_field(tmp_path)

    assert second.count == first.count
    assert [skipped.reason for skipped in second.skipped] == [
        "The file is an overview mosaic that tassel-count wrote."
    ]
