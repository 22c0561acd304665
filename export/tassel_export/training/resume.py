"""The resume file of an interrupted run, and the fingerprint that identifies the run.

A resume file is a checkpoint of the EMA weights with these additional tensors, each of which
`Checkpoint` stores under the prefix `extra/`:

- `weights/NAME`: the state dict of the network that is being optimized.
- `optimiser/INDEX/NAME`: the optimizer state of each parameter.
- `counts`: the number of optimizer steps and the number of batches.
- `history`: one row per evaluation, with the columns `HISTORY_COLUMNS`.
- `fingerprint`: the 32 bytes from `compute_fingerprint`.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from tassel_export.checkpoint import Checkpoint
from tassel_export.training.config import (
    AugmentationConfig,
    SgdConfig,
    SourceWeights,
    TrainingConfig,
)
from tassel_export.training.data.samples import TrainingSample
from tassel_export.training.data.synthetic import hash_renderer
from tassel_export.training.history import HistoryEntry
from tassel_export.training.optimization import OptimizationState

# Stored format, including the spelling of "optimiser".
RESUME_FILE_NAME = "resume.safetensors"
_WEIGHTS_PREFIX = "weights/"
_OPTIMIZER_PREFIX = "optimiser/"
_COUNTS_KEY = "counts"
_HISTORY_KEY = "history"
_FINGERPRINT_KEY = "fingerprint"


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class ResumeState:
    """The contents of a resume file."""

    ema_checkpoint: Checkpoint
    optimization: OptimizationState
    history: list[HistoryEntry]
    fingerprint: bytes


def save_resume_state(state: ResumeState, path: Path) -> None:
    """Write `state` to `path` atomically."""
    optimization = state.optimization
    tensors = {
        _COUNTS_KEY: torch.tensor([optimization.step_count, optimization.batch_count]),
        _HISTORY_KEY: torch.tensor(
            [entry.to_row() for entry in state.history], dtype=torch.float64
        ),
        _FINGERPRINT_KEY: torch.tensor(list(state.fingerprint), dtype=torch.uint8),
    }
    for name, tensor in optimization.weights.items():
        tensors[f"{_WEIGHTS_PREFIX}{name}"] = tensor
    for index, parameter_state in optimization.parameter_states.items():
        for name, tensor in parameter_state.items():
            tensors[f"{_OPTIMIZER_PREFIX}{index}/{name}"] = tensor
    replace(state.ema_checkpoint, extras=tensors).save(path)


def load_resume_state(path: Path) -> ResumeState | None:
    """Return the state in `path`, or None if it is a checkpoint without resume tensors."""
    checkpoint = Checkpoint.load(path)
    tensors = checkpoint.extras
    if not tensors.keys() >= {_COUNTS_KEY, _HISTORY_KEY, _FINGERPRINT_KEY}:
        return None
    weights = {}
    parameter_states: dict[int, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if key.startswith(_WEIGHTS_PREFIX):
            weights[key.removeprefix(_WEIGHTS_PREFIX)] = tensor
        elif key.startswith(_OPTIMIZER_PREFIX):
            index, name = key.removeprefix(_OPTIMIZER_PREFIX).split("/")
            parameter_states.setdefault(int(index), {})[name] = tensor
    step_count, batch_count = tensors[_COUNTS_KEY].tolist()
    return ResumeState(
        ema_checkpoint=replace(checkpoint, extras={}),
        optimization=OptimizationState(
            weights=weights,
            parameter_states=parameter_states,
            step_count=step_count,
            batch_count=batch_count,
        ),
        history=[HistoryEntry.from_row(row) for row in tensors[_HISTORY_KEY].tolist()],
        fingerprint=bytes(tensors[_FINGERPRINT_KEY].tolist()),
    )


def compute_fingerprint(
    initial_checkpoint: Checkpoint,
    config: TrainingConfig,
    world_size: int,
    samples: Iterable[TrainingSample],
) -> bytes:
    """Return the SHA-256 digest of the hyperparameters, samples and initial weights of a run.

    File contents are hashed instead of paths, so an edited label or image changes the digest.
    """
    settings = {
        "config": serialize_config(config),
        "model": json.loads(initial_checkpoint.info.to_json()),
        "world_size": world_size,
        "renderer": hash_renderer() if config.renders else None,
    }
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for sample in samples:
        for array in (sample.image_bgr, sample.boxes_px, sample.class_ids):
            digest.update(array.tobytes())
    for tensor in initial_checkpoint.network.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.digest()


def serialize_config(config: TrainingConfig) -> dict[str, object]:
    """Return the fields of `config` that affect the weights, except paths, as JSON values.

    The keys are literals, so that renaming a field does not invalidate existing resume files.
    """
    return {
        **({"muon": True} if config.muon else {}),
        "architecture": config.architecture,
        "renders": config.renders,
        "object_m": config.object_m,
        "seed": config.seed,
        "held_out_fraction": config.held_out_fraction,
        "balance_domains": config.balance_domains,
        "crops": config.crops,
        "epochs": config.epochs,
        "minutes": config.minutes,
        "crop_px": config.crop_px,
        "batch": config.batch,
        "echo_factor": config.echo_factor,
        "learning_rate": config.learning_rate,
        "final_learning_rate_fraction": config.final_learning_rate_fraction,
        "weight_decay": config.weight_decay,
        "max_gradient_norm": config.max_gradient_norm,
        "sgd": _serialize_sgd(config.sgd) if config.sgd else None,
        "score_weight": config.score_weight,
        "empty_ground_weight": config.empty_ground_weight,
        "augmentation": _serialize_augmentation(config.augmentation),
        "source_weights": _serialize_source_weights(config.source_weights),
    }


def _serialize_sgd(sgd: SgdConfig) -> dict[str, object]:
    return {
        "min_warmup_batches": sgd.min_warmup_batches,
        "warmup_epochs": sgd.warmup_epochs,
        "images_per_step": sgd.images_per_step,
        "momentum_range": sgd.momentum_range,
        "initial_bias_learning_rate": sgd.initial_bias_learning_rate,
    }


def _serialize_augmentation(augmentation: AugmentationConfig) -> dict[str, object]:
    return {
        "mosaic": augmentation.mosaic,
        "all_orientations": augmentation.all_orientations,
        "scale_range": augmentation.scale_range,
        "log_scale_sampling": augmentation.log_scale_sampling,
        "crop_scale_range": augmentation.crop_scale_range,
        "mixup_probability": augmentation.mixup_probability,
        "mixup_beta": augmentation.mixup_beta,
        "off_scale_probability": augmentation.off_scale_probability,
        "color_mode": augmentation.color_mode,
    }


def _serialize_source_weights(weights: SourceWeights) -> dict[str, object]:
    return {
        "labelled": weights.labelled,
        "pseudo_labelled": weights.pseudo_labelled,
        "renders": weights.renders,
        "renders_2d": weights.renders_2d,
        "backgrounds": weights.backgrounds,
        "empty_renders": weights.empty_renders,
        "erased": weights.erased,
        "hard_negatives": weights.hard_negatives,
    }
