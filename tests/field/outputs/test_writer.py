import csv
import json
import os
from xml.etree import ElementTree

import pytest

from support import UNUSUAL_FILE_NAMES, run_cli
from tassel_edge.cli.count import app
from tassel_edge.field import count_field
from tassel_edge.io.output_directory import OutputDirectory
from tassel_edge.media.discovery import IMAGE_SUFFIXES, find_files


@pytest.fixture
def mosaic(crop_bgr, write_mosaic):
    return write_mosaic(crop_bgr[..., ::-1])


@pytest.mark.parametrize(
    "stem",
    [os.fsdecode(b" ".join(UNUSUAL_FILE_NAMES[:-1])), os.fsdecode(UNUSUAL_FILE_NAMES[-1])],
    ids=["special-characters", "maximum-length"],
)
def test_unusual_file_names_are_counted_and_escaped(mosaic, expected_crop_count, tmp_path, stem):
    output = tmp_path / stem

    result = run_cli(app, mosaic.rename(tmp_path / f"{stem}.TIF"), "-o", output, "--json")

    assert result.exit_code == 0, result.stderr
    assert json.loads(result.stdout)["count"] == expected_crop_count
    assert len((output / "tassels.csv").read_text("utf-8").splitlines()) - 1 == expected_crop_count
    assert "<i>" not in (output / "report.html").read_text("utf-8")
    assert (output / "density.tif").stat().st_size


def test_plot_attributes_are_escaped_in_every_output(mosaic, write_plots, tmp_path):
    plot_id = '=cmd|"</name><script>]]>&\x00\n\ud800'
    plots = write_plots(((0, 0, 2, 2), {"id": plot_id, "@note": "+A1", "list": ["=1"]}))
    output = tmp_path / "out"

    count_field(mosaic, output, plots=plots, scout=True)

    escaped_id = r'=cmd|"</name><script>]]>&\x00\n\ud800'
    gpx = ElementTree.parse(output / "waypoints.gpx")
    kml = ElementTree.parse(output / "waypoints.kml")
    assert escaped_id in gpx.findtext("{*}wpt/{*}desc")
    assert kml.findtext(".//{*}Data[@name='plot']/{*}value") == escaped_id
    assert "script" not in kml.findtext(".//{*}Placemark/{*}description")
    assert "<script" not in (output / "report.html").read_text("utf-8")
    for name in ("plots.csv", "tassels.csv"):
        rows = list(csv.reader((output / name).read_text("utf-8").splitlines()))
        assert any(f"'{escaped_id}" in row for row in rows)
        assert not any(cell.startswith(("=", "+", "@")) for row in rows for cell in row)


def test_interrupted_write_preserves_earlier_outputs(mosaic, tmp_path, monkeypatch):
    output = tmp_path / "out"

    def read_outputs():
        """Return the content of every file except job.sqlite and the hidden files."""
        return {path.name: path.read_bytes() for path in output.glob("[!.j]*")}

    count_field(mosaic, output)
    complete_outputs = read_outputs()
    monkeypatch.setattr("tassel_edge.field.outputs.writer.render_report", lambda _: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        count_field(mosaic, output, canopy_height_m=2)

    assert read_outputs() == complete_outputs
    assert [path.name for path in output.glob(".*")] == [".tassel-results"]


def test_rerun_backs_up_edited_table_and_removes_obsolete_outputs(mosaic, tmp_path):
    output = tmp_path / "out"
    count_field(mosaic, output, scout=True)
    original_text = (output / "plots.csv").read_text()
    edited_text = original_text.replace("count,", "count,notes,")
    (output / "plots.csv").write_text(edited_text)

    result = run_cli(app, tmp_path, "-o", output)

    assert result.exit_code == 0
    (backup_path,) = output.glob("backup-*/[!.]*")
    assert backup_path.read_text() == edited_text
    assert f"{backup_path.parent}: plots.csv.\n" in result.stderr
    assert (output / "plots.csv").read_text() == original_text
    assert list(output.glob("waypoints*")) == []


def test_outputs_inside_source_directory_are_not_inputs(mosaic, tmp_path):
    output = tmp_path / "out"
    OutputDirectory(output).register_output("curves.png").write_bytes(b"from another command")

    first = count_field(tmp_path, output, scout=True)
    second = count_field(tmp_path, output, scout=True)

    assert (second.count, second.skipped) == (first.count, [])
    assert find_files(tmp_path, IMAGE_SUFFIXES) == [mosaic]


def test_source_with_output_name_is_not_replaced(mosaic, tmp_path):
    mosaic = mosaic.rename(tmp_path / "density.tif")
    original_content = mosaic.read_bytes()

    for source in (mosaic, tmp_path):
        assert run_cli(app, source, "-o", tmp_path).exit_code == 2

    assert mosaic.read_bytes() == original_content


def test_user_file_with_output_name_is_not_replaced(mosaic, write_plots, tmp_path):
    plots = write_plots(((0, 0, 1, 1), {})).rename(tmp_path / "tassels.geojson")

    assert run_cli(app, mosaic, "--plots", plots, "-o", tmp_path).exit_code == 2
    plots.rename(tmp_path / "samples.csv")
    assert "samples.csv" in run_cli(app, mosaic, "-o", tmp_path).stderr
