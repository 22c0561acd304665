"""Rasters that are georeferenced by a world file, and the other sidecars that GDAL opens."""

import cv2
import numpy as np
import pyproj
import pytest
import rasterio

from tassel_edge import MediaError
from tassel_edge.field import count_field
from tassel_edge.media.raster import open_raster

CRS = pyproj.CRS("EPSG:32615")
GSD_M = 0.17 / 31
TO_LON_LAT = pyproj.Transformer.from_crs(CRS, "OGC:CRS84", always_xy=True)


@pytest.fixture
def write_raster(crop_bgr, tmp_path):
    def write_with_world_file(name, world_name, east_m=500_000):
        cv2.imwrite(str(tmp_path / name), crop_bgr)
        # A world file gives the center of the top left pixel.
        values = [GSD_M, 0, 0, -GSD_M, east_m + GSD_M / 2, 4_650_000 - GSD_M / 2]
        np.savetxt(tmp_path / world_name, values, "%.9f")
        return tmp_path / name

    return write_with_world_file


def read_origin(path):
    with open_raster(path) as raster:
        return TO_LON_LAT.transform(*raster.to_lon_lat([[0, 0]])[0], direction="INVERSE")


@pytest.mark.parametrize(
    ("name", "world_name", "crs_name", "crs_text"),
    [
        ("a.tif", "a.tfw", "a.prj", CRS.to_wkt("WKT1_ESRI")),
        ("a.JPG", "a.JGW", "a.PRJ", CRS.to_wkt()),
        ("a.b.jpeg", "a.b.jpegw", "a.b.prj", "EPSG:32615\n"),
        ("a.png", "a.pgw", "a.png.aux.xml", "<PAMDataset><SRS>EPSG:32615</SRS></PAMDataset>"),
        ("a.bmp", "a.wld", "a.prj", "EPSG:32615"),
        ("a.jp2", "a.j2w", "a.prj", "EPSG:32615"),
    ],
    ids=["tiff", "jpeg", "long-suffix", "png", "bmp", "jp2"],
)
def test_world_file_positions_raster(write_raster, name, world_name, crs_name, crs_text):
    path = write_raster(name, world_name)
    path.with_name(crs_name).write_text(crs_text)

    assert read_origin(path) == pytest.approx((500_000, 4_650_000), abs=1e-4)


def test_advice_for_missing_crs_works_and_moved_world_file_is_reread(write_raster, tmp_path):
    path = write_raster("a.jpg", "a.jgw")
    with pytest.raises(MediaError, match=r"a\.jgw gives no CRS.*a\.prj.*EPSG:32615"):
        count_field(path)
    (tmp_path / "a.prj").write_text("EPSG:32615")

    first = count_field(path, tmp_path / "out", tassel_px=31)
    world_path = tmp_path / "a.jgw"
    world_path.write_text(world_path.read_text().replace("500000.", "500100."))
    second = count_field(path, tmp_path / "out", tassel_px=31)

    assert first.area_m2 == pytest.approx(300 * 400 * GSD_M**2, rel=0.02)
    lons_deg = [
        result.surveys[0].views[0][0].observation.corners_lon_lat_deg[0, 0]
        for result in (first, second)
    ]
    assert lons_deg[1] - lons_deg[0] == pytest.approx(100 / 82_850, rel=0.01)  # m per degree


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("a.prj", "+proj=utm +zone=15", "not a valid CRS"),
        ("a.pgw", "1\n0\n", "not six lines"),
        ("a.png.msk", "<VRTDataset/>", "not a TIFF"),
        ("a.png.OVR", "<VRTDataset/>", "not a TIFF"),
        (
            "a.png.aux.xml",
            '<PAMDataset><Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">b.tif</MDI>'
            "</Metadata></PAMDataset>",
            "OVERVIEW_FILE",
        ),
    ],
    ids=["prj", "world-file", "mask", "overview", "overview-reference"],
)
def test_invalid_sidecar_is_refused(write_raster, name, text, expected_message):
    path = write_raster("a.png", "a.pgw")
    path.with_name(name).write_text(text)

    with pytest.raises(MediaError, match=expected_message):
        read_origin(path)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.jp2"])
def test_truncated_raster_is_refused(write_raster, name):
    path = write_raster(name, "a.wld")
    path.with_suffix(".prj").write_text("EPSG:32615")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    with pytest.raises(MediaError, match="truncated"), open_raster(path) as raster:
        raster.read_window((0, 0, 400, 300), 255)


def test_jp2_is_georeferenced_without_sidecars(crop_bgr, tmp_path):
    transform = rasterio.Affine(GSD_M, 0, 500_000, 0, -GSD_M, 4_650_000)
    layout = 400, 300, 3, "EPSG:32615", transform, "uint8"
    with rasterio.open(tmp_path / "a.jp2", "w", "JP2OpenJPEG", *layout) as file:
        file.write(crop_bgr.transpose(2, 0, 1))

    assert read_origin(tmp_path / "a.jp2") == pytest.approx((500_000, 4_650_000), abs=1e-4)
