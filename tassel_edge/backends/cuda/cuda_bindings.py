"""The CUDA protocols on NVIDIA's cuda-bindings, using the shared primary context."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver

from tassel_edge.backends.cuda.base import Buffer, Device, Gpu, NoGpuError, Stream
from tassel_edge.errors import BackendUnavailableError

_MAX_DEVICE_NAME_BYTES = 256


def find_gpu() -> Gpu:
    """Return the first visible GPU, without creating a context."""
    device = _get_first_device()
    padded_name = _call_driver(driver.cuDeviceGetName, _MAX_DEVICE_NAME_BYTES, device)
    major, minor = (
        _call_driver(driver.cuDeviceGetAttribute, attribute, device)
        for attribute in (
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    return Gpu(padded_name.partition(b"\0")[0].decode(), f"{major}.{minor}")


def open_device() -> Device:
    """Return a `Device` that retains the primary context of the first visible GPU."""
    return _Device(_get_first_device())


def _call_driver(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Call a binding that returns `(status, *results)`, check the status and return any result."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise BackendUnavailableError(f"CUDA call {function.__name__} failed with {status.name}.")
    return results[0] if results else None


def _get_first_device() -> Any:
    try:
        _call_driver(driver.cuInit, 0)
        return _call_driver(driver.cuDeviceGet, 0)
    except RuntimeError as error:  # libcuda is missing
        raise NoGpuError("No NVIDIA driver is installed.") from error
    except BackendUnavailableError as error:
        raise NoGpuError(f"No NVIDIA GPU is usable: {error}") from error


class _Device:
    def __init__(self, device: Any) -> None:
        self._device = device
        # A failure to free a resource is unrecoverable, so the callbacks' statuses are ignored.
        self._resources = ExitStack()
        self._context = _call_driver(driver.cuDevicePrimaryCtxRetain, device)

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        _call_driver(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def allocate_buffer(self, byte_count: int) -> Buffer:
        host_address = _call_driver(driver.cuMemHostAlloc, byte_count, 0)
        self._resources.callback(driver.cuMemFreeHost, host_address)
        device_address = _call_driver(driver.cuMemAlloc, byte_count)
        self._resources.callback(driver.cuMemFree, device_address)
        host = np.ctypeslib.as_array((ctypes.c_uint8 * byte_count).from_address(host_address))
        return Buffer(host, int(device_address))

    def create_stream(self) -> Stream:
        return _Stream(self._resources)

    def close(self) -> None:
        try:
            with self.activate_context():
                self._resources.close()
        finally:
            driver.cuDevicePrimaryCtxRelease(self._device)


class _Stream:
    def __init__(self, resources: ExitStack) -> None:
        # A blocking stream synchronizes with the default stream, so the calling application's
        # use of that stream would invalidate a graph capture.
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._stream = _call_driver(driver.cuStreamCreate, flags)
        resources.callback(driver.cuStreamDestroy, self._stream)
        self.handle = int(self._stream)
        self._start_event = _create_event(resources)
        self._end_event = _create_event(resources)
        self._graph_resources = resources.enter_context(ExitStack())

    def enqueue_upload(self, buffer: Buffer, byte_count: int) -> None:
        host_address = buffer.host.ctypes.data
        _call_driver(
            driver.cuMemcpyHtoDAsync, buffer.device_address, host_address, byte_count, self._stream
        )

    def enqueue_download(self, buffer: Buffer, byte_count: int) -> None:
        host_address = buffer.host.ctypes.data
        _call_driver(
            driver.cuMemcpyDtoHAsync, host_address, buffer.device_address, byte_count, self._stream
        )

    def time_work(self, enqueue_work: Callable[[], object]) -> None:
        _call_driver(driver.cuEventRecord, self._start_event, self._stream)
        enqueue_work()
        _call_driver(driver.cuEventRecord, self._end_event, self._stream)

    def get_elapsed_ms(self) -> float:
        return float(_call_driver(driver.cuEventElapsedTime, self._start_event, self._end_event))

    def capture_graph(self, enqueue_work: Callable[[], bool]) -> Callable[[], None] | None:
        self._graph_resources.close()
        # The global mode would prohibit allocations on other threads during the capture.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _call_driver(driver.cuStreamBeginCapture, self._stream, mode)
        try:
            is_enqueued = enqueue_work()
        finally:
            status, graph = driver.cuStreamEndCapture(self._stream)
        if status != driver.CUresult.CUDA_SUCCESS:
            return None
        self._graph_resources.callback(driver.cuGraphDestroy, graph)
        if not is_enqueued:
            return None
        executable_graph = _call_driver(driver.cuGraphInstantiate, graph, 0)
        self._graph_resources.callback(driver.cuGraphExecDestroy, executable_graph)
        return lambda: _call_driver(driver.cuGraphLaunch, executable_graph, self._stream)

    def synchronize(self) -> None:
        _call_driver(driver.cuStreamSynchronize, self._stream)


def _create_event(resources: ExitStack) -> Any:
    event = _call_driver(driver.cuEventCreate, 0)
    resources.callback(driver.cuEventDestroy, event)
    return event
