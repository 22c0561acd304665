"""Pascal VOC, as written by LabelImg: one XML file per image."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from tassel_edge.datasets.labels.annotations import Annotation, ImageAnnotations
from tassel_edge.datasets.labels.formats.shapes import pair_coordinates
from tassel_edge.datasets.labels.parsing import (
    SourceLocation,
    parse_class_name,
    parse_image_size,
    wrap_parse_errors,
)

_COORDINATE_TAGS = "bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax"


def is_supported(root: Element) -> bool:
    """Return whether the XML document `root` is in Pascal VOC format."""
    return root.tag == "annotation"


def parse_annotations(path: Path, root: Element) -> Iterator[ImageAnnotations]:
    """Yield the annotations of the one image in the document `root`, which was read from `path`."""
    objects = []
    for element in root.iterfind("object"):
        location = SourceLocation.from_xml_element(path, element)
        with wrap_parse_errors(location):
            coordinates = [_get_required_text(element, tag) for tag in _COORDINATE_TAGS]
            label = parse_class_name(_get_required_text(element, "name"))
            objects.append(Annotation.from_vertices(location, label, pair_coordinates(coordinates)))
    with wrap_parse_errors(SourceLocation(path, entry="<size>")):
        size_wh = parse_image_size(
            root.findtext("size/width", "").strip(), root.findtext("size/height", "").strip()
        )
    yield ImageAnnotations(
        label_path=path,
        # <filename> is stale if both files were renamed.
        image_names=[path.stem, root.findtext("filename", "")],
        objects=objects,
        size_wh=size_wh,
        is_sidecar=True,
    )


def _get_required_text(parent: Element, tag: str) -> str:
    text = parent.findtext(tag, "").strip()
    if not text:
        raise KeyError(tag)
    return text
