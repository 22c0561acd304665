import numpy as np
import pytest
import torch

from tassel_export.checkpoint import Checkpoint
from tassel_export.models.base import Targets
from tassel_export.training.config import TrainingConfig
from tassel_export.training.distributed import DistributedContext
from tassel_export.training.optimization import NetworkOptimizer


def create_optimizer(architecture, config, epoch_size):
    network = Checkpoint.create_untrained(architecture).network
    return NetworkOptimizer(network, config, DistributedContext(torch.device("cpu")), epoch_size)


@pytest.mark.parametrize(
    "boxes_px", [[], [[9, 9, 9, 40]], [[20, 20, 20.5, 20.5]], [[0, 0, 64, 64]] * 2]
)
@pytest.mark.parametrize("architecture", ["swift", "ralsd-yolo@0.5", "tassel-yolo@0.125"])
def test_degenerate_boxes_give_finite_loss(tiny_config, architecture, boxes_px):
    images = torch.zeros(1, 64, 64, 3, dtype=torch.uint8)
    targets = Targets(
        torch.tensor(boxes_px).float().reshape(1, -1, 4),
        torch.zeros(1, len(boxes_px)).long(),
        torch.ones(1, 8, 8),
    )
    optimizer = create_optimizer(architecture, tiny_config, epoch_size=9)

    loss = optimizer.run_step(iter([(images, targets)]), progress=0.5)

    assert np.isfinite(loss)


def test_sgd_accumulates_64_images_per_step_after_warmup():
    config = TrainingConfig.from_preset(preset="tassel-paper")
    optimizer = create_optimizer("swift", config, epoch_size=99)
    targets = Targets(torch.zeros(8, 0, 4), torch.zeros(8, 0).long(), torch.ones(8, 8, 8))
    batches = iter([(torch.zeros(8, 64, 64, 3, dtype=torch.uint8), targets)] * 9)

    optimizer.run_step(batches, progress=0)
    assert optimizer.batch_count == 1

    optimizer.batch_count = 1000
    optimizer.run_step(batches, progress=0.5)
    assert optimizer.crop_count == 8000 + 64
