"""Importing TensorRT or TensorRT-RTX. They have the same API, but incompatible engines."""

import functools
import importlib
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tassel_edge.errors import BackendUnavailableError
from tassel_edge.pip_commands import format_install_extra_command, format_pip_command

LibraryName = Literal["tensorrt", "tensorrt_rtx"]
DISPLAY_NAMES: dict[LibraryName, str] = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
_MIN_TENSORRT_MAJOR_VERSION = 10
_MAX_LOGGED_ERRORS = 16
# CUDA error 35 is cudaErrorInsufficientDriver.
_DRIVER_ERROR_PATTERN = re.compile(r"error:? 35\b|driver version is insufficient", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class TensorRtLibrary:
    """An imported TensorRT module and its logger.

    Attributes:
        name: The module name.
        trt: The module.
        logger: The `ILogger`, which must outlive every object that is created with it.
        logged_errors: The most recent error messages that `logger` received.
    """

    name: LibraryName
    trt: Any
    logger: Any
    logged_errors: deque[str]

    @property
    def version(self) -> str:
        """The module's version string."""
        return str(self.trt.__version__)

    @property
    def is_rtx(self) -> bool:
        """Whether the module is TensorRT-RTX."""
        return self.name == "tensorrt_rtx"

    def __str__(self) -> str:
        return f"{DISPLAY_NAMES[self.name]} {self.version}"

    def create_builder(self) -> Any:
        """Return a new `Builder`, or raise `BackendUnavailableError`."""
        return self._create_with_logger(self.trt.Builder)

    def create_runtime(self) -> Any:
        """Return a new `Runtime`, or raise `BackendUnavailableError`."""
        return self._create_with_logger(self.trt.Runtime)

    def check_driver_errors(self) -> None:
        """Raise `BackendUnavailableError` if a failed call logged a driver version error."""
        if any(_is_driver_error(message) for message in tuple(self.logged_errors)):
            raise BackendUnavailableError(
                f"The NVIDIA driver is too old for {self}. Update it: CUDA 13 requires driver "
                "version 580 or later."
            )

    def pop_error_message(self) -> str:
        """Clear the logged errors, and return the one that explains the last failure.

        TensorRT calls report a failure by returning None or False, and only log its cause.
        """
        messages = [self.logged_errors.popleft() for _ in range(len(self.logged_errors))]
        # Driver errors rank last, because TensorRT-RTX logs them even in a successful build.
        message = min(messages, key=_is_driver_error, default="")
        return format_log_message(message) or "no error was logged"

    def _create_with_logger(self, constructor: Callable[[Any], Any]) -> Any:
        self.logged_errors.clear()
        try:
            return constructor(self.logger)
        except TypeError as error:  # raised by the bindings if the C++ factory returns null
            self.check_driver_errors()
            raise BackendUnavailableError(
                f"{self} failed to initialize: {self.pop_error_message()}."
            ) from error


def format_log_message(message: str) -> str:
    """Return a TensorRT log message as one line without a trailing period."""
    return " ".join(message.split()).rstrip(".")


def _is_driver_error(message: str) -> bool:
    return _DRIVER_ERROR_PATTERN.search(message) is not None


@functools.cache
def load_library(name: LibraryName) -> TensorRtLibrary:
    """Import TensorRT or TensorRT-RTX, and create its logger. The result is cached.

    Args:
        name: The module to import.

    Raises:
        BackendUnavailableError: The module cannot be imported, or its version is unsupported.
    """
    try:
        trt: Any = importlib.import_module(name)
    except ImportError as error:
        if name == "tensorrt_rtx":
            install_command = format_install_extra_command("gpu")
        else:
            install_command = format_pip_command("install", name)
        raise BackendUnavailableError(
            f"{DISPLAY_NAMES[name]} cannot be imported ({error}): run `{install_command}`."
        ) from error
    if name == "tensorrt" and int(trt.__version__.split(".")[0]) < _MIN_TENSORRT_MAJOR_VERSION:
        raise BackendUnavailableError(
            f"TensorRT {trt.__version__} is not supported: install version "
            f"{_MIN_TENSORRT_MAJOR_VERSION} or later."
        )
    logged_errors: deque[str] = deque(maxlen=_MAX_LOGGED_ERRORS)

    class ErrorLogger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                logged_errors.append(message)

    return TensorRtLibrary(name, trt, ErrorLogger(), logged_errors)
