"""Blocks that several architectures share. Each implements its own reparameterization."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Builds a layer from in_channels, out_channels, kernel_size and stride.
LayerFactory = Callable[[int, int, int, int], nn.Module]


class Foldable(nn.Module, ABC):
    """A block whose branches and batch norms can be folded into fewer convolutions."""

    @abstractmethod
    def fold_layers(self) -> nn.Module:
        """Return a new module that is equivalent to this one in eval mode."""


class Rewritable(nn.Module, ABC):
    """A block that has a faster equivalent, which is built after its children are folded."""

    @abstractmethod
    def rewrite_for_inference(self) -> nn.Module:
        """Return a new, faster module that is equivalent to this one."""


def build_conv_from_weights(
    weight: Tensor, bias: Tensor | None, *, stride: int = 1, groups: int = 1
) -> nn.Conv2d:
    """Return a convolution with copies of `weight` and `bias`. Only odd kernels are padded."""
    out_channels, channels_per_group, kernel_size, _ = weight.shape
    conv = nn.Conv2d(
        channels_per_group * groups,
        out_channels,
        kernel_size,
        stride,
        _compute_padding(kernel_size),
        groups=groups,
        bias=False,
    )
    conv.weight = nn.Parameter(weight.detach().clone())
    conv.bias = None if bias is None else nn.Parameter(bias.detach().clone())
    return conv


def build_relu_sequence(*blocks: nn.Module) -> nn.Sequential:
    """Return `blocks` in sequence, each followed by a ReLU."""
    sequence = nn.Sequential()
    for block in blocks:
        sequence.append(block)
        sequence.append(nn.ReLU(inplace=True))
    return sequence


def get_bias(conv: nn.Conv2d) -> Tensor:
    """Return the bias of `conv`, which must have one."""
    return conv.get_parameter("bias")


def upsample_2x(x: Tensor) -> Tensor:
    """Double the height and width of `x` by nearest-neighbor interpolation."""
    y: Tensor = F.interpolate(x, scale_factor=2.0)
    return y


def apply_pyramid_pooling(x: Tensor) -> Tensor:
    """Concatenate `x` with its 5x5, 9x9 and 13x13 max pools, computed as repeated 5x5 pools."""
    levels = [x]
    for _ in range(3):
        levels.append(F.max_pool2d(levels[-1], 5, 1, 2))
    return torch.cat(levels, dim=1)


class ConvNorm(Foldable):
    """A convolution followed by a batch norm. Only odd kernels are padded."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        *,
        groups: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__()
        padding = _compute_padding(kernel_size)
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=bias
        )
        self.norm = _build_batch_norm(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(self.conv(x))
        return y

    def fold_layers(self) -> nn.Conv2d:
        return _fuse_batch_norm(self.conv, self.norm)


class ConvNormSiLU(nn.Sequential):
    """The standard YOLO layer: convolution, batch norm and SiLU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        *,
        groups: int = 1,
    ) -> None:
        super().__init__(
            ConvNorm(in_channels, out_channels, kernel_size, stride, groups=groups), nn.SiLU()
        )


class RepConv(Foldable):
    """Parallel 3x3, 1x1 and optional identity branches that fold into one 3x3 convolution."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        *,
        groups: int = 1,
        identity: bool = False,
    ) -> None:
        super().__init__()
        self.wide = ConvNorm(in_channels, out_channels, 3, stride, groups=groups)
        self.point = ConvNorm(in_channels, out_channels, 1, stride, groups=groups)
        self.identity = _build_batch_norm(in_channels) if identity else None

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.wide(x) + self.point(x)
        if self.identity is not None:
            y = y + self.identity(x)
        return y

    def fold_layers(self) -> nn.Conv2d:
        conv3x3 = self.wide.fold_layers()
        branches = [self.point.fold_layers()]
        if self.identity is not None:
            branches.append(_fuse_batch_norm(_build_identity_conv(conv3x3), self.identity))
        return _merge_parallel_convs(conv3x3, *branches)


class RepVGGDW(Foldable):
    """RepViT's token mixer: depthwise 3x3, depthwise 1x1 and identity branches, then batch norm."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.wide = ConvNorm(channels, channels, 3, groups=channels)
        self.point = nn.Conv2d(channels, channels, 1, groups=channels)
        self.norm = _build_batch_norm(channels)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(self.wide(x) + self.point(x) + x)
        return y

    def fold_layers(self) -> nn.Conv2d:
        conv3x3 = self.wide.fold_layers()
        merged = _merge_parallel_convs(conv3x3, self.point, _build_identity_conv(conv3x3))
        return _fuse_batch_norm(merged, self.norm)


def _compute_padding(kernel_size: int) -> int:
    """Return "same" padding for an odd kernel, and 0 for an even kernel, which embeds patches."""
    return kernel_size // 2 if kernel_size % 2 else 0


def _build_batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


def _fuse_batch_norm(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> nn.Conv2d:
    return nn.utils.fuse_conv_bn_eval(copy.deepcopy(conv).eval(), copy.deepcopy(norm).eval())


def _build_identity_conv(template: nn.Conv2d) -> nn.Conv2d:
    """Return a convolution with the weight shape of `template` that returns its input."""
    weight = nn.init.dirac_(torch.empty_like(template.weight), template.groups)
    bias = torch.zeros_like(get_bias(template))
    return build_conv_from_weights(weight, bias, groups=template.groups)


def _merge_parallel_convs(conv3x3: nn.Conv2d, *branches: nn.Conv2d) -> nn.Conv2d:
    """Return one convolution that computes the sum of `conv3x3` and `branches`."""
    weight = conv3x3.weight
    bias = get_bias(conv3x3)
    for branch in branches:
        # A 1x1 kernel equals a 3x3 kernel that is zero except at its center.
        padding = (3 - branch.kernel_size[0]) // 2
        weight = weight + F.pad(branch.weight, [padding] * 4)
        bias = bias + get_bias(branch)
    return build_conv_from_weights(weight, bias, stride=conv3x3.stride[0], groups=conv3x3.groups)
