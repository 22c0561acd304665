"""The initial weights and metadata of a training run."""

import logging
from dataclasses import replace

import torch

from tassel_edge.errors import SettingError
from tassel_export.checkpoint import Checkpoint
from tassel_export.models.dinov2 import Dinov2Detector
from tassel_export.models.resnet import ResNet18
from tassel_export.models.swift import Swift, SwiftLarge
from tassel_export.training.config import TrainingConfig

_LOGGER = logging.getLogger(__name__)

_DEFAULT_TASSEL_M = 0.17


def create_initial_checkpoint(
    config: TrainingConfig, pretrained: Checkpoint | None, class_names: tuple[str, ...]
) -> Checkpoint:
    """Return seeded random weights, overwritten by the backbone and `pretrained` if given."""
    with torch.random.fork_rng():
        torch.manual_seed(config.seed)
        checkpoint = Checkpoint.create_untrained(config.architecture, class_names, config.crop_px)
    if config.backbone:
        if not isinstance(checkpoint.network, ResNet18 | Dinov2Detector):
            raise SettingError(
                "backbone requires architecture (--arch) resnet18 or dinov2, "
                f"got {config.architecture}.",
                parameters=["backbone"],
            )
        checkpoint.network.load_backbone(config.backbone)
    elif isinstance(checkpoint.network, Dinov2Detector) and not pretrained:
        raise SettingError(
            "The dinov2 architecture requires backbone, the path of model.safetensors from "
            "facebook/dinov2-small.",
            parameters=["backbone"],
        )
    if pretrained:
        _load_pretrained_weights(checkpoint, pretrained, config)
    object_m = _resolve_object_m(config, pretrained, class_names)
    return replace(checkpoint, info=replace(checkpoint.info, object_m=object_m, trained=True))


def _load_pretrained_weights(
    checkpoint: Checkpoint, pretrained: Checkpoint, config: TrainingConfig
) -> None:
    """Copy the tensors whose shapes match. A head with a different class count stays random."""
    network = checkpoint.network
    if pretrained.info.architecture == config.architecture:
        weights = network.state_dict()
        for name, tensor in pretrained.network.state_dict().items():
            if tensor.shape == weights[name].shape:
                weights[name] = tensor
            else:
                _LOGGER.info("Not loading %s from %s: its shape differs", name, config.start_from)
        network.load_state_dict(weights)
    elif isinstance(network, SwiftLarge) and isinstance(pretrained.network, Swift):
        network.load_narrower_weights(pretrained.network)
    else:
        raise SettingError(
            f"start_from (--from) is {config.start_from}, a {pretrained.info.architecture} "
            f"checkpoint, but architecture (--arch) is {config.architecture}."
        )


def _resolve_object_m(
    config: TrainingConfig, pretrained: Checkpoint | None, class_names: tuple[str, ...]
) -> float | None:
    if config.object_m:
        return config.object_m
    if pretrained and pretrained.info.class_names == class_names and pretrained.info.object_m:
        return pretrained.info.object_m
    if all("tassel" in name.lower() for name in class_names):
        return _DEFAULT_TASSEL_M
    return None
