"""Constants and helpers that the tests of tassel_export share. This module requires PyTorch."""

import torch
from torch import nn

from tassel_export.models.layers.yolov8_heads import ScaledBoxes

INT8_VARIANTS = ["int8", "int8-tensorrt"]
VARIANTS = ["fp32", "fp16", *INT8_VARIANTS]  # the file name suffixes of a complete export


def randomize_normalization(network):
    """Randomize the norm layers and box scales of `network`, and return it in eval mode.

    A newly initialized norm layer is the identity or zero, which would hide an incorrect fold.
    """
    torch.manual_seed(0)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d | nn.GroupNorm):
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, 0, 0.2)
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.running_var, 0.5, 1.5)
            nn.init.normal_(module.running_mean, 0, 0.2)
        if isinstance(module, ScaledBoxes):
            nn.init.uniform_(module.scales, 0.5, 1.5)
    return network.eval()
