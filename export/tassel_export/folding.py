"""Reparameterizing a training-time network into an equivalent, faster inference network."""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from tassel_export.models.base import Architecture
from tassel_export.models.layers.blocks import Foldable, Rewritable

ModuleT = TypeVar("ModuleT", bound=nn.Module)


@torch.no_grad()
def fold_network(network: ModuleT) -> ModuleT:
    """Return a copy of `network`, in eval mode, with every `Foldable` block folded."""
    folded_network = copy.deepcopy(network).eval()
    for name, block in list(_find_foldable_blocks(folded_network)):
        folded_network.set_submodule(name, block.fold_layers())
    return folded_network


def count_foldable_blocks(network: nn.Module) -> Counter[str]:
    """Return the number of blocks that `fold_network` replaces, by class name."""
    return Counter(type(block).__name__ for _, block in _find_foldable_blocks(network))


@torch.no_grad()
def optimize_for_inference(network: ModuleT) -> ModuleT:
    """Return a folded copy of `network` with every `Rewritable` block rewritten."""
    optimized_network = fold_network(network)
    for name, block in list(optimized_network.named_modules()):
        if isinstance(block, Rewritable):
            optimized_network.set_submodule(name, block.rewrite_for_inference())
    return optimized_network.eval()


def _find_foldable_blocks(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, Foldable]]:
    """Yield the outermost `Foldable` descendants of `parent` with their qualified names."""
    for name, child in parent.named_children():
        if isinstance(child, Foldable):
            yield prefix + name, child
        else:
            yield from _find_foldable_blocks(child, f"{prefix}{name}.")


class ExportWrapper(nn.Module):
    """An optimized copy of a network, with the input and outputs of an exported model.

    The input is (N, H, W, 3) uint8 BGR. The outputs are those of `Architecture.decode_outputs`.
    """

    def __init__(self, network: Architecture) -> None:
        super().__init__()
        self.network = optimize_for_inference(network)
        # Fold the BGR to RGB conversion and the division by 255 into the first convolution.
        first_conv = next(layer for layer in self.network.modules() if isinstance(layer, nn.Conv2d))
        first_conv.weight = nn.Parameter(first_conv.weight.flip(1) / 255)
        self.network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> list[Tensor]:
        # TensorRT accepts a uint8 input only if its consumer is a Cast, so cast before permuting.
        return self.network.decode_outputs(self.network(images.float().permute(0, 3, 1, 2)))
