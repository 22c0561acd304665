"""Anchor-free heads. Each level outputs 4 x 16 box logits, followed by one logit per class."""

import math

import torch
from torch import Tensor, nn

from tassel_export.models.layers.blocks import (
    ConvNormSiLU,
    Foldable,
    build_conv_from_weights,
    get_bias,
)

BIN_COUNT = 16  # of the distance distribution of each box edge
BOX_CHANNELS = 4 * BIN_COUNT
STRIDES = (8, 16, 32)


def _build_output_conv(in_channels: int, out_channels: int, initial_bias: float) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, 1)
    nn.init.constant_(get_bias(conv), initial_bias)
    return conv


def _compute_class_prior(class_count: int, stride: int) -> float:
    """Return the initial class bias, which assumes 5 objects in a 640 px image."""
    return math.log(5 / class_count / (640 / stride) ** 2)


class Detect(nn.Module):
    """The decoupled head of YOLOv8: one box branch and one class branch per level."""

    def __init__(self, level_channels: list[int], hidden_channels: int, class_count: int) -> None:
        super().__init__()

        def build_branch(in_channels: int, out_channels: int, initial_bias: float) -> nn.Module:
            return nn.Sequential(
                ConvNormSiLU(in_channels, hidden_channels, 3),
                ConvNormSiLU(hidden_channels, hidden_channels, 3),
                _build_output_conv(hidden_channels, out_channels, initial_bias),
            )

        self.boxes = nn.ModuleList(
            build_branch(channels, BOX_CHANNELS, initial_bias=1) for channels in level_channels
        )
        self.classes = nn.ModuleList(
            build_branch(channels, class_count, _compute_class_prior(class_count, stride))
            for channels, stride in zip(level_channels, STRIDES, strict=True)
        )

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        return [
            torch.cat([box_branch(x), class_branch(x)], dim=1)
            for x, box_branch, class_branch in zip(levels, self.boxes, self.classes, strict=True)
        ]


class LiSCDetect(nn.Module):
    """The head of RALSD-YOLO. All levels share its weights, and its group norms span the tile."""

    def __init__(self, level_channels: list[int], hidden_channels: int, class_count: int) -> None:
        super().__init__()

        def build_layer(in_channels: int, kernel_size: int) -> nn.Module:
            padding = kernel_size // 2
            return nn.Sequential(
                nn.Conv2d(in_channels, hidden_channels, kernel_size, padding=padding, bias=False),
                nn.GroupNorm(math.gcd(16, hidden_channels), hidden_channels),
                nn.SiLU(),
            )

        self.entries = nn.ModuleList(build_layer(channels, 1) for channels in level_channels)
        self.tower = nn.Sequential(build_layer(hidden_channels, 3), build_layer(hidden_channels, 3))
        self.boxes = ScaledBoxes(hidden_channels, len(level_channels))
        class_prior = _compute_class_prior(class_count, stride=16)
        self.classes = _build_output_conv(hidden_channels, class_count, class_prior)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        features = [
            self.tower(projection(x)) for projection, x in zip(self.entries, levels, strict=True)
        ]
        return [
            torch.cat([box_logits, self.classes(x)], dim=1)
            for x, box_logits in zip(features, self.boxes(features), strict=True)
        ]


class ScaledBoxes(Foldable):
    """One box convolution that all levels share, multiplied by a learned scale per level."""

    def __init__(self, in_channels: int, level_count: int) -> None:
        super().__init__()
        self.conv = _build_output_conv(in_channels, BOX_CHANNELS, initial_bias=1)
        self.scales = nn.Parameter(torch.ones(level_count))

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        return [self.conv(x) * scale for x, scale in zip(levels, self.scales, strict=True)]

    def fold_layers(self) -> nn.Module:
        return _PerLevelConvs(
            build_conv_from_weights(scale * self.conv.weight, scale * get_bias(self.conv))
            for scale in self.scales
        )


class _PerLevelConvs(nn.ModuleList):
    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        return [conv(x) for conv, x in zip(self, levels, strict=True)]
