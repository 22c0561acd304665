"""`open_image` (tassel-detect) and `open_raster` (tassel-count) agree on a GeoTIFF."""

import json

import numpy as np
import pytest

from support import write_geotiff
from tassel_edge import MediaError
from tassel_edge.media.image_reader import open_image

GSD_M = 0.01
HEIGHT = 40
WIDTH = 52
IMAGE_RGB = np.random.default_rng(0).integers(10, 250, (HEIGHT, WIDTH, 3), np.uint8)
IMAGE_BGR = IMAGE_RGB[..., ::-1]
ROWS, COLUMNS = np.indices((HEIGHT, WIDTH))
MASK_BAND_VALID = COLUMNS < 35
ALPHA_VALID = ROWS < 30
NODATA_VALID = ROWS >= 5
# `open_image` has no PROJ, so it uses a spherical Earth, whose scale error is at most 0.7%.
GSD_TOLERANCE = 0.007


@pytest.fixture
def write_orthomosaic(tmp_path):
    pyproj = pytest.importorskip("pyproj")
    rasterio = pytest.importorskip("rasterio")

    def write_file(
        samples=IMAGE_RGB,
        *,
        crs="EPSG:32615",
        lat_deg=42,
        pixel_wh_m=(GSD_M, GSD_M),
        azimuth_deg=90,
        mask=None,
        is_mask_internal=True,
        descriptions=None,
        **profile,
    ):
        """Write a GeoTIFF whose pixels measure `pixel_wh_m` on the ellipsoid."""
        ellipsoid = pyproj.Geod(ellps="WGS84")
        transformer = pyproj.Transformer.from_crs("OGC:CRS84", crs, always_xy=True)

        def project_offset(direction_deg, distance_m):
            lon, lat, _ = ellipsoid.fwd(-93.6, lat_deg, direction_deg, distance_m)
            return np.array(transformer.transform(lon, lat))

        origin = project_offset(0, 0)
        column_step = project_offset(azimuth_deg, pixel_wh_m[0]) - origin
        row_step = project_offset(azimuth_deg + 90, pixel_wh_m[1]) - origin
        matrix = np.column_stack([column_step, row_step, origin])
        matrix[np.abs(matrix) < 1e-5 * np.abs(column_step).max()] = 0  # use tie points if north-up
        path = tmp_path / "mosaic.tif"
        with (
            rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_mask_internal),
            rasterio.open(
                path,
                "w",
                driver="GTiff",
                width=WIDTH,
                height=HEIGHT,
                count=samples.shape[2],
                dtype=samples.dtype,
                crs=crs,
                transform=rasterio.Affine(*matrix.ravel()),
                photometric="rgb",
                **profile,
            ) as dataset,
        ):
            dataset.write(samples.transpose(2, 0, 1))
            if descriptions:
                dataset.descriptions = descriptions
            if mask is not None:
                dataset.write_mask(mask)
        return path

    return write_file


def read_with_rasterio(path):
    """Return the image and the valid-pixel mask that tassel-count reads from `path`."""
    pytest.importorskip("rasterio")
    from tassel_edge.media.raster import open_raster

    with open_raster(path) as raster:
        height, width = raster.size_hw
        image, mask = raster.read_window((0, 0, width, height), raster.estimate_white_level())
    return image, mask > 0


def assert_readers_apply_mask(path, expected_mask):
    expected_pixels = IMAGE_BGR * expected_mask[..., None]
    raster_image, raster_mask = read_with_rasterio(path)
    assert np.array_equal(raster_mask, expected_mask)
    assert np.array_equal(raster_image.read_level(), expected_pixels)
    assert np.array_equal(open_image(path).read_level(), expected_pixels)


@pytest.mark.parametrize(
    ("step", "geo_keys"),
    [(0.05, [(1024, 1)]), (0.164, [(1024, 1), (3076, 9003)]), (4.5e-7, [(1024, 2)])],
    ids=["meters", "feet", "degrees"],
)
def test_open_image_converts_map_units_without_tie_point(tmp_path, step, geo_keys):
    image = open_image(write_geotiff(tmp_path / "a.tif", IMAGE_BGR, step, geo_keys))

    assert image.gsd_m == pytest.approx(0.05, rel=0.01)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"crs": "EPSG:32615"}, id="utm"),
        pytest.param({"crs": "EPSG:3417"}, id="us-survey-feet"),
        pytest.param({"crs": "EPSG:4326"}, id="geographic"),
        pytest.param({"crs": "EPSG:4326", "azimuth_deg": 120}, id="geographic-rotated"),
        pytest.param({"crs": "EPSG:3857"}, id="web-mercator"),
        pytest.param({"crs": "EPSG:3857", "lat_deg": -60}, id="web-mercator-south"),
        pytest.param({"crs": "EPSG:3857", "azimuth_deg": 120}, id="web-mercator-rotated"),
        pytest.param(
            {"crs": "EPSG:3857", "geotiff_keys_flavor": "ESRI_PE"}, id="web-mercator-esri"
        ),
        pytest.param({"pixel_wh_m": (GSD_M, GSD_M / 2)}, id="wide-pixels"),
        pytest.param({"pixel_wh_m": (GSD_M / 2, GSD_M)}, id="tall-pixels"),
    ],
)
def test_readers_agree_on_gsd(write_orthomosaic, options):
    path = write_orthomosaic(**options)

    raster_image, _ = read_with_rasterio(path)

    assert raster_image.gsd_m == pytest.approx(GSD_M, rel=1e-4)
    assert open_image(path).gsd_m == pytest.approx(raster_image.gsd_m, rel=GSD_TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="strips"),
        pytest.param({"tiled": True, "blockxsize": 16, "blockysize": 16}, id="tiles"),
        pytest.param({"bigtiff": "yes"}, id="bigtiff"),
        pytest.param({"endianness": "big"}, id="big-endian"),
        pytest.param({"is_mask_internal": False}, id="sidecar"),
        pytest.param({"samples": IMAGE_RGB * np.uint16(257)}, id="uint16"),
    ],
)
def test_readers_agree_on_mask_band(write_orthomosaic, options):
    assert_readers_apply_mask(write_orthomosaic(mask=MASK_BAND_VALID, **options), MASK_BAND_VALID)


