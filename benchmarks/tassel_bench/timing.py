"""Timing a detector from image file to boxes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tassel_bench.power import Power, measure_power, read_power_mode
from tassel_edge import Detector
from tassel_edge.datasets.render import render_field
from tassel_edge.errors import SettingError
from tassel_edge.inference.stage_timer import STAGES
from tassel_edge.media.drawing import save_jpeg

_MAX_SIDE_PX = 8192
# The renderer supersamples small tassels, so its memory use also grows with the tassel count.
_MAX_TASSELS_PER_SIDE = 200


@dataclass(frozen=True, slots=True)
class Latency:
    """Latency statistics in milliseconds. The field names are keys of `tassel-bench --json`.

    Attributes:
        mean_ms: The mean.
        p50_ms: The median.
        p90_ms: The 90th percentile.
        p99_ms: The 99th percentile.
    """

    mean_ms: float
    p50_ms: float
    p90_ms: float
    p99_ms: float

    @classmethod
    def from_seconds(cls, durations_s: Sequence[float]) -> "Latency":
        """Return the statistics of `durations_s`."""
        durations_ms = 1000 * np.array(durations_s)
        return cls(float(durations_ms.mean()), *np.percentile(durations_ms, [50, 90, 99]).tolist())


@dataclass(frozen=True, slots=True)
class DetectorTiming:
    """A detector's speed on one image. The field names are keys of `tassel-bench --json`.

    Attributes:
        size_hw: The image height and width.
        count: The number of detections.
        runs: The number of timed runs.
        fps: The throughput of sequential `detect` calls, including reading the file.
        stream_fps: The throughput of `stream`, which decodes the next file concurrently.
        total: The latency of a `detect` call.
        stages: The latency of each stage of that call, by stage name.
        power_mode: The nvpmodel power mode, on a Jetson.
        power: The power consumption while streaming, on a Jetson Orin.
        power_fault: The error message, if a power sensor cannot be read.
        joules_per_frame: The energy per streamed frame, if `power` was measured.
    """

    size_hw: tuple[int, int]
    count: int
    runs: int
    fps: float
    stream_fps: float
    total: Latency
    stages: dict[str, Latency]
    power_mode: str | None
    power: Power | None
    power_fault: str | None
    joules_per_frame: float | None


def save_rendered_field(path: Path, size_hw: tuple[int, int], tassel_px: float) -> None:
    """Render a maize field, and save it as a JPEG to benchmark with.

    Args:
        path: The file to write.
        size_hw: The image height and width.
        tassel_px: The size of the rendered tassels.

    Raises:
        SettingError: The image is smaller than one tassel, or too large to render.
    """
    if not tassel_px <= max(size_hw) <= min(_MAX_SIDE_PX, _MAX_TASSELS_PER_SIDE * tassel_px):
        raise SettingError(
            f"The longer side of size_hw (--size) must be 1 to {_MAX_TASSELS_PER_SIDE} times "
            f"tassel_px ({tassel_px:g}) and at most {_MAX_SIDE_PX}, got {max(size_hw)}. "
            "To benchmark another size, pass --image.",
            parameters=["tassel_px"],
        )
    save_jpeg(path, render_field(size_hw=size_hw, tassel_px=tassel_px).image_bgr)


def benchmark_detector(
    detector: Detector, image_path: Path, run_count: int, warm_up_count: int
) -> DetectorTiming:
    """Time `detect` and `stream` on one image file.

    Args:
        detector: An open detector.
        image_path: The image to detect in.
        run_count: The number of timed runs of each method.
        warm_up_count: The number of untimed runs, during which the backend compiles its kernels.
    """
    for _ in range(warm_up_count):
        detector.detect(image_path)

    total_durations_s: list[float] = []
    stage_durations_s: dict[str, list[float]] = {stage: [] for stage in STAGES}
    for _ in range(run_count):
        detector.stage_timer.seconds.clear()
        start_s = time.perf_counter()
        detections = detector.detect(image_path)
        total_durations_s.append(time.perf_counter() - start_s)
        for stage, durations_s in stage_durations_s.items():
            durations_s.append(detector.stage_timer.seconds[stage])

    with measure_power() as measurement:
        start_s = time.perf_counter()
        frame_count = sum(1 for _ in detector.stream([image_path] * run_count))
        stream_fps = frame_count / (time.perf_counter() - start_s)

    return DetectorTiming(
        size_hw=detections.size_hw,
        count=len(detections),
        runs=run_count,
        fps=run_count / sum(total_durations_s),
        stream_fps=stream_fps,
        total=Latency.from_seconds(total_durations_s),
        stages={
            stage: Latency.from_seconds(durations_s)
            for stage, durations_s in stage_durations_s.items()
        },
        power_mode=read_power_mode(),
        power=measurement.power,
        power_fault=measurement.error,
        joules_per_frame=measurement.power.watts / stream_fps if measurement.power else None,
    )
