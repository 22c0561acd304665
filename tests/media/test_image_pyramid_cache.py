import dataclasses

import numpy as np
import pytest

from tassel_edge.media.image_pyramid import ImagePyramid


@pytest.fixture
def decoded_factors():
    return []


@pytest.fixture
def image(decoded_factors):
    def decode_image(downsample_factor):
        decoded_factors.append(downsample_factor)
        side_px = 64 // downsample_factor
        return np.zeros((side_px, side_px, 3), np.uint8), downsample_factor

    return ImagePyramid((64, 64), decode_image, "a.jpg")


def test_image_pyramid_is_immutable(image):
    with pytest.raises(dataclasses.FrozenInstanceError):
        image.gsd_m = 0.01


def test_with_methods_return_modified_copies(image):
    copy = image.with_gsd(0.01).with_shared_scale(40)

    assert (copy.name, copy.gsd_m, copy.shared_tassel_px) == ("a.jpg", 0.01, 40)
    assert (image.gsd_m, image.shared_tassel_px) == (None, None)


def test_copies_share_level_cache(image, decoded_factors):
    copy = image.with_gsd(0.01).with_shared_scale(40)
    assert decoded_factors == []

    assert copy.read_level(2) is image.read_level(2)
    assert decoded_factors == [2]


def test_read_level_decodes_only_for_higher_resolution(image, decoded_factors):
    heights = [len(image.read_level(factor)) for factor in (2, 8, 1)]

    assert heights == [32, 8, 64]
    assert decoded_factors == [2, 1]


@pytest.mark.parametrize("copy", [False, True])
def test_from_array_copies_only_on_request(copy):
    array = np.zeros((4, 4, 3), np.uint8)

    level = ImagePyramid.from_array(array, copy=copy).read_level()

    assert np.shares_memory(level, array) != copy
