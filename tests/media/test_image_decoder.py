"""Every supported encoding of an image decodes to the same 8-bit BGR pixels."""

import struct
import zlib

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from simulators.media import to_pillow_image
from tassel_edge.media.image_reader import NonRgbImageError, open_image, read_photo, read_rgb_photo

VALID_WIDTH_PX = 160
VALID_MASK = np.broadcast_to(np.arange(320)[:, None] < VALID_WIDTH_PX, (256, 320, 1))
GDAL_NODATA_TAG = 42113


@pytest.fixture
def image(field):
    return field.image_bgr[:256, :320]


def read_pixels(path):
    return open_image(path).read_level()


def write_uncompressed_tiff(path, samples):
    cv2.imwrite(str(path), samples, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    return path


def decode_with_ffmpeg(path, pixel_format):
    with av.open(str(path)) as container:
        return next(container.decode(video=0)).to_ndarray(format=pixel_format)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_uint16_samples_are_scaled_by_effective_bit_depth(image, tmp_path, suffix, bit_depth):
    samples = np.rint(image * ((2**bit_depth - 1) / 255)).astype(np.uint16)
    color_path = tmp_path / f"color{suffix}"
    gray_path = tmp_path / f"gray{suffix}"
    cv2.imwrite(str(color_path), samples)
    cv2.imwrite(str(gray_path), samples[..., 1])

    color_image = read_rgb_photo(color_path).image
    gray_image = read_photo(gray_path).image

    assert np.array_equal(color_image.read_level(), image)
    assert np.array_equal(gray_image.read_level(), image[..., [1, 1, 1]])
    with pytest.raises(NonRgbImageError, match="a single band"):
        read_rgb_photo(gray_path, allow_plain_grayscale=True)


@pytest.mark.parametrize(("dtype", "highlight"), [(np.float32, 0.2), (np.uint16, 1200)])
def test_reflectances_are_stretched_to_full_range(image, tmp_path, dtype, highlight):
    image_highlight = np.percentile(image, 99.5)
    cv2.imwrite(str(tmp_path / "a.tif"), (image * (highlight / image_highlight)).astype(dtype))

    pixels = read_photo(tmp_path / "a.tif").image.read_level()

    assert pixels == pytest.approx((image * (255 / image_highlight)).clip(max=255), abs=3)


@pytest.mark.parametrize("white_level", [1, 255])
def test_float_samples_are_scaled_and_nan_is_masked(image, tmp_path, white_level):
    samples = np.where(VALID_MASK, image * (white_level / 255), np.nan).astype(np.float32)

    pixels = read_pixels(write_uncompressed_tiff(tmp_path / "a.tif", samples))

    assert np.array_equal(pixels, image * VALID_MASK)


def test_float_samples_slightly_above_one_preserve_brightness(image, tmp_path):
    samples = image * np.float32(3 / 255)

    pixels = read_pixels(write_uncompressed_tiff(tmp_path / "a.tif", samples))

    assert pixels.mean() == pytest.approx(image.mean(), rel=0.4)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_transparent_pixels_are_black(image, tmp_path, suffix, mode):
    path = tmp_path / f"a{suffix}"
    pillow_image = to_pillow_image(image).convert(mode)
    expected = np.asarray(pillow_image.convert("RGB"))[..., ::-1] * VALID_MASK
    pillow_image.putalpha(Image.fromarray(VALID_MASK[..., 0] * np.uint8(255)))
    pillow_image.save(path, lossless=True, exact=True, method=0)

    assert np.array_equal(read_pixels(path), expected)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_transparent_pixels_affect_neither_count_nor_white_level(detector, image, tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    samples_12_bit = np.rint(image * (4095 / 255)).astype(np.uint16)
    samples = np.where(VALID_MASK, samples_12_bit, image * np.uint16(257))
    cv2.imwrite(str(path), np.dstack([samples, VALID_MASK * np.uint16(4095)]))

    detections = detector.detect(path)

    assert len(detections) > 0
    assert (detections.boxes_px[:, 0] < VALID_WIDTH_PX).all()
    assert np.array_equal(read_pixels(path), image * VALID_MASK)


def test_tiff_nodata_pixels_are_black(image, tmp_path):
    path = tmp_path / "a.tif"
    to_pillow_image(np.where(VALID_MASK, image, 255)).save(path, tiffinfo={GDAL_NODATA_TAG: "255"})

    assert np.array_equal(read_pixels(path), image * VALID_MASK)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.jpg", "L", {"quality": 95}),
        ("a.jpg", "CMYK", {"quality": 95}),
        ("a.jpg", "RGB", {"quality": 95, "progressive": True}),
        ("a.jpg", "RGB", {"quality": 95, "keep_rgb": True}),
        ("a.tif", "CMYK", {}),
        ("a.tif", "P", {}),
        ("a.tif", "RGB", {"compression": "tiff_lzw"}),
        ("a.tif", "YCbCr", {"compression": "jpeg"}),
        ("a.png", "P", {}),
        ("a.bmp", "P", {}),
        ("png.jpg", "RGB", {"format": "PNG"}),
    ],
)
def test_color_models_are_converted_to_bgr(image, tmp_path, name, mode, options):
    pillow_image = to_pillow_image(image).convert(mode)
    pillow_image.save(tmp_path / name, **options)
    expected = np.asarray(pillow_image.convert("RGB"))[..., ::-1]

    pyramid = open_image(tmp_path / name)

    mean_bgr = pyramid.read_level(2).mean(axis=(0, 1))
    assert mean_bgr == pytest.approx(expected.mean(axis=(0, 1)), abs=1.5)
    assert np.abs(pyramid.read_level().astype(int) - expected).mean() < 5  # JPEG is lossy


