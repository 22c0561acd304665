"""Orientation handling, and rejection of truncated and corrupt image files."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from simulators.media import to_pillow_image
from tassel_edge import MediaError
from tassel_edge.media.image_reader import open_image


def encode_image(image_bgr, format_name, **options):
    file = io.BytesIO()
    to_pillow_image(image_bgr).save(file, format_name, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def jpeg_bytes(field):
    return encode_image(field.image_bgr, "JPEG")


@pytest.fixture(scope="module", params=["JPEG", "PNG", "TIFF", "WEBP", "BMP"])
def encoded_image(request, field):
    return encode_image(field.image_bgr[:256, :320], request.param)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(field, tmp_path, suffix, orientation):
    path = tmp_path / f"a{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    to_pillow_image(field.image_bgr[:64, :96]).save(path, exif=exif)
    with path.open("rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))[..., ::-1]

    image = open_image(path)

    assert image.size_hw == expected.shape[:2]
    assert np.abs(image.read_level().astype(int) - expected).mean() < 1


@pytest.mark.parametrize("fraction", [0.001, 0.5, 0.98])
@pytest.mark.parametrize("downsample_factor", [1, 4])
def test_open_image_rejects_truncated_file(encoded_image, tmp_path, fraction, downsample_factor):
    path = tmp_path / "truncated.image"
    path.write_bytes(encoded_image[: int(len(encoded_image) * fraction)])

    with pytest.raises(MediaError, match=path.name):
        open_image(path).read_level(downsample_factor)


@pytest.mark.parametrize("replacement", [b"\xff\xd9", bytes(40_000)], ids=["end-marker", "zeros"])
def test_open_image_rejects_jpeg_with_overwritten_scan_data(jpeg_bytes, tmp_path, replacement):
    path = tmp_path / "a.jpg"
    path.write_bytes(jpeg_bytes[:30_000] + replacement + jpeg_bytes[70_000:])

    with pytest.raises(MediaError, match="corrupt"):
        open_image(path).read_level()


def test_open_image_rejects_tiff_with_overwritten_strip_data(field, tmp_path):
    content = encode_image(field.image_bgr[:256, :320], "TIFF", compression="tiff_lzw")
    path = tmp_path / "a.tif"
    path.write_bytes(content[:30_000] + bytes(9000) + content[39_000:])

    with pytest.raises(MediaError, match="corrupt"):
        open_image(path)


def test_jpeg_header_padding_is_accepted_unless_truncated(jpeg_bytes, tmp_path):
    path = tmp_path / "a.jpg"
    path.write_bytes(jpeg_bytes)
    expected = open_image(path).read_level()
    padded_bytes = jpeg_bytes.replace(b"\xff\xc0", b"\0\0\0\xff\xc0", 1)

    path.write_bytes(padded_bytes)
    assert np.array_equal(open_image(path).read_level(), expected)

    path.write_bytes(padded_bytes[: len(padded_bytes) // 2])
    with pytest.raises(MediaError, match="truncated"):
        open_image(path).read_level()


def test_jpeg_padding_before_end_marker_is_ignored(jpeg_bytes, tmp_path):
    path = tmp_path / "a.jpg"
    path.write_bytes(jpeg_bytes)
    expected = open_image(path).read_level()

    path.write_bytes(jpeg_bytes[:-2] + bytes(30) + b"\xff\xd9")

    assert np.array_equal(open_image(path).read_level(), expected)
