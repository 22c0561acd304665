"""Reading plot files: any content gives valid plots or a `DatasetError`."""

import copy
import json
from contextlib import suppress
from functools import reduce
from operator import getitem

import numpy as np
import pyogrio
import pyproj
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from simulators.flights import FIELD_PROJECTION, ORIGIN_LAT_DEG, ORIGIN_LON_DEG
from support import JSON_VALUES, corrupt_bytes, write_sparse_file
from tassel_edge import DatasetError
from tassel_edge.field import count_field
from tassel_edge.field.plots.reader import read_plots

BOX = shapely.box(ORIGIN_LON_DEG, ORIGIN_LAT_DEG, ORIGIN_LON_DEG + 1e-5, ORIGIN_LAT_DEG + 1e-5)
LATITUDE_FIRST_BOX = shapely.transform(BOX, lambda lon_lat: lon_lat[:, ::-1])


def build_feature_collection(*feature_properties, outline=BOX, **members):
    geometry = json.loads(shapely.to_geojson(outline))
    features = [
        {"type": "Feature", "properties": properties, "geometry": geometry}
        for properties in feature_properties
    ]
    return {"type": "FeatureCollection", "features": features, **members}


VALID_GEOJSON = build_feature_collection(
    {"id": "A", "stand": 9}, crs={"type": "name", "properties": {"name": "EPSG:4326"}}
)


def list_json_paths(value, prefix=()):
    if not isinstance(value, dict | list):
        return []
    paths = []
    for key in value if isinstance(value, dict) else range(len(value)):
        paths += [(*prefix, key), *list_json_paths(value[key], (*prefix, key))]
    return paths


def replace_json_value(json_path, value):
    root = copy.deepcopy(VALID_GEOJSON)
    reduce(getitem, json_path[:-1], root)[json_path[-1]] = value
    return json.dumps(root).encode()


def write_vector_file(path, outlines, columns, *, null_masks=None, crs="EPSG:4326"):
    pyogrio.raw.write(
        path,
        shapely.to_wkb(outlines),
        list(columns.values()),
        list(columns),
        null_masks,
        geometry_type="Polygon",
        crs=crs,
    )


def assert_valid_or_rejected(path):
    with suppress(DatasetError):
        for plot in read_plots(path):
            assert plot.id
            assert (np.abs(plot.outline.bounds) <= (180, 90, 180, 90)).all()
            assert 0 < (plot.stand_count or 1) < np.inf


@pytest.fixture(scope="module")
def fuzz_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.fixture(scope="module")
def shapefile_contents(fuzz_directory):
    columns = {"id": np.array(["007"], object), "stand": np.array([9])}
    write_vector_file(fuzz_directory / "a.shp", [BOX], columns)
    paths = map(fuzz_directory.joinpath, ["a.shp", "a.shx", "a.dbf", "a.prj"])
    return {path: path.read_bytes() for path in paths}


@given(
    corrupt_bytes(json.dumps(VALID_GEOJSON).encode())
    | st.builds(replace_json_value, st.sampled_from(list_json_paths(VALID_GEOJSON)), JSON_VALUES)
)
def test_read_plots_handles_fuzzed_geojson(fuzz_directory, content):
    (fuzz_directory / "a.geojson").write_bytes(content)

    assert_valid_or_rejected(fuzz_directory / "a.geojson")


@given(st.data())
def test_read_plots_handles_fuzzed_shapefile(fuzz_directory, shapefile_contents, data):
    corrupt_path = data.draw(st.sampled_from(list(shapefile_contents)))
    for path, content in shapefile_contents.items():
        path.write_bytes(data.draw(corrupt_bytes(content)) if path == corrupt_path else content)

    assert_valid_or_rejected(fuzz_directory / "a.shp")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        pytest.param("[" * 200_000, "nested too deeply", id="json-depth"),
        pytest.param(
            build_feature_collection({"a": json.loads("[" * 33 + "]" * 33)}),
            "32 levels",
            id="attribute-depth",
        ),
        pytest.param(
            {"type": "FeatureCollection", "features": [0] * 100_001},
            "100,000 plots",
            id="plot-count",
        ),
        pytest.param(
            build_feature_collection(dict.fromkeys(range(1001))),
            "1,000 attributes",
            id="attribute-count",
        ),
        pytest.param(
            build_feature_collection({}, crs={"type": "link", "properties": {"href": "a.prj"}}),
            "by name",
            id="linked-crs",
        ),
        pytest.param(
            build_feature_collection({}, outline=shapely.box(0, 0, 6, 3)),
            "coordinates are in meters",
            id="meters",
        ),
        pytest.param(
            build_feature_collection({}, outline=shapely.box(500, 500, 506, 503)),
            "outside the bounds",
            id="out-of-range",
        ),
    ],
)
def test_read_plots_rejects_geojson_over_limits(tmp_path, content, expected_message):
    path = tmp_path / "a.geojson"
    path.write_text(content if isinstance(content, str) else json.dumps(content))

    with pytest.raises(DatasetError, match=expected_message) as error:
        read_plots(path)

    assert error.value.path == path


