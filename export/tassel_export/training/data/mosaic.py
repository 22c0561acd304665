"""Mosaic augmentation: each crop has four cells, each from a different sample and scale."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple, cast

import cv2
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from tassel_edge.array_types import Float32Array, Float64Array, UInt8Array
from tassel_edge.detections import compute_box_sizes
from tassel_export.models.base import LOSS_WEIGHT_STRIDE_PX, Targets
from tassel_export.rendering.sampling import sample_log_uniform
from tassel_export.training.config import CROP_MULTIPLE_PX, MIN_CROP_PX, TrainingConfig
from tassel_export.training.data.photometric import degrade_image, jitter_hsv, recolor_image
from tassel_export.training.data.samples import Batch, TrainingSample

# Datasets annotate objects of which about half the area is inside the image.
_MIN_VISIBLE_FRACTION = 0.45
# The scale range of each source of negatives, relative to the samples' `scale_factor`. The scale
# search probes an empty image at every scale, so no scale may produce detections.
_NEGATIVE_SCALE_RANGES = {
    "backgrounds": (0.25, 3.3),
    "empty_renders": (0.28, 3),
    "erased": (0.15, 0.8),  # larger scales would resolve the patches and unannotated objects
    "hard_negatives": (0.85, 1.2),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class SampleSources:
    """The training samples, by source. `SourceWeights` has a field of the same name for each."""

    labelled: Sequence[TrainingSample] = ()
    pseudo_labelled: Sequence[TrainingSample] = ()
    renders: Sequence[TrainingSample] = ()
    renders_2d: Sequence[TrainingSample] = ()
    backgrounds: Sequence[TrainingSample] = ()
    empty_renders: Sequence[TrainingSample] = ()
    erased: Sequence[TrainingSample] = ()
    hard_negatives: Sequence[TrainingSample] = ()


class _Crop(NamedTuple):
    sample: TrainingSample
    loss_weights: Float32Array  # at a stride of LOSS_WEIGHT_STRIDE_PX


class MosaicDataset(Dataset[Batch]):
    """An infinite dataset of augmented batches. Each depends only on its index and the seed."""

    def __init__(self, config: TrainingConfig, sources: SampleSources) -> None:
        self._config = config
        self._augmentation = config.augmentation
        self._samples: list[tuple[str, TrainingSample]] = []
        sampling_weights: list[float] = []
        for source_name, source_weight in asdict(config.source_weights).items():
            samples: Sequence[TrainingSample] = getattr(sources, source_name)
            if source_name == "backgrounds":
                # Weighting by area samples every background pixel with the same probability.
                sizes = [sample.image_bgr.size for sample in samples]
            else:
                sizes = [1] * len(samples)
            self._samples += [(source_name, sample) for sample in samples]
            sampling_weights.extend(source_weight * np.divide(sizes, sum(sizes)))
        self._cumulative_weights = np.cumsum(sampling_weights)

    def __getitem__(self, batch_index: int) -> Batch:
        rng = np.random.default_rng([self._config.seed, batch_index])
        side_px = self._sample_crop_size(rng)
        crops = [self._create_crop(side_px, rng) for _ in range(self._config.batch)]
        samples = [crop.sample for crop in crops]
        boxes_px = [torch.from_numpy(sample.boxes_px) for sample in samples]
        class_ids = [torch.from_numpy(sample.class_ids).long() for sample in samples]
        loss_weights = torch.from_numpy(np.stack([crop.loss_weights for crop in crops]))
        targets = Targets(
            pad_sequence(boxes_px, batch_first=True),
            pad_sequence(class_ids, batch_first=True),
            self._config.score_weight * loss_weights,
        )
        return torch.from_numpy(np.stack([sample.image_bgr for sample in samples])), targets

    def _sample_crop_size(self, rng: np.random.Generator) -> int:
        min_scale, max_scale = self._augmentation.crop_scale_range
        if min_scale >= max_scale:
            return self._config.crop_px
        side_px = self._config.crop_px * rng.uniform(min_scale, max_scale)
        return max(MIN_CROP_PX, CROP_MULTIPLE_PX * round(side_px / CROP_MULTIPLE_PX))

    def _create_crop(self, side_px: int, rng: np.random.Generator) -> _Crop:
        sample, loss_weights = self._create_mosaic(side_px, rng)
        if rng.random() < self._augmentation.mixup_probability:
            second_sample, second_weights = self._create_mosaic(side_px, rng)
            alpha = rng.beta(self._augmentation.mixup_beta, self._augmentation.mixup_beta)
            blend = cv2.addWeighted(sample.image_bgr, alpha, second_sample.image_bgr, 1 - alpha, 0)
            sample = _merge_annotations(cast(UInt8Array, blend), [sample, second_sample])
            loss_weights = np.minimum(loss_weights, second_weights)
        if self._augmentation.color_mode == "camera":
            sample = replace(sample, image_bgr=degrade_image(sample.image_bgr, rng))
        return _Crop(sample, loss_weights)

    def _create_mosaic(self, side_px: int, rng: np.random.Generator) -> _Crop:
        augment_color = recolor_image if self._augmentation.color_mode == "camera" else jitter_hsv
        image_bgr = np.empty((side_px, side_px, 3), np.uint8)
        loss_weights = np.empty((side_px, side_px), np.float32)
        cells = []
        for left, top, right, bottom in self._sample_cell_boxes(side_px, rng):
            sample, scale_factor = self._select_sample(rng)
            scale_factor *= side_px / self._config.crop_px
            size_wh = (right - left, bottom - top)
            cell, is_empty = _extract_cell(
                sample, scale_factor, size_wh, self._augmentation.all_orientations, rng
            )
            image_bgr[top:bottom, left:right] = augment_color(cell.image_bgr, rng)
            cell_weights = loss_weights[top:bottom, left:right]
            cell_weights[:] = self._config.empty_ground_weight if is_empty else 1
            _mask_ignored_boxes(cell, cell_weights)
            cell.boxes_px[:] += (left, top, left, top)
            cells.append(cell)
        centers = slice(LOSS_WEIGHT_STRIDE_PX // 2, None, LOSS_WEIGHT_STRIDE_PX)
        return _Crop(_merge_annotations(image_bgr, cells), loss_weights[centers, centers])

    def _sample_cell_boxes(
        self, side_px: int, rng: np.random.Generator
    ) -> list[tuple[int, int, int, int]]:
        """Return the left, top, right and bottom of each cell, in row-major order."""
        if not self._augmentation.mosaic:
            return [(0, 0, side_px, side_px)]
        split_x, split_y = (int(side_px * fraction) for fraction in rng.uniform(0.15, 0.85, 2))
        return [
            (left, top, right, bottom)
            for top, bottom in itertools.pairwise([0, split_y, side_px])
            for left, right in itertools.pairwise([0, split_x, side_px])
        ]

    def _select_sample(self, rng: np.random.Generator) -> tuple[TrainingSample, float]:
        """Return a random sample and a random scale factor for it."""
        index = self._cumulative_weights.searchsorted(rng.random() * self._cumulative_weights[-1])
        source_name, sample = self._samples[index]
        scale_range = self._augmentation.scale_range
        if source_name in _NEGATIVE_SCALE_RANGES:
            relative_scale = sample_log_uniform(rng, *_NEGATIVE_SCALE_RANGES[source_name])
        elif rng.random() < self._augmentation.off_scale_probability:
            # Far from the working scale, all labels are dropped. The scale search requires no
            # detections there, although an upscaled leaf or a downscaled plant resembles a tassel.
            relative_scale = sample_log_uniform(rng, 3.5, 6) ** rng.choice([-1, 1])
            sample = TrainingSample.from_background(sample.image_bgr, sample.scale_factor)
        elif self._augmentation.log_scale_sampling:
            # The geometric mean of two draws concentrates near the working scale, and still
            # covers the range.
            relative_scale = math.sqrt(
                sample_log_uniform(rng, *scale_range) * sample_log_uniform(rng, *scale_range)
            )
        else:
            relative_scale = rng.uniform(*scale_range)
        return sample, sample.scale_factor * relative_scale


def _extract_cell(
    sample: TrainingSample,
    scale_factor: float,
    size_wh: tuple[int, int],
    all_orientations: bool,
    rng: np.random.Generator,
) -> tuple[TrainingSample, bool]:
    """Return a random scaled and flipped region of `sample`, and whether it intersects no box."""
    linear, translation = _sample_affine_transform(
        sample, scale_factor, size_wh, all_orientations, rng
    )
    image_bgr = _warp_image(sample, linear, translation, size_wh, antialias=scale_factor < 0.5)
    if sample.is_empty:
        return TrainingSample.from_background(image_bgr), True

    corners_px = sample.all_boxes_px.reshape(-1, 2) @ linear.T + translation
    corners_px = np.sort(corners_px.reshape(-1, 2, 2), axis=1)
    unclipped_boxes_px = corners_px.reshape(-1, 4).astype(np.float32)
    clipped_boxes_px = corners_px.clip(0, size_wh).reshape(-1, 4).astype(np.float32)
    clipped_sizes_px = compute_box_sizes(clipped_boxes_px)
    min_areas_px = _MIN_VISIBLE_FRACTION * compute_box_sizes(unclipped_boxes_px) ** 2
    is_kept = clipped_sizes_px**2 > min_areas_px
    label_count = len(sample.boxes_px)
    cell = TrainingSample(
        image_bgr,
        clipped_boxes_px[:label_count][is_kept[:label_count]],
        sample.class_ids[is_kept[:label_count]],
        ignored_boxes_px=clipped_boxes_px[label_count:][is_kept[label_count:]],
    )
    return cell, not clipped_sizes_px.any()


def _sample_affine_transform(
    sample: TrainingSample,
    scale_factor: float,
    size_wh: tuple[int, int],
    all_orientations: bool,
    rng: np.random.Generator,
) -> tuple[Float64Array, Float64Array]:
    """Return the 2 x 2 matrix and the translation from sample pixels to cell pixels."""
    signed_scales = scale_factor * np.exp(rng.normal(0, 0.05, 2))
    signed_scales *= 2 * rng.integers(2, size=2) - 1
    if all_orientations:
        linear = np.diag(signed_scales)
        if rng.random() < 0.5:
            linear = linear[::-1]
    else:
        linear = np.diag([signed_scales[0], abs(signed_scales[1])])
    sample_wh = np.array(sample.image_bgr.shape[1::-1])
    region_wh = np.abs(linear.T) @ size_wh / signed_scales**2
    max_offset_xy = np.abs(sample_wh - region_wh) / 2
    center_xy = sample_wh / 2 + rng.uniform(-1, 1, 2) * max_offset_xy
    return linear, np.divide(size_wh, 2) - linear @ center_xy


def _warp_image(
    sample: TrainingSample,
    linear: Float64Array,
    translation: Float64Array,
    size_wh: tuple[int, int],
    *,
    antialias: bool,
) -> UInt8Array:
    """Warp the image. A sample without boxes is padded by reflection, and any other with black."""
    # OpenCV transforms pixel centers, whereas box coordinates refer to pixel corners.
    cell_from_sample = np.column_stack([linear, translation + linear.sum(axis=1) / 2 - 0.5])
    border_mode = cv2.BORDER_REFLECT if sample.is_empty else cv2.BORDER_CONSTANT
    if not antialias:
        warped = cv2.warpAffine(sample.image_bgr, cell_from_sample, size_wh, borderMode=border_mode)
        return cast(UInt8Array, warped)
    supersampled = cv2.warpAffine(
        sample.image_bgr,
        2 * cell_from_sample + [0, 0, 0.5],
        (2 * size_wh[0], 2 * size_wh[1]),
        borderMode=border_mode,
    )
    return cast(UInt8Array, cv2.resize(supersampled, size_wh, interpolation=cv2.INTER_AREA))


def _mask_ignored_boxes(cell: TrainingSample, loss_weights: Float32Array) -> None:
    """Zero `loss_weights` in place inside each ignored box, except inside labelled boxes."""
    if not len(cell.ignored_boxes_px):
        return
    for boxes_px, weight in ((cell.ignored_boxes_px, 0), (cell.boxes_px, 1)):
        for left, top, right, bottom in boxes_px.round().astype(int).tolist():
            loss_weights[top:bottom, left:right] = weight


def _merge_annotations(image_bgr: UInt8Array, samples: Sequence[TrainingSample]) -> TrainingSample:
    """Return a sample of `image_bgr` with the labelled boxes of all `samples`."""
    boxes_px = np.concatenate([sample.boxes_px for sample in samples])
    class_ids = np.concatenate([sample.class_ids for sample in samples])
    return TrainingSample(image_bgr, boxes_px, class_ids)
