import json

import cv2
import numpy as np
import pytest
import rasterio

from simulators.flights import ORIGIN_LAT_DEG, ORIGIN_LON_DEG, CameraState, write_photo
from support import resize_image, run_cli
from tassel_edge import MediaError, TooCoarseError
from tassel_edge.cli.count import app
from tassel_edge.datasets.render import render_field
from tassel_edge.datasets.synthetic.style import RenderStyle
from tassel_edge.field import count_field

GSD_M = 0.17 / 31
AREA_M2 = 900 * 1200 * GSD_M**2
EXPECTED_ORIGIN = pytest.approx([ORIGIN_LON_DEG, ORIGIN_LAT_DEG], abs=1e-4)


@pytest.mark.parametrize("crs", ["EPSG:32615", "EPSG:3857", "EPSG:3417", "EPSG:4326"])
def test_mosaic_area_and_positions_are_independent_of_crs(ortho, write_mosaic, crs, tmp_path):
    result = count_field(write_mosaic(ortho.image_bgr[..., ::-1], crs=crs), tmp_path / "out")

    assert result.area_m2 == pytest.approx(AREA_M2, rel=0.01)
    assert result.count == pytest.approx(len(ortho.boxes_px), rel=0.03)
    features = json.loads((tmp_path / "out/tassels.geojson").read_text())["features"]
    assert len(features) == result.count
    assert features[0]["geometry"]["coordinates"] == EXPECTED_ORIGIN
    with rasterio.open(tmp_path / "out/density.tif") as density:
        assert list(density.lnglat()) == EXPECTED_ORIGIN
        assert np.nanmean(density.read()) == pytest.approx(result.count / AREA_M2, rel=0.05)


def test_mosaic_supports_non_square_pixels(ortho, write_mosaic):
    stretched = cv2.resize(ortho.image_bgr[..., ::-1], (1620, 900))

    result = count_field(write_mosaic(stretched, gsd_m=(GSD_M / 1.35, GSD_M), crs="EPSG:4326"))

    assert result.area_m2 == pytest.approx(AREA_M2, rel=0.01)
    assert result.count == pytest.approx(len(ortho.boxes_px), rel=0.03)


def test_mosaic_count_is_independent_of_window_size(ortho, write_mosaic, monkeypatch):
    mosaic = write_mosaic(ortho.image_bgr[..., ::-1])
    expected = count_field(mosaic)
    monkeypatch.setattr("tassel_edge.field.ingest.tasks._WINDOW_SIDE_IN_TASSELS", 16)

    windowed = count_field(mosaic)

    assert len(windowed.surveys[0].views) > 8
    assert windowed.count == pytest.approx(expected.count, abs=2)
    assert windowed.area_m2 == pytest.approx(expected.area_m2, rel=0.002)


@pytest.mark.parametrize(
    ("convert_bands", "color_tags"),
    [
        (lambda bgr: np.dstack([bgr, bgr[..., 1]]), "blue green red undefined"),
        (lambda bgr: np.rint(bgr[..., ::-1] * (4095 / 255)).astype(np.uint16), None),
        (lambda bgr: bgr[..., ::-1].astype(np.uint16) * 257, None),
        (lambda bgr: bgr[..., ::-1] / np.float32(255), None),
    ],
    ids=["bgr-nir", "12-bit", "16-bit", "float"],
)
def test_band_layout_matches_8_bit_rgb_scores(crop_bgr, write_mosaic, convert_bands, color_tags):
    def compute_scores(mosaic):
        ref, _ = count_field(mosaic).surveys[0].views[0]
        return ref.observation.scores.tolist()

    converted = write_mosaic(convert_bands(crop_bgr), "converted.tif", color_tags=color_tags)
    expected_scores = compute_scores(write_mosaic(crop_bgr[..., ::-1]))

    assert len(expected_scores) > 10
    assert compute_scores(converted) == expected_scores


@pytest.mark.parametrize("mask_type", ["alpha", "nodata", "nan"])
def test_masked_pixels_are_excluded_from_area_and_count(ortho, write_mosaic, mask_type):
    bands = ortho.image_bgr[..., ::-1]
    is_valid = np.arange(1200)[:, None] < 700
    if mask_type == "alpha":  # the color bands still contain the masked tassels
        alpha = np.broadcast_to(is_valid * np.uint8(255), (900, 1200, 1))
        mosaic = write_mosaic(np.dstack([bands, alpha]), color_tags="red green blue alpha")
    elif mask_type == "nodata":
        mosaic = write_mosaic(np.where(is_valid, bands, np.uint8(255)), nodata=255)
    else:
        mosaic = write_mosaic(np.where(is_valid, bands, np.float32("nan")))

    result = count_field(mosaic)

    assert result.area_m2 == pytest.approx(AREA_M2 * 7 / 12, rel=0.01)
    assert result.count == pytest.approx((ortho.boxes_px[:, ::2].mean(1) < 700).sum(), abs=3)


