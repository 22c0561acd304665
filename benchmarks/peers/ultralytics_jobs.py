"""The Ultralytics and SAHI jobs of each comparison. They run in the peers' virtual environment."""

import itertools
import os
import shutil
import tempfile
import time
from pathlib import Path

import cv2
import torch
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel

from job_timing import dispatch_job, measure_mean_interval_ms, measure_median_latency_ms

PREDICT_OPTIONS = {"verbose": False, "max_det": 10_000, "device": "cpu"}
SLICE_OVERLAP_PX = 64  # one tassel
TRAINING_WARMUP_STEPS = 5


def export_model(weights, runtime, int8, size_hw, data_yaml, output_directory):
    """Return the path of a cached export. `weights` is a file, or an untrained architecture."""
    precision = "int8" if int8 else "fp32"
    name = f"{Path(weights).stem}-{runtime}-{precision}-{size_hw[0]}x{size_hw[1]}"
    directory = Path(output_directory, name)
    cached_paths = list(directory.glob("*_openvino_model"))
    cached_paths += sorted(directory.glob("*.onnx"), reverse=True)
    if cached_paths:
        return str(cached_paths[0])
    directory.mkdir(parents=True, exist_ok=True)
    checkpoint_path = directory / "model.pt"
    if Path(weights).is_file():
        shutil.copy(weights, checkpoint_path)
    else:
        model = YOLO(f"{weights}.yaml")
        model.model = DetectionModel(f"{weights}.yaml", nc=1, verbose=False)
        model.model.args = model.overrides
        model.save(checkpoint_path)
    options = {"format": runtime, "imgsz": size_hw}
    if int8:
        options |= {"quantize": 8, "data": data_yaml, "split": "train", "fraction": 0.1}
    return str(YOLO(checkpoint_path).export(**options))


def time_predict(image_paths, model_paths, run_count):
    """Return each model's median latency on decoded images, in ms."""
    images = list(itertools.islice(itertools.cycle(map(cv2.imread, image_paths)), run_count))

    def time_model(model):
        return measure_median_latency_ms(
            lambda image: model.predict(image, **PREDICT_OPTIONS), images, warmup_count=5
        )

    return [time_model(YOLO(model_path, task="detect")) for model_path in model_paths]


def time_sliced_prediction(photo_directory, model_path, input_hw, scale_factor, photo_count):
    """Return SAHI's mean time per photo, in ms. `scale_factor` resizes a slice to `input_hw`."""
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    detector = AutoDetectionModel.from_pretrained(
        "ultralytics", model_path=model_path, task="detect", confidence_threshold=0.25, device="cpu"
    )
    detector.model.overrides |= PREDICT_OPTIONS
    slice_height, slice_width = (round(side_px / scale_factor) for side_px in input_hw)
    results = (
        get_sliced_prediction(
            str(path),
            detector,
            slice_height,
            slice_width,
            overlap_height_ratio=SLICE_OVERLAP_PX / slice_height,
            overlap_width_ratio=SLICE_OVERLAP_PX / slice_width,
            perform_standard_pred=False,
            verbose=0,
        )
        for path in sorted(Path(photo_directory).iterdir())[:photo_count]
    )
    return measure_mean_interval_ms(results, warmup_count=1)


def time_video(video_path, model_path):
    """Return the mean time per video frame, including decoding, in ms."""
    results = YOLO(model_path, task="detect").predict(video_path, stream=True, **PREDICT_OPTIONS)
    return measure_mean_interval_ms(results, warmup_count=20)


def time_training(data_yaml, crop_px, batch_size, step_count):
    """Return the training time per crop, including augmentation but not validation, in ms."""
    model = YOLO("yolov8n.yaml")
    step_times_s = []
    step_start_s = None

    def start_epoch(trainer):
        nonlocal step_start_s
        # By default, Ultralytics leaves one core idle.
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        step_start_s = time.perf_counter()

    def record_step(trainer):
        nonlocal step_start_s
        step_times_s.append(time.perf_counter() - step_start_s)
        step_start_s = time.perf_counter()
        if len(step_times_s) == step_count:
            raise StopIteration

    model.add_callback("on_train_epoch_start", start_epoch)
    model.add_callback("on_train_batch_end", record_step)
    with tempfile.TemporaryDirectory() as output_directory:
        try:
            model.train(
                data=data_yaml,
                imgsz=crop_px,
                batch=batch_size,
                project=output_directory,
                device="cpu",
                cache="ram",
                val=False,
                plots=False,
                save=False,
            )
        except StopIteration:
            elapsed_s = sum(step_times_s[TRAINING_WARMUP_STEPS:])
            return 1000 * elapsed_s / (step_count - TRAINING_WARMUP_STEPS) / batch_size


def predict_boxes(image_paths, weights_path, size_px):
    """Return each image's rows of left, top, right, bottom and score."""
    # Ultralytics' default NMS IoU of 0.7 gives a much larger count error.
    model = YOLO(weights_path)
    results = model.predict(image_paths, imgsz=size_px, conf=0.01, iou=0.5, **PREDICT_OPTIONS)
    return [result.boxes.data[:, :5].tolist() for result in results]


if __name__ == "__main__":
    dispatch_job(
        export_model, time_predict, time_sliced_prediction, time_video, time_training, predict_boxes
    )
