"""The bundled model, with default settings, on real photos that are not in its training set."""

import cv2
import numpy as np
import pytest

from support import resize_image, write_video
from tassel_edge import Detector, TooCoarseError
from tassel_edge.datasets.labels import read_dataset
from tassel_edge.evaluation.evaluator import evaluate_detector
from tassel_edge.media.video import read_frames

PHOTO_NAMES = ["0715_w09.jpg", "0715_w24.jpg", "0727_w05.jpg"]


# Each regression limit is 0.02 under the model card's AP50, which is about the sampling noise.
@pytest.mark.parametrize(
    ("name", "min_ap50", "max_count_error"),
    [("uav-tassels", 0.87, 0.05), ("strip-field", 0.88, 0.1), ("breeding-plots", 0.86, 0.05)],
)
def test_validation_metrics_meet_limits(detector, real_data, name, min_ap50, max_count_error):
    metrics = evaluate_detector(detector, read_dataset(real_data / name, "val")).overall

    assert metrics.ap50 >= min_ap50
    assert abs(metrics.count_error) <= max_count_error


def test_scale_varies_under_10_percent_between_consecutive_photos(detector, real_data):
    paths = sorted(real_data.glob("strip-field/flight/*.jpg"))

    sizes_px = [detections.tassel_px for detections in detector.stream(paths)]

    assert np.abs(np.diff(np.log(sizes_px))).max() <= np.log(1.1)


def test_validation_photos_have_no_quality_warning(detector, real_data):
    paths = sorted(real_data.glob("*/val/**/*.jpg"))
    paths = [path for path in paths if "wheat-heads" not in path.parts]

    results = detector.stream(paths)
    kinds = {warning.kind for detections in results for warning in detections.warnings}

    assert len(paths) > 70
    assert kinds <= {"scale-assumed"}


def test_int8_count_matches_floating_point_count(backend, real_data):
    paths = sorted(real_data.glob("uav-tassels/unlabelled/*/*.jpg"))

    def count_tassels(model):
        with Detector(model, backend=backend, threads=1) as detector:
            return sum(map(len, detector.stream(paths)))

    expected_count = count_tassels("swift-fp16")

    assert count_tassels("swift-int8") == pytest.approx(expected_count, rel=0.02)
    assert expected_count > 5000


@pytest.mark.parametrize("name", PHOTO_NAMES)
def test_count_is_stable_under_resizing_rotation_and_h264(detector, real_data, tmp_path, name):
    path = real_data / "uav-tassels" / "photos" / name
    photo = cv2.imread(str(path))
    half_size = resize_image(photo, 1 / 2)
    frame = next(read_frames(write_video(tmp_path / "a.mp4", [half_size]))).image_bgr
    sources = [path, photo, half_size, resize_image(photo, 1 / 3), np.rot90(photo), frame]

    counts = [len(detector.detect(source)) for source in sources]

    assert 300 < max(counts) <= 1.1 * min(counts)


def test_background_photos_have_at_most_two_false_positives(detector, real_data):
    counts = [len(detector.detect(path)) for path in real_data.glob("no-tassels/val/*.jpg")]

    assert max(counts) <= 2


def test_coarse_background_photos_are_rejected_only_with_metadata(detector, real_data):
    paths = sorted(real_data.glob("samples/dji-survey/*.JPG"))

    assert max(len(detector.detect(cv2.imread(str(path)))) for path in paths) <= 2
    for path in paths:
        with pytest.raises(TooCoarseError):
            detector.detect(path)
