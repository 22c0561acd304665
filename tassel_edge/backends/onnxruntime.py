"""The ONNX Runtime backend for x86 and Arm CPUs."""

import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.backends.base import BlockingBackend, ShapeRange, validate_outputs
from tassel_edge.errors import ModelError
from tassel_edge.model_metadata import INPUT_NAME, ModelInfo, read_model_bytes

_LOG_SEVERITY_FATAL = 4


class OnnxRuntimeBackend(BlockingBackend):
    """Runs an ONNX model on ONNX Runtime's CPU execution provider."""

    name = "onnxruntime"

    def __init__(self, path: Path, info: ModelInfo, threads: int) -> None:
        self._path = path
        self._session = load_validated_session(path, info, threads)
        self._input_dtype = get_input_dtype(self._session)
        shapes = ShapeRange.from_input_shape(info, get_input_shape(self._session))
        is_upcast = info.precision == "fp16" and platform.machine() in {"x86_64", "AMD64"}
        super().__init__(shapes, "fp32" if is_upcast else info.precision)

    def run(self, images: UInt8Array | Float32Array) -> Sequence[Float32Array]:
        batch = np.asarray(images, self._input_dtype)
        try:
            outputs: list[Float32Array] = self._session.run(None, {INPUT_NAME: batch})
        except Exception as error:
            raise ModelError(
                f"ONNX Runtime cannot run this model: {get_first_line(error)}", path=self._path
            ) from error
        return outputs

    def close(self) -> None:
        self._session = None


def open_session(
    model: Path | bytes, threads: int, *, has_8_bit_weights: bool = False
) -> onnxruntime.InferenceSession:
    """Create an inference session on the CPU execution provider.

    Args:
        model: The path or the contents of an ONNX file.
        threads: The number of intra-op threads.
        has_8_bit_weights: Whether the INT8 weights use all 8 bits, which would overflow the default
            kernels on a CPU without VNNI.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _LOG_SEVERITY_FATAL
    options.enable_mem_pattern = False  # otherwise a memory plan is cached for every input shape
    # Threads that spin between runs would take CPU time from image decoding.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if has_8_bit_weights:
        options.add_session_config_entry("session.x64quantprecision", "1")
    # With fallback enabled, a corrupt file makes ONNX Runtime print to stdout and retry.
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)


def load_validated_session(
    path: Path, info: ModelInfo, threads: int
) -> onnxruntime.InferenceSession:
    """Create a CPU session for the ONNX file `path`, and validate its outputs against `info`.

    Raises:
        ModelError: The file cannot be loaded, or its graph does not match `info`.
    """
    try:
        session = open_session(
            to_session_source(path), threads, has_8_bit_weights=info.has_8_bit_weights
        )
        channel_counts = {
            output.name: _get_shape(output)[1] if len(output.shape) > 1 else None
            for output in session.get_outputs()
        }
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        raise ModelError(
            f"ONNX Runtime cannot load this model: {get_first_line(error)}", path=path
        ) from error
    validate_outputs(path, info, channel_counts)
    return session


def to_session_source(path: Path) -> Path | bytes:
    """Return `path`, or the file's contents if the path is not UTF-8, as ONNX Runtime requires."""
    return path if str(path).isprintable() else read_model_bytes(path)


def get_first_line(error: Exception) -> str:
    """Return the first line of the message of `error`."""
    return str(error).partition("\n")[0]


def get_input_shape(session: onnxruntime.InferenceSession) -> list[int | None]:
    """Return the shape of the session's only input, with None for each dynamic dimension."""
    (input_tensor,) = session.get_inputs()
    return _get_shape(input_tensor)


def get_input_dtype(session: onnxruntime.InferenceSession) -> np.dtype[Any]:
    """Return the NumPy dtype of the session's only input."""
    (input_tensor,) = session.get_inputs()
    element_type = input_tensor.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype("float32" if element_type == "float" else element_type)


def _get_shape(tensor: onnxruntime.NodeArg) -> list[int | None]:
    return [dimension if isinstance(dimension, int) else None for dimension in tensor.shape]
