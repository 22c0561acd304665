"""The held-out subset of the training data, on which the score threshold is calibrated."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.detections import Boxes
from tassel_edge.evaluation.metrics import AP_MIN_SCORE, ImageEvaluation, compute_unbiased_threshold
from tassel_edge.evaluation.parity import SAMPLE_PX
from tassel_edge.inference.nms import compute_iou
from tassel_edge.io.files import write_atomically
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_export.checkpoint import Checkpoint
from tassel_export.quantization.samples import get_samples_path
from tassel_export.torch_backend import create_reference_inference
from tassel_export.training.data.samples import TrainingSample

_MAX_HELD_OUT_COUNT = 100
_MAX_PARITY_SAMPLE_COUNT = 32
_MIN_IGNORED_IOU = 0.3
_MAX_SOURCE_FRACTION = 0.35  # of the samples, for a source to be held out

_Group = list[TrainingSample]


def split_held_out(
    samples: Sequence[TrainingSample], held_out_fraction: float
) -> tuple[list[TrainingSample], list[TrainingSample]]:
    """Return the (training, held-out) samples, stratified by whether a sample has boxes.

    The samples of one source stay together, because its tiles or frames are correlated. If every
    source is too large to hold out, samples are split individually.
    If only one sample has boxes, the held-out samples are also used for training.
    """
    if not samples:
        return [], []
    # The seed is constant, so that a run that fine-tunes another holds out the same samples.
    rng = np.random.default_rng(0)
    fraction = min(held_out_fraction, _MAX_HELD_OUT_COUNT / len(samples))
    groups = _group_by_source(samples, max_size=int(_MAX_SOURCE_FRACTION * len(samples)))
    positives = [group for group in groups if _has_boxes(group)]
    negatives = [group for group in groups if not _has_boxes(group)]
    held_out = []
    for stratum, min_count in ((positives, 1), (negatives, 0)):
        target_count = max(min_count, round(fraction * sum(map(len, stratum))))
        shuffled = [stratum[index] for index in rng.permutation(len(stratum))]
        held_out += _select_groups(shuffled, target_count)
    if sum(len(sample.boxes_px) > 0 for sample in samples) == 1:
        return list(samples), held_out
    return [sample for sample in samples if sample not in held_out], held_out


def _has_boxes(group: _Group) -> bool:
    return any(len(sample.boxes_px) for sample in group)


def _group_by_source(samples: Sequence[TrainingSample], max_size: int) -> list[_Group]:
    """Group `samples` by source, unless no source with boxes can be spared from training."""
    samples_by_source: defaultdict[object, _Group] = defaultdict(list)
    for sample in samples:
        samples_by_source[sample.source_name or sample].append(sample)
    groups = list(samples_by_source.values())
    sizes = [len(group) for group in groups if _has_boxes(group)]
    if len(sizes) > 1 and min(sizes) <= max_size:
        return groups
    return [[sample] for sample in samples]


def _select_groups(groups: Sequence[_Group], target_count: int) -> _Group:
    """Return the samples of the first groups that fit in `target_count`, or else the smallest."""
    selected: _Group = []
    for group in groups:
        if len(selected) + len(group) <= target_count:
            selected += group
    if target_count and not selected:
        return min(groups, key=len, default=[])
    return selected


def evaluate_samples(
    checkpoint: Checkpoint, samples: Sequence[TrainingSample], rotation_count: int = 1
) -> list[ImageEvaluation]:
    """Run tiled inference on each sample at `rotation_count` successive 90-degree rotations.

    Predictions that match an ignored box are dropped.
    """
    inference = create_reference_inference(checkpoint)
    evaluations = []
    for sample in samples:
        image_bgr = sample.image_bgr
        boxes_px = sample.all_boxes_px
        label_count = len(sample.boxes_px)
        for _ in range(rotation_count):
            pyramid = ImagePyramid.from_array(image_bgr)
            predictions = inference.run_pass(pyramid, sample.scale_factor, AP_MIN_SCORE)
            if len(sample.ignored_boxes_px):
                predictions = _drop_ignored_predictions(predictions, boxes_px, label_count)
            evaluations.append(
                ImageEvaluation(boxes_px[:label_count], sample.class_ids, predictions)
            )
            boxes_px = _rotate_boxes(boxes_px, image_width_px=image_bgr.shape[1])
            image_bgr = np.rot90(image_bgr)
    return evaluations


def _drop_ignored_predictions(
    predictions: Boxes, boxes_px: Float32Array, label_count: int
) -> Boxes:
    """Drop each prediction whose best match is one of the ignored `boxes_px[label_count:]`."""
    ious = compute_iou(predictions.ltrb[:, None], boxes_px)
    is_ignored = (ious.argmax(axis=1) >= label_count) & (ious.max(axis=1) > _MIN_IGNORED_IOU)
    return predictions.take(~is_ignored)


def _rotate_boxes(boxes_px: Float32Array, image_width_px: int) -> Float32Array:
    """Return the boxes after their image is rotated by `np.rot90`."""
    left, top, right, bottom = boxes_px.T
    return np.stack([top, image_width_px - right, bottom, image_width_px - left], axis=1)


def compute_median_threshold(evaluations: Sequence[ImageEvaluation]) -> float:
    """Return the median of the per-image unbiased thresholds, which weights all images equally."""
    thresholds = [
        compute_unbiased_threshold([evaluation])
        for evaluation in evaluations
        if len(evaluation.true_boxes_px)
    ]
    return round(float(np.median(thresholds)), 4)


def save_parity_samples(samples: Sequence[TrainingSample], checkpoint_path: Path) -> None:
    """Save a crop of each sample for the exporter's parity check.

    The crops are in a sidecar file, so that distributing the checkpoint distributes no images.
    """
    crops: list[UInt8Array] = []
    for sample in samples[:_MAX_PARITY_SAMPLE_COUNT]:
        pyramid = ImagePyramid.from_array(sample.image_bgr)
        region = pyramid.get_square_region(sample.scale_factor, SAMPLE_PX)
        crops.append(pyramid.read_region(sample.scale_factor, *region))
    with write_atomically(get_samples_path(checkpoint_path)) as temporary_path:
        np.savez_compressed(temporary_path, *crops)
