"""Estimating the tassel size in an image by running the network at several scales."""

import math
from typing import NamedTuple

import numpy as np

from tassel_edge.detections import Boxes, compute_box_sizes
from tassel_edge.inference.nms import compute_iou
from tassel_edge.inference.tiled_inference import InferencePass, TiledInference
from tassel_edge.media.image_pyramid import ImagePyramid, Region

# The tassel sizes to probe, as log2(size / object_px). The network tolerates the sizes in between.
_CANDIDATE_OCTAVES = (-1.6, -0.8, 0, 1, 2, 3)
# Crop sides, in network input pixels.
_PROBE_CROP_PX = 320
_WIDE_PROBE_CROP_PX = 640
_MEASUREMENT_CROP_PX = 1024
# A box's margin is (score - threshold) / (1 - threshold), with the model's threshold.
_TOP_BOX_COUNT = 5
_MIN_STRONG_MEAN_MARGIN = 0.3
_MIN_CREDIBLE_MARGIN = 0.2
# A probe for tassels under this fraction of object_px must be corroborated at a second scale.
_UPSAMPLED_FRACTION = 0.8
_MIN_MATCH_IOU = 0.35
_MIN_CORROBORATED_FRACTION = 0.5
_MAX_CONFIRMED_RATIO = 1.25
_MAX_CONVERGED_RATIO = 1.12
_MIN_REFINED_MARGIN_FRACTION = 0.7
_MAX_REFINEMENT_COUNT = 3
_SNAP_OCTAVES = 0.19


class ScaleProbe(NamedTuple):
    """The result of one inference pass at one assumed scale.

    Attributes:
        assumed_px: The tassel size that the image was scaled for.
        measured_px: The weighted geometric mean of the box sizes.
        mean_margin: The mean margin of the top five boxes, with 0 for each missing box.
        max_margin: The margin of the highest-scoring box.
        boxes: The boxes that reach the model's threshold.
        center_yx: The crop center in source pixels, or None for the image center.
    """

    assumed_px: float
    measured_px: float
    mean_margin: float
    max_margin: float
    boxes: Boxes
    center_yx: tuple[float, float] | None

    @property
    def is_strong(self) -> bool:
        return self.mean_margin >= _MIN_STRONG_MEAN_MARGIN


