"""KML, archives, and the encodings of plot files."""

import numpy as np
import pyogrio
import pytest
import shapely

from tassel_edge import DatasetError
from tassel_edge.field.plots.reader import read_plots
from tassel_edge.io import archive
from workbooks import write_archive

OUTLINE = shapely.box(10, 48, 10.0001, 48.0001)
COORDINATES = (
    "<coordinates>10,48,0 10.0001, 48,0\n10.0001,48.0001,0 10,48.0001,0 10,48,0</coordinates>"
)
POLYGON = (
    f"<Polygon><outerBoundaryIs><LinearRing>{COORDINATES}</LinearRing></outerBoundaryIs></Polygon>"
)
PIN = "<Point><coordinates>10,48</coordinates></Point>"


def format_kml(*placemarks, prolog=""):
    kml_elements = "".join(f"<Folder><Placemark>{body}</Placemark></Folder>" for body in placemarks)
    return f'{prolog}<kml xmlns="http://www.opengis.net/kml/2.2">{kml_elements}</kml>'


def write_layer(path, plot_id="A", **options):
    columns = [np.array([plot_id], object)]
    options |= {"geometry_type": "Polygon", "crs": "EPSG:4326"}
    pyogrio.raw.write(path, shapely.to_wkb([OUTLINE]), columns, ["plot_id"], **options)
    return path


def test_kml_gives_polygons_and_attributes_of_all_folders(tmp_path):
    table = "<table><tr><td>stand</td>\n<td>40</td></tr></table>"
    text = format_kml(
        '<name>A</name><ExtendedData><Data name="stand"><value>38</value></Data></ExtendedData>'
        + POLYGON,
        f"<name>Gate</name>{PIN}",
        f"<name>B</name><description><![CDATA[{table}]]></description>"
        f"<MultiGeometry>{PIN}{POLYGON}</MultiGeometry>",
        f"<name>C</name><LineString>{COORDINATES}</LineString>",
    )
    (tmp_path / "a.kml").write_text(text)

    plots = read_plots(tmp_path / "a.kml")

    assert [(plot.id, plot.stand_count) for plot in plots] == [("A", 38), ("B", 40), ("C", None)]
    assert all(plot.outline.equals(OUTLINE) for plot in plots)


@pytest.mark.parametrize(("name", "driver"), [("a.kml", "KML"), ("a.kmz", "LIBKML")])
def test_kml_from_gdal_is_read(tmp_path, name, driver):
    if driver not in pyogrio.list_drivers():
        pytest.skip(f"GDAL lacks the {driver} driver")

    (plot,) = read_plots(write_layer(tmp_path / name, "007", driver=driver))

    assert (plot.id, plot.outline.bounds) == ("007", pytest.approx(OUTLINE.bounds, abs=1e-9))


@pytest.mark.parametrize(
    ("plot_id", "encoding"), [("玉米", "GBK"), ("Bé", "UTF-16"), ("Bé", "ISO-8859-1")]
)
def test_kml_is_decoded_as_declared(tmp_path, plot_id, encoding):
    prolog = f'<?xml version="1.0" encoding="{encoding}"?>'
    text = format_kml(f"<name>{plot_id}</name>{POLYGON}", prolog=prolog)

    (plot,) = read_plots(write_archive(tmp_path / "a.kmz", {"doc.kml": text.encode(encoding)}))

    assert plot.id == plot_id


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("<kml><NetworkLink><Link><href>b.kml</href></Link></NetworkLink></kml>", "NetworkLink"),
        (format_kml("&a;", prolog='<!DOCTYPE kml [<!ENTITY a SYSTEM "b.kml">]>'), "entity"),
        ("<Folder>" * 33, "32 levels"),
        ("<kml>", "invalid XML"),
        (format_kml(PIN), "no plots"),
        (format_kml(POLYGON.replace("10.0001", "10,0001")), "not a polygon"),
        (format_kml(*[f"<name>Untitled</name>{POLYGON}"] * 2), "a different name"),
    ],
    ids=["link", "entity", "depth", "truncated", "pins", "decimal-comma", "duplicate-names"],
)
def test_invalid_kml_error_names_cause(tmp_path, text, pattern):
    (tmp_path / "a.kml").write_text(text)
    (tmp_path / "b.kml").write_text(format_kml(POLYGON))

    with pytest.raises(DatasetError, match=pattern):
        read_plots(tmp_path / "a.kml")


@pytest.mark.parametrize(
    ("plot_id", "encoding", "code_page"),
    [
        ("Bé\N{EN DASH}1", "UTF-8", None),
        ("Bé\N{EN DASH}1", "cp1252", None),
        ("Bé", "cp1252", "UTF-8"),
        ("Делянка", "cp1251", "ANSI 1251"),
        ("玉米", "GBK", "936"),
    ],
)
def test_zipped_shapefile_is_decoded(tmp_path, plot_id, encoding, code_page):
    write_layer(tmp_path / "a.shp", plot_id, encoding=encoding)
    members = {f"trial/{path.name.upper()}": path.read_bytes() for path in tmp_path.iterdir()}
    members |= {"trial/A.CPG": code_page or "", "__MACOSX/trial/._A.SHP": ""}

    assert [plot.id for plot in read_plots(write_archive(tmp_path / "a.zip", members))] == [plot_id]


def test_shapefile_in_unknown_encoding_is_read_once_declared(tmp_path):
    path = write_layer(tmp_path / "a.shp", "玉米", encoding="GBK")
    (tmp_path / "a.cpg").unlink()

    with pytest.raises(DatasetError, match=r"\.cpg file"):
        read_plots(path)
    (tmp_path / "a.cpg").write_text("GBK\n")

    assert read_plots(path)[0].id == "玉米"


@pytest.mark.parametrize(
    ("members", "pattern"),
    [
        ({"a.shp": "", "b.shp": ""}, "several Shapefiles: a.shp, b.shp"),
        ({"a.vrt": "<OGRVRTDataSource/>"}, r"no \.shp"),
        ({"a.shp": "<OGRVRTDataSource/>"}, r"not in the \.shp format"),
        ({"a.shp": b"\0\0\x27\x0a"}, r"\.shx sidecar"),
        ({"a.kml": " " * 1_000_001}, "limit of 1 MB"),
    ],
    ids=["several", "none", "other-format", "no-sidecar", "size"],
)
def test_invalid_archive_error_names_cause(tmp_path, monkeypatch, members, pattern):
    monkeypatch.setattr(archive, "_MAX_UNCOMPRESSED_MB", 1)

    with pytest.raises(DatasetError, match=pattern):
        read_plots(write_archive(tmp_path / "a.zip", members))
