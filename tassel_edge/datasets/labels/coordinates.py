"""Converting annotations to normalized coordinates of the upright image."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_edge.datasets.labels.annotations import ClassLabel, ImageAnnotations
from tassel_edge.datasets.labels.dataset import LabeledImage, LabelKind
from tassel_edge.errors import DatasetError
from tassel_edge.media.image_header import read_header
from tassel_edge.media.image_reader import open_image

_ASPECT_RATIO_TOLERANCE = 0.02  # relative; resizing rounds the width and the height
# How far the near and the far edge of a box can be outside the image, as fractions of its size.
_MAX_NEAR_EDGE_OFFSET = 0.02
_MAX_FAR_EDGE_OFFSET = 0.5
# For each EXIF orientation that transposes the image, whether x and y are flipped afterward.
_FLIP_XY_BY_ORIENTATION = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


def create_labeled_image(
    image_path: Path,
    annotations: ImageAnnotations | None,
    class_ids_by_label: Mapping[ClassLabel, int],
) -> LabeledImage:
    """Return the image with normalized, deduplicated boxes. None gives a background image."""
    if annotations is None or not annotations.objects:
        return _create_image_without_boxes(image_path, annotations)

    objects = annotations.objects
    boxes = normalize_boxes(image_path, annotations).astype(np.float32)
    class_ids = np.array([class_ids_by_label[annotation.label] for annotation in objects], np.int32)
    is_point = np.array([annotation.is_point for annotation in objects])
    has_extent_xy = boxes[:, 2:] > boxes[:, :2]
    if not has_extent_xy.any():  # points, saved in a format that supports only boxes
        is_point[:] = True
    elif is_point.any():  # if an image has both points and boxes, boxes become their centers
        boxes[:] = np.tile((boxes[:, :2] + boxes[:, 2:]) / 2, 2)

    # Drop exact duplicates, and zero-area boxes from accidental clicks.
    _, unique_indices = np.unique(np.column_stack([class_ids, boxes]), axis=0, return_index=True)
    keep_mask = np.zeros(len(boxes), bool)
    keep_mask[unique_indices] = True
    keep_mask &= is_point | has_extent_xy.all(axis=1)
    kind: LabelKind = "points" if is_point.any() else "boxes"
    return LabeledImage(
        image_path, annotations.label_path, boxes[keep_mask], class_ids[keep_mask], kind
    )


def normalize_boxes(image_path: Path, annotations: ImageAnnotations) -> Float64Array:
    """Return the (n, 4) left, top, right, bottom fractions of the upright image, clipped to it.

    Raises:
        DatasetError: A box is outside the image, or the declared image size does not match.
    """
    corners = np.array([annotation.ltrb for annotation in annotations.objects]).reshape(-1, 2, 2)
    bounds_description = "the image"
    if annotations.objects and not annotations.is_normalized:
        height, width = open_image(image_path).size_hw
        upright_wh = width, height
        declared_wh = annotations.size_wh or upright_wh
        if 0 < corners.max() <= 1 < min(declared_wh):
            raise annotations.objects[0].location.create_error(
                "coordinates must be in pixels, but all of them are between 0 and 1."
            )
        corners = corners / declared_wh
        bounds_description = f"the {_format_size(declared_wh)} px image"
        if not _has_same_aspect_ratio(declared_wh, upright_wh):
            corners = _apply_exif_orientation(
                corners, image_path, annotations.label_path, declared_wh, upright_wh
            )

    min_xy = corners[:, 0]
    max_xy = corners[:, 1]
    is_in_bounds = (max_xy >= -_MAX_NEAR_EDGE_OFFSET) & (min_xy <= 1 + _MAX_NEAR_EDGE_OFFSET)
    is_in_bounds &= (min_xy >= -_MAX_FAR_EDGE_OFFSET) & (max_xy <= 1 + _MAX_FAR_EDGE_OFFSET)
    if not is_in_bounds.all():
        invalid_index = int(is_in_bounds.all(axis=1).argmin())
        raise annotations.objects[invalid_index].location.create_error(
            f"the annotation is outside {bounds_description}. "
            f"Check whether {image_path.name} was resized or rotated after labeling."
        )
    return corners.reshape(-1, 4).clip(0, 1)


def read_exif_orientation(image_path: Path) -> int:
    """Return the EXIF orientation, from 1 to 8, of an image that is known to be readable."""
    with image_path.open("rb") as file:
        header = read_header(file)
    return header.orientation if header else 1


def _create_image_without_boxes(
    image_path: Path, annotations: ImageAnnotations | None
) -> LabeledImage:
    boxes = np.empty((0, 4), np.float32)
    class_ids = np.empty(0, np.int32)
    if annotations is None:
        return LabeledImage(image_path, None, boxes, class_ids)
    if annotations.count is None:
        return LabeledImage(image_path, annotations.label_path, boxes, class_ids)
    return LabeledImage(
        image_path, annotations.label_path, boxes, class_ids, "count", annotations.count
    )


def _apply_exif_orientation(
    corners: Float64Array,
    image_path: Path,
    label_path: Path,
    declared_wh: tuple[float, float],
    upright_wh: tuple[int, int],
) -> Float64Array:
    """Transform normalized (n, 2, 2) `corners` from the stored image to the upright image.

    Older tools ignore the EXIF orientation, which a transposed `declared_wh` indicates.
    """
    flip_xy = _FLIP_XY_BY_ORIENTATION.get(read_exif_orientation(image_path))
    if flip_xy is None or not _has_same_aspect_ratio(declared_wh, upright_wh[::-1]):
        raise DatasetError(
            f"the declared image size is {_format_size(declared_wh)} px, but {image_path} is "
            f"{_format_size(upright_wh)} px. Use the image that was labeled.",
            path=label_path,
        )
    transposed = corners[..., ::-1]
    return np.sort(np.where(flip_xy, 1 - transposed, transposed), axis=1)


def _has_same_aspect_ratio(first_wh: tuple[float, float], second_wh: tuple[float, float]) -> bool:
    return math.isclose(
        first_wh[0] / first_wh[1], second_wh[0] / second_wh[1], rel_tol=_ASPECT_RATIO_TOLERANCE
    )


def _format_size(size_wh: tuple[float, float]) -> str:
    return f"{size_wh[0]:g}x{size_wh[1]:g}"
