"""Ground control points, from the CSV file to the corrected count."""

from contextlib import suppress
from datetime import date

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simulators.flights import (
    FIELD_PROJECTION,
    ORIGIN_LAT_DEG,
    ORIGIN_LON_DEG,
    CameraState,
    write_photo,
)
from support import EDGE_CASE_NUMBERS, corrupt_bytes
from tassel_edge import DatasetError
from tassel_edge.field import count_field
from tassel_edge.field.registration.ground_control import fit_ground_control, read_control_points
from tassel_edge.field.settings import Settings
from tassel_edge.geometry.ground_projection import Placement
from tassel_edge.geometry.local_projection import LocalProjection
from workbooks import write_workbook

GSD_M = 0.17 / 31
CSV_TEMPLATE = "source,x_px,y_px,lon,lat,date\na.jpg,{},{},{},{},2027-07-15\n"


def write_csv_lines(directory, *lines):
    path = directory / "control_points.csv"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def fuzz_path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "control_points.csv"


@given(
    corrupt_bytes(CSV_TEMPLATE.format(1, 2, ORIGIN_LON_DEG, ORIGIN_LAT_DEG).encode())
    | st.tuples(*[EDGE_CASE_NUMBERS] * 4).map(lambda values: CSV_TEMPLATE.format(*values).encode())
)
def test_read_control_points_returns_valid_values_or_raises(fuzz_path, content):
    fuzz_path.write_bytes(content)

    with suppress(DatasetError):
        for point in read_control_points(fuzz_path):
            assert (np.abs(point.surveyed_lon_lat_deg) <= (180, 90)).all()
            assert np.isfinite(point.observed_xy).all()


@pytest.mark.parametrize("coordinates", ["pixels", "map"])
def test_control_points_correct_offset_and_clear_unreliable_flag(
    render_crop_rows, write_mosaic, write_plots, format_lon_lat, tmp_path, coordinates
):
    """The mosaic's georeferencing is 1.5 m, or one plot, too far east."""
    mosaic = write_mosaic(render_crop_rows((2.3, 9), (3.75, 4)))
    plots = write_plots(((0, 0.1, 1.5, 3.2), {}), ((1.5, 0.1, 3, 3.2), {}))
    lines = ["source,x_px,y_px,lon,lat" if coordinates == "pixels" else "map_lon,map_lat,lon,lat"]
    for x, y in ((0.5, 0.5), (6, 0.5), (3, 3)):
        if coordinates == "pixels":
            observed = f"mosaic.tif,{x / GSD_M},{600 - y / GSD_M}"
        else:
            observed = format_lon_lat(x, y)
        lines.append(f"{observed},{format_lon_lat(x - 1.5, y)}")

    uncorrected = count_field(mosaic, plots=plots)
    corrected = count_field(mosaic, plots=plots, control_points=write_csv_lines(tmp_path, *lines))

    assert all("unreliable" in record["flags"] for record in uncorrected.iterate_plot_records())
    assert "--control-points" in uncorrected.warnings[-1]
    assert uncorrected.warnings[-1].kind == "plots-too-narrow"
    assert [(record["count"], record["flags"]) for record in corrected.iterate_plot_records()] == [
        (9, ""),
        (4, ""),
    ]


def test_control_point_outside_its_image_is_rejected(
    render_crop_rows, write_mosaic, format_lon_lat, tmp_path
):
    control_points = write_csv_lines(
        tmp_path, "source,x_px,y_px,lon,lat", f"mosaic.tif,100,900,{format_lon_lat(1, 1)}"
    )

    with pytest.raises(DatasetError, match=r"line 2.*outside.*mosaic\.tif"):
        count_field(write_mosaic(render_crop_rows((1, 8))), control_points=control_points)


