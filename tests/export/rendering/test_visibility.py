import numpy as np
import pytest

from tassel_export.rendering.camera import Camera
from tassel_export.rendering.geometry import Blades, build_tubes
from tassel_export.rendering.visibility import draw_meshes

# A nadir camera with a GSD of 1 cm at z = 0.
CAMERA = Camera.look_at(0, distance_m=10, gsd_m=0.01, size_hw=(100, 200), tilt_rad=0, roll_rad=0)


def build_square(left_m, right_m, height_m):
    xs, ys = np.meshgrid(np.linspace(left_m, right_m, 5), np.linspace(-0.5, 0.5, 3))
    vertices_m = np.dstack([xs, ys, np.full_like(xs, height_m)])[None]
    return Blades(np.float32(vertices_m), np.ones((1, 3, 3), np.float32))


def test_draw_meshes_excludes_occluded_pixels_from_box():
    tassel = build_tubes([[[-0.4, 0, 0], [0.4, 0, 0]]], 0.02, 1, tassel_ids=0)

    _, masks = draw_meshes([build_square(0, 0.9, height_m=0.1), tassel], CAMERA)

    assert masks.boxes_px.tolist() == [[58, 48, 100, 52]]
    assert masks.visible_areas_px[0] == masks.unoccluded_areas_px[0] / 2


def test_draw_meshes_measures_unoccluded_area_and_truncation():
    points_m = [[[-0.4, -0.1, 0], [-0.2, 0.1, 0]], [[0.9, -0.1, 0], [1.3, 0.1, 0]]]
    tassels = build_tubes(points_m, 0.02, 1, tassel_ids=[0, 1])

    _, masks = draw_meshes([tassels, build_square(-0.9, 0, height_m=-0.1)], CAMERA)

    assert masks.visible_areas_px.tolist() == masks.unoccluded_areas_px.tolist()
    assert masks.in_frame_fractions.tolist() == pytest.approx([1, 0.25], abs=0.01)
