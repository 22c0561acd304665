"""The `tassel-build` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tassel_edge.cli.common import create_app, parse_size, print_stderr, show_progress
from tassel_engines.builder import build_engine
from tassel_engines.optimization_profile import ShapeOptions
from tassel_engines.targets import TARGETS


def run_build_command(
    target: Annotated[
        str,
        Option(help=f"The target GPU: {', '.join(TARGETS)}. native is the GPU in this machine."),
    ],
    model: Annotated[
        str | None,
        Argument(
            help="An FP16 or INT8 ONNX file from tassel-export, or a bundled model name such as "
            "swift-int8. Default: swift in FP16."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="The engine file to write. Default: the engine cache, or MODEL-TARGET.engine if "
            "the target GPU is not in this machine.",
            dir_okay=False,
        ),
    ] = None,
    size: Annotated[
        str | None, Option(help="A fixed input size in pixels: 640, or 480x640 (height x width).")
    ] = None,
    max_size: Annotated[
        str | None, Option(help="The maximum of a dynamic input size, in pixels. Default: 2048.")
    ] = None,
    batch: Annotated[int | None, Option(help="A fixed batch size.")] = None,
    max_batch: Annotated[
        int | None,
        Option(help="The maximum of a dynamic batch size. Default: the target's limit."),
    ] = None,
) -> None:
    """Build a TensorRT engine. The model file determines its precision."""
    shapes = ShapeOptions(
        size_hw=parse_size(size) if size else None,
        max_size_hw=parse_size(max_size) if max_size else None,
        batch=batch,
        max_batch=max_batch,
    )
    with show_progress("Building") as on_progress:
        result = build_engine(model, target, output, shapes=shapes, on_progress=on_progress)
    print_stderr(
        f"{result.library} built {result.source_path.name} for {result.gpu}, "
        f"with inputs of {result.shapes}."
    )
    if result.parity is None:
        print_stderr("The engine has not been run, because the target GPU is not in this machine.")
    else:
        print_stderr(f"Parity check passed on {result.parity}.")
    print(result.path)


app = create_app(
    run_build_command, example="tassel-build swift-int8 --target rtx3090 -o swift.engine"
)
