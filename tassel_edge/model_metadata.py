"""The metadata that is embedded in every model and checkpoint. See docs/formats.md."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tassel_edge.errors import ModelError, SettingError
from tassel_edge.formatting import escape_unprintable
from tassel_edge.io.files import open_input
from tassel_edge.model_checksum import CHECKSUM_KEY, has_checksum_mismatch

FORMAT_VERSION = 1
METADATA_KEY = "tassel_edge"
INPUT_NAME = "images"
MAX_METADATA_BYTES = 1_000_000
MAX_LENGTH_PX = 16_384  # applies to every length in a model's metadata
_VERSION_KEY = "tassel_edge_format"
_MAX_MODEL_MB = 2000  # approximately the size limit of a protobuf, and so of an ONNX file
_MIN_TILE_SIDE_IN_OBJECTS = 4

Precision = Literal["fp32", "fp16", "int8"]
Int8Scheme = Literal["cpu", "tensorrt"]
_StoredLength = Annotated[int, Meta(ge=1, le=MAX_LENGTH_PX)]


class _StoredMetadata(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The keys, defaults and bounds of format 1, in the order that they are written.

    Attribute names match `ModelInfo`. If one is renamed, `msgspec.field(name=...)` keeps its key.
    """

    architecture: str
    class_names: Annotated[tuple[str, ...], Meta(min_length=1)]
    strides: Annotated[tuple[_StoredLength, ...], Meta(min_length=1)]
    anchors_per_cell: _StoredLength
    size_multiple: Annotated[int, Meta(ge=1, le=512)]
    # An integer stays an integer, so that the JSON round-trips byte for byte.
    object_px: _StoredLength | Annotated[float, Meta(ge=1, le=MAX_LENGTH_PX)]
    object_m: Annotated[float, Meta(ge=1e-6, le=1e3)] | None = None
    halo_px: _StoredLength | None = None
    window_px: _StoredLength | None = None
    threshold: Annotated[float, Meta(ge=1e-6, le=1 - 1e-6)] = 0.5
    nms_iou: Annotated[float, Meta(ge=0)] = 0.5
    precision: Precision = "fp32"
    int8_form: Int8Scheme | None = None
    trained: bool = True

    def __post_init__(self) -> None:
        if any(self.size_multiple % stride for stride in self.strides):
            raise ValueError(
                f"`strides` must be divisors of `size_multiple`, which is {self.size_multiple}"
            )


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    """The metadata that the runtime needs to run a model. Lengths are in network input pixels.

    Attributes:
        architecture: The name of the network architecture.
        class_names: The name of each class, by index.
        strides: The stride of each output tensor. It is empty for an Ultralytics model.
        anchors_per_cell: The number of boxes that each output cell predicts.
        size_multiple: The input height and width must be multiples of this.
        object_px: The median object size, sqrt(width * height), that the network expects.
        object_m: The same size in meters, or None if it is unknown.
        halo_px: The tile overlap that makes tiled inference exact, or None if no overlap does.
        window_px: The only supported tile size, for a model that has no `halo_px`.
        threshold: The default minimum score.
        nms_iou: The IoU above which NMS suppresses a box. A value of 1 or more disables NMS.
        precision: The precision of the weights.
        int8_form: The quantization scheme of an INT8 model.
        trained: False for random weights that were exported only for benchmarking.
    """

    architecture: str
    class_names: tuple[str, ...]
    strides: tuple[int, ...]
    anchors_per_cell: int
    size_multiple: int
    object_px: float
    object_m: float | None = None
    halo_px: int | None = None
    window_px: int | None = None
    threshold: float = 0.5
    nms_iou: float = 0.5
    precision: Precision = "fp32"
    int8_form: Int8Scheme | None = None
    trained: bool = True

    @property
    def has_8_bit_weights(self) -> bool:
        """Whether the weights can overflow a CPU without VNNI. The `cpu` scheme uses 7 bits."""
        return self.precision == "int8" and self.int8_form != "cpu"

    @property
    def is_gpu_compatible(self) -> bool:
        return self.precision != "int8" or self.int8_form == "tensorrt"

    @property
    def output_names(self) -> list[str]:
        return get_output_names(self.strides)

    def validate_tile_size(self, size_hw: tuple[int, int]) -> None:
        """Raise `SettingError` if the model does not support an input of `size_hw`."""
        min_side_px = _MIN_TILE_SIDE_IN_OBJECTS * self.object_px
        if any(side < min_side_px or side % self.size_multiple for side in size_hw):
            raise SettingError(
                f"The input height and width must be multiples of {self.size_multiple} "
                f"and at least {min_side_px:g}, got {size_hw}."
            )
        if self.window_px and size_hw != (self.window_px, self.window_px):
            raise SettingError(
                f"{self.architecture} uses global pooling, so the input height and width must "
                f"equal its training size of {self.window_px} px, got {size_hw}."
            )

    def to_json(self) -> str:
        """Return the format 1 JSON object. The version is its first key."""
        values: dict[str, object] = {_VERSION_KEY: FORMAT_VERSION}
        for field in msgspec.structs.fields(_StoredMetadata):
            values[field.encode_name] = getattr(self, field.name)
        return json.dumps(values, separators=(",", ":"))

    @classmethod
    def from_bytes(cls, content: bytes, path: Path) -> "ModelInfo":
        """Decode and validate the metadata that is embedded in `content`.

        Args:
            content: A model, an engine, or the output of `to_json`.
            path: The file that errors name.

        Raises:
            ModelError: The metadata is missing, invalid or in a newer format.
        """
        values = find_embedded_json(content, _VERSION_KEY, FORMAT_VERSION, path)
        if values is None:
            raise ModelError(
                "no model metadata was found. The file is truncated, or was not written by "
                "tassel-export or Ultralytics.",
                path=path,
            )
        try:
            stored = msgspec.convert(values, _StoredMetadata)
        except (msgspec.ValidationError, UnicodeError) as error:  # JSON allows lone surrogates
            raise ModelError(
                f"the model metadata is corrupt: {escape_unprintable(error)}.", path=path
            ) from error
        return cls(**msgspec.structs.asdict(stored))


