"""Differentiable IoU variants. Boxes are left, top, right, bottom; leading axes broadcast."""

import math

import torch
from torch import Tensor

_EPSILON = 1e-7


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the intersection over union (IoU) of boxes `a` and `b`."""
    intersection_wh = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0)
    return _compute_area(intersection_wh) / (
        _compute_area(_compute_size(a))
        + _compute_area(_compute_size(b))
        - _compute_area(intersection_wh)
        + _EPSILON
    )


def compute_ciou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU minus penalties for center distance and aspect ratio (Zheng et al., 2020)."""
    iou = compute_iou(a, b)
    enclosing_wh = _compute_enclosing_size(a, b)
    offset_xy = _compute_center_offset(a, b)
    distance_penalty = offset_xy.square().sum(-1) / (enclosing_wh.square().sum(-1) + _EPSILON)
    aspect_penalty = (2 / math.pi * (_compute_aspect_angle(a) - _compute_aspect_angle(b))).square()
    aspect_weight: Tensor = (aspect_penalty / (1 - iou + aspect_penalty + _EPSILON)).detach()
    return iou - distance_penalty - aspect_weight * aspect_penalty


def compute_siou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU minus an angle-weighted distance cost and a shape cost (Gevorgyan, 2022)."""
    enclosing_wh = _compute_enclosing_size(a, b)
    offset_xy = _compute_center_offset(a, b)
    # The paper's 1 - 2 sin^2(arcsin(dy / distance) - pi / 4), without its NaN at equal centers.
    angle_cost = 2 * _compute_area(offset_xy).abs() / (offset_xy.square().sum(-1) + _EPSILON)
    distance_cost = -torch.expm1(
        (angle_cost[..., None] - 2) * (offset_xy / (enclosing_wh + _EPSILON)).square()
    )
    size_difference = (_compute_size(a) - _compute_size(b)).abs()
    shape_cost = torch.expm1(
        -size_difference / (_compute_size(a).maximum(_compute_size(b)) + _EPSILON)
    ).pow(4)
    return compute_iou(a, b) - (distance_cost + shape_cost).sum(-1) / 2


def _compute_enclosing_size(a: Tensor, b: Tensor) -> Tensor:
    """Return the width and height of the smallest box that encloses `a` and `b`."""
    return a[..., 2:].maximum(b[..., 2:]) - a[..., :2].minimum(b[..., :2])


def _compute_center_offset(a: Tensor, b: Tensor) -> Tensor:
    return (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2


def _compute_size(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def _compute_area(size_wh: Tensor) -> Tensor:
    return size_wh[..., 0] * size_wh[..., 1]


def _compute_aspect_angle(boxes: Tensor) -> Tensor:
    size_wh = _compute_size(boxes)
    return torch.atan2(size_wh[..., 0], size_wh[..., 1] + _EPSILON)
