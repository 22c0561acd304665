import numpy as np
import pytest

from simulators.media import to_pillow_image
from support import write_drone_photo
from tassel_edge.media.image_reader import open_image, read_photo

GRAY_IMAGE = np.full((60, 80, 3), 128, np.uint8)


def test_read_photo_parses_xmp_elements_in_exiftool_format(tmp_path):
    xmp = b"<Camera:Pitch>0</Camera:Pitch>\n"
    xmp += b"<drone-dji:RelativeAltitude>25/2</drone-dji:RelativeAltitude>"
    to_pillow_image(GRAY_IMAGE).save(tmp_path / "a.jpg", xmp=xmp)

    _, pose, _ = read_photo(tmp_path / "a.jpg")

    assert pose.height_m == 12.5
    assert pose.attitude.tilt_deg == 0


def test_gsd_is_computed_from_height_and_focal_length(tmp_path):
    image = open_image(write_drone_photo(tmp_path / "a.jpg", GRAY_IMAGE, 0.2))

    assert image.gsd_m == pytest.approx(0.2, rel=1e-3)


@pytest.mark.parametrize("gsd_m", [0, -0.1, float("nan"), 1e300])
def test_gsd_is_none_for_placeholder_height(tmp_path, gsd_m):
    assert open_image(write_drone_photo(tmp_path / "a.jpg", GRAY_IMAGE, gsd_m)).gsd_m is None


@pytest.mark.parametrize(
    ("name", "expected_gsd_m"),
    [
        ("uav-tassels/photos/0715_w09.jpg", 0.00296),  # 47.7 m x 1.55 um / 25 mm
        ("uav-tassels/unlabelled/2021-07-15/w14.jpg", 0.00592),  # downsampled 2x, with stale tags
        ("samples/dji-survey/DJI_0018.JPG", 0.0344),  # 39.8 m x 34.6 mm / 20 mm / 2000 px
        ("samples/geotiff/utm-south.tif", 0.018),
    ],
)
def test_gsd_matches_reference_for_real_files(real_data, name, expected_gsd_m):
    assert open_image(real_data / name).gsd_m == pytest.approx(expected_gsd_m, rel=0.03)


@pytest.mark.parametrize(
    "metadata",
    [
        {"exif": b"Exif\0\0garbagegarbage"},
        {"exif": b"Exif\0\0II*\0"},
        {"xmp": b'tiff:Orientation="6"'},
    ],
)
def test_open_image_ignores_malformed_exif_and_xmp_orientation(tmp_path, metadata):
    to_pillow_image(GRAY_IMAGE).save(tmp_path / "a.jpg", dpi=(72, 72), **metadata)

    image = open_image(tmp_path / "a.jpg")

    assert image.size_hw == image.read_level().shape[:2] == (60, 80)
