"""Compare fine-tuning the bundled Swift with training from scratch, on 20 images of wheat heads.

Also measure how well the uncertainty ranking of pseudo-labels selects the images with most errors.

usage: OMP_NUM_THREADS=1 taskset -c 1 fine_tuning.py DATA OUTPUT_DIRECTORY [MINUTES]
"""

import random
import shutil
import sys
import time
from pathlib import Path

import numpy as np

from accuracy import (
    RESAMPLE_COUNT,
    ModelEvaluation,
    compute_bootstrap_metrics,
    sample_bootstrap_weights,
)
from tassel_edge import Detector
from tassel_edge.datasets.labels import read_dataset
from tassel_edge.datasets.pseudo_labels import write_pseudo_labels
from tassel_edge.evaluation.evaluator import evaluate_detector
from tassel_edge.evaluation.metrics import compute_metrics
from tassel_edge.io.csv_table import read_csv
from tassel_export.exporter import export_checkpoint
from tassel_export.training.config import TrainingConfig
from tassel_export.training.trainer import train_model

TRAINING_IMAGE_COUNT = 20


def write_training_subset(wheat_directory, output_directory):
    output_directory.mkdir(parents=True)
    images = read_dataset(wheat_directory, "train").images
    for image in random.Random(0).sample(images, TRAINING_IMAGE_COUNT):
        shutil.copy(image.path, output_directory)
        shutil.copy(image.label_path, output_directory)
    (output_directory / "data.yaml").write_text("train: .\nnames: [wheat head]\n")
    return output_directory


def train_and_evaluate(data, val_dataset, output_directory, *, start_from, minutes):
    """Train a model, print its table row, and return its ONNX path and `ModelEvaluation`."""
    config = TrainingConfig.from_preset(start_from=start_from, minutes=minutes)
    start_s = time.process_time()
    result = train_model(data, output_directory, config)
    cpu_time_s = time.process_time() - start_s
    crop_count = read_csv(output_directory / "curves.csv")[-1].get_number("crops")
    (model_path,) = export_checkpoint(result.checkpoint_path).parity_reports
    with Detector(model_path) as detector:
        evaluation = evaluate_detector(detector, val_dataset)
    metrics = evaluation.overall
    print(
        f"| {output_directory.name} | {crop_count:,.0f} | {cpu_time_s:.0f} | {metrics.ap50:.3f} "
        f"| {metrics.ap50_95:.3f} | {metrics.count_mae:.2f} | {metrics.count_error:+.1%} |",
        flush=True,
    )
    return model_path, ModelEvaluation(evaluation.image_evaluations, metrics.threshold)


def print_ranking_quality(name, model, val_dataset, output_directory):
    """Print the fraction of all false positives and negatives in the top-ranked 20% of images."""
    paths = [image.path for image in val_dataset.images]
    with Detector(model) as detector:
        image_metrics = [
            compute_metrics([image], detector.threshold)
            for image in evaluate_detector(detector, val_dataset).image_evaluations
        ]
        top_paths = write_pseudo_labels(detector, paths, output_directory, worst=len(paths) // 5)
    top_count = len(top_paths)
    error_counts = np.array(
        [
            (metrics.count + metrics.true_count) * (1 - (metrics.f1 or 0))
            for metrics in image_metrics
        ]
    )
    error_fractions = error_counts / error_counts.sum()
    ranked_fraction = error_fractions[[paths.index(path) for path in top_paths]].sum()
    rng = np.random.default_rng(0)
    random_fractions = np.array(
        [rng.permutation(error_fractions)[:top_count].sum() for _ in range(RESAMPLE_COUNT)]
    )
    p_value = (random_fractions >= ranked_fraction).mean()
    count_order = np.argsort([-metrics.count for metrics in image_metrics])
    highest_count_fraction = error_fractions[count_order[:top_count]].sum()
    oracle_fraction = np.sort(error_fractions)[-top_count:].sum()
    print(
        f"| {name} | {error_counts.sum():.0f} | {ranked_fraction:.0%} "
        f"| {random_fractions.mean():.0%} (p = {p_value:.3f}) | {highest_count_fraction:.0%} "
        f"| {oracle_fraction:.0%} |"
    )


def main(data, output, minutes=5):
    data_directory = Path(data)
    output_directory = Path(output)
    tassel_dataset = read_dataset(data_directory / "uav-tassels", "val")
    wheat_dataset = read_dataset(data_directory / "wheat-heads", "val")
    subset = write_training_subset(data_directory / "wheat-heads", output_directory / "subset")

    print("| Initialization | Crops | CPU seconds | AP50 | AP50-95 | Count MAE | Count error |")
    print("|---|---|---|---|---|---|---|")
    model_path, fine_tuned = train_and_evaluate(
        subset,
        wheat_dataset,
        output_directory / "swift",
        start_from="swift",
        minutes=float(minutes),
    )
    _, from_scratch = train_and_evaluate(
        subset, wheat_dataset, output_directory / "scratch", start_from=None, minutes=float(minutes)
    )
    weights = sample_bootstrap_weights(len(wheat_dataset.images))
    fine_tuned_ap50s, _ = compute_bootstrap_metrics(fine_tuned, weights)
    from_scratch_ap50s, _ = compute_bootstrap_metrics(from_scratch, weights)
    gain_low, gain_high = np.percentile(fine_tuned_ap50s - from_scratch_ap50s, [2.5, 97.5])
    print(f"\nAP50 gain, 95% CI: {gain_low:+.3f} to {gain_high:+.3f}\n")

    print("| Val | Errors | In top 20% by uncertainty | Random | Highest count | Oracle |")
    print("|---|---|---|---|---|---|")
    print_ranking_quality("uav-tassels", None, tassel_dataset, output_directory / "ranked-tassels")
    print_ranking_quality(
        "wheat-heads", model_path, wheat_dataset, output_directory / "ranked-wheat"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
