"""The on-disk cache of engines, keyed by GPU, ONNX file digest and TensorRT version."""

import logging
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from tassel_edge.backends.cuda.base import Gpu
from tassel_edge.backends.tensorrt.engine_metadata import read_engine_info
from tassel_edge.backends.tensorrt.library import TensorRtLibrary
from tassel_edge.errors import BackendUnavailableError, TasselError
from tassel_edge.io.files import compute_sha256
from tassel_edge.model_registry import is_bundled
from tassel_edge.system import get_cache_directory

_LOGGER = logging.getLogger(__name__)
_DIGEST_PREFIX_LENGTH = 16


def get_engine_path(source_sha256: str, gpu: Gpu, library: TensorRtLibrary) -> Path:
    """Return the cache path of the engine for the ONNX file with the digest `source_sha256`."""
    return _get_entry_path(source_sha256[:_DIGEST_PREFIX_LENGTH], ".engine", gpu, library)


def get_runtime_cache_path(source_sha256: str, gpu: Gpu, library: TensorRtLibrary) -> Path:
    """Return the path of TensorRT-RTX's optional kernel cache for `source_sha256` and `gpu`."""
    return _get_entry_path(source_sha256[:_DIGEST_PREFIX_LENGTH], ".cache", gpu, library)


def get_timing_cache_path(gpu: Gpu, library: TensorRtLibrary) -> Path:
    """Return the path of TensorRT's timing cache, which all builds for `gpu` share."""
    return _get_entry_path("timings", ".cache", gpu, library)


def find_cached_engine(sources: Sequence[Path], gpu: Gpu) -> Path:
    """Return the cached engine of the first of `sources` that has one for this machine.

    Args:
        sources: The ONNX files whose engines are acceptable, in order of preference.
        gpu: The GPU in this machine.

    Raises:
        BackendUnavailableError: No compatible engine is cached. The message has the build command.
    """
    engine_paths: list[Path] = []
    for source in sources:
        digest_prefix = compute_sha256(source)[:_DIGEST_PREFIX_LENGTH]
        engine_paths += sorted(_get_gpu_directory(gpu).glob(f"{digest_prefix}-*.engine"))
    errors = []
    for path in engine_paths:
        try:
            read_engine_info(path).load_compatible_library(gpu, path)
        except TasselError as error:
            _LOGGER.info("Skipping a cached engine: %s", error)
            errors.append(error)
        else:
            _LOGGER.info("Engine cache hit for %s: %s", gpu, path)
            return path
    _LOGGER.info("Engine cache miss for %s on %s", sources[0], gpu)
    if errors:
        raise BackendUnavailableError(errors[0].reason, path=errors[0].path)
    model = sources[0].stem if is_bundled(sources[0]) else shlex.quote(str(sources[0]))
    raise BackendUnavailableError(
        f"No engine is cached for {gpu.name}: run `tassel-build {model} --target native`."
    )


def _get_entry_path(key: str, suffix: str, gpu: Gpu, library: TensorRtLibrary) -> Path:
    return _get_gpu_directory(gpu) / f"{key}-{library.name}-{library.version}{suffix}"


def _get_gpu_directory(gpu: Gpu) -> Path:
    directory_name = re.sub(r"\W+", "-", f"{gpu.name} {gpu.capability}").lower()
    return get_cache_directory() / "engines" / directory_name
