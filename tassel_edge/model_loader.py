"""Resolving a model argument to the ONNX file or TensorRT engine to run, and its metadata."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tassel_edge.backends.base import Backend
from tassel_edge.backends.cuda.base import load_cuda
from tassel_edge.backends.registry import BACKENDS, CPU_BACKENDS, ENGINE_BACKENDS
from tassel_edge.backends.tensorrt.engine_cache import find_cached_engine
from tassel_edge.backends.tensorrt.engine_metadata import is_engine, read_engine_info
from tassel_edge.detections import DetectionWarning
from tassel_edge.errors import BackendUnavailableError, SettingError
from tassel_edge.inference.predictor import NativePredictor, Predictor
from tassel_edge.inference.tiled_inference import TiledInference
from tassel_edge.inference.ultralytics import UltralyticsModel, UltralyticsPredictor
from tassel_edge.model_metadata import (
    ModelInfo,
    parse_model_info,
    read_model_bytes,
    read_model_info,
)
from tassel_edge.model_registry import list_gpu_model_paths, resolve_model_path
from tassel_edge.system import has_nvidia_driver

_LOGGER = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ModelArtifact:
    """A model file that was selected for a backend, with its metadata.

    Attributes:
        path: The ONNX file or TensorRT engine.
        info: The model's metadata.
        ultralytics_model: The input size and output layout of an Ultralytics export. It is None
            for a native model, which is one that `tassel-export` wrote.
        warnings: Warnings about the selection, such as `idle-gpu`.
    """

    path: Path
    info: ModelInfo
    ultralytics_model: UltralyticsModel | None = None
    warnings: tuple[DetectionWarning, ...] = ()

    def validate_scale_options(self, tassel_px: float | None, window_px: int | None) -> None:
        """Raise `SettingError` if `tassel_px` or `window_px` is set but does not apply."""
        if self.ultralytics_model and tassel_px:
            raise SettingError(
                f"tassel_px ({tassel_px:g}) does not apply to an Ultralytics model. "
                "Use window_px to set its tile size.",
                parameters=["tassel_px", "window_px"],
            )
        if not self.ultralytics_model and window_px:
            raise SettingError(
                f"window_px ({window_px}) applies only to Ultralytics models. "
                "Use tassel_px to set the scale of this model.",
                parameters=["window_px", "tassel_px"],
            )

    def create_predictor(
        self, backend: Backend, tassel_px: float | None, window_px: int | None
    ) -> Predictor:
        """Return the predictor that runs this model on `backend`."""
        if self.ultralytics_model:
            return UltralyticsPredictor(self.ultralytics_model, backend, window_px)
        return NativePredictor(TiledInference(backend, self.info), tassel_px)


def load_model(model: str | Path | None, backend: str = "auto") -> ModelArtifact:
    """Select the file that `backend` runs for `model`, and read its metadata.

    Args:
        model: An ONNX file, a TensorRT engine, a bundled name, or None for the default model.
        backend: The backend name. Only `auto` falls back from a GPU to the CPU.

    Raises:
        ModelError: The model is missing, corrupt or in an unsupported format.
        SettingError: `backend` requires an engine, and the model is an Ultralytics export.
        BackendUnavailableError: `backend` requires an engine, and none is cached for this GPU.
    """
    path = resolve_model_path(model, ".onnx")
    content = read_model_bytes(path)
    ultralytics_model = UltralyticsModel.from_bytes(content, path)
    if ultralytics_model is None:
        selected_path, warnings = _select_native_file(model, path, backend)
        if selected_path != path:
            content = read_model_bytes(selected_path)
        info = parse_model_info(content, selected_path)
        artifact = ModelArtifact(selected_path, info, warnings=warnings)
    elif backend in ENGINE_BACKENDS:
        raise SettingError(
            f"backend {backend} cannot run an Ultralytics model. "
            "To run it on TensorRT, use onnxruntime-tensorrt.",
            parameters=["backend"],
        )
    else:
        artifact = ModelArtifact(path, ultralytics_model.info, ultralytics_model)
    _LOGGER.info(
        "Selected model file %s (%s, %s) for backend %s",
        artifact.path,
        artifact.info.architecture,
        artifact.info.precision,
        backend,
    )
    return artifact


def _select_native_file(
    model: str | Path | None, path: Path, backend: str
) -> tuple[Path, tuple[DetectionWarning, ...]]:
    """Return the file to run and any warnings. `path` is the file that `model` resolves to."""
    if is_engine(path):
        read_engine_info(path)  # raises more specific errors than parse_model_info
        return path, ()
    if backend in ENGINE_BACKENDS:
        return _find_engine(model, backend), ()
    if backend in BACKENDS and backend not in CPU_BACKENDS:
        return list_gpu_model_paths(model)[0], ()
    if backend == "auto" and has_nvidia_driver():
        try:
            return _find_engine(model, "tensorrt"), ()
        except BackendUnavailableError as error:
            _LOGGER.info("Falling back from TensorRT to the CPU: %s", error)
            return path, (DetectionWarning("idle-gpu", f"Running on the CPU. {error}"),)
    return path, ()


def _find_engine(model: str | Path | None, backend: str) -> Path:
    gpu = load_cuda(ENGINE_BACKENDS[backend]).find_gpu()
    onnx_paths = list_gpu_model_paths(model)
    if not read_model_info(onnx_paths[0]).is_gpu_compatible:
        raise BackendUnavailableError(format_cpu_int8_error(onnx_paths[0]))
    return find_cached_engine(onnx_paths, gpu)


def format_cpu_int8_error(path: Path) -> str:
    """Return the error message for building an engine from the CPU INT8 model at `path`."""
    return (
        f"{path} uses the CPU INT8 quantization scheme, which TensorRT runs incorrectly. Run "
        f"tassel-build on {path.stem.removesuffix('-int8')}-int8-tensorrt.onnx from the same "
        "tassel-export run, or on the FP16 file."
    )
