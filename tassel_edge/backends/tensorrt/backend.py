"""The backend that runs TensorRT and TensorRT-RTX engines."""

import logging
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.backends.base import MAX_IN_FLIGHT_BATCHES, ShapeRange
from tassel_edge.backends.cuda.base import CudaLibrary, Device, load_cuda
from tassel_edge.backends.tensorrt.engine_cache import get_runtime_cache_path
from tassel_edge.backends.tensorrt.engine_metadata import EngineInfo, read_engine_info
from tassel_edge.backends.tensorrt.library import TensorRtLibrary
from tassel_edge.errors import BackendUnavailableError, ModelError
from tassel_edge.io.files import write_atomically
from tassel_edge.model_checksum import clear_checksum
from tassel_edge.model_metadata import INPUT_NAME, ModelInfo

_LOGGER = logging.getLogger(__name__)
_Shape = tuple[int, ...]
_FLOAT32_BYTES = 4


class TensorRtBackend:
    """Runs an engine asynchronously. Any thread can call it, but only one at a time.

    Each in-flight batch has its own execution slot, so that one batch's memory copies overlap the
    other's inference.

    Args:
        path: An engine from tassel-build.
        info: The model's metadata.
        cuda_library: The CUDA bindings to use.

    Attributes:
        gpu: The GPU that runs the engine.
        library: The TensorRT library that runs the engine.
        engine_ms: The GPU inference time of the last collected batch, measured with CUDA events.
    """

    is_asynchronous = True

    def __init__(self, path: Path, info: ModelInfo, cuda_library: CudaLibrary) -> None:
        self.name = "tensorrt-pycuda" if cuda_library == "pycuda" else "tensorrt"
        self.precision = info.precision
        self.engine_ms = math.nan
        engine_info = read_engine_info(path)
        cuda = load_cuda(cuda_library)
        self.gpu = cuda.find_gpu()  # before loading TensorRT, which can crash without a driver
        self.library = engine_info.load_compatible_library(self.gpu, path)
        self._device = cuda.open_device()
        self._resources = ExitStack()
        self._finalizer = weakref.finalize(self, _release_resources, self._device, self._resources)
        self._running_slots: deque[_ExecutionSlot] = deque()
        try:
            with self._device.activate_context():
                engine = self._load_engine(path, engine_info)
                min_shape, max_shape = engine.get_input_shape_range()
                self._idle_slots = [
                    self._create_slot(engine, max_shape, info.output_names)
                    for _ in range(MAX_IN_FLIGHT_BATCHES)
                ]
        except BaseException:
            self.close()
            raise
        self.shapes = ShapeRange(
            (min_shape[1], min_shape[2]), (max_shape[1], max_shape[2]), max_shape[0], min_shape[0]
        )

    def submit(self, images: UInt8Array | Float32Array) -> None:
        with self._device.activate_context():
            self._idle_slots[-1].enqueue_batch(images)
        self._running_slots.append(self._idle_slots.pop())

    def collect(self) -> Sequence[Float32Array]:
        slot = self._running_slots.popleft()
        self._idle_slots.append(slot)
        with self._device.activate_context():
            outputs, self.engine_ms = slot.wait_for_outputs()
        return outputs

    def close(self) -> None:
        self._finalizer()

    def _load_engine(self, path: Path, engine_info: EngineInfo) -> "_Engine":
        engine = _Engine(self.library)
        self._resources.callback(engine.close)
        # TensorRT receives exactly the bytes that it serialized.
        if not engine.deserialize_plan(clear_checksum(path.read_bytes())):
            self.library.check_driver_errors()
            raise ModelError(
                f"the engine is truncated or corrupt: {self.library} cannot deserialize it "
                f"({self.library.pop_error_message()}). {engine_info.format_rebuild_hint(path)}",
                path=path,
            )
        if self.library.is_rtx:
            cache_path = get_runtime_cache_path(engine_info.source_sha256, self.gpu, self.library)
            engine.configure_rtx(cache_path)
        return engine

    def _create_slot(
        self, engine: "_Engine", max_shape: _Shape, output_names: Sequence[str]
    ) -> "_ExecutionSlot":
        slot = _ExecutionSlot(self._device, self.library, output_names)
        self._resources.callback(slot.close)
        slot.allocate_resources(engine, max_shape)
        return slot


def _release_resources(device: Device, resources: ExitStack) -> None:
    """Destroy the TensorRT objects in reverse creation order, then free the memory they used."""
    try:
        with device.activate_context():
            resources.close()
    finally:
        device.close()


