"""The `tassel-bench` command."""

import json
import tempfile
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tassel_bench.backend_check import check_backends
from tassel_bench.batch_sweep import BatchTiming, sweep_batch_sizes
from tassel_bench.timing import DetectorTiming, benchmark_detector, save_rendered_field
from tassel_edge.backends.registry import ENGINE_BACKENDS
from tassel_edge.cli.common import JsonOption, create_app, open_detector, parse_size, print_stderr
from tassel_edge.detector_config import DetectorConfig
from tassel_edge.errors import SettingError
from tassel_edge.system import get_available_cpu_count


def run_bench_command(
    model_argument: Annotated[
        str | None, Argument(metavar="[MODEL]", help="Equivalent to --model.")
    ] = None,
    image: Annotated[
        Path | None, Option(help="The image file to detect in. Default: a rendered field.")
    ] = None,
    size: Annotated[
        str, Option(help="The size of the rendered field in pixels (height x width).")
    ] = "640x640",
    runs: Annotated[int, Option(min=1, help="The number of timed runs.")] = 100,
    warm_up: Annotated[int, Option(min=0, help="The number of untimed warm-up runs.")] = 10,
    list_backends: Annotated[
        bool,
        Option(
            "--list-backends", help="Test every backend, and print the error of any that fails."
        ),
    ] = False,
    as_json: JsonOption = False,
    *,
    detector_config: DetectorConfig,
) -> None:
    """Benchmark detection from image file to boxes: FPS, and latency percentiles per stage."""
    config = _apply_model_argument(detector_config, model_argument)
    if list_backends:
        _print_backend_errors(check_backends(config.model), as_json=as_json)
        return

    size_hw = parse_size(size)
    with open_detector(config) as detector, tempfile.TemporaryDirectory() as temporary_directory:
        image_path = image or Path(temporary_directory, "field.jpg")
        if image is None:
            save_rendered_field(image_path, size_hw, config.tassel_px or detector.info.object_px)
        timing = benchmark_detector(detector, image_path, runs, warm_up)
        setup = {
            "model": detector.model_path.name,
            "trained": detector.info.trained,
            "backend": detector.backend,
            "precision": detector.precision,
            "threads": config.threads or get_available_cpu_count(),
            "source": str(image or "a rendered field"),
        }
        model_path = detector.model_path
        cuda_library = ENGINE_BACKENDS.get(detector.backend)
    # The sweep loads the engine again, so the detector must have freed its GPU memory.
    batch_timings = []
    if cuda_library is not None:
        batch_timings = sweep_batch_sizes(model_path, size_hw, runs, warm_up, cuda_library)

    if timing.power_fault:
        print_stderr(f"warning: {timing.power_fault}")
    if as_json:
        batches = [asdict(batch_timing) for batch_timing in batch_timings]
        print(json.dumps(setup | asdict(timing) | {"batches": batches}))
        return
    _print_header(setup, timing)
    _print_timing(timing)
    if batch_timings:
        _print_batch_timings(batch_timings)


def _apply_model_argument(config: DetectorConfig, model_argument: str | None) -> DetectorConfig:
    if not model_argument:
        return config
    if config.model:
        raise SettingError(
            f"model ({config.model}) and the MODEL argument ({model_argument}) are mutually "
            "exclusive.",
            parameters=["model"],
        )
    return replace(config, model=model_argument)


def _print_backend_errors(errors: dict[str, str | None], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(errors))
        return
    for backend, error in errors.items():
        status = f"no: {error}" if error else "works"
        print(f"{backend:<21} {status}")


def _print_header(setup: dict[str, object], timing: DetectorTiming) -> None:
    height, width = timing.size_hw
    print("{model} on {backend} ({precision}, {threads} threads)".format_map(setup))
    print(f"{setup['source']}: {width}x{height}, {timing.count} boxes, {timing.runs} runs\n")


def _print_timing(timing: DetectorTiming) -> None:
    print(f"{'ms':<14}", *(f"{column:>8}" for column in ("mean", "p50", "p90", "p99")))
    for stage, latency in (timing.stages | {"total": timing.total}).items():
        print(f"{stage:<14}", *(f"{value:8.2f}" for value in astuple(latency)))
    print(f"\n{timing.fps:.1f} FPS with detect(); {timing.stream_fps:.1f} FPS with stream().")
    if timing.power_mode:
        print(f"Power mode {timing.power_mode}.")
    if timing.power:
        print(
            f"{timing.joules_per_frame:.3f} J per streamed frame: {timing.power.watts:.1f} W on "
            f"{' + '.join(timing.power.rails)}."
        )


def _print_batch_timings(timings: list[BatchTiming]) -> None:
    height, width = timings[0].size_hw
    print(f"\nEngine inference only, at {width}x{height}. Latencies are medians.")
    print("batch  engine ms (CUDA events)  with copies ms  images/s")
    for timing in timings:
        print(
            f"{timing.batch:5}  {timing.engine.p50_ms:23.2f}  "
            f"{timing.with_copies.p50_ms:14.2f}  {timing.images_per_s:8.0f}"
        )


app = create_app(run_bench_command, example="tassel-bench swift --image DJI_0042.JPG --runs 30")
