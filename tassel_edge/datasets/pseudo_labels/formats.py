"""Writing pseudo-labels in the formats that LabelImg, CVAT and Label Studio import."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np

from tassel_edge.array_types import Float64Array
from tassel_edge.datasets.labels import LabeledImage
from tassel_edge.datasets.labels.formats import coco, yolo
from tassel_edge.detections import Detections

_PERCENT_SIZE_HW = 100, 100  # Label Studio coordinates are percentages of the image size


class PseudoLabeledImage(NamedTuple):
    """An image with labels from a model.

    Attributes:
        labels: The image path and the normalized boxes.
        size_hw: The height and width of the upright image.
    """

    labels: LabeledImage
    size_hw: tuple[int, int]

    @classmethod
    def from_detections(cls, image_path: Path, detections: Detections) -> "PseudoLabeledImage":
        """Return `detections` as the labels of the image at `image_path`."""
        height, width = detections.size_hw
        boxes_unit = (detections.boxes_px / (width, height, width, height)).astype(np.float32)
        labels = LabeledImage(image_path, None, boxes_unit, detections.class_ids)
        return cls(labels, detections.size_hw)


def write_label_files(
    images: Sequence[PseudoLabeledImage], class_names: Sequence[str], directory: Path
) -> None:
    """Write every format to `directory`, whose `images` subdirectory contains the images."""
    _write_yolo(images, class_names, directory)
    _write_coco(images, class_names, directory)
    _write_label_studio(images, class_names, directory)


def _write_yolo(
    images: Sequence[PseudoLabeledImage], class_names: Sequence[str], directory: Path
) -> None:
    """Write labels/ and classes.txt, and the same labels as a YOLO 1.1 archive for CVAT."""
    class_list = "".join(f"{name}\n" for name in class_names)
    texts_by_file_name = {
        f"{image.labels.path.stem}.txt": yolo.format_labels(image.labels) for image in images
    }
    (directory / "labels").mkdir()
    (directory / "classes.txt").write_text(class_list, encoding="utf-8")
    for file_name, text in texts_by_file_name.items():
        (directory / "labels" / file_name).write_text(text)

    settings = f"classes = {len(class_names)}\nnames = data/obj.names\ntrain = data/train.txt\n"
    image_list = "".join(f"data/obj_train_data/{image.labels.path.name}\n" for image in images)
    with ZipFile(directory / "cvat-yolo.zip", "w", ZIP_DEFLATED) as archive:
        archive.writestr("obj.data", settings)
        archive.writestr("obj.names", class_list)
        archive.writestr("train.txt", image_list)
        for file_name, text in texts_by_file_name.items():
            archive.writestr(f"obj_train_data/{file_name}", text)


def _write_coco(
    images: Sequence[PseudoLabeledImage], class_names: Sequence[str], directory: Path
) -> None:
    coco_images = [
        coco.CocoImage(
            _compute_boxes_ltwh(labels, size_hw),
            labels.class_ids,
            file_name=labels.path.name,
            size_hw=size_hw,
        )
        for labels, size_hw in images
    ]
    document = {
        "info": {"description": "Model-labelled by tassel-detect"},
        "licenses": [],
        **coco.build_document(coco_images, dict(enumerate(class_names))),
    }
    (directory / "annotations").mkdir()
    (directory / "annotations" / "instances_default.json").write_text(json.dumps(document))


def _write_label_studio(
    images: Sequence[PseudoLabeledImage], class_names: Sequence[str], directory: Path
) -> None:
    """Write the tasks and the labeling interface."""
    tasks = [_build_label_studio_task(image, class_names) for image in images]
    (directory / "label-studio.json").write_text(json.dumps(tasks))

    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    labels = SubElement(view, "RectangleLabels", name="label", toName="image")
    labels.extend([Element("Label", value=name) for name in class_names])
    indent(view)
    ElementTree(view).write(directory / "label-studio.xml", "utf-8")


def _build_label_studio_task(
    image: PseudoLabeledImage, class_names: Sequence[str]
) -> dict[str, Any]:
    """Return a task with a prediction, which becomes an annotation when a user submits it."""
    image_height, image_width = image.size_hw
    boxes_ltwh_percent = _compute_boxes_ltwh(image.labels, _PERCENT_SIZE_HW).tolist()
    results = [
        {
            "id": f"box{index}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": image_width,
            "original_height": image_height,
            "value": {
                "x": left,
                "y": top,
                "width": width,
                "height": height,
                "rotation": 0,
                "rectanglelabels": [class_names[image.labels.class_ids[index]]],
            },
        }
        for index, (left, top, width, height) in enumerate(boxes_ltwh_percent)
    ]
    return {
        "data": {"image": f"/data/local-files/?d=images/{quote(image.labels.path.name)}"},
        "predictions": [{"model_version": "tassel-detect", "result": results}],
    }


def _compute_boxes_ltwh(labels: LabeledImage, size_hw: tuple[int, int]) -> Float64Array:
    """Return the (n, 4) left, top, width and height in an image of `size_hw`, to four decimals."""
    return coco.convert_to_ltwh(labels.get_boxes_px(size_hw)).round(4)
