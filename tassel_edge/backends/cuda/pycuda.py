"""The CUDA protocols on PyCUDA, using the calling application's current context if it has one."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from pycuda import driver

from tassel_edge.backends.cuda.base import Buffer, Device, Gpu, NoGpuError, Stream
from tassel_edge.errors import BackendUnavailableError

_CU_STREAM_NON_BLOCKING = 1  # PyCUDA does not define this constant


def find_gpu() -> Gpu:
    """Return the current context's GPU, or else the first visible GPU."""
    device = _initialize_device()
    major, minor = device.compute_capability()
    return Gpu(device.name(), f"{major}.{minor}")


def open_device() -> Device:
    """Return a `Device` on the current context, or else on the first GPU's primary context."""
    _initialize_device()
    return _Device(driver.Context.get_current() or _retain_primary_context())


def _initialize_device() -> Any:
    """Initialize the driver, and return the current context's device or else device 0."""
    try:
        driver.init()
        return driver.Context.get_device() if driver.Context.get_current() else driver.Device(0)
    except driver.Error as error:
        raise NoGpuError(f"No NVIDIA GPU is usable: {error}.") from error


@functools.cache
def _retain_primary_context() -> Any:
    """Return the primary context of device 0, which is cached until the process exits.

    On garbage collection, PyCUDA would detach it like a context that it owns, and leave it pushed.
    """
    return driver.Device(0).retain_primary_context()


class _Device:
    def __init__(self, context: Any) -> None:
        self._context = context
        self._resources = ExitStack()

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        self._context.push()
        try:
            yield
        except driver.Error as error:
            raise BackendUnavailableError(f"CUDA call {error}.") from error
        finally:
            driver.Context.pop()

    def allocate_buffer(self, byte_count: int) -> Buffer:
        host = driver.pagelocked_empty(byte_count, np.uint8)
        self._resources.callback(host.base.free)
        device_allocation = driver.mem_alloc(byte_count)
        self._resources.callback(device_allocation.free)
        return Buffer(host, int(device_allocation))

    def create_stream(self) -> Stream:
        stream = _Stream()
        self._resources.callback(stream.close)
        return stream

    def close(self) -> None:
        """Free all buffers and streams, but not the context, which other code can be using."""
        with self.activate_context():
            self._resources.close()


class _Stream:
    def __init__(self) -> None:
        self._stream = driver.Stream(_CU_STREAM_NON_BLOCKING)
        self._start_event = driver.Event()
        self._end_event = driver.Event()
        self.handle: int = self._stream.handle

    def enqueue_upload(self, buffer: Buffer, byte_count: int) -> None:
        driver.memcpy_htod_async(buffer.device_address, buffer.host[:byte_count], self._stream)

    def enqueue_download(self, buffer: Buffer, byte_count: int) -> None:
        driver.memcpy_dtoh_async(buffer.host[:byte_count], buffer.device_address, self._stream)

    def time_work(self, enqueue_work: Callable[[], object]) -> None:
        self._start_event.record(self._stream)
        enqueue_work()
        self._end_event.record(self._stream)

    def get_elapsed_ms(self) -> float:
        return float(self._end_event.time_since(self._start_event))

    def capture_graph(self, enqueue_work: Callable[[], bool]) -> None:
        """Return None, because PyCUDA does not support CUDA graphs."""

    def synchronize(self) -> None:
        self._stream.synchronize()

    def close(self) -> None:
        """Destroy the stream and events by deleting them. Their context must be current."""
        del self._stream, self._start_event, self._end_event
