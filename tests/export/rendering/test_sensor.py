import numpy as np
import pytest

from tassel_export.rendering.sensor import build_motion_kernel


@pytest.mark.parametrize("angle_rad", [0, 0.4, np.pi / 2])
def test_motion_kernel_is_normalized_and_centered(angle_rad):
    kernel = build_motion_kernel(6, angle_rad)

    assert kernel.sum() == pytest.approx(1)
    np.testing.assert_allclose(kernel, kernel[::-1, ::-1], atol=1e-6)
