import json
import os

import pytest

from simulators.flights import CameraState, write_photo
from support import run_cli
from tassel_edge import SettingError
from tassel_edge.cli.count import app
from tassel_edge.field import count_field


def test_dates_use_capture_time_not_modification_time(crop_bgr, tmp_path):
    for name, day, mtime_s in ("a.jpg", 20, 1e9), ("b.jpg", 10, 2e9):
        capture_time = f"2027:07:{day} 10:00:00"
        photo = write_photo(tmp_path / name, crop_bgr, CameraState(1, 1), time=capture_time)
        os.utime(photo, (mtime_s, mtime_s))

    result = count_field(tmp_path)

    assert [str(survey.date) for survey in result.surveys] == ["2027-07-10", "2027-07-20"]


def test_date_option_sets_dates_of_undated_mosaics(
    render_crop_rows, write_mosaic, write_plots, read_csv_rows, tmp_path
):
    late = write_mosaic(render_crop_rows((2, 9)), "b.tif")
    early = write_mosaic(render_crop_rows((2, 1)), "a.tif")
    options = "--plots", write_plots(((1, 0.1, 3, 3.2), {"stand": 10})), "-o", tmp_path / "out"

    result = run_cli(app, late, early, "--date", "2027-07-20", "--date", "2027-07-10", *options)

    assert [line[:13] for line in result.stdout.splitlines()] == ["2027-07-10: 1", "2027-07-20: 9"]
    assert json.loads((tmp_path / "out/summary.json").read_text())["count"] == 9
    assert read_csv_rows(tmp_path / "out/tasselling.csv")[0]["date"] == "2027-07-15"

    undated_result = run_cli(app, late, "--json", *options)

    assert json.loads(undated_result.stdout)["date"] is None
    assert not (tmp_path / "out/tasselling.csv").exists()


def test_overlapping_mosaics_require_dates(ortho, write_mosaic):
    bands = ortho.image_bgr[:400, :400, ::-1]

    with pytest.raises(SettingError, match="--date"):
        count_field([write_mosaic(bands, "a.tif"), write_mosaic(bands[::-1], "b.tif")])
    dated = count_field(
        [write_mosaic(bands, name) for name in ("a_20270710.tif", "2027_07_22.tif")]
    )

    assert [survey.date.day for survey in dated.surveys] == [10, 22]
