"""Sample images at a network's working scale, for INT8 calibration and parity checks."""

import logging
import zlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from tassel_edge.array_types import UInt8Array
from tassel_edge.datasets.labels import list_images
from tassel_edge.errors import ModelError
from tassel_edge.evaluation.parity import SAMPLE_PX, render_samples
from tassel_edge.media.image_reader import open_image
from tassel_export.checkpoint import Checkpoint
from tassel_export.torch_backend import compute_working_scale

_LOGGER = logging.getLogger(__name__)

_MAX_SAMPLE_COUNT = 64


def get_samples_path(checkpoint_path: Path) -> Path:
    """Return the path of the sidecar file in which the trainer saves validation crops."""
    return checkpoint_path.with_suffix(".samples.npz")


def collect_samples(data: Path, checkpoint: Checkpoint) -> list[UInt8Array]:
    """Return one BGR crop from each of at most 64 images, resized as `Detector` would.

    Args:
        data: A dataset, whose train split is used, or a directory of images.
        checkpoint: The network that selects the scale of each image.
    """
    paths = list_images(data, "train")
    sample_count = min(len(paths), _MAX_SAMPLE_COUNT)
    samples = []
    for index in np.linspace(0, len(paths) - 1, sample_count, dtype=int):
        image = open_image(paths[index])
        scale_factor = compute_working_scale(checkpoint, image)
        _LOGGER.debug("Sampling %s at scale factor %.3f", paths[index], scale_factor)
        region = image.get_square_region(scale_factor, SAMPLE_PX)
        samples.append(image.read_region(scale_factor, *region).copy())
    return samples


def load_default_samples(checkpoint_path: Path | None, object_px: float) -> list[UInt8Array]:
    """Return the checkpoint's validation crops if its sidecar exists, else synthetic images.

    Args:
        checkpoint_path: The checkpoint file, or None for an untrained network.
        object_px: The object size of the synthetic images.

    Raises:
        ModelError: If the sidecar file is corrupt.
    """
    samples_path = get_samples_path(checkpoint_path) if checkpoint_path else None
    if samples_path is None or not samples_path.exists():
        _LOGGER.info("No saved validation crops; using synthetic sample images")
        return render_samples(object_px)

    _LOGGER.info("Using the validation crops in %s", samples_path)
    try:
        with np.load(samples_path) as archive:
            return list(archive.values())
    except (BadZipFile, EOFError, ValueError, zlib.error) as error:
        raise ModelError(
            "the sample archive is corrupt. Delete it, or set data (--data).", path=samples_path
        ) from error
