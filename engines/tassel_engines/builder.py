"""Building an engine: selecting the GPU and the library, checking parity, and saving the file."""

import logging
import shlex
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tassel_edge.backends.base import ShapeRange
from tassel_edge.backends.cuda.base import Gpu, NoGpuError, load_cuda
from tassel_edge.backends.registry import open_backend
from tassel_edge.backends.tensorrt.engine_cache import get_engine_path
from tassel_edge.backends.tensorrt.engine_metadata import EngineInfo, get_platform_name, is_engine
from tassel_edge.backends.tensorrt.library import TensorRtLibrary, load_library
from tassel_edge.errors import BackendUnavailableError, ModelError, SettingError
from tassel_edge.evaluation.parity import (
    MIN_OBJECT_COUNT,
    ParityReport,
    compare_backends,
    render_samples,
)
from tassel_edge.inference.ultralytics import UltralyticsModel
from tassel_edge.io.files import compute_sha256, write_atomically
from tassel_edge.model_checksum import fill_checksum
from tassel_edge.model_loader import format_cpu_int8_error
from tassel_edge.model_metadata import ModelInfo, read_model_info
from tassel_edge.model_registry import is_bundled, list_gpu_model_paths
from tassel_engines.network import BuildError, ParsedNetwork
from tassel_engines.optimization_profile import ShapeOptions
from tassel_engines.targets import Target, get_target, select_native_target

_LOGGER = logging.getLogger(__name__)

# Tolerances on the output tensors, for a model that detects too few objects in rendered maize to
# compare boxes. They apply to INT8 too, so they are looser than the export tolerances.
_MAX_SCORE_DIFFERENCE = 0.1
_MAX_BOX_DIFFERENCE_PX = 3


@dataclass(frozen=True, slots=True)
class BuildResult:
    """A built engine.

    Attributes:
        path: The engine file.
        source_path: The ONNX file that it was built from.
        library: The name and version of the TensorRT library that built it.
        gpu: The target GPU.
        shapes: The input shapes that the engine accepts.
        parity: The comparison with the ONNX file on the CPU, or None if the target GPU is not in
            this machine.
    """

    path: Path
    source_path: Path
    library: str
    gpu: Gpu
    shapes: ShapeRange
    parity: ParityReport | None


def build_engine(
    model: str | Path | None = None,
    target: str = "native",
    output: Path | None = None,
    *,
    shapes: ShapeOptions | None = None,
    on_progress: Callable[[float], object] = lambda _: None,
) -> BuildResult:
    """Build a TensorRT engine from an exported model.

    If the target GPU is in this machine, the engine is saved only if it passes a parity check
    against the ONNX file on the CPU.

    Args:
        model: An ONNX file from tassel-export, or a bundled model name. Defaults to swift in FP16.
        target: A key of `TARGETS`. "native" is the GPU in this machine.
        output: The engine file to write. Defaults to the engine cache, where `Detector` finds it,
            or to the working directory if the target GPU is not in this machine.
        shapes: Constraints on the input size and the batch size.
        on_progress: Called with the completed fraction, from 0 to 1.

    Raises:
        SettingError: `target`, `output` or `shapes` is invalid.
        ModelError: The model is corrupt, or its format is not supported.
        BackendUnavailableError: TensorRT cannot be imported or initialized.
        BuildError: The build requires an absent GPU, fails, or fails the parity check.
    """
    shapes = shapes or ShapeOptions()
    build_target = get_target(target)
    source_path = list_gpu_model_paths(model)[0]
    model_info = _validate_source_model(source_path)
    if output and output.exists() and not is_engine(output):
        raise SettingError(
            "output would replace this file, which is not a TensorRT engine.",
            parameters=["output"],
            path=output,
        )
    model_name = source_path.stem if is_bundled(source_path) else source_path.name
    build_arguments = [model_name, *shapes.to_cli_arguments()]
    gpu, is_gpu_present = _resolve_target_gpu(build_target, [*build_arguments, "--target", target])
    if build_target.gpu is None:
        build_target = select_native_target(gpu)
    library = _select_library(is_gpu_present)

    network = ParsedNetwork(library, source_path)
    shape_range = shapes.resolve_shape_range(network.input_shape, model_info, build_target)
    engine_info = EngineInfo(
        library_name=library.name,
        library_version=library.version,
        platform=get_platform_name(),
        gpu_name=gpu.name,
        capability=gpu.capability,
        source_sha256=compute_sha256(source_path),
        build_arguments=build_arguments,
    )
    network_name = engine_info.to_network_name(model_info)
    if output:
        engine_path = output
    elif is_gpu_present:
        engine_path = get_engine_path(engine_info.source_sha256, gpu, library)
    else:
        engine_path = Path(f"{source_path.stem}-{target}.engine")

    _LOGGER.info("Building %s with %s for %s, input %s", source_path, library, gpu, shape_range)
    with write_atomically(engine_path, durable=True) as temporary_path:
        # A build can take minutes, so an unwritable path must fail before it starts.
        with temporary_path.open("wb") as file:
            workspace_mib = build_target.workspace_mib
            plan = network.build_plan(network_name, shape_range, gpu, workspace_mib, on_progress)
            file.write(fill_checksum(plan))
        parity = _check_parity(temporary_path, source_path, model_info) if is_gpu_present else None
    return BuildResult(engine_path, source_path, str(library), gpu, shape_range, parity)


