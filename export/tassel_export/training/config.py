"""Training hyperparameters and presets. This module does not import torch, so `--help` is fast."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tassel_edge.errors import SettingError

CROP_MULTIPLE_PX = 32
MIN_CROP_PX = 64
_BUDGET_FIELDS = ("crops", "epochs", "minutes")
_POSITIVE_FIELDS = (
    *_BUDGET_FIELDS,
    "object_m",
    "batch",
    "echo_factor",
    "learning_rate",
    "empty_ground_weight",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class AugmentationConfig:
    """The geometric and photometric augmentation of training crops.

    Attributes:
        mosaic: Compose each crop from four cells instead of one.
        all_orientations: Use every flip and 90-degree rotation, not only horizontal flips.
        scale_range: The range of a cell's scale factor, relative to the working scale.
        log_scale_sampling: Sample the logarithm of the scale factor instead of the scale factor.
        crop_scale_range: The range of the factor that resizes all crops of one batch.
        mixup_probability: The probability that a crop is blended with a second crop.
        mixup_beta: Both parameters of the beta distribution of the blend weight.
        off_scale_probability: The probability that a cell is rescaled so far from the working
            scale that it is used as a negative sample.
        color_mode: "camera" simulates cameras, illumination and codecs. "hsv" applies HSV gains.
    """

    mosaic: bool = True
    all_orientations: bool = True
    scale_range: tuple[float, float] = (0.45, 2.1)
    log_scale_sampling: bool = True
    crop_scale_range: tuple[float, float] = (1, 1)
    mixup_probability: float = 0.05
    mixup_beta: float = 16
    off_scale_probability: float = 0.06
    color_mode: Literal["camera", "hsv"] = "camera"


@dataclass(frozen=True, slots=True, kw_only=True)
class SourceWeights:
    """The relative sampling weight of each sample source. Sources without samples are skipped.

    Attributes:
        labelled: The images of the dataset.
        pseudo_labelled: Unlabelled images with the teachers' pseudo-labels.
        renders: 3D renders that contain tassels.
        renders_2d: Images from the runtime's 2D renderer.
        backgrounds: Images that contain no objects.
        empty_renders: 3D renders that contain no tassels.
        erased: Real images whose objects are covered with background patches.
        hard_negatives: The initial model's false positives on images without objects.
    """

    labelled: float = 44
    pseudo_labelled: float = 33
    renders: float = 28
    renders_2d: float = 0
    backgrounds: float = 6
    empty_renders: float = 7
    erased: float = 0
    hard_negatives: float = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class SgdConfig:
    """The papers' optimizer: SGD with Nesterov momentum and gradient accumulation.

    Attributes:
        min_warmup_batches: The minimum length of the warm-up, in batches.
        warmup_epochs: The length of the warm-up, in epochs.
        images_per_step: The number of images that are accumulated per step after the warm-up.
        momentum_range: The momentum at the start and at the end of the warm-up.
        initial_bias_learning_rate: The learning rate of biases at the start of the warm-up.
    """

    min_warmup_batches: int
    warmup_epochs: int = 3
    images_per_step: int = 64
    momentum_range: tuple[float, float] = (0.8, 0.937)
    initial_bias_learning_rate: float = 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingConfig:
    """The inputs and hyperparameters of a training run. The defaults are the "robust" preset.

    Training ends when the first of the budgets `crops`, `epochs` and `minutes` is exhausted.

    Attributes:
        architecture: The name of the network architecture.
        start_from: The path or bundled name of a checkpoint to initialize the weights from.
        backgrounds: A directory of images that contain no objects.
        backbone: A safetensors file of pretrained backbone weights, for resnet18 or dinov2.
        unlabelled: Images, or directories of images, to pseudo-label.
        teachers: The checkpoints that generate pseudo-labels. The default is `start_from`.
        renders: The number of 3D scenes to render and add to the training data.
        cache: A directory in which renders and pseudo-labels are cached between runs.
        object_m: The physical object size, from which the runtime derives a scale for a known GSD.
        seed: The random seed of the initial weights and of the augmentation.
        held_out_fraction: The fraction of the training images that is held out.
        balance_domains: Calibrate the score threshold on held-out pseudo-labelled images as well
            as on the dataset.
        crops: The budget in training crops.
        epochs: The budget in epochs. An epoch has one crop per training image.
        minutes: The budget in minutes of wall-clock time.
        crop_px: The side length of a training crop.
        batch: The batch size per process.
        echo_factor: The number of times that each batch is used, in different orientations.
        learning_rate: The peak learning rate.
        final_learning_rate_fraction: The final learning rate, as a fraction of `learning_rate`.
        weight_decay: The weight decay of convolution kernels.
        max_gradient_norm: The norm to which gradients are clipped.
        sgd: The SGD hyperparameters, or None for AdamW.
        muon: Train the kernels of the hidden layers with Muon instead of AdamW.
        score_weight: A multiplier of the architecture's classification loss gain.
        empty_ground_weight: The classification loss weight in mosaic cells without labels. Near
            objects, the threshold balances false positives against false negatives. In empty
            regions, no false negatives offset them.
        augmentation: The augmentation hyperparameters.
        source_weights: The sampling weight of each sample source.
    """

    # A new field must also be added to `resume.serialize_config` if it affects the weights.
    architecture: str = "swift"
    start_from: str | None = None
    backgrounds: Path | None = None
    backbone: Path | None = None
    unlabelled: tuple[Path, ...] = ()
    teachers: tuple[str, ...] = ()
    renders: int = 0
    cache: Path | None = None
    object_m: float | None = None
    seed: int = 0
    held_out_fraction: float = 0.15
    balance_domains: bool = False

    crops: int | None = 160_000
    epochs: int | None = None
    minutes: float | None = None

    crop_px: int = 192
    batch: int = 16
    echo_factor: int = 1
    learning_rate: float = 6e-3
    final_learning_rate_fraction: float = 0.01
    weight_decay: float = 0.05
    max_gradient_norm: float = 10
    sgd: SgdConfig | None = None
    muon: bool = False
    score_weight: float = 1
    empty_ground_weight: float = 1
    augmentation: AugmentationConfig = AugmentationConfig()
    source_weights: SourceWeights = SourceWeights()

    def __post_init__(self) -> None:
        for name in _POSITIVE_FIELDS:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise SettingError(
                    f"{name} must be positive and finite, got {value}.", parameters=[name]
                )
        if all(getattr(self, name) is None for name in _BUDGET_FIELDS):
            raise SettingError(
                "At least one of crops, epochs and minutes must be set.", parameters=_BUDGET_FIELDS
            )
        if self.unlabelled and not (self.teachers or self.start_from):
            raise SettingError(
                "unlabelled requires a checkpoint to generate pseudo-labels. "
                "Set teachers (--teacher) or start_from (--from).",
                parameters=["unlabelled"],
            )
        if self.teachers and not self.unlabelled:
            raise SettingError(
                "teachers (--teacher) requires images to pseudo-label, but unlabelled is not set.",
                parameters=["unlabelled"],
            )
        for name in ("renders", "seed"):
            value = getattr(self, name)
            if value < 0:
                raise SettingError(f"{name} must be at least 0, got {value}.", parameters=[name])
        if self.crop_px < MIN_CROP_PX or self.crop_px % CROP_MULTIPLE_PX:
            raise SettingError(
                f"crop_px must be a multiple of {CROP_MULTIPLE_PX} and at least {MIN_CROP_PX}, "
                f"got {self.crop_px}.",
                parameters=["crop_px"],
            )

    @classmethod
    def from_preset(
        cls, architecture: str = "swift", preset: str | None = None, **overrides: Any
    ) -> "TrainingConfig":
        """Return the configuration of a preset with `overrides` applied.

        Args:
            architecture: The name of the network architecture.
            preset: A key of `PRESETS`. The default depends on `architecture`.
            **overrides: Field values. None values are ignored. Any of `crops`, `epochs` and
                `minutes` replaces the preset's budget.

        Raises:
            SettingError: If `preset` is unknown or an override is out of range.
        """
        preset = preset or _DEFAULT_PRESETS.get(architecture, "short")
        if preset not in PRESETS:
            raise SettingError(
                f"preset must be one of {', '.join(PRESETS)}, got {preset!r}.",
                parameters=["preset"],
            )
        overrides = {name: value for name, value in overrides.items() if value is not None}
        if any(name in overrides for name in _BUDGET_FIELDS):
            overrides = dict.fromkeys(_BUDGET_FIELDS) | overrides
        return replace(PRESETS[preset], architecture=architecture, **overrides)

    def compute_progress(self, crop_count: int, epoch_size: int, elapsed_s: float) -> float:
        """Return the largest consumed fraction of any budget, from 0 to 1."""
        usage = [
            (crop_count, self.crops),
            (crop_count / epoch_size, self.epochs),
            (elapsed_s / 60, self.minutes),
        ]
        return min(1, max(consumed / budget for consumed, budget in usage if budget))


_PAPER_AUGMENTATION = AugmentationConfig(
    color_mode="hsv", log_scale_sampling=False, mixup_probability=0, off_scale_probability=0
)
_PAPER_CONFIG = TrainingConfig(
    crops=None, epochs=300, crop_px=640, learning_rate=0.01, weight_decay=5e-4
)
_DEFAULT_PRESETS = {
    "swift": "robust",
    "swift-large": "robust",
    "resnet18": "teacher",
    "dinov2": "dinov2",
}
PRESET_DESCRIPTIONS = {
    "robust": "many small crops with strong augmentation, for small networks",
    "general": "mostly renders and pseudo-labels, for generalization beyond the dataset",
    "dinov2": "a short schedule for a head on a frozen backbone, used as a teacher",
    "short": "few crops with mild augmentation, for larger networks on a CPU",
    "teacher": "fine-tuning of a pretrained network that pseudo-labels in-domain images",
    "ralsd-paper": "the hyperparameters of the RALSD-YOLO paper",
    "tassel-paper": "the hyperparameters of the Tassel-YOLO paper",
}
PRESETS = {
    "robust": TrainingConfig(),
    "general": TrainingConfig(
        crops=300_000,
        batch=32,
        echo_factor=8,
        learning_rate=3e-3,
        weight_decay=0.03,
        muon=True,
        empty_ground_weight=4,
        balance_domains=True,
        augmentation=AugmentationConfig(
            scale_range=(0.48, 2), mixup_probability=0.02, off_scale_probability=0.03
        ),
        source_weights=SourceWeights(
            labelled=15,
            pseudo_labelled=22,
            renders=32,
            renders_2d=10,
            backgrounds=5,
            empty_renders=8,
            erased=2,
            hard_negatives=6,
        ),
    ),
    # The head converges quickly, and pseudo-labels images at a known scale.
    "dinov2": TrainingConfig(
        crops=4_800,
        crop_px=256,
        batch=4,
        learning_rate=2e-3,
        weight_decay=0.1,
        muon=True,
        held_out_fraction=0.1,
        augmentation=AugmentationConfig(
            mosaic=False, scale_range=(0.65, 1.5), mixup_probability=0, off_scale_probability=0
        ),
        source_weights=SourceWeights(labelled=38, renders=52, backgrounds=5, empty_renders=5),
    ),
    # Unlike the papers' presets, this takes one optimizer step per batch.
    "short": TrainingConfig(
        crops=24_000,
        crop_px=256,
        batch=8,
        learning_rate=2e-3,
        # With the papers' loss gains, classification converges much later than box regression.
        score_weight=8,
        augmentation=AugmentationConfig(
            color_mode="hsv",
            scale_range=(0.6, 1.6),
            mixup_probability=0,
            off_scale_probability=0.04,
        ),
    ),
    "teacher": TrainingConfig(
        crops=40_000,
        crop_px=160,
        learning_rate=1e-3,
        augmentation=AugmentationConfig(
            color_mode="hsv",
            scale_range=(0.65, 1.55),
            mixup_probability=0,
            off_scale_probability=0.02,
        ),
    ),
    "ralsd-paper": replace(
        _PAPER_CONFIG,
        batch=32,
        sgd=SgdConfig(min_warmup_batches=100),
        augmentation=replace(
            _PAPER_AUGMENTATION, mosaic=False, all_orientations=False, scale_range=(0.5, 1.5)
        ),
    ),
    "tassel-paper": replace(
        _PAPER_CONFIG,
        epochs=200,
        batch=8,
        final_learning_rate_fraction=0.1,
        max_gradient_norm=math.inf,
        sgd=SgdConfig(min_warmup_batches=1000),
        augmentation=replace(
            _PAPER_AUGMENTATION,
            scale_range=(0.1, 1.9),
            crop_scale_range=(0.5, 1.5),
            mixup_probability=0.15,
            mixup_beta=8,
        ),
    ),
}
