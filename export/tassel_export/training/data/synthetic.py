"""Synthetic training samples. Renders are cached in shards that runs can share."""

import hashlib
import inspect
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import cv2
import numpy as np
from torch.utils.data import Dataset

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.datasets import render
from tassel_edge.datasets.synthetic import canvas, plants, style
from tassel_edge.detections import compute_box_sizes
from tassel_edge.io.files import write_atomically
from tassel_edge.media.drawing import encode_jpeg
from tassel_edge.system import get_available_cpu_count
from tassel_export import rendering
from tassel_export.rendering import RenderedScene, SceneKind, render_scene
from tassel_export.rendering.sampling import sample_log_uniform
from tassel_export.training.data.loader import create_loader
from tassel_export.training.data.samples import TrainingSample, spool_samples

_LOGGER = logging.getLogger(__name__)

_TASSEL_PX = 44
_TASSEL_M = 0.17
_SIZE_HW = (448, 448)
_LABEL_MARGIN_PX = 1.1  # the typical margin between branch tips and the boxes in real datasets
_SCENES_PER_SHARD = 20
_JPEG_QUALITIES = range(72, 93)
_FIRST_SEED = 1 << 32  # smaller seeds are reserved for tests and benchmarks
_KIND_FRACTIONS = {
    "tasselled": 0.34,
    "compact": 0.16,
    "emerging": 0.14,
    "before-tasselling": 0.13,
    "seedlings": 0.04,
    "sorghum": 0.01,
    "broadleaf": 0.025,
    "grass": 0.035,
    "scrub": 0.035,
    "trees": 0.04,
    "reeds": 0.045,
}
_BACKGROUND_GSD_RANGE_M = (0.0025, 0.013)
# Compact tassels are half the size of open ones, and the runtime upscales them to the working size.
_COMPACT_ZOOM_RANGE = (1, 1.8)


def load_renders(count: int, object_px: float, cache_directory: Path) -> list[TrainingSample]:
    """Return the first `count` 3D renders, and render those absent from `cache_directory`."""
    shards = _ShardDataset(_render_training_scene, count, cache_directory / hash_renderer())
    return _load_shards(shards, object_px)


def load_2d_renders(count: int, object_px: float, cache_directory: Path) -> list[TrainingSample]:
    """Return images from the runtime's 2D renderer, which export and engine parity checks use."""
    shards = _ShardDataset(_render_2d_scene, count, cache_directory / hash_renderer() / "2d")
    return _load_shards(shards, object_px)


def _load_shards(shards: "_ShardDataset", object_px: float) -> list[TrainingSample]:
    indices = range(math.ceil(shards.scene_count / _SCENES_PER_SHARD))
    missing_indices = [index for index in indices if not shards.get_path(index).exists()]
    _LOGGER.debug(
        "Rendering %d of %d shards into %s", len(missing_indices), len(indices), shards.directory
    )
    worker_count = min(get_available_cpu_count(), len(missing_indices))
    list(create_loader(shards, missing_indices, worker_count if worker_count > 1 else 0))
    return spool_samples(
        sample for index in indices for sample in shards.read_samples(index, object_px)
    )


def hash_renderer() -> str:
    """Return a digest of the renderers' source code, so that a stale cache is never read."""
    paths = sorted(Path(rendering.__file__).parent.glob("*.py"))
    paths += [Path(inspect.getfile(module)) for module in (canvas, style, plants, render)]
    paths.append(Path(__file__))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


@dataclass(frozen=True)
class _ShardDataset(Dataset[int]):
    """Indexing renders a shard to an .npz file of each scene's JPEG, boxes and ignored boxes."""

    render_scene: Callable[[int], RenderedScene]  # by scene index
    scene_count: int
    directory: Path

    def __getitem__(self, shard_index: int) -> int:
        arrays: list[UInt8Array | Float32Array] = []
        for index in self._get_scene_indices(shard_index):
            scene = self.render_scene(index)
            jpeg = encode_jpeg(scene.image_bgr, _JPEG_QUALITIES[index % len(_JPEG_QUALITIES)])
            arrays += [np.frombuffer(jpeg, np.uint8), scene.boxes_px, scene.ignored_boxes_px]
        with write_atomically(self.get_path(shard_index)) as temporary_path:
            np.savez(temporary_path, *arrays)
        return shard_index

    def get_path(self, shard_index: int) -> Path:
        indices = self._get_scene_indices(shard_index)
        return self.directory / f"{indices.start:06}-{indices.stop:06}.npz"

    def read_samples(self, shard_index: int, object_px: float) -> Iterator[TrainingSample]:
        with np.load(self.get_path(shard_index)) as file:
            arrays = list(file.values())
        for jpeg, boxes_px, ignored_px in zip(arrays[::3], arrays[1::3], arrays[2::3], strict=True):
            image_bgr = cast(UInt8Array, cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
            # The runtime scales by the median detected box. The prior stabilizes sparse scenes.
            tassel_px = float(np.median([*compute_box_sizes(boxes_px), _TASSEL_PX, _TASSEL_PX]))
            class_ids = np.zeros(len(boxes_px), np.int32)
            yield TrainingSample(
                image_bgr, boxes_px, class_ids, object_px / max(26, tassel_px), ignored_px
            )

    def _get_scene_indices(self, shard_index: int) -> range:
        return range(self.scene_count)[shard_index * _SCENES_PER_SHARD :][:_SCENES_PER_SHARD]


def _render_training_scene(index: int) -> RenderedScene:
    seed = _FIRST_SEED + index
    rng = np.random.default_rng(seed)
    kind = rng.choice(list(_KIND_FRACTIONS), p=list(_KIND_FRACTIONS.values()))
    has_tassels = kind in {"tasselled", "compact", "emerging"}
    gsd_m = None if has_tassels else sample_log_uniform(rng, *_BACKGROUND_GSD_RANGE_M)
    tassel_px = _TASSEL_PX * (rng.uniform(*_COMPACT_ZOOM_RANGE) if kind == "compact" else 1)
    scene = render_scene(
        seed, cast(SceneKind, kind), size_hw=_SIZE_HW, tassel_px=tassel_px, gsd_m=gsd_m
    )
    padded_px = scene.boxes_px + _LABEL_MARGIN_PX * np.array([-1, -1, 1, 1])
    return replace(scene, boxes_px=padded_px.clip(0, _SIZE_HW[::-1] * 2).astype(np.float32))


def _render_2d_scene(index: int) -> RenderedScene:
    seed = _FIRST_SEED + index
    rng = np.random.default_rng(seed)
    tassel_px = sample_log_uniform(rng, 28, 64)
    side_px = round(11 * tassel_px)
    # Half use `tassels_at_px`, which puts tassels at arbitrary positions instead of on plants.
    grid_indices = np.indices((5, 5)).reshape(2, -1).T
    grid_px = (grid_indices + rng.uniform(0.3, 0.7, (25, 2))) * side_px / 5
    positions_px = grid_px[rng.random(25) < rng.uniform(0.1, 0.8)]
    field = render.render_field(
        seed,
        size_hw=(side_px, side_px),
        tassels_at_px=positions_px if rng.random() < 0.5 else None,
        tassel_px=tassel_px,
        tasselled=float(rng.choice([0, 0.1, 0.5, 0.9, 1])),
        style=style.RenderStyle.from_rng(rng) if rng.random() < 0.4 else None,
    )
    no_boxes_px = np.empty((0, 4), np.float32)
    return RenderedScene(field.image_bgr, field.boxes_px, no_boxes_px, _TASSEL_M / tassel_px)
