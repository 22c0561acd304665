"""The format-independent representation that every label parser produces."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tassel_edge.datasets.labels.image_warnings import ImageWarning
from tassel_edge.datasets.labels.parsing import SourceLocation, parse_number

ClassLabel = str | int  # a class name, or a class ID if the dataset defines no names


class Annotation(NamedTuple):
    """One annotated object. Every shape is stored as its axis-aligned bounding box.

    Attributes:
        location: The file, and the line or entry, that defines the object.
        label: The class name or class ID.
        ltrb: The left, top, right and bottom coordinates, in the units of the label file.
        is_point: Whether the shape is a point or a line, which has a position but no size.
    """

    location: SourceLocation
    label: ClassLabel
    ltrb: tuple[float, float, float, float]
    is_point: bool = False

    @classmethod
    def from_vertices(
        cls,
        location: SourceLocation,
        label: ClassLabel,
        vertices_xy: Iterable[Sequence[Any]],
        *,
        is_point: bool = False,
    ) -> "Annotation":
        """Return the annotation whose bounding box encloses the unparsed `vertices_xy`."""
        vertices = [(parse_number(x), parse_number(y)) for x, y in vertices_xy]
        if not vertices:
            raise ValueError("the shape has no vertices")
        xs, ys = zip(*vertices, strict=True)
        return cls(location, label, (min(xs), min(ys), max(xs), max(ys)), is_point)


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageAnnotations:
    """The annotations of one image from one label file, in the units of that file.

    Attributes:
        label_path: The label file.
        image_names: Candidate names or paths of the image, in order of priority.
        objects: The annotated objects.
        count: The object count, if the file has a count instead of `objects`.
        size_wh: The size of the image that the tool displayed, if the file declares it.
        is_normalized: Whether coordinates are fractions of the image size, instead of pixels.
        is_sidecar: Whether the format has one file per image. Tools often write no sidecar file
            for an image without objects.
        is_usable: False if the image must be excluded from the dataset.
        warning: The warning to report for the image, if any.
    """

    label_path: Path
    image_names: Sequence[str]
    objects: Sequence[Annotation] = ()
    count: int | None = None
    size_wh: tuple[float, float] | None = None
    is_normalized: bool = False
    is_sidecar: bool = False
    is_usable: bool = True
    warning: ImageWarning | None = None
