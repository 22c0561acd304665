"""Compare the speed of tassel-edge with the fastest peer model. Run this on an idle machine.

usage: speed.py DATA [ROUNDS [BENCHMARK...]]

BENCHMARK is frame, directory, video, startup, onnx or training. The fastest peer variant is
selected first. The implementations then run in interleaved rounds, one process at a time.
"""

import itertools
import re
import statistics
import sys
import time
from functools import cache, cached_property, partial
from pathlib import Path

import input_media
from job_launcher import (
    PEERS_DIRECTORY,
    export_peer_model,
    get_peer_data_yaml,
    run_command,
    run_peer_job,
    run_tassel_edge_job,
)

# Architecture, runtime, and whether the model is INT8.
PEER_VARIANTS = list(
    itertools.product(("yolov8n", "yolo11n", "yolo26n"), ("openvino", "onnx"), (True, False))
)
# SAHI slice sizes. The first and the last tile a 12 MP image with little excess overlap.
SLICE_SIZES_HW = [(544, 544), (640, 640), (768, 1024)]
WORKING_TASSEL_PX = 31
SCALE_FACTOR = WORKING_TASSEL_PX / input_media.TASSEL_PX


def time_tassel_edge(job_name, *arguments):
    return run_tassel_edge_job(job_name, *arguments)["result"]


def time_peer(job_name, *arguments):
    return run_peer_job(job_name, *arguments)["result"]


def time_command_s(*command):
    start_s = time.perf_counter()
    run_command(*command)
    return time.perf_counter() - start_s


