"""The training entry point: from a dataset to a calibrated checkpoint."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tassel_edge.datasets.labels import Dataset, read_dataset
from tassel_edge.datasets.labels.file_names import normalize_name
from tassel_edge.errors import DatasetError, SettingError
from tassel_edge.evaluation.metrics import (
    DetectionMetrics,
    compute_metrics,
    compute_unbiased_threshold,
)
from tassel_edge.io.output_directory import OutputDirectory
from tassel_edge.model_registry import resolve_model_path
from tassel_export.checkpoint import Checkpoint
from tassel_export.models.base import Architecture
from tassel_export.onnx_graph.conversion import convert_to_onnx
from tassel_export.quantization.calibration import calibrate_network
from tassel_export.training import validation
from tassel_export.training.backup import back_up_checkpoint
from tassel_export.training.config import TrainingConfig
from tassel_export.training.data.mosaic import MosaicDataset
from tassel_export.training.data.samples import TrainingSample
from tassel_export.training.data.sources import find_extra_images, load_training_data
from tassel_export.training.distributed import open_distributed_context
from tassel_export.training.initialization import create_initial_checkpoint
from tassel_export.training.loop import TrainingLoop
from tassel_export.training.resume import RESUME_FILE_NAME, compute_fingerprint

_CALIBRATION_CROP_COUNT = 256
_AP50_REGRESSION_TOLERANCE = 0.01


@dataclass(frozen=True, slots=True)
class TrainingResult:
    """The result of `train_model`.

    Attributes:
        checkpoint_path: The safetensors file of the EMA weights, threshold and INT8 calibration.
        held_out_metrics: The metrics on the held-out training images, at that threshold.
    """

    checkpoint_path: Path
    held_out_metrics: DetectionMetrics


def _ignore_event(event: object) -> None:
    pass


def train_model(
    data: Path | None,
    output_directory: Path,
    config: TrainingConfig | None = None,
    *,
    on_message: Callable[[str], object] = _ignore_event,
    on_progress: Callable[[float], object] = _ignore_event,
) -> TrainingResult | None:
    """Train a detector, calibrate its threshold and INT8 ranges, and save its checkpoint.

    An interrupted run in `output_directory` is resumed if its data and `config` are unchanged.
    Otherwise, its resume file is copied to `previous/` and training restarts. An existing
    checkpoint of the same name is also copied there.

    Args:
        data: A dataset directory, data.yaml or annotation file. Only its train split is used.
            If None, a tassel detector is trained on `config.renders` and `config.unlabelled`.
        output_directory: The directory for the checkpoint, the curves and the resume file.
        config: The hyperparameters. The default is the "robust" preset.
        on_message: Called with each status message and warning.
        on_progress: Called after each step with the consumed fraction of the budget, 0 to 1.

    Returns:
        The result. Under `torchrun`, every rank except 0 returns None and calls no callback.

    Raises:
        SettingError: If `config` conflicts with the dataset, or an output would replace an input.
        DatasetError: If the dataset has no boxes, or an extra image belongs to a val split.
        DivergenceError: If the loss becomes NaN or infinite.
    """
    config = config or TrainingConfig()
    if not (data or config.renders):
        raise SettingError(
            "Training requires a labelled dataset, or renders greater than 0.",
            parameters=["renders"],
        )
    pretrained = Checkpoint.load(config.start_from) if config.start_from else None
    dataset = _read_training_dataset(data, pretrained) if data else None
    class_names = dataset.class_names if dataset else ("tassel",)
    if config.renders and len(class_names) > 1:
        raise SettingError(
            f"renders requires a dataset with one class, got {len(class_names)} classes.",
            parameters=["renders"],
        )
    initial_checkpoint = create_initial_checkpoint(config, pretrained, class_names)
    checkpoint_path = output_directory / f"{config.architecture}.safetensors"
    resume_path = output_directory / RESUME_FILE_NAME
    OutputDirectory(output_directory, _list_input_checkpoints(config)).require_not_inputs(
        [checkpoint_path.name, resume_path.name]
    )
    extra_images = find_extra_images(config, data)
    output_directory.mkdir(parents=True, exist_ok=True)

    with open_distributed_context() as context, TemporaryDirectory() as temporary_directory:
        if not context.is_main_process:
            on_message = _ignore_event
            on_progress = _ignore_event
        if dataset:
            for warning in dataset.warnings:
                on_message(f"warning: {warning}")
            on_message(_format_class_counts(dataset))
        training_data = load_training_data(
            config,
            dataset,
            extra_images,
            info=initial_checkpoint.info,
            pretrained=pretrained,
            cache_directory=config.cache or Path(temporary_directory),
            device=context.device,
        )
        epoch_samples = training_data.sources.labelled or training_data.sources.renders
        held_out_samples = training_data.held_out_domains[0]
        _fit_anchors(initial_checkpoint.network, epoch_samples)
        mosaic_dataset = MosaicDataset(config, training_data.sources)
        checkpoint = TrainingLoop(
            initial_checkpoint=initial_checkpoint,
            config=config,
            dataset=mosaic_dataset,
            epoch_size=len(epoch_samples),
            held_out_samples=held_out_samples,
            context=context,
            resume_path=resume_path,
            fingerprint=compute_fingerprint(
                initial_checkpoint, config, context.world_size, training_data.input_samples
            ),
            on_message=on_message,
            on_progress=on_progress,
        ).run()
        if not context.is_main_process:
            return None

        # Rounding precedes calibration, so that the calibration matches the stored weights.
        _round_weights_to_fp16(checkpoint.network)
        checkpoint = _calibrate_threshold(
            checkpoint, config, training_data.held_out_domains, on_message
        )
        if checkpoint.network.is_exportable:
            checkpoint = _calibrate_int8(checkpoint, mosaic_dataset)
        _save_checkpoint(checkpoint, checkpoint_path, held_out_samples, on_message)
        resume_path.unlink()
        metrics = _compute_held_out_metrics(checkpoint, held_out_samples)
        if pretrained and _can_compare_classes(pretrained.info.class_names, class_names):
            pretrained_metrics = _compute_held_out_metrics(pretrained, held_out_samples)
            _report_regression(metrics, pretrained_metrics, config, on_message)
    return TrainingResult(checkpoint_path, metrics)


def _read_training_dataset(data: Path, pretrained: Checkpoint | None) -> Dataset:
    dataset = read_dataset(data, "train")
    for image in dataset.images:
        if image.kind != "boxes":
            raise DatasetError(
                f"{image.path.name} is annotated with points, lines or a count, which only "
                "tassel-eval supports. Training requires boxes or polygons.",
                path=image.label_path,
            )
    if pretrained is None:
        return dataset
    pretrained_names = pretrained.info.class_names
    if set(map(normalize_name, pretrained_names)) == set(map(normalize_name, dataset.class_names)):
        # Each output channel of the pretrained head keeps its class.
        return dataset.map_classes(pretrained_names)
    return dataset


def _list_input_checkpoints(config: TrainingConfig) -> list[Path]:
    names = [config.start_from, config.backbone, *config.teachers]
    return [resolve_model_path(name, ".safetensors") for name in names if name]


def _format_class_counts(dataset: Dataset) -> str:
    """Return the box count per class, which exposes a misspelled class name before training."""
    class_ids = np.concatenate([image.class_ids for image in dataset.images])
    counts = np.bincount(class_ids, minlength=len(dataset.class_names))
    entries = [f"{count:,} {name}" for count, name in zip(counts, dataset.class_names, strict=True)]
    return f"Boxes: {', '.join(entries)}."


def _fit_anchors(network: Architecture, samples: Sequence[TrainingSample]) -> None:
    boxes_px = np.concatenate(
        [sample.boxes_px * np.float32(sample.scale_factor) for sample in samples]
    )
    network.fit_anchors(boxes_px[:, 2:] - boxes_px[:, :2])


def _round_weights_to_fp16(network: Architecture) -> None:
    """Round the parameters in place, which halves the size of the checkpoint file."""
    for parameter in network.parameters():
        parameter.copy_(parameter.half())


def _calibrate_threshold(
    checkpoint: Checkpoint,
    config: TrainingConfig,
    held_out_domains: Sequence[Sequence[TrainingSample]],
    on_message: Callable[[str], object],
) -> Checkpoint:
    """Return `checkpoint` with the score threshold at which held-out counts are unbiased."""
    domain_evaluations = [
        validation.evaluate_samples(checkpoint, samples, rotation_count=4)
        for samples in held_out_domains
    ]
    if config.balance_domains:
        thresholds = list(map(validation.compute_median_threshold, domain_evaluations))
        on_message(f"Unbiased thresholds per domain: {', '.join(map(str, thresholds))}.")
    else:
        thresholds = [compute_unbiased_threshold(domain_evaluations[0])]
    threshold = round(statistics.fmean(thresholds), 4)
    return replace(checkpoint, info=replace(checkpoint.info, threshold=threshold))


def _calibrate_int8(checkpoint: Checkpoint, dataset: MosaicDataset) -> Checkpoint:
    """Return `checkpoint` with activation ranges measured on the first crops of `dataset`."""
    batches = (dataset[index][0].numpy() for index in itertools.count())
    crops = list(itertools.islice(itertools.chain.from_iterable(batches), _CALIBRATION_CROP_COUNT))
    model = convert_to_onnx(checkpoint.network)
    return replace(checkpoint, calibration=calibrate_network(model, checkpoint.info, crops))


def _save_checkpoint(
    checkpoint: Checkpoint,
    path: Path,
    held_out_samples: Sequence[TrainingSample],
    on_message: Callable[[str], object],
) -> None:
    if path.exists():
        backup_path = back_up_checkpoint(path)
        on_message(
            f"The previous checkpoint is backed up as {backup_path}. Existing ONNX files still "
            "contain its weights: run tassel-export again."
        )
    validation.save_parity_samples(held_out_samples, path)
    checkpoint.save(path)


def _compute_held_out_metrics(
    checkpoint: Checkpoint, samples: Sequence[TrainingSample]
) -> DetectionMetrics:
    evaluations = validation.evaluate_samples(checkpoint, samples)
    return compute_metrics(evaluations, checkpoint.info.threshold)


def _can_compare_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    """Return whether two models' class IDs correspond. Single classes do, whatever their names."""
    return first == second or len(first) == len(second) == 1


def _report_regression(
    metrics: DetectionMetrics,
    pretrained_metrics: DetectionMetrics,
    config: TrainingConfig,
    on_message: Callable[[str], object],
) -> None:
    """Emit a warning if fine-tuning reduced the held-out AP50 by more than the tolerance."""
    ap50 = metrics.ap50 or 0
    pretrained_ap50 = pretrained_metrics.ap50 or 0
    if ap50 < pretrained_ap50 - _AP50_REGRESSION_TOLERANCE:
        on_message(
            f"warning: fine-tuning reduced the held-out AP50 from {pretrained_ap50:.3f} to "
            f"{ap50:.3f}. Use {config.start_from} instead, increase the training budget, or "
            "reduce learning_rate (--learning-rate)."
        )
