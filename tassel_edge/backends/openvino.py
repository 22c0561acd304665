"""The OpenVINO backends for x86 CPUs."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import openvino
from openvino.frontend import FrontEndManager

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.backends.base import BlockingBackend, ShapeRange, validate_outputs
from tassel_edge.errors import BackendUnavailableError, ModelError
from tassel_edge.model_metadata import ModelInfo

_LOGGER = logging.getLogger(__name__)
_Shape = tuple[int, ...]

_SHAPE_HISTORY_LENGTH = 48
_MIN_RUNS_TO_SPECIALIZE = 6  # with one input shape, within the history
_MAX_SPECIALIZED_MODELS = 6

# A single Core, which is never destroyed. Each Core installs its own signal stack, and on
# destruction restores the previous one even if that was freed. The next signal then crashes.
_CORE = openvino.Core()
_FRONTEND_MANAGER = FrontEndManager()
# The first to_dtype call initializes a C++ static and releases the GIL while doing so. If that
# happens during inference, two threads that start simultaneously deadlock.
openvino.Type.u8.to_dtype()


class OpenVinoBackend(BlockingBackend):
    """Runs an ONNX model on OpenVINO's CPU plugin."""

    name = "openvino"

    def __init__(self, path: Path, info: ModelInfo, threads: int, stream_count: int = 1) -> None:
        if info.has_8_bit_weights:
            raise BackendUnavailableError(
                "INT8 weights that use all 8 bits overflow in OpenVINO on many CPUs. Use the "
                "onnxruntime backend, or the -int8.onnx file that tassel-export writes for CPUs.",
                path=path,
            )
        self._path = path
        self._compile_config = {
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": stream_count,
            "ENABLE_CPU_PINNING": False,  # thread affinity belongs to the calling application
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 on CPUs that support it
            "CPU_RUNTIME_CACHE_CAPACITY": 256,  # kernels, compiled per layer and shape
        }
        with self._wrap_openvino_errors("load"):
            # Core.read_model would retry a corrupt file as TensorFlow, which logs to stderr.
            frontend = _FRONTEND_MANAGER.load_by_framework("onnx")
            self._model = frontend.convert(frontend.load(path))
            _remove_activation_qdq_pairs(self._model)
            shapes = ShapeRange.from_input_shape(info, _get_shape(self._model.input()))
            if info.strides and self._model.is_dynamic():
                # Only a static shape exposes mismatched layers, which corrupt memory if run.
                static_model = self._model if info.window_px else self._model.clone()
                static_model.reshape([shapes.batch, *shapes.max_hw, 3])
            self._default_request = self._compile_request(self._model)
            channel_counts = {
                output.any_name: _get_shape(output)[1] for output in self._model.outputs
            }
        validate_outputs(path, info, channel_counts)
        # Integer sums do not depend on order, so only INT8 results survive a change of kernel.
        self._can_specialize = self._model.is_dynamic() and info.precision == "int8"
        self._shape_history: deque[_Shape] = deque(maxlen=_SHAPE_HISTORY_LENGTH)
        self._specialized_requests: dict[_Shape, openvino.InferRequest] = {}
        super().__init__(shapes, "fp32" if info.precision == "fp16" else info.precision)

    def run(self, images: UInt8Array | Float32Array) -> Sequence[Float32Array]:
        with self._wrap_openvino_errors("run"):
            request = self._select_request(images.shape)
            outputs: tuple[Float32Array, ...] = request.infer(images, share_inputs=True).to_tuple()
        return outputs

    def close(self) -> None:
        self._default_request = None
        self._specialized_requests.clear()

    def _select_request(self, shape: _Shape) -> openvino.InferRequest:
        """Return the inference request for `shape`, specialized if that shape is frequent.

        A model compiled for a static shape reads NHWC input in place, which saves a third of the
        inference time. Compilation takes as long as many runs.
        """
        if not self._can_specialize:
            return self._default_request
        self._shape_history.append(shape)
        if (
            shape not in self._specialized_requests
            and self._shape_history.count(shape) >= _MIN_RUNS_TO_SPECIALIZE
        ):
            self._specialize_model(shape)
        return self._specialized_requests.get(shape, self._default_request)

    def _specialize_model(self, shape: _Shape) -> None:
        """Evict the models whose shapes left the history, then compile `shape` if one fits."""
        self._specialized_requests = {
            cached_shape: request
            for cached_shape, request in self._specialized_requests.items()
            if cached_shape in self._shape_history
        }
        if len(self._specialized_requests) < _MAX_SPECIALIZED_MODELS:
            _LOGGER.debug("Compiling %s for static input shape %s", self._path, shape)
            static_model = self._model.clone()
            static_model.reshape(list(shape))
            self._specialized_requests[shape] = self._compile_request(static_model)

    def _compile_request(self, model: openvino.Model) -> openvino.InferRequest:
        return _CORE.compile_model(model, "CPU", self._compile_config).create_infer_request()

    @contextmanager
    def _wrap_openvino_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # OpenVINO's exceptions have no narrower base class
            last_line = str(error).strip().rpartition("\n")[2]
            raise ModelError(
                f"OpenVINO cannot {action} this model: {last_line}", path=self._path
            ) from error


class AsyncOpenVinoBackend(OpenVinoBackend):
    """Runs two requests concurrently, for a model whose fixed tiles cannot saturate the cores."""

    is_asynchronous = True

    def __init__(self, path: Path, info: ModelInfo, threads: int) -> None:
        super().__init__(path, info, threads, stream_count=2)
        second_request = self._default_request.get_compiled_model().create_infer_request()
        self._idle_requests = [self._default_request, second_request]
        self._running_requests: deque[openvino.InferRequest] = deque()

    def submit(self, images: UInt8Array | Float32Array) -> None:
        with self._wrap_openvino_errors("run"):
            self._idle_requests[-1].start_async(images, share_inputs=False)
        self._running_requests.append(self._idle_requests.pop())

    def collect(self) -> Sequence[Float32Array]:
        request = self._running_requests.popleft()
        self._idle_requests.append(request)
        with self._wrap_openvino_errors("run"):
            request.wait()
        return [tensor.data.copy() for tensor in request.output_tensors]

    def close(self) -> None:
        super().close()
        self._idle_requests.clear()


def _get_shape(tensor: openvino.Output) -> list[int | None]:
    return [
        dimension.get_length() if dimension.is_static else None
        for dimension in tensor.partial_shape
    ]


def _remove_activation_qdq_pairs(model: openvino.Model) -> None:
    """Bypass the Q/DQ pairs inside each SiLU and GELU, which tassel-export names `<tensor>/dq`.

    ONNX Runtime requires these pairs. Without them, OpenVINO fuses each activation into its
    convolution, which is both faster and more accurate.
    """
    tensors = {
        name: output
        for operation in model.get_ops()
        for output in operation.outputs()
        for name in output.get_names()
    }
    for name, tensor in tensors.items():
        consumers = tensor.get_target_inputs()
        consumer_types = {consumer.get_node().get_type_name() for consumer in consumers}
        is_activation_input = name.endswith("/Conv/dq") and consumer_types & {"Sigmoid", "Divide"}
        if is_activation_input or name.endswith("/Sigmoid/dq"):
            for consumer in consumers:
                consumer.replace_source_output(tensors[name.removesuffix("/dq")])