class SpeedBenchmark:
    """The inputs that the comparisons share. Each `compare_` method prints rows of the table."""

    def __init__(self, data_directory, round_count):
        self.data_directory = data_directory
        self.round_count = round_count
        photo_paths = sorted(data_directory.glob("uav-tassels/photos/*"))
        directory = input_media.MEDIA_DIRECTORY
        self.frame_paths = input_media.write_frames(photo_paths, directory)
        self.photo_directory = input_media.write_photo_copies(photo_paths, directory / "photos", 48)
        self.video_path = input_media.write_panning_video(photo_paths[0], directory / "flight.mp4")

    def run_interleaved(self, **jobs):
        """Run each job once per round, and return the list of results by job name."""
        results = {name: [] for name in jobs}
        for _ in range(self.round_count):
            for name, job in jobs.items():
                results[name].append(job())
        return results

    @cached_property
    def fastest_peer_variant(self):
        model_paths = [export_peer_model(*variant, (640, 640)) for variant in PEER_VARIANTS]
        results = time_peer("time_predict", self.frame_paths, model_paths, 25)
        latencies_ms = dict(zip(PEER_VARIANTS, results, strict=True))
        for variant, latency_ms in latencies_ms.items():
            print(*variant, f"{latency_ms:.1f} ms", file=sys.stderr)
        return min(latencies_ms, key=latencies_ms.get)

    def time_peer_frames(self, model_path, run_count):
        return time_peer("time_predict", self.frame_paths, [model_path], run_count)[0]

    def compare_frame_latency(self):
        model_path = export_peer_model(*self.fastest_peer_variant, (640, 640))
        fixed_scale = {"tassel_px": WORKING_TASSEL_PX}
        time_detect = partial(time_tassel_edge, "time_detect", self.frame_paths)
        time_stream = partial(time_tassel_edge, "time_stream", self.frame_paths)
        results = self.run_interleaved(
            peer=lambda: self.time_peer_frames(model_path, 150),
            fixed_scale=lambda: time_detect(fixed_scale, 1000),
            automatic_scale=lambda: time_detect({}, 1000),
            onnxruntime=lambda: time_detect(fixed_scale | {"backend": "onnxruntime"}, 1000),
            streamed_fixed_scale=lambda: time_stream(fixed_scale, 1000),
            streamed_automatic_scale=lambda: time_stream({}, 1000),
        )
        print_rows("640x640 frame, ms", results)

    def compare_directory_throughput(self):
        @cache
        def export_slice_model(slice_hw):
            return export_peer_model(*self.fastest_peer_variant, slice_hw)

        def run_sahi(slice_hw, photo_count):
            arguments = (export_slice_model(slice_hw), slice_hw, SCALE_FACTOR, photo_count)
            return run_peer_job("time_sliced_prediction", self.photo_directory, *arguments)

        def run_detect_files(options):
            return run_tassel_edge_job("time_detect_files", self.photo_directory, options, 9)

        times_ms = {size_hw: round(run_sahi(size_hw, 5)["result"]) for size_hw in SLICE_SIZES_HW}
        print("SAHI ms per photo, by slice size:", times_ms, file=sys.stderr)
        fixed_scale = {"tassel_px": input_media.TASSEL_PX}
        results = self.run_interleaved(
            peer=lambda: run_sahi(min(times_ms, key=times_ms.get), 11),
            fixed_scale=lambda: run_detect_files(fixed_scale),
            automatic_scale=lambda: run_detect_files({}),
            onnxruntime=lambda: run_detect_files(fixed_scale | {"backend": "onnxruntime"}),
        )
        titles = {"result": "12 MP photo in a directory, ms", "peak_mb": "Peak memory, MB"}
        for key, title in titles.items():
            print_rows(title, {name: [run[key] for run in runs] for name, runs in results.items()})

    def compare_video_throughput(self):
        model_path = export_peer_model(*self.fastest_peer_variant, (544, 960))
        time_detect_files = partial(time_tassel_edge, "time_detect_files", self.video_path)
        results = self.run_interleaved(
            peer=lambda: time_peer("time_video", self.video_path, model_path),
            decoding_only=lambda: time_tassel_edge("time_video_decoding", self.video_path),
            fixed_scale=lambda: time_detect_files({"tassel_px": input_media.TASSEL_PX}, 20),
            automatic_scale=lambda: time_detect_files({}, 20),
        )
        print_rows("1080p H.264 frame, ms", results)

    def compare_startup_time(self):
        frame_path = self.frame_paths[0]

        def build_yolo_command(variant):
            model_path = export_peer_model(*variant, (640, 640))
            options = [f"model={model_path}", f"source={frame_path}", "save=False"]
            return [PEERS_DIRECTORY / "venv/bin/yolo", "detect", "predict", *options]

        detect_command = [Path(sys.executable).with_name("tassel-detect"), frame_path]
        peer_commands = [
            build_yolo_command(self.fastest_peer_variant),
            build_yolo_command(("yolov8n", "onnx", False)),  # requires no model compilation
        ]
        results = self.run_interleaved(
            peer=lambda: min(time_command_s(*command) for command in peer_commands),
            automatic_scale=lambda: time_command_s(*detect_command),
            onnxruntime=lambda: time_command_s(*detect_command, "--backend", "onnxruntime"),
        )
        print_rows("Process start to first result, s", results)

    def compare_ultralytics_onnx_latency(self):
        model_path = export_peer_model("yolov8n", "onnx", False, (640, 640))
        time_detect = partial(time_tassel_edge, "time_detect", self.frame_paths)
        results = self.run_interleaved(
            peer=lambda: self.time_peer_frames(model_path, 40),
            openvino=lambda: time_detect({"model": model_path}, 45),
            onnxruntime=lambda: time_detect({"model": model_path, "backend": "onnxruntime"}, 45),
        )
        print_rows("YOLOv8n ONNX file, ms", results)

    def compare_training_throughput(self):
        dataset_directory = self.data_directory / "uav-tassels"
        results = self.run_interleaved(
            peer=lambda: time_peer("time_training", get_peer_data_yaml("uav-tassels"), 256, 8, 30),
            tassel_edge=lambda: time_tassel_edge("time_training", dataset_directory, 256, 8, 30),
        )
        print_rows("Training YOLOv8n, ms per crop", results)


BENCHMARKS = {
    "frame": SpeedBenchmark.compare_frame_latency,
    "directory": SpeedBenchmark.compare_directory_throughput,
    "video": SpeedBenchmark.compare_video_throughput,
    "startup": SpeedBenchmark.compare_startup_time,
    "onnx": SpeedBenchmark.compare_ultralytics_onnx_latency,
    "training": SpeedBenchmark.compare_training_throughput,
}


def print_rows(title, results):
    peer_median = statistics.median(results["peer"])
    for name, values in results.items():
        median = statistics.median(values)
        value_range = f"{min(values):.3g} to {max(values):.3g}"
        print(
            f"| {title} | {name} | {median:.3g} ({value_range}) | {peer_median / median:.2f}x |",
            flush=True,
        )


def main(data, round_count=5, *benchmark_names):
    benchmark = SpeedBenchmark(Path(data).resolve(), int(round_count))
    print(re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1], end="\n\n")
    print("| Benchmark | Implementation | Median (range) | Peer / this |\n|---|---|---|---|")
    for name in benchmark_names or BENCHMARKS:
        BENCHMARKS[name](benchmark)


if __name__ == "__main__":
    main(*sys.argv[1:])
