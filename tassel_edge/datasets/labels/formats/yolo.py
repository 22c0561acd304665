"""YOLO: one text file per image, with one line of normalized coordinates per object."""

from collections.abc import Sequence
from pathlib import Path

from tassel_edge.datasets.labels.annotations import Annotation, ImageAnnotations
from tassel_edge.datasets.labels.dataset import LabeledImage
from tassel_edge.datasets.labels.formats.shapes import compute_rectangle_corners, pair_coordinates
from tassel_edge.datasets.labels.parsing import (
    SourceLocation,
    parse_number,
    read_lines,
    wrap_parse_errors,
)

_MAX_UNNAMED_CLASS_COUNT = 1000
_BOX_FIELD_COUNT = 5  # class, x, y, width, height


def read_annotations(
    path: Path, class_names: Sequence[str], *, has_keypoints: bool = False
) -> ImageAnnotations:
    """Read a YOLO label file.

    Args:
        path: The label file.
        class_names: The names in class ID order. If empty, the labels are class IDs.
        has_keypoints: Whether each box is followed by keypoints, which are ignored.
    """
    objects = []
    for line_number, line in read_lines(path):
        fields = line.partition("#")[0].split()
        if not fields:
            continue
        if has_keypoints:
            fields = fields[:_BOX_FIELD_COUNT]
        location = SourceLocation(path, line_number)
        with wrap_parse_errors(location):
            objects.append(_parse_line(location, fields, class_names))

    points = [annotation for annotation in objects if annotation.is_point]
    if 0 < len(points) < len(objects):
        raise points[0].location.create_error(
            "the line has no width and height, but other lines do."
        )
    return ImageAnnotations(
        label_path=path,
        image_names=[path.stem],
        objects=objects,
        is_normalized=True,
        is_sidecar=True,
    )


def format_labels(image: LabeledImage) -> str:
    """Return the contents of the YOLO label file for `image`."""
    lines = []
    for class_id, box in zip(image.class_ids.tolist(), image.boxes_unit.tolist(), strict=True):
        left, top, right, bottom = box
        line = f"{class_id} {(left + right) / 2:.6f} {(top + bottom) / 2:.6f}"
        if image.kind == "boxes":
            line += f" {right - left:.6f} {bottom - top:.6f}"
        lines.append(f"{line}\n")
    return "".join(lines)


def _parse_line(
    location: SourceLocation, fields: Sequence[str], class_names: Sequence[str]
) -> Annotation:
    try:
        class_id, *values = map(parse_number, fields)
    except ValueError:
        raise _create_syntax_error(fields) from None
    class_count = len(class_names) or _MAX_UNNAMED_CLASS_COUNT
    if not (class_id.is_integer() and 0 <= class_id < class_count):
        raise ValueError(
            f"the class ID must be an integer from 0 to {class_count - 1}, got {class_id:g}"
        )
    if not all(-0.5 <= value <= 1.5 for value in values):
        raise ValueError("coordinates must be normalized to the range 0 to 1")

    label = class_names[int(class_id)] if class_names else int(class_id)
    match values:
        case [x, y]:
            return Annotation.from_vertices(location, label, [(x, y)], is_point=True)
        case [x, y, width, height] | [x, y, width, height, _]:  # detectors append a score
            corners = compute_rectangle_corners((x - width / 2, y - height / 2, width, height))
            return Annotation.from_vertices(location, label, corners)
        case _ if len(values) >= 6:  # a polygon, or the corners of an oriented box
            return Annotation.from_vertices(location, label, pair_coordinates(values))
    raise _create_syntax_error(fields)


def _create_syntax_error(fields: Sequence[str]) -> ValueError:
    return ValueError(f"expected `class x y width height`, got {' '.join(fields)[:60]!r}")
