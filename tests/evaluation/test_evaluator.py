import json

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from simulators.media import to_pillow_image
from support import run_cli, write_labelled_image
from tassel_edge import Detector
from tassel_edge.cli.evaluate import app
from tassel_edge.datasets.labels import read_dataset
from tassel_edge.datasets.render import render_field
from tassel_edge.evaluation.evaluator import evaluate_detector


@pytest.fixture(scope="module")
def small_field():
    return render_field(seed=2, size_hw=(480, 480))


def test_evaluate_detector_count_equals_detect_count_on_sparse_image(tmp_path, small_field):
    image_bgr = np.zeros((1024, 2048, 3), np.uint8)
    # The blur lowers the scores to near the threshold.
    image_bgr[:208, :480] = cv2.GaussianBlur(small_field.image_bgr[:208], (0, 0), 4)
    write_labelled_image(tmp_path, "a", image_bgr, small_field.boxes_px)

    with Detector(tassel_px=48) as detector:
        evaluation = evaluate_detector(detector, read_dataset(tmp_path, "val"))
        expected_count = len(detector.detect(image_bgr))

    scores = evaluation.image_evaluations[0].predictions.scores
    assert evaluation.overall.count == expected_count == (scores >= detector.threshold).sum()
    assert 0 < expected_count < len(scores)


def test_evaluate_detector_applies_exif_orientation(tmp_path, small_field, detector):
    # Not square, so that transposed dimensions would be detected.
    image_bgr = np.pad(small_field.image_bgr, ((0, 0), (0, 160), (0, 0)))
    write_labelled_image(tmp_path, "a", image_bgr, small_field.boxes_px)
    (tmp_path / "images/a.png").unlink()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    to_pillow_image(np.rot90(image_bgr)).save(tmp_path / "images/a.jpg", exif=exif, quality=95)

    evaluation = evaluate_detector(detector, read_dataset(tmp_path, "val"))

    assert evaluation.overall.ap50 > 0.9


def test_eval_command_reports_only_defined_metrics_for_points_and_counts(tmp_path, small_field):
    cv2.imwrite(str(tmp_path / "a.png"), small_field.image_bgr)
    centers_px = small_field.boxes_px.reshape(-1, 2, 2).mean(axis=1)
    true_count = len(centers_px)
    np.savetxt(
        tmp_path / "points.csv", centers_px, "a.png,%.1f,%.1f", header="image,x,y", comments=""
    )
    (tmp_path / "counts.csv").write_text(f"image,count\na.png,{true_count}")

    options = "--json", "--tassel-px", 48
    point_metrics = json.loads(run_cli(app, tmp_path / "points.csv", *options).stdout)
    count_metrics = json.loads(run_cli(app, tmp_path / "counts.csv", *options).stdout)

    assert point_metrics["true_count"] == count_metrics["true_count"] == true_count
    assert point_metrics["count"] == count_metrics["count"] == pytest.approx(true_count, rel=0.1)
    assert point_metrics["f1"] > 0.9
    assert point_metrics["ap50"] is None
    assert count_metrics["ap50"] is None
    assert count_metrics["f1"] is None


def test_eval_command_does_not_overwrite_input_image_with_chart(tmp_path):
    pytest.importorskip("matplotlib", reason="requires the `plots` extra")
    write_labelled_image(tmp_path, "counts", np.zeros((64, 64, 3), np.uint8), [[0, 0, 9, 9]])

    result = run_cli(app, tmp_path, "-o", tmp_path / "images")

    assert "counts.png: cannot replace" in result.stderr


def test_eval_command_backs_up_edited_chart(tmp_path):
    pytest.importorskip("matplotlib", reason="requires the `plots` extra")
    write_labelled_image(tmp_path, "a", np.zeros((64, 64, 3), np.uint8), [[0, 0, 9, 9]])
    arguments = tmp_path, "-o", tmp_path / "out", "--backend", "onnxruntime", "--tassel-px", 48
    run_cli(app, *arguments)
    (tmp_path / "out/counts.png").write_text("edited")

    result = run_cli(app, *arguments)

    (backup_path,) = tmp_path.glob("out/backup-*/[!.]*")
    assert backup_path.read_text() == "edited"
    assert f"{backup_path.parent}: counts.png.\n" in result.stderr
    assert len(list(tmp_path.glob("out/*.png"))) == 2