def test_calibration_samples_preserve_channel_order(image, tmp_path):
    pytest.importorskip("torch")
    from tassel_export.checkpoint import Checkpoint
    from tassel_export.quantization.samples import collect_samples

    to_pillow_image(cv2.add(image, (0, 0, 60, 0))).save(tmp_path / "a.png")

    (sample,) = collect_samples(tmp_path, Checkpoint.load())

    blue_offset, _, red_offset = sample.mean(axis=(0, 1)) - image.mean(axis=(0, 1))
    assert (blue_offset, red_offset) == pytest.approx((0, 60), abs=8)


def test_png_with_invalid_icc_profile_is_decoded_without_console_output(image, tmp_path, capfd):
    path = tmp_path / "a.png"
    to_pillow_image(image).save(path)
    content = path.read_bytes()
    payload = b"iCCP" + b"a\0\0" + zlib.compress(b"not a profile")
    chunk = struct.pack(">I", len(payload) - 4) + payload + struct.pack(">I", zlib.crc32(payload))
    header_end = 33
    path.write_bytes(content[:header_end] + chunk + content[header_end:])

    assert np.array_equal(read_pixels(path), image)
    assert capfd.readouterr() == ("", "")


def test_pngsuite_decoding_matches_ffmpeg(real_data):
    pytest.importorskip("av", "19")  # release 17 cannot convert an interlaced image
    paths = sorted(real_data.glob("samples/png/*.png"))

    for path in paths:
        bgra = decode_with_ffmpeg(path, "bgra").astype(int)
        expected = bgra[..., :3] * (bgra[..., 3:] > 0)
        # The two decoders round 16-bit samples differently.
        assert np.abs(read_pixels(path) - expected).max() <= 2, path.name

    assert len(paths) == 162


def test_real_jpegs_match_ffmpeg_pixels_and_opencv_orientation(real_data):
    rotated_paths = sorted(real_data.glob("samples/exif-orientation/*.jpg"))
    camera_paths = [
        path for path in real_data.glob("samples/cameras/*") if path.suffix.lower() == ".jpg"
    ]

    for path in rotated_paths + camera_paths:
        is_rotated = path in rotated_paths
        expected = cv2.imread(str(path)) if is_rotated else decode_with_ffmpeg(path, "bgr24")
        assert cv2.absdiff(read_pixels(path), expected).mean() < 2, path.name

    landscape_paths = [path for path in rotated_paths if "Landscape" in path.name]
    assert {open_image(path).size_hw for path in landscape_paths} == {(400, 600)}
    heights_m = sorted(round(read_photo(path).pose.height_m) for path in camera_paths)
    assert heights_m == [40, 40, 52, 64]
