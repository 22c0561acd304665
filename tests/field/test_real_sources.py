"""Real photos, telemetry and rasters. These tests are skipped without ../shared/data."""

import itertools
import json

import cv2
import numpy as np
import pytest

from simulators.flights import write_flight_video
from tassel_edge.field import count_field
from tassel_edge.media.dji_srt import read_srt_telemetry
from tassel_edge.media.raster import open_raster


@pytest.fixture(scope="module")
def photo_and_count(real_data, detector):
    """A real photo at half resolution, and its count at full resolution."""
    path = min(real_data.glob("uav-tassels/photos/*"))
    return cv2.imread(str(path), cv2.IMREAD_REDUCED_COLOR_2), len(detector.detect(path))


def test_overlapping_crops_match_count_of_source_photo(photo_and_count, tmp_path):
    image, expected_count = photo_and_count
    for top, left in itertools.product(range(0, 901, 300), range(0, 1201, 400)):
        cv2.imwrite(str(tmp_path / f"{top:04}-{left:04}.jpg"), image[top:, left:][:600, :800])

    assert count_field(tmp_path).count == pytest.approx(expected_count, rel=0.05)


def test_panning_video_matches_count_of_source_photo(photo_and_count, tmp_path):
    image, expected_count = photo_and_count
    route = np.array([(0, 0), (1040, 0), (1040, 480), (0, 480), (0, 960), (1040, 960)])
    origins_px = np.concatenate(
        [np.linspace(start, end, 20, dtype=int) for start, end in itertools.pairwise(route)]
    )
    frames = (image[top:, left:][:540, :960].copy() for left, top in origins_px)

    result = count_field(write_flight_video(tmp_path / "a.mp4", frames))

    assert expected_count > 400
    assert result.count == pytest.approx(expected_count, rel=0.05)


def test_disjoint_photos_are_samples_grouped_by_date(real_data):
    result = count_field(real_data / "uav-tassels/unlabelled")

    surveys = result.get_summary()["dates"]
    assert [(survey["date"], survey["kind"]) for survey in surveys] == [
        ("2021-07-15", "samples"),
        ("2021-07-27", "samples"),
    ]
    areas_m2 = [record["area_m2"] for record in result.iterate_sample_records()]
    # The same rows are 4% narrower in the later photos, so those cover more ground.
    assert areas_m2 == pytest.approx([93] * 7 + [98] * 7, abs=4)
    early, late = result.surveys
    points = early.tassels["point"][late.counter.compute_coverage(early.tassels["point"]) > 0]
    distances_m = abs(points[:, None] - late.tassels["point"]).min(axis=1)
    assert np.median(distances_m) < 0.08  # it is 0.18 between unrelated rows
    assert all(survey["samples"]["sd_per_m2"] > 0 for survey in surveys)


def test_dji_survey_registers_despite_incorrect_yaw_tags(real_data):
    result = count_field(real_data / "samples/dji-survey", tassel_px=31, canopy_height_m=0)

    summary = result.get_summary()
    assert summary["registered"] >= 16
    assert summary["median_tie_error_px"] < 10
    assert "DJI_0024.JPG" in next(warning for warning in result.warnings if "heading" in warning)
    assert result.surveys[0].views[8][1].gsd == pytest.approx(0.033, rel=0.1)


def test_read_srt_telemetry_parses_each_dialect(real_data):
    directory = real_data / "samples/srt"
    for name, expected in json.loads((directory / "expected.json").read_text()).items():
        telemetry = read_srt_telemetry(directory / name)
        first_cue = telemetry.cues[0]
        lon, lat = first_cue.pose.lon_lat_deg or (None, None)

        assert expected == {
            "latitude": lat,
            "longitude": lon,
            "relative_altitude_m": first_cue.pose.height_m,
            "absolute_altitude_m": first_cue.absolute_altitude_m,
            "unlabelled_altitude_m": first_cue.unlabelled_altitude_m,
            "cues": len(telemetry.cues),
        }, name


def test_open_raster_reads_geometry_of_each_geotiff(real_data):
    directory = real_data / "samples/geotiff"
    for name, expected in json.loads((directory / "expected.json").read_text()).items():
        with open_raster(directory / name) as raster:
            height, width = raster.size_hw
            center = raster.to_lon_lat([(width / 2, height / 2)])[0]
            valid_fraction = raster.read_valid_mask((0, 0, width, height)).mean()

        assert center == pytest.approx((expected["centre_lon"], expected["centre_lat"]), abs=2e-5)
        assert raster.pixel_wh_m == pytest.approx(expected["pixel_size_m"], rel=1e-4), name
        assert valid_fraction == pytest.approx(expected["valid_fraction"], abs=1e-4), name


def test_real_flight_count_is_independent_of_frame_step(real_data):
    """Every second frame overlaps by about 86%, and every fourth by about 70%."""
    frames = sorted(real_data.glob("strip-field/flight/*.jpg"))[16:25]

    dense, sparse = (count_field(frames[::step], tassel_px=42) for step in (2, 4))

    assert sparse.get_summary()["unregistered"] == []
    assert sparse.count == pytest.approx(dense.count, rel=0.04)
