"""Label Studio JSON and JSON-MIN: one task per image, with coordinates in percent."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from tassel_edge.datasets.labels import image_warnings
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


def is_supported(document: Any) -> bool:
    """Return whether the JSON `document` is a Label Studio export with annotations."""
    first_record = _get_records(document)[0] if document else None
    if not isinstance(first_record, dict):
        return False
    is_json = {"data", "annotations"} <= first_record.keys()
    is_json_min = {"annotator", "annotation_id"} <= first_record.keys()
    return is_json or is_json_min


def parse_annotations(path: Path, document: Any) -> Iterator[ImageAnnotations]:
    """Yield the annotations of each task in `document`, which was read from `path`."""
    tasks = _get_records(document)
    if "annotator" in tasks[0]:
        with wrap_parse_errors(SourceLocation(path)):
            tasks = _convert_json_min_to_tasks(tasks)
    for number, task in enumerate(tasks, 1):
        location = SourceLocation(path, entry=f"task {number}")
        with wrap_parse_errors(location):
            annotations = _parse_task(location, task)
        yield annotations


def _get_records(document: Any) -> list[Any]:
    return document if isinstance(document, list) else [document]


def _convert_json_min_to_tasks(records: list[Any]) -> list[Any]:
    """Group JSON-MIN records by task. Each is one annotation, with shapes among the task data."""
    tasks_by_id: dict[object, dict[str, Any]] = {}
    for index, record in enumerate(records):
        task = tasks_by_id.setdefault(record.get("id", index), {"data": record, "annotations": []})
        shape_lists = [value for value in record.values() if isinstance(value, list)]
        results = [
            shape | {"value": shape}
            for shapes in shape_lists
            for shape in shapes
            if isinstance(shape, dict)
        ]
        if record.get("annotation_id"):
            task["annotations"].append(record | {"result": results})
    return list(tasks_by_id.values())


def _parse_task(location: SourceLocation, task: Any) -> ImageAnnotations:
    image_names = [_parse_image_url(url) for url in _get_image_urls(task)]
    submissions = [
        submission
        for submission in task.get("annotations") or []
        if not submission.get("was_cancelled")
    ]
    if not submissions:  # predictions are not ground truth, and a skipped task is not background
        return ImageAnnotations(
            label_path=location.path,
            image_names=image_names,
            is_usable=False,
            warning=image_warnings.UNANNOTATED_TASK,
        )

    # Merging the submissions would count each object once per annotator.
    selected = max(reversed(submissions), key=_get_submission_priority)
    regions_by_id: dict[object, dict[str, Any]] = {}
    size_wh = None
    for index, result in enumerate(selected["result"]):
        # A shape and its class can be two results with one ID.
        regions_by_id.setdefault(result.get("id", index), {}).update(result.get("value") or {})
        if size_wh is None:
            size_wh = parse_image_size(result.get("original_width"), result.get("original_height"))
    objects = [_parse_region(location, region, size_wh) for region in regions_by_id.values()]
    is_ambiguous = len(submissions) > 1 and not selected.get("ground_truth")
    return ImageAnnotations(
        label_path=location.path,
        image_names=image_names,
        objects=[annotation for annotation in objects if annotation is not None],
        size_wh=size_wh,
        is_normalized=size_wh is None,
        warning=image_warnings.MULTIPLE_ANNOTATIONS if is_ambiguous else None,
    )


def _get_submission_priority(submission: Any) -> tuple[bool, str]:
    return bool(submission.get("ground_truth")), submission.get("updated_at") or ""


def _get_image_urls(task: Any) -> list[str]:
    """Return the candidate URLs. The image key is a project setting, which is not exported."""
    data = task["data"]
    values = [data["image"]] if "image" in data else list(data.values())
    values.append(task.get("file_upload"))
    return [value for value in values if isinstance(value, str)]


def _parse_image_url(url: str) -> str:
    """Return the file path in `url`. Local storage URLs are `/data/local-files/?d=PATH`."""
    components = urlsplit(url)
    query = parse_qs(components.query)
    return query["d"][0] if "d" in query else unquote(components.path)


def _parse_region(
    location: SourceLocation, region: dict[str, Any], size_wh: tuple[float, float] | None
) -> Annotation | None:
    """Parse a shape, in pixels if `size_wh` is known, because rotation is defined in pixels."""
    class_names = next((value for key, value in region.items() if key.endswith("labels")), None)
    label = parse_class_name(class_names[0]) if class_names else 0
    width, height = size_wh or (1, 1)

    def scale_percentages(x: Any, y: Any) -> tuple[float, float]:
        return parse_number(x) * width / 100, parse_number(y) * height / 100

    if "rle" in region:
        raise ValueError("brush masks do not separate instances. Use rectangles or polygons")
    if "points" in region:
        vertices = (scale_percentages(*point) for point in region["points"])
        return Annotation.from_vertices(location, label, vertices)
    if "x" not in region:  # a choice or a comment
        return None
    position_xy = scale_percentages(region["x"], region["y"])
    rotation_deg = region.get("rotation")
    if "radiusX" in region:
        radii_xy = scale_percentages(region["radiusX"], region["radiusY"])
        corners = compute_ellipse_bounds(position_xy, radii_xy, rotation_deg)
    elif "height" in region or "rectanglelabels" in region:
        ltwh = *position_xy, *scale_percentages(region["width"], region["height"])
        corners = compute_rectangle_corners(ltwh, rotation_deg, pivot=0)
    else:
        return Annotation.from_vertices(location, label, [position_xy], is_point=True)
    return Annotation.from_vertices(location, label, corners)
