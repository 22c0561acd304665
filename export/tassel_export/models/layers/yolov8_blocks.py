"""The backbone and neck blocks of YOLOv8n, and their replacements in RALSD-YOLO."""

import copy
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tassel_export.models.layers.attention import EMA, LSKA
from tassel_export.models.layers.blocks import (
    ConvNorm,
    ConvNormSiLU,
    RepVGGDW,
    Rewritable,
    apply_pyramid_pooling,
    build_conv_from_weights,
    get_bias,
)


class Bottleneck(nn.Module):
    """Two 3x3 layers with an optional residual connection."""

    def __init__(self, channels: int, *, residual: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(
            ConvNormSiLU(channels, channels, 3), ConvNormSiLU(channels, channels, 3)
        )
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.body(x)
        return x + y if self.residual else y


class GELU(nn.GELU, Rewritable):
    """A GELU that is exported in a decomposed form that ONNX Runtime can fuse."""

    def rewrite_for_inference(self) -> nn.Module:
        return _DecomposedGELU()


class _DecomposedGELU(nn.Module):
    """Opset 19 has no Gelu operator, and ONNX Runtime fuses only this order of operations."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (torch.erf(x / 2**0.5) + 1) * 0.5


class RepViTBlock(nn.Module):
    """The RepViT block (Wang et al., 2024), with EMA instead of squeeze-and-excitation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.token_mixer = nn.Sequential(RepVGGDW(channels), EMA(channels))
        projection = ConvNorm(2 * channels, channels)
        nn.init.zeros_(projection.norm.weight)
        self.channel_mixer = nn.Sequential(ConvNorm(channels, 2 * channels), GELU(), projection)

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.token_mixer(x)
        y: Tensor = mixed + self.channel_mixer(mixed)
        return y


class SplitConv(Rewritable):
    """A 1x1 layer whose output channels are split into two halves."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv: nn.Module = ConvNorm(in_channels, out_channels)

    def forward(self, x: Tensor) -> list[Tensor]:
        return list(F.silu(self.conv(x)).chunk(2, dim=1))

    def rewrite_for_inference(self) -> nn.Module:
        """Return one convolution per half, which avoids the copy that a split makes."""
        assert isinstance(self.conv, nn.Conv2d)
        weights = self.conv.weight.chunk(2)
        biases = get_bias(self.conv).chunk(2)
        return _ParallelConvs(map(build_conv_from_weights, weights, biases))


class _ParallelConvs(nn.ModuleList):
    def forward(self, x: Tensor) -> list[Tensor]:
        return [F.silu(conv(x)) for conv in self]


class C2f(nn.Module):
    """A cross-stage partial block that concatenates the output of every unit in a chain.

    Each of `units` has half of `out_channels` as its input and output channel count.
    """

    def __init__(self, in_channels: int, out_channels: int, units: Iterable[nn.Module]) -> None:
        super().__init__()
        self.halves = SplitConv(in_channels, out_channels)
        self.units = nn.ModuleList(units)
        self.merge = ConvNormSiLU((2 + len(self.units)) * out_channels // 2, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        features = self.halves(x)
        for unit in self.units:
            features.append(unit(features[-1]))
        y: Tensor = self.merge(torch.cat(features, dim=1))
        return y


class ADown(Rewritable):
    """The downsampling block of YOLOv9.

    After a 2x2 average pool, half of the channels pass through a strided convolution, and the
    other half through a max pool.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.blur: nn.Module = nn.AvgPool2d(2, 1)
        self.strided = ConvNormSiLU(in_channels // 2, out_channels // 2, 3, 2)
        self.pooled = nn.Sequential(
            nn.MaxPool2d(3, 2, 1), ConvNormSiLU(in_channels // 2, out_channels // 2)
        )
        self._in_channels = in_channels

    def forward(self, x: Tensor) -> Tensor:
        first_half, second_half = self.blur(x).chunk(2, dim=1)
        return torch.cat([self.strided(first_half), self.pooled(second_half)], dim=1)

    def rewrite_for_inference(self) -> nn.Module:
        """Return a copy whose average pool is a depthwise convolution.

        Every backend has an INT8 kernel for that convolution.
        """
        rewritten = copy.deepcopy(self)
        weight = next(self.parameters()).new_full((self._in_channels, 1, 2, 2), 0.25)
        rewritten.blur = build_conv_from_weights(weight, None, groups=self._in_channels)
        return rewritten


class SPPF(nn.Module):
    """Fast spatial pyramid pooling, with optional LSKA attention on the pooled features."""

    def __init__(self, channels: int, *, use_lska: bool) -> None:
        super().__init__()
        self.narrow = ConvNormSiLU(channels, channels // 2)
        self.attention = LSKA(2 * channels) if use_lska else nn.Identity()
        self.merge = ConvNormSiLU(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.merge(self.attention(apply_pyramid_pooling(self.narrow(x))))
        return y
