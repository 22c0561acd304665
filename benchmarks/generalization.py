"""Measure the model card's metrics: each bundled model on unseen fields and renders.

    python benchmarks/generalization.py DATA [MODEL...] [--only CHECK...]

DATA contains uav-tassels/, strip-field/, breeding-plots/, no-tassels/ and samples/. Every check
runs `Detector` with default settings. Renders are cached in runs/generalization.
"""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from tassel_edge import Detector
from tassel_edge.datasets.labels import read_dataset
from tassel_edge.detections import Boxes, compute_box_centers
from tassel_edge.evaluation.evaluator import evaluate_detector
from tassel_edge.evaluation.metrics import AP_MIN_SCORE, ImageEvaluation, compute_metrics
from tassel_edge.inference.nms import compute_iou
from tassel_export.rendering import RenderedScene, render_scene

FIELD_NAMES = "uav-tassels", "strip-field", "breeding-plots"
QUALITY_KINDS = {"blurred", "coarse", "exposure", "grayscale"}
RENDER_DIRECTORY = Path("runs/generalization")
PHOTO_HW = 768, 1024


def load_render(seed, kind, **options):
    """Return a cached render. Training uses only seeds from 2 ** 32 upward."""
    path = RENDER_DIRECTORY / f"{kind}-{seed}.npz"
    if not path.exists():
        scene = render_scene(seed, kind, **options)
        RENDER_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.savez(path, scene.image_bgr, scene.boxes_px, scene.ignored_boxes_px, scene.gsd_m)
    with np.load(path) as file:
        return RenderedScene(*file.values())


def match_points(true_boxes_px, boxes_px):
    """Return a mask of the boxes that contain the center of a label, matched greedily in order."""
    points_px = compute_box_centers(true_boxes_px)
    is_match = np.zeros(len(boxes_px), bool)
    for index, box in enumerate(boxes_px):
        inside_indices = np.flatnonzero(
            ((box[:2] <= points_px) & (points_px <= box[2:])).all(axis=1)
        )
        if len(inside_indices):
            distances = np.linalg.norm(points_px[inside_indices] - compute_box_centers(box), axis=1)
            points_px = np.delete(points_px, inside_indices[distances.argmin()], axis=0)
            is_match[index] = True
    return is_match


def match_all_points(evaluations):
    masks = [match_points(image.true_boxes_px, image.predictions.ltrb) for image in evaluations]
    return np.concatenate(masks)


def count_labels(evaluations):
    return sum(len(image.true_boxes_px) for image in evaluations)


def compute_point_ap(evaluations):
    scores = np.concatenate([image.predictions.scores for image in evaluations])
    matches = match_all_points(evaluations)
    matches = matches[np.argsort(-scores)]
    precisions = matches.cumsum() / np.arange(1, len(matches) + 1)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    return envelope[matches].sum() / count_labels(evaluations)


def format_metrics(evaluations, threshold):
    metrics = compute_metrics(evaluations, threshold)
    return (
        f"AP50 {metrics.ap50:.3f}, point AP {compute_point_ap(evaluations):.3f}, "
        f"total {metrics.count_error:+.1%} of {metrics.true_count}"
    )


def detect_in_render(detector, scene, threshold):
    """Return an `ImageEvaluation` without the detections that match an ignored box."""
    detections = detector.detect(scene.image_bgr, threshold=threshold)
    boxes = Boxes(detections.boxes_px, detections.scores, detections.class_ids)
    ignored_iou, labelled_iou = (
        compute_iou(boxes.ltrb[:, None], reference_boxes_px).max(axis=1, initial=0)
        for reference_boxes_px in (scene.ignored_boxes_px, scene.boxes_px)
    )
    boxes = boxes.take(ignored_iou <= np.maximum(labelled_iou, 0.3))
    return ImageEvaluation(scene.boxes_px, np.zeros(len(scene.boxes_px), np.int32), boxes)


def check_fields(detector, data):
    for field in FIELD_NAMES:
        evaluations = evaluate_detector(
            detector, read_dataset(data / field, "val")
        ).image_evaluations
        yield f"{field}/val: {format_metrics(evaluations, detector.threshold)}"
    plot_count = len(detector.detect(data / "breeding-plots/plots/plot04.jpg"))
    yield f"breeding-plots/plots/plot04.jpg, with about 85 compact tassels: {plot_count}"


def check_renders(detector, data):
    for name, kind, tilt_deg, first_seed in (
        ("emerging", "emerging", None, 100),
        ("oblique", "tasselled", 55, 200),
    ):
        scenes = (
            load_render(seed, kind, size_hw=(640, 640), tilt_deg=tilt_deg, tasselled_fraction=0.97)
            for seed in range(first_seed, first_seed + 20)
        )
        evaluations = [detect_in_render(detector, scene, AP_MIN_SCORE) for scene in scenes]
        yield f"20 {name} renders: {format_metrics(evaluations, detector.threshold)}"


def check_empty_images(detector, data):
    for pattern in ("no-tassels/val/*.jpg", "samples/dji-survey/*.JPG"):
        images = (cv2.imread(str(path)) for path in sorted(data.glob(pattern)))
        counts = [len(detector.detect(image)) for image in images]
        yield f"{pattern}, as arrays: at most {max(counts)} false positives {counts}"
    counts = []
    for seed, gsd_m in enumerate(np.repeat([0.002, 0.003, 0.004, 0.006, 0.009, 0.012], 5)):
        scene = load_render(seed, "before-tasselling", size_hw=PHOTO_HW, gsd_m=gsd_m, tilt_deg=0)
        counts.append(len(detector.detect(scene.image_bgr)))
    yield f"30 renders before tasselling, GSD 2 to 12 mm/px: at most {max(counts)} {counts}"


