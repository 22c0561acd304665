"""Choosing an image's scale from metadata, related images and a search, and enforcing GSD limits.

GSD is the ground sample distance: the length on the ground that one pixel covers.
"""

import logging
import math
from dataclasses import dataclass

from tassel_edge.detections import DetectionWarning, ScaleSource
from tassel_edge.errors import TooCoarseError
from tassel_edge.inference.scale_search import ScaleSearch, compute_ratio, snap_to_octave
from tassel_edge.media.image_pyramid import MAX_SIDE_PX, ImagePyramid
from tassel_edge.model_metadata import ModelInfo

_LOGGER = logging.getLogger(__name__)

# Tassel sizes, and the GSD at which a tassel of 0.17 m has that size.
_RECOMMENDED_PX = 17  # 1 cm/px
COARSE_PX = 14.2  # 1.2 cm/px
_TOO_COARSE_PX = 6.8  # 2.5 cm/px
_MAX_METADATA_RATIO = 1.6  # between metadata and a consistent measurement; varieties differ in size
_INVALID_METADATA_RATIO = 2.5  # a shared size this many times the metadata's size invalidates it
_MAX_SHARED_RATIO = 1.15
_MIN_UNSCALED_FRACTION = 0.7  # of object_px; the network is accurate down to this size
_MIN_PHOTO_PIXEL_COUNT = 4e6
_FRAMES_PER_FULL_SEARCH = 15


@dataclass(frozen=True, slots=True)
class Scale:
    """The scale at which an image is processed.

    Attributes:
        tassel_px: The tassel size in source pixels.
        source: The origin of `tassel_px`.
    """

    tassel_px: float
    source: ScaleSource


def get_metadata_px(image: ImagePyramid, info: ModelInfo) -> float | None:
    """Return the tassel size that `image.gsd_m` implies, or None if it is unknown or invalid."""
    if not info.object_m or not image.gsd_m:
        return None
    tassel_px = info.object_m / image.gsd_m
    return tassel_px if 0 < tassel_px <= MAX_SIDE_PX else None


def get_prior_px(image: ImagePyramid, info: ModelInfo) -> float:
    """Return the most likely tassel size, without decoding any pixels."""
    is_photo = math.prod(image.size_hw) > _MIN_PHOTO_PIXEL_COUNT
    # An uncropped photo usually has a higher resolution than the network needs.
    default_px = info.object_px * (2 if is_photo else 1)
    return image.shared_tassel_px or get_metadata_px(image, info) or default_px


def choose_scale(search: ScaleSearch) -> Scale:
    """Return the scale of `search.image`. Only strong evidence overrides its metadata.

    Raises:
        TooCoarseError: The GSD is too large to resolve tassels.
    """
    image = search.image
    info = search.info
    if image.shared_tassel_px:
        return _revise_scale(search, image.shared_tassel_px, allow_full_search=True)
    metadata_px = get_metadata_px(image, info)
    prior_px = get_prior_px(image, info)
    measured_px = search.search_center_crops(prior_px)
    if measured_px is None and prior_px > _TOO_COARSE_PX:
        measured_px = search.search_full_image(prior_px, needs_strong_evidence=bool(metadata_px))
    _require_resolution(search, measured_px, metadata_px)
    if measured_px:
        return Scale(measured_px, "search")
    if metadata_px:
        # The metadata gives the GSD at ground level. Tassels are closer to the camera, so a size
        # slightly under object_px does not justify upsampling.
        if _MIN_UNSCALED_FRACTION * info.object_px <= metadata_px < info.object_px:
            return Scale(info.object_px, "metadata")
        # Upsampling further without evidence makes straw and tree crowns false positives.
        return Scale(snap_to_octave(max(metadata_px, _RECOMMENDED_PX), info.object_px), "metadata")
    return Scale(prior_px, "assumed")


def _revise_scale(search: ScaleSearch, expected_px: float, *, allow_full_search: bool) -> Scale:
    """Return `expected_px`, from related images, unless strong evidence contradicts it."""
    # Upsampling a full low-resolution image is slow, so a crop must contain detections first.
    is_coarse = expected_px <= COARSE_PX
    if not is_coarse and search.confirm_scale(expected_px):
        return Scale(expected_px, "search")
    measured_px = search.search_center_crops(expected_px)
    if measured_px is None and allow_full_search and expected_px > _TOO_COARSE_PX:
        measured_px = search.search_full_image(expected_px, needs_strong_evidence=True)

    metadata_px = get_metadata_px(search.image, search.info) or math.inf
    is_metadata_invalid = not is_coarse and expected_px > _INVALID_METADATA_RATIO * metadata_px
    prior_px = expected_px if is_metadata_invalid else min(expected_px, metadata_px)
    _require_resolution(search, measured_px, prior_px)
    if measured_px:
        is_consistent = compute_ratio(measured_px, expected_px) < _MAX_SHARED_RATIO
        return Scale(expected_px if is_consistent else measured_px, "search")
    if is_coarse and math.isinf(metadata_px):
        # The tassels may now be too small to detect, so a count of zero would be unreliable.
        raise _create_too_coarse_error(search, expected_px)
    if is_coarse:
        return Scale(_RECOMMENDED_PX, "metadata")
    boxes = search.detect_boxes(expected_px).filter_by_score(search.info.threshold)
    return Scale(expected_px, "search" if len(boxes.scores) else "assumed")


