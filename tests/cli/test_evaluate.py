import json
import re

import numpy as np
import pytest

from support import run_cli, write_labelled_image
from tassel_edge.cli import detect, evaluate
from tassel_edge.datasets.render import render_field

pytestmark = pytest.mark.usefixtures("shared_detector")


def write_data_yaml(directory, class_names):
    text = f"train: train/images\nval: val/images\nnames: {class_names}\n"
    (directory / "data.yaml").write_text(text)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """A dataset with field0 to field4 in the val split, and one image in the train split."""
    directory = tmp_path_factory.mktemp("dataset")
    for seed in range(5):
        field = render_field(seed, size_hw=(256, 256), tassel_px=31)
        write_labelled_image(directory / "val", f"field{seed}", field.image_bgr, field.boxes_px)
    write_labelled_image(directory / "train", "train0", field.image_bgr, field.boxes_px)
    write_data_yaml(directory, ["tassel"])
    return directory


def run_evaluation(*arguments):
    return json.loads(run_cli(evaluate.app, *arguments, "--json").stdout)


def test_eval_reports_metrics_of_val_split(dataset_directory):
    report = run_evaluation(dataset_directory)
    high_threshold_report = run_evaluation(dataset_directory, "--threshold", 0.99)
    table = run_cli(evaluate.app, dataset_directory).stdout

    assert report["images"] == 5
    assert report["ap50"] == high_threshold_report["ap50"] > 0.9
    assert report["count"] == pytest.approx(report["true_count"], rel=0.1)
    assert high_threshold_report["count"] == 0
    assert re.search(rf"AP50 +{report['ap50']:.3f}", table)


def test_eval_groups_metrics_and_writes_charts(dataset_directory, tmp_path):
    subset_options = ["--subset", "early=field[01].png", "--subset", "late=field[234].png"]

    report = run_evaluation(dataset_directory, *subset_options, "-o", tmp_path)

    assert [group["images"] for group in report["by_subset"].values()] == [2, 3]
    for groups in (report["by_subset"], report["by_density"]):
        assert sum(group["count"] for group in groups.values()) == report["count"]
    assert sorted(path.stem for path in tmp_path.glob("*.png")) == ["counts", "pr-curve"]
    assert "no images" in run_cli(detect.app, tmp_path).stderr  # the charts are not inputs


def test_eval_rejects_subset_without_matches(dataset_directory):
    assert run_cli(evaluate.app, dataset_directory, "--subset", "none=x*").exit_code == 2


def test_eval_rejects_classes_missing_from_model(tmp_path):
    image = np.zeros((64, 64, 3), np.uint8)
    write_labelled_image(tmp_path / "val", "a", image, [[1, 1, 9, 9], [20, 20, 30, 30]], [0, 1])
    write_data_yaml(tmp_path, ["tassel", "weed"])

    result = run_cli(evaluate.app, tmp_path)

    assert result.exit_code == 1
    assert "weed" in result.stderr


@pytest.mark.parametrize(("name", "expects_warning"), [("photos", True), ("val", False)])
def test_eval_warns_if_dataset_has_no_splits(tmp_path, name, expects_warning):
    field = render_field(0, size_hw=(256, 256), tassel_px=31)
    write_labelled_image(tmp_path / name, "field", field.image_bgr, field.boxes_px)

    result = run_cli(evaluate.app, tmp_path / name)

    assert result.exit_code == 0
    assert ("has no val split" in result.stderr) == expects_warning
