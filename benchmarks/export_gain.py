"""Measure the speedup of tassel-export's models over a plain `torch.onnx.export`, per backend.

    .venv/bin/python benchmarks/export_gain.py ralsd-yolo IMAGE...

Single tiles are timed in interleaved rounds. The comparison favors the baseline: it has a static
shape and a preprocessed float input, and omits the box decoding that tassel-export includes.
"""

import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from tassel_edge import Detector
from tassel_edge.backends.registry import CPU_BACKENDS, open_backend
from tassel_edge.datasets.render import render_field
from tassel_edge.inference.predictor import NativePredictor
from tassel_edge.media.image_reader import open_image
from tassel_edge.model_metadata import read_model_info
from tassel_export.checkpoint import Checkpoint
from tassel_export.exporter import export_checkpoint
from tassel_export.models.base import to_network_input
from tassel_export.torch_backend import create_reference_inference

ROUND_COUNT = 20
BATCHES_PER_ROUND = 16


def measure_median_times_ms(workloads):
    """Return the median time per batch of each (backend, batch) in the dict `workloads`."""
    times_ms = {key: [] for key in workloads}
    for _ in range(ROUND_COUNT):
        for key, (backend, batch) in workloads.items():
            start_s = time.perf_counter()
            backend.submit(batch)
            for _ in range(BATCHES_PER_ROUND - 1):  # two batches are in flight, as in the runtime
                backend.submit(batch)
                backend.collect()
            backend.collect()
            times_ms[key].append(1000 * (time.perf_counter() - start_s) / BATCHES_PER_ROUND)
    return {key: statistics.median(values) for key, values in times_ms.items()}


def count_with_pytorch(checkpoint, image_paths):
    predictor = NativePredictor(create_reference_inference(checkpoint))
    threshold = checkpoint.info.threshold
    return sum(len(predictor.begin(open_image(path), threshold)()) for path in image_paths)


def main(checkpoint_name, image_paths, output_directory):
    checkpoint = Checkpoint.load(checkpoint_name)
    tile_px = checkpoint.info.window_px or 640
    field = render_field(size_hw=(tile_px, tile_px), tassel_px=checkpoint.info.object_px)
    batch_bgr = field.image_bgr[None]
    float_batch = to_network_input(torch.from_numpy(batch_bgr)).contiguous()
    baseline_path = output_directory / "baseline.onnx"
    torch.onnx.export(
        checkpoint.network,
        (float_batch,),
        baseline_path,
        input_names=["images"],
        external_data=False,
        verbose=False,
    )
    export = export_checkpoint(checkpoint_name, output_directory, int8=True)
    model_paths = [path for path in export.parity_reports if "tensorrt" not in path.name]
    # The baseline's outputs are not decoded, so its metadata declares no output strides.
    baseline_info = replace(checkpoint.info, strides=())

    expected_count = count_with_pytorch(checkpoint, image_paths)
    print(f"{tile_px} px tile; PyTorch count {expected_count}")
    for backend_name in CPU_BACKENDS:
        baseline_backend = open_backend(backend_name, baseline_path, baseline_info)
        workloads = {baseline_path: (baseline_backend, float_batch.numpy())}
        for path in model_paths:
            workloads[path] = (open_backend(backend_name, path, read_model_info(path)), batch_bgr)
        times_ms = measure_median_times_ms(workloads)
        print(f"{backend_name}: baseline {times_ms[baseline_path]:.2f} ms")
        for path in model_paths:
            with Detector(path, backend=backend_name) as detector:
                count = sum(map(len, detector.stream(image_paths)))
            speedup = times_ms[baseline_path] / times_ms[path]
            print(
                f"  {path.name}: {times_ms[path]:.2f} ms, {speedup:.2f}x; "
                f"count {count / expected_count - 1:+.1%}"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(sys.argv[1], [Path(argument) for argument in sys.argv[2:]], Path(temporary_directory))
