"""Loading dataset items in worker processes."""

import sys
from collections.abc import Iterable
from typing import TypeVar

import cv2
from torch.utils.data import DataLoader, Dataset

Item = TypeVar("Item")
_MAX_WORKER_COUNT = 16
# Forked workers share the samples' pixel memory. Other start methods pickle a copy per worker.
_START_METHOD = "fork" if sys.platform == "linux" else None


def create_loader(
    dataset: Dataset[Item], indices: Iterable[int], worker_count: int
) -> Iterable[Item]:
    """Return a loader of the items at `indices`, in order. With 0 workers, it runs in-process."""
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=indices,
        num_workers=min(worker_count, _MAX_WORKER_COUNT),
        multiprocessing_context=_START_METHOD if worker_count else None,
        worker_init_fn=_disable_opencv_threads,
    )


def _disable_opencv_threads(worker_id: int) -> None:
    """Disable OpenCV's thread pool, because the workers already occupy every core."""
    cv2.setNumThreads(0)
