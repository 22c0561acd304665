"""The interface that the trainer and the exporter require of a network."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tassel_edge.array_types import Float32Array

LOSS_WEIGHT_STRIDE_PX = 8


class Targets(NamedTuple):
    """The labels of a batch, padded with empty boxes to the largest label count M.

    Attributes:
        boxes_px: (N, M, 4) left, top, right, bottom.
        class_ids: (N, M) class indices.
        loss_weights: (N, H / 8, W / 8) weight of the score loss at each position; usually 1.
    """

    boxes_px: Tensor
    class_ids: Tensor
    loss_weights: Tensor

    def get_loss_weights(self, points_px: Tensor) -> Tensor:
        """Return the (N, P) loss weights at the (P, 2) x, y coordinates `points_px`."""
        x, y = (points_px // LOSS_WEIGHT_STRIDE_PX).long().unbind(-1)
        return self.loss_weights[:, y, x]


class Architecture(nn.Module, ABC):
    """Base class of the detectors.

    The first convolution that a subclass registers must be the only one that reads the image,
    because the exporter folds the input normalization into it.

    Attributes:
        strides: The stride of each output tensor, in input pixels.
        anchors_per_cell: The number of boxes that each output cell predicts.
        size_multiple: The input height and width must be multiples of this.
        object_px: The object size that the network is trained at.
        nms_iou: The IoU threshold of non-maximum suppression (NMS).
        neck_module_names: The modules whose outputs are the head's inputs.
        halo_px: The radius of a cell's receptive field, or None if it spans the entire tile.
        window_px: The tile size if `halo_px` is None. None selects the training crop size.
        teacher_view_count: The number of image orientations to pseudo-label in, on a CPU.
        is_exportable: False for a network that only produces pseudo-labels.
    """

    strides: tuple[int, ...]
    anchors_per_cell = 1
    size_multiple = 32
    object_px: float = 31
    nms_iou = 0.5
    neck_module_names: tuple[str, ...] = ("out8", "out16", "out32")
    halo_px: int | None
    window_px: int | None = None
    teacher_view_count = 8
    is_exportable = True

    @abstractmethod
    def forward(self, images_rgb: Tensor) -> list[Tensor]:
        """Return one raw output tensor per stride, for (N, 3, H, W) values in [0, 1]."""

    @abstractmethod
    def decode_outputs(self, raw_outputs: list[Tensor]) -> list[Tensor]:
        """Convert `raw_outputs` to the output format of exported models.

        The channels of each anchor are the distances from the cell center to the left, top, right
        and bottom edges, in strides, followed by one score per class.
        """

    @abstractmethod
    def compute_loss(self, raw_outputs: list[Tensor], targets: Targets) -> Tensor:
        """Return the mean loss of a batch."""

    def fit_anchors(self, boxes_wh_px: Float32Array) -> None:
        """Fit the anchors, if any, to the (n, 2) training box sizes before the first step."""


def to_network_input(images_bgr: Tensor) -> Tensor:
    """Convert (N, H, W, 3) uint8 BGR to (N, 3, H, W) RGB in [0, 1], with channels-last memory."""
    blue, green, red = images_bgr.unbind(-1)
    return torch.stack([red, green, blue], -1).permute(0, 3, 1, 2).float().div_(255)


def compute_cell_centers(output: Tensor, stride: int) -> Tensor:
    """Return the (H * W, 2) x, y pixel coordinates of the cell centers of a (..., H, W) tensor."""
    height, width = output.shape[-2:]
    ys = torch.arange(height, device=output.device) + 0.5
    xs = torch.arange(width, device=output.device) + 0.5
    return torch.cartesian_prod(ys, xs).flip(1) * stride
