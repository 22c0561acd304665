from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from simulators.flights import FIELD_PROJECTION
from tassel_edge.field import count_field
from tassel_edge.field.outputs.writer import write_outputs


def test_waypoints_include_only_tassels_in_female_rows(
    render_crop_rows, write_mosaic, write_plots, tmp_path
):
    female_tassels_m = (1.5, 1), (2.25, 2.5), (3.75, 0.6)
    mosaic = write_mosaic(render_crop_rows((0.75, 10), (4.5, 10), extra_points_m=female_tassels_m))
    female_rows = write_plots(((1.125, 0.1, 4.125, 3.2), {"name": "<b>F&1", "plants": 60}))

    result = count_field(mosaic, tmp_path, plots=female_rows, scout=True)

    gpx = ElementTree.parse(tmp_path / "waypoints.gpx")
    kml = ElementTree.parse(tmp_path / "waypoints.kml")
    waypoints_m = [
        FIELD_PROJECTION(float(point.get("lon")), float(point.get("lat")))
        for point in gpx.findall("{*}wpt")
    ]
    assert np.array(sorted(waypoints_m)) == pytest.approx(np.array(female_tassels_m), abs=0.05)
    plot_ids = [value.text for value in kml.findall(".//{*}Data[@name='plot']/{*}value")]
    assert plot_ids == ["<b>F&1"] * 3
    assert all((tmp_path / link.get("href")).exists() for link in gpx.findall(".//{*}link"))
    assert next(result.iterate_plot_records())["tassels_per_plant"] == 3 / 60
    assert "never certifies" in (tmp_path / "report.html").read_text()
    assert not list(count_field(mosaic, scout=True).iterate_plot_records())


def test_thumbnails_preserve_channel_order(crop_bgr, write_mosaic, tmp_path):
    red_tinted = np.dstack([crop_bgr[..., :2], cv2.add(crop_bgr[..., 2], 40)])

    count_field(write_mosaic(red_tinted[..., ::-1]), tmp_path / "out", scout=True)

    thumbnail = cv2.imread(str(tmp_path / "out/waypoints/T0001.jpg"))
    blue, _, red = np.median(thumbnail, axis=(0, 1))
    assert red > blue + 30


def test_deleted_source_omits_only_thumbnails(crop_bgr, write_mosaic, tmp_path):
    mosaic = write_mosaic(crop_bgr[..., ::-1])
    result = count_field(mosaic, scout=True)
    mosaic.unlink()

    write_outputs(tmp_path, result, load_preview=lambda task, index: None)

    assert (tmp_path / "waypoints.gpx").read_text().count("<wpt") == result.count
    assert (tmp_path / "summary.json").exists()
