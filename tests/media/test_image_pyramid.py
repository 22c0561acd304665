import numpy as np
import pytest

from tassel_edge.media.image_pyramid import ImagePyramid


@pytest.mark.parametrize("scale_factor", [0.11, 0.25, 0.4, 0.5, 0.53, 1, 1.7, 3])
def test_read_region_preserves_centroid(scale_factor):
    image = np.zeros((333, 501, 3), np.uint8)
    image[160:224, 288:352] = 255  # centered at x=320, y=192

    region = ImagePyramid.from_array(image).read_region(scale_factor, (5, 9))[..., 0]

    centroid_yx = [np.average(axis + 0.5, weights=region) for axis in np.indices(region.shape)]
    assert centroid_yx == pytest.approx([192 * scale_factor - 5, 320 * scale_factor - 9], abs=0.1)


def test_read_region_supports_offsets_beyond_16_bit_range():
    image = np.zeros((16, 60_000, 3), np.uint8)
    image[:, 49_150:49_160] = 255

    row = ImagePyramid.from_array(image).read_region(1.5, (0, 73_700), (24, 100))[0, :, 0]

    assert np.average(np.arange(100) + 0.5, weights=row) == pytest.approx(32.5, abs=0.1)
