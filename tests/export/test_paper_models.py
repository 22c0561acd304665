"""End-to-end tests of RALSD-YOLO and Tassel-YOLO, with the same commands as Swift."""

import json

import onnx
import pytest

from support import compute_recall, run_cli, write_dataset
from tassel_bench import cli as bench_cli
from tassel_edge import Detector
from tassel_edge.datasets.render import render_field
from tassel_export import cli
from tassel_export.training import trainer

pytestmark = pytest.mark.usefixtures("single_torch_thread")


@pytest.fixture(scope="module")
def multi_tile_field():
    """An image that needs several of RALSD-YOLO's 256 px tiles in each direction."""
    return render_field(size_hw=(400, 560), tassel_px=31)


@pytest.fixture
def cached_calibration_trace(monkeypatch, tassel_yolo_exports):
    """Make the trainer calibrate an existing graph of the same architecture, to skip a trace.

    The resulting calibration is for other weights, which affects only INT8 and FP16 exports.
    """
    model = onnx.load(tassel_yolo_exports["fp32"])
    monkeypatch.setattr(trainer, "convert_to_onnx", lambda network: model)


@pytest.mark.parametrize("variant", ["fp32", "fp16", "int8"])
def test_bundled_ralsd_yolo_detects_across_tile_boundaries(
    ralsd_exports, multi_tile_field, variant, backend
):
    with Detector(ralsd_exports[variant], backend=backend, tassel_px=31) as detector:
        detections = detector.detect(multi_tile_field.image_bgr)

    assert detector.info.window_px == 256
    assert len(detections) == pytest.approx(len(multi_tile_field.boxes_px), rel=0.1)
    assert compute_recall(multi_tile_field.boxes_px, detections.boxes_px) > 0.85


def test_ralsd_yolo_export_rejects_other_tile_size(tmp_path):
    result = run_cli(cli.export_app, "ralsd-yolo", "--size", 640, "-o", tmp_path)

    assert result.exit_code == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("few_samples", "cached_calibration_trace")
def test_tassel_yolo_trains_with_paper_preset_then_exports_and_runs(tmp_path):
    data = write_dataset(tmp_path / "dataset", val=0, names=("early", "late"))
    options = ["--arch", "tassel-yolo@0.125", "--preset", "tassel-paper"]
    options += ["--epochs", 4, "--crop-px", 96]

    checkpoint_path = run_cli(cli.train_app, data, "-o", tmp_path, *options).stdout.strip()
    assert run_cli(cli.export_app, checkpoint_path, "--size", 128, "--batch", 1).exit_code == 0

    (model_path,) = tmp_path.glob("*.onnx")
    result = run_cli(bench_cli.app, model_path, "--runs", 1, "--warm-up", 0, "--json")
    assert json.loads(result.stdout)["stages"]["network"]["mean_ms"] > 0
