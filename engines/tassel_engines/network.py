"""Parsing an ONNX file and building a serialized engine, on TensorRT 10, 11 or TensorRT-RTX.

The network is strongly typed: the tensor types in the ONNX file determine each layer's precision.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tassel_edge.backends.base import ShapeRange
from tassel_edge.backends.cuda.base import Gpu
from tassel_edge.backends.tensorrt.engine_cache import get_timing_cache_path
from tassel_edge.backends.tensorrt.library import TensorRtLibrary, format_log_message
from tassel_edge.errors import TasselError
from tassel_edge.io.files import write_atomically
from tassel_edge.model_metadata import INPUT_NAME
from tassel_edge.pip_commands import format_pip_command

# The input size that kernels are tuned for: roughly a 1080p frame, or one tile of a photo.
_OPTIMAL_SIZE_HW = 1024, 1024


class BuildError(TasselError):
    """An engine cannot be built, or fails its parity check."""


class ParsedNetwork:
    """An ONNX model parsed into a TensorRT network definition.

    Args:
        library: The TensorRT library to parse and build with.
        path: The ONNX file.

    Attributes:
        input_shape: The NHWC input shape, with -1 for each dynamic dimension.

    Raises:
        BuildError: The file cannot be parsed.
    """

    def __init__(self, library: TensorRtLibrary, path: Path) -> None:
        self._library = library
        self._path = path
        self._builder = library.create_builder()
        flags = 1 << int(library.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self._network = self._builder.create_network(flags)
        # The parser owns the weights, so it must outlive the build.
        self._parser = library.trt.OnnxParser(self._network, library.logger)
        if not self._parser.parse(path.read_bytes()):
            raise BuildError(
                f"{library} cannot parse this model: {self._format_parser_error()}.", path=path
            )
        self.input_shape: tuple[int, ...] = tuple(self._network.get_input(0).shape)

    def build_plan(
        self,
        network_name: str,
        shapes: ShapeRange,
        gpu: Gpu,
        workspace_mib: int,
        on_progress: Callable[[float], object],
    ) -> bytes:
        """Build the network, and return the serialized engine.

        Args:
            network_name: The name to store in the engine, which contains its metadata.
            shapes: The input shapes that the engine must accept.
            gpu: The target GPU.
            workspace_mib: The maximum scratch memory for any one layer.
            on_progress: Called with the completed fraction. An exception from it cancels the
                build and is re-raised.

        Raises:
            BuildError: The library does not support `gpu`, or the build failed.
        """
        library = self._library
        self._network.name = network_name
        config = self._builder.create_builder_config()
        config.set_memory_pool_limit(library.trt.MemoryPoolType.WORKSPACE, workspace_mib << 20)
        monitor = _create_progress_monitor(library.trt, on_progress)
        config.progress_monitor = monitor
        if -1 in self.input_shape:
            self._add_optimization_profile(config, shapes)

        timing_cache_path = get_timing_cache_path(gpu, library)
        timing_cache = None
        if library.is_rtx:  # it does not benchmark kernels, so it builds without a GPU
            self._set_rtx_compute_capability(config, gpu)
        else:
            timing_cache = _attach_timing_cache(config, timing_cache_path)

        library.logged_errors.clear()
        with _redirect_interrupt(monitor):
            plan = self._builder.build_serialized_network(self._network, config)
        if monitor.pending_exception is not None:
            raise monitor.pending_exception
        if plan is None:
            raise BuildError(
                f"{library} cannot build this model: {library.pop_error_message()}.",
                path=self._path,
            )
        if timing_cache is not None:
            _save_timing_cache(timing_cache, timing_cache_path)
        return bytes(plan)

    def _add_optimization_profile(self, config: Any, shapes: ShapeRange) -> None:
        shapes_nhwc = [(*shape, 3) for shape in shapes.to_optimization_profile(_OPTIMAL_SIZE_HW)]
        profile = self._builder.create_optimization_profile()
        profile.set_shape(INPUT_NAME, *shapes_nhwc)
        config.add_optimization_profile(profile)

    def _set_rtx_compute_capability(self, config: Any, gpu: Gpu) -> None:
        member_name = f"SM{gpu.capability.replace('.', '')}"
        capability = getattr(self._library.trt.ComputeCapability, member_name, None)
        config.num_compute_capabilities = 1
        if capability is None or not config.set_compute_capability(capability, 0):
            raise BuildError(
                f"{self._library} does not support {gpu}. Use TensorRT, which JetPack includes. "
                f"On other systems, run `{format_pip_command('install', 'tensorrt')}`."
            )

    def _format_parser_error(self) -> str:
        """Return the parser's first error, prefixed with its ONNX node if it has one."""
        if not self._parser.num_errors:
            return self._library.pop_error_message()
        error = self._parser.get_error(0)
        try:
            node_name = error.node_name()
            node_operator = error.node_operator()
            description = error.desc()
        except UnicodeDecodeError:
            return "a name in the graph is not valid UTF-8"
        if node_operator:
            description = f"node {node_name} ({node_operator}): {description}"
        return format_log_message(description)


def _attach_timing_cache(config: Any, path: Path) -> Any:
    """Attach the timing cache in `path` to `config`, or an empty one if TensorRT rejects that.

    Returns:
        The attached `ITimingCache`, or None if TensorRT rejects both.
    """
    saved_cache = path.read_bytes() if path.exists() else b""
    for serialized_cache in (saved_cache, b""):
        timing_cache = config.create_timing_cache(serialized_cache)
        if timing_cache is None:
            continue
        if config.set_timing_cache(timing_cache, ignore_mismatch=False):
            return timing_cache
    return None


def _save_timing_cache(timing_cache: Any, path: Path) -> None:
    with suppress(OSError), write_atomically(path, durable=True) as temporary_path:
        temporary_path.write_bytes(timing_cache.serialize())


@contextmanager
def _redirect_interrupt(monitor: Any) -> Iterator[None]:
    """Make SIGINT cancel the build through `monitor`.

    The default handler would raise `KeyboardInterrupt` in whichever callback runs next, and
    TensorRT discards exceptions from callbacks.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def cancel_build(*_: object) -> None:
        monitor.pending_exception = KeyboardInterrupt()

    signal.signal(signal.SIGINT, cancel_build)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _create_progress_monitor(trt: Any, on_progress: Callable[[float], object]) -> Any:
    class ProgressMonitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Converts nested build phases to one fraction. A phase spans one step of its parent."""

        def __init__(self) -> None:
            super().__init__()
            # Stored for the caller to raise, because it cannot propagate through TensorRT.
            self.pending_exception: BaseException | None = None
            self._phases: dict[str, tuple[float, float]] = {}  # name: (start, step size)
            self._progress = 0.0

        def phase_start(self, name: str, parent_name: str | None, step_count: int) -> None:
            _, phase_size = self._phases.get(parent_name or "", (0, 1 - self._progress))
            self._phases[name] = self._progress, phase_size / max(1, step_count)

        def step_complete(self, name: str, step: int) -> bool:
            try:
                start, step_size = self._phases.get(name, (0, 0))
                self._progress = min(1, max(self._progress, start + (step + 1) * step_size))
                on_progress(self._progress)
            except BaseException as error:
                self.pending_exception = error
            return self.pending_exception is None  # False cancels the build

        def phase_finish(self, name: str) -> None:
            self._phases.pop(name, None)

    return ProgressMonitor()
