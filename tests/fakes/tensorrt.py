"""A fake TensorRT module, backed by a `FakeGpu`.

The real TensorRT-RTX parses and builds. ONNX Runtime runs the ONNX model behind each plan.
"""

import functools
import math
from types import SimpleNamespace

import numpy as np

from tassel_edge.backends.onnxruntime import open_session
from tassel_edge.model_metadata import INPUT_NAME

_LOGGERS = []  # kept alive, because the real library keeps using the first logger it receives
# Builds are slow, so all tests share the plans.
_PLAN_CACHE = {}  # (ONNX bytes, network name, profile shapes): plan
_PLAN_SOURCES = {}  # plan: (ONNX bytes, profile shapes)


def create_tensorrt_module(gpu, real_rtx, version=None):
    """Return a fake `tensorrt` module of `version`, or `tensorrt_rtx` if `version` is None."""
    is_rtx = version is None
    build_inputs = {}

    class OnnxParser(real_rtx.OnnxParser):
        def parse(self, model):
            build_inputs["model"] = model
            return super().parse(model)

    class Builder(real_rtx.Builder):
        def __init__(self, logger):
            _LOGGERS.append(logger)
            super().__init__(logger)

        def create_optimization_profile(self):
            build_inputs["profile"] = super().create_optimization_profile()
            return build_inputs["profile"]

        def build_serialized_network(self, network, config):
            if not is_rtx:  # TensorRT targets the local GPU implicitly
                config.num_compute_capabilities = 1
                config.set_compute_capability(real_rtx.ComputeCapability.SM86, 0)
            profile = build_inputs.pop("profile", None)
            profile_shapes = profile and tuple(map(tuple, profile.get_shape(INPUT_NAME)))
            key = build_inputs["model"], network.name, profile_shapes
            if key not in _PLAN_CACHE:
                _PLAN_CACHE[key] = bytes(super().build_serialized_network(network, config))
                _PLAN_SOURCES[_PLAN_CACHE[key]] = build_inputs["model"], profile_shapes
            return _PLAN_CACHE[key]

    class Runtime:
        def __init__(self, logger):
            self._log_error = functools.partial(logger.log, real_rtx.ILogger.Severity.ERROR)
            self._handle = gpu.create_resource("runtime")

        def deserialize_cuda_engine(self, plan):
            if plan not in _PLAN_SOURCES:
                self._log_error("Serialization assertion failed.")
                return None
            return _FakeEngine(gpu, self._log_error, *_PLAN_SOURCES[plan], is_rtx=is_rtx)

        def __del__(self):
            gpu.check_invariant(
                not gpu.list_resources("engine"), "a runtime was destroyed before its engine"
            )
            gpu.destroy_resource("runtime", self._handle)

    real_names = ["ILogger", "IProgressMonitor", "MemoryPoolType", "NetworkDefinitionCreationFlag"]
    if is_rtx:
        real_names += ["ComputeCapability", "CudaGraphStrategy"]
    return SimpleNamespace(
        **{name: getattr(real_rtx, name) for name in real_names},
        __version__=version or real_rtx.__version__,
        Builder=Builder,
        OnnxParser=OnnxParser,
        Runtime=Runtime,
    )


@functools.cache
def _open_cached_session(model):
    return open_session(model, 1, has_8_bit_weights=True)


class _FakeEngine:
    def __init__(self, gpu, log_error, model, profile_shapes, *, is_rtx):
        self._gpu = gpu
        self._log_error = log_error
        self._profile_shapes = profile_shapes
        self._is_rtx = is_rtx
        self._session = _open_cached_session(model)
        self._input_shape = tuple(
            dimension if isinstance(dimension, int) else -1
            for dimension in self._session.get_inputs()[0].shape
        )
        self._handle = gpu.create_resource("engine")

    def get_tensor_shape(self, name):
        return {INPUT_NAME: self._input_shape}[name]

    def get_tensor_profile_shape(self, name, profile_index):
        return {(INPUT_NAME, 0): self._profile_shapes}[name, profile_index]

    def create_runtime_config(self):
        self._gpu.check_invariant(self._is_rtx, "TensorRT 10.3 has no runtime config")
        return _FakeRuntimeConfig()

    def create_execution_context(self, config=None):
        if self._is_rtx:
            self._gpu.check_invariant(config.cuda_graph_strategy, "CUDA graphs are disabled")
        profile_shapes = self._profile_shapes or [self._input_shape] * 3
        return _FakeExecutionContext(
            self._gpu, self._log_error, self._session, profile_shapes, is_rtx=self._is_rtx
        )

    def __del__(self):
        self._gpu.check_invariant(
            not self._gpu.list_resources("execution context"),
            "an engine was destroyed before its execution contexts",
        )
        self._gpu.destroy_resource("engine", self._handle)


