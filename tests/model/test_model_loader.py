import logging
import shutil

import pytest

from support import read_model_without_checksum
from tassel_edge import Detector, ModelError, SettingError, model_loader, model_metadata
from tassel_edge.model_loader import load_model
from tassel_edge.model_registry import resolve_model_path

MODEL_PATH = resolve_model_path("swift", ".onnx")


def test_load_model_reads_file_once_and_logs_it(monkeypatch, caplog):
    read_paths = []

    def record_read(path):
        read_paths.append(path)
        return path.read_bytes()

    for module in (model_loader, model_metadata):
        monkeypatch.setattr(module, "read_model_bytes", record_read)

    with caplog.at_level(logging.INFO, "tassel_edge"):
        artifact = load_model(None, "onnxruntime")

    assert read_paths == [artifact.path] == [MODEL_PATH]
    assert (artifact.info.architecture, artifact.info.precision) == ("swift", "int8")
    assert (artifact.ultralytics_model, artifact.warnings) == (None, ())
    assert str(MODEL_PATH) in caplog.text


def test_load_model_selects_fp16_file_for_gpu_backend():
    artifact = load_model("swift", "onnxruntime-cuda")

    assert (artifact.path.name, artifact.info.precision) == ("swift-fp16.onnx", "fp16")


@pytest.mark.parametrize(("name", "pattern"), [("missing.onnx", "swift"), (".", "directory")])
def test_load_model_rejects_path_that_is_not_a_file(tmp_path, name, pattern):
    with pytest.raises(ModelError, match=pattern) as raised:
        load_model(tmp_path / name)

    assert raised.value.path == tmp_path / name


def test_detector_rejects_window_px_for_native_model():
    with pytest.raises(SettingError, match="512") as raised:
        Detector(window_px=512)

    assert raised.value.parameters == ("window_px", "tassel_px")


@pytest.mark.parametrize(
    ("modify_content", "pattern"),
    [
        (lambda content: content[:5000], "truncated"),
        (lambda content: content[5000:], "load"),
        (lambda content: content.replace(b'_format":1', b'_format":9'), "Upgrade tassel-edge"),
    ],
    ids=["truncated", "corrupt-graph", "newer-format"],
)
def test_detector_rejects_corrupt_or_newer_model(backend, tmp_path, modify_content, pattern):
    (tmp_path / "m.onnx").write_bytes(modify_content(read_model_without_checksum("swift")))

    with pytest.raises(ModelError, match=rf"m\.onnx.*{pattern}"):
        Detector(tmp_path / "m.onnx", backend=backend)


def test_detector_rejects_checkpoint_with_export_hint(tmp_path):
    with pytest.raises(ModelError, match="tassel-export"):
        Detector(shutil.copy(resolve_model_path("swift", ".safetensors"), tmp_path))
