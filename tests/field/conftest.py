import csv
import functools
import json
from collections import defaultdict

import numpy as np
import pyproj
import pytest
import rasterio
import shapely

from simulators.flights import (
    FIELD_PROJECTION,
    SimulatedField,
    plan_lawnmower_route,
    simulate_flight,
    write_survey,
)
from tassel_edge.backends.registry import BACKENDS
from tassel_edge.datasets.render import render_field
from tassel_edge.field import count_field
from tassel_edge.field.ingest import executors

GSD_M = 0.17 / 31


@pytest.fixture(scope="session")
def idle_backends():
    return defaultdict(list)


@pytest.fixture(scope="module", autouse=True)
def backend_pool(idle_backends):
    """Reuse OpenVINO backends: every count opens several, and each takes 0.4 s to compile."""
    open_backend = BACKENDS["openvino"]

    def acquire_backend(path, info, threads):
        idle = idle_backends[path, threads]
        backend = idle.pop() if idle else open_backend(path, info, threads)
        backend.close = lambda: idle.append(backend)
        return backend

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKENDS, "openvino", acquire_backend)
        yield


@pytest.fixture(scope="session")
def maize():
    return SimulatedField(11, 11, 7)


@pytest.fixture(scope="session")
def shots():
    return simulate_flight(11, plan_lawnmower_route(2.6, 2.2, 8.4, 4.7, 0.82), 1.1, period=5)


@pytest.fixture(scope="session")
def survey(maize, shots, tmp_path_factory):
    """A directory of photos with 75% overlap and 2 m of GPS noise."""
    return write_survey(tmp_path_factory.mktemp("survey"), maize, shots)


@pytest.fixture(scope="session")
def survey_photos(maize, shots, tmp_path_factory):
    """The paths of the first four photos of that survey, in a directory of their own."""
    return sorted(write_survey(tmp_path_factory.mktemp("photos"), maize, shots[:4]).iterdir())


@pytest.fixture(scope="session")
def expected_tassels_csv(survey_photos, tmp_path_factory):
    """The tassels.csv of an uninterrupted, local count of `survey_photos`.

    It uses ONNX Runtime, which starts faster than OpenVINO in the tests' subprocesses.
    """
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    count_field(survey_photos[0].parent, output_directory, backend="onnxruntime")
    return (output_directory / "tassels.csv").read_text()


@pytest.fixture
def executed_tasks(monkeypatch):
    """The tasks that have run in this process."""
    tasks = []
    run_task = executors.run_task

    def record_task(task, *arguments):
        tasks.append(task)
        return run_task(task, *arguments)

    monkeypatch.setattr(executors, "run_task", record_task)
    return tasks


@pytest.fixture(scope="session")
def ortho():
    """A rendered field of 6.6 x 4.9 m at `GSD_M`."""
    return render_field(5, size_hw=(900, 1200), tassel_px=31)


@pytest.fixture
def crop_bgr(ortho):
    return np.ascontiguousarray(ortho.image_bgr[:300, :400])


@pytest.fixture
def expected_crop_count(detector, crop_bgr):
    return pytest.approx(len(detector.detect(crop_bgr)), abs=2)


@pytest.fixture(scope="session")
def render_crop_rows():
    @functools.cache
    def render_rgb(*rows, extra_points_m=()):
        """Return 6.6 x 3.3 m at `GSD_M`, with one north-south row per (east_m, tassel_count)."""
        points_m = [
            (east_m, 0.4 + 0.27 * index) for east_m, count in rows for index in range(count)
        ]
        points_px = np.array([*points_m, *extra_points_m]) * (1, -1) / GSD_M + (0, 600)
        field = render_field(2, size_hw=(600, 1200), tassel_px=31, tassels_at_px=points_px)
        return field.image_bgr[..., ::-1]

    return render_rgb


@pytest.fixture
def write_mosaic(tmp_path):
    def write_geotiff(
        bands, name="mosaic.tif", *, gsd_m=GSD_M, crs="EPSG:32615", color_tags=None, **profile
    ):
        """Write a true-north GeoTIFF whose south-west corner is at the simulated origin."""
        height, width, band_count = bands.shape
        to_crs = pyproj.Transformer.from_crs("OGC:CRS84", crs, always_xy=True).transform
        width_m, height_m = np.multiply(gsd_m, (width, height))
        top_left, top_right, bottom_left = (
            np.array(to_crs(*FIELD_PROJECTION(*corner_m, inverse=True)))
            for corner_m in ((0, height_m), (width_m, height_m), (0, 0))
        )
        matrix = np.c_[(top_right - top_left) / width, (bottom_left - top_left) / height, top_left]
        layout = width, height, band_count, crs, rasterio.Affine(*matrix.ravel()), bands.dtype
        with rasterio.open(tmp_path / name, "w", "GTiff", *layout, **profile) as file:
            if color_tags:
                file.colorinterp = [rasterio.enums.ColorInterp[tag] for tag in color_tags.split()]
            file.write(bands.transpose(2, 0, 1))
        return tmp_path / name

    return write_geotiff


@pytest.fixture
def write_plots(tmp_path):
    def write_geojson(*plots):
        """Write (shape, properties) pairs. A shape is bounds or a geometry, in local meters."""
        features = [
            {
                "type": "Feature",
                "properties": properties,
                "geometry": shapely.transform(
                    shapely.box(*shape) if isinstance(shape, tuple) else shape,
                    lambda xy: np.column_stack(FIELD_PROJECTION(*xy.T, inverse=True)),
                ).__geo_interface__,
            }
            for shape, properties in plots
        ]
        path = tmp_path / "plots.geojson"
        path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        return path

    return write_geojson


@pytest.fixture(scope="session")
def read_csv_rows():
    return lambda path: list(csv.DictReader(path.read_text("utf-8").splitlines()))


@pytest.fixture(scope="session")
def format_lon_lat():
    """A function that formats local (east_m, north_m) as `lon,lat`."""
    return lambda *point_m: "{:.9f},{:.9f}".format(*FIELD_PROJECTION(*point_m, inverse=True))
