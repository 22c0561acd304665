"""The backend protocol, and the input shape range that each backend reports."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.errors import ModelError
from tassel_edge.model_metadata import ModelInfo, Precision

# Large enough that the tile overlap costs little, and small enough to bound memory use.
MAX_TILE_PX = 2048
MAX_IN_FLIGHT_BATCHES = 2  # submitted but not yet collected


@dataclass(frozen=True, slots=True)
class ShapeRange:
    """The input shapes that a backend accepts. Sizes are multiples of the model's `size_multiple`.

    Attributes:
        min_hw: The minimum input height and width.
        max_hw: The maximum input height and width.
        batch: The maximum batch size.
        min_batch: The minimum batch size.
    """

    min_hw: tuple[int, int]
    max_hw: tuple[int, int]
    batch: int = 1
    min_batch: int = 1

    @classmethod
    def from_input_shape(
        cls, info: ModelInfo, axes: Sequence[int | None] = (None, None, None, 3)
    ) -> "ShapeRange":
        """Return the range that a model's input tensor allows.

        Args:
            info: The model's metadata.
            axes: The input shape, NHWC or NCHW, with None for each dynamic dimension.
        """
        if is_channels_last(axes):
            batch_size, height, width = axes[:3]
        else:
            batch_size, _, height, width = axes
        height = height or info.window_px
        width = width or info.window_px
        return cls(
            min_hw=(height or info.size_multiple, width or info.size_multiple),
            max_hw=(height or MAX_TILE_PX, width or MAX_TILE_PX),
            batch=batch_size or 1,
            min_batch=batch_size or 1,
        )

    def __str__(self) -> str:
        sizes = _format_range(format_size(self.min_hw), format_size(self.max_hw))
        batch_sizes = _format_range(str(self.min_batch), str(self.batch))
        return f"{sizes} px in batches of {batch_sizes}"

    def clamp_size(self, size_hw: tuple[int, int]) -> tuple[int, int]:
        """Return `size_hw` clamped to between `min_hw` and `max_hw`."""
        height = min(max(size_hw[0], self.min_hw[0]), self.max_hw[0])
        width = min(max(size_hw[1], self.min_hw[1]), self.max_hw[1])
        return height, width

    def to_optimization_profile(self, optimal_hw: tuple[int, int]) -> list[tuple[int, int, int]]:
        """Return TensorRT's minimum, optimal and maximum shapes, as (batch, height, width).

        Args:
            optimal_hw: The input size to tune kernels for. It is clamped to this range.
        """
        # With a fixed tile size an image has many tiles, so most batches are full.
        optimal_batch_size = self.batch if self.min_hw == self.max_hw else self.min_batch
        return [
            (self.min_batch, *self.min_hw),
            (optimal_batch_size, *self.clamp_size(optimal_hw)),
            (self.batch, *self.max_hw),
        ]


def is_channels_last(input_shape: Sequence[int | None]) -> bool:
    """Return whether `input_shape` is NHWC (tassel-export) rather than NCHW (Ultralytics)."""
    return input_shape[3] == 3


def format_size(size_hw: tuple[int, int]) -> str:
    """Return `size_hw` as HEIGHTxWIDTH, the syntax of the `--size` option."""
    return f"{size_hw[0]}x{size_hw[1]}"


def _format_range(minimum: str, maximum: str) -> str:
    return minimum if minimum == maximum else f"{minimum} to {maximum}"


def validate_outputs(path: Path, info: ModelInfo, channel_counts: Mapping[str, int | None]) -> None:
    """Raise `ModelError` unless the graph's outputs match the model's metadata.

    Args:
        path: The model file, for the error.
        info: The model's metadata.
        channel_counts: The channel count of each output by name, or None if it is dynamic.
    """
    if not info.strides:  # an Ultralytics model, which has its own output layout
        return
    expected_count = info.anchors_per_cell * (4 + len(info.class_names))
    has_expected_counts = all(count in {expected_count, None} for count in channel_counts.values())
    if list(channel_counts) != info.output_names or not has_expected_counts:
        raise ModelError(
            f"corrupt model: the metadata specifies outputs {info.output_names} with "
            f"{expected_count} channels, but the graph has {dict(channel_counts)}. "
            "Export it again.",
            path=path,
        )


class Backend(Protocol):
    """Runs one exported model, from one thread at a time.

    Attributes:
        name: The backend's key in `registry.BACKENDS`.
        precision: The precision of the arithmetic, which can be higher than the model file's.
        shapes: The input shapes that `submit` accepts.
        is_asynchronous: Whether `submit` returns before inference has finished.
    """

    name: str
    precision: Precision
    shapes: ShapeRange
    is_asynchronous: bool

    def submit(self, images: UInt8Array | Float32Array) -> None:
        """Start inference on a batch. At most `MAX_IN_FLIGHT_BATCHES` can be uncollected.

        Args:
            images: A batch in the model's input layout. It can be reused once this returns.
        """

    def collect(self) -> Sequence[Float32Array]:
        """Return the oldest batch's output tensors, one per stride. The caller owns them."""

    def close(self) -> None:
        """Release the model and its buffers."""


class BlockingBackend(ABC):
    """Base class of the backends whose `submit` runs inference synchronously.

    CPU inference uses the same cores as preprocessing, so overlapping the two gains nothing.
    """

    name: str
    is_asynchronous = False

    def __init__(self, shapes: ShapeRange, precision: Precision) -> None:
        self.shapes = shapes
        self.precision = precision
        self._pending_outputs: deque[Sequence[Float32Array]] = deque()

    @abstractmethod
    def run(self, images: UInt8Array | Float32Array) -> Sequence[Float32Array]:
        """Run inference on the batch `images`, and return its output tensors."""

    @abstractmethod
    def close(self) -> None:
        """Release the model and its buffers."""

    def submit(self, images: UInt8Array | Float32Array) -> None:
        self._pending_outputs.append(self.run(images))

    def collect(self) -> Sequence[Float32Array]:
        return self._pending_outputs.popleft()