def get_output_names(strides: tuple[int, ...]) -> list[str]:
    """Return the name of the output tensor for each of `strides`."""
    return [f"stride{stride}" for stride in strides]


def find_embedded_json(
    content: bytes, version_key: str, max_version: int, path: Path
) -> dict[str, Any] | None:
    """Return the last JSON object in `content` whose first key is `version_key`, without that key.

    A byte search finds the object in any container format, without that format's library.

    Args:
        content: The contents of a file.
        version_key: The key whose value is the format version.
        max_version: The newest supported format version.
        path: The file that errors name.

    Returns:
        The object, or None if it is missing or malformed.

    Raises:
        ModelError: The format version is greater than `max_version`.
    """
    start = content.rfind(b'{"%s":' % version_key.encode())
    if start < 0:
        return None
    try:
        text = content[start : start + MAX_METADATA_BYTES].decode("latin-1")
        values, _ = json.JSONDecoder().raw_decode(text)
        version = values.pop(version_key)
        is_newer = version > max_version
    except (ValueError, TypeError, RecursionError):
        return None
    if is_newer:
        raise ModelError(
            f"format version {version} is newer than the supported version, {max_version}. "
            "Upgrade tassel-edge.",
            path=path,
        )
    return dict(values)


def read_model_info(path: Path) -> ModelInfo:
    """Return the metadata of the ONNX file or engine at `path`."""
    return parse_model_info(read_model_bytes(path), path)


def parse_model_info(content: bytes, path: Path) -> ModelInfo:
    """Validate the checksum of the ONNX file or engine `content`, and return its metadata."""
    if path.suffix == ".safetensors":
        raise ModelError(
            f"this is a checkpoint. Run `tassel-export {shlex.quote(str(path))} -o exported`, and "
            f"pass exported/{path.stem}-fp32.onnx as the model.",
            path=path,
        )
    info = ModelInfo.from_bytes(content, path)  # a newer format could have another checksum
    validate_checksum(content, path)
    return info


def validate_checksum(content: bytes, path: Path) -> None:
    """Raise `ModelError` if `content`, which was read from `path`, does not match its checksum."""
    if has_checksum_mismatch(content):
        raise ModelError(
            "the file is corrupt: it does not match its checksum. Replace it with an intact copy. "
            f"If you modified it on purpose, delete its metadata key {CHECKSUM_KEY}.",
            path=path,
        )


def read_model_bytes(path: Path) -> bytes:
    """Return the contents of `path`. Raise `ModelError` if it is unreadable or too large."""
    try:
        with open_input(path, _MAX_MODEL_MB) as file:
            return file.read()
    except OSError as error:
        raise ModelError(f"{error.strerror}.", path=path) from error
