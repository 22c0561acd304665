import cv2
import numpy as np
import pytest
from PIL import Image

from tassel_edge.media.false_color import FALSE_COLOR_KIND, ColorStatistics, describe_non_rgb_pixels

RAMPS_BGR = {
    "red-yellow-green": [(39, 48, 215), (191, 255, 255), (80, 152, 26)],
    "terrain": [(153, 51, 51), (102, 204, 0), (153, 255, 255), (84, 92, 128), (255, 255, 255)],
    "brown-white-teal": [(10, 81, 140), (245, 245, 245), (94, 102, 1)],
}


@pytest.fixture
def canopy_bgr(field):
    return np.ascontiguousarray(field.image_bgr[:200, :200])


@pytest.fixture
def index_values(canopy_bgr):
    blurred = cv2.GaussianBlur(canopy_bgr[..., 1], (0, 0), 3)
    return cv2.normalize(blurred, None, 0, 255, cv2.NORM_MINMAX)


def is_false_color(image_bgr):
    return describe_non_rgb_pixels(image_bgr) == FALSE_COLOR_KIND


def compress_image(image_bgr, quality):
    _, content = cv2.imencode(".jpg", image_bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.imdecode(content, cv2.IMREAD_COLOR)


@pytest.mark.parametrize("name", ["JET", "VIRIDIS", "INFERNO", "SUMMER"])
def test_color_map_is_false_color_with_and_without_compression(index_values, name):
    image_bgr = cv2.applyColorMap(index_values, getattr(cv2, f"COLORMAP_{name}"))

    assert is_false_color(image_bgr)
    assert is_false_color(compress_image(image_bgr, 80))


def blend_with_white(image_bgr, _):
    return 0.4 * image_bgr + 0.6 * 255


def blend_with_hillshade(image_bgr, hillshade):
    return 0.5 * image_bgr + 0.5 * 255 * hillshade


def multiply_by_hillshade(image_bgr, hillshade):
    return image_bgr * hillshade


@pytest.mark.parametrize("shade", [blend_with_white, blend_with_hillshade, multiply_by_hillshade])
@pytest.mark.parametrize("ramp_name", RAMPS_BGR)
def test_pale_or_hillshaded_map_is_false_color(index_values, ramp_name, shade):
    elevation = (index_values + np.linspace(0, 255, len(index_values))) / 2
    ramp_bgr = np.array(RAMPS_BGR[ramp_name])
    stops = np.linspace(elevation.min(), elevation.max(), len(ramp_bgr))
    map_bgr = np.dstack([np.interp(elevation, stops, channel) for channel in ramp_bgr.T])
    slope_y, slope_x = np.gradient(elevation / 4)
    hillshade = (0.707 - (slope_x + slope_y) / 2) / np.sqrt(1 + slope_x**2 + slope_y**2)
    image_bgr = shade(map_bgr, hillshade.clip(0, 1)[..., None]).round().astype(np.uint8)

    assert is_false_color(image_bgr)
    if shade is blend_with_white:  # compression gives some hillshades the color spread of a photo
        assert is_false_color(compress_image(image_bgr, 80))


def test_ramp_of_natural_colors_is_false_color(index_values):
    ramp = np.linspace((20, 50, 90), (40, 140, 60), 256).astype(np.uint8)

    assert is_false_color(ramp[index_values])


def test_class_map_is_false_color(index_values):
    palette = np.array([(0, 60, 140), (0, 140, 140), (0, 140, 0), (0, 90, 0)], np.uint8)

    assert is_false_color(palette[index_values // 64])


def test_degraded_and_unusual_photos_are_not_false_color(canopy_bgr):
    with_tarpaulin = canopy_bgr.copy()
    with_tarpaulin[:100] = canopy_bgr[:100] // 8 + np.array([200, 80, 20], np.uint8)
    photos = {
        "original": canopy_bgr,
        "palette": np.array(Image.fromarray(canopy_bgr).quantize(256).convert("RGB")),
        "compressed": compress_image(canopy_bgr, 5),
        "underexposed": canopy_bgr // 4,
        "overexposed": cv2.convertScaleAbs(canopy_bgr, alpha=3),
        "gray": canopy_bgr[..., [1, 1, 1]],
        "hazy": cv2.convertScaleAbs(canopy_bgr, alpha=0.65, beta=75),
        "blurred": cv2.GaussianBlur(canopy_bgr, (0, 0), 4),
        "bright soil": canopy_bgr // 6 + np.array([100, 140, 190], np.uint8),
        "tarpaulin": with_tarpaulin,
        "red soil": np.vstack([canopy_bgr, canopy_bgr // 8 + np.array([50, 100, 170], np.uint8)]),
    }

    assert [name for name, photo in photos.items() if is_false_color(photo)] == []


def test_composite_is_false_color_of_canopy_but_not_conversely(canopy_bgr):
    canopy = ColorStatistics.from_pixels(canopy_bgr.reshape(-1, 3))
    composite = ColorStatistics.from_pixels(canopy_bgr[..., [0, 0, 1]].reshape(-1, 3))

    assert composite.is_false_color_of(canopy)
    assert not canopy.is_false_color_of(composite)
    assert not canopy.is_false_color_of(canopy)
