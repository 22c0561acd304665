"""Training samples: images that are decoded once and stored near the network's working scale."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from tassel_edge.array_types import Float32Array, Int32Array, UInt8Array
from tassel_edge.datasets.labels import LabeledImage
from tassel_edge.datasets.split import list_source_names
from tassel_edge.detections import compute_box_sizes
from tassel_edge.errors import DatasetError
from tassel_edge.media.image_pyramid import get_downsample_factor
from tassel_edge.media.image_reader import open_image
from tassel_export.models.base import Targets

Batch = tuple[Tensor, Targets]  # (N, H, W, 3) uint8 BGR images, and their labels

_RESOLUTION_MARGIN = 1.55  # for augmentations that upscale
_MIN_BOXES_FOR_IMAGE_SCALE = 5


@dataclass(frozen=True, slots=True, eq=False)
class TrainingSample:
    """An image and its annotations. Boxes are left, top, right, bottom in `image_bgr`."""

    image_bgr: UInt8Array
    boxes_px: Float32Array
    class_ids: Int32Array
    scale_factor: float = 1  # resizes the objects to the network's working size
    # Uncertain objects, which the loss treats as neither positives nor negatives.
    ignored_boxes_px: Float32Array = field(default_factory=lambda: np.empty((0, 4), np.float32))
    source_name: str | None = None  # shared by the tiles of one photo and the frames of one video

    @property
    def is_empty(self) -> bool:
        return not (len(self.boxes_px) or len(self.ignored_boxes_px))

    @property
    def all_boxes_px(self) -> Float32Array:
        """The labelled boxes, followed by the ignored boxes."""
        return np.concatenate([self.boxes_px, self.ignored_boxes_px])

    @classmethod
    def from_background(cls, image_bgr: UInt8Array, scale_factor: float = 1) -> "TrainingSample":
        """Return a sample without boxes."""
        return cls(image_bgr, np.empty((0, 4), np.float32), np.empty(0, np.int32), scale_factor)


def load_labelled_samples(
    images: Sequence[LabeledImage], object_px: float
) -> Iterator[TrainingSample]:
    """Yield a sample per image, with the scale factor that resizes its median box to `object_px`.

    This matches the runtime's scale selection. An image with few boxes uses the dataset's median.
    """
    box_sizes_px = [
        compute_box_sizes(image.get_boxes_px(open_image(image.path).size_hw)) for image in images
    ]
    dataset_sizes_px = np.concatenate(box_sizes_px)
    if not len(dataset_sizes_px):
        raise DatasetError(
            "the annotations contain no boxes with a positive area.", path=images[0].path.parent
        )
    source_names = list_source_names([image.path for image in images])
    for image, image_sizes_px, source_name in zip(images, box_sizes_px, source_names, strict=True):
        has_enough_boxes = len(image_sizes_px) >= _MIN_BOXES_FOR_IMAGE_SCALE
        median_size_px = np.median(image_sizes_px if has_enough_boxes else dataset_sizes_px)
        scale_factor = object_px / float(median_size_px)
        downsample_factor = get_storage_downsample_factor(scale_factor)
        pyramid = open_image(image.path)
        boxes_px = image.get_boxes_px(pyramid.size_hw) / np.float32(downsample_factor)
        yield TrainingSample(
            pyramid.read_level(downsample_factor),
            boxes_px,
            image.class_ids,
            scale_factor * downsample_factor,
            source_name=source_name,
        )


def get_storage_downsample_factor(scale_factor: float) -> int:
    """Return the power of two by which an image used at `scale_factor` can be downsampled."""
    return get_downsample_factor(scale_factor * _RESOLUTION_MARGIN)


def load_background_samples(paths: Iterable[Path]) -> Iterator[TrainingSample]:
    for path in paths:
        yield TrainingSample.from_background(open_image(path).read_level())


def spool_samples(samples: Iterable[TrainingSample]) -> list[TrainingSample]:
    """Move the pixels to a memory-mapped temporary file, so that a dataset can exceed RAM."""
    records = []
    with tempfile.TemporaryFile() as file:
        for sample in samples:
            annotations = replace(sample, image_bgr=np.empty(0, np.uint8))
            records.append((annotations, sample.image_bgr.shape, file.tell()))
            file.write(sample.image_bgr.tobytes())
        if not records:
            return []
        file.flush()
        buffer = np.memmap(file, mode="r")
    return [
        replace(annotations, image_bgr=np.ndarray(shape, np.uint8, buffer, offset))
        for annotations, shape, offset in records
    ]
