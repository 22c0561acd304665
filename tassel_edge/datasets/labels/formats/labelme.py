"""LabelMe: one JSON file per image."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tassel_edge.datasets.labels.annotations import Annotation, ImageAnnotations
from tassel_edge.datasets.labels.formats.shapes import compute_ellipse_bounds, pair_coordinates
from tassel_edge.datasets.labels.parsing import (
    SourceLocation,
    parse_class_name,
    parse_image_size,
    wrap_parse_errors,
)


def is_supported(document: Any) -> bool:
    """Return whether the JSON `document` is in LabelMe format."""
    return isinstance(document, dict) and "shapes" in document


def parse_annotations(path: Path, document: Any) -> Iterator[ImageAnnotations]:
    """Yield the annotations of the one image in `document`, which was read from `path`."""
    with wrap_parse_errors(SourceLocation(path)):
        shapes = list(document["shapes"])
        image_name = (document.get("imagePath") or "").strip()
        size_wh = parse_image_size(document.get("imageWidth"), document.get("imageHeight"))

    objects_by_key: dict[object, Annotation] = {}
    for number, shape in enumerate(shapes, 1):
        location = SourceLocation(path, entry=f"shape {number}")
        with wrap_parse_errors(location):
            annotation = _parse_shape(location, shape)
            group_id = shape.get("group_id")
            if group_id is None or shape.get("shape_type", "polygon") != "polygon":
                objects_by_key[number] = annotation
                continue
            # The polygons of a group are the visible regions of one occluded object.
            key = annotation.label, group_id
            group_ltrb = objects_by_key.get(key, annotation).ltrb
            corners = pair_coordinates(group_ltrb + annotation.ltrb)
            objects_by_key[key] = Annotation.from_vertices(location, annotation.label, corners)
    yield ImageAnnotations(
        label_path=path,
        image_names=[path.stem, image_name],  # `imagePath` is stale if both files were renamed
        objects=list(objects_by_key.values()),
        size_wh=size_wh,
        is_sidecar=True,
    )


def _parse_shape(location: SourceLocation, shape: Any) -> Annotation:
    label = parse_class_name(shape["label"])
    points = shape["points"]
    match shape.get("shape_type"):
        case "point" | "points" | "line" | "linestrip":
            return Annotation.from_vertices(location, label, points, is_point=True)
        case "circle":
            center_xy, perimeter_xy = points
            radius = math.dist(center_xy, perimeter_xy)
            corners = compute_ellipse_bounds(center_xy, (radius, radius))
            return Annotation.from_vertices(location, label, corners)
    return Annotation.from_vertices(location, label, points)
