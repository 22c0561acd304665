"""The range of input shapes that an engine is built for."""

from collections.abc import Sequence
from dataclasses import dataclass

from tassel_edge.backends.base import ShapeRange, format_size
from tassel_edge.errors import SettingError
from tassel_edge.model_metadata import ModelInfo
from tassel_engines.targets import Target

# Buffers for the largest batch are allocated up front. This many pixels pin 2 GB of host memory.
_MAX_BATCH_PIXELS = 160 * 2048**2


@dataclass(frozen=True, slots=True, kw_only=True)
class ShapeOptions:
    """Constraints on an engine's input shape.

    A dimension that is dynamic in the model and unconstrained here ranges up to its default limit.

    Attributes:
        size_hw: A fixed input height and width.
        max_size_hw: The maximum input height and width. Mutually exclusive with `size_hw`.
        batch: A fixed batch size.
        max_batch: The maximum batch size. Mutually exclusive with `batch`.
    """

    size_hw: tuple[int, int] | None = None
    max_size_hw: tuple[int, int] | None = None
    batch: int | None = None
    max_batch: int | None = None

    def __post_init__(self) -> None:
        if self.size_hw and self.max_size_hw:
            raise SettingError(
                "size_hw (--size) and max_size_hw (--max-size) are mutually exclusive."
            )
        if self.batch and self.max_batch:
            raise SettingError(
                "batch and max_batch are mutually exclusive.", parameters=["batch", "max_batch"]
            )
        for name, value in (("batch", self.batch), ("max_batch", self.max_batch)):
            if value is not None and value < 1:
                raise SettingError(f"{name} must be at least 1, got {value}.", parameters=[name])

    def to_cli_arguments(self) -> list[str]:
        """Return the equivalent tassel-build options."""
        arguments = []
        if self.size_hw:
            arguments += ["--size", format_size(self.size_hw)]
        if self.max_size_hw:
            arguments += ["--max-size", format_size(self.max_size_hw)]
        if self.batch:
            arguments += ["--batch", str(self.batch)]
        if self.max_batch:
            arguments += ["--max-batch", str(self.max_batch)]
        return arguments

    def resolve_shape_range(
        self, input_shape: Sequence[int], info: ModelInfo, target: Target
    ) -> ShapeRange:
        """Combine these options with the limits of the model and the target.

        Args:
            input_shape: The model's NHWC input shape, with -1 for each dynamic dimension.
            info: The model's metadata.
            target: The build target, which provides the default maximum batch size.

        Raises:
            SettingError: An option conflicts with the model, or the largest batch is too large.
        """
        model_range = ShapeRange.from_input_shape(
            info, [None if dimension < 0 else dimension for dimension in input_shape]
        )
        max_hw = self._resolve_max_size(model_range, info)
        max_batch = self._resolve_max_batch(input_shape[0], target)
        if max_batch * max_hw[0] * max_hw[1] > _MAX_BATCH_PIXELS:
            raise SettingError(
                f"A batch is limited to {_MAX_BATCH_PIXELS / 1e6:.0f} MP, got {max_batch} images "
                f"of {format_size(max_hw)}. Reduce the input size or the batch size: larger "
                "images are tiled."
            )
        min_hw = self.size_hw or model_range.min_hw
        return ShapeRange(min_hw, max_hw, max_batch, self.batch or model_range.min_batch)

    def _resolve_max_size(self, model_range: ShapeRange, info: ModelInfo) -> tuple[int, int]:
        requested_hw = self.size_hw or self.max_size_hw
        if requested_hw is None:
            return model_range.max_hw
        info.validate_tile_size(requested_hw)
        if model_range.min_hw == model_range.max_hw != requested_hw:
            parameter = "size_hw (--size)" if self.size_hw else "max_size_hw (--max-size)"
            raise SettingError(
                f"{parameter} must equal the model's fixed input size, "
                f"{format_size(model_range.max_hw)}; got {format_size(requested_hw)}."
            )
        return requested_hw

    def _resolve_max_batch(self, model_batch_size: int, target: Target) -> int:
        requested_size = self.batch or self.max_batch
        if model_batch_size <= 0:  # dynamic
            return requested_size or target.max_batch
        if requested_size not in {None, model_batch_size}:
            parameter = "batch" if self.batch else "max_batch"
            raise SettingError(
                f"{parameter} must equal the model's fixed batch size, {model_batch_size}; "
                f"got {requested_size}.",
                parameters=[parameter],
            )
        return model_batch_size
