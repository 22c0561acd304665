"""YOLOv7's anchor decoding, anchor fitting and loss. A prior is one anchor of one cell."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tassel_export.models.base import Targets, compute_cell_centers
from tassel_export.models.losses.iou import compute_iou

ANCHORS_PER_CELL = 3
DEFAULT_ANCHORS_PX = (
    ((12, 16), (19, 36), (40, 28)),
    ((36, 75), (76, 55), (72, 146)),
    ((142, 110), (192, 243), (459, 401)),
)
_MAX_SIZE_RATIO = 4  # between the width or height of a box and that of a matching anchor
_MIN_ANCHOR_RECALL = 0.98
_KMEANS_ITERATIONS = 30
_SIM_OTA_TOP_K = 10
_BOX_LOSS_WEIGHT = 0.05
_OBJECTNESS_LOSS_WEIGHT = 0.7
_CLASS_LOSS_WEIGHT = 0.3
_LEVEL_OBJECTNESS_WEIGHTS = (4, 1, 0.4)


class _Priors(NamedTuple):
    centers_px: Tensor  # (priors, 2)
    level_indices: Tensor  # (priors,)
    strides_px: Tensor  # (priors, 1)
    anchors_px: Tensor  # (priors, 2)


def decode_anchor_boxes(
    xy_sigmoids: Tensor, wh_sigmoids: Tensor, anchors_wh: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the offsets from the cell centers in strides, and sizes in `anchors_wh` units."""
    return 2 * xy_sigmoids - 1, wh_sigmoids * wh_sigmoids * (_MAX_SIZE_RATIO * anchors_wh)


def fit_anchors_to_boxes(anchors_px: Tensor, boxes_wh_px: Tensor) -> Tensor:
    """Return `anchors_px` if they match 98% of the boxes, else k-means anchors sorted by area."""
    flat_anchors_px = anchors_px.view(-1, 2)
    has_anchor = _match_anchor_sizes(flat_anchors_px, boxes_wh_px[:, None]).any(dim=1)
    if has_anchor.float().mean() >= _MIN_ANCHOR_RECALL:
        return anchors_px

    # Matching depends on size ratios, so cluster the logarithms. The initial centroids are evenly
    # spaced quantiles of the box area.
    log_sizes = boxes_wh_px[boxes_wh_px.prod(dim=1).argsort()].log()
    anchor_count = len(flat_anchors_px)
    initial_indices = (torch.arange(anchor_count) * 2 + 1) * len(log_sizes) // (2 * anchor_count)
    centroids = log_sizes[initial_indices]
    for _ in range(_KMEANS_ITERATIONS):
        nearest = torch.cdist(log_sizes, centroids).argmin(dim=1, keepdim=True).expand(-1, 2)
        centroids = centroids.scatter_reduce(0, nearest, log_sizes, "mean", include_self=False)
    return centroids[centroids.sum(dim=1).argsort()].exp().view_as(anchors_px)


