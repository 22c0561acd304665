from dataclasses import replace

import numpy as np
import pytest

from support import run_python
from tassel_edge.detections import compute_box_sizes
from tassel_export.rendering import SCENE_KINDS, maize, render_scene
from tassel_export.rendering.tassels import build_tassels

SMALL_HW = (96, 128)


def test_render_scene_is_deterministic_per_seed():
    first, repeated, other = (render_scene(seed, size_hw=SMALL_HW) for seed in (1, 1, 2))

    assert np.array_equal(first.image_bgr, repeated.image_bgr)
    assert np.array_equal(first.boxes_px, repeated.boxes_px)
    assert not np.array_equal(first.image_bgr, other.image_bgr)


@pytest.mark.parametrize("kind", SCENE_KINDS)
def test_render_scene_returns_boxes_only_for_tasselled_kinds(kind):
    scenes = [render_scene(seed, kind, size_hw=SMALL_HW, tassel_px=24) for seed in range(4)]

    assert all(scene.image_bgr.shape == (*SMALL_HW, 3) for scene in scenes)
    assert all(scene.image_bgr.std() > 2 for scene in scenes)
    assert any(len(scene.boxes_px) for scene in scenes) == (
        kind in {"tasselled", "compact", "emerging"}
    )


def test_median_box_size_approximates_tassel_px():
    scenes = (render_scene(seed, size_hw=(256, 256), tassel_px=30) for seed in range(8))

    sizes_px = np.concatenate([compute_box_sizes(scene.boxes_px) for scene in scenes])

    assert np.median(sizes_px) == pytest.approx(30, rel=0.3)


@pytest.mark.parametrize("tilt_deg", [0, 55])
def test_boxes_cover_tassel_pixels_and_are_nonempty(tilt_deg, monkeypatch):
    def build_magenta_tassels(*arguments):
        branches, *_ = build_tassels(*arguments)
        magenta_rgb = np.broadcast_to(np.float32([1, 0, 1]), branches.albedo_rgb.shape)
        return [replace(branches, albedo_rgb=magenta_rgb.copy())]

    monkeypatch.setattr(maize, "build_tassels", build_magenta_tassels)
    scene = render_scene(
        3, size_hw=(256, 320), tilt_deg=tilt_deg, tasselled_fraction=1, is_sharp=True
    )

    blue, green, _ = scene.image_bgr.astype(int).transpose(2, 0, 1)
    is_tassel = blue - green > 60
    is_unboxed = is_tassel.copy()
    for left, top, right, bottom in np.vstack([scene.boxes_px, scene.ignored_boxes_px]).astype(int):
        is_unboxed[max(0, top - 2) : bottom + 3, max(0, left - 2) : right + 3] = False
    assert len(scene.boxes_px) >= 5
    for left, top, right, bottom in scene.boxes_px.astype(int):
        assert is_tassel[top:bottom, left:right].any()
    assert is_unboxed.sum() < 0.03 * is_tassel.sum()  # tassels mostly outside the frame have no box


def test_rendering_package_does_not_import_torch():
    code = "import sys, tassel_export.rendering; print('torch' in sys.modules)"

    assert run_python(code).stdout.strip() == "False"
