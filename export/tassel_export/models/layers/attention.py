"""The attention blocks of RALSD-YOLO (EMA, LSKA) and Tassel-YOLO (GAM)."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tassel_export.models.layers.blocks import (
    ConvNorm,
    Rewritable,
    build_conv_from_weights,
    get_bias,
)

_EMA_GROUP_COUNT = 8


class EMA(Rewritable):
    """Efficient Multi-scale Attention (Ouyang et al., 2023), with one gate per channel group.

    Its means and its group norm span the entire tile, so a network that contains it has an
    unbounded receptive field.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        group_channels = channels // _EMA_GROUP_COUNT
        self.gates = nn.Conv2d(group_channels, group_channels, 1)
        self.local = nn.Conv2d(group_channels, group_channels, 3, padding=1)
        self.norm = nn.GroupNorm(group_channels, group_channels)

    def forward(self, x: Tensor) -> Tensor:
        groups = x.reshape(-1, self.norm.num_channels, *x.shape[2:])
        row_gates = self.gates(groups.mean(3, keepdim=True)).sigmoid()
        column_gates = self.gates(groups.mean(2, keepdim=True)).sigmoid()
        norm_branch = self.norm(groups * row_gates * column_gates)
        local_branch = self.local(groups)
        # Each branch is weighted by the softmax of the other branch's channel means.
        local_weights = norm_branch.mean((2, 3), keepdim=True).softmax(dim=1)
        norm_weights = local_branch.mean((2, 3), keepdim=True).softmax(dim=1)
        weighted: Tensor = local_weights * local_branch + norm_weights * norm_branch
        gate = weighted.sum(dim=1, keepdim=True).sigmoid()
        return (groups * gate).reshape(x.shape)

    def rewrite_for_inference(self) -> nn.Module:
        return FusedEMA(self)


class FusedEMA(nn.Module):
    """EMA on all groups at once, without reshaping a feature map or materializing a branch."""

    def __init__(self, ema: EMA) -> None:
        super().__init__()
        # The spatial mean of the normalized branch equals its bias, so these weights are constant.
        local_weights = ema.norm.bias.softmax(dim=0)[None]
        blend_weight = torch.tensordot(local_weights, ema.local.weight, dims=1)
        ones = torch.ones_like(local_weights)[..., None, None]
        # quantization/qdq.py keeps the convolutions of a module named `gate` in floating point.
        self.gate = nn.ModuleDict(
            {
                "lines": _build_block_diagonal_conv(ema.gates.weight, get_bias(ema.gates)),
                "gather": _build_block_diagonal_conv(ones),
                "spread": _build_block_diagonal_conv(ones.transpose(0, 1)),
            }
        )
        self.blend = _build_block_diagonal_conv(blend_weight, local_weights @ get_bias(ema.local))
        self.local = copy.deepcopy(ema.local)
        self.norm = copy.deepcopy(ema.norm)

    def forward(self, x: Tensor) -> Tensor:
        row_means = x.mean(3, keepdim=True)
        column_means = x.mean(2, keepdim=True)
        gated = x * self.gate["lines"](row_means).sigmoid()
        gated = gated * self.gate["lines"](column_means).sigmoid()
        centered = gated - gated.mean((2, 3), keepdim=True)
        variance = (centered * centered).mean((2, 3), keepdim=True)

        # The mean of a 3x3 convolution equals its kernel applied to the input mean at each tap.
        row_tap_means = _compute_tap_means(x, row_means, axis=3)
        tap_means = _compute_tap_means(row_tap_means, row_tap_means.mean(2, keepdim=True), axis=2)
        group_channels = self.norm.num_channels
        tap_means = tap_means.reshape(-1, _EMA_GROUP_COUNT, group_channels * 9)
        local_means = F.linear(tap_means, self.local.weight.flatten(1), self.local.bias)
        norm_weights = local_means.softmax(dim=2)

        gain = (norm_weights * self.norm.weight).reshape(
            -1, _EMA_GROUP_COUNT * group_channels, 1, 1
        )
        gain = gain / (variance + self.norm.eps).sqrt()
        offset = (norm_weights * self.norm.bias).sum(dim=2).reshape(-1, _EMA_GROUP_COUNT, 1, 1)
        logits = self.blend(x) + self.gate["gather"](centered * gain) + offset
        return x * torch.sigmoid(self.gate["spread"](logits))


def _build_block_diagonal_conv(weight: Tensor, bias: Tensor | None = None) -> nn.Conv2d:
    """Return a dense convolution that applies `weight` and `bias` to each EMA group.

    A grouped convolution would be equivalent, but the kernels for so few channels are slow.
    """
    identity = torch.eye(_EMA_GROUP_COUNT).to(weight)[..., None, None]
    repeated_bias = None if bias is None else bias.repeat(_EMA_GROUP_COUNT)
    return build_conv_from_weights(torch.kron(identity, weight.contiguous()), repeated_bias)


def _compute_tap_means(x: Tensor, mean: Tensor, axis: int) -> Tensor:
    """Return the mean input of each tap of a zero-padded 3-tap kernel along `axis`.

    `mean` is the mean of `x` along `axis`. The first tap never reads the last element, and the
    last tap never reads the first.
    """
    length = x.shape[axis]
    first = x.narrow(axis, 0, 1)
    last = x.narrow(axis, -1, 1)
    return torch.cat([mean - last / length, mean, mean - first / length], dim=axis)


class LSKA(nn.Module):
    """Large Separable Kernel Attention (Lau et al., 2024), with an 11x11 receptive field."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weigh = nn.Sequential(
            _build_depthwise_conv(channels, (1, 3), dilation=1),
            _build_depthwise_conv(channels, (3, 1), dilation=1),
            _build_depthwise_conv(channels, (1, 5), dilation=2),
            _build_depthwise_conv(channels, (5, 1), dilation=2),
            nn.Conv2d(channels, channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        weights: Tensor = self.weigh(x)
        return x * weights


def _build_depthwise_conv(channels: int, kernel_hw: tuple[int, int], dilation: int) -> nn.Conv2d:
    padding = (dilation * (kernel_hw[0] // 2), dilation * (kernel_hw[1] // 2))
    return nn.Conv2d(
        channels, channels, kernel_hw, padding=padding, dilation=dilation, groups=channels
    )


class GAM(nn.Module):
    """Global Attention Mechanism (Liu et al., 2021). Its receptive field is bounded."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = channels // 4
        self.channel = nn.Sequential(
            nn.Conv2d(channels, hidden_channels, 1),
            nn.ReLU(),
            nn.Conv2d(hidden_channels, channels, 1),
        )
        self.spatial = nn.Sequential(
            ConvNorm(channels, hidden_channels, 7, groups=4, bias=True),
            nn.ReLU(),
            ConvNorm(hidden_channels, channels, 7, groups=4, bias=True),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x * torch.sigmoid(self.channel(x))
        return x * torch.sigmoid(self.spatial(x))
