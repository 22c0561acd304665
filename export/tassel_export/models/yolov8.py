"""YOLOv8n, with RALSD-YOLO's five changes (Remote Sensing 17(22), 3735, 2025) as switches."""

from collections.abc import Set

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tassel_export.models.base import Architecture, Targets, compute_cell_centers
from tassel_export.models.layers.blocks import ConvNormSiLU, upsample_2x
from tassel_export.models.layers.slim_neck import GSConv, VoVGSCSP
from tassel_export.models.layers.yolov8_blocks import SPPF, ADown, Bottleneck, C2f, RepViTBlock
from tassel_export.models.layers.yolov8_heads import (
    BIN_COUNT,
    BOX_CHANNELS,
    STRIDES,
    Detect,
    LiSCDetect,
)
from tassel_export.models.losses.task_aligned import Positives, compute_task_aligned_loss

_BOX_LOSS_WEIGHT = 7.5
_CLASS_LOSS_WEIGHT = 0.5
_DFL_WEIGHT = 1.5
_ASSIGNMENT_TOP_K = 10


class YoloV8(Architecture):
    """The anchor-free YOLOv8n detector.

    Args:
        class_count: The number of object classes.
        switches: `r` selects RepViT blocks with EMA, `a` ADown, `l` SPPF-LSKA, `s` the slim neck,
            and `d` the LiSCDetect head.
        width_multiplier: The factor applied to every channel count.
    """

    strides = STRIDES

    def __init__(
        self, class_count: int, switches: Set[str] = frozenset(), width_multiplier: float = 1
    ) -> None:
        super().__init__()
        # The channel counts at strides 2 to 32.
        c2, c4, c8, c16, c32 = (
            int(channels * width_multiplier) for channels in (16, 32, 64, 128, 256)
        )
        # EMA and LiSCDetect normalize over the entire tile.
        self.halo_px = None if switches & {"r", "d"} else 1120
        backbone_downsampler = ADown if "a" in switches else _build_strided_conv
        neck_layer = GSConv if "s" in switches else ConvNormSiLU
        head_class = LiSCDetect if "d" in switches else Detect

        def build_c2f(channels: int, depth: int) -> nn.Module:
            half = channels // 2
            units = (
                RepViTBlock(half) if "r" in switches else Bottleneck(half, residual=True)
                for _ in range(depth)
            )
            return C2f(channels, channels, units)

        def build_stage(in_channels: int, out_channels: int, depth: int) -> nn.Sequential:
            downsampler = backbone_downsampler(in_channels, out_channels)
            return nn.Sequential(downsampler, build_c2f(out_channels, depth))

        def build_fusion_block(in_channels: int, out_channels: int) -> nn.Module:
            if "s" in switches:
                return VoVGSCSP(in_channels, out_channels, expansion=1)
            return C2f(in_channels, out_channels, [Bottleneck(out_channels // 2, residual=False)])

        self.stem = nn.Sequential(
            _build_strided_conv(3, c2), _build_strided_conv(c2, c4), build_c2f(c4, depth=1)
        )
        self.stage8 = build_stage(c4, c8, depth=2)
        self.stage16 = build_stage(c8, c16, depth=2)
        self.stage32 = build_stage(c16, c32, depth=1).append(SPPF(c32, use_lska="l" in switches))
        self.top16 = build_fusion_block(c32 + c16, c16)
        self.out8 = build_fusion_block(c16 + c8, c8)
        self.down16 = neck_layer(c8, c8, 3, 2)
        self.out16 = build_fusion_block(c8 + c16, c16)
        self.down32 = neck_layer(c16, c16, 3, 2)
        self.out32 = build_fusion_block(c16 + c32, c32)
        self.head = head_class([c8, c16, c32], c8, class_count)

    def forward(self, images_rgb: Tensor) -> list[Tensor]:
        features8 = self.stage8(self.stem(images_rgb))
        features16 = self.stage16(features8)
        features32 = self.stage32(features16)
        top16 = self.top16(torch.cat([upsample_2x(features32), features16], dim=1))
        out8 = self.out8(torch.cat([upsample_2x(top16), features8], dim=1))
        out16 = self.out16(torch.cat([self.down16(out8), top16], dim=1))
        out32 = self.out32(torch.cat([self.down32(out16), features32], dim=1))
        raw_outputs: list[Tensor] = self.head([out8, out16, out32])
        return raw_outputs

    def decode_outputs(self, raw_outputs: list[Tensor]) -> list[Tensor]:
        outputs = []
        for logits in raw_outputs:
            box_logits = logits[:, :BOX_CHANNELS].permute(0, 2, 3, 1)
            bin_logits = torch.unflatten(box_logits, 3, (4, BIN_COUNT))
            distances = _compute_expected_distances(bin_logits).permute(0, 3, 1, 2)
            outputs.append(torch.cat([distances, logits[:, BOX_CHANNELS:].sigmoid()], dim=1))
        return outputs

    def compute_loss(self, raw_outputs: list[Tensor], targets: Targets) -> Tensor:
        predictions = torch.cat([level.flatten(2).transpose(1, 2) for level in raw_outputs], dim=1)
        centers_px, strides_px = _build_cell_grid(raw_outputs)
        bin_logits = torch.unflatten(predictions[..., :BOX_CHANNELS], 2, (4, BIN_COUNT))
        class_logits = predictions[..., BOX_CHANNELS:]
        distances_px = _compute_expected_distances(bin_logits) * strides_px

        terms = compute_task_aligned_loss(
            distances_px, class_logits, centers_px, targets, top_k=_ASSIGNMENT_TOP_K
        )
        dfl = _compute_dfl(bin_logits, centers_px, strides_px, targets, terms.positives)
        target_scores = terms.positives.target_scores
        total_loss = (
            _BOX_LOSS_WEIGHT * terms.box_loss
            + _CLASS_LOSS_WEIGHT * terms.score_loss
            + _DFL_WEIGHT * (target_scores * dfl).sum()
        )
        return total_loss / target_scores.sum().clamp(min=1)


def _build_strided_conv(in_channels: int, out_channels: int) -> nn.Module:
    return ConvNormSiLU(in_channels, out_channels, kernel_size=3, stride=2)


def _build_cell_grid(raw_outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the (cells, 2) centers and the (cells, 1) strides of all levels, in pixels."""
    centers_px = []
    strides_px = []
    for output, stride in zip(raw_outputs, STRIDES, strict=True):
        level_centers_px = compute_cell_centers(output, stride)
        centers_px.append(level_centers_px)
        strides_px.append(torch.full_like(level_centers_px[:, :1], stride))
    return torch.cat(centers_px), torch.cat(strides_px)


def _compute_expected_distances(bin_logits: Tensor) -> Tensor:
    """Return the (..., 4) expected bin indices of the (..., 4, BIN_COUNT) `bin_logits`.

    One block-diagonal matrix product is much faster than four matrix-vector products.
    """
    bin_indices = torch.arange(BIN_COUNT, dtype=bin_logits.dtype, device=bin_logits.device)
    projection = torch.eye(4).to(bin_indices)[:, None] * bin_indices[:, None]
    return bin_logits.softmax(dim=-1).flatten(-2) @ projection.flatten(0, 1)


def _compute_dfl(
    bin_logits: Tensor,
    centers_px: Tensor,
    strides_px: Tensor,
    targets: Targets,
    positives: Positives,
) -> Tensor:
    """Return the distribution focal loss (DFL) of each positive.

    Each target distance is interpolated linearly between its two adjacent bins.
    """
    image_indices, label_indices, cell_indices, _ = positives
    target_boxes_px = targets.boxes_px[image_indices, label_indices]
    offsets_px = target_boxes_px - centers_px[cell_indices].repeat(1, 2)
    distances = offsets_px * offsets_px.new_tensor([-1, -1, 1, 1]) / strides_px[cell_indices]
    distances = distances.clamp(0, BIN_COUNT - 1.01)
    bin_weights = F.relu(1 - (distances[..., None] - torch.arange(BIN_COUNT).to(distances)).abs())
    log_probabilities = bin_logits[image_indices, cell_indices].log_softmax(-1)
    return -(bin_weights * log_probabilities).sum(-1).mean(-1)
