"""The backends for ONNX Runtime's CUDA and TensorRT execution providers."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.backends.base import BlockingBackend, ShapeRange, is_channels_last
from tassel_edge.backends.onnxruntime import (
    get_first_line,
    get_input_dtype,
    get_input_shape,
    load_validated_session,
    to_session_source,
)
from tassel_edge.backends.tensorrt.library import load_library
from tassel_edge.errors import BackendUnavailableError
from tassel_edge.io.files import compute_sha256
from tassel_edge.model_metadata import INPUT_NAME, ModelInfo
from tassel_edge.pip_commands import format_pip_command
from tassel_edge.system import get_cache_directory

_CUDA_PROVIDER = "CUDAExecutionProvider"
_TENSORRT_PROVIDER = "TensorrtExecutionProvider"
_INSTALL_COMMAND = format_pip_command("install", "onnxruntime-gpu[cuda,cudnn]")
_PROVIDER_REQUIREMENTS = {
    _CUDA_PROVIDER: f"an NVIDIA driver, and CUDA and cuDNN from `{_INSTALL_COMMAND}`",
    _TENSORRT_PROVIDER: "an NVIDIA driver, CUDA, cuDNN and TensorRT 10 (not 11 or TensorRT-RTX)",
}
_OPTIMAL_SIZE_HW = 640, 640  # the input size that TensorRT tunes its kernels for


class OnnxRuntimeGpuBackend(BlockingBackend):
    """Runs an ONNX model on the CUDA or TensorRT execution provider, with no CPU fallback."""

    def __init__(self, path: Path, info: ModelInfo, threads: int, *, use_tensorrt: bool) -> None:
        self.name = "onnxruntime-tensorrt" if use_tensorrt else "onnxruntime-cuda"
        _require_provider(_TENSORRT_PROVIDER if use_tensorrt else _CUDA_PROVIDER)
        if not info.is_gpu_compatible:
            raise BackendUnavailableError(
                "this INT8 model is quantized for CPUs. Use the -fp16.onnx or the "
                "-int8-tensorrt.onnx file.",
                path=path,
            )
        cpu_session = load_validated_session(path, info, threads)
        input_shape = get_input_shape(cpu_session)
        self._input_dtype = get_input_dtype(cpu_session)
        is_upcast = info.precision == "int8" and not use_tensorrt
        super().__init__(
            ShapeRange.from_input_shape(info, input_shape), "fp32" if is_upcast else info.precision
        )

        # The default, exhaustive search would benchmark every convolution for each new shape.
        providers: list[tuple[str, dict[str, object]]] = [
            (_CUDA_PROVIDER, {"cudnn_conv_algo_search": "HEURISTIC"})
        ]
        options = cpu_session.get_session_options()
        if use_tensorrt:
            # Graph optimization would quantize the biases to int32, which TensorRT rejects.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            with suppress(BackendUnavailableError):
                load_library("tensorrt")  # the provider cannot find a wheel's shared libraries
            provider_options = _create_tensorrt_options(path, info, input_shape, self.shapes)
            providers.insert(0, (_TENSORRT_PROVIDER, provider_options))
        self._session = _open_gpu_session(path, options, providers)
        self._binding = self._session.io_binding()
        self._device_input: Any = None

    def run(self, images: UInt8Array | Float32Array) -> Sequence[Float32Array]:
        try:
            return self._run_with_binding(np.ascontiguousarray(images, self._input_dtype))
        except Exception as error:
            self._device_input = None
            raise BackendUnavailableError(
                f"Inference failed on {self.name}: {get_first_line(error)}"
            ) from error

    def close(self) -> None:
        self._binding = None
        self._device_input = None
        self._session = None

    def _run_with_binding(self, batch: NDArray[Any]) -> Sequence[Float32Array]:
        """Run `batch` on device tensors that are reallocated only when its shape changes."""
        if self._device_input is not None and tuple(self._device_input.shape()) == batch.shape:
            self._device_input.update_inplace(batch)
        else:
            self._device_input = onnxruntime.OrtValue.ortvalue_from_numpy(batch, "cuda", 0)
            self._binding.bind_ortvalue_input(INPUT_NAME, self._device_input)
            self._binding.clear_binding_outputs()
            for output in self._session.get_outputs():
                self._binding.bind_output(output.name, "cuda", 0)
        self._session.run_with_iobinding(self._binding)
        outputs: list[Float32Array] = self._binding.copy_outputs_to_cpu()
        return outputs


def _require_provider(provider: str) -> None:
    """Raise `BackendUnavailableError` unless the installed ONNX Runtime includes `provider`."""
    if provider in onnxruntime.get_available_providers():
        return
    distributions = set(metadata.packages_distributions().get("onnxruntime", ()))
    if len(distributions) > 1:
        cause = "onnxruntime has overwritten onnxruntime-gpu, which uses the same directory"
    else:
        cause = f"The installed ONNX Runtime has no {provider}"
    uninstall_command = format_pip_command("uninstall", "-y", "onnxruntime", "onnxruntime-gpu")
    raise BackendUnavailableError(f"{cause}: run `{uninstall_command} && {_INSTALL_COMMAND}`.")


def _open_gpu_session(
    path: Path,
    options: onnxruntime.SessionOptions,
    providers: list[tuple[str, dict[str, object]]],
) -> onnxruntime.InferenceSession:
    """Create a session, or raise `BackendUnavailableError` if `providers[0]` cannot initialize."""
    provider, _ = providers[0]
    try:
        with redirect_stdout(io.StringIO()):  # it prints a line for each missing library
            onnxruntime.preload_dlls()
        session = onnxruntime.InferenceSession(
            to_session_source(path), options, providers, enable_fallback=0
        )
        session.disable_fallback()
        # If a provider fails to initialize, ONNX Runtime only logs that and uses the CPU.
        if provider not in session.get_providers():
            raise RuntimeError("the session fell back to another provider")
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        raise BackendUnavailableError(
            f"ONNX Runtime's {provider} failed to initialize ({get_first_line(error)}). "
            f"It requires {_PROVIDER_REQUIREMENTS[provider]}."
        ) from error
    return session


def _create_tensorrt_options(
    path: Path, info: ModelInfo, input_shape: Sequence[int | None], shapes: ShapeRange
) -> dict[str, object]:
    """Return the options of the TensorRT execution provider, and create its cache directory."""
    # The provider's cache key is the model's name and structure, which ignores the weights.
    cache_key = f"{compute_sha256(path)[:16]}-{onnxruntime.__version__}"
    cache_directory = get_cache_directory() / "onnxruntime" / cache_key
    cache_directory.mkdir(parents=True, exist_ok=True)
    options: dict[str, object] = {
        "trt_fp16_enable": info.precision != "fp32",
        "trt_int8_enable": info.precision == "int8",
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(cache_directory),
        "trt_timing_cache_enable": True,
    }
    if None in input_shape:  # without a profile, each larger input shape triggers a rebuild
        profile = shapes.to_optimization_profile(_OPTIMAL_SIZE_HW)
        for selector, (batch_size, height, width) in zip(
            ("min", "opt", "max"), profile, strict=True
        ):
            if is_channels_last(input_shape):
                shape = f"{batch_size}x{height}x{width}x3"
            else:
                shape = f"{batch_size}x3x{height}x{width}"
            options[f"trt_profile_{selector}_shapes"] = f"{INPUT_NAME}:{shape}"
    return options
