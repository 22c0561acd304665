"""The tassel-edge jobs of each comparison. `job_launcher` runs each in a separate process."""

import itertools
import tempfile
import time
from pathlib import Path

import cv2

from job_timing import dispatch_job, measure_mean_interval_ms, measure_median_latency_ms
from tassel_edge import Detector
from tassel_edge.batch_detection import detect_files

_TRAINING_WARMUP_STEPS = 5


def cycle_images(paths, count):
    return itertools.islice(itertools.cycle(map(cv2.imread, paths)), count)


def time_detect(paths, detector_options, run_count):
    """Return the median latency of `Detector.detect` on decoded images, in ms."""
    images = cycle_images(paths, run_count)
    with Detector(**detector_options) as detector:
        return measure_median_latency_ms(detector.detect, images, warmup_count=10)


def time_stream(paths, detector_options, run_count):
    """Return the mean interval between the results of `Detector.stream`, in ms."""
    images = cycle_images(paths, run_count)
    with Detector(**detector_options) as detector:
        return measure_mean_interval_ms(detector.stream(images), warmup_count=20)


def time_detect_files(source, detector_options, warmup_count):
    """Return the mean time per image or video frame of `source`, including decoding, in ms."""
    with Detector(**detector_options) as detector:
        counts = (len(result.detections) for result in detect_files(detector, [Path(source)]))
        return measure_mean_interval_ms(counts, warmup_count)


def time_video_decoding(video_path):
    """Return the mean decoding time per frame, without conversion to BGR, in ms."""
    from tassel_edge.media.video import read_frames

    return measure_mean_interval_ms(read_frames(Path(video_path)), warmup_count=20)


def time_training(data, crop_px, batch_size, step_count):
    """Return the training time per crop, including augmentation, in ms."""
    from tassel_export.training.config import TrainingConfig
    from tassel_export.training.trainer import train_model

    timestamps_s = []

    def record_step(progress):
        timestamps_s.append(time.perf_counter())
        if len(timestamps_s) == step_count:
            raise StopIteration

    config = TrainingConfig.from_preset("yolov8n", crop_px=crop_px, batch=batch_size)
    with tempfile.TemporaryDirectory() as output_directory:
        try:
            train_model(Path(data), Path(output_directory), config, on_progress=record_step)
        except StopIteration:
            elapsed_s = timestamps_s[-1] - timestamps_s[_TRAINING_WARMUP_STEPS - 1]
            return 1000 * elapsed_s / (step_count - _TRAINING_WARMUP_STEPS) / batch_size


if __name__ == "__main__":
    dispatch_job(time_detect, time_stream, time_detect_files, time_video_decoding, time_training)