class _FakeRuntimeConfig:
    __slots__ = ("cuda_graph_strategy",)

    def create_runtime_cache(self):
        return SimpleNamespace(serialize=lambda: b"kernels", deserialize=b"kernels".__eq__)

    def set_runtime_cache(self, cache):
        return True


class _FakeExecutionContext:
    def __init__(self, gpu, log_error, session, profile_shapes, *, is_rtx):
        self._gpu = gpu
        self._log_error = log_error
        self._session = session
        self._min_shape, _, self._max_shape = profile_shapes
        self._is_rtx = is_rtx
        self._channel_counts = {output.name: output.shape[1] for output in session.get_outputs()}
        self._addresses = {}
        self._input_shape = None
        self._has_run_shape = False
        # A separate object, so that enqueued work holds no reference to this context.
        self._state = SimpleNamespace(revision=0)
        self._handle = gpu.create_resource("execution context")

    def set_input_shape(self, name, shape):
        self._increment_revision()
        is_in_profile = all(
            minimum <= dimension <= maximum
            for minimum, dimension, maximum in zip(
                self._min_shape, shape, self._max_shape, strict=True
            )
        )
        if name != INPUT_NAME or not is_in_profile or shape in self._gpu.rejected_shapes:
            self._log_error("Set dimensions do not satisfy any optimization profiles.")
            return False
        self._input_shape = shape
        self._has_run_shape = False
        return True

    def get_tensor_shape(self, name):
        batch_size, height, width, _ = self._input_shape
        stride = int(name.removeprefix("stride"))
        return batch_size, self._channel_counts[name], height // stride, width // stride

    def set_tensor_address(self, name, address):
        self._increment_revision()
        self._gpu.get_resource("device memory", address)
        self._addresses[name] = address
        return name in {INPUT_NAME, *self._channel_counts}

    def execute_async_v3(self, stream_handle):
        gpu = self._gpu
        stream = gpu.get_resource("stream", stream_handle)
        if stream.captured_work is not None:
            gpu.check_invariant(not self._is_rtx, "RTX captures only with REQUIRE_USER_ALLOCATION")
            gpu.check_invariant(self._has_run_shape, "a shape was captured before its first run")
            stream.is_capture_invalidated = not gpu.can_capture_graphs
            if stream.is_capture_invalidated:
                return False
        if gpu.pending_failure_count:
            gpu.pending_failure_count -= 1
            self._log_error("Cuda Runtime (out of memory)")
            return False
        gpu.enqueue_work(stream_handle, self._create_inference_work())
        self._has_run_shape = True
        return True

    def _create_inference_work(self):
        gpu = self._gpu
        session = self._session
        state = self._state
        enqueued_revision = state.revision
        images = self._get_tensor(INPUT_NAME, self._input_shape, np.uint8)
        output_tensors = [
            self._get_tensor(name, self.get_tensor_shape(name), np.float32)
            for name in self._channel_counts
        ]

        def run_inference():
            gpu.check_invariant(
                state.revision == enqueued_revision, "a context was modified with work pending"
            )
            gpu.inference_count += 1
            outputs = session.run(None, {INPUT_NAME: images})
            for tensor, output in zip(output_tensors, outputs, strict=True):
                tensor[:] = gpu.transform_output(output)

        return run_inference

    def _get_tensor(self, name, shape, dtype):
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        memory = self._gpu.get_memory("device memory", self._addresses[name], byte_count)
        return memory.view(dtype).reshape(shape)

    def _increment_revision(self):
        self._gpu.check_context()
        self._state.revision += 1

    def __del__(self):
        self._increment_revision()
        self._gpu.destroy_resource("execution context", self._handle)
