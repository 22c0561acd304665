"""Running a detector on photos, ranking them by uncertainty, and exporting the results."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tassel_edge.datasets.labels.coordinates import read_exif_orientation
from tassel_edge.datasets.pseudo_labels.formats import PseudoLabeledImage, write_label_files
from tassel_edge.datasets.pseudo_labels.uncertainty import compute_uncertainty
from tassel_edge.detections import Detections
from tassel_edge.detector import Detector
from tassel_edge.errors import SettingError
from tassel_edge.io.csv_table import write_csv
from tassel_edge.io.output_transaction import stage_dataset
from tassel_edge.io.unique_names import UniqueNameAllocator
from tassel_edge.media.discovery import COPIES_MARKER_NAME
from tassel_edge.media.drawing import encode_jpeg
from tassel_edge.media.image_reader import open_image

_MIN_SCORE = 0.01  # boxes below the threshold also contribute to the uncertainty score
_BROWSER_IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png"})
_JPEG_QUALITY = 95
_REVIEW_COLUMNS = "image", "doubt", "boxes", "original"


class _ScoredPhoto(NamedTuple):
    path: Path
    detections: Detections
    uncertainty: float


def write_pseudo_labels(
    detector: Detector, photos: Sequence[Path], output_directory: Path, *, worst: int | None = None
) -> list[Path]:
    """Write copies of `photos`, their pseudo-labels and review.csv for an annotation tool.

    Args:
        detector: The detector. The pseudo-labels are the boxes that `detector.detect` returns.
        photos: The image files to label.
        output_directory: A new or empty directory.
        worst: The number of most uncertain photos to export. By default, all are exported.

    Returns:
        The exported `photos`, in descending order of uncertainty.
    """
    if worst is not None and worst < 1:
        raise SettingError(f"worst must be at least 1, got {worst}.", parameters=["worst"])
    with stage_dataset(output_directory) as staging_directory:
        ranked_photos = _rank_photos(detector, photos)[:worst]

        image_directory = staging_directory / "images"
        image_directory.mkdir()
        (staging_directory / COPIES_MARKER_NAME).touch()
        name_allocator = UniqueNameAllocator()
        images = []
        review_rows = []
        for photo in ranked_photos:
            stem = name_allocator.allocate_stem(photo.path.stem)
            copy_path = _copy_upright_image(photo.path, image_directory, stem)
            images.append(PseudoLabeledImage.from_detections(copy_path, photo.detections))
            review_rows.append(
                {
                    "image": copy_path.name,
                    "doubt": round(photo.uncertainty, 2),
                    "boxes": len(photo.detections),
                    "original": photo.path,
                }
            )
        write_label_files(images, detector.class_names, staging_directory)
        write_csv(staging_directory / "review.csv", _REVIEW_COLUMNS, review_rows)
    return [photo.path for photo in ranked_photos]


def _rank_photos(detector: Detector, paths: Sequence[Path]) -> list[_ScoredPhoto]:
    """Return the detections above `detector.threshold` per photo, by descending uncertainty."""
    results = detector.stream(paths, threshold=min(_MIN_SCORE, detector.threshold))
    photos = []
    for path, candidates in zip(paths, results, strict=True):
        detections = candidates[candidates.scores >= detector.threshold]
        uncertainty = compute_uncertainty(candidates.scores, detector.threshold)
        photos.append(_ScoredPhoto(path, detections, uncertainty))
    return sorted(photos, key=lambda photo: -photo.uncertainty)


def _copy_upright_image(source_path: Path, directory: Path, stem: str) -> Path:
    """Copy an image with its EXIF orientation applied, because only some tools apply it."""
    suffix = source_path.suffix.lower()
    if suffix in _BROWSER_IMAGE_SUFFIXES and read_exif_orientation(source_path) == 1:
        copy_path = directory / f"{stem}{suffix}"
        shutil.copyfile(source_path, copy_path)
    else:
        copy_path = directory / f"{stem}.jpg"
        copy_path.write_bytes(encode_jpeg(open_image(source_path).read_level(), _JPEG_QUALITY))
    return copy_path
