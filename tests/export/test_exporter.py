"""The files that `export_checkpoint` writes, and the exports that it rejects."""

import errno
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch

from export_support import INT8_VARIANTS, VARIANTS
from simulators.media import to_pillow_image
from support import flip_bit, run_cli, write_dataset
from tassel_edge import Detector, ModelError
from tassel_edge.datasets.render import render_field
from tassel_edge.evaluation.parity import ParityReport
from tassel_edge.media.image_reader import open_image
from tassel_export import cli, exporter
from tassel_export.checkpoint import Calibration, Checkpoint
from tassel_export.exporter import ExportValidationError, export_checkpoint
from tassel_export.models.layers.blocks import RepConv
from tassel_export.onnx_graph.graph_index import GraphIndex
from tassel_export.quantization.qdq import quantize_model
from tassel_export.torch_backend import TorchBackend, create_reference_inference

pytestmark = pytest.mark.usefixtures("few_samples", "single_torch_thread")


@pytest.fixture
def cached_swift_trace(monkeypatch, swift_exports):
    """Reuse the bundled checkpoint's dynamic FP32 graph, in tests that keep its weights."""
    monkeypatch.setattr(exporter, "convert_to_onnx", lambda *_: onnx.load(swift_exports["fp32"]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_exported_model_conforms_to_model_format(swift_exports, variant):
    model = onnx.load(swift_exports[variant])
    (input_type,) = (value.type.tensor_type for value in model.graph.input)
    (output_type,) = (value.type.tensor_type for value in model.graph.output)
    operators = [node.op_type for node in model.graph.node]

    assert input_type.elem_type == onnx.TensorProto.UINT8
    assert output_type.elem_type == onnx.TensorProto.FLOAT
    assert [dimension.dim_value for dimension in input_type.shape.dim] == [0, 0, 0, 3]
    assert (model.opset_import[0].version, model.ir_version) == (19, 10)
    assert operators[0] == "Cast"
    assert not {"BatchNormalization", "TopK", "NonMaxSuppression"} & set(operators)
    assert b".py" not in swift_exports[variant].read_bytes()


@pytest.mark.parametrize("variant", VARIANTS)
def test_exported_model_with_corrupt_weight_is_rejected(swift_exports, variant, tmp_path):
    content = swift_exports[variant].read_bytes()
    path = tmp_path / "corrupt.onnx"
    path.write_bytes(flip_bit(content, len(content) // 2))

    with pytest.raises(ModelError, match="does not match its checksum"):
        Detector(path)


def test_modified_model_loads_after_its_checksum_key_is_deleted(swift_exports, tmp_path):
    path = tmp_path / "modified.onnx"
    model = onnx.load(swift_exports["int8"])
    model.doc_string = "modified"
    onnx.save(model, path)
    with pytest.raises(ModelError, match="delete its metadata key tassel_edge_checksum"):
        Detector(path)

    metadata = {entry.key: entry.value for entry in model.metadata_props}
    del metadata["tassel_edge_checksum"]
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)

    with Detector(path) as modified_detector:
        assert modified_detector.info.precision == "int8"


@pytest.mark.parametrize("variant", VARIANTS)
def test_exported_model_count_matches_default_detector(swift_exports, variant, detector, field):
    expected_count = len(detector.detect(field.image_bgr))

    with Detector(swift_exports[variant]) as exported_detector:
        detections = exported_detector.detect(field.image_bgr)

    assert len(detections) == pytest.approx(expected_count, abs=1)


@pytest.mark.parametrize("variant", ["fp16", *INT8_VARIANTS])
def test_bundled_onnx_matches_export_of_bundled_checkpoint(swift_exports, variant, field):
    with Detector(swift_exports[variant]) as exported, Detector(f"swift-{variant}") as bundled:
        assert exported.info == bundled.info
        exported_scores = exported.detect(field.image_bgr).scores
        bundled_scores = bundled.detect(field.image_bgr).scores

    assert exported_scores == pytest.approx(bundled_scores, abs=0.01)


@pytest.mark.parametrize("scale_factor", [1, 0.5], ids=["full-size-decode", "half-size-decode"])
def test_onnx_matches_pytorch_in_corners_of_odd_sized_jpeg(
    swift_exports, backend, scale_factor, tmp_path
):
    """The tolerances exclude bfloat16, which is OpenVINO's default on CPUs that support it."""
    checkpoint = Checkpoint.load()
    tassel_px = 31 / scale_factor
    inset_px = 0.7 * tassel_px
    corners_px = [(x, y) for x in (inset_px, 1001 - inset_px) for y in (inset_px, 333 - inset_px)]
    field = render_field(3, size_hw=(333, 1001), tassel_px=tassel_px, tassels_at_px=corners_px)
    path = tmp_path / "strip.jpg"
    to_pillow_image(field.image_bgr).save(path, quality=95)
    expected = create_reference_inference(checkpoint).run_pass(
        open_image(path), scale_factor, checkpoint.info.threshold
    )

    with Detector(swift_exports["fp32"], backend=backend, tassel_px=tassel_px) as detector:
        detections = detector.detect(path)

    assert (detector.precision, len(detections)) == ("fp32", 4)
    assert detections.scores == pytest.approx(expected.scores, abs=1e-4)
    assert detections.boxes_px == pytest.approx(expected.ltrb, abs=0.01)


# The larger image needs several 640 px tiles in each direction.
@pytest.mark.parametrize("size_hw", [(200, 300), (900, 1300)])
def test_static_shape_model_counts_any_image_size(static_swift_exports, backend, size_hw):
    field = render_field(size_hw=size_hw, tassel_px=36)

    with Detector(static_swift_exports["int8"], backend=backend) as detector:
        detections = detector.detect(field.image_bgr)

    assert static_swift_exports["int8"].name == "swift-640x640-batch2-int8.onnx"
    assert len(detections) == pytest.approx(len(field.boxes_px), rel=0.03, abs=1)


def test_static_shape_model_matches_dynamic_model_on_real_photos(
    real_data, static_swift_exports, detector
):
    paths = sorted(real_data.glob("uav-tassels/photos/*"))
    expected_counts = [len(detections) for detections in detector.stream(paths)]

    with Detector(static_swift_exports["int8"]) as static_detector:
        counts = [len(detections) for detections in static_detector.stream(paths)]

    assert counts == pytest.approx(expected_counts, rel=0.02)


@pytest.mark.parametrize("content", ["black", "canopy"])
def test_int8_export_rejects_calibration_images_without_objects(tmp_path, content):
    if content == "black":
        image_bgr = np.zeros((320, 320, 3), np.uint8)
    else:
        image_bgr = render_field(size_hw=(320, 320), tasselled=0).image_bgr
    cv2.imwrite(str(tmp_path / "a.png"), image_bgr)

    with pytest.raises(ExportValidationError, match="objects"):
        export_checkpoint(None, tmp_path / "out", int8=True, data=tmp_path)

    assert not (tmp_path / "out").exists()


def test_int8_export_rejects_tile_size_with_too_few_objects(tmp_path):
    write_dataset(tmp_path, train=1, val=0)

    with pytest.raises(ExportValidationError, match="fewer than"):
        export_checkpoint("swift", tmp_path, int8=True, size_hw=(128, 128), data=tmp_path)


@pytest.mark.usefixtures("cached_swift_trace")
def test_int8_export_rejects_clipping_ranges_until_recalibrated(tmp_path):
    checkpoint = Checkpoint.load()
    clipping_ranges = {
        name: (low / 20, high / 20)
        for name, (low, high) in checkpoint.calibration.activation_ranges.items()
    }
    path = tmp_path / "clipped.safetensors"
    replace(checkpoint, calibration=Calibration(clipping_ranges)).save(path)

    with pytest.raises(ExportValidationError, match=r"clipped-int8\.onnx failed the parity check"):
        export_checkpoint(path, int8=True)
    assert not list(tmp_path.glob("*.onnx"))

    data = write_dataset(tmp_path / "dataset", train=4, val=0)
    result = export_checkpoint(path, int8=True, data=data)
    assert result.parity_reports[tmp_path / "clipped-int8.onnx"][0].count > 50


def test_export_rejects_incorrect_fold(tmp_path, monkeypatch):
    monkeypatch.setattr(RepConv, "fold_layers", lambda block: block.wide.fold_layers())

    with pytest.raises(ExportValidationError, match="fp32"):
        export_checkpoint(None, tmp_path, size_hw=(128, 128), batch=1)


def test_fp16_export_rejects_overflowing_weights(tmp_path):
    checkpoint = Checkpoint.load()
    network = checkpoint.network
    with torch.no_grad():  # the outputs stay the same, but activations far exceed 65,504
        for layer, gain in ((network.stem[0].norm, 1e5), (network.detail[0].conv, 1e-5)):
            for parameter in layer.parameters():
                parameter *= gain
    path = tmp_path / "overflowing.safetensors"
    checkpoint.save(path)

    with pytest.raises(ExportValidationError, match=r"(?i)fp16"):
        export_checkpoint(path, fp16=True, size_hw=(128, 128), batch=1)


def test_untrained_export_warns_at_inference(tmp_path, field):
    result = run_cli(cli.export_app, "--arch", "swift", "--int8", "-o", tmp_path)

    assert result.exit_code == 0, result.stderr
    with Detector(tmp_path / "swift-untrained-int8.onnx") as detector:
        warnings = detector.detect(field.image_bgr[:320, :320]).warnings
    assert "untrained" in [warning.kind for warning in warnings]


@pytest.mark.usefixtures("cached_swift_trace")
def test_int8_export_rejects_shared_scale_for_boxes_and_scores(tmp_path, monkeypatch):
    def quantize_with_shared_output_scale(model, calibration, scheme):
        index = GraphIndex(quantize_model(model, calibration, scheme).graph)
        index.initializers["scale"] = np.array(640 / 255, np.float32)  # for boxes up to 640 px
        index.producers["stride8"].output[0] = "float_output"
        qdq_nodes = [
            onnx.helper.make_node("QuantizeLinear", ["float_output", "scale"], ["quantized"]),
            onnx.helper.make_node("DequantizeLinear", ["quantized", "scale"], ["stride8"]),
        ]
        index.replace_nodes([*index.graph.node, *qdq_nodes])
        return onnx.helper.make_model(index.graph, opset_imports=model.opset_import, ir_version=10)

    monkeypatch.setattr(exporter, "quantize_model", quantize_with_shared_output_scale)

    with pytest.raises(ExportValidationError, match=r"int8\.onnx failed the parity .* 0 boxes"):
        export_checkpoint(None, tmp_path, int8=True)
    assert not list(tmp_path.iterdir())


def test_int8_parity_fails_if_neither_backend_detects_objects(detector):
    report = ParityReport("actual", "reference", 0, 0, 0, 0, 0, 0)

    assert not report.is_within_tolerance(detector.info)


def test_reexport_to_same_paths_equals_clean_export(tmp_path):
    def export_modified_checkpoint(directory, head_gain, threshold, image_seed):
        checkpoint = Checkpoint.load()
        with torch.no_grad():
            checkpoint.network.head.weight *= head_gain
        path = directory / "model.safetensors"
        replace(checkpoint, info=replace(checkpoint.info, threshold=threshold)).save(path)
        field = render_field(image_seed, size_hw=(480, 480), tassel_px=31)
        cv2.imwrite(str(directory / "a.png"), field.image_bgr)
        result = export_checkpoint(path, int8=True, data=directory)
        return [onnx_path.read_bytes() for onnx_path in result.parity_reports]

    first_contents = export_modified_checkpoint(tmp_path / "reused", 1, 0.25, image_seed=1)
    second_contents = export_modified_checkpoint(tmp_path / "reused", 1.02, 0.3, image_seed=2)
    clean_contents = export_modified_checkpoint(tmp_path / "clean", 1.02, 0.3, image_seed=2)

    assert second_contents == clean_contents
    assert set(second_contents).isdisjoint(first_contents)


@pytest.mark.usefixtures("cached_swift_trace")
def test_export_runs_pytorch_once_per_sample(tmp_path, monkeypatch):
    batches = []
    original_run = TorchBackend.run

    def record_batch(backend, images):
        batches.append(images)
        return original_run(backend, images)

    monkeypatch.setattr(TorchBackend, "run", record_batch)

    result = export_checkpoint(None, tmp_path, fp16=True, int8=True)

    assert (len(result.parity_reports), len(batches)) == (4, 2)


@pytest.mark.usefixtures("cached_swift_trace")
def test_export_to_full_disk_keeps_existing_files_and_adds_none(tmp_path, monkeypatch):
    existing_path = tmp_path / "swift-fp32.onnx"
    existing_path.write_bytes(b"old")
    original_write_bytes = Path.write_bytes

    def fail_on_fp16_output(path, content):
        original_write_bytes(path, content)
        if path.parent == tmp_path and "fp16" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail_on_fp16_output)

    result = run_cli(cli.export_app, "--fp16", "-o", tmp_path)

    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert list(tmp_path.iterdir()) == [existing_path]
    assert existing_path.read_bytes() == b"old"


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(("--size", 100), id="size-not-multiple-of-32"),
        pytest.param(("--size", 64000), id="size-too-large"),
        pytest.param(("--batch", 10**6), id="batch-too-large"),
        pytest.param(("--batch", 0), id="batch-zero"),
        pytest.param(("-o", __file__), id="output-is-file"),
        pytest.param(("swift", "--arch", "swift"), id="checkpoint-and-architecture"),
    ],
)
def test_export_command_reports_invalid_argument_in_one_line(arguments, tmp_path):
    result = run_cli(cli.export_app, "-o", tmp_path, *arguments)

    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
