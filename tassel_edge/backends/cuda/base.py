"""The subset of the CUDA driver API that the TensorRT backend uses, as protocols."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, cast

from tassel_edge.array_types import UInt8Array
from tassel_edge.errors import BackendUnavailableError
from tassel_edge.pip_commands import format_install_extra_command

CudaLibrary = Literal["cuda_bindings", "pycuda"]
_PACKAGE_EXTRAS: dict[CudaLibrary, str] = {"cuda_bindings": "gpu", "pycuda": "pycuda"}


class NoGpuError(BackendUnavailableError):
    """No NVIDIA GPU is usable: the hardware, the driver or the Python bindings are missing."""


@dataclass(frozen=True, slots=True)
class Gpu:
    """An NVIDIA GPU model.

    Attributes:
        name: The device name, such as "GeForce RTX 3090".
        capability: The compute capability, such as "8.6".
    """

    name: str
    capability: str

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability})"


class Buffer(NamedTuple):
    """A pinned host allocation and a device allocation of the same size.

    Attributes:
        host: The pinned host memory, as bytes.
        device_address: The pointer to the device memory.
    """

    host: UInt8Array
    device_address: int


class Stream(Protocol):
    """A CUDA stream. Enqueued work is complete only after `synchronize` returns.

    Attributes:
        handle: The CUstream pointer, which TensorRT takes.
    """

    handle: int

    def enqueue_upload(self, buffer: Buffer, byte_count: int) -> None:
        """Enqueue a host-to-device copy of the first `byte_count` bytes of `buffer`."""

    def enqueue_download(self, buffer: Buffer, byte_count: int) -> None:
        """Enqueue a device-to-host copy of the first `byte_count` bytes of `buffer`."""

    def time_work(self, enqueue_work: Callable[[], object]) -> None:
        """Call `enqueue_work` between the recording of two timing events."""

    def get_elapsed_ms(self) -> float:
        """Return the GPU time of the last `time_work` call. Call `synchronize` first."""

    def capture_graph(self, enqueue_work: Callable[[], bool]) -> Callable[[], None] | None:
        """Capture work as a CUDA graph without running it, and destroy any previous graph.

        Args:
            enqueue_work: Enqueues the work on this stream, and returns whether it succeeded.

        Returns:
            A function that launches the graph, or None if capture failed or is unsupported.
        """

    def synchronize(self) -> None:
        """Block until all enqueued work is complete."""


class Device(Protocol):
    """A CUDA context that owns the buffers and streams created from it.

    Create and use those only inside `activate_context`.
    """

    def activate_context(self) -> AbstractContextManager[None]:
        """Make the context current on the calling thread, and restore the previous one on exit."""

    def allocate_buffer(self, byte_count: int) -> Buffer:
        """Allocate `byte_count` bytes of both pinned host memory and device memory."""

    def create_stream(self) -> Stream:
        """Create a non-blocking stream."""

    def close(self) -> None:
        """Free all buffers and streams."""


class CudaModule(Protocol):
    """A module that implements `Device` and `Stream` on one `CudaLibrary`."""

    def find_gpu(self) -> Gpu:
        """Return the GPU that `open_device` would use, without creating a context."""

    def open_device(self) -> Device:
        """Return a `Device` for that GPU."""


def load_cuda(library: CudaLibrary = "cuda_bindings") -> CudaModule:
    """Import the implementation of the CUDA protocols for `library`.

    Args:
        library: The Python bindings to use.

    Raises:
        NoGpuError: The bindings cannot be imported.
    """
    try:
        return cast(CudaModule, importlib.import_module(f"{__package__}.{library}"))
    except ImportError as error:
        install_command = format_install_extra_command(_PACKAGE_EXTRAS[library])
        raise NoGpuError(
            f"{library} cannot be imported ({error}): run `{install_command}`."
        ) from error
