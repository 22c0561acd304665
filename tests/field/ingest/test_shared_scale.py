import cv2
import numpy as np
import pytest

from support import write_drone_photo
from tassel_edge.datasets.render import render_field
from tassel_edge.field import count_field
from tassel_edge.field.ingest.shared_scale import estimate_survey_scale
from tassel_edge.field.settings import CameraOverrides
from tassel_edge.media.image_reader import open_image

SIZE_HW = 600, 800
TASSEL_SIZES_PX = [62, 62, 62, 62, 24]


@pytest.fixture(scope="module")
def mixed_altitude_images():
    return [
        render_field(seed, size_hw=SIZE_HW, tassel_px=tassel_px).image_bgr
        for seed, tassel_px in enumerate(TASSEL_SIZES_PX)
    ]


def test_sparse_and_empty_photos_use_survey_scale(tmp_path):
    fields = [render_field(seed, size_hw=SIZE_HW, tassel_px=43 + seed) for seed in range(4)]
    for positions_px in ([(400, 300)], np.empty((0, 2))):
        fields.append(render_field(9, size_hw=SIZE_HW, tassel_px=44, tassels_at_px=positions_px))
    for index, field in enumerate(fields):
        cv2.imwrite(str(tmp_path / f"{index}.jpg"), field.image_bgr)

    result = count_field(tmp_path)

    sizes_px = [ref.observation.tassel_px for ref, _ in result.surveys[0].views]
    assert len(sizes_px) == 6
    assert len(set(sizes_px)) == 1
    assert sizes_px[0] == pytest.approx(44, rel=0.15)


@pytest.mark.parametrize("has_altitude", [True, False])
def test_photo_at_different_altitude_overrides_survey_scale(
    mixed_altitude_images, detector, tmp_path, has_altitude
):
    paths = [tmp_path / f"{index}.jpg" for index in range(len(TASSEL_SIZES_PX))]
    for path, image, tassel_px in zip(paths, mixed_altitude_images, TASSEL_SIZES_PX, strict=True):
        if has_altitude:
            write_drone_photo(path, image, 0.17 / tassel_px)
        else:
            cv2.imwrite(str(path), image)

    shared_scale = estimate_survey_scale(paths, detector, CameraOverrides())

    images = [shared_scale.apply_to_image(open_image(path)) for path in paths]
    sizes_px = [detector.detect(image).tassel_px for image in images]
    assert sizes_px == pytest.approx(TASSEL_SIZES_PX, rel=0.15)
