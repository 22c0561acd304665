import cv2
import numpy as np
import pytest

from support import resize_image
from tassel_edge.datasets.render import render_field
from tassel_edge.inference.image_quality import measure_quality
from tassel_edge.media.image_pyramid import ImagePyramid


def apply_gain(image, gain_bgr):
    """Multiply linear intensities by `gain_bgr`, assuming a gamma of 2.2."""
    return (image * np.power(gain_bgr, 1 / 2.2)).clip(0, 255).astype(np.uint8)


def convert_to_nv12(image):
    i420 = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420)
    height = len(image)
    return np.vstack([i420[:height], i420[height:].reshape(2, -1).T.reshape(height // 2, -1)])


def list_warning_kinds(detections):
    return [warning.kind for warning in detections.warnings]


# The tassels of the `field` fixture are 48 px, so its GSD is 3.5 mm/px.
SEVERE_DEFECTS = {
    "motion-blur-7-cm": ("blurred", lambda image: cv2.blur(image, (1, 20))),
    "diagonal-motion-blur": ("blurred", lambda image: cv2.filter2D(image, -1, np.eye(15) / 15)),
    "defocus": ("blurred", lambda image: cv2.GaussianBlur(image, (0, 0), 4)),
    "upsampled-from-3-cm": (
        "blurred",
        lambda image: cv2.resize(
            resize_image(image, 1 / 8), None, fx=8, fy=8, interpolation=cv2.INTER_CUBIC
        ),
    ),
    "underexposed-4-ev": ("exposure", lambda image: apply_gain(image, 1 / 16)),
    "overexposed-5-ev": ("exposure", lambda image: apply_gain(image, 32)),
    "grayscale": ("grayscale", lambda image: cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)),
    "nv12": ("grayscale", convert_to_nv12),
}
MILD_DEFECTS = {
    "rgb": lambda image: image[..., ::-1],
    "tungsten-white-balance": lambda image: apply_gain(image, (2.4, 1, 0.5)),
    "underexposed-2-ev": lambda image: apply_gain(image, 1 / 4),
    "motion-blur-2-cm": lambda image: cv2.blur(image, (1, 5)),
}


@pytest.mark.parametrize("name", SEVERE_DEFECTS)
def test_severe_defect_produces_warning(detector, field, name):
    expected_kind, apply_defect = SEVERE_DEFECTS[name]

    assert expected_kind in list_warning_kinds(detector.detect(apply_defect(field.image_bgr)))


@pytest.mark.parametrize("name", MILD_DEFECTS)
def test_mild_defect_preserves_count_without_warning(detector, field, name):
    detections = detector.detect(MILD_DEFECTS[name](field.image_bgr))

    assert len(detections) == pytest.approx(len(field.boxes_px), rel=0.1)
    assert detections.warnings == ()


@pytest.mark.parametrize(
    "region", [np.s_[:, 384:], np.s_[:640], np.s_[640:, :640]], ids=["right", "top", "corner"]
)
def test_partial_blur_produces_warning(detector, region):
    image = render_field(1, size_hw=(1280, 1024)).image_bgr
    image[region] = cv2.GaussianBlur(image, (0, 0), 5)[region]

    (warning,) = detector.detect(image).warnings

    assert warning.kind == "blurred"


def test_nodata_border_produces_no_exposure_warning(detector, field):
    image = np.zeros((2000, 2400, 3), np.uint8)
    image[:768, :1024] = field.image_bgr

    assert detector.detect(image).warnings == ()


@pytest.mark.parametrize("size_hw", [(1, 1), (3, 500), (40, 40), (300, 300)])
def test_uniform_image_produces_no_blur_warning(detector, size_hw):
    detections = detector.detect(np.full((*size_hw, 3), (60, 120, 70), np.uint8))

    assert list_warning_kinds(detections) == ["scale-assumed"]


def test_stream_measures_quality_per_frame(detector, field):
    sharp = field.image_bgr[:384, :512]
    frames = [sharp, sharp, cv2.GaussianBlur(sharp, (0, 0), 4), sharp]

    results = detector.stream(frames)
    is_blurred = ["blurred" in list_warning_kinds(detections) for detections in results]

    assert is_blurred == [False, False, True, False]


def test_measure_quality_handles_clipped_patch_at_pyramid_level_edge():
    image = ImagePyramid.from_array(np.full((900, 1125, 3), 128, np.uint8))

    assert measure_quality(image, 248, np.empty((0, 4), np.float32)).highlight_level == 128
