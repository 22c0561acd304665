"""The accuracy of the bundled models on renders that are not in their training data."""

from pathlib import Path

import pytest

from support import compute_recall
from tassel_edge import Detector
from tassel_edge.inference.nms import compute_iou
from tassel_edge.model_registry import resolve_model_path
from tassel_export.rendering import render_scene

MODEL_NAMES = "swift", "swift-large", "swift-open"
known_limitation = pytest.mark.xfail(reason="a limitation that docs/model-card.md documents")


def test_bundled_files_total_under_20_mb():
    paths = Path(resolve_model_path("swift", ".onnx")).parent.iterdir()

    assert sum(path.stat().st_size for path in paths) < 20e6


@pytest.mark.parametrize("suffix", ["", "-fp16"])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_bundled_model_count_and_recall_match_ground_truth(name, suffix, field):
    with Detector(name + suffix) as detector:
        detections = detector.detect(field.image_bgr)

    assert len(detections) == pytest.approx(len(field.boxes_px), rel=0.1)
    assert compute_recall(field.boxes_px, detections.boxes_px) > 0.95


@pytest.mark.parametrize("gsd_m", [0.002, 0.004, 0.007, 0.012])
def test_canopy_before_tasselling_has_at_most_two_false_positives(detector, gsd_m):
    for seed in range(2):
        scene = render_scene(seed, "before-tasselling", size_hw=(512, 640), gsd_m=gsd_m, tilt_deg=0)
        assert len(detector.detect(scene.image_bgr)) <= 2


@pytest.mark.parametrize(
    "kind",
    [
        *("seedlings", "broadleaf", "grass", "scrub", "trees"),
        *(pytest.param(kind, marks=known_limitation) for kind in ("sorghum", "reeds")),
    ],
)
def test_other_vegetation_has_at_most_two_false_positives(detector, kind):
    for seed in range(2):
        scene = render_scene(seed, kind, size_hw=(512, 640), gsd_m=0.006, tilt_deg=0)
        assert len(detector.detect(scene.image_bgr)) <= 2


def count_true_positives(detector, scenes):
    """Return the number of ground-truth boxes that a detection matches, and the total number."""
    is_matched = []
    for scene in scenes:
        ious = compute_iou(scene.boxes_px[:, None], detector.detect(scene.image_bgr).boxes_px)
        is_matched.extend((ious > 0.3).any(axis=1))
    return sum(is_matched), len(is_matched)


def render_nadir_scenes(kind, tasselled_fraction):
    options = {"size_hw": (512, 640), "tilt_deg": 0, "is_sharp": True}
    return [
        render_scene(seed, kind, tasselled_fraction=tasselled_fraction, **options)
        for seed in range(8)
    ]


@known_limitation
def test_sparse_tassel_recall_is_at_least_85_percent(detector):
    matched_count, true_count = count_true_positives(
        detector, render_nadir_scenes("tasselled", 0.1)
    )

    assert matched_count >= 0.85 * true_count > 10


@known_limitation
def test_compact_tassel_recall_is_at_least_88_percent(detector):
    matched_count, true_count = count_true_positives(detector, render_nadir_scenes("compact", 1))

    assert matched_count >= 0.88 * true_count
