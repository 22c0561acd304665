"""The options, error handling, logging and exit codes that all commands share."""

import functools
import inspect
import io
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated, Any, NoReturn

import cv2
import typer
from typer import Option

from tassel_edge import Detector
from tassel_edge.backends.registry import BACKENDS
from tassel_edge.detector_config import DetectorConfig
from tassel_edge.errors import SettingError, TasselError
from tassel_edge.formatting import escape_unprintable
from tassel_edge.pip_commands import format_install_extra_command

Command = Callable[..., None]

_EXIT_FAILURE = 1
_EXIT_USAGE_ERROR = 2
_LOGGER_NAMES = ("tassel_edge", "tassel_export", "tassel_engines")

ModelOption = Annotated[
    str | None,
    Option(
        help="Name of a bundled model, or path of an ONNX model or TensorRT engine. Default: swift."
    ),
]
BackendOption = Annotated[
    str,
    Option(help=f"Inference backend: {', '.join(BACKENDS)}, or auto for the fastest available."),
]
ThresholdOption = Annotated[
    float | None,
    Option(help="Minimum confidence score, above 0 and at most 1. Default: the model's threshold."),
]
TasselPxOption = Annotated[
    float | None,
    Option(help="Tassel size in the source image, in pixels. Default: estimated from the image."),
]
WindowPxOption = Annotated[
    int | None,
    Option(
        help="Tile size for an Ultralytics model, in pixels. "
        "Default: no tiling; the image is resized to the model's input size."
    ),
]
ThreadsOption = Annotated[
    int | None, Option(help="Number of CPU threads for inference. Default: all available cores.")
]
JsonOption = Annotated[bool, Option("--json", help="Print the results as JSON.")]
_VerboseOption = Annotated[bool, Option("--verbose", help="Print debug log records to stderr.")]
_DETECTOR_OPTIONS = {
    "model": ModelOption,
    "backend": BackendOption,
    "threshold": ThresholdOption,
    "tassel_px": TasselPxOption,
    "window_px": WindowPxOption,
    "threads": ThreadsOption,
}


def create_app(function: Command, example: str, **context_settings: Any) -> typer.Typer:
    """Return a Typer application with one command, as described for `create_app_group`.

    Args:
        function: The command function.
        example: The command line that `--help` shows.
        context_settings: Arguments for Typer's context, such as `allow_extra_args`.
    """
    return create_app_group(None, {function: example}, **context_settings)


