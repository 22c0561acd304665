"""The available backends. Each is imported only when it is selected."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tassel_edge.backends.base import Backend
from tassel_edge.backends.cuda.base import CudaLibrary
from tassel_edge.backends.tensorrt.engine_metadata import is_engine
from tassel_edge.errors import BackendUnavailableError, ModelError, SettingError
from tassel_edge.model_metadata import ModelInfo
from tassel_edge.pip_commands import format_pip_command
from tassel_edge.system import get_available_cpu_count

_LOGGER = logging.getLogger(__name__)


def _open_openvino(path: Path, info: ModelInfo, threads: int) -> Backend:
    from tassel_edge.backends.openvino import AsyncOpenVinoBackend, OpenVinoBackend

    if info.window_px and threads > 1:
        return AsyncOpenVinoBackend(path, info, threads)
    return OpenVinoBackend(path, info, threads)


def _open_onnxruntime(path: Path, info: ModelInfo, threads: int) -> Backend:
    from tassel_edge.backends.onnxruntime import OnnxRuntimeBackend

    return OnnxRuntimeBackend(path, info, threads)


def _open_onnxruntime_gpu(
    path: Path, info: ModelInfo, threads: int, *, use_tensorrt: bool
) -> Backend:
    from tassel_edge.backends.onnxruntime_gpu import OnnxRuntimeGpuBackend

    return OnnxRuntimeGpuBackend(path, info, threads, use_tensorrt=use_tensorrt)


def _open_tensorrt(
    path: Path, info: ModelInfo, threads: int, *, cuda_library: CudaLibrary
) -> Backend:
    from tassel_edge.backends.tensorrt.backend import TensorRtBackend

    return TensorRtBackend(path, info, cuda_library)


CPU_BACKENDS = "openvino", "onnxruntime"  # fastest first
ENGINE_BACKENDS: dict[str, CudaLibrary] = {"tensorrt": "cuda_bindings", "tensorrt-pycuda": "pycuda"}
# The part of each name before any hyphen is the package that the backend requires.
BACKENDS: dict[str, Callable[[Path, ModelInfo, int], Backend]] = {
    "openvino": _open_openvino,
    "onnxruntime": _open_onnxruntime,
    **{
        name: partial(_open_tensorrt, cuda_library=cuda_library)
        for name, cuda_library in ENGINE_BACKENDS.items()
    },
    "onnxruntime-cuda": partial(_open_onnxruntime_gpu, use_tensorrt=False),
    "onnxruntime-tensorrt": partial(_open_onnxruntime_gpu, use_tensorrt=True),
}


def open_backend(name: str, path: Path, info: ModelInfo, threads: int | None = None) -> Backend:
    """Load a model file on a backend.

    Args:
        name: A key of `BACKENDS`, or "auto" for the fastest backend that runs the file correctly.
        path: An ONNX file or a TensorRT engine.
        info: The model's metadata.
        threads: The number of inference threads. Defaults to the available CPU count.

    Raises:
        SettingError: `name` is unknown, or that backend does not support the file's format.
        BackendUnavailableError: No candidate backend can run the model on this machine.
        ModelError: The last candidate backend cannot load the file.
    """
    candidates = _list_candidate_backends(name, path)
    threads = threads or get_available_cpu_count()
    failures = []
    for candidate in candidates:
        try:
            backend = BACKENDS[candidate](path, info, threads)
        except (ImportError, BackendUnavailableError) as error:
            failures.append(_format_failure(candidate, error))
            _LOGGER.info("%s: %s", path, failures[-1])
        except ModelError as error:
            if candidate == candidates[-1]:
                raise
            _LOGGER.info("Falling back from backend %s: %s", candidate, error)
        else:
            _LOGGER.info(
                "Selected backend %s (%s, %d threads) for %s",
                candidate,
                backend.precision,
                threads,
                path,
            )
            return backend
    raise BackendUnavailableError(" ".join(failures), path=path)


def _list_candidate_backends(name: str, path: Path) -> Sequence[str]:
    """Return the names of the backends to try, in order."""
    if name == "auto":
        return ["tensorrt"] if is_engine(path) else CPU_BACKENDS
    if name not in BACKENDS:
        raise SettingError(
            f"backend must be one of auto, {', '.join(BACKENDS)}; got {name!r}.",
            parameters=["backend"],
        )
    if is_engine(path) and name not in ENGINE_BACKENDS:
        raise SettingError(
            f"backend {name} requires an ONNX file, but this file is a TensorRT engine.",
            parameters=["backend"],
            path=path,
        )
    return [name]


def _format_failure(name: str, error: ImportError | BackendUnavailableError) -> str:
    if isinstance(error, BackendUnavailableError):
        return f"backend {name} is unavailable: {error.reason}"
    install_command = format_pip_command("install", name.partition("-")[0])
    return f"backend {name} cannot be imported ({error}): run `{install_command}`."