class ScaleSearch:
    """Runs the network on one image at any scale, and caches each inference pass.

    Args:
        inference: The backend and the model's metadata.
        image: The image.
        threshold: The minimum score that the caller needs. It does not affect the estimated scale,
            which depends only on the model's threshold.

    Attributes:
        image: The image.
        info: The model's metadata.
    """

    def __init__(self, inference: TiledInference, image: ImagePyramid, threshold: float) -> None:
        self.image = image
        self.info = inference.info
        self._inference = inference
        self._min_score = min(threshold, self.info.threshold)
        self._passes: dict[tuple[float, Region], InferencePass] = {}

    def begin_pass(self, tassel_px: float, region: Region | None = None) -> InferencePass:
        """Return the cached pass for `tassel_px` and `region`, or begin a new one."""
        scale_factor = self.info.object_px / tassel_px
        key = scale_factor, region or self.image.get_full_region(scale_factor)
        if key not in self._passes:
            self._passes[key] = self._inference.begin_pass(
                self.image, scale_factor, self._min_score, region
            )
        return self._passes[key]

    def detect_boxes(self, tassel_px: float, region: Region | None = None) -> Boxes:
        """Return the boxes in the full image, or in `region` of the scaled image."""
        if region is None or region == self.image.get_full_region(self.info.object_px / tassel_px):
            return self._inference.finish_pass(self.begin_pass(tassel_px, region))
        with self._inference.stage_timer.measure_stage("scale search"):
            return self._inference.finish_pass(self.begin_pass(tassel_px, region))

    def confirm_scale(self, tassel_px: float) -> bool:
        """Return whether the full image has strong evidence for a size close to `tassel_px`."""
        probe = self._probe_scale(tassel_px)
        ratio = compute_ratio(probe.measured_px, tassel_px)
        return probe.is_strong and ratio <= _MAX_CONFIRMED_RATIO

    def search_center_crops(self, prior_px: float) -> float | None:
        """Return the first size with strong evidence in a center crop, starting near `prior_px`."""
        candidates_px = self._list_candidates(prior_px)
        for tassel_px in candidates_px:
            # A small image is not cropped at the first scale, so that the pass can be reused.
            scaled_hw = self.image.get_scaled_size(self.info.object_px / tassel_px)
            is_small = tassel_px == candidates_px[0] and max(scaled_hw) <= _WIDE_PROBE_CROP_PX
            probe = self._probe_scale(tassel_px, None if is_small else _PROBE_CROP_PX)
            if probe.is_strong and self._is_credible(probe):
                return self._refine_scale(probe)
        return None

    def search_full_image(self, prior_px: float, *, needs_strong_evidence: bool) -> float | None:
        """Return the size with the strongest evidence in the full image, or None if there is none.

        Unless `needs_strong_evidence` is set, one high-confidence box is sufficient.
        """
        object_px = self.info.object_px
        # An upsampled pass is too slow for the full image, so it runs on a crop around the top
        # box of the unscaled pass.
        unscaled_boxes = self._probe_scale(object_px).boxes
        center_yx = _get_top_box_center(unscaled_boxes) if len(unscaled_boxes.scores) else None
        probes = []
        for tassel_px in self._list_candidates(prior_px):
            crop_px = _WIDE_PROBE_CROP_PX if tassel_px < object_px else None
            probes.append(self._probe_scale(tassel_px, crop_px, center_yx))
        for probe in sorted(probes, key=lambda probe: -probe.mean_margin):
            if (probe.is_strong or not needs_strong_evidence) and self._is_credible(probe):
                return self._refine_scale(probe)
        return None

    def _list_candidates(self, prior_px: float) -> list[float]:
        """Return the candidate sizes that fit in the image, nearest to `prior_px` first."""
        object_px = self.info.object_px
        max_size_px = max(object_px, min(self.image.size_hw))
        sizes_px = [object_px * 2**octave for octave in _CANDIDATE_OCTAVES]

        def rank_size(size_px: float) -> tuple[bool, float]:
            is_unlikely_upsampling = size_px < min(object_px, prior_px / 1.5)
            # The factor 1.01 breaks ties toward the larger size, whose pass is faster.
            return is_unlikely_upsampling, compute_ratio(size_px, 1.01 * prior_px)

        return sorted((size_px for size_px in sizes_px if size_px <= max_size_px), key=rank_size)

    def _is_credible(self, probe: ScaleProbe) -> bool:
        """Return whether the boxes of `probe` are unlikely to be false positives.

        Leaves, straw, flowers and tree crowns can score highly at one scale, especially when they
        are upsampled. Unlike tassels, they are rarely detected again at a second scale.
        """
        if probe.max_margin < _MIN_CREDIBLE_MARGIN:
            return False
        is_upsampled = probe.assumed_px < _UPSAMPLED_FRACTION * self.info.object_px
        if probe.is_strong and is_upsampled:
            second_px = 2**0.8 * probe.assumed_px
            second = self._probe_scale(second_px, _WIDE_PROBE_CROP_PX, probe.center_yx)
            fraction = _compute_matched_fraction(probe.boxes, 2 * _TOP_BOX_COUNT, second.boxes)
            return fraction >= _MIN_CORROBORATED_FRACTION
        if probe.is_strong:
            return True
        if is_upsampled:
            return False
        second_px = probe.assumed_px * 2 ** math.copysign(0.5, probe.measured_px - probe.assumed_px)
        second = self._probe_scale(second_px, _PROBE_CROP_PX, _get_top_box_center(probe.boxes))
        is_confident = second.max_margin >= _MIN_CREDIBLE_MARGIN
        return is_confident and _compute_matched_fraction(probe.boxes, 1, second.boxes) == 1

    def _refine_scale(self, probe: ScaleProbe) -> float:
        """Probe a larger region at the measured size until it converges, and return that size."""
        object_px = self.info.object_px
        measured_px = snap_to_octave(probe.measured_px, object_px)
        for _ in range(_MAX_REFINEMENT_COUNT):
            assumed_px = measured_px
            # A snapped size is probably final, so a full-image pass can be reused for the result.
            is_snapped = math.log2(assumed_px / object_px).is_integer()
            crop_px = None if is_snapped else _MEASUREMENT_CROP_PX
            refined = self._probe_scale(assumed_px, crop_px, probe.center_yx)
            is_weaker = refined.mean_margin < _MIN_REFINED_MARGIN_FRACTION * probe.mean_margin
            if is_weaker or not self._is_credible(refined):
                return probe.assumed_px
            probe = refined
            measured_px = snap_to_octave(probe.measured_px, object_px)
            if compute_ratio(measured_px, assumed_px) <= _MAX_CONVERGED_RATIO:
                break
        return measured_px

    def _probe_scale(
        self,
        tassel_px: float,
        crop_px: int | None = None,
        center_yx: tuple[float, float] | None = None,
    ) -> ScaleProbe:
        threshold = self.info.threshold
        scale_factor = self.info.object_px / tassel_px
        region = self.image.get_square_region(scale_factor, crop_px, center_yx) if crop_px else None
        boxes = self.detect_boxes(tassel_px, region).filter_by_score(threshold)
        if not len(boxes.scores):
            return ScaleProbe(tassel_px, tassel_px, 0, 0, boxes, center_yx)
        margins = (boxes.scores - threshold) / (1 - threshold)
        # The weights tend to 0 at the threshold, so the size is continuous as a score crosses it.
        weights = margins.clip(1e-6, _MIN_CREDIBLE_MARGIN)
        log_size = np.log(compute_box_sizes(boxes.ltrb).clip(min=1)) @ weights / weights.sum()
        return ScaleProbe(
            assumed_px=tassel_px,
            measured_px=math.exp(log_size),
            mean_margin=float(margins[:_TOP_BOX_COUNT].sum()) / _TOP_BOX_COUNT,
            max_margin=float(margins[0]),
            boxes=boxes,
            center_yx=center_yx,
        )


