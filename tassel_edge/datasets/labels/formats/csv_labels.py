"""CSV: one row per box, per point or per image count. Coordinates are in pixels."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tassel_edge.datasets.labels import image_warnings
from tassel_edge.datasets.labels.annotations import Annotation, ImageAnnotations
from tassel_edge.datasets.labels.file_names import parse_path
from tassel_edge.datasets.labels.formats.shapes import pair_coordinates
from tassel_edge.datasets.labels.parsing import SourceLocation, parse_image_size
from tassel_edge.errors import DatasetError
from tassel_edge.formatting import format_count
from tassel_edge.io.csv_table import CsvRow, find_column, read_csv
from tassel_edge.media.file_formats import IMAGE_SUFFIXES

_LOGGER = logging.getLogger(__name__)

# Alternative names of one column, in order of priority.
_IMAGE_COLUMN_NAMES = (
    "image",
    "image name",
    "image path",
    "image id",
    "filename",
    "file",
    "path",
    "photo",
    "source",
    "name",
)
_COUNT_COLUMN_NAMES = "count", "counts", "tassels", "tassel count", "true count", "manual count"
_CLASS_COLUMN_NAMES = "class", "label", "class name"

_PREDICTION_COLUMNS = "scale_source", "score", "confidence", "conf"
_BOX_COLUMNS = "xmin", "ymin", "xmax", "ymax"
_POINT_COLUMNS = "x", "y"


class MissingLabelColumnsError(DatasetError):
    """A CSV file has no label columns. It contains other data, or a column name is misspelled."""


def read_annotations(
    path: Path, image_paths: Iterable[Path], *, is_explicit: bool
) -> Iterator[ImageAnnotations]:
    """Yield the annotations of each image in a CSV file.

    Args:
        path: The CSV file. Without an image column, it labels the image that has its stem.
        image_paths: All images, which a count column without image names is matched to in order.
        is_explicit: Whether `path` is the dataset path. If not, a file that contains model
            predictions or unrelated data is skipped.
    """
    rows = read_csv(
        path,
        expected_columns=(
            *_IMAGE_COLUMN_NAMES,
            *_COUNT_COLUMN_NAMES,
            *_BOX_COLUMNS,
            *_POINT_COLUMNS,
        ),
        default_columns=("image", "count"),
    )
    first_row = rows[0]
    coordinate_columns = _find_coordinate_columns(first_row)
    has_counts = first_row.has_column(*_COUNT_COLUMN_NAMES)
    has_labels = coordinate_columns is not None or has_counts
    image_column = find_column(first_row.cells, *_IMAGE_COLUMN_NAMES)
    # File names in an unknown column, next to x and y, usually indicate camera positions.
    if image_column is None and (is_explicit or coordinate_columns != _POINT_COLUMNS):
        image_column = _find_file_name_column(first_row)

    has_predictions = first_row.has_column(*_PREDICTION_COLUMNS)
    if not is_explicit and (has_predictions or not (has_labels or image_column)):
        _LOGGER.debug("Skipping %s: it contains predictions or no label columns", path)
        return
    if not has_labels:
        raise MissingLabelColumnsError(
            "no label columns found. Expected `image` with `count`; with `x` and `y`; "
            "or with `xmin`, `ymin`, `xmax` and `ymax`.",
            path=path,
        )
    if coordinate_columns is None and image_column is None and len(rows) > 1:
        yield from _match_counts_by_order(path, rows, image_paths)
        return

    rows_by_image = _group_rows_by_image(path, rows, image_column)
    if coordinate_columns == _POINT_COLUMNS and has_counts and len(rows_by_image) == len(rows):
        coordinate_columns = None  # x and y are the camera position
    for image_name, image_rows in rows_by_image.items():
        if coordinate_columns is None:
            yield _parse_count(path, image_name, image_rows)
        else:
            yield _parse_objects(path, image_name, image_rows, coordinate_columns)


def _find_coordinate_columns(row: CsvRow) -> tuple[str, ...] | None:
    for columns in (_BOX_COLUMNS, _POINT_COLUMNS):
        if all(row.has_column(column) for column in columns):
            return columns
    return None


def _find_file_name_column(row: CsvRow) -> str | None:
    for column, cell in row.cells.items():
        if parse_path(cell).suffix.lower() in IMAGE_SUFFIXES:
            return column
    return None


def _group_rows_by_image(
    path: Path, rows: Sequence[CsvRow], image_column: str | None
) -> dict[str, list[CsvRow]]:
    rows_by_image: defaultdict[str, list[CsvRow]] = defaultdict(list)
    for row in rows:
        image_name = row.cells[image_column] if image_column else path.stem
        if not image_name:
            raise row.create_error(f"the `{image_column}` cell is empty.")
        rows_by_image[image_name].append(row)
    return rows_by_image


def _parse_objects(
    path: Path, image_name: str, rows: Sequence[CsvRow], coordinate_columns: Sequence[str]
) -> ImageAnnotations:
    """Parse one box or point per row. A row without coordinates denotes a background image."""
    is_point = coordinate_columns == _POINT_COLUMNS
    objects = []
    for row in rows:
        if any(row.get_text(column) for column in coordinate_columns):
            location = SourceLocation(path, row.line)
            label = row.get_text(*_CLASS_COLUMN_NAMES) or 0
            vertices = pair_coordinates([row.get_number(column) for column in coordinate_columns])
            objects.append(Annotation.from_vertices(location, label, vertices, is_point=is_point))

    size_wh = None
    first_row = rows[0]
    if first_row.get_text("width") and first_row.get_text("height"):
        if is_point:
            raise DatasetError(
                "`x` and `y` are ambiguous: they can be the center or the corner of a box. "
                "Use `xmin`, `ymin`, `xmax` and `ymax`, or remove `width` and `height`.",
                path=path,
            )
        size_wh = parse_image_size(first_row.get_number("width"), first_row.get_number("height"))
    return ImageAnnotations(
        label_path=path, image_names=[image_name], objects=objects, size_wh=size_wh
    )


def _parse_count(path: Path, image_name: str, rows: Sequence[CsvRow]) -> ImageAnnotations:
    if len(rows) > 1:
        raise rows[1].create_error(f"duplicate count for {image_name}. Use one row per image.")
    if not rows[0].get_text(*_COUNT_COLUMN_NAMES):
        return ImageAnnotations(
            label_path=path,
            image_names=[image_name],
            is_usable=False,
            warning=image_warnings.BLANK_COUNT,
        )
    count = rows[0].get_count(*_COUNT_COLUMN_NAMES)
    return ImageAnnotations(label_path=path, image_names=[image_name], count=count)


def _match_counts_by_order(
    path: Path, rows: Sequence[CsvRow], image_paths: Iterable[Path]
) -> Iterator[ImageAnnotations]:
    """Match `rows` to the sorted `image_paths`, if lexicographic and natural order are equal."""
    image_names = sorted(map(str, image_paths))
    is_order_ambiguous = image_names != sorted(image_names, key=_get_natural_sort_key)
    if len(rows) != len(image_names) or is_order_ambiguous:
        raise DatasetError(
            f"cannot match {len(rows)} counts to {format_count(len(image_names), 'image')} "
            "by order. Add an `image` column with the file names.",
            path=path,
        )
    for image_name, row in zip(image_names, rows, strict=True):
        annotations = _parse_count(path, image_name, [row])
        yield replace(annotations, warning=annotations.warning or image_warnings.COUNT_ORDER)


def _get_natural_sort_key(name: str) -> str:
    """Return a key that sorts 9 before 10, as file managers do."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name.casefold())