def test_nodata_applies_together_with_alpha_band(crop_bgr, write_mosaic):
    bands = np.dstack([crop_bgr[..., ::-1], np.full(crop_bgr.shape[:2], 255, np.uint8)])
    bands[: len(bands) // 2, :, :3] = 7

    with_alpha = count_field(write_mosaic(bands, color_tags="red green blue alpha", nodata=7))

    assert with_alpha.area_m2 == count_field(write_mosaic(bands[..., :3], nodata=7)).area_m2


@pytest.mark.parametrize("fill_value", [0, 255])
def test_unmasked_margin_is_excluded_from_area(ortho, write_mosaic, fill_value):
    padding = (0, 0), (0, 600), (0, 0)
    padded = np.pad(ortho.image_bgr[..., ::-1], padding, constant_values=fill_value)

    result = count_field(write_mosaic(padded))

    assert result.area_m2 == pytest.approx(AREA_M2, rel=0.01)


def test_mosaic_with_untagged_bands_is_rejected(crop_bgr, write_mosaic):
    with pytest.raises(MediaError, match="5 bands"):
        count_field(write_mosaic(crop_bgr[..., [0, 1, 2, 1, 1]].astype(np.uint16)))


def test_coarse_mosaic_raises_or_warns_by_gsd(ortho, write_mosaic, tmp_path):
    def write_downscaled_mosaic(gsd_cm):
        image_bgr = resize_image(ortho.image_bgr, 17 / 31 / gsd_cm)
        return write_mosaic(image_bgr[..., ::-1], gsd_m=gsd_cm / 100)

    with pytest.raises(TooCoarseError, match=r"5\.0 cm.*1\.0 cm"):
        count_field(write_downscaled_mosaic(5), tmp_path / "rejected")
    result = run_cli(app, write_downscaled_mosaic(1.5), "-o", tmp_path / "accepted")

    assert not (tmp_path / "rejected").exists()
    assert "1.5 cm" in result.stderr
    assert "1.5 cm" in (tmp_path / "accepted/report.html").read_text()


def test_coarse_mosaic_without_tassels_warns(write_mosaic):
    image_bgr = render_field(5, size_hw=(900, 1200), tassel_px=31, tasselled=0).image_bgr

    result = count_field(write_mosaic(resize_image(image_bgr, 0.3)[..., ::-1], gsd_m=0.018))

    assert "coarse" in {warning.kind for warning in result.warnings}


def test_blurred_mosaic_warns(ortho, write_mosaic):
    downscaled = resize_image(ortho.image_bgr, 1 / 6)
    blurred = cv2.resize(downscaled, (1200, 900), interpolation=cv2.INTER_CUBIC)

    result = count_field(write_mosaic(blurred[..., ::-1]))

    assert "blurred" in {warning.kind for warning in result.warnings}


def test_partly_tasseled_mosaic_has_accurate_count(ortho, write_mosaic):
    without_tassels = render_field(
        5, size_hw=(900, 1200), tassel_px=31, tasselled=0, style=RenderStyle(litter=0)
    )
    image_bgr = np.tile(without_tassels.image_bgr, (3, 3, 1))
    image_bgr[-900:, -1200:] = ortho.image_bgr

    result = count_field(write_mosaic(image_bgr[..., ::-1]))

    assert result.count == pytest.approx(len(ortho.boxes_px), rel=0.05)


def test_related_files_do_not_change_mosaic_count(ortho, write_mosaic, tmp_path):
    image_bgr = ortho.image_bgr[:600, :750]
    expected = count_field(write_mosaic(image_bgr[..., ::-1], "density_trial.tif"), tmp_path)
    write_mosaic(image_bgr[..., :1].astype(np.float32), "dsm.tif")
    write_mosaic(resize_image(image_bgr, 0.11), "coarse.tif", gsd_m=0.05)
    write_photo(tmp_path / "photo.jpg", image_bgr[:300, :400], CameraState(1, 1))

    result = count_field(tmp_path, tmp_path)

    assert (result.count, result.area_m2) == (expected.count, expected.area_m2)
    assert [skipped.is_failure for skipped in result.skipped] == [False, False, False]
