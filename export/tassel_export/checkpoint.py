"""Checkpoints: safetensors files with model metadata and INT8 calibration. Nothing is pickled."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tassel_edge.errors import ModelError, SettingError
from tassel_edge.formatting import escape_unprintable
from tassel_edge.io.files import write_atomically
from tassel_edge.model_checksum import CHECKSUM_KEY, CHECKSUM_PLACEHOLDER, fill_checksum
from tassel_edge.model_metadata import METADATA_KEY, Int8Scheme, ModelInfo, validate_checksum
from tassel_edge.model_registry import resolve_model_path
from tassel_export.models import build_network
from tassel_export.models.base import Architecture

DEFAULT_WINDOW_PX = 640
_CALIBRATION_KEY = "calibration"
_EXTRAS_PREFIX = "extra/"
_PICKLE_SUFFIXES = {".pt", ".pth", ".ckpt"}

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_Float32 = Annotated[float, msgspec.Meta(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)]
_RangeMin = Annotated[float, msgspec.Meta(ge=-_FLOAT32_MAX, le=0)]
_RangeMax = Annotated[float, msgspec.Meta(ge=0, le=_FLOAT32_MAX)]


class Calibration(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The dataset statistics that INT8 quantization requires.

    Tensors and layers have the names that `convert_to_onnx` assigns, such as `stem.0/Relu`. The
    `name` of each field is its JSON key in checkpoint format 1, and must not change.

    Attributes:
        activation_ranges: The minimum and maximum of each tensor. Every range includes 0.
        float_layers: For each quantization scheme, the convolutions that stay in floating point
            because quantizing them changes the scores too much.
        means: The mean of each input channel of each convolution, for bias correction.
    """

    activation_ranges: dict[str, tuple[_RangeMin, _RangeMax]] = msgspec.field(
        default_factory=dict, name="ranges"
    )
    float_layers: dict[Int8Scheme, list[str]] = msgspec.field(
        default_factory=dict, name="float_layers"
    )
    means: dict[str, list[_Float32]] = msgspec.field(default_factory=dict, name="means")

    @classmethod
    def from_json(cls, text: str, path: Path) -> "Calibration":
        """Decode and validate `text`, or raise a `ModelError` for the checkpoint at `path`."""
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise ModelError(
                f"the calibration metadata is corrupt ({escape_unprintable(error)}).", path=path
            ) from error

    def to_json(self) -> str:
        """Return the JSON text that a checkpoint stores."""
        return json.dumps(msgspec.to_builtins(self))


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """An unfolded network with its metadata.

    Attributes:
        network: The PyTorch network.
        info: The metadata that exported models also carry.
        calibration: The INT8 calibration. It is empty until training finishes.
        extras: The trainer's state, for resuming an interrupted run.
    """

    network: Architecture
    info: ModelInfo
    calibration: Calibration = field(default_factory=Calibration)
    extras: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def create_untrained(
        cls,
        architecture: str,
        class_names: tuple[str, ...] = ("tassel",),
        window_px: int = DEFAULT_WINDOW_PX,
    ) -> "Checkpoint":
        """Return a checkpoint with randomly initialized weights.

        Args:
            architecture: The architecture name, as for `build_network`.
            class_names: The name of each object class.
            window_px: The tile size. It applies only to an architecture that has an unbounded
                receptive field and does not define a tile size.
        """
        network = build_network(architecture, len(class_names)).eval()
        info = ModelInfo(
            architecture=architecture,
            class_names=class_names,
            strides=network.strides,
            anchors_per_cell=network.anchors_per_cell,
            size_multiple=network.size_multiple,
            object_px=network.object_px,
            halo_px=network.halo_px,
            window_px=None if network.halo_px else network.window_px or window_px,
            nms_iou=network.nms_iou,
            trained=False,
        )
        return cls(network, info)

    @classmethod
    def load(cls, name_or_path: str | Path | None = None) -> "Checkpoint":
        """Read and validate a checkpoint. Its network is on the CPU, in eval mode.

        Args:
            name_or_path: A safetensors file or a bundled model name. The default is `swift`.

        Raises:
            ModelError: If the file is missing, corrupt or not a tassel-train checkpoint.
        """
        path = resolve_model_path(name_or_path, ".safetensors")
        metadata, content = _read_safetensors(path)
        info = ModelInfo.from_bytes(metadata[METADATA_KEY].encode(), path)
        validate_checksum(content, path)
        calibration = Calibration.from_json(metadata.get(_CALIBRATION_KEY, "{}"), path)
        weights = {}
        extras = {}
        for key, tensor in safetensors.torch.load(content).items():
            if key.startswith(_EXTRAS_PREFIX):
                extras[key.removeprefix(_EXTRAS_PREFIX)] = tensor
            else:
                weights[key] = tensor
        return cls(_restore_network(info, weights, path), info, calibration, extras)

    def save(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically."""
        extras = {_EXTRAS_PREFIX + key: tensor for key, tensor in self.extras.items()}
        tensors = {
            key: _downcast_kernel_if_lossless(tensor).cpu().contiguous()
            for key, tensor in (self.network.state_dict() | extras).items()
        }
        metadata = {
            METADATA_KEY: self.info.to_json(),
            _CALIBRATION_KEY: self.calibration.to_json(),
            CHECKSUM_KEY: CHECKSUM_PLACEHOLDER,
        }
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(fill_checksum(safetensors.torch.save(tensors, metadata)))


def _read_safetensors(path: Path) -> tuple[dict[str, str], bytes]:
    """Return the metadata and the contents. A third-party file is rejected by its header alone."""
    try:
        # The "pt" framework would memory-map the entire file writably before the header check.
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        if METADATA_KEY not in metadata:
            raise ModelError(
                f"the file has no {METADATA_KEY} metadata, so it was not written by tassel-train.",
                path=path,
            )
        return metadata, path.read_bytes()
    except SafetensorError as error:
        raise ModelError(_describe_unreadable_file(path), path=path) from error
    except MemoryError as error:
        raise ModelError("the file exceeds this process's memory limit.", path=path) from error


def _describe_unreadable_file(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in _PICKLE_SUFFIXES:
        return (
            "pickle files are not loaded, because they can execute code. Pass a .safetensors "
            "checkpoint from tassel-train, or pass an Ultralytics ONNX export to tassel-detect."
        )
    if suffix == ".onnx":
        return "expected a checkpoint, got an exported ONNX model. Pass its .safetensors file."
    return "the file is truncated, or is not a safetensors file."


def _restore_network(info: ModelInfo, weights: dict[str, Tensor], path: Path) -> Architecture:
    """Build the network that `info` describes, load `weights` into it and validate both."""
    try:
        network = build_network(info.architecture, len(info.class_names)).eval()
        network.load_state_dict(weights)
    except SettingError as error:
        raise ModelError(error.reason, path=path) from error
    except RuntimeError as error:
        raise ModelError(
            f"the tensor names or shapes do not match architecture {info.architecture}.", path=path
        ) from error

    for attribute_name in ("strides", "anchors_per_cell", "size_multiple"):
        actual = getattr(info, attribute_name)
        expected = getattr(network, attribute_name)
        if actual != expected:
            raise ModelError(
                f"{attribute_name} in the metadata must be {expected} for {info.architecture}, "
                f"got {actual}.",
                path=path,
            )
    for key, tensor in network.state_dict().items():
        if not tensor.isfinite().all():
            raise ModelError(f"tensor {key} contains NaN or infinity.", path=path)
    return network


def _downcast_kernel_if_lossless(tensor: Tensor) -> Tensor:
    """Return a convolution kernel as FP16 if that is exact, and any other tensor unchanged.

    The trainer rounds its final kernels to FP16 values, so they take half the space.
    """
    if tensor.ndim == 4 and tensor.half().float().equal(tensor):
        return tensor.half()
    return tensor
