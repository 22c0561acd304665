from dataclasses import replace

import numpy as np
import pytest
import torch

from tassel_edge.datasets.labels import read_dataset
from tassel_export.models.base import to_network_input
from tassel_export.training.config import PRESETS, AugmentationConfig, SourceWeights, TrainingConfig
from tassel_export.training.data import photometric
from tassel_export.training.data.mosaic import MosaicDataset, SampleSources
from tassel_export.training.data.samples import TrainingSample, load_labelled_samples


def create_uniform_sample(side_px, level):
    return TrainingSample.from_background(np.full((side_px, side_px, 3), level, np.uint8))


@pytest.mark.parametrize("preset", PRESETS)
def test_mosaic_preserves_box_alignment_and_channel_order(preset, monkeypatch):
    image_bgr = np.zeros((400, 400, 3), np.uint8)
    corners_px = np.indices((5, 5)).reshape(2, -1).T * 80 + 20
    for x, y in corners_px:
        image_bgr[y : y + 24, x : x + 40, 2] = 255
    boxes_px = np.float32(np.c_[corners_px, corners_px + np.array([40, 24])])
    sample = TrainingSample(image_bgr, boxes_px, np.zeros(25, np.int32))
    config = TrainingConfig.from_preset(preset=preset, batch=32, crop_px=256)
    config = replace(config, augmentation=replace(config.augmentation, mixup_probability=0))
    monkeypatch.setattr(photometric, "_COLOR_DEFECT_PROBABILITIES", {})

    images, targets = MosaicDataset(config, SampleSources(labelled=[sample]))[0]

    red_fractions = []
    for (red, green, blue), crop_boxes_px in zip(
        to_network_input(images), targets.boxes_px.round().int().tolist(), strict=True
    ):
        is_red = red > torch.maximum(green, blue) + 0.05
        red_fractions += [
            is_red[top:bottom, left:right].float().mean()
            for left, top, right, bottom in crop_boxes_px
            if right > left
        ]
    assert len(red_fractions) > 100
    assert np.mean(red_fractions) > 0.95


def test_empty_ground_weight_applies_only_to_cells_without_boxes(dataset_directory):
    samples = list(load_labelled_samples(read_dataset(dataset_directory, "train").images, 31))
    sources = SampleSources(labelled=samples, backgrounds=[create_uniform_sample(300, 0)])

    _, targets = MosaicDataset(TrainingConfig(empty_ground_weight=4), sources)[0]

    assert targets.loss_weights.unique().tolist() == [1, 4]
    for crop_index, boxes_px in enumerate(targets.boxes_px):
        large_boxes_px = boxes_px[(boxes_px[:, 2:] - boxes_px[:, :2]).min(dim=1).values > 10]
        centers_px = (large_boxes_px[:, :2] + large_boxes_px[:, 2:]) / 2
        assert (targets.get_loss_weights(centers_px)[crop_index] == 1).all()


def test_ignored_boxes_have_zero_loss_weight_and_no_target():
    sample = create_uniform_sample(400, 0)
    sample.image_bgr[150:250, 150:250] = 255
    sample = replace(sample, ignored_boxes_px=np.float32([[150, 150, 250, 250]]))
    augmentation = AugmentationConfig(
        mosaic=False,
        scale_range=(1, 1),
        mixup_probability=0,
        off_scale_probability=0,
        color_mode="hsv",
    )
    config = TrainingConfig(crop_px=352, augmentation=augmentation)

    images, targets = MosaicDataset(config, SampleSources(renders=[sample]))[0]

    is_bright = images[:, 4::8, 4::8, 0] > 70
    assert targets.boxes_px.numel() == 0
    assert ((targets.loss_weights == 0) == is_bright).float().mean() > 0.99
    assert is_bright.float().mean() > 0.05


def test_sources_are_sampled_in_proportion_to_weights():
    sources = SampleSources(
        backgrounds=[create_uniform_sample(99, 0)] * 9,
        hard_negatives=[create_uniform_sample(99, 250)],
    )
    config = TrainingConfig(
        crop_px=64,
        batch=400,
        augmentation=AugmentationConfig(mosaic=False, mixup_probability=0, color_mode="hsv"),
        source_weights=SourceWeights(backgrounds=1, hard_negatives=3),
    )

    images, _ = MosaicDataset(config, sources)[0]

    assert (images[:, 0, 0, 0] > 0).float().mean() == pytest.approx(0.75, abs=0.07)
