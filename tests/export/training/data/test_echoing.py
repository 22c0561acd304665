import torch

from tassel_export.models.base import Targets
from tassel_export.training.data.echoing import echo_batches


def test_echo_batches_transforms_images_and_targets_in_all_orientations():
    images = torch.zeros(1, 64, 64, 3, dtype=torch.uint8)
    images[0, 8:16, 16:40] = 255
    loss_weights = (images[:, 4::8, 4::8, 0] > 0).float()
    boxes_px = torch.tensor([[[16.0, 8, 40, 16]]])
    batch = (images, Targets(boxes_px, torch.zeros(1, 1).long(), loss_weights))

    echoes = list(echo_batches([batch] * 40, 8, torch.device("cpu")))

    assert len({tuple(targets.boxes_px.ravel().tolist()) for _, targets in echoes}) == 8
    for echoed_images, targets in echoes:
        left, top, right, bottom = targets.boxes_px.ravel().int().tolist()
        assert echoed_images[0, top:bottom, left:right].sum() == images.sum()
        assert targets.loss_weights.equal((echoed_images[:, 4::8, 4::8, 0] > 0).float())
