"""YOLOv7, with the three changes of Tassel-YOLO (Drones 7(8), 492, 2023) as ablation switches."""

from collections.abc import Set

import torch
from torch import Tensor, nn

from tassel_edge.array_types import Float32Array
from tassel_export.models.base import Architecture, Targets
from tassel_export.models.layers.attention import GAM
from tassel_export.models.layers.blocks import ConvNormSiLU, LayerFactory, RepConv, upsample_2x
from tassel_export.models.layers.slim_neck import GSConv, VoVGSCSP
from tassel_export.models.layers.yolov7_blocks import ELAN, MP, SPPCSPC, IDetect
from tassel_export.models.losses.anchor_based import (
    ANCHORS_PER_CELL,
    DEFAULT_ANCHORS_PX,
    compute_anchor_loss,
    decode_anchor_boxes,
    fit_anchors_to_boxes,
)
from tassel_export.models.losses.iou import compute_ciou, compute_siou


class YoloV7(Architecture):
    """The anchor-based YOLOv7 detector.

    Args:
        class_count: The number of object classes.
        switches: `g` adds GAM at the neck's three inputs, `s` selects the slim neck, and `siou`
            replaces CIoU with SIoU in the loss.
        width_multiplier: The factor applied to every channel count.

    Attributes:
        anchors_px: (level, anchor, 2) anchor widths and heights.
    """

    strides = (8, 16, 32)
    anchors_per_cell = ANCHORS_PER_CELL
    nms_iou = 0.6
    halo_px = 1792
    anchors_px: Tensor

    def __init__(
        self, class_count: int, switches: Set[str] = frozenset(), width_multiplier: float = 1
    ) -> None:
        super().__init__()
        c32, c64, c128, c256, c512, c1024 = (
            int(channels * width_multiplier) for channels in (32, 64, 128, 256, 512, 1024)
        )
        neck_layer: LayerFactory = GSConv if "s" in switches else ConvNormSiLU
        self._iou_function = compute_siou if "siou" in switches else compute_ciou
        self.register_buffer("anchors_px", torch.tensor(DEFAULT_ANCHORS_PX, dtype=torch.float32))

        def build_elan(in_channels: int, hidden_channels: int, out_channels: int) -> nn.Module:
            return ELAN(in_channels, hidden_channels, hidden_channels, out_channels, concat_step=2)

        def build_attention(channels: int) -> nn.Module:
            return GAM(channels) if "g" in switches else nn.Identity()

        def build_fusion_block(in_channels: int, out_channels: int) -> nn.Module:
            if "s" in switches:
                return VoVGSCSP(in_channels, out_channels, expansion=0.5)
            return ELAN(in_channels, out_channels, out_channels // 2, out_channels, concat_step=1)

        def build_head(channels: int, stride: int) -> nn.Module:
            return nn.Sequential(
                RepConv(channels, 2 * channels),
                nn.SiLU(),
                IDetect(2 * channels, class_count, stride),
            )

        self.stem = nn.Sequential(
            ConvNormSiLU(3, c32, 3),
            ConvNormSiLU(c32, c64, 3, 2),
            ConvNormSiLU(c64, c64, 3),
            ConvNormSiLU(c64, c128, 3, 2),
            build_elan(c128, c64, c256),
        )
        self.stage8 = nn.Sequential(MP(c256, c128, ConvNormSiLU), build_elan(c256, c128, c512))
        self.stage16 = nn.Sequential(MP(c512, c256, ConvNormSiLU), build_elan(c512, c256, c1024))
        self.stage32 = nn.Sequential(MP(c1024, c512, ConvNormSiLU), build_elan(c1024, c256, c1024))

        self.enter32 = nn.Sequential(build_attention(c1024), SPPCSPC(c1024, c512, neck_layer))
        self.enter16 = nn.Sequential(neck_layer(c1024, c256, 1, 1), build_attention(c256))
        self.enter8 = nn.Sequential(neck_layer(c512, c128, 1, 1), build_attention(c128))
        self.up16 = neck_layer(c512, c256, 1, 1)
        self.top16 = build_fusion_block(c512, c256)
        self.up8 = neck_layer(c256, c128, 1, 1)
        self.out8 = build_fusion_block(c256, c128)
        self.down16 = MP(c128, c128, neck_layer)
        self.out16 = build_fusion_block(c512, c256)
        self.down32 = MP(c256, c256, neck_layer)
        self.out32 = build_fusion_block(c1024, c512)
        self.heads = nn.ModuleList(map(build_head, (c128, c256, c512), self.strides))

    def forward(self, images_rgb: Tensor) -> list[Tensor]:
        features8 = self.stage8(self.stem(images_rgb))
        features16 = self.stage16(features8)
        top32 = self.enter32(self.stage32(features16))
        top16 = self.top16(torch.cat([self.enter16(features16), upsample_2x(self.up16(top32))], 1))
        out8 = self.out8(torch.cat([self.enter8(features8), upsample_2x(self.up8(top16))], 1))
        out16 = self.out16(torch.cat([self.down16(out8), top16], 1))
        out32 = self.out32(torch.cat([self.down32(out16), top32], 1))
        return [head(x) for head, x in zip(self.heads, (out8, out16, out32), strict=True)]

    def decode_outputs(self, raw_outputs: list[Tensor]) -> list[Tensor]:
        outputs = []
        for logits, anchors_px, stride in zip(
            raw_outputs, self.anchors_px, self.strides, strict=True
        ):
            sigmoids = torch.unflatten(logits.sigmoid(), 1, (ANCHORS_PER_CELL, -1))
            offsets, sizes = decode_anchor_boxes(
                sigmoids[:, :, :2], sigmoids[:, :, 2:4], anchors_px[..., None, None] / stride
            )
            objectness = sigmoids[:, :, 4:5]
            class_scores = sigmoids[:, :, 5:]
            # With a single class, the class logit is never trained.
            scores = objectness if class_scores.shape[2] == 1 else objectness * class_scores
            output = torch.cat([sizes / 2 - offsets, sizes / 2 + offsets, scores], dim=2)
            outputs.append(output.flatten(1, 2))
        return outputs

    def compute_loss(self, raw_outputs: list[Tensor], targets: Targets) -> Tensor:
        return compute_anchor_loss(
            raw_outputs, self.anchors_px, self.strides, targets, self._iou_function
        )

    def fit_anchors(self, boxes_wh_px: Float32Array) -> None:
        self.anchors_px.copy_(fit_anchors_to_boxes(self.anchors_px, torch.from_numpy(boxes_wh_px)))
