"""The kinds and messages of `Dataset.warnings`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tassel_edge.errors import WarningMessage
from tassel_edge.formatting import format_name_list


class ImageWarning(NamedTuple):
    """A condition that is reported once, with the names of all affected images.

    Attributes:
        kind: The value of `WarningMessage.kind`.
        description: The text that follows "3 of the images".
    """

    kind: str
    description: str


ImagesByWarning = defaultdict[ImageWarning, list[Path]]

ASSUMED_BACKGROUND = ImageWarning(
    "assumed-background", "have no label file and are treated as background"
)
BLANK_COUNT = ImageWarning("blank-count", "have a blank count and are excluded")
COUNT_ORDER = ImageWarning("count-order", "are matched to their counts by file name order")
CROWD = ImageWarning("crowd", "have an `iscrowd` region with no object count and are excluded")
MULTIPLE_ANNOTATIONS = ImageWarning(
    "multiple-annotations",
    "have multiple annotations and no `ground_truth` flag, so the latest annotation is used",
)
NO_SPLIT = ImageWarning("no-split", "are in no split and are excluded")
SPLIT_OVERLAP = ImageWarning(
    "split-overlap", "are also in val or test, or have a duplicate there, and are excluded"
)
UNANNOTATED_TASK = ImageWarning(
    "unannotated-task", "have a skipped or unannotated Label Studio task and are excluded"
)
UNLABELED = ImageWarning("unlabeled", "have no labels and are excluded")


def create_conflict_warning(image_path: Path, ignored_path: Path) -> ImageWarning:
    """Return the warning that the ignored label file `ignored_path` has different boxes."""
    if ignored_path.stem == image_path.stem:  # one warning covers a directory of sidecar files
        source = f"{ignored_path.parent.name}/*{ignored_path.suffix}"
    else:
        source = str(ignored_path)
    return ImageWarning(
        "conflicting-labels",
        f"have different labels in {source}, which is ignored unless passed as the dataset path",
    )


def format_image_warnings(
    images_by_warning: Mapping[ImageWarning, Sequence[Path]],
) -> list[WarningMessage]:
    """Return one message per warning, which lists the names of the affected images."""
    messages = []
    for warning, image_paths in images_by_warning.items():
        names = format_name_list([path.name for path in image_paths])
        text = f"{len(image_paths)} of the images {warning.description}: {names}"
        messages.append(WarningMessage(warning.kind, text))
    return messages


def format_missing_image_warning(missing_images: Sequence[tuple[Path, str]]) -> WarningMessage:
    """Return the warning for (label file, image name) pairs whose image was not found."""
    names = [f"{image_name} ({label_path.name})" for label_path, image_name in missing_images]
    return WarningMessage(
        "missing-image",
        f"{len(names)} of the labeled images were not found: {format_name_list(names)}",
    )
