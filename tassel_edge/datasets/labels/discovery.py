"""Detecting the format of each label file, parsing it, and matching it to images."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tassel_edge.datasets.labels.annotations import ImageAnnotations
from tassel_edge.datasets.labels.directory_layout import DatasetLayout
from tassel_edge.datasets.labels.file_names import parse_split_name
from tassel_edge.datasets.labels.formats import (
    coco,
    csv_labels,
    cvat,
    label_studio,
    labelme,
    voc,
    yolo,
)
from tassel_edge.datasets.labels.image_matching import (
    ImageIndex,
    is_colocated,
    is_under_label_directory,
)
from tassel_edge.datasets.labels.parsing import read_json, read_xml
from tassel_edge.errors import DatasetError

_LOGGER = logging.getLogger(__name__)

_YOLO_SUFFIXES = frozenset({".txt"})
_DOCUMENT_SUFFIXES = frozenset({".json", ".xml"})
_CSV_SUFFIXES = frozenset({".csv", ".tsv"})
_JSON_PARSERS = coco, labelme, label_studio
_XML_PARSERS = voc, cvat
_COCO_PREFIXES_WITHOUT_BOXES = "image_info_", "captions_", "stuff_", "panoptic_"
_METADATA_FILE_PREFIXES = "classes", "readme", "licen"


@dataclass(slots=True)
class DiscoveredLabels:
    """The parsed label files of a dataset.

    Attributes:
        annotations_by_image: The annotations of each image, one entry per label file.
        ignored_by_image: Box annotations in a lower-priority format. They can be corrections.
        missing_images: The label file and the image name of annotations that match no image.
        class_names: The names in the YOLO class lists, as an ordered set.
        deferred_error: An error to raise only if no image has labels.
    """

    annotations_by_image: defaultdict[Path, list[ImageAnnotations]] = field(
        default_factory=lambda: defaultdict(list)
    )
    ignored_by_image: defaultdict[Path, list[ImageAnnotations]] = field(
        default_factory=lambda: defaultdict(list)
    )
    missing_images: list[tuple[Path, str]] = field(default_factory=list)
    class_names: dict[str, None] = field(default_factory=dict)
    deferred_error: DatasetError | None = None


def discover_labels(layout: DatasetLayout) -> DiscoveredLabels:
    """Parse the label files in the highest-priority format that annotates any image.

    CSV has the lowest priority. With a configuration file, YOLO has priority over JSON and XML.
    """
    if layout.config:
        suffix_groups = [_YOLO_SUFFIXES, _DOCUMENT_SUFFIXES, _CSV_SUFFIXES]
    else:
        suffix_groups = [_YOLO_SUFFIXES | _DOCUMENT_SUFFIXES, _CSV_SUFFIXES]
    collector = _LabelCollector(layout)
    for suffixes in suffix_groups:
        paths = [path for path in layout.label_files if path.suffix.lower() in suffixes]
        if not collector.labels.annotations_by_image:
            collector.add_yolo_files([path for path in paths if _is_yolo_file(path)])
            collector.add_structured_files([path for path in paths if not _is_yolo_file(path)])
        elif not layout.has_explicit_config:
            collector.add_ignored_files(paths)
    return collector.labels


class _LabelCollector:
    """Accumulates the `DiscoveredLabels` of one layout."""

    def __init__(self, layout: DatasetLayout) -> None:
        self.labels = DiscoveredLabels()
        self._layout = layout
        self._image_index = ImageIndex(layout.splits_by_image)

    def add_yolo_files(self, paths: Sequence[Path]) -> None:
        """Add the text files that match an image by name. Other text files are not opened."""
        images_by_label_path = self._match_yolo_files(paths)
        find_class_names = functools.cache(self._layout.find_class_names)
        has_keypoints = self._layout.config is not None and self._layout.config.has_keypoints
        for path, image_path in images_by_label_path.items():
            class_names = find_class_names(path.parent)
            self.labels.class_names |= dict.fromkeys(class_names)
            annotations = yolo.read_annotations(path, class_names, has_keypoints=has_keypoints)
            self.labels.annotations_by_image[image_path].append(annotations)

        label_directories = {path.parent for path in images_by_label_path}
        for path in paths:
            is_unmatched = path not in images_by_label_path and path.parent in label_directories
            if is_unmatched and not _is_metadata_file(path):
                self.labels.missing_images.append((path, path.stem))

    def add_structured_files(self, paths: Sequence[Path]) -> None:
        """Add the annotations in JSON, XML and CSV files."""
        matches: list[tuple[ImageAnnotations, Path | None]] = []
        for path in paths:
            try:
                matches += [
                    (annotations, self._image_index.find_image(path, annotations.image_names))
                    for annotations in self._read_structured_file(path)
                ]
            except csv_labels.MissingLabelColumnsError as error:
                self.labels.deferred_error = error

        # As for YOLO, a sidecar whose image is missing must not match another flight's image.
        colocated_directories = {
            annotations.label_path.parent
            for annotations, image_path in matches
            if annotations.is_sidecar
            and image_path
            and is_colocated(image_path, annotations.label_path)
        }
        for annotations, image_path in matches:
            label_path = annotations.label_path
            is_local_only = annotations.is_sidecar and label_path.parent in colocated_directories
            if image_path and (
                not is_local_only or is_under_label_directory(image_path, label_path)
            ):
                self.labels.annotations_by_image[image_path].append(annotations)
            else:
                image_name = next((name for name in reversed(annotations.image_names) if name), "")
                self.labels.missing_images.append((label_path, image_name))

    def add_ignored_files(self, paths: Sequence[Path]) -> None:
        """Record the boxes in lower-priority files, so that conflicts can be reported."""
        for path in paths:
            with suppress(DatasetError):  # the file is not necessarily a label file
                for annotations in self._read_structured_file(path):
                    if all(annotation.is_point for annotation in annotations.objects):
                        continue
                    if image_path := self._image_index.find_image(path, annotations.image_names):
                        self.labels.ignored_by_image[image_path].append(annotations)

    def _match_yolo_files(self, paths: Sequence[Path]) -> dict[Path, Path]:
        """Return the image of each matched label file, with colocated matches first."""
        matches = {}
        for path in paths:
            if image_path := self._image_index.find_image(path, [path.stem]):
                matches[path] = image_path
        colocated_matches = {
            path: image_path
            for path, image_path in matches.items()
            if is_colocated(image_path, path)
        }

        # In a directory with colocated matches, any other label file has lost its image, and
        # must not match another flight's image with the same name.
        excluded_directories = {path.parent for path in colocated_matches}
        excluded_images: set[Path] = set()
        config = self._layout.config
        if config and not config.has_image_lists:  # YOLO's images/labels convention has priority
            excluded_images = set(colocated_matches.values())
        fallback_matches = {
            path: image_path
            for path, image_path in matches.items()
            if path.parent not in excluded_directories and image_path not in excluded_images
        }
        return colocated_matches | fallback_matches

    def _read_structured_file(self, path: Path) -> Iterator[ImageAnnotations]:
        """Parse a JSON, XML or CSV file. An unknown format is an error only in an explicit file."""
        is_explicit = self._layout.has_explicit_labels and self._layout.label_files == [path]
        if path.suffix.lower() in _CSV_SUFFIXES:
            yield from csv_labels.read_annotations(
                path, self._layout.splits_by_image, is_explicit=is_explicit
            )
            return
        if not is_explicit and path.name.startswith(_COCO_PREFIXES_WITHOUT_BOXES):
            return

        is_json = path.suffix.lower() == ".json"
        document = read_json(path) if is_json else read_xml(path)
        parsers = _JSON_PARSERS if is_json else _XML_PARSERS
        for parser in parsers:
            if parser.is_supported(document):
                yield from parser.parse_annotations(path, document)
                return
        if is_explicit:
            raise DatasetError(
                "unsupported label format. Expected COCO, Pascal VOC, LabelMe, CVAT for images, "
                "or a Label Studio JSON export with annotations.",
                path=path,
            )
        _LOGGER.debug("Skipping %s: not in a supported label format", path)


def _is_yolo_file(path: Path) -> bool:
    return path.suffix.lower() in _YOLO_SUFFIXES


def _is_metadata_file(path: Path) -> bool:
    """Return whether a text file is a class list, a split list, a README or a license."""
    return (
        path.stem.lower().startswith(_METADATA_FILE_PREFIXES)
        or parse_split_name(path.stem) is not None
    )