def _compute_matched_fraction(boxes: Boxes, top_k: int, reference_boxes: Boxes) -> float:
    """Return the fraction of the `top_k` boxes that overlap one of `reference_boxes`."""
    ious = compute_iou(boxes.ltrb[:top_k, None], reference_boxes.ltrb)
    return float((ious > _MIN_MATCH_IOU).any(axis=1).mean())


def _get_top_box_center(boxes: Boxes) -> tuple[float, float]:
    """Return the (y, x) center of the highest-scoring box."""
    left, top, right, bottom = boxes.ltrb[0].tolist()
    return (top + bottom) / 2, (left + right) / 2


def snap_to_octave(tassel_px: float, object_px: float) -> float:
    """Return `tassel_px`, snapped to `object_px` times a power of two if it is close to one.

    At a snapped size no resampling is needed, and a JPEG decodes at reduced resolution. The other
    sizes are stretched to keep the mapping continuous, so similar images get similar scales.
    """
    octaves = math.log2(tassel_px / object_px)
    nearest = max(0, round(octaves))
    offset = octaves - nearest
    stretched = max(0, abs(offset) - _SNAP_OCTAVES) / (1 - 2 * _SNAP_OCTAVES)
    return float(object_px * 2 ** (nearest + math.copysign(min(stretched, abs(offset)), offset)))


def compute_ratio(first: float, second: float) -> float:
    """Return the larger of two positive values divided by the smaller."""
    return max(first / second, second / first)
