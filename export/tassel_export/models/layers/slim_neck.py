"""GSConv and VoVGSCSP (Li et al., 2022): the slim neck of RALSD-YOLO and Tassel-YOLO."""

import torch
from torch import Tensor, nn

from tassel_export.models.layers.blocks import ConvNorm, ConvNormSiLU


class GSConv(nn.Module):
    """A dense convolution and a depthwise convolution of its output, concatenated and shuffled."""

    shuffle: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        *,
        use_activation: bool = True,
    ) -> None:
        super().__init__()
        half = out_channels // 2
        layer_class = ConvNormSiLU if use_activation else ConvNorm
        self.dense = layer_class(in_channels, half, kernel_size, stride)
        self.depthwise = layer_class(half, half, 5, groups=half)
        even_then_odd_indices = torch.arange(out_channels).view(half, 2).T.flatten()
        self.register_buffer("shuffle", even_then_odd_indices, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        dense = self.dense(x)
        concatenated = torch.cat([dense, self.depthwise(dense)], dim=1)
        if torch.compiler.is_exporting():
            # This becomes a Gather node, which the exporter folds into convolution weights.
            return concatenated.index_select(1, self.shuffle)
        # Strided slices give the same order and preserve the channels-last memory format.
        return torch.cat([concatenated[:, 0::2], concatenated[:, 1::2]], dim=1)


class VoVGSCSP(nn.Module):
    """A cross-stage partial block around one GSConv bottleneck.

    `expansion` is the ratio of the bottleneck's hidden channels to its input channels.
    """

    def __init__(self, in_channels: int, out_channels: int, expansion: float) -> None:
        super().__init__()
        half = out_channels // 2
        hidden_channels = int(expansion * half)
        self.enter = ConvNormSiLU(in_channels, half)
        self.bypass = ConvNormSiLU(in_channels, half)
        self.bottleneck = nn.Sequential(
            GSConv(half, hidden_channels), GSConv(hidden_channels, half, 3, use_activation=False)
        )
        self.shortcut = ConvNorm(half, half)
        self.merge = ConvNormSiLU(out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.enter(x)
        main_branch = self.bottleneck(projected) + self.shortcut(projected)
        y: Tensor = self.merge(torch.cat([self.bypass(x), main_branch], dim=1))
        return y