class _Engine:
    """A deserialized engine and its runtime.

    It holds the only references to these TensorRT objects, so `close` destroys them immediately.
    """

    def __init__(self, library: TensorRtLibrary) -> None:
        self._library = library
        self._runtime: Any = None
        self._engine: Any = None
        self._runtime_config: Any = None
        self._runtime_cache: Any = None
        self._runtime_cache_path = Path()

    def deserialize_plan(self, plan: bytes) -> bool:
        """Deserialize `plan`, and return whether that succeeded."""
        self._runtime = self._library.create_runtime()
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        return self._engine is not None

    def configure_rtx(self, runtime_cache_path: Path) -> None:
        """Enable TensorRT-RTX's built-in CUDA graphs, and load its cache of compiled kernels.

        TensorRT-RTX compiles specialized kernels at run time, as input shapes occur. A graph
        captured by `_ExecutionSlot` would keep using the slow initial kernels.
        """
        trt = self._library.trt
        self._runtime_cache_path = runtime_cache_path
        self._runtime_config = self._engine.create_runtime_config()
        self._runtime_config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self._runtime_cache = self._runtime_config.create_runtime_cache()
        with suppress(OSError):
            # TensorRT-RTX ignores an invalid cache.
            self._runtime_cache.deserialize(runtime_cache_path.read_bytes())
        self._runtime_config.set_runtime_cache(self._runtime_cache)
        self._library.logged_errors.clear()

    def get_input_shape_range(self) -> tuple[_Shape, _Shape]:
        """Return the minimum and maximum NHWC input shapes."""
        shape = tuple(self._engine.get_tensor_shape(INPUT_NAME))
        if -1 not in shape:
            return shape, shape
        min_shape, _, max_shape = self._engine.get_tensor_profile_shape(INPUT_NAME, 0)
        return tuple(min_shape), tuple(max_shape)

    def create_context(self) -> Any:
        """Return a new `IExecutionContext`, or None on failure."""
        if self._runtime_config is None:
            return self._engine.create_execution_context()
        return self._engine.create_execution_context(self._runtime_config)

    def close(self) -> None:
        if self._runtime_cache is not None:
            self._save_runtime_cache()
        # Each object must be destroyed before the one that created it.
        self._runtime_config = None
        self._runtime_cache = None
        self._engine = None
        self._runtime = None

    def _save_runtime_cache(self) -> None:
        serialized_cache = self._runtime_cache.serialize()
        if not serialized_cache:
            return
        with (
            suppress(OSError),
            write_atomically(self._runtime_cache_path, durable=True) as temporary_path,
        ):
            temporary_path.write_bytes(serialized_cache)


class _ExecutionSlot:
    """The stream, execution context and buffers for one in-flight batch."""

    def __init__(
        self, device: Device, library: TensorRtLibrary, output_names: Sequence[str]
    ) -> None:
        self._device = device
        self._library = library
        self._output_names = output_names
        self._stream = device.create_stream()
        self._context: Any = None
        self._last_input_shape: _Shape | None = None
        self._launch_graph: Callable[[], None] | None = None
        self._can_capture_graph = not library.is_rtx

    def allocate_resources(self, engine: _Engine, max_shape: _Shape) -> None:
        """Create the execution context, and bind buffers that fit an input of `max_shape`."""
        self._context = engine.create_context()
        self._require_success(self._context is not None, "create an execution context")
        self._set_input_shape(max_shape)
        self._input_buffer = self._device.allocate_buffer(math.prod(max_shape))
        self._output_buffers = [
            self._device.allocate_buffer(_count_float32_bytes(shape))
            for shape in self._output_shapes
        ]
        names = [INPUT_NAME, *self._output_names]
        buffers = [self._input_buffer, *self._output_buffers]
        for name, buffer in zip(names, buffers, strict=True):
            is_bound = self._context.set_tensor_address(name, buffer.device_address)
            self._require_success(is_bound, f"bind tensor {name}")

    def enqueue_batch(self, images: UInt8Array | Float32Array) -> None:
        """Enqueue the upload of `images`, the inference and the download of the outputs."""
        try:
            if images.shape != self._last_input_shape:
                self._set_input_shape(images.shape)
            elif self._can_capture_graph and self._launch_graph is None:
                # The first run of a shape does work that cannot be captured, so this is the second.
                self._capture_graph()
            pinned_images = self._input_buffer.host[: images.size].reshape(images.shape)
            np.copyto(pinned_images, images, casting="no")
            self._stream.enqueue_upload(self._input_buffer, images.size)
            self._stream.time_work(self._launch_graph or self._enqueue_inference)
            for buffer, shape in zip(self._output_buffers, self._output_shapes, strict=True):
                self._stream.enqueue_download(buffer, _count_float32_bytes(shape))
            self._last_input_shape = images.shape
        except BaseException:
            self._last_input_shape = None
            self._stream.synchronize()  # a pending upload can still be reading the input buffer
            raise

    def wait_for_outputs(self) -> tuple[list[Float32Array], float]:
        """Return copies of the batch's output tensors, and its GPU inference time in ms."""
        self._stream.synchronize()
        outputs = [
            buffer.host[: _count_float32_bytes(shape)].view(np.float32).reshape(shape).copy()
            for buffer, shape in zip(self._output_buffers, self._output_shapes, strict=True)
        ]
        return outputs, self._stream.get_elapsed_ms()

    def close(self) -> None:
        try:
            self._stream.synchronize()
        finally:
            self._context = None

    def _set_input_shape(self, shape: _Shape) -> None:
        self._launch_graph = None  # the graph captured the context's previous state
        is_accepted = self._context.set_input_shape(INPUT_NAME, shape)
        self._require_success(is_accepted, f"set input shape {shape}")
        self._output_shapes = [
            tuple(self._context.get_tensor_shape(name)) for name in self._output_names
        ]

    def _capture_graph(self) -> None:
        self._launch_graph = self._stream.capture_graph(self._try_enqueue_inference)
        if self._launch_graph is None:
            _LOGGER.debug("CUDA graph capture is unavailable; enqueuing inference directly")
            self._can_capture_graph = False

    def _try_enqueue_inference(self) -> bool:
        return bool(self._context.execute_async_v3(self._stream.handle))

    def _enqueue_inference(self) -> None:
        self._require_success(self._try_enqueue_inference(), "run inference")

    def _require_success(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise BackendUnavailableError(
                f"{self._library} failed to {action}: {self._library.pop_error_message()}."
            )


def _count_float32_bytes(shape: _Shape) -> int:
    return _FLOAT32_BYTES * math.prod(shape)
