"""Reading GeoTIFFs that GDAL wrote. These tests need the `field` extra."""

import numpy as np
import pytest
import rasterio

from tassel_edge import MediaError
from tassel_edge.media.image_reader import open_image
from tassel_edge.media.raster import open_raster


def test_dark_window_uses_white_level_of_entire_raster(ortho, write_mosaic):
    image_bgr = ortho.image_bgr[:100]
    bands = np.rint(image_bgr[..., ::-1] * (4095 / 255)).astype(np.uint16)
    bands[:, :600] //= 8  # on its own, this half would be scaled as 10-bit data

    with open_raster(write_mosaic(bands)) as raster:
        dark_window, _ = raster.read_window((0, 0, 600, 100), raster.estimate_white_level())

    assert dark_window.read_level().mean() == pytest.approx(image_bgr[:, :600].mean() / 8, abs=0.5)


@pytest.mark.parametrize(
    ("profile", "expected_message"),
    [
        (
            {
                "width": 600_000,
                "height": 600_000,
                "tiled": True,
                "blockxsize": 8192,
                "blockysize": 8192,
            },
            "500,000",
        ),
        ({"count": 600}, "500 bands"),
        (
            {
                "width": 30_000,
                "height": 30_000,
                "blockysize": 30_000,
                "dtype": "uint16",
                "compress": "lzw",
            },
            "TILED=YES",
        ),
        ({"dtype": "complex64"}, "complex"),
        ({"transform": rasterio.Affine(0.005, 0, 5e5, 0, -50, 4e6)}, "CRS"),
    ],
    ids=["side", "band-count", "block-size", "dtype", "pixel-aspect-ratio"],
)
def test_open_raster_rejects_raster_over_limits(tmp_path, profile, expected_message):
    default_profile = {
        "width": 64,
        "height": 64,
        "count": 3,
        "dtype": "uint8",
        "crs": "EPSG:32615",
        "transform": rasterio.Affine(0.005, 0, 5e5, 0, -0.005, 4e6),
    }
    path = tmp_path / "a.tif"
    rasterio.open(path, "w", sparse_ok=True, **default_profile | profile).close()

    with pytest.raises(MediaError, match=rf"a\.tif.*{expected_message}"), open_raster(path):
        pass


@pytest.mark.parametrize(
    "profile",
    [{"tiled": True}, {"bigtiff": "yes"}, {"interleave": "band"}, {"compress": "deflate"}],
)
def test_open_image_reads_common_gdal_layouts(crop_bgr, write_mosaic, profile):
    mosaic = write_mosaic(crop_bgr[..., ::-1], **profile)

    assert np.array_equal(open_image(mosaic).read_level(), crop_bgr)


@pytest.mark.parametrize(
    ("dtype", "band_indices", "profile"),
    [
        (np.uint8, [0, 1, 2], {"color_tags": "blue green red"}),
        (np.uint8, [2, 1, 0, 1, 1], {}),
        (np.uint16, [2, 1, 0], {"photometric": "rgb", "interleave": "band"}),
    ],
)
def test_open_image_recommends_tassel_count_for_gdal_only_layouts(
    crop_bgr, write_mosaic, dtype, band_indices, profile
):
    with pytest.raises(MediaError, match="tassel-count"):
        open_image(write_mosaic(crop_bgr[..., band_indices].astype(dtype), **profile))
