"""The script behind `make gpu-check`, on a simulated GPU."""

import gpu_check
from tassel_engines.optimization_profile import ShapeOptions


def test_gpu_check_writes_row_per_precision(fake_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "FRAME_HW", (64, 64))
    monkeypatch.setattr(gpu_check, "WARM_UP_COUNT", 1)
    monkeypatch.setattr(gpu_check, "SHAPES", ShapeOptions(max_size_hw=(320, 320), max_batch=2))

    assert gpu_check.main(tmp_path, run_count=1) == 0

    report = (tmp_path / "gpu-check.md").read_text()
    assert "RTX 3090" in report
    assert "- tensorrt-pycuda: works" in report
    assert "| swift-fp16.onnx |" in report
    assert "| swift-int8-tensorrt.onnx |" in report
