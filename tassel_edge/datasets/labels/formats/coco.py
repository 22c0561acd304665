"""COCO: one JSON file that lists images, categories and annotations."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tassel_edge.array_types import Float32Array, Float64Array, Int32Array
from tassel_edge.datasets.labels import image_warnings
from tassel_edge.datasets.labels.annotations import Annotation, ImageAnnotations
from tassel_edge.datasets.labels.formats.shapes import compute_rectangle_corners, pair_coordinates
from tassel_edge.datasets.labels.parsing import (
    SourceLocation,
    parse_class_name,
    parse_image_size,
    wrap_parse_errors,
)


class CocoImage(NamedTuple):
    """One image of a COCO document to write.

    Attributes:
        boxes_ltwh_px: The (n, 4) left, top, width and height.
        class_ids: The (n,) zero-based class IDs.
        scores: The (n,) scores, if the boxes are predictions to evaluate.
        file_name: The name of the image file, if there is one.
        size_hw: The height and width of the image, if known.
    """

    boxes_ltwh_px: Float64Array
    class_ids: Int32Array
    scores: Float32Array | None = None
    file_name: str | None = None
    size_hw: tuple[int, int] | None = None


def is_supported(document: Any) -> bool:
    """Return whether the JSON `document` is in COCO format."""
    return isinstance(document, dict) and {"images", "annotations"} <= document.keys()


def parse_annotations(path: Path, document: Any) -> Iterator[ImageAnnotations]:
    """Yield the annotations of each image in `document`, which was read from `path`."""
    with wrap_parse_errors(SourceLocation(path)):
        # IDs are compared as strings, because converters quote them in only some of the lists.
        names_by_category = {
            str(category["id"]): parse_class_name(category["name"])
            for category in document["categories"]
        }
        objects_by_image: dict[str, list[Annotation]] = {
            str(image["id"]): [] for image in document["images"]
        }
        if len(objects_by_image) < len(document["images"]):
            raise ValueError("two images have the same `id`")
        entries = list(document["annotations"])

    crowd_image_ids = set()
    for number, entry in enumerate(entries, 1):
        location = SourceLocation(path, entry=f"annotation {number}")
        with wrap_parse_errors(location):
            image_id = str(entry["image_id"])
            category_id = str(entry["category_id"])
            if image_id not in objects_by_image:
                raise ValueError(f"`image_id` {image_id} is not in `images`")
            if category_id not in names_by_category:
                raise ValueError(f"`category_id` {category_id} is not in `categories`")
            annotation = _parse_object(location, names_by_category[category_id], entry)
            objects_by_image[image_id].append(annotation)
            # CVAT, which adds `attributes`, sets `iscrowd` on every mask.
            if entry.get("iscrowd") in (1, "1") and "attributes" not in entry:
                crowd_image_ids.add(image_id)

    # Label Studio declares the stored image size, but its coordinates are in the upright image.
    info = document.get("info")
    is_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    images = zip(objects_by_image, document["images"], strict=True)
    for number, (image_id, image) in enumerate(images, 1):
        with wrap_parse_errors(SourceLocation(path, entry=f"image {number}")):
            image_name = image["file_name"].strip()
            size_wh = parse_image_size(image.get("width"), image.get("height"))
        has_crowd = image_id in crowd_image_ids
        yield ImageAnnotations(
            label_path=path,
            image_names=[image_name],
            objects=objects_by_image[image_id],
            size_wh=None if is_label_studio else size_wh,
            is_usable=not has_crowd,
            warning=image_warnings.CROWD if has_crowd else None,
        )


def convert_to_ltwh(boxes_ltrb: Float32Array) -> Float64Array:
    """Convert (n, 4) left, top, right, bottom to COCO's left, top, width, height."""
    boxes_ltwh = boxes_ltrb.astype(float).reshape(-1, 4)
    boxes_ltwh[:, 2:] -= boxes_ltwh[:, :2]
    return boxes_ltwh


def build_document(
    images: Sequence[CocoImage], names_by_class_id: Mapping[int, str]
) -> dict[str, Any]:
    """Return the `categories`, `images` and `annotations` of a COCO document.

    All COCO IDs start at 1, because CVAT treats category 0 as unlabeled.
    """
    image_entries = []
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, 1):
        image_entry: dict[str, Any] = {"id": image_id}
        if image.file_name is not None:
            image_entry["file_name"] = image.file_name
        if image.size_hw is not None:
            image_entry["width"] = image.size_hw[1]
            image_entry["height"] = image.size_hw[0]
        image_entries.append(image_entry)

        class_ids = image.class_ids.tolist()
        for index, ltwh in enumerate(image.boxes_ltwh_px.tolist()):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": class_ids[index] + 1,
                "bbox": ltwh,
                "area": round(ltwh[2] * ltwh[3], 2),
                "segmentation": [],
                "iscrowd": 0,
            }
            if image.scores is not None:
                annotation["score"] = float(image.scores[index])
            annotations.append(annotation)

    categories = [
        {"id": class_id + 1, "name": name} for class_id, name in names_by_class_id.items()
    ]
    return {"categories": categories, "images": image_entries, "annotations": annotations}


def _parse_object(location: SourceLocation, label: str, entry: Any) -> Annotation:
    keypoints = entry.get("keypoints") or []
    if len(keypoints) == 3:  # checked first, because CVAT also writes a `bbox` for a point
        return Annotation.from_vertices(location, label, [keypoints[:2]], is_point=True)
    box = entry.get("bbox")
    polygons = entry.get("segmentation")
    if not box and polygons and isinstance(polygons, list):
        vertices = (vertex for polygon in polygons for vertex in pair_coordinates(polygon))
        return Annotation.from_vertices(location, label, vertices)
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError("`bbox` must be [left, top, width, height]")
    rotation_deg = (entry.get("attributes") or {}).get("rotation")
    return Annotation.from_vertices(location, label, compute_rectangle_corners(box, rotation_deg))
