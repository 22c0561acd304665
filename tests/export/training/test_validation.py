from pathlib import Path

import numpy as np
import pytest

from tassel_edge.datasets.labels import read_dataset
from tassel_edge.datasets.render import render_field
from tassel_edge.datasets.split import list_source_names
from tassel_export.checkpoint import Checkpoint
from tassel_export.training.data.samples import TrainingSample, load_labelled_samples
from tassel_export.training.validation import evaluate_samples, split_held_out


def test_split_held_out_returns_disjoint_subsets(dataset_directory, tiny_config):
    samples = list(load_labelled_samples(read_dataset(dataset_directory, "train").images, 31))

    training, held_out = split_held_out(samples, tiny_config.held_out_fraction)

    assert (len(training), len(held_out), len({*training, *held_out})) == (5, 1, 6)


def test_evaluate_samples_drops_predictions_of_ignored_boxes():
    field = render_field(3, size_hw=(300, 400))
    label_count = len(field.boxes_px) // 2
    sample = TrainingSample(
        field.image_bgr,
        field.boxes_px[:label_count],
        np.zeros(label_count, np.int32),
        scale_factor=31 / 48,
        ignored_boxes_px=field.boxes_px[label_count:],
    )
    checkpoint = Checkpoint.load()

    evaluations = evaluate_samples(checkpoint, [sample], rotation_count=2)

    counts = [
        len(evaluation.predictions.filter_by_score(checkpoint.info.threshold).scores)
        for evaluation in evaluations
    ]
    assert counts == pytest.approx([label_count, label_count], abs=1)


@pytest.mark.parametrize(
    ("source_sizes", "expected_count", "expects_shared_source"),
    [
        pytest.param([4] * 10, 4, False, id="tiles-of-ten-photos"),
        pytest.param([30, 10], 10, False, id="long-and-short-video"),
        pytest.param([20, 20], 6, True, id="no-source-can-be-spared"),
    ],
)
def test_split_held_out_groups_by_source(source_sizes, expected_count, expects_shared_source):
    paths = [
        Path(f"source{source}_f{frame:06}.jpg")
        for source, size in enumerate(source_sizes)
        for frame in range(size)
    ]
    image, box = np.zeros((8, 8, 3), np.uint8), np.float32([[0, 0, 4, 4]])
    samples = [
        TrainingSample(image, box, np.int32([0]), source_name=name)
        for name in list_source_names(paths)
    ]

    training, held_out = split_held_out(samples, 0.15)

    training_sources = {sample.source_name for sample in training}
    has_shared_source = any(sample.source_name in training_sources for sample in held_out)
    assert (len(held_out), len(training)) == (expected_count, 40 - expected_count)
    assert has_shared_source == expects_shared_source
