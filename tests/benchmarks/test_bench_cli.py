"""The `tassel-bench` command."""

import json

import pytest

from fakes.gpu import INFERENCE_MS
from support import run_cli
from tassel_bench.cli import app
from tassel_engines.builder import build_engine
from tassel_engines.optimization_profile import ShapeOptions

SHORT_RUN_ARGUMENTS = "--runs", 2, "--warm-up", 1, "--size", 192, "--tassel-px", 31


def test_stage_latencies_sum_to_at_most_total(backend):
    arguments = "swift-fp16", "--backend", backend, "--runs", 2, "--warm-up", 1

    report = json.loads(run_cli(app, *arguments, "--size", "480x640", "--json").stdout)

    assert (report["backend"], report["precision"]) == (backend, "fp32")
    assert report["size_hw"] == [480, 640]
    assert report["count"] > 20
    means_ms = [latency["mean_ms"] for latency in report["stages"].values()]
    assert len(means_ms) == 7
    assert 0 <= min(means_ms) < sum(means_ms) <= report["total"]["mean_ms"]
    assert "FPS" in run_cli(app, *arguments, "--size", 128).stdout


def test_engine_report_has_cuda_event_times_and_released_json_keys(fake_gpu):
    build_engine(shapes=ShapeOptions(max_size_hw=(256, 256), max_batch=3))

    report = json.loads(run_cli(app, *SHORT_RUN_ARGUMENTS, "--json").stdout)

    assert report["backend"] == "tensorrt"
    medians_ms = [(timing["batch"], timing["engine"]["p50_ms"]) for timing in report["batches"]]
    assert medians_ms == [(batch_size, INFERENCE_MS) for batch_size in (1, 2, 3)]
    assert " ".join(report) == (
        "model trained backend precision threads source size_hw count runs fps stream_fps total "
        "stages power_mode power power_fault joules_per_frame batches"
    )
    assert " ".join(report["total"]) == "mean_ms p50_ms p90_ms p99_ms"
    assert " ".join(report["batches"][0]) == "batch size_hw engine with_copies images_per_s"
    assert "CUDA events" in run_cli(app, *SHORT_RUN_ARGUMENTS).stdout


def test_list_backends_reports_error_of_each_unavailable_backend():
    errors = json.loads(run_cli(app, "--list-backends", "--json").stdout)

    assert errors["onnxruntime"] is None
    assert {"tensorrt", "tensorrt-pycuda", "onnxruntime-cuda", "onnxruntime-tensorrt"} < set(errors)
    assert all(error is None or "NVIDIA" in error or "`" in error for error in errors.values())


@pytest.mark.parametrize(
    "arguments",
    [("--size", 99999), ("--tassel-px", 3), ("--tassel-px", 1e9), ("swift", "--model", "swift")],
)
def test_invalid_option_prints_one_line_usage_error(arguments):
    result = run_cli(app, *arguments)

    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
