"""Pseudo-labels for unlabelled images, from a teacher ensemble with test-time augmentation.

Errors differ between teachers, and between the augmented views (flips and scales) of one teacher.
The loss ignores a box on which they disagree, so that the student is trained on neither a false
positive nor a false negative.
"""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.detections import Boxes, compute_box_sizes
from tassel_edge.inference.nms import apply_nms, compute_iou
from tassel_edge.io.files import write_atomically
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.image_reader import open_image
from tassel_export.checkpoint import Checkpoint
from tassel_export.torch_backend import compute_working_scale, create_reference_inference
from tassel_export.training.data.echoing import SYMMETRIES
from tassel_export.training.data.samples import TrainingSample, get_storage_downsample_factor

_LOGGER = logging.getLogger(__name__)

# One for each of SYMMETRIES, relative to the working scale.
_VIEW_SCALE_FACTORS = (1, 1.25, 1.25, 0.9, 1.25, 0.9, 0.9, 1.1)
_CLUSTER_IOU = 0.5
_MIN_VOTE_IOU = 0.35
_MAX_NESTED_FRACTION = 0.85
# Fused scores are in units of each teacher's threshold.
_POSITIVE_SCORE = 1
_IGNORED_SCORE = 0.5


def generate_pseudo_labels(
    teachers: Sequence[Checkpoint], paths: Iterable[Path], object_px: float, cache_directory: Path
) -> Iterator[TrainingSample]:
    """Yield a pseudo-labelled sample per image, for a student with the working size `object_px`.

    The first teacher estimates the scale of each image.
    """
    for path in paths:
        pyramid = open_image(path)
        # Rounded, so that floating-point differences between machines do not change the cache key.
        tassel_px: float = round(
            teachers[0].info.object_px / compute_working_scale(teachers[0], pyramid)
        )
        downsample_factor = get_storage_downsample_factor(object_px / tassel_px)
        image_bgr = pyramid.read_level(downsample_factor)
        tassel_px /= downsample_factor
        # Each teacher has equal weight, regardless of its number of views.
        predictions = [
            _load_teacher_predictions(teacher, image_bgr, tassel_px, cache_directory)
            for teacher in teachers
        ]
        boxes = fuse_views(predictions).filter_by_score(_IGNORED_SCORE)
        is_positive = (boxes.scores >= _POSITIVE_SCORE) & ~_find_nested_boxes(boxes.ltrb)
        positives = boxes.take(is_positive)
        scale_factor = object_px / tassel_px
        yield TrainingSample(
            image_bgr, positives.ltrb, positives.class_ids, scale_factor, boxes.ltrb[~is_positive]
        )


def _load_teacher_predictions(
    teacher: Checkpoint, image_bgr: UInt8Array, tassel_px: float, cache_directory: Path
) -> Boxes:
    """Return the teacher's fused boxes for an image, and compute them on a cache miss."""
    is_on_gpu = next(teacher.network.parameters()).is_cuda
    view_count = len(SYMMETRIES) if is_on_gpu else teacher.network.teacher_view_count
    settings = f"{teacher.info.to_json()} {image_bgr.shape} {tassel_px} {view_count}"
    digest = hashlib.sha256(settings.encode())
    digest.update(image_bgr.tobytes())
    for tensor in teacher.network.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    path = cache_directory / "pseudo-labels" / f"{digest.hexdigest()[:24]}.npz"
    if path.exists():
        _LOGGER.debug("Reading cached pseudo-labels from %s", path)
    else:
        views = _detect_views(teacher, image_bgr, tassel_px, view_count)
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, *fuse_views(views))
    with np.load(path) as file:
        return Boxes(*file.values())


def _detect_views(
    teacher: Checkpoint, image_bgr: UInt8Array, tassel_px: float, view_count: int
) -> list[Boxes]:
    """Return the teacher's boxes in each of its views, in the coordinates of `image_bgr`."""
    inference = create_reference_inference(teacher)
    threshold = teacher.info.threshold
    size_wh = np.array(image_bgr.shape[1::-1], np.float32)
    views = []
    for index in range(view_count):
        flip_x, flip_y, transpose = SYMMETRIES[index]
        view_bgr = image_bgr
        if flip_y:
            view_bgr = view_bgr[::-1]
        if flip_x:
            view_bgr = view_bgr[:, ::-1]
        if transpose:
            view_bgr = view_bgr.swapaxes(0, 1)
        pyramid = ImagePyramid.from_array(view_bgr)
        scale_factor = _VIEW_SCALE_FACTORS[index] * teacher.info.object_px / tassel_px
        boxes = inference.run_pass(pyramid, scale_factor, threshold / 3)
        corners = boxes.ltrb.reshape(-1, 2, 2)
        if transpose:
            corners = corners[..., ::-1]
        corners = np.sort(np.where([flip_x, flip_y], size_wh - corners, corners), axis=1)
        views.append(Boxes(corners.reshape(-1, 4), boxes.scores / threshold, boxes.class_ids))
    return views


def fuse_views(views: Sequence[Boxes]) -> Boxes:
    """Average the boxes that match across views. A view without a match contributes score 0."""
    clusters = apply_nms(Boxes.concatenate(views), _CLUSTER_IOU)
    for _ in range(2):  # the second pass matches to the averaged boxes, after merging duplicates
        clusters = apply_nms(_average_votes(clusters, views), _CLUSTER_IOU)
    return clusters


def _average_votes(clusters: Boxes, views: Sequence[Boxes]) -> Boxes:
    score_sums = np.zeros_like(clusters.scores)
    box_sums = np.zeros_like(clusters.ltrb)
    for view in views:
        if not len(view.scores):
            continue
        ious = compute_iou(clusters.ltrb[:, None], view.ltrb)
        # Each box votes for the cluster with the highest IoU. Each cluster keeps its top score.
        is_vote = (ious == ious.max(axis=0)) & (ious > _MIN_VOTE_IOU)
        votes = is_vote * view.scores
        weights = votes.max(axis=1)
        score_sums += weights
        box_sums += weights[:, None] * view.ltrb[votes.argmax(axis=1)]
    mean_boxes = box_sums / score_sums[:, None].clip(min=1e-6)
    averaged = Boxes(mean_boxes, score_sums / np.float32(len(views)), clusters.class_ids)
    return averaged.take(score_sums > 0)


def _find_nested_boxes(boxes_px: Float32Array) -> NDArray[np.bool_]:
    """Return a mask of the boxes that lie mostly inside an earlier, higher-scoring box."""
    ious = compute_iou(boxes_px[:, None], boxes_px)
    areas = compute_box_sizes(boxes_px) ** 2
    intersections = ious * (areas[:, None] + areas) / (1 + ious)
    return np.asarray(np.triu(intersections > _MAX_NESTED_FRACTION * areas, k=1).any(axis=0))