def compute_anchor_loss(
    raw_outputs: Sequence[Tensor],
    anchors_px: Tensor,
    strides: Sequence[int],
    targets: Targets,
    iou_function: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Return the sum of the box, objectness and class losses, each averaged per level.

    Args:
        raw_outputs: One (N, anchors * (5 + classes), H, W) tensor of logits per level.
        anchors_px: (level, anchor, 2) anchor widths and heights.
        strides: The stride of each level.
        targets: The labels of the batch.
        iou_function: The IoU variant of the box loss.
    """
    predictions = torch.cat([_flatten_level(output) for output in raw_outputs], dim=1)
    priors = _build_priors(raw_outputs, anchors_px, strides)
    boxes_px = _decode_prior_boxes(predictions, priors)
    image_indices, label_indices, prior_indices = _assign_sim_ota(
        boxes_px, predictions[..., 4:], _find_candidate_priors(priors, targets), targets
    )

    iou = iou_function(
        boxes_px[image_indices, prior_indices], targets.boxes_px[image_indices, label_indices]
    )
    target_objectness = torch.zeros_like(predictions[..., 4])
    target_objectness.index_put_((image_indices, prior_indices), iou.detach().clamp(min=0))
    loss_weights = targets.get_loss_weights(priors.centers_px)
    objectness_loss = F.binary_cross_entropy_with_logits(
        predictions[..., 4], target_objectness, loss_weights, reduction="none"
    )
    class_loss = _compute_class_loss(
        predictions[image_indices, prior_indices, 5:],
        targets.class_ids[image_indices, label_indices],
    )
    positive_loss = _BOX_LOSS_WEIGHT * (1 - iou) + class_loss

    # The objectness weight is defined for a 640x640 input.
    relative_area = raw_outputs[0].shape[2] * raw_outputs[0].shape[3] * (strides[0] / 640) ** 2
    total_loss = predictions.new_zeros(())
    for level_index, level_weight in enumerate(_LEVEL_OBJECTNESS_WEIGHTS):
        is_in_level = priors.level_indices == level_index
        level_loss = positive_loss[is_in_level[prior_indices]]
        total_loss = total_loss + level_loss.sum() / max(len(level_loss), 1)
        objectness_weight = _OBJECTNESS_LOSS_WEIGHT * relative_area * level_weight
        total_loss = total_loss + objectness_weight * objectness_loss[:, is_in_level].mean()
    return total_loss


def _flatten_level(output: Tensor) -> Tensor:
    """Reshape (N, anchors * channels, H, W) to (N, H * W * anchors, channels)."""
    return torch.unflatten(output, 1, (ANCHORS_PER_CELL, -1)).permute(0, 3, 4, 1, 2).flatten(1, 3)


def _build_priors(
    raw_outputs: Sequence[Tensor], anchors_px: Tensor, strides: Sequence[int]
) -> _Priors:
    centers_per_level = [
        compute_cell_centers(output, stride).repeat_interleave(ANCHORS_PER_CELL, dim=0)
        for output, stride in zip(raw_outputs, strides, strict=True)
    ]
    centers_px = torch.cat(centers_per_level)
    level_indices = torch.cat(
        [
            torch.full_like(level_centers_px[:, 0], level_index).long()
            for level_index, level_centers_px in enumerate(centers_per_level)
        ]
    )
    anchor_indices = torch.arange(len(centers_px), device=centers_px.device) % ANCHORS_PER_CELL
    return _Priors(
        centers_px=centers_px,
        level_indices=level_indices,
        strides_px=centers_px.new_tensor(strides)[level_indices, None],
        anchors_px=anchors_px[level_indices, anchor_indices],
    )


def _decode_prior_boxes(predictions: Tensor, priors: _Priors) -> Tensor:
    """Return the (N, priors, 4) predicted left, top, right and bottom edges in pixels."""
    offsets, sizes_px = decode_anchor_boxes(
        predictions[..., :2].sigmoid(), predictions[..., 2:4].sigmoid(), priors.anchors_px
    )
    box_centers_px = priors.centers_px + offsets * priors.strides_px
    return torch.cat([box_centers_px - sizes_px / 2, box_centers_px + sizes_px / 2], dim=-1)


def _compute_class_loss(class_logits: Tensor, class_ids: Tensor) -> Tensor:
    """Return the weighted classification loss of each positive, which is 0 for a single class."""
    class_count = class_logits.shape[1]
    one_hot = F.one_hot(class_ids, class_count).to(class_logits)
    cross_entropy = F.binary_cross_entropy_with_logits(class_logits, one_hot, reduction="none")
    # The weight is defined for the 80 classes of COCO.
    weight = _CLASS_LOSS_WEIGHT * class_count / 80 if class_count > 1 else 0.0
    return weight * cross_entropy.mean(dim=1)


def _match_anchor_sizes(anchors_wh: Tensor, boxes_wh: Tensor) -> Tensor:
    """Return a mask of the pairs whose widths and heights are within `_MAX_SIZE_RATIO`."""
    is_below_max = boxes_wh < _MAX_SIZE_RATIO * anchors_wh
    is_above_min = anchors_wh < _MAX_SIZE_RATIO * boxes_wh
    return (is_below_max & is_above_min).all(dim=-1)


def _find_candidate_priors(priors: _Priors, targets: Targets) -> Tensor:
    """Return an (N, labels, priors) mask of the priors that can be assigned to each label.

    These are the matching anchors of the label's cell and of its two nearest adjacent cells.
    """
    top_left = targets.boxes_px[..., None, :2]
    bottom_right = targets.boxes_px[..., None, 2:]
    offsets = ((top_left + bottom_right) / 2 - priors.centers_px) / priors.strides_px
    dx, dy = offsets.abs().unbind(-1)
    is_adjacent = (dx.maximum(dy) < 1) & (dx.minimum(dy) <= 0.5)
    return is_adjacent & _match_anchor_sizes(priors.anchors_px, bottom_right - top_left)


@torch.no_grad()
def _assign_sim_ota(
    boxes_px: Tensor, score_logits: Tensor, candidate_masks: Tensor, targets: Targets
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the image, label and prior indices of the positives that SimOTA selects.

    Each label selects its k lowest-cost priors among the candidates of all labels in its image.
    """
    assignments = [candidate_masks.new_zeros((3, 0), dtype=torch.long)]
    for image_index, candidate_mask in enumerate(candidate_masks):
        (label_indices,) = candidate_mask.any(dim=1).nonzero(as_tuple=True)
        (prior_indices,) = candidate_mask.any(dim=0).nonzero(as_tuple=True)
        if len(prior_indices) == 0:
            continue
        iou = compute_iou(
            targets.boxes_px[image_index, label_indices, None], boxes_px[image_index, prior_indices]
        )
        class_costs = _compute_class_costs(
            score_logits[image_index, prior_indices], targets.class_ids[image_index, label_indices]
        )
        costs = class_costs - 3 * (iou + 1e-8).log()

        top_iou = iou.topk(min(_SIM_OTA_TOP_K, len(prior_indices))).values
        dynamic_k = top_iou.sum(dim=1, keepdim=True).floor().clamp(min=1)
        is_selected = costs.argsort(dim=1).argsort(dim=1) < dynamic_k
        # A prior that several labels select is assigned to the label with the lowest cost.
        (columns,) = is_selected.any(dim=0).nonzero(as_tuple=True)
        rows = costs.masked_fill(~is_selected, torch.inf).argmin(dim=0)[columns]
        image_indices = torch.full_like(columns, image_index)
        assignments.append(
            torch.stack([image_indices, label_indices[rows], prior_indices[columns]])
        )
    image_indices, label_indices, prior_indices = torch.cat(assignments, dim=1)
    return image_indices, label_indices, prior_indices


def _compute_class_costs(score_logits: Tensor, class_ids: Tensor) -> Tensor:
    """Return the (labels, priors) binary cross-entropy against the one-hot `class_ids`.

    `score_logits` has one row per prior: the objectness logit, followed by the class logits.
    """
    sigmoids = score_logits.sigmoid()
    scores = (sigmoids[:, :1] * sigmoids[:, 1:]).sqrt().clamp(1e-6, 1 - 1e-6)
    # Start from an all-zero target. Subtracting a class's logit changes its target to 1.
    costs: Tensor = -(1 - scores).log().sum(dim=1) - scores.logit()[:, class_ids].T
    return costs
