"""Exporting a checkpoint to ONNX. No file is written until all files pass a parity check."""

import logging
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from tassel_edge.array_types import UInt8Array
from tassel_edge.backends.base import Backend, ShapeRange
from tassel_edge.backends.registry import CPU_BACKENDS, open_backend
from tassel_edge.errors import BackendUnavailableError, SettingError, TasselError
from tassel_edge.evaluation.parity import (
    MIN_OBJECT_COUNT,
    SAMPLE_PX,
    ParityReport,
    compare_backends,
    fit_to_tile,
)
from tassel_edge.formatting import format_count
from tassel_edge.inference.tiled_inference import TiledInference
from tassel_edge.io.files import write_atomically
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.model_metadata import Int8Scheme, ModelInfo
from tassel_edge.model_registry import is_bundled, resolve_model_path
from tassel_export.checkpoint import DEFAULT_WINDOW_PX, Calibration, Checkpoint
from tassel_export.folding import count_foldable_blocks
from tassel_export.onnx_graph.conversion import (
    convert_to_fp16,
    convert_to_onnx,
    serialize_with_metadata,
)
from tassel_export.quantization.calibration import calibrate_network
from tassel_export.quantization.qdq import quantize_model
from tassel_export.quantization.samples import collect_samples, load_default_samples
from tassel_export.torch_backend import CachingBackend

_LOGGER = logging.getLogger(__name__)

_INT8_SCHEMES_BY_SUFFIX: dict[str, Int8Scheme] = {"int8": "cpu", "int8-tensorrt": "tensorrt"}
_MAX_BATCH_PIXELS = 32 * 2048**2  # the parity check runs full batches on the CPU
_MAX_FP16_ACTIVATION = float(np.finfo(np.float16).max) / 2


class ExportValidationError(TasselError):
    """An exported model differs from its PyTorch network, or its parity cannot be verified."""


@dataclass(frozen=True, slots=True)
class ExportResult:
    """A summary of one export.

    Attributes:
        folded_block_counts: The number of folded blocks, by class name.
        float_layers: For each quantization scheme, the convolutions that stay in floating point
            because they are sensitive to INT8. It is empty unless INT8 was exported.
        parity_reports: The report of every available CPU backend, by ONNX file path.
    """

    folded_block_counts: Counter[str]
    float_layers: dict[Int8Scheme, list[str]]
    parity_reports: dict[Path, list[ParityReport]]


def export_checkpoint(
    checkpoint: str | Path | None = None,
    output_directory: Path | None = None,
    *,
    fp16: bool = False,
    int8: bool = False,
    data: Path | None = None,
    architecture: str | None = None,
    size_hw: tuple[int, int] | None = None,
    batch: int | None = None,
) -> ExportResult:
    """Export a checkpoint to ONNX in FP32, and optionally in FP16 and INT8.

    Args:
        checkpoint: A checkpoint file or a bundled model name. The default is `swift`.
        output_directory: The directory to write to. The default is the checkpoint's directory,
            or the working directory for a bundled or untrained model.
        fp16: Also write an FP16 model.
        int8: Also write two INT8 models, one for CPUs and one for TensorRT.
        data: A dataset or an image directory to run the parity checks on. INT8 is then calibrated
            on these images instead of using the checkpoint's stored calibration.
        architecture: Export this architecture with untrained weights, for benchmarking, instead
            of `checkpoint`.
        size_hw: A static input height and width. By default, both axes are dynamic.
        batch: A static batch size. By default, the batch axis is dynamic.

    Raises:
        SettingError: If an argument is invalid, or the architecture is not exportable.
        ModelError: If the checkpoint is missing or corrupt.
        ExportValidationError: If any model fails validation. No file is written in that case.
    """
    source, checkpoint_path = _load_source(checkpoint, architecture, size_hw)
    _validate_static_shape(source.info, size_hw, batch)
    output_directory = _resolve_output_directory(output_directory, checkpoint_path)
    model_name = checkpoint_path.stem if checkpoint_path else f"{architecture}-untrained"
    file_stem = _format_file_stem(model_name, size_hw, batch)

    if data:
        samples = collect_samples(data, source)
    else:
        samples = load_default_samples(checkpoint_path, source.info.object_px)
    reference = CachingBackend(source)
    if int8 and source.info.trained:
        _require_enough_objects(reference, source.info, samples, size_hw, data)

    fp32_model = convert_to_onnx(source.network, size_hw, batch)
    if int8 and (data or not source.info.trained):
        dynamic_model = convert_to_onnx(source.network) if size_hw or batch else fp32_model
        source = replace(source, calibration=calibrate_network(dynamic_model, source.info, samples))

    contents = {}
    parity_reports = {}
    for suffix, model, info in _generate_variants(source, fp32_model, fp16=fp16, int8=int8):
        path = output_directory / f"{file_stem}-{suffix}.onnx"
        contents[path] = serialize_with_metadata(model, info)
        parity_reports[path] = _verify_parity(path.name, contents[path], info, reference, samples)
    _write_files(contents)
    return ExportResult(
        folded_block_counts=count_foldable_blocks(source.network),
        float_layers=source.calibration.float_layers if int8 else {},
        parity_reports=parity_reports,
    )


