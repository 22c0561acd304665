"""A teacher network: Swift's head on a ResNet-18 backbone (He et al., 2016)."""

from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

from tassel_export.models.layers.blocks import ConvNorm, build_relu_sequence
from tassel_export.models.pretrained import load_pretrained_weights
from tassel_export.models.two_level import TwoLevelDetector

# ImageNet classifiers divide their input by this. The first batch norm removes the input's mean.
_IMAGENET_STD = 0.226
_BACKBONE_MODULE_NAMES = ("stem", "detail", "context")
# Maps the keys of ResNet18 to those of timm and torchvision.
_KEY_SUBSTITUTIONS = {
    r"^stem\.0": "conv1",
    r"^stem\.2": "layer1",
    r"^detail": "layer2",
    r"^context": "layer3",
    r"conv(\d)\.conv": r"conv\1",
    r"conv(\d)\.norm": r"bn\1",
    r"skip\.conv": "downsample.0",
    r"skip\.norm": "downsample.1",
}


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = ConvNorm(in_channels, out_channels, 3, stride)
        self.conv2 = ConvNorm(out_channels, out_channels, 3)
        self.skip = ConvNorm(in_channels, out_channels, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.conv2(F.relu(self.conv1(x))) + self.skip(x))


def _build_stage(in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        _ResidualBlock(in_channels, out_channels, stride),
        _ResidualBlock(out_channels, out_channels),
    )


class ResNet18(TwoLevelDetector):
    """A detector on the first three stages of ResNet-18, which can load ImageNet weights."""

    halo_px = 160

    def __init__(self, class_count: int) -> None:
        pool = nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        super().__init__(
            stem=nn.Sequential(ConvNorm(3, 64, 7, 2), pool, _build_stage(64, 64, stride=1)),
            detail=_build_stage(64, 128, stride=2),
            context=_build_stage(128, 256, stride=2),
            narrow=build_relu_sequence(ConvNorm(256, 128)),
            mix=build_relu_sequence(ConvNorm(128, 64, 3), ConvNorm(64, 64, 3)),
            head=nn.Conv2d(64, 4 + class_count, 1),
        )

    def load_backbone(self, path: Path) -> None:
        """Load the first three stages from the safetensors file of an ImageNet classifier."""
        backbone_state = {
            key: tensor
            for key, tensor in self.state_dict().items()
            if key.startswith(_BACKBONE_MODULE_NAMES)
        }
        load_pretrained_weights(backbone_state, path, _KEY_SUBSTITUTIONS, "ResNet-18")
        backbone_state["stem.0.conv.weight"].div_(_IMAGENET_STD)