def test_control_point_applies_only_to_its_date(crop_bgr, write_mosaic, format_lon_lat, tmp_path):
    mosaics = [write_mosaic(crop_bgr[..., ::-1], f"2027-07-{day}.tif") for day in (10, 20)]
    header = "map_lon,map_lat,lon,lat,date"
    row = f"{format_lon_lat(1, 1)},{format_lon_lat(2, 1)}"

    with pytest.raises(DatasetError, match=r"line 2: .*several"):
        count_field(mosaics, control_points=write_csv_lines(tmp_path, header, row))
    control_points = write_csv_lines(tmp_path, header, f"{row},2027-07-10")
    first, second = count_field(mosaics, control_points=control_points).surveys

    assert first.position_sigma_m < 0.2
    assert second.position_sigma_m == 2


def test_swapped_control_points_are_rejected(
    render_crop_rows, write_mosaic, format_lon_lat, tmp_path
):
    observed_points_m = [(0, 0), (6, 0), (6, 3), (0, 3)]
    true_points_m = [(6, 0), (0, 0), (6, 3), (0, 3)]
    rows = [
        f"{format_lon_lat(*observed)},{format_lon_lat(*true)}"
        for observed, true in zip(observed_points_m, true_points_m, strict=True)
    ]
    control_points = write_csv_lines(tmp_path, "map_lon,map_lat,lon,lat", *rows)

    with pytest.raises(DatasetError, match=r"line [23].*mixed up"):
        count_field(write_mosaic(render_crop_rows((1, 8))), control_points=control_points)


@pytest.mark.parametrize("above_soil_m", ["", 1.5])
def test_control_point_in_photo_accounts_for_its_height(
    above_soil_m, render_crop_rows, write_mosaic, format_lon_lat, tmp_path
):
    image_rgb = render_crop_rows((1, 8))
    camera = CameraState(3.3, 1.65, size_wh=(1200, 600))
    photo = write_photo(tmp_path / "a.jpg", image_rgb[..., ::-1], camera, (1.5, 0))
    points_m = [(0.5, 0.3), (6, 0.3), (3, 3)]
    points_px = camera.project([(*point_m, above_soil_m or 0) for point_m in points_m])
    rows = [
        f"a.jpg,{x},{y},{format_lon_lat(*point_m)},{above_soil_m}"
        for point_m, (x, y) in zip(points_m, points_px, strict=True)
    ]
    control_points = write_csv_lines(tmp_path, "source,x_px,y_px,lon,lat,above_soil_m", *rows)

    result = count_field(photo, control_points=control_points)
    with_mosaic = count_field(
        [photo, write_mosaic(image_rgb, "2027-07-15.tif")], control_points=control_points
    )

    easts_m = [
        FIELD_PROJECTION(record["lon"], record["lat"])[0]
        for record in result.iterate_tassel_records(*result.surveys)
    ]
    assert easts_m == pytest.approx([1] * 8, abs=0.1)
    assert with_mosaic.warnings[0].kind == "control-point-unused"


def test_read_control_points_accepts_workbook_with_user_columns(tmp_path):
    rows = [
        ("Method", "Image", "Pixel X", "Pixel Y", "Latitude (deg)", "Longitude (deg)", "Datum"),
        (None, None, "px", "px", "deg", "deg"),
        ("Total station", "a.jpg", 1.125, 20, 42.01, -93.6, "15.07.2027"),
        ("Mean", None, 1.125, 20, 42.01, -93.6),
    ]

    (point,) = read_control_points(write_workbook(tmp_path / "a.xlsx", rows))

    assert (point.source, point.observed_xy) == ("a.jpg", (1.125, 20))
    assert point.surveyed_lon_lat_deg == (-93.6, 42.01)
    assert [point.applies_to(date(2027, 7, day)) for day in (15, 16)] == [True, False]


@pytest.mark.parametrize(
    "header", ["map_lon,map_lat,lon,lat", "map_lon,map_lat,lat,lon", "map_lat,map_lon,lat,lon"]
)
def test_latitude_first_control_point_gives_same_correction(tmp_path, header):
    projection = LocalProjection(11, 48)
    row = ",".join(map(str, projection.to_lon_lat(np.array([1, 2.5 + 0j])).ravel()))
    points = read_control_points(write_csv_lines(tmp_path, header, row))
    views = [(None, Placement((6, 6), np.eye(3), 0))]

    correction = fit_ground_control(points, None, views, projection, Settings())

    assert correction.transform.translation == pytest.approx(1.5)
