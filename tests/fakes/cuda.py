"""Fakes of the `cuda.bindings.driver` and `pycuda.driver` modules, backed by a `FakeGpu`."""

import enum
from functools import partial
from types import SimpleNamespace

import numpy as np

from fakes.gpu import PRIMARY_CONTEXT, FakeStream

CUresult = enum.Enum("CUresult", "CUDA_SUCCESS CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")
STREAM_NON_BLOCKING = 1
CAPTURE_MODE_THREAD_LOCAL = 1


def _create_stream(gpu, flags):
    gpu.check_invariant(flags == STREAM_NON_BLOCKING, "streams must be non-blocking")
    return gpu.create_resource("stream", FakeStream())


def create_cuda_bindings_driver(gpu):
    def retain_context(device):
        gpu.context_retain_count += 1
        return PRIMARY_CONTEXT

    def release_context(device):
        gpu.context_retain_count -= 1
        gpu.check_invariant(not gpu.resources, "a context was released before its resources")

    def begin_capture(stream_handle, mode):
        gpu.check_invariant(mode == CAPTURE_MODE_THREAD_LOCAL, "captures must be thread-local")
        stream = gpu.get_resource("stream", stream_handle)
        stream.captured_work = []
        stream.is_capture_invalidated = False

    def end_capture(stream_handle):
        stream = gpu.get_resource("stream", stream_handle)
        captured_work = stream.captured_work
        stream.captured_work = None
        if stream.is_capture_invalidated:
            return CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None
        return CUresult.CUDA_SUCCESS, gpu.create_resource("graph", captured_work)

    def instantiate_graph(graph_handle, flags):
        return gpu.create_resource("executable graph", gpu.get_resource("graph", graph_handle))

    def launch_graph(graph_handle, stream_handle):
        gpu.graph_launch_count += 1
        for work in gpu.get_resource("executable graph", graph_handle):
            gpu.enqueue_work(stream_handle, work)

    functions = {
        "cuInit": lambda flags: None,
        "cuDeviceGet": lambda ordinal: ordinal,
        "cuDeviceGetName": lambda size, device: gpu.name.encode().ljust(size, b"\0"),
        "cuDeviceGetAttribute": lambda index, device: gpu.capability[index],
        "cuDevicePrimaryCtxRetain": retain_context,
        "cuDevicePrimaryCtxRelease": release_context,
        "cuCtxPushCurrent": lambda context: gpu.context_stack.append(context),
        "cuCtxPopCurrent": lambda: gpu.context_stack.pop(),
        "cuMemHostAlloc": lambda size, flags: gpu.allocate_memory("pinned memory", size),
        "cuMemAlloc": partial(gpu.allocate_memory, "device memory"),
        "cuMemFreeHost": partial(gpu.destroy_resource, "pinned memory"),
        "cuMemFree": partial(gpu.destroy_resource, "device memory"),
        "cuMemcpyHtoDAsync": gpu.enqueue_upload,
        "cuMemcpyDtoHAsync": gpu.enqueue_download,
        "cuStreamCreate": partial(_create_stream, gpu),
        "cuStreamSynchronize": gpu.synchronize_stream,
        "cuStreamDestroy": partial(gpu.destroy_resource, "stream"),
        "cuEventCreate": lambda flags: gpu.create_resource("event", []),
        "cuEventRecord": gpu.record_event,
        "cuEventElapsedTime": gpu.get_elapsed_ms,
        "cuEventDestroy": partial(gpu.destroy_resource, "event"),
        "cuStreamBeginCapture": begin_capture,
        "cuGraphInstantiate": instantiate_graph,
        "cuGraphLaunch": launch_graph,
        "cuGraphDestroy": partial(gpu.destroy_resource, "graph"),
        "cuGraphExecDestroy": partial(gpu.destroy_resource, "executable graph"),
    }

    def add_success_status(function):
        return lambda *arguments: (CUresult.CUDA_SUCCESS, function(*arguments))

    return SimpleNamespace(
        **{name: add_success_status(function) for name, function in functions.items()},
        cuStreamEndCapture=end_capture,
        CUresult=CUresult,
        CUstream_flags=SimpleNamespace(CU_STREAM_NON_BLOCKING=STREAM_NON_BLOCKING),
        CUstreamCaptureMode=SimpleNamespace(
            CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=CAPTURE_MODE_THREAD_LOCAL
        ),
        CUdevice_attribute=SimpleNamespace(
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=0,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=1,
        ),
    )


def create_pycuda_driver(gpu):
    class Context:
        def __init__(self, handle):
            self._handle = handle

        def push(self):
            gpu.context_stack.append(self._handle)

        @staticmethod
        def pop():
            gpu.context_stack.pop()

        @staticmethod
        def get_current():
            return Context(gpu.context_stack[-1]) if gpu.context_stack else None

        @staticmethod
        def get_device():
            return device

    device = SimpleNamespace(
        name=lambda: gpu.name,
        compute_capability=lambda: gpu.capability,
        retain_primary_context=lambda: Context(PRIMARY_CONTEXT),
    )

    class Stream:
        def __init__(self, flags):
            self.handle = _create_stream(gpu, flags)

        def synchronize(self):
            gpu.synchronize_stream(self.handle)

        def __del__(self):
            gpu.destroy_resource("stream", self.handle)

    class Event:
        def __init__(self):
            self.handle = gpu.create_resource("event", [])

        def record(self, stream):
            gpu.record_event(self.handle, stream.handle)

        def time_since(self, start_event):
            return gpu.get_elapsed_ms(start_event.handle, self.handle)

        def __del__(self):
            gpu.destroy_resource("event", self.handle)

    class Allocation:
        def __init__(self, byte_count, memory_type="device memory"):
            self._memory_type = memory_type
            self._address = gpu.allocate_memory(memory_type, byte_count)
            self._memory = gpu.get_resource(memory_type, self._address)
            self.__array_interface__ = self._memory.__array_interface__

        def __int__(self):
            return self._address

        def free(self):
            gpu.destroy_resource(self._memory_type, self._address)

    return SimpleNamespace(
        init=lambda: None,
        Error=type("Error", (Exception,), {}),
        Context=Context,
        Device=lambda ordinal: device,
        Stream=Stream,
        Event=Event,
        mem_alloc=Allocation,
        pagelocked_empty=lambda size, dtype: np.asarray(Allocation(size, "pinned memory"), dtype),
        memcpy_htod_async=lambda address, host, stream: gpu.enqueue_upload(
            address, host.ctypes.data, host.nbytes, stream.handle
        ),
        memcpy_dtoh_async=lambda host, address, stream: gpu.enqueue_download(
            host.ctypes.data, address, host.nbytes, stream.handle
        ),
    )
