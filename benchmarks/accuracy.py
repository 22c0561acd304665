"""Compare the accuracy of tassel-edge and YOLOv8n on val splits, with paired bootstrap intervals.

usage: accuracy.py DATA WHEAT_MODEL [PLOT]

PLOT is the output path of a plot of AP50 against frame rate.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import input_media
from job_launcher import export_peer_model, get_peer_weights_path, run_peer_job, run_tassel_edge_job
from tassel_edge import Detector
from tassel_edge.datasets.labels import read_dataset
from tassel_edge.detections import Boxes
from tassel_edge.evaluation.evaluator import evaluate_detector
from tassel_edge.evaluation.metrics import (
    ImageEvaluation,
    compute_metrics,
    compute_unbiased_threshold,
    count_per_image,
)
from tassel_edge.inference.nms import compute_iou

RESAMPLE_COUNT = 2000


class ModelEvaluation(NamedTuple):
    """A model's predictions on each image of a dataset, and its score threshold."""

    images: list[ImageEvaluation]
    threshold: float

    @property
    def metrics(self):
        return compute_metrics(self.images, self.threshold)


def evaluate_tassel_edge(dataset, model=None, tassel_px=None):
    with Detector(model, tassel_px=tassel_px) as detector:
        return ModelEvaluation(
            evaluate_detector(detector, dataset).image_evaluations, detector.threshold
        )


def evaluate_peer(dataset_name, dataset, reference, size_px):
    """Evaluate YOLOv8n on the labels of `reference`, at its unbiased threshold on `dataset`."""
    paths = [image.path for image in dataset.images]
    job = run_peer_job("predict_boxes", paths, get_peer_weights_path(dataset_name), size_px)
    images = []
    for image, predictions in zip(reference.images, job["result"], strict=True):
        rows = np.float32(predictions).reshape(-1, 5)
        boxes = Boxes(rows[:, :4], rows[:, 4], np.zeros(len(rows), np.int32))
        images.append(ImageEvaluation(image.true_boxes_px, image.true_class_ids, boxes))
    return ModelEvaluation(images, compute_unbiased_threshold(images))


def match_predictions(image):
    """Return whether each prediction, in descending score order, is a true positive at IoU 0.5."""
    ious = compute_iou(image.predictions.ltrb[:, None], image.true_boxes_px)
    is_true_positive = []
    for row in ious:
        is_match = row.max(initial=0) >= 0.5
        if is_match:
            ious[:, row.argmax()] = 0
        is_true_positive.append(is_match)
    return is_true_positive


def sample_bootstrap_weights(image_count):
    """Return the (RESAMPLE_COUNT, image_count) multiplicity of each image in each resample."""
    probabilities = [1 / image_count] * image_count
    return np.random.default_rng(0).multinomial(image_count, probabilities, RESAMPLE_COUNT)


def compute_bootstrap_metrics(evaluation, bootstrap_weights):
    """Return the AP50 and the count MAE of each resample. Boxes are matched once, for speed."""
    images = evaluation.images
    true_counts, predicted_counts = count_per_image(images, evaluation.threshold)
    scores = [image.predictions.scores for image in images]
    order = np.argsort(-np.concatenate(scores), kind="stable")
    is_true_positive = np.concatenate([match_predictions(image) for image in images])[order]
    image_indices = np.arange(len(images)).repeat(list(map(len, scores)))[order]

    def compute_ap50(image_weights):
        prediction_counts = image_weights[image_indices].cumsum()
        true_positive_counts = (image_weights[image_indices] * is_true_positive).cumsum()
        precisions = true_positive_counts / prediction_counts.clip(min=1)
        envelope = np.maximum.accumulate(precisions[::-1])[::-1]
        recalls = true_positive_counts / (image_weights @ true_counts)
        return np.append(envelope, 0)[recalls.searchsorted(np.linspace(0, 1, 101))].mean()

    assert abs(compute_ap50(np.ones(len(images))) - evaluation.metrics.ap50) < 1e-3
    ap50s = np.array([compute_ap50(image_weights) for image_weights in bootstrap_weights])
    count_maes = bootstrap_weights @ abs(predicted_counts - true_counts) / len(images)
    return ap50s, count_maes