def test_read_plots_rejects_deeply_nested_crs(tmp_path):
    """`json.loads` accepts this depth, but `str` can raise `RecursionError` on the result."""
    text = json.dumps(build_feature_collection({}, crs={"properties": {"name": "placeholder"}}))
    nested_json = '{"a":' * 45_000 + "1" + "}" * 45_000
    (tmp_path / "a.geojson").write_text(text.replace('"placeholder"', nested_json))

    with pytest.raises(DatasetError, match=r"a\.geojson"):
        read_plots(tmp_path / "a.geojson")


@pytest.mark.parametrize("name", ["a.geojson", "a.gpkg", "a.shp"])
def test_read_plots_rejects_oversized_file(tmp_path, name):
    with pytest.raises(DatasetError, match=r"limit of [\d,]+ MB"):
        read_plots(write_sparse_file(tmp_path / name, 20 * 10**9))


@pytest.mark.parametrize(
    ("invalid_plot", "expected_message"),
    [
        ((shapely.Polygon([(0, 0), (2, 2), (2, 0), (0, 2)]), {"id": "B"}), "plot B is invalid"),
        ((shapely.Point(0, 0), {"id": "B"}), "plot B is not a polygon"),
        (((3, 0, 4, 1), {"id": "A"}), "2 plots have the id A"),
    ],
)
def test_invalid_plot_error_names_file_and_plot(write_plots, invalid_plot, expected_message):
    with pytest.raises(DatasetError, match=rf"plots\.geojson.*{expected_message}"):
        read_plots(write_plots(((0, 0, 1, 1), {"id": "A"}), invalid_plot))


def test_read_plots_preserves_mixed_attribute_types(tmp_path):
    properties = [{"id": "007", "tag": 2**60 + 1}, {"id": 8, "tag": None}, {"id": 9.0, "tag": "x"}]
    (tmp_path / "a.geojson").write_text(json.dumps(build_feature_collection(*properties)))

    plots = read_plots(tmp_path / "a.geojson")

    assert [plot.id for plot in plots] == ["007", "8", "9"]
    assert [plot.attributes for plot in plots] == properties


def test_read_plots_recognizes_truncated_shapefile_columns(tmp_path):
    columns = {"id": np.array([1]), "plot_number": np.array([104]), "stand_count": np.array([38])}
    with pytest.warns(RuntimeWarning, match="laundered"):
        write_vector_file(tmp_path / "a.shp", [shapely.box(-93.6, 42, -93.5999, 42.0001)], columns)

    assert [(plot.id, plot.stand_count) for plot in read_plots(tmp_path / "a.shp")] == [("104", 38)]


@pytest.mark.parametrize(("name", "crs"), [("a.gpkg", "EPSG:26915+5703"), ("a.shp", "EPSG:3417")])
def test_reprojected_plots_keep_ids_and_attributes(
    name, crs, render_crop_rows, write_mosaic, read_csv_rows, tmp_path
):
    to_crs = pyproj.Transformer.from_crs(
        FIELD_PROJECTION.crs, pyproj.CRS(crs).to_2d(), always_xy=True
    ).transform
    boxes_m = [shapely.box(x, 0.1, x + 2, 3.2) for x in (0.1, 3.1)]
    outlines = shapely.transform(boxes_m, lambda xy: np.column_stack(to_crs(*xy.T)))
    columns = {
        "Plot": np.array(["007", "08"], object),
        "count": np.array([3, 0]),
        "line": np.array(["=Bé", "B73"], object),
    }
    null_masks = [None, np.array([False, True]), None]
    path = tmp_path / name
    write_vector_file(path, outlines, columns, null_masks=null_masks, crs=crs)

    count_field(write_mosaic(render_crop_rows((1, 6), (4, 3))), tmp_path / "out", plots=path)

    rows = read_csv_rows(tmp_path / "out/plots.csv")
    column_names = "plot_id", "count", "count (plot file)", "line"
    assert [[row[column] for column in column_names] for row in rows] == [
        ["007", "6", "3", "'=Bé"],
        ["08", "3", "", "B73"],
    ]
    if name == "a.shp":
        (tmp_path / "a.prj").unlink()
        with pytest.raises(DatasetError, match=r"a\.shp.*\.prj"):
            read_plots(path)


def test_read_plots_swaps_latitude_that_is_out_of_range(tmp_path):
    collection = build_feature_collection({}, outline=LATITUDE_FIRST_BOX)
    (tmp_path / "a.geojson").write_text(json.dumps(collection), "utf-16")

    assert read_plots(tmp_path / "a.geojson")[0].outline.equals(BOX)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1.200", "n/a"], [1200, None]),
        (["1,200", "950"], [1200, 950]),
        (["38.000", "41.500"], [38, 41.5]),
        (["1,200", "37,5"], [1.2, 37.5]),
        ([1.125, 0], [1.125, None]),
    ],
)
def test_stand_count_separator_is_inferred_from_column_and_area(write_plots, values, expected):
    features = [
        ((0, 0, 3, 5), {"Plot No.": index, "Stand count": value})
        for index, value in enumerate(values)
    ]

    plots = read_plots(write_plots(*features))

    assert [(plot.id, plot.stand_count) for plot in plots] == list(zip("01", expected, strict=True))