def _require_resolution(
    search: ScaleSearch, measured_px: float | None, prior_px: float | None
) -> None:
    """Raise `TooCoarseError` if `measured_px` or `prior_px` is at or below the resolution limit.

    Blur inflates small boxes, so only a measurement above `COARSE_PX` overrides `prior_px`.
    """
    if measured_px and measured_px > COARSE_PX:
        return
    min_tassel_px = min(measured_px or math.inf, prior_px or math.inf)
    if min_tassel_px <= _TOO_COARSE_PX:
        raise _create_too_coarse_error(search, min_tassel_px)


def _create_too_coarse_error(search: ScaleSearch, tassel_px: float) -> TooCoarseError:
    return TooCoarseError(
        f"the resolution is too coarse to count: {_format_resolution(tassel_px, search.info)} "
        "To override this estimate, set tassel_px (--tassel-px) to the tassel size in pixels.",
        path=search.image.name,
    )


class StreamScale:
    """The scale that the frames of one video share, until a frame contradicts it."""

    def __init__(self) -> None:
        self._tassel_px: float | None = None
        self._metadata_px: float | None = None  # of the frame that set `_tassel_px`
        self._size_hw = (0, 0)
        self._unconfirmed_count = 0

    def predict_tassel_px(self, frame: ImagePyramid, info: ModelInfo) -> float | None:
        """Return the shared size, corrected for a large change in GSD, or None if it is unknown."""
        if self._tassel_px is None or frame.size_hw != self._size_hw:
            return None
        return rescale_shared_px(self._tassel_px, self._metadata_px, get_metadata_px(frame, info))

    def choose_scale(self, search: ScaleSearch) -> Scale:
        """Return the scale of the frame `search.image`, and update the shared scale.

        Raises:
            TooCoarseError: The GSD of this frame is too large to resolve tassels.
        """
        frame = search.image
        expected_px = self.predict_tassel_px(frame, search.info)
        if expected_px is None:
            scale = choose_scale(search)
        else:
            allow_full_search = self._unconfirmed_count % _FRAMES_PER_FULL_SEARCH == 0
            self._unconfirmed_count += 1
            scale = _revise_scale(search, expected_px, allow_full_search=allow_full_search)
        # One low-confidence box must not set the scale of all later frames.
        if scale.source == "search" and search.confirm_scale(scale.tassel_px):
            self._unconfirmed_count = 0
            if scale.tassel_px != expected_px:
                _LOGGER.debug("The stream's tassel_px changed to %.1f", scale.tassel_px)
                self._tassel_px = scale.tassel_px
                self._metadata_px = get_metadata_px(frame, search.info)
                self._size_hw = frame.size_hw
        return scale


def rescale_shared_px(
    shared_px: float, reference_metadata_px: float | None, metadata_px: float | None
) -> float:
    """Return `shared_px` scaled by the ratio of two images' metadata, if they differ by 15%.

    Args:
        shared_px: The tassel size that was measured in a reference image.
        reference_metadata_px: The size that the reference image's metadata implies, if any.
        metadata_px: The size that the target image's metadata implies, if any.
    """
    if not reference_metadata_px or not metadata_px:
        return shared_px
    if compute_ratio(metadata_px, reference_metadata_px) < _MAX_SHARED_RATIO:
        return shared_px
    return shared_px * metadata_px / reference_metadata_px


def list_scale_warnings(
    scale: Scale, image: ImagePyramid, info: ModelInfo, min_tassel_px: float = math.inf
) -> list[DetectionWarning]:
    """Return the `coarse` and `scale-assumed` warnings that apply to `image`.

    Args:
        scale: The scale at which `image` was processed.
        image: The image.
        info: The model's metadata.
        min_tassel_px: The tassel size in the region of `image` where it is smallest.
    """
    tassel_px = scale.tassel_px
    metadata_px = get_metadata_px(image, info)
    if metadata_px and scale.source != "given":
        # Blur inflates small boxes, so metadata is more accurate if it is consistent with them.
        is_consistent = compute_ratio(metadata_px, tassel_px) < _MAX_METADATA_RATIO
        if is_consistent or scale.source == "metadata":
            tassel_px = metadata_px
    warnings = []
    if tassel_px <= COARSE_PX:
        message = f"Coarse imagery, so the count may be low: {_format_resolution(tassel_px, info)}"
        warnings.append(DetectionWarning("coarse", message))
    elif min_tassel_px <= COARSE_PX:
        message = (
            "A region of the image is coarse, so the count may be low: "
            f"in that region, {_format_resolution(min_tassel_px, info)}"
        )
        warnings.append(DetectionWarning("coarse", message))
    if scale.source in {"metadata", "assumed"}:
        fallback = "the scale from metadata" if scale.source == "metadata" else "an assumed scale"
        message = (
            f"No scale gave high-confidence detections, so {fallback} was used. If the image "
            "contains objects to count, set tassel_px (--tassel-px) to their size in pixels, "
            f"which should be at least {_RECOMMENDED_PX}."
        )
        warnings.append(DetectionWarning("scale-assumed", message))
    return warnings


def _format_resolution(tassel_px: float, info: ModelInfo) -> str:
    if info.object_m is None:
        return f"objects span {tassel_px:.0f} px, and counting needs {_RECOMMENDED_PX} px or more."
    gsd_cm = 100 * info.object_m / tassel_px
    recommended_cm = 100 * info.object_m / _RECOMMENDED_PX
    return f"the GSD is {gsd_cm:.1f} cm/px, and counting needs {recommended_cm:.1f} cm/px or less."
