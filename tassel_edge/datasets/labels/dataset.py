"""The format-independent result of reading a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from tassel_edge.array_types import Float32Array, Int32Array
from tassel_edge.datasets.labels.file_names import normalize_name
from tassel_edge.errors import DatasetError, WarningMessage

LabelKind = Literal["boxes", "points", "count"]


@dataclass(frozen=True, slots=True, eq=False)
class LabeledImage:
    """One image and its ground truth.

    Attributes:
        path: The image file.
        label_path: The label file, or None for a background image without one.
        boxes_unit: The (n, 4) left, top, right and bottom coordinates, as fractions of the upright
            image. A point is a box with zero size.
        class_ids: The (n,) indices into `Dataset.class_names`.
        kind: Whether the labels are boxes, points or only a count.
        unlocated_count: The number of objects that have a count label but no coordinates.
    """

    path: Path
    label_path: Path | None
    boxes_unit: Float32Array
    class_ids: Int32Array
    kind: LabelKind = "boxes"
    unlocated_count: int = 0

    @property
    def count(self) -> int:
        """The number of labeled objects, for every `kind`."""
        return len(self.class_ids) + self.unlocated_count

    def get_boxes_px(self, size_hw: tuple[int, int]) -> Float32Array:
        """Return `boxes_unit` in pixels.

        Args:
            size_hw: The height and width of the upright image.
        """
        height, width = size_hw
        return self.boxes_unit * np.array([width, height, width, height], np.float32)


@dataclass(frozen=True, slots=True)
class Dataset:
    """One split of a labeled dataset.

    Attributes:
        images: The images and their labels.
        class_names: The class names in class ID order. They are the same for every split.
        warnings: One message for each reason that images were excluded or labels were assumed.
        is_unsplit: Whether the dataset has no splits, so that train and val are the same images.
    """

    images: Sequence[LabeledImage]
    class_names: tuple[str, ...]
    warnings: Sequence[WarningMessage] = ()
    is_unsplit: bool = False

    def map_classes(self, model_class_names: tuple[str, ...]) -> "Dataset":
        """Return a copy that uses the class IDs of a model.

        Classes are matched by name, case-insensitively. A single-class dataset always matches a
        single-class model.

        Args:
            model_class_names: The model's class names, in class ID order.

        Raises:
            DatasetError: A label has a class that is not in `model_class_names`.
        """
        if len(model_class_names) == len(self.class_names) == 1:
            return replace(self, class_names=model_class_names)
        ids_by_name = {
            normalize_name(name): class_id for class_id, name in enumerate(model_class_names)
        }
        model_ids = np.array(
            [ids_by_name.get(normalize_name(name), -1) for name in self.class_names], np.int32
        )
        used_ids = np.unique(np.concatenate([image.class_ids for image in self.images]))
        unknown_names = [
            self.class_names[class_id] for class_id in used_ids if model_ids[class_id] < 0
        ]
        if unknown_names:
            raise DatasetError(
                f"The model has no class {', '.join(unknown_names)}; its classes are "
                f"{', '.join(model_class_names)}. "
                "Use another model (--model), or rename the class in the dataset."
            )
        images = [replace(image, class_ids=model_ids[image.class_ids]) for image in self.images]
        return replace(self, images=images, class_names=model_class_names)