def create_app_group(
    summary: str | None,
    examples: Mapping[Command, str],
    *,
    names: Mapping[Command, str] | None = None,
    **context_settings: Any,
) -> typer.Typer:
    """Return a Typer application with a command for each function in `examples`.

    Each command gets a `--verbose` flag, and reports a `TasselError` or `OSError` as one line on
    stderr. A `detector_config` parameter becomes one option for each field of `DetectorConfig`.

    Args:
        summary: The help text of the group.
        examples: For each command function, the command line that `--help` shows.
        names: The subcommand name for each function. The default is the function's name.
        context_settings: Arguments for Typer's context, such as `allow_extra_args`.
    """
    app = typer.Typer(
        help=summary,
        epilog=_format_epilog(*examples.values()),
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for function, example in examples.items():
        register_command = app.command(
            name=names[function] if names else None,
            epilog=_format_epilog(example),
            context_settings=context_settings,
        )
        register_command(_add_verbose_option(_handle_errors(_expand_detector_options(function))))
    return app


def open_detector(config: DetectorConfig) -> Detector:
    """Create a detector from `config`, and print its initialization warnings to stderr."""
    detector = Detector.from_config(config)
    for warning in detector.warnings:
        print_stderr(f"warning: {warning}")
    return detector


def print_stderr(message: object) -> None:
    """Print `message` to stderr as one escaped line. Commands reserve stdout for results."""
    print(escape_unprintable(message), file=sys.stderr, flush=True)


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert `ModuleNotFoundError` to a `TasselError` with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise TasselError(
            f"{error.name} is not installed: run `{format_install_extra_command(extra)}`."
        ) from error


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[float], None]]:
    """Yield a callback that sets a progress bar to a fraction from 0 to 1.

    The bar is labeled with `title`, and is displayed only if stderr is a terminal.
    """
    from rich.console import Console
    from rich.progress import Progress

    with Progress(
        console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as progress:
        task_id = progress.add_task(title, total=1)
        yield lambda fraction: progress.update(task_id, completed=fraction)


def parse_size(text: str) -> tuple[int, int]:
    """Return the height and width that `text` gives as "640" or "480x640"."""
    match = re.fullmatch(r"([1-9]\d{0,4})(?:x([1-9]\d{0,4}))?", text)
    if match is None:
        raise SettingError(
            f"Expected a size in pixels as SIDE or HEIGHTxWIDTH (640 or 480x640), got {text!r}."
        )
    return int(match[1]), int(match[2] or match[1])


def _format_epilog(*examples: str) -> str:
    return "\n  ".join(["\b\nExample:", *examples])  # \b disables line wrapping


def _create_option_parameter(name: str, annotation: object, default: object) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _set_parameters(function: Command, parameters: list[inspect.Parameter]) -> None:
    """Replace the signature from which Typer generates the options of `function`."""
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def _expand_detector_options(function: Command) -> Command:
    """Replace a command's `detector_config` parameter with one option for each of its fields."""
    parameters = dict(inspect.signature(function).parameters)
    if "detector_config" not in parameters:
        return function

    @functools.wraps(function)
    def run_with_config(**arguments: Any) -> None:
        options = {name: arguments.pop(name) for name in _DETECTOR_OPTIONS}
        function(**arguments, detector_config=DetectorConfig(**options))

    del parameters["detector_config"]
    defaults = DetectorConfig()
    for name, annotation in _DETECTOR_OPTIONS.items():
        parameters[name] = _create_option_parameter(name, annotation, getattr(defaults, name))
    _set_parameters(run_with_config, list(parameters.values()))
    return run_with_config


def _add_verbose_option(function: Command) -> Command:
    @functools.wraps(function)
    def run_with_logging(*, verbose: bool, **arguments: Any) -> None:
        with ExitStack() as stack:
            if verbose:
                for name in _LOGGER_NAMES:
                    stack.enter_context(_enable_debug_logging(name))
            function(**arguments)

    verbose_parameter = _create_option_parameter("verbose", _VerboseOption, False)
    parameters = [*inspect.signature(function).parameters.values(), verbose_parameter]
    _set_parameters(run_with_logging, parameters)
    return run_with_logging


class _StderrHandler(logging.Handler):
    """A log handler that resolves `sys.stderr` per record, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed stderr must not terminate the thread that logs
            print_stderr(f"{record.levelname.lower()}: {record.name}: {record.getMessage()}")


@contextmanager
def _enable_debug_logging(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    previous_level = logger.level
    handler = _StderrHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)


def _handle_errors(function: Command) -> Command:
    """Wrap `function` to print a user error as one line and exit with 2 for usage, otherwise 1."""

    @functools.wraps(function)
    def run_with_error_handling(**arguments: object) -> None:
        _configure_console_output()
        try:
            function(**arguments)
        except BrokenPipeError:
            raise  # Typer exits without a message if a reader such as `head` closes the pipe
        except KeyboardInterrupt:
            print_stderr("Interrupted before completion.")
            raise
        except FileExistsError as error:
            _exit_with_error(f"{error.filename}: expected a directory.", _EXIT_USAGE_ERROR)
        except OSError as error:
            message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
            _exit_with_error(message, _EXIT_FAILURE)
        except SettingError as error:
            message = error.format_message(lambda name: f"--{name.replace('_', '-')}")
            _exit_with_error(message, _EXIT_USAGE_ERROR)
        except TasselError as error:
            _exit_with_error(str(error), _EXIT_FAILURE)

    return run_with_error_handling


def _configure_console_output() -> None:
    # The messages of OpenCV and Pillow would duplicate each `MediaError`.
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # moved to cv2.utils.logging in OpenCV 4.13
    warnings.filterwarnings("ignore", module="PIL")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The code page of a Windows pipe cannot encode every file name.
        sys.stdout.reconfigure(errors="backslashreplace")


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    print_stderr(f"error: {message}")
    raise typer.Exit(exit_code) from None