def _load_source(
    checkpoint: str | Path | None, architecture: str | None, size_hw: tuple[int, int] | None
) -> tuple[Checkpoint, Path | None]:
    """Return the checkpoint to export, and its path, which is None for `architecture`."""
    if architecture and checkpoint:
        raise SettingError(
            "checkpoint and architecture (--arch) are mutually exclusive, "
            f"got {checkpoint} and {architecture}."
        )
    if architecture:
        path = None
        window_px = max(size_hw) if size_hw else DEFAULT_WINDOW_PX
        source = Checkpoint.create_untrained(architecture, window_px=window_px)
    else:
        path = resolve_model_path(checkpoint, ".safetensors")
        source = Checkpoint.load(path)
    if not source.network.is_exportable:
        raise SettingError(
            f"architecture {source.info.architecture} cannot be exported. "
            "Use it only for pseudo-labeling, with tassel-train --teacher."
        )
    return source, path


def _validate_static_shape(
    info: ModelInfo, size_hw: tuple[int, int] | None, batch: int | None
) -> None:
    if size_hw:
        info.validate_tile_size(size_hw)
    if batch is not None and batch < 1:
        raise SettingError(f"batch must be at least 1, got {batch}.", parameters=["batch"])
    pixel_count = (batch or 1) * math.prod(size_hw or (SAMPLE_PX, SAMPLE_PX))
    if pixel_count > _MAX_BATCH_PIXELS:
        raise SettingError(
            f"the input tensor must have at most {_MAX_BATCH_PIXELS / 1e6:.0f} MP, got "
            f"{pixel_count / 1e6:.0f} MP. Reduce size_hw (--size) or batch; "
            "the runtime splits larger images into tiles.",
            parameters=["batch"],
        )


def _resolve_output_directory(output_directory: Path | None, checkpoint_path: Path | None) -> Path:
    if output_directory is None:
        if checkpoint_path is None or is_bundled(checkpoint_path):
            return Path()
        return checkpoint_path.parent
    if output_directory.is_file():
        raise SettingError(
            "output_directory (--output) must be a directory, got a file.", path=output_directory
        )
    return output_directory


def _format_file_stem(model_name: str, size_hw: tuple[int, int] | None, batch: int | None) -> str:
    file_stem = model_name
    if size_hw:
        file_stem += f"-{size_hw[0]}x{size_hw[1]}"
    if batch:
        file_stem += f"-batch{batch}"
    return file_stem


def _require_enough_objects(
    reference: Backend,
    info: ModelInfo,
    samples: Sequence[UInt8Array],
    size_hw: tuple[int, int] | None,
    data: Path | None,
) -> None:
    """Raise `ExportValidationError` unless the parity check's tiles have enough detections."""
    shapes = ShapeRange(size_hw, size_hw) if size_hw else reference.shapes
    inference = TiledInference(reference, info)
    object_count = 0
    for sample in samples:
        tile = ImagePyramid.from_array(fit_to_tile(sample, shapes, info))
        object_count += len(inference.run_pass(tile, 1, info.threshold).scores)
        if object_count >= MIN_OBJECT_COUNT:
            return
    raise ExportValidationError(
        f"the model detects {format_count(object_count, 'object')} in the sample images, and INT8 "
        f"cannot be calibrated or validated on fewer than {MIN_OBJECT_COUNT}. No file was written. "
        "Set data (--data) to images that contain more objects.",
        path=data,
    )


def _generate_variants(
    source: Checkpoint, fp32_model: onnx.ModelProto, *, fp16: bool, int8: bool
) -> Iterator[tuple[str, onnx.ModelProto, ModelInfo]]:
    """Yield the file name suffix, the model and the metadata of each requested precision."""
    yield "fp32", fp32_model, source.info
    if fp16:
        _require_fp16_range(source.calibration)
        yield "fp16", convert_to_fp16(fp32_model), replace(source.info, precision="fp16")
    if int8:
        for suffix, scheme in _INT8_SCHEMES_BY_SUFFIX.items():
            info = replace(source.info, precision="int8", int8_form=scheme)
            yield suffix, quantize_model(fp32_model, source.calibration, scheme), info


def _require_fp16_range(calibration: Calibration) -> None:
    """Raise `ExportValidationError` if a calibrated activation could overflow FP16.

    CPU backends upcast FP16 to FP32, so the parity check cannot detect such an overflow.
    """
    for tensor_name, (minimum, maximum) in calibration.activation_ranges.items():
        magnitude = max(-minimum, maximum)
        if magnitude > _MAX_FP16_ACTIVATION:
            raise ExportValidationError(
                f"activation {tensor_name} reaches {magnitude:g} and could overflow FP16; the "
                f"limit is {_MAX_FP16_ACTIVATION:g}. No file was written."
            )


def _verify_parity(
    file_name: str,
    content: bytes,
    info: ModelInfo,
    reference: Backend,
    samples: Sequence[UInt8Array],
) -> list[ParityReport]:
    """Compare the serialized model `content` with `reference` on every available CPU backend."""
    reports = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, file_name)
        path.write_bytes(content)
        for backend_name in CPU_BACKENDS:
            try:
                backend = open_backend(backend_name, path, info)
            except BackendUnavailableError as error:
                # Detector cannot run this file on this backend either.
                _LOGGER.info("Skipping the %s parity check: %s", backend_name, error)
                continue
            with closing(backend):
                reports.append(compare_backends(backend, reference, info, samples))

    for report in reports:
        if not report.is_within_tolerance(info):
            reason = f"{file_name} failed the parity check on {report}. No file was written."
            if info.precision == "int8":
                reason += " Set data (--data) to calibrate on representative images."
            raise ExportValidationError(reason)
    return reports


def _write_files(contents: dict[Path, bytes]) -> None:
    """Write all temporary files before renaming any, so that a full disk replaces no file."""
    with ExitStack() as stack:
        for path, content in contents.items():
            temporary_path = stack.enter_context(write_atomically(path))
            temporary_path.write_bytes(content)
