"""Data echoing (Choi et al., 2019): training on each batch several times, reoriented.

One core augments about 500 crops/s, and trains Swift on about 350 crops/s with bfloat16.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

import torch

from tassel_export.models.base import Targets
from tassel_export.training.data.samples import Batch

_BATCHES_BETWEEN_ECHOES = 5
SYMMETRIES = list(itertools.product((False, True), repeat=3))  # two flips and a transposition


def echo_batches(
    batches: Iterable[Batch], echo_factor: int, device: torch.device
) -> Iterator[Batch]:
    """Yield `echo_factor` reoriented batches of square crops for each input batch.

    They are selected from a sliding window, so that the echoes of a batch are not consecutive.
    """
    window_size = 1 + (echo_factor - 1) * _BATCHES_BETWEEN_ECHOES
    window: deque[Batch] = deque(maxlen=window_size)
    for images_bgr, targets in batches:
        window.append((images_bgr.to(device), Targets(*(tensor.to(device) for tensor in targets))))
        if len(window) == window_size:
            selected_batches = list(window)[::_BATCHES_BETWEEN_ECHOES]
            for batch, symmetry in zip(selected_batches, itertools.cycle(SYMMETRIES)):
                yield reorient_batch(batch, *symmetry)


def reorient_batch(batch: Batch, transpose: bool, flip_y: bool, flip_x: bool) -> Batch:
    """Flip and then transpose the images, boxes and loss weights of `batch`."""
    images_bgr, (boxes_px, class_ids, loss_weights) = batch
    side_px = images_bgr.shape[1]
    left, top, right, bottom = boxes_px.unbind(-1)
    if flip_x:
        images_bgr = images_bgr.flip(2)
        loss_weights = loss_weights.flip(2)
        left, right = side_px - right, side_px - left
    if flip_y:
        images_bgr = images_bgr.flip(1)
        loss_weights = loss_weights.flip(1)
        top, bottom = side_px - bottom, side_px - top
    if transpose:
        images_bgr = images_bgr.transpose(1, 2).contiguous()
        loss_weights = loss_weights.transpose(1, 2)
        left, top, right, bottom = top, left, bottom, right
    boxes_px = torch.stack([left, top, right, bottom], -1)
    return images_bgr, Targets(boxes_px, class_ids, loss_weights)
