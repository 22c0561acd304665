"""Backend selection and fallback."""

import logging
import sys

import pytest

from support import requires_no_gpu
from tassel_edge import BackendUnavailableError, Detector, SettingError
from tassel_edge.backends.registry import open_backend
from tassel_edge.model_metadata import read_model_info
from tassel_edge.model_registry import resolve_model_path

MODEL_PATH = resolve_model_path("swift", ".onnx")
MODEL_INFO = read_model_info(MODEL_PATH)


@pytest.fixture
def missing_openvino(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.delitem(sys.modules, "tassel_edge.backends.openvino", raising=False)


def test_missing_package_error_has_pip_command_for_current_interpreter(missing_openvino):
    with pytest.raises(BackendUnavailableError, match="-m pip install openvino`") as caught:
        Detector(backend="openvino")
    assert sys.executable in str(caught.value)


def test_auto_backend_logs_fallback_and_selection(missing_openvino, caplog):
    with caplog.at_level(logging.INFO, "tassel_edge.backends.registry"):
        open_backend("auto", MODEL_PATH, MODEL_INFO, threads=1).close()

    fallback_message, selection_message = caplog.messages
    assert "backend openvino cannot be imported" in fallback_message
    assert selection_message.startswith("Selected backend onnxruntime (int8")


def test_onnx_backend_rejects_engine_file(tmp_path):
    path = tmp_path / "model.engine"
    path.touch()

    with pytest.raises(SettingError, match="requires an ONNX file") as caught:
        open_backend("onnxruntime", path, MODEL_INFO)
    assert (caught.value.path, caught.value.parameters) == (path, ("backend",))


@requires_no_gpu
def test_gpu_backends_do_not_fall_back_to_cpu(rtx_engine_path):
    for backend in ("tensorrt", "tensorrt-pycuda", "onnxruntime-cuda", "onnxruntime-tensorrt"):
        with pytest.raises(BackendUnavailableError):
            Detector(backend=backend)
    with pytest.raises(BackendUnavailableError, match="NVIDIA"):
        Detector(rtx_engine_path)
