"""Checking that an exported model or an engine reproduces the outputs of its source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.backends.base import Backend, ShapeRange
from tassel_edge.datasets.render import render_field
from tassel_edge.datasets.synthetic.style import RenderStyle
from tassel_edge.detections import Boxes
from tassel_edge.inference.decoding import decode_boxes
from tassel_edge.inference.nms import apply_nms, compute_iou
from tassel_edge.inference.tiling import plan_tiles
from tassel_edge.model_metadata import ModelInfo

SAMPLE_PX = 640
RENDERED_SAMPLE_COUNT = 12
MIN_OBJECT_COUNT = 20  # agreement on fewer detections is weak evidence for an INT8 model


class _Tolerance(NamedTuple):
    score: float
    box_px: float


_TOLERANCES_BY_PRECISION = {"fp32": _Tolerance(1e-4, 0.25), "fp16": _Tolerance(0.02, 1.0)}
_MAX_RELATIVE_COUNT_ERROR = 0.03
_MIN_MATCHED_FRACTION = 0.95
_MATCH_IOU = 0.5
_MATCH_THRESHOLD_FACTOR = 0.7  # a box slightly below the threshold still matches a reference box


@dataclass(frozen=True, slots=True)
class ParityReport:
    """The differences between the outputs of two backends. Counts use the model's threshold.

    Attributes:
        backend: The name of the backend under test.
        reference: The name of the reference backend.
        score_difference: The maximum absolute difference of any score.
        box_difference_px: The maximum absolute coordinate difference of any high-scoring box.
        count: The number of detections from the backend under test.
        reference_count: The number of detections from the reference.
        matched_count: The number of reference detections that overlap a box with a similar score.
        threshold_crossing_count: The number of boxes above the threshold in only one backend.
    """

    backend: str
    reference: str
    score_difference: float
    box_difference_px: float
    count: int
    reference_count: int
    matched_count: int
    threshold_crossing_count: int

    def __str__(self) -> str:
        return (
            f"{self.backend}: {self.count} boxes against {self.reference}'s "
            f"{self.reference_count}; scores differ by up to {self.score_difference:.1e}, "
            f"boxes by {self.box_difference_px:.2g} px"
        )

    def is_within_tolerance(self, info: ModelInfo) -> bool:
        """Return whether the differences are acceptable for `info.precision`.

        FP32 and FP16 are checked on the output tensors, and INT8 on the detections.
        """
        tolerance = _TOLERANCES_BY_PRECISION.get(info.precision)
        if tolerance is not None:
            return (
                self.score_difference <= tolerance.score
                and self.box_difference_px <= tolerance.box_px
            )
        if not info.trained:  # an untrained model has no detections to compare
            return bool(np.isfinite(self.score_difference))
        return self.boxes_agree

    @property
    def boxes_agree(self) -> bool:
        """Whether there are enough reference detections, and the counts and positions match."""
        # Rounding moves scores across the threshold in both directions. That cancels only on
        # average, so the tolerance includes two standard deviations of a random walk.
        count_tolerance = max(
            _MAX_RELATIVE_COUNT_ERROR * self.reference_count,
            2 * self.threshold_crossing_count**0.5,
        )
        return (
            self.reference_count >= MIN_OBJECT_COUNT
            and abs(self.count - self.reference_count) <= count_tolerance
            and self.matched_count >= _MIN_MATCHED_FRACTION * self.reference_count
        )


def render_samples(object_px: float) -> list[UInt8Array]:
    """Render fields in random styles, with tassels of `object_px`, to replace real images."""
    images_bgr = []
    for seed in range(RENDERED_SAMPLE_COUNT):
        style = RenderStyle.from_rng(np.random.default_rng(seed))
        field = render_field(seed, size_hw=(480, SAMPLE_PX), tassel_px=object_px, style=style)
        images_bgr.append(field.image_bgr)
    return images_bgr


def compare_backends(
    backend: Backend, reference: Backend, info: ModelInfo, samples: Sequence[UInt8Array]
) -> ParityReport:
    """Run two backends on the same images, and return the differences.

    Args:
        backend: The backend under test.
        reference: The backend whose outputs are expected.
        info: The metadata of the model that both backends run.
        samples: BGR images. Each is cropped or padded to a shape that `backend` accepts.
    """
    score_differences = [0.0]
    box_differences_px = [0.0]
    count = reference_count = matched_count = threshold_crossing_count = 0
    for sample in samples:
        image = fit_to_tile(sample, backend.shapes, info)
        backend.submit(np.stack([image] * backend.shapes.min_batch))
        reference.submit(np.stack([image] * reference.shapes.min_batch))
        outputs = [batch_output[-1] for batch_output in backend.collect()]
        reference_outputs = [batch_output[-1] for batch_output in reference.collect()]

        for stride, output, reference_output in zip(
            info.strides, outputs, reference_outputs, strict=True
        ):
            score_difference, box_difference = _compare_outputs(output, reference_output, info)
            score_differences.append(score_difference)
            box_differences_px.append(stride * box_difference)

        size_hw = image.shape[0], image.shape[1]
        candidates = _decode_outputs(outputs, size_hw, info)
        actual = candidates.filter_by_score(info.threshold)
        expected = _decode_outputs(reference_outputs, size_hw, info).filter_by_score(info.threshold)
        # Two boxes that NMS keeps in one backend can both match one box in the other.
        pair_count = min(_count_matches(expected, actual), _count_matches(actual, expected))
        count += len(actual.scores)
        reference_count += len(expected.scores)
        matched_count += _count_matches(expected, candidates)
        threshold_crossing_count += len(actual.scores) + len(expected.scores) - 2 * pair_count
    return ParityReport(
        backend=backend.name,
        reference=reference.name,
        # Unlike the built-in max, np.max propagates NaN.
        score_difference=float(np.max(score_differences)),
        box_difference_px=float(np.max(box_differences_px)),
        count=count,
        reference_count=reference_count,
        matched_count=matched_count,
        threshold_crossing_count=threshold_crossing_count,
    )


def fit_to_tile(image: UInt8Array, shapes: ShapeRange, info: ModelInfo) -> UInt8Array:
    """Return `image` cropped or zero-padded to the size of its first tile under `shapes`."""
    rows, columns = plan_tiles((image.shape[0], image.shape[1]), shapes, info)[0]
    cropped = image[: rows.size, : columns.size]
    padding = (0, rows.size - cropped.shape[0]), (0, columns.size - cropped.shape[1]), (0, 0)
    return np.pad(cropped, padding)


def _compare_outputs(
    output: Float32Array, reference_output: Float32Array, info: ModelInfo
) -> tuple[float, float]:
    """Return the maximum score difference and box difference, in cells, of one output tensor.

    Boxes are compared only in the cells above the threshold, or else in the highest-scoring cell.
    """
    actual = output.reshape(info.anchors_per_cell, -1, output[0].size)
    expected = reference_output.reshape(info.anchors_per_cell, -1, reference_output[0].size)
    differences = np.abs(actual - expected)
    scores = expected[:, 4:].max(axis=1)
    is_high_scoring = scores >= min(info.threshold, float(scores.max()))
    box_differences = differences[:, :4].max(axis=1)[is_high_scoring]
    return differences[:, 4:].max(), box_differences.max(initial=0)


def _decode_outputs(
    outputs: Sequence[Float32Array], size_hw: tuple[int, int], info: ModelInfo
) -> Boxes:
    """Return the boxes after NMS, including those slightly below the model's threshold."""
    threshold = _MATCH_THRESHOLD_FACTOR * info.threshold
    (tile,) = plan_tiles(size_hw, ShapeRange(size_hw, size_hw), info)
    boxes_per_stride = [
        decode_boxes(output, stride, len(info.class_names), tile, threshold)
        for output, stride in zip(outputs, info.strides, strict=True)
    ]
    return apply_nms(Boxes.concatenate(boxes_per_stride), info.nms_iou)


def _count_matches(queries: Boxes, candidates: Boxes) -> int:
    """Return the number of `queries` that overlap at least one of `candidates`."""
    ious = compute_iou(queries.ltrb[:, None], candidates.ltrb)
    return int((ious > _MATCH_IOU).any(axis=1).sum())