def print_comparison(dataset_name, dataset, model, peer_size_px):
    evaluation = evaluate_tassel_edge(dataset, model)
    peer_evaluation = evaluate_peer(dataset_name, dataset, evaluation, peer_size_px)
    weights = sample_bootstrap_weights(len(dataset.images))
    ap50s, maes = compute_bootstrap_metrics(evaluation, weights)
    peer_ap50s, peer_maes = compute_bootstrap_metrics(peer_evaluation, weights)
    ap50_low, ap50_high = np.percentile(ap50s - peer_ap50s, [2.5, 97.5])
    mae_low, mae_high = np.percentile(maes / peer_maes, [2.5, 97.5])
    metrics = evaluation.metrics
    peer_metrics = peer_evaluation.metrics
    print(
        f"| {dataset_name} | {metrics.ap50:.3f} | {peer_metrics.ap50:.3f} "
        f"| {metrics.ap50 - peer_metrics.ap50:+.3f} ({ap50_low:+.3f} to {ap50_high:+.3f}) "
        f"| {metrics.count_mae:.2f} | {peer_metrics.count_mae:.2f} "
        f"| {metrics.count_mae / peer_metrics.count_mae:.2f} ({mae_low:.2f} to {mae_high:.2f}) |"
    )


def measure_speed_accuracy_curves(data_directory, dataset):
    """Return each model's (FPS, AP50, frame size) for the same ground area at three frame sizes.

    YOLOv8n's AP50 is measured in PyTorch, and its speed in INT8 on OpenVINO.
    """
    photo_paths = sorted(data_directory.glob("uav-tassels/photos/*"))
    swift_points = []
    peer_points = []
    for side_px in (640, 480, 320):
        frame_paths = input_media.write_frames(photo_paths, input_media.MEDIA_DIRECTORY, side_px)
        evaluation = evaluate_tassel_edge(dataset, tassel_px=input_media.TASSEL_PX * 640 / side_px)
        peer_evaluation = evaluate_peer("uav-tassels", dataset, evaluation, 256 * side_px // 640)
        model_path = export_peer_model("yolov8n", "openvino", True, (side_px, side_px))
        job = run_tassel_edge_job("time_detect", frame_paths, {"tassel_px": 31}, 1000)
        peer_job = run_peer_job("time_predict", frame_paths, [model_path], 150)
        swift_points.append((1000 / job["result"], evaluation.metrics.ap50, side_px))
        peer_points.append((1000 / peer_job["result"][0], peer_evaluation.metrics.ap50, side_px))
    return {"Swift, INT8": swift_points, "YOLOv8n": peer_points}


def plot_speed_accuracy_curves(curves, path):
    axes = Figure((6, 3.4), layout="constrained").subplots()
    for name, points in curves.items():
        print(name, [(round(fps), round(ap50, 3), side_px) for fps, ap50, side_px in points])
        axes.plot(*np.transpose(points)[:2], "o-", label=name)
        for fps, ap50, side_px in points:
            axes.annotate(f"{side_px} px", (fps, ap50), (4, 4), textcoords="offset points")
    axes.set(xscale="log", xlabel="Frames per second, array to boxes", ylabel="AP50 on val")
    axes.set_xticks([100, 200, 500, 1000, 2000], ["100", "200", "500", "1,000", "2,000"])
    axes.minorticks_off()
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    axes.figure.savefig(path, dpi=110)


def main(data, wheat_model, plot_path=None):
    data_directory = Path(data).resolve()
    tassel_dataset = read_dataset(data_directory / "uav-tassels", "val")
    wheat_dataset = read_dataset(data_directory / "wheat-heads", "val")
    print("| Val | AP50 | Peer AP50 | Difference (95% CI) | MAE | Peer MAE | Ratio (95% CI) |")
    print("|---|---|---|---|---|---|---|")
    print_comparison("uav-tassels", tassel_dataset, None, 256)
    print_comparison("wheat-heads", wheat_dataset, wheat_model, 384)
    if plot_path:
        curves = measure_speed_accuracy_curves(data_directory, tassel_dataset)
        plot_speed_accuracy_curves(curves, plot_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
