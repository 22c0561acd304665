"""Task-aligned assignment (Feng et al., 2021): each label trains its best-predicting cells."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tassel_export.models.base import Targets
from tassel_export.models.losses.iou import compute_ciou

_MIN_SIDE_PX = 16  # a narrower box could lie between cell centers and get no positive


class Positives(NamedTuple):
    """The cells that are assigned to a label. Every tensor has one element per positive.

    Attributes:
        image_indices: The index in the batch.
        label_indices: The index among the image's labels.
        cell_indices: The index among the image's output cells.
        target_scores: The score that the cell is trained to predict.
    """

    image_indices: Tensor
    label_indices: Tensor
    cell_indices: Tensor
    target_scores: Tensor


class LossTerms(NamedTuple):
    """Unweighted loss terms, summed over a batch. Each architecture applies its own weights.

    Attributes:
        box_loss: The sum of 1 - CIoU over the positives, weighted by their target scores.
        score_loss: The sum of the binary cross-entropy over all cells and classes.
        positives: The assignment that both terms use.
    """

    box_loss: Tensor
    score_loss: Tensor
    positives: Positives


def compute_task_aligned_loss(
    distances_px: Tensor,
    class_logits: Tensor,
    centers_px: Tensor,
    targets: Targets,
    top_k: int,
    iou_exponent: float = 1,
) -> LossTerms:
    """Assign cells to labels, and return the box and score losses.

    Args:
        distances_px: (N, cells, 4) predicted distances to the left, top, right and bottom edges.
        class_logits: (N, cells, classes) predicted logits.
        centers_px: (cells, 2) cell centers.
        targets: The labels of the batch.
        top_k: The number of cells to select per label.
        iou_exponent: The target score of a label's best cell is its CIoU to this power.
    """
    boxes_px = torch.cat(
        [centers_px - distances_px[..., :2], centers_px + distances_px[..., 2:]], dim=-1
    )
    positives = _assign_positives(boxes_px, class_logits, centers_px, targets, top_k, iou_exponent)
    image_indices, label_indices, cell_indices, target_scores = positives

    class_ids = targets.class_ids[image_indices, label_indices]
    dense_target_scores = torch.zeros_like(class_logits)
    dense_target_scores[image_indices, cell_indices, class_ids] = target_scores
    loss_weights = targets.get_loss_weights(centers_px)[..., None]
    score_loss = F.binary_cross_entropy_with_logits(
        class_logits, dense_target_scores, loss_weights, reduction="sum"
    )

    ciou = compute_ciou(
        boxes_px[image_indices, cell_indices], targets.boxes_px[image_indices, label_indices]
    )
    box_loss = (target_scores * (1 - ciou)).sum()
    return LossTerms(box_loss, score_loss, positives)


@torch.no_grad()
def _assign_positives(
    boxes_px: Tensor,
    class_logits: Tensor,
    centers_px: Tensor,
    targets: Targets,
    top_k: int,
    iou_exponent: float,
) -> Positives:
    """Select the `top_k` best-aligned cells of each label, among those centered inside its box."""
    is_inside = _find_cells_inside_boxes(centers_px, targets.boxes_px)
    image_count, label_count, cell_count = is_inside.shape
    # Few cells lie inside any one box, so process only those (label, cell) pairs.
    pair_indices = is_inside.nonzero(as_tuple=True)
    image_indices, label_indices, cell_indices = pair_indices
    ciou = compute_ciou(
        boxes_px[image_indices, cell_indices], targets.boxes_px[image_indices, label_indices]
    ).clamp(min=1e-3)
    class_ids = targets.class_ids[image_indices, label_indices]
    alignment = class_logits[image_indices, cell_indices, class_ids].sigmoid().sqrt() * ciou**6

    dense_alignment = class_logits.new_zeros(is_inside.shape).index_put_(pair_indices, alignment)
    is_selected = alignment >= dense_alignment.topk(top_k).values[image_indices, label_indices, -1]
    # A cell that several labels select is assigned to the label with the highest CIoU.
    cell_groups = image_indices * cell_count + cell_indices
    max_cell_ciou = _compute_group_max(ciou * is_selected, cell_groups, image_count * cell_count)
    # Every boolean index would synchronize with a GPU, so the mask is converted once.
    (selected,) = (is_selected & (ciou >= max_cell_ciou)).nonzero(as_tuple=True)

    image_indices, label_indices, cell_indices = (indices[selected] for indices in pair_indices)
    label_groups = image_indices * label_count + label_indices
    max_alignment, max_ciou = (
        _compute_group_max(values[selected], label_groups, image_count * label_count)
        for values in (alignment, ciou)
    )
    target_scores = max_ciou**iou_exponent * alignment[selected] / max_alignment.clamp(min=1e-30)
    return Positives(image_indices, label_indices, cell_indices, target_scores)


def _find_cells_inside_boxes(centers_px: Tensor, boxes_px: Tensor) -> Tensor:
    """Return an (N, labels, cells) mask of the cell centers inside each non-empty box."""
    top_left = boxes_px[..., None, :2]
    bottom_right = boxes_px[..., None, 2:]
    size_px = (bottom_right - top_left).clamp(min=_MIN_SIDE_PX)
    is_inside_xy = (2 * centers_px - (top_left + bottom_right)).abs() < size_px
    return is_inside_xy[..., 0] & is_inside_xy[..., 1] & (bottom_right > top_left).all(-1)


def _compute_group_max(values: Tensor, group_ids: Tensor, group_count: int) -> Tensor:
    """Return, for each of the non-negative `values`, the maximum of its group."""
    return values.new_zeros(group_count).scatter_reduce_(0, group_ids, values, "amax")[group_ids]
