"""The anchor-free detector structure that Swift and the teacher networks share."""

import torch
from torch import Tensor, nn

from tassel_export.models.base import Architecture, Targets, compute_cell_centers
from tassel_export.models.layers.blocks import upsample_2x
from tassel_export.models.losses.task_aligned import compute_task_aligned_loss

_INITIAL_SCORE_LOGIT = -4.6  # a score of 1%
_BOX_LOSS_WEIGHT = 2.5
_ASSIGNMENT_TOP_K = 6
# At 1, a tassel whose extent is uncertain scores under the threshold, even if fully visible.
_TARGET_IOU_EXPONENT = 0.3


class TwoLevelDetector(Architecture):
    """A detector with features at strides 8 and 16, and one output at stride 8.

    Images are resized to one object size, so levels with larger strides add little accuracy.

    Args:
        stem: Maps the image to stride 4.
        detail: Maps the output of `stem` to stride 8.
        context: Maps the output of `detail` to stride 16.
        narrow: Projects the output of `context` to the channel count of `detail`.
        mix: Fuses the sum of both levels.
        head: Predicts four distances and one logit per class.
    """

    strides = (8,)
    neck_module_names = ("mix",)

    def __init__(
        self,
        *,
        stem: nn.Module,
        detail: nn.Module,
        context: nn.Module,
        narrow: nn.Module,
        mix: nn.Module,
        head: nn.Conv2d,
    ) -> None:
        super().__init__()
        self.stem = stem
        self.detail = detail
        self.context = context
        self.narrow = narrow
        self.mix = mix
        self.head = head
        # The initial boxes measure object_px on each side.
        distance_biases = [self.object_px / 2 / self.strides[0]] * 4
        score_biases = [_INITIAL_SCORE_LOGIT] * (head.out_channels - 4)
        head.bias = nn.Parameter(torch.tensor(distance_biases + score_biases))

    def forward(self, images_rgb: Tensor) -> list[Tensor]:
        detail = self.detail(self.stem(images_rgb))
        context = upsample_2x(self.narrow(self.context(detail)))
        return [self.head(self.mix(detail + context))]

    def decode_outputs(self, raw_outputs: list[Tensor]) -> list[Tensor]:
        (output,) = raw_outputs
        return [torch.cat([output[:, :4].abs(), output[:, 4:].sigmoid()], dim=1)]

    def compute_loss(self, raw_outputs: list[Tensor], targets: Targets) -> Tensor:
        (output,) = raw_outputs
        (stride,) = self.strides
        predictions = output.flatten(2).transpose(1, 2)
        centers_px = compute_cell_centers(output, stride)
        distances_px = predictions[..., :4].abs() * stride
        terms = compute_task_aligned_loss(
            distances_px,
            predictions[..., 4:],
            centers_px,
            targets,
            _ASSIGNMENT_TOP_K,
            _TARGET_IOU_EXPONENT,
        )
        total_loss = _BOX_LOSS_WEIGHT * terms.box_loss + terms.score_loss
        return total_loss / terms.positives.target_scores.sum().clamp(min=len(predictions))
