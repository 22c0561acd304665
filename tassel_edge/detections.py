"""Detection results and box arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tassel_edge.array_types import Float32Array, Float64Array, Int32Array

ScaleSource = Literal["given", "metadata", "search", "assumed"]
WarningKind = Literal[
    "blurred",
    "coarse",
    "exposure",
    "grayscale",
    "idle-gpu",
    "scale-assumed",
    "shrunk",
    "telemetry",
    "untrained",
]


@dataclass(frozen=True, slots=True)
class DetectionWarning:
    """A condition that can make a count inaccurate, or a detector slow.

    Attributes:
        kind: A stable identifier to branch on.
        message: The text to display. It can change between releases.
    """

    kind: WarningKind
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, slots=True, eq=False)
class Detections:
    """The detections in one image, sorted by descending score. The caller owns the arrays.

    Attributes:
        boxes_px: An (n, 4) array of left, top, right and bottom, in the upright source image.
        scores: An (n,) array of confidence scores, from 0 to 1.
        class_ids: An (n,) array of indices into `Detector.class_names`.
        size_hw: The height and width of the upright source image.
        tassel_px: The tassel size, in source pixels, that the image was scaled for. It is None
            for an Ultralytics model.
        scale_source: The origin of `tassel_px`: `given`, `metadata`, `search` or `assumed`.
        warnings: The conditions of this image that can make the count inaccurate.
        threshold: The minimum score that was applied.
    """

    boxes_px: Float32Array
    scores: Float32Array
    class_ids: Int32Array
    size_hw: tuple[int, int]
    tassel_px: float | None
    scale_source: ScaleSource
    warnings: tuple[DetectionWarning, ...] = ()
    threshold: float = 0

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: int | slice | Sequence[int] | NDArray[Any]) -> "Detections":
        """Return the detections that an index, a slice, indices or a Boolean mask selects."""
        indices = np.atleast_1d(np.arange(len(self))[index])
        return replace(
            self,
            boxes_px=self.boxes_px[indices],
            scores=self.scores[indices],
            class_ids=self.class_ids[indices],
        )


class Boxes(NamedTuple):
    """Scored boxes, as the inference stages exchange them.

    Attributes:
        ltrb: An (n, 4) array of left, top, right and bottom, in pixels.
        scores: An (n,) array of confidence scores.
        class_ids: An (n,) array of class indices.
    """

    ltrb: Float32Array
    scores: Float32Array
    class_ids: Int32Array

    @classmethod
    def concatenate(cls, groups: Iterable["Boxes"]) -> "Boxes":
        """Return the boxes of one or more `groups`, in order. A single group is not copied."""
        first, *remaining = groups
        if not remaining:
            return first
        return cls(*map(np.concatenate, zip(first, *remaining, strict=True)))

    def take(self, selector: NDArray[np.bool_] | NDArray[np.intp]) -> "Boxes":
        """Return the boxes that a Boolean mask or an array of indices selects."""
        return Boxes(self.ltrb[selector], self.scores[selector], self.class_ids[selector])

    def filter_by_score(self, threshold: float) -> "Boxes":
        """Return the boxes whose score is at least `threshold`."""
        return self.take(self.scores >= threshold)


def compute_box_centers(boxes_px: ArrayLike) -> Float64Array:
    """Return the (x, y) center of each left, top, right, bottom box, as an (n, 2) array."""
    ltrb = np.asarray(boxes_px, float).reshape(-1, 4)
    return np.asarray((ltrb[:, :2] + ltrb[:, 2:]) / 2)


def compute_box_sizes(ltrb: Float32Array) -> Float32Array:
    """Return sqrt(width * height) of each box, which is the definition of `tassel_px`."""
    return np.sqrt((ltrb[:, 2] - ltrb[:, 0]) * (ltrb[:, 3] - ltrb[:, 1]))