def _validate_source_model(path: Path) -> ModelInfo:
    """Return the metadata of `path`, or raise `ModelError` if it cannot be built."""
    if is_engine(path):
        raise ModelError("expected an ONNX file, but this file is a TensorRT engine.", path=path)
    if UltralyticsModel.from_file(path):
        raise ModelError(
            "tassel-build does not support Ultralytics models. Pass it to tassel-detect with "
            "--backend onnxruntime-tensorrt.",
            path=path,
        )
    info = read_model_info(path)
    # TensorRT treats unsigned activations as signed, which clips the upper half of their range.
    if not info.is_gpu_compatible:
        raise ModelError(format_cpu_int8_error(path))
    # Without the target GPU, no later step would detect a graph that contradicts its metadata.
    open_backend("onnxruntime", path, info).close()
    return info


def _resolve_target_gpu(target: Target, cli_arguments: Sequence[str]) -> tuple[Gpu, bool]:
    """Return the GPU to build for, and whether it is in this machine."""
    try:
        local_gpu = load_cuda().find_gpu()
    except NoGpuError as error:
        cause = str(error)
    else:
        if target.gpu is None or local_gpu.capability == target.gpu.capability:
            return local_gpu, True
        cause = f"This machine has {local_gpu}."
    if target.gpu is None:
        raise BuildError(
            f"Target native requires a GPU. {cause} `--target rtx3090` builds without one."
        )
    if target.is_jetson:
        command = shlex.join([".venv/bin/tassel-build", *cli_arguments])
        raise BuildError(
            f"A Jetson engine must be built on the Jetson. {cause} Copy the project and the "
            f"model to it, and run `make install-jetson && {command}`."
        )
    return target.gpu, False


def _select_library(is_gpu_present: bool) -> TensorRtLibrary:
    """Return TensorRT if it and the target GPU are available, and TensorRT-RTX otherwise.

    TensorRT benchmarks its kernels on the GPU, so its engines are faster.
    """
    if not is_gpu_present:
        return load_library("tensorrt_rtx")
    try:
        return load_library("tensorrt")
    except BackendUnavailableError as tensorrt_error:
        _LOGGER.info("Falling back to TensorRT-RTX: %s", tensorrt_error)
        try:
            return load_library("tensorrt_rtx")
        except BackendUnavailableError:
            # TensorRT's error applies everywhere, whereas TensorRT-RTX has no wheel for Jetson.
            raise tensorrt_error from tensorrt_error.__cause__


def _check_parity(engine_path: Path, source_path: Path, info: ModelInfo) -> ParityReport:
    """Compare the engine with its ONNX file on the CPU, and raise `BuildError` if they differ."""
    with (
        closing(open_backend("tensorrt", engine_path, info)) as gpu_backend,
        closing(open_backend("onnxruntime", source_path, info)) as cpu_backend,
    ):
        parity = compare_backends(gpu_backend, cpu_backend, info, render_samples(info.object_px))
    if not _is_within_tolerance(parity):
        raise BuildError(
            f"the engine failed the parity check and was not saved ({parity}).", path=source_path
        )
    return parity


def _is_within_tolerance(parity: ParityReport) -> bool:
    if parity.reference_count >= MIN_OBJECT_COUNT:
        return parity.boxes_agree
    return (
        parity.score_difference <= _MAX_SCORE_DIFFERENCE
        and parity.box_difference_px <= _MAX_BOX_DIFFERENCE_PX
    )
