import numpy as np

from tassel_export.training.data.photometric import degrade_image


def test_degrade_image_applies_channel_swap_and_grayscale_at_about_3_percent():
    rng = np.random.default_rng(0)
    red_image_bgr = np.full((32, 32, 3), (20, 60, 200), np.uint8)

    blue, _, red = np.int16([degrade_image(red_image_bgr, rng)[16, 16] for _ in range(1500)]).T

    assert 0.015 < (blue > red + 50).mean() < 0.05
    assert 0.015 < (abs(blue - red) < 5).mean() < 0.05
