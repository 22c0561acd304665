"""Build FP16 and INT8 engines for this GPU, check their parity, time them and write a report.

usage: gpu_check.py OUTPUT_DIRECTORY [RUN_COUNT]    (or `make gpu-check`)
"""

import sys
from pathlib import Path

from tassel_bench.backend_check import check_backends
from tassel_bench.batch_sweep import sweep_batch_sizes
from tassel_bench.timing import benchmark_detector, save_rendered_field
from tassel_edge import Detector, TasselError
from tassel_edge.io.files import write_atomically
from tassel_engines.builder import build_engine
from tassel_engines.optimization_profile import ShapeOptions

FRAME_HW = 640, 640
TASSEL_PX = 31
WARM_UP_COUNT = 10
SHAPES = ShapeOptions(max_batch=8, max_size_hw=(1024, 1024))
TABLE_HEADER = """\
| Model | Boxes, GPU | Boxes, CPU | Engine ms | With copies ms | Best images/s | File to boxes ms \
| Streamed FPS | J per frame | Power mode |
|---|---|---|---|---|---|---|---|---|---|"""


def benchmark_engine(build, frame_path, run_count):
    """Time the engine of the `BuildResult` `build`, and return its Markdown table row."""
    with Detector(build.path, tassel_px=TASSEL_PX) as detector:
        timing = benchmark_detector(detector, frame_path, run_count, WARM_UP_COUNT)
    batch_timings = sweep_batch_sizes(build.path, FRAME_HW, run_count, WARM_UP_COUNT)
    single_image = batch_timings[0]
    fastest = max(batch_timings, key=lambda batch_timing: batch_timing.images_per_s)
    cells = [
        build.source_path.name,
        build.parity.count,
        build.parity.reference_count,
        f"{single_image.engine.p50_ms:.2f}",
        f"{single_image.with_copies.p50_ms:.2f}",
        f"{fastest.images_per_s:.0f} at batch {fastest.batch}",
        f"{timing.total.p50_ms:.2f}",
        f"{timing.stream_fps:.0f}",
        f"{timing.joules_per_frame:.3f}" if timing.joules_per_frame else "no sensor",
        timing.power_mode or "",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def format_backend_statuses(engine_path):
    errors = check_backends(engine_path=engine_path if engine_path.exists() else None)
    return [f"- {backend}: {error or 'works'}" for backend, error in errors.items()]


def main(output_directory, run_count=200):
    frame_path = Path(output_directory, "frame.jpg")
    save_rendered_field(frame_path, FRAME_HW, TASSEL_PX)
    rows = []
    failures = []
    for model in ("swift-fp16", "swift-int8"):
        engine_path = Path(output_directory, f"{model}.engine")
        try:
            build = build_engine(model, "native", engine_path, shapes=SHAPES)
            rows.append(benchmark_engine(build, frame_path, int(run_count)))
        except TasselError as error:
            failures.append(f"- {model} failed: {error}")

    lines = []
    if rows:
        caption = (
            f"{build.gpu}, {build.library}. Medians of {run_count} runs on a rendered "
            f"{FRAME_HW[1]}x{FRAME_HW[0]} frame."
        )
        lines += [caption, "", TABLE_HEADER, *rows, ""]
    if failures:
        lines += [*failures, ""]
    lines += format_backend_statuses(Path(output_directory, "swift-fp16.engine"))
    report = "\n".join(lines) + "\n"
    with write_atomically(Path(output_directory, "gpu-check.md")) as temporary_path:
        temporary_path.write_text(report)
    print(report)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
