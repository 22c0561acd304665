"""CVAT for images: one XML file, and the only CVAT export that preserves every shape type."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element

from tassel_edge.datasets.labels.annotations import Annotation, ImageAnnotations
from tassel_edge.datasets.labels.formats.shapes import (
    compute_ellipse_bounds,
    compute_rectangle_corners,
)
from tassel_edge.datasets.labels.parsing import (
    SourceLocation,
    parse_class_name,
    parse_image_size,
    parse_number,
    wrap_parse_errors,
)
from tassel_edge.errors import DatasetError


def is_supported(root: Element) -> bool:
    """Return whether the XML document `root` is in CVAT format."""
    return root.tag == "annotations"


def parse_annotations(path: Path, root: Element) -> Iterator[ImageAnnotations]:
    """Yield the annotations of each image in the document `root`, which was read from `path`."""
    if root.find("track") is not None:
        raise DatasetError(
            "video tracks are not supported. Export the task as 'CVAT for images'.", path=path
        )
    for image in root.iterfind("image"):
        objects = []
        for shape in image:
            location = SourceLocation.from_xml_element(path, shape)
            with wrap_parse_errors(location):
                objects += _parse_shape(location, shape.tag, shape.attrib)
        with wrap_parse_errors(SourceLocation.from_xml_element(path, image)):
            image_name = image.attrib["name"]
            size_wh = parse_image_size(image.get("width"), image.get("height"))
        yield ImageAnnotations(
            label_path=path, image_names=[image_name], objects=objects, size_wh=size_wh
        )


def _parse_shape(
    location: SourceLocation, shape_type: str, attributes: Mapping[str, str]
) -> list[Annotation]:
    def parse_numbers(*keys: str) -> list[float]:
        return [parse_number(attributes[key]) for key in keys]

    label = parse_class_name(attributes["label"])
    rotation_deg = attributes.get("rotation")
    points = [point.split(",") for point in attributes.get("points", "").split(";")]
    match shape_type:
        case "tag":  # an image-level label
            return []
        case "points":  # CVAT stores consecutive clicks in one shape
            return [
                Annotation.from_vertices(location, label, [point], is_point=True)
                for point in points
            ]
        case "polyline":
            return [Annotation.from_vertices(location, label, points, is_point=True)]
        case "polygon":
            return [Annotation.from_vertices(location, label, points)]
        case "box":
            left, top, right, bottom = parse_numbers("xtl", "ytl", "xbr", "ybr")
            ltwh = left, top, right - left, bottom - top
            corners = compute_rectangle_corners(ltwh, rotation_deg)
        case "mask":
            corners = compute_rectangle_corners(parse_numbers("left", "top", "width", "height"))
        case "ellipse":
            corners = compute_ellipse_bounds(
                parse_numbers("cx", "cy"), parse_numbers("rx", "ry"), rotation_deg
            )
        case _:
            raise ValueError(f"the shape type `{shape_type}` is not supported")
    return [Annotation.from_vertices(location, label, corners)]
