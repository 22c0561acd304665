import numpy as np
import pytest
from PIL import Image

from tassel_edge import MediaError
from tassel_edge.media.image_reader import open_image


@pytest.mark.parametrize("name", ["a.jp2", "a.j2k"])
def test_jpeg_2000_is_decoded_unless_truncated(tmp_path, name):
    image_rgb = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
    path = tmp_path / name
    Image.fromarray(image_rgb).save(path)

    assert np.array_equal(open_image(path).read_level(), image_rgb[..., ::-1])

    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(MediaError, match="truncated"):
        open_image(path)
