import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from simulators.flights import CameraState, write_photo
from tassel_edge import MediaError
from tassel_edge.media.drawing import save_jpeg
from tassel_edge.media.image_reader import open_image
from tassel_edge.media.input_selection import SkippedFile, select_inputs

IMAGE_BGR = np.zeros((8, 8, 3), np.uint8)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(*names, side_px=8):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (side_px, side_px)).save(name, "JPEG")


def write_camera_photo(name, **tags):
    write_photo(Path(name), IMAGE_BGR, CameraState(1, 1), **tags)


def classify_inputs(source="."):
    """Return "counted", "skipped" or "failed" by file name."""
    outcomes = {SkippedFile: "skipped", MediaError: "failed"}
    (items,) = select_inputs([Path(source)])
    return {
        getattr(item, "path", item).as_posix(): outcomes.get(type(item), "counted")
        for item in items
    }


@pytest.mark.parametrize(
    ("name", "expected_outcome"),
    [
        *((name, "counted") for name in ("a.jfif", "a.JPE", "a.jp2", "a.MPG", "a.m2ts", "a")),
        *((name, "failed") for name in ("a.HEIC", "a.avif", "a.jxl", "a.ARW", "a.ecw", "a.ogv")),
        *((name, "skipped") for name in ("a.LRV", "a.THM", "a.tif.ovr", "a.insv")),
    ],
)
def test_every_image_or_video_is_counted_or_listed(name, expected_outcome):
    write_images(name)
    Path("README").write_text("BMP files were converted.")
    Path("a.SRT").touch()

    assert classify_inputs() == {name: expected_outcome}


@pytest.mark.parametrize(
    ("raw_name", "other_name", "expected_outcome"),
    [
        ("a.DNG", "a.jpg", "skipped"),
        ("RAW/a.DNG", "JPEG/a.JPG", "skipped"),
        ("flight1/a.DNG", "flight2/a.JPG", "failed"),
        ("a.HEIC", "a.MOV", "failed"),
    ],
)
def test_unsupported_file_fails_without_supported_copy(raw_name, other_name, expected_outcome):
    write_images(raw_name, other_name)

    assert classify_inputs() == {raw_name: expected_outcome, other_name: "counted"}


def test_supported_copy_can_be_another_source():
    write_images("a.dng", "a.jpg")

    (skipped,), _ = select_inputs([Path("a.dng"), Path("a.jpg")])

    assert skipped == SkippedFile(Path("a.dng"), "The file is a raw image; a.jpg replaces it.")


def test_drawings_are_recognized_by_marker_or_circumstance():
    save_jpeg(Path("marked.boxes (2).jpg"), IMAGE_BGR)
    write_images("plot7.heat.jpg", "a.boxes.jpg", "b.jpg", "b-2.boxes.jpg", "out/c.boxes.jpg")
    write_camera_photo("b.heat.jpg")
    Path("out/counts.csv").write_text("source,frame,time_s,count,tassel_px\n")

    assert open_image(Path("marked.boxes (2).jpg")).read_level().shape == IMAGE_BGR.shape
    assert classify_inputs() == {
        **dict.fromkeys(["plot7.heat.jpg", "a.boxes.jpg", "b.jpg", "b.heat.jpg"], "counted"),
        **dict.fromkeys(["b-2.boxes.jpg", "out/c.boxes.jpg"], "skipped"),
    }
    assert classify_inputs("b-2.boxes.jpg") == {"b-2.boxes.jpg": "counted"}


def test_products_of_processing_software_are_skipped():
    imagery = [
        "images/DJI_0001.JPG",
        "odm_orthophoto/odm_orthophoto.tif",
        "site/3_dsm_ortho/2_mosaic/tiles/site_mosaic_1_1.tif",
        "map/result.tif",
    ]
    products = [
        "odm_orthophoto/odm_orthophoto.original.tif",
        "odm_texturing_25d/material0000_map_Kd.png",
        "opensfm/stats/topview.png",
        "opensfm/undistorted/images/DJI_0001.JPG.tif",
        "site/1_initial/images/undistorted_images/DJI_0001.tif",
        "site/1_initial/report/html/preview.png",
        "site.files/0/0/orthomosaic/tile-0-0.tif",
        "map/index_map_color/NDVI.tif",
        "map/20/251658/389021.png",
        "map/3/1/2.png",
        "export/textures/model 1.jpg",
        "images/@eaDir/DJI_0001.JPG/SYNOPHOTO_THUMB_XL.jpg",
    ]
    write_images(*imagery, *products, side_px=256)
    Path("export/model.mtl").write_text("newmtl a\n\tmap_Kd textures\\model 1.jpg\r\n")

    expected = dict.fromkeys(imagery, "counted") | dict.fromkeys(products, "skipped")
    assert classify_inputs() == expected


def test_imagery_is_not_skipped_for_its_name():
    names = ["report/a.jpg", "tiles/b.jpg", "undistorted/c.jpg", "27/7/15.jpg", "2027/07/15.jpg"]
    write_images(*names, side_px=256)
    write_camera_photo("odm_report/d.jpg")
    write_camera_photo("DJI_0001.JPG")
    write_camera_photo("undistorted/DJI_0001.JPG", time="2027:07:20 10:00:00")

    assert list(classify_inputs().values()) == ["counted"] * 8


def test_unreadable_directory_is_a_failure(monkeypatch):
    def scan_directory(path, scandir=os.scandir):
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    write_images("a.jpg", "locked/b.jpg")
    monkeypatch.setattr(os, "scandir", scan_directory)

    assert classify_inputs() == {"a.jpg": "counted", "locked": "failed"}


def test_selection_opens_no_photo_of_a_card(monkeypatch):
    def record_open(path, *arguments, open_path=Path.open, **options):
        opened_suffixes.add(path.suffix)
        return open_path(path, *arguments, **options)

    opened_suffixes = set()
    write_images("DCIM/100MEDIA/DJI_0001.JPG", "DCIM/100MEDIA/DJI_0001.DNG")
    monkeypatch.setattr(Path, "open", record_open)

    assert len(classify_inputs()) == 2
    assert not opened_suffixes & {".JPG", ".DNG"}