def test_readers_agree_on_sparse_mask_of_cloud_optimized_geotiff(write_orthomosaic, tmp_path):
    rasterio_shutil = pytest.importorskip("rasterio.shutil")
    path = tmp_path / "cog.tif"
    valid_mask = COLUMNS < 10  # the other tiles of the mask are omitted
    source_path = write_orthomosaic(mask=valid_mask)
    rasterio_shutil.copy(source_path, path, driver="COG", blocksize=16, sparse_ok=True)

    assert_readers_apply_mask(path, valid_mask)


def test_readers_agree_on_mask_band_stored_after_overviews(write_orthomosaic):
    rasterio = pytest.importorskip("rasterio")
    path = write_orthomosaic()
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True):
        with rasterio.open(path, "r+") as dataset:
            dataset.build_overviews([2, 4])
        with rasterio.open(path, "r+") as dataset:
            dataset.write_mask(MASK_BAND_VALID)

    assert_readers_apply_mask(path, MASK_BAND_VALID)


@pytest.mark.parametrize("has_mask_band", [False, True])
@pytest.mark.parametrize("has_nodata", [False, True])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_readers_intersect_alpha_nodata_and_mask_band(
    write_orthomosaic, has_alpha, has_nodata, has_mask_band
):
    samples = IMAGE_RGB.copy()
    expected_mask = np.ones((HEIGHT, WIDTH), bool)
    options = {}
    if has_nodata:
        samples[~NODATA_VALID] = 7
        options["nodata"] = 7
        expected_mask &= NODATA_VALID
    if has_alpha:
        samples = np.dstack([samples, ALPHA_VALID * np.uint8(255)])
        options["alpha"] = "yes"
        expected_mask &= ALPHA_VALID
    if has_mask_band:
        options["mask"] = MASK_BAND_VALID
        expected_mask &= MASK_BAND_VALID

    assert_readers_apply_mask(write_orthomosaic(samples, **options), expected_mask)


def test_readers_mask_pixels_with_nan_in_any_band(write_orthomosaic):
    samples = IMAGE_RGB / np.float32(255)
    samples[~NODATA_VALID, 1] = np.nan

    assert_readers_apply_mask(write_orthomosaic(samples), NODATA_VALID)


def test_open_image_ignores_unreadable_sidecar_mask(write_orthomosaic):
    path = write_orthomosaic()
    path.with_name("mosaic.tif.msk").write_text("not a TIFF")

    assert np.array_equal(open_image(path).read_level(), IMAGE_BGR)


@pytest.mark.parametrize("descriptions", [("Green", "Red", "Blue"), ("green", "blue", "red")])
def test_readers_agree_on_band_order_from_descriptions(write_orthomosaic, descriptions):
    band_order = [("red", "green", "blue").index(name.lower()) for name in descriptions]
    path = write_orthomosaic(IMAGE_RGB[..., band_order], descriptions=descriptions)

    raster_image, _ = read_with_rasterio(path)

    assert np.array_equal(raster_image.read_level(), IMAGE_BGR)
    assert np.array_equal(open_image(path).read_level(), IMAGE_BGR)


def test_open_image_rejects_color_in_fourth_band(write_orthomosaic):
    samples = IMAGE_RGB[..., [1, 0, 1, 2]]
    path = write_orthomosaic(samples, descriptions=("nir", "red", "green", "blue"))

    with pytest.raises(MediaError, match="use tassel-count"):
        open_image(path)


@pytest.mark.parametrize("name", ["web-mercator.tif", "us-feet.tif", "utm-alpha.tif"])
def test_readers_agree_on_real_geotiffs(real_data, name):
    directory = real_data / "samples/geotiff"
    expected_gsd_m = max(
        json.loads((directory / "expected.json").read_text())[name]["pixel_size_m"]
    )

    image = open_image(directory / name)
    raster_image, _ = read_with_rasterio(directory / name)

    assert image.gsd_m == pytest.approx(expected_gsd_m, rel=GSD_TOLERANCE)
    difference = image.read_level().astype(int) - raster_image.read_level()
    assert np.abs(difference).mean() < 1  # the two JPEG decoders can round differently
