"""Swift, a detector designed for INT8 hardware: almost only dense convolutions and ReLUs.

It has no global pooling, so its receptive field is bounded, and tiled inference with an overlap of
`halo_px` gives the same boxes as one pass over the full image.
"""

import torch
from torch import nn

from tassel_export.models.layers.blocks import ConvNorm, RepConv, build_relu_sequence
from tassel_export.models.two_level import TwoLevelDetector

_NMS_IOU = 0.6  # in a dense row, the boxes of adjacent tassels often have an IoU above 0.5


def _build_stage(in_channels: int, out_channels: int, depth: int) -> nn.Sequential:
    return build_relu_sequence(
        ConvNorm(in_channels, out_channels, 3, 2),
        *(RepConv(out_channels, out_channels) for _ in range(depth)),
    )


class Swift(TwoLevelDetector):
    """The default detector."""

    nms_iou = _NMS_IOU
    halo_px = 128

    def __init__(self, class_count: int) -> None:
        super().__init__(
            stem=build_relu_sequence(ConvNorm(3, 32, kernel_size=4, stride=4)),
            detail=_build_stage(32, 32, depth=2),
            context=_build_stage(32, 64, depth=3),
            narrow=build_relu_sequence(ConvNorm(64, 32)),
            mix=build_relu_sequence(RepConv(32, 32), RepConv(32, 32)),
            head=nn.Conv2d(32, 4 + class_count, 1),
        )


class SwiftLarge(TwoLevelDetector):
    """A wider Swift: three times the FLOPs per pixel, on 1.66 times as many pixels."""

    object_px = 40
    nms_iou = _NMS_IOU
    halo_px = 128

    def __init__(self, class_count: int) -> None:
        super().__init__(
            stem=build_relu_sequence(ConvNorm(3, 32, kernel_size=4, stride=4)),
            detail=_build_stage(32, 64, depth=2),
            context=_build_stage(64, 96, depth=3),
            narrow=build_relu_sequence(ConvNorm(96, 64)),
            mix=build_relu_sequence(RepConv(64, 64), RepConv(64, 64)),
            head=nn.Conv2d(64, 4 + class_count, 1),
        )

    @torch.no_grad()
    def load_narrower_weights(self, swift: Swift) -> None:
        """Copy the weights of `swift` into the first channels of each layer (Chen et al., 2016).

        The remaining channels keep their random weights. The copied channels have zero weights
        for them, so this network initially computes the same outputs as `swift`.
        """
        state_dict = self.state_dict()
        for key, source in swift.state_dict().items():
            destination = state_dict[key]
            if key.startswith("head") and len(source) != len(destination):
                continue  # the class counts differ
            if source.ndim == 4:
                destination[: len(source)] = 0
            destination[tuple(map(slice, source.shape))] = source
