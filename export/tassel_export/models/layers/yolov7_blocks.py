"""The blocks of YOLOv7. Tassel-YOLO's slim neck passes GSConv as their `layer_factory`."""

import math

import torch
from torch import Tensor, nn

from tassel_export.models.layers.blocks import (
    ConvNormSiLU,
    Foldable,
    LayerFactory,
    apply_pyramid_pooling,
    build_conv_from_weights,
    get_bias,
)


class ELAN(nn.Module):
    """Efficient layer aggregation: two 1x1 projections, and a chain of four 3x3 layers on one.

    Both projections and every `concat_step`-th output of the chain are concatenated.
    """

    def __init__(
        self,
        in_channels: int,
        projection_channels: int,
        chain_channels: int,
        out_channels: int,
        concat_step: int,
    ) -> None:
        super().__init__()
        self.bypass = ConvNormSiLU(in_channels, projection_channels)
        self.enter = ConvNormSiLU(in_channels, projection_channels)
        self.chain = nn.ModuleList(
            ConvNormSiLU(channels, chain_channels, 3)
            for channels in (projection_channels, chain_channels, chain_channels, chain_channels)
        )
        concat_channels = 2 * projection_channels + 4 // concat_step * chain_channels
        self.merge = ConvNormSiLU(concat_channels, out_channels)
        self._concat_step = concat_step

    def forward(self, x: Tensor) -> Tensor:
        features = [self.enter(x)]
        for layer in self.chain:
            features.append(layer(features[-1]))
        selected_features = features[:: -self._concat_step]
        y: Tensor = self.merge(torch.cat([*selected_features, self.bypass(x)], dim=1))
        return y


class MP(nn.Module):
    """Downsampling by 2: a strided-convolution branch concatenated with a max-pooling branch."""

    def __init__(self, in_channels: int, branch_channels: int, layer_factory: LayerFactory) -> None:
        super().__init__()
        self.strided = nn.Sequential(
            layer_factory(in_channels, branch_channels, 1, 1),
            layer_factory(branch_channels, branch_channels, 3, 2),
        )
        self.pooled = nn.Sequential(
            nn.MaxPool2d(2), layer_factory(in_channels, branch_channels, 1, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.strided(x), self.pooled(x)], dim=1)


class SPPCSPC(nn.Module):
    """Spatial pyramid pooling inside a cross-stage partial block."""

    def __init__(self, in_channels: int, out_channels: int, layer_factory: LayerFactory) -> None:
        super().__init__()
        self.before = nn.Sequential(
            layer_factory(in_channels, out_channels, 1, 1),
            layer_factory(out_channels, out_channels, 3, 1),
            layer_factory(out_channels, out_channels, 1, 1),
        )
        self.after = nn.Sequential(
            layer_factory(4 * out_channels, out_channels, 1, 1),
            layer_factory(out_channels, out_channels, 3, 1),
        )
        self.bypass = layer_factory(in_channels, out_channels, 1, 1)
        self.merge = layer_factory(2 * out_channels, out_channels, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.after(apply_pyramid_pooling(self.before(x)))
        y: Tensor = self.merge(torch.cat([pooled, self.bypass(x)], dim=1))
        return y


class IDetect(Foldable):
    """The output convolution of one level, with a learned input offset and output gain.

    The paper calls the offset and the gain "implicit knowledge". The channels of each of the three
    anchors are x, y, width, height, objectness and one logit per class.
    """

    def __init__(self, in_channels: int, class_count: int, stride: int) -> None:
        super().__init__()
        out_channels = 3 * (5 + class_count)
        self.offset = nn.Parameter(0.02 * torch.randn(in_channels, 1, 1))
        self.conv = nn.Conv2d(in_channels, out_channels, 1)
        self.gain = nn.Parameter(1 + 0.02 * torch.randn(out_channels, 1, 1))
        # The prior probabilities assume 8 objects in a 640 px image.
        anchor_biases = get_bias(self.conv).detach().view(3, -1)
        anchor_biases[:, 4] += math.log(8 / (640 / stride) ** 2)
        anchor_biases[:, 5:] += math.log(0.6 / (class_count - 0.99))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.gain * self.conv(x + self.offset)
        return y

    def fold_layers(self) -> nn.Conv2d:
        bias = get_bias(self.conv) + self.conv.weight.flatten(1) @ self.offset.flatten()
        return build_conv_from_weights(
            self.gain[..., None] * self.conv.weight, self.gain.flatten() * bias
        )