def check_sparse_renders(detector, data):
    def render_sparse_scene(seed):
        rng = np.random.default_rng(seed)
        tassel_px = rng.uniform(24, 80)
        plant_count = 7 * np.prod(PHOTO_HW) * (0.2 / tassel_px) ** 2
        fraction = min(1, rng.uniform(1, 18) / plant_count)
        options = {"tassel_px": tassel_px, "tilt_deg": 0, "tasselled_fraction": fraction}
        return load_render(seed, "tasselled", size_hw=PHOTO_HW, **options)

    scenes = map(render_sparse_scene, itertools.count(1000))
    scenes = itertools.islice((scene for scene in scenes if 1 <= len(scene.boxes_px) <= 20), 100)
    evaluations = [detect_in_render(detector, scene, None) for scene in scenes]
    matches = match_all_points(evaluations)
    true_count = count_labels(evaluations)
    yield (
        f"100 renders with 1 to 20 tassels: {matches.sum() / true_count:.1%} of {true_count} "
        f"recalled, {(~matches).sum()} false positives"
    )


def check_flight_scale(detector, data):
    paths = sorted(data.glob("strip-field/flight/*.jpg"))
    sizes_px = np.array([detector.detect(path).tassel_px for path in paths])
    largest_step = np.exp(np.abs(np.diff(np.log(sizes_px))).max()) - 1
    yield (
        f"strip-field/flight, scale per frame: {sizes_px.min():.1f} to {sizes_px.max():.1f} px; "
        f"consecutive frames differ by at most {largest_step:.1%}"
    )


def get_quality_warning_kinds(detections):
    return QUALITY_KINDS & {warning.kind for warning in detections.warnings}


def check_warnings(detector, data):
    paths = []
    for name in (*FIELD_NAMES, "no-tassels"):
        paths += sorted((data / name).rglob("*.jpg"))
    kinds_by_path = {}
    for path, detections in zip(paths, detector.stream(paths), strict=True):
        if kinds := get_quality_warning_kinds(detections):
            kinds_by_path[str(path.relative_to(data))] = kinds
    yield f"quality warnings on {len(kinds_by_path)} of {len(paths)} clean photos {kinds_by_path}"


def apply_gain(image, gain_bgr):
    """Multiply linear intensities, assuming a gamma of 2.2."""
    return (image * np.power(gain_bgr, 1 / 2.2)).clip(0, 255).astype(np.uint8)


def resample_image(image, factor):
    downsampled = cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
    return cv2.resize(downsampled, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)


def generate_degraded_images(image, px_per_cm):
    for length_cm in (2, 3, 4, 5):
        yield f"motion of {length_cm} cm", cv2.blur(image, (1, round(length_cm * px_per_cm)))
    for sigma_cm in (0.5, 0.8, 1.1):
        yield f"defocus, sigma {sigma_cm} cm", cv2.GaussianBlur(image, (0, 0), sigma_cm * px_per_cm)
    for gsd_cm in (1.5, 2, 3):
        yield f"upsampled from {gsd_cm} cm", resample_image(image, 1 / (gsd_cm * px_per_cm))
    for stops in (-5, -4, -3, -2, 2, 3):
        yield f"exposure {stops:+} EV", apply_gain(image, 2.0**stops)
    yield "tungsten white balance", apply_gain(image, (2.4, 1, 0.5))
    yield "red and blue swapped", image[..., ::-1]
    yield "grayscale", cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


def check_degradations(detector, data):
    """Yield the relative count change per degradation. An asterisk marks a quality warning."""
    photos = [
        (cv2.imread(str(path), cv2.IMREAD_REDUCED_COLOR_2), 1 / 0.56)
        for path in sorted(data.glob("uav-tassels/photos/*.jpg"))
    ]
    photos.append((cv2.imread(str(data / "strip-field/flight/frame000187.jpg")), 42 / 17))
    changes_by_degradation = defaultdict(list)
    for image, px_per_cm in photos:
        expected_count = len(detector.detect(image))
        for name, degraded_image in generate_degraded_images(image, px_per_cm):
            detections = detector.detect(degraded_image)
            suffix = "*" if get_quality_warning_kinds(detections) else ""
            changes_by_degradation[name].append(
                f"{len(detections) / expected_count - 1:+.0%}{suffix}"
            )
    for name, changes in changes_by_degradation.items():
        yield f"{name}: {', '.join(changes)}"


CHECKS = {
    "fields": check_fields,
    "renders": check_renders,
    "empty": check_empty_images,
    "sparse": check_sparse_renders,
    "flight": check_flight_scale,
    "warnings": check_warnings,
    "degradations": check_degradations,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", default=["swift", "swift-large", "swift-open"])
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    arguments = parser.parse_args()
    for model in arguments.models:
        with Detector(model) as detector:
            print(f"{model}, {detector.precision}, threshold {detector.threshold}")
            for name in arguments.only:
                for line in CHECKS[name](detector, arguments.data):
                    print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
