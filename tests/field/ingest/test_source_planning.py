"""Other products of a flight add no area, and take no ground from its RGB imagery."""

from datetime import date
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio

from simulators.flights import CameraState, write_photo
from support import resize_image
from tassel_edge.field import count_field
from tassel_edge.field.ingest import source_planning
from tassel_edge.field.ingest.tasks import MosaicTask, PhotoTask

GSD_M = 0.17 / 31


@pytest.fixture
def plan_directory(tmp_path, monkeypatch):
    """A function that returns the date of each planned file, and each skipped file's reason."""

    def plan_without_detector():
        with monkeypatch.context() as patch:
            patch.setattr(
                source_planning,
                "plan_mosaic_tasks",
                lambda path, _: [MosaicTask(path, (0, 0, 1, 1), 255, None, ())],
            )
            patch.setattr("tassel_edge.field.ingest.mosaic_comparison._COVERAGE_GRID_SIZE", 6)
            task_dates, skipped = source_planning.plan_sources([tmp_path], (), None)
        assert not any(item.is_failure for item in skipped)
        dates = {task.path.name: survey_date for task, survey_date in task_dates.items()}
        return dates, {Path(item.source).name: item.reason for item in skipped}

    return plan_without_detector


def test_other_rasters_of_a_flight_are_listed(crop_bgr, write_mosaic, plan_directory):
    rgb = crop_bgr[..., ::-1]
    write_mosaic(rgb, "z_ndvi.tif")  # the name does not matter
    write_mosaic(cv2.applyColorMap(rgb[..., 1], cv2.COLORMAP_JET), "index.tif", gsd_m=2 * GSD_M)
    write_mosaic(rgb[..., [1, 1, 1]], "hillshade.tif")
    write_mosaic(rgb[..., [1, 2, 2]], "composite.tif")
    write_mosaic(rgb[::-1] / np.float32(255), "reflectance.tif")
    with rasterio.open(write_mosaic(rgb, "rgn.tif"), "r+") as file:
        file.descriptions = "Red", "Green", "NIR"
    write_mosaic(resize_image(rgb, 0.5), "preview.tif", gsd_m=2 * GSD_M, crs="EPSG:3857")
    write_mosaic(rgb, "lossy.tif", compress="jpeg")
    write_mosaic(rgb[100:, :200], "tile.tif")

    dates, reasons = plan_directory()

    assert list(dates) == ["z_ndvi.tif"]
    expected_terms = {
        "index.tif": "false-color",
        "hillshade.tif": "grayscale",
        "composite.tif": "false-color",
        "reflectance.tif": "reflectance map",
        "rgn.tif": "multispectral",
        **dict.fromkeys(["preview.tif", "lossy.tif", "tile.tif"], "copy"),
    }
    assert reasons.keys() == expected_terms.keys()
    assert all(term in reasons[name] for name, term in expected_terms.items())


def test_original_takes_date_of_its_copy(crop_bgr, write_mosaic, plan_directory):
    write_mosaic(crop_bgr[..., ::-1], "a.tif")
    write_mosaic(resize_image(crop_bgr[..., ::-1], 0.5), "2027-07-20.tif", gsd_m=2 * GSD_M)

    assert plan_directory()[0] == {"a.tif": date(2027, 7, 20)}


def test_copy_with_more_valid_ground_is_kept(crop_bgr, write_mosaic, plan_directory):
    masked = crop_bgr[..., ::-1].copy()
    masked[:, 200:] = 0
    write_mosaic(masked, "a.tif", nodata=0)
    write_mosaic(crop_bgr[..., ::-1], "complete.tif")

    assert "complete.tif" in plan_directory()[0]


def test_photo_with_world_file_remains_a_photo(crop_bgr, tmp_path):
    photo = write_photo(tmp_path / "a.jpg", crop_bgr, CameraState(1, 1))
    np.savetxt(tmp_path / "a.jgw", [1, 0, 0, -1, 5, 5])

    assert source_planning.plan_sources([tmp_path], (), None) == ({PhotoTask(photo): None}, [])


def test_coarser_mosaic_adds_only_uncovered_ground(ortho, write_mosaic, tmp_path):
    rgb = ortho.image_bgr[:400, :600, ::-1]
    write_mosaic(rgb[:, :400], "fine.tif")
    write_mosaic(resize_image(rgb, 0.8), "coarse.tif", gsd_m=GSD_M / 0.8)

    result = count_field(tmp_path)

    (survey,) = result.surveys
    assert result.area_m2 == pytest.approx(400 * 600 * GSD_M**2, rel=0.02)
    names = np.array([ref.task.path.name for ref, _ in survey.views])[survey.tassels["view"]]
    easts_px = survey.tassels["point"].real / GSD_M
    assert set(names[easts_px < 300]) == {"fine.tif"}
    assert set(names[easts_px > 400]) == {"coarse.tif"}


def test_copies_and_maps_of_a_photo_are_listed(crop_bgr, tmp_path):
    camera = CameraState(1, 1, size_wh=(400, 300))
    write_photo(tmp_path / "DJI_0001.JPG", crop_bgr, camera)
    write_photo(tmp_path / "export/DJI_0001_small.jpg", resize_image(crop_bgr, 0.8), camera)
    index_map = cv2.applyColorMap(crop_bgr[..., 1], cv2.COLORMAP_JET)
    write_photo(tmp_path / "a.jpg", index_map, CameraState(20, 1, size_wh=(400, 300)))

    result = count_field(tmp_path, tassel_px=31)

    assert [ref.task.path.name for ref, _ in result.surveys[0].views] == ["DJI_0001.JPG"]
    assert [Path(item.source).name for item in result.skipped] == ["a.jpg", "DJI_0001_small.jpg"]
