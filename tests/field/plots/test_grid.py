import json

import pytest

from simulators.flights import FIELD_PROJECTION
from support import run_cli
from tassel_edge.cli.data import app
from tassel_edge.field.plots.grid import write_plot_grid
from tassel_edge.field.plots.reader import read_plots
from workbooks import write_workbook

CORNERS_M = (0, 0), (9, 0), (9, 12), (0, 12)


@pytest.mark.parametrize("name", ["mosaic.tif", "drawn.geojson"])
def test_grid_does_not_replace_user_file(name, format_lon_lat, tmp_path):
    path = tmp_path / name
    path.write_text('{"type": "FeatureCollection", "features": []}')
    corners = [f"--corner={format_lon_lat(*corner_m)}" for corner_m in CORNERS_M]

    result = run_cli(app, "plots", *corners, "--ranges", 1, "--rows", 1, "-o", path)

    assert (result.exit_code, json.loads(path.read_text())["features"]) == (2, [])


def test_grid_follows_corners_alley_and_field_book(format_lon_lat, tmp_path):
    field_book = tmp_path / "book.csv"
    field_book.write_text("plot,range,row,entry\n007,1,1,B73\n008,2,3,Mo17\n")
    arguments = ["plots", "--ranges", 2, "--rows", 3, "--alley-m", 1, "-o", tmp_path / "a.geojson"]
    for corner_m in CORNERS_M:
        arguments += ["--corner", format_lon_lat(*corner_m)]

    assert run_cli(app, *arguments).stdout.startswith("6 plots")
    assert run_cli(app, *arguments, "--field-book", field_book).exit_code == 0

    first, last = read_plots(tmp_path / "a.geojson")
    assert (first.id, last.attributes["entry"]) == ("007", "Mo17")
    west, south, east, north = last.outline.bounds
    assert (*FIELD_PROJECTION(west, south), *FIELD_PROJECTION(east, north)) == pytest.approx(
        (6, 6.5, 9, 11.5), abs=0.01
    )
    field_book.write_text("plot,range,row\n1,3,1\n")
    assert "book.csv, line 2" in run_cli(app, *arguments, "--field-book", field_book).stderr


def test_grid_generates_ids_for_duplicate_names(tmp_path):
    field_book = tmp_path / "book.csv"
    field_book.write_text("range,row,name\n1,1,B73\n1,2,B73\n")
    corners = [FIELD_PROJECTION(*corner_m, inverse=True) for corner_m in CORNERS_M]

    write_plot_grid(tmp_path / "a.geojson", corners, 1, 2, field_book=field_book)

    assert [plot.id for plot in read_plots(tmp_path / "a.geojson")] == ["R1P1", "R1P2"]


def test_grid_reads_workbook_and_latitude_first_corners(tmp_path):
    rows = [
        ("Trial 7",),
        ("Parzelle", "Range No.", "Row", "Entry"),
        (101, 1, 1, "SD 40"),
        (102, 1, 2, "Mean"),
        ("Total", 2, 3),
        ("Sown on 1 May",),
    ]
    arguments = ["plots", "--ranges", 2, "--rows", 3, "-o", tmp_path / "a.geojson"]
    for corner_m in CORNERS_M:
        lon_deg, lat_deg = FIELD_PROJECTION(*corner_m, inverse=True)
        arguments.append(f"--corner={lat_deg:.8f}N, {-lon_deg:.8f}W")

    run_cli(app, *arguments, "--field-book", write_workbook(tmp_path / "book.xlsx", rows))

    first, second = read_plots(tmp_path / "a.geojson")
    assert (first.id, second.id) == ("101", "102")
    assert FIELD_PROJECTION(*first.outline.bounds[2:]) == pytest.approx((3, 6), abs=0.01)
