import numpy as np
import pytest

from tassel_export.training.data import synthetic


def test_parallel_renders_equal_serial_renders_and_are_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "_SIZE_HW", (128, 128))
    monkeypatch.setattr(synthetic, "_SCENES_PER_SHARD", 2)
    # The serial pass is first, so that the forked workers inherit the compiled kernels.
    monkeypatch.setattr(synthetic, "get_available_cpu_count", lambda: 1)
    expected = synthetic.load_renders(5, 31, tmp_path / "serial")
    monkeypatch.setattr(synthetic, "get_available_cpu_count", lambda: 2)
    synthetic.load_renders(5, 31, tmp_path / "parallel")
    monkeypatch.setattr(synthetic, "_render_training_scene", lambda _: pytest.fail("Cache miss."))

    actual = synthetic.load_renders(5, 31, tmp_path / "parallel")

    assert len(actual) == 5
    assert any(len(sample.boxes_px) for sample in expected)
    for actual_sample, expected_sample in zip(actual, expected, strict=True):
        assert np.array_equal(actual_sample.image_bgr, expected_sample.image_bgr)
        assert np.array_equal(actual_sample.boxes_px, expected_sample.boxes_px)
