"""Negative samples derived from the training data: mined false positives, and erased objects."""

from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from tassel_edge.detections import compute_box_centers
from tassel_edge.inference.tiled_inference import TiledInference
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_export.training.data.samples import TrainingSample

# The scale search probes an empty image at every scale.
_MINING_SCALE_FACTORS = (0.25, 0.5, 0.75, 1, 1.75)
_MAX_CROPS_PER_SCALE = 12
_CROP_SIDE_IN_OBJECTS = 3.5
_PATCH_CANDIDATE_COUNT = 200


def mine_hard_negatives(
    inference: TiledInference, backgrounds: Iterable[TrainingSample]
) -> Iterator[TrainingSample]:
    """Yield a crop around each box in `backgrounds` that scores at least 0.6 of the threshold."""
    side_px = round(_CROP_SIDE_IN_OBJECTS * inference.info.object_px)
    for sample in backgrounds:
        pyramid = ImagePyramid.from_array(sample.image_bgr)
        for scale_factor in _MINING_SCALE_FACTORS:
            if min(pyramid.get_scaled_size(scale_factor)) < side_px:
                continue
            boxes = inference.run_pass(pyramid, scale_factor, 0.6 * inference.info.threshold)
            for x, y in compute_box_centers(boxes.ltrb[:_MAX_CROPS_PER_SCALE]):
                region = pyramid.get_square_region(scale_factor, side_px, (y, x))
                crop_bgr = pyramid.read_region(scale_factor, *region).copy()
                yield TrainingSample.from_background(crop_bgr)


def erase_objects(sample: TrainingSample, rng: np.random.Generator) -> TrainingSample:
    """Cover each box with an unlabelled patch of the same image.

    For maize, this simulates a real canopy before tasselling, whose whorls resemble tassels when
    the image is downscaled too far.
    """
    height, width = sample.image_bgr.shape[:2]
    boxes_px = sample.all_boxes_px
    margins_px = 0.15 * (boxes_px[:, 2:] - boxes_px[:, :2]).max(axis=1, keepdims=True, initial=0)
    padded_px = (boxes_px + margins_px * [-1, -1, 1, 1]).clip(0, (width, height) * 2).astype(int)
    mask = np.zeros((height, width), np.uint8)
    for left, top, right, bottom in padded_px:
        mask[top:bottom, left:right] = 1
    integral = cv2.integral(mask)

    image_bgr = sample.image_bgr.copy()
    for left, top, right, bottom in padded_px:
        target = image_bgr[top:bottom, left:right]
        rows, columns = target.shape[:2]
        ys = rng.integers(height - rows + 1, size=_PATCH_CANDIDATE_COUNT)
        xs = rng.integers(width - columns + 1, size=_PATCH_CANDIDATE_COUNT)
        overlap_areas_px = integral[ys + rows, xs + columns] + integral[ys, xs]
        overlap_areas_px -= integral[ys + rows, xs] + integral[ys, xs + columns]
        best_index = overlap_areas_px.argmin()
        patch = sample.image_bgr[ys[best_index] :, xs[best_index] :][:rows, :columns]
        ramps = [(9 - 9 * np.abs(np.linspace(-1, 1, size))).clip(max=1) for size in (rows, columns)]
        alpha = np.minimum.outer(*ramps)[..., None]
        target[:] = alpha * patch + (1 - alpha) * target
    return TrainingSample.from_background(image_bgr, sample.scale_factor)
