import numpy as np
import pytest

from tassel_edge.geometry.plane_projection import PlaneProjection

POINTS = np.array([0, 0.4, -0.3 + 0.2j, 0.1 - 0.5j])
PROJECTION = PlaneProjection(10j, 3 - 2j, 0.1 - 0.05j)


def test_projected_points_lie_on_the_plane_and_on_their_rays():
    offsets_m = PROJECTION.transform_points(POINTS) - PROJECTION.nadir

    downhill = 1j * PROJECTION.slope  # in ground axes
    depths_m = 10 + (offsets_m * np.conj(downhill)).real
    assert offsets_m == pytest.approx(1j * POINTS * depths_m)


def test_matrix_and_back_projection_agree_with_transform():
    ground = PROJECTION.transform_points(POINTS)

    x, y, w = PROJECTION.to_matrix() @ [POINTS.real, POINTS.imag, np.ones(len(POINTS))]
    assert (x + 1j * y) / w == pytest.approx(ground)
    assert PROJECTION.back_project_points(ground) == pytest.approx(POINTS)
