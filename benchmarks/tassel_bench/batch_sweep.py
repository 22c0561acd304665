"""Timing a TensorRT engine at several batch sizes, without pre- or postprocessing."""

import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tassel_bench.timing import Latency
from tassel_edge.array_types import UInt8Array
from tassel_edge.backends.base import ShapeRange
from tassel_edge.backends.cuda.base import CudaLibrary
from tassel_edge.backends.tensorrt.backend import TensorRtBackend
from tassel_edge.datasets.render import render_field
from tassel_edge.evaluation.parity import fit_to_tile
from tassel_edge.model_metadata import read_model_info


@dataclass(frozen=True, slots=True)
class BatchTiming:
    """An engine's speed at one batch size. The field names are keys of `tassel-bench --json`.

    Attributes:
        batch: The batch size.
        size_hw: The input height and width.
        engine: The GPU time between CUDA events, with one batch in flight.
        with_copies: The wall-clock time, including the copies to and from the GPU.
        images_per_s: The throughput with two batches in flight.
    """

    batch: int
    size_hw: tuple[int, int]
    engine: Latency
    with_copies: Latency
    images_per_s: float


def sweep_batch_sizes(
    engine_path: Path,
    size_hw: tuple[int, int],
    run_count: int,
    warm_up_count: int,
    cuda_library: CudaLibrary = "cuda_bindings",
) -> list[BatchTiming]:
    """Time an engine at batch sizes that double from its minimum up to its maximum.

    Args:
        engine_path: An engine from tassel-build.
        size_hw: The size of the rendered input, which is cropped or padded to fit the engine.
        run_count: The number of timed runs per measurement.
        warm_up_count: The number of untimed runs before each measurement.
        cuda_library: The CUDA bindings to use.
    """
    info = read_model_info(engine_path)
    with closing(TensorRtBackend(engine_path, info, cuda_library)) as backend:
        field = render_field(size_hw=size_hw, tassel_px=info.object_px)
        tile = fit_to_tile(field.image_bgr, backend.shapes, info)
        return [
            _time_batch(backend, np.stack([tile] * batch_size), run_count, warm_up_count)
            for batch_size in _list_batch_sizes(backend.shapes)
        ]


def _list_batch_sizes(shapes: ShapeRange) -> list[int]:
    batch_sizes = [shapes.min_batch]
    while batch_sizes[-1] < shapes.batch:
        batch_sizes.append(min(2 * batch_sizes[-1], shapes.batch))
    return batch_sizes


def _time_batch(
    backend: TensorRtBackend, images: UInt8Array, run_count: int, warm_up_count: int
) -> BatchTiming:
    _time_runs(backend, images, warm_up_count)
    gpu_times_s, wall_times_s = _time_runs(backend, images, run_count)

    backend.submit(images)  # this keeps a second batch in flight during the next runs
    _time_runs(backend, images, warm_up_count)
    _, pipelined_times_s = _time_runs(backend, images, run_count)
    backend.collect()

    batch_size, height, width, _ = images.shape
    return BatchTiming(
        batch=batch_size,
        size_hw=(height, width),
        engine=Latency.from_seconds(gpu_times_s),
        with_copies=Latency.from_seconds(wall_times_s),
        images_per_s=run_count * batch_size / sum(pipelined_times_s),
    )


def _time_runs(
    backend: TensorRtBackend, images: UInt8Array, run_count: int
) -> tuple[list[float], list[float]]:
    """Return the GPU times and the wall-clock times of `run_count` runs, in seconds."""
    gpu_times_s = []
    wall_times_s = []
    for _ in range(run_count):
        start_s = time.perf_counter()
        backend.submit(images)
        backend.collect()
        wall_times_s.append(time.perf_counter() - start_s)
        gpu_times_s.append(backend.engine_ms / 1000)
    return gpu_times_s, wall_times_s
