"""The `Predictor` protocol, and its implementation for models that `tassel-export` writes."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

from tassel_edge.detections import Detections, DetectionWarning
from tassel_edge.errors import MediaError
from tassel_edge.inference.image_quality import list_quality_warnings
from tassel_edge.inference.local_scale import detect_at_local_scales
from tassel_edge.inference.scale_search import ScaleSearch
from tassel_edge.inference.scale_selection import (
    COARSE_PX,
    Scale,
    StreamScale,
    choose_scale,
    get_prior_px,
    list_scale_warnings,
)
from tassel_edge.inference.stage_timer import StageTimer
from tassel_edge.inference.tiled_inference import TiledInference
from tassel_edge.media.image_pyramid import ImagePyramid, get_downsample_factor

_LOGGER = logging.getLogger(__name__)
_UNTRAINED_WARNING = DetectionWarning(
    "untrained", "The model is untrained, so its detections are not valid."
)
_MAX_UPSAMPLED_MEGAPIXELS = 2000  # allows tassels of 16 px in the largest supported image


class Predictor(Protocol):
    """Computes an image's detections with one model on one backend.

    Attributes:
        stage_timer: The cumulative time of each inference stage.
    """

    stage_timer: StageTimer

    def choose_downsample_factor(
        self, image: ImagePyramid, stream_scale: StreamScale | None
    ) -> int:
        """Return the pyramid level to decode in advance. This method is thread-safe."""

    def begin_detection(
        self, image: ImagePyramid, threshold: float, stream_scale: StreamScale | None = None
    ) -> Callable[[], Detections]:
        """Submit any work that can run asynchronously, and return a function that completes it.

        Only one thread at a time can call this method or the function that it returns.

        Args:
            image: The image.
            threshold: The minimum score.
            stream_scale: The scale state of the stream, if `image` is a video frame.
        """


class NativePredictor:
    """A `Predictor` that scales each image to the model's object size, and tiles it.

    Args:
        inference: The backend and the model's metadata.
        tassel_px: The tassel size in source pixels, or None to estimate it for each image.
    """

    def __init__(self, inference: TiledInference, tassel_px: float | None = None) -> None:
        self.stage_timer = inference.stage_timer
        self._inference = inference
        self._info = inference.info
        self._tassel_px = tassel_px

    def choose_downsample_factor(
        self, image: ImagePyramid, stream_scale: StreamScale | None
    ) -> int:
        if self._tassel_px:
            self._validate_upsampled_size(image, self._tassel_px)
        tassel_px = self._predict_tassel_px(image, stream_scale) or get_prior_px(image, self._info)
        return get_downsample_factor(self._info.object_px / tassel_px)

    def begin_detection(
        self, image: ImagePyramid, threshold: float, stream_scale: StreamScale | None = None
    ) -> Callable[[], Detections]:
        search = ScaleSearch(self._inference, image, threshold)
        if self._inference.backend.is_asynchronous:
            tassel_px = self._predict_tassel_px(image, stream_scale)
            if tassel_px:
                search.begin_pass(tassel_px)
        return partial(self._finish_detection, search, threshold, stream_scale)

    def _validate_upsampled_size(self, image: ImagePyramid, tassel_px: float) -> None:
        megapixels = math.prod(image.get_scaled_size(self._info.object_px / tassel_px)) / 1e6
        if megapixels > _MAX_UPSAMPLED_MEGAPIXELS:
            raise MediaError(
                f"tassel_px (--tassel-px) of {tassel_px:g} would upsample the image to "
                f"{megapixels:,.0f} megapixels, and the limit is {_MAX_UPSAMPLED_MEGAPIXELS:,}. "
                "Check that value.",
                path=image.name,
            )

    def _predict_tassel_px(
        self, image: ImagePyramid, stream_scale: StreamScale | None
    ) -> float | None:
        """Return the probable tassel size of `image`, or None if a search is expected."""
        if self._tassel_px:
            return self._tassel_px
        shared_px = stream_scale.predict_tassel_px(image, self._info) if stream_scale else None
        shared_px = shared_px or image.shared_tassel_px
        return shared_px if shared_px and shared_px > COARSE_PX else None

    def _finish_detection(
        self, search: ScaleSearch, threshold: float, stream_scale: StreamScale | None
    ) -> Detections:
        image = search.image
        if self._tassel_px:
            scale = Scale(self._tassel_px, "given")
        elif not self._info.trained:  # a search cannot succeed, and would distort a benchmark
            scale = Scale(self._info.object_px, "assumed")
        elif stream_scale:
            scale = stream_scale.choose_scale(search)
        else:
            scale = choose_scale(search)
            _LOGGER.debug("%s: tassel_px is %.1f (%s)", image.name, scale.tassel_px, scale.source)

        if scale.source == "search":
            boxes, min_tassel_px = detect_at_local_scales(search, scale.tassel_px)
        else:
            boxes = search.detect_boxes(scale.tassel_px)
            min_tassel_px = math.inf

        warnings = list_scale_warnings(scale, image, self._info, min_tassel_px)
        if not self._info.trained:
            warnings.append(_UNTRAINED_WARNING)
        elif not any(warning.kind == "coarse" for warning in warnings):
            with self.stage_timer.measure_stage("quality"):
                confident_px = boxes.filter_by_score(self._info.threshold).ltrb
                warnings += list_quality_warnings(image, scale.tassel_px, confident_px)
        return Detections(
            *boxes.filter_by_score(threshold),
            size_hw=image.size_hw,
            tassel_px=scale.tassel_px,
            scale_source=scale.source,
            warnings=tuple(warnings),
            threshold=threshold,
        )
