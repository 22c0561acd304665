"""Loading every source of training samples, and splitting off the held-out samples."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from tassel_edge.datasets.labels import Dataset, reject_validation_data
from tassel_edge.datasets.labels.file_names import normalize_name
from tassel_edge.errors import DatasetError, SettingError
from tassel_edge.formatting import format_name_list
from tassel_edge.media.discovery import IMAGE_SUFFIXES, find_files
from tassel_edge.model_metadata import ModelInfo
from tassel_export.checkpoint import Checkpoint
from tassel_export.torch_backend import create_reference_inference
from tassel_export.training.config import TrainingConfig
from tassel_export.training.data.hard_negatives import erase_objects, mine_hard_negatives
from tassel_export.training.data.mosaic import SampleSources
from tassel_export.training.data.pseudo_labels import generate_pseudo_labels
from tassel_export.training.data.samples import (
    TrainingSample,
    load_background_samples,
    load_labelled_samples,
    spool_samples,
)
from tassel_export.training.data.synthetic import load_2d_renders, load_renders
from tassel_export.training.validation import split_held_out

_LOGGER = logging.getLogger(__name__)

_MAX_MINED_RENDER_COUNT = 800
_RENDERS_PER_2D_RENDER = 6


@dataclass(frozen=True, slots=True)
class ExtraImages:
    """The paths of the training images that are not in the dataset."""

    backgrounds: list[Path]
    unlabelled: list[Path]


@dataclass(frozen=True, slots=True)
class TrainingData:
    """The training and held-out samples of a run."""

    sources: SampleSources
    # The held-out samples of each domain that calibrates the threshold. Metrics use the first.
    held_out_domains: list[list[TrainingSample]]
    input_samples: list[TrainingSample]  # every sample that was read from the user's files


def find_extra_images(config: TrainingConfig, data: Path | None) -> ExtraImages:
    """List `config.backgrounds` and `config.unlabelled`, and reject images of a val split."""
    backgrounds = _list_images([config.backgrounds]) if config.backgrounds else []
    unlabelled = _list_images(config.unlabelled)
    reject_validation_data(backgrounds + unlabelled, data)
    return ExtraImages(backgrounds, unlabelled)


def load_training_data(
    config: TrainingConfig,
    dataset: Dataset | None,
    extra_images: ExtraImages,
    *,
    info: ModelInfo,
    pretrained: Checkpoint | None,
    cache_directory: Path,
    device: torch.device,
) -> TrainingData:
    """Load, render, pseudo-label and mine the samples for a network with the metadata `info`."""
    labelled = []
    if dataset:
        labelled = spool_samples(load_labelled_samples(dataset.images, info.object_px))
    backgrounds = spool_samples(load_background_samples(extra_images.backgrounds))
    renders = load_renders(config.renders, info.object_px, cache_directory)
    pseudo_labelled = []
    if extra_images.unlabelled:
        teachers = _load_teachers(config, info, device)
        pseudo_labelled = spool_samples(
            generate_pseudo_labels(
                teachers, extra_images.unlabelled, info.object_px, cache_directory
            )
        )

    sources = SampleSources(
        labelled=labelled,
        pseudo_labelled=pseudo_labelled,
        renders=[sample for sample in renders if not sample.is_empty],
        backgrounds=backgrounds,
        empty_renders=[sample for sample in renders if sample.is_empty],
    )
    sources, held_out_domains = _split_sources(sources, config)
    if config.source_weights.renders_2d:
        count = config.renders // _RENDERS_PER_2D_RENDER
        renders_2d = load_2d_renders(count, info.object_px, cache_directory)
        sources = replace(sources, renders_2d=renders_2d)
    if config.source_weights.erased:
        rng = np.random.default_rng(config.seed)
        real_samples = sources.pseudo_labelled or sources.labelled
        erased = spool_samples(erase_objects(sample, rng) for sample in real_samples)
        sources = replace(sources, erased=erased)
    if pretrained and _has_same_classes(pretrained.info, info):
        sources = replace(sources, hard_negatives=_mine_empty_samples(pretrained, sources, device))
    return TrainingData(sources, held_out_domains, labelled + backgrounds + pseudo_labelled)


def _split_sources(
    sources: SampleSources, config: TrainingConfig
) -> tuple[SampleSources, list[list[TrainingSample]]]:
    """Return `sources` without the held-out samples, and the held-out samples of each domain."""
    labelled, held_out = split_held_out(sources.labelled, config.held_out_fraction)
    domains = [held_out]
    pseudo_labelled = sources.pseudo_labelled
    if config.balance_domains:
        pseudo_labelled, held_out = split_held_out(pseudo_labelled, config.held_out_fraction)
        domains.append(held_out)
    renders = sources.renders
    # Renders are held out only without a dataset. Their scores are lower than those of photos, so
    # their threshold would overcount real fields.
    if not sources.labelled:
        renders, held_out = split_held_out(renders, config.held_out_fraction)
        domains.append(held_out)
    domains = [domain for domain in domains if any(len(sample.boxes_px) for sample in domain)]
    if not domains:
        raise DatasetError(
            "The training samples contain no boxes. "
            f"Increase renders (--renders) from {config.renders}."
        )
    sources = replace(sources, labelled=labelled, pseudo_labelled=pseudo_labelled, renders=renders)
    return sources, domains


def _mine_empty_samples(
    pretrained: Checkpoint, sources: SampleSources, device: torch.device
) -> list[TrainingSample]:
    """Return crops of the false positives of `pretrained` on the samples without objects."""
    candidates = [
        *sources.backgrounds,
        *(sample for sample in sources.renders_2d if sample.is_empty),
        *sources.empty_renders[:_MAX_MINED_RENDER_COUNT],
    ]
    pretrained.network.to(device)
    inference = create_reference_inference(pretrained)
    hard_negatives = spool_samples(mine_hard_negatives(inference, candidates))
    _LOGGER.info("Mined %d hard negatives from %d images", len(hard_negatives), len(candidates))
    return hard_negatives


def _list_images(sources: Iterable[Path]) -> list[Path]:
    paths = []
    for source in sources:
        paths += find_files(source, IMAGE_SUFFIXES) or [source]
    for path in paths:
        if not path.is_file():
            raise DatasetError("no image files found.", path=path)
    return paths


def _load_teachers(
    config: TrainingConfig, info: ModelInfo, device: torch.device
) -> list[Checkpoint]:
    teachers = []
    for name in config.teachers or [config.start_from]:
        teacher = Checkpoint.load(name)
        if not _has_same_classes(teacher.info, info):
            raise SettingError(
                f"The teacher {name} cannot generate pseudo-labels: its classes "
                f"({format_name_list(teacher.info.class_names)}) differ from the dataset's "
                f"({format_name_list(info.class_names)})."
            )
        teacher.network.to(device)
        teachers.append(teacher)
    return teachers


def _has_same_classes(first: ModelInfo, second: ModelInfo) -> bool:
    first_names = [normalize_name(name) for name in first.class_names]
    second_names = [normalize_name(name) for name in second.class_names]
    return first_names == second_names
