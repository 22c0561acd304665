import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from support import run_cli, write_dataset
from tassel_edge import DatasetError, Detector, SettingError
from tassel_export import cli
from tassel_export.checkpoint import Checkpoint
from tassel_export.exporter import export_checkpoint
from tassel_export.models.base import to_network_input
from tassel_export.training import optimization
from tassel_export.training.config import AugmentationConfig, TrainingConfig
from tassel_export.training.data import synthetic
from tassel_export.training.trainer import train_model


@pytest.mark.usefixtures("reduced_overhead", "fake_int8_calibration")
def test_train_model_converges_from_random_weights(dataset_directory, tmp_path):
    # Mild augmentation converges in a fifth of the crops that the default requires.
    augmentation = AugmentationConfig(
        mosaic=False,
        scale_range=(0.8, 1.25),
        mixup_probability=0,
        off_scale_probability=0,
        color_mode="hsv",
    )
    config = TrainingConfig(crops=640, batch=4, crop_px=96, augmentation=augmentation)

    result = train_model(dataset_directory, tmp_path, config)

    assert result.held_out_metrics.ap50 > 0.3  # an untrained network scores below 0.01
    assert (tmp_path / "curves.png").exists()
    header = (tmp_path / "curves.csv").read_text().splitlines()[0]
    assert header == "progress,crops,elapsed_s,loss,held_out_ap50"


@pytest.mark.usefixtures("fast_training")
def test_train_command_with_time_budget_produces_exportable_two_class_model(tmp_path, field):
    data = write_dataset(tmp_path / "dataset", train=3, val=0, names=("early", "late"))
    arguments = ["--from", "swift", "--minutes", 0.005, "--renders", 0, "--batch", 2]

    result = run_cli(cli.train_app, data, "-o", tmp_path / "run", *arguments)
    (model_path,) = export_checkpoint(result.stdout.strip()).parity_reports

    with Detector(model_path, threshold=0.001, tassel_px=48) as detector:
        assert (detector.class_names, detector.info.object_m) == (("early", "late"), None)
        assert set(detector.detect(field.image_bgr).class_ids) == {0, 1}


@pytest.mark.parametrize(
    ("file_name", "annotations", "expected_message"),
    [
        ("a.txt", "0 0.5 0.5", "requires boxes"),
        ("a.csv", "count\n3", "requires boxes"),
        ("a.txt", "0 0.5 0.5 0 0.2", "contain no boxes"),
    ],
)
def test_train_model_rejects_annotations_without_boxes(
    tmp_path, tiny_config, file_name, annotations, expected_message
):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    (tmp_path / file_name).write_text(annotations)

    with pytest.raises(DatasetError, match=expected_message):
        train_model(tmp_path, tmp_path / "run", tiny_config)


def test_train_model_rejects_renders_for_multiclass_dataset(tmp_path, tiny_config):
    data = write_dataset(tmp_path, train=1, val=0, names=("silk", "tassel"))

    with pytest.raises(SettingError, match="one class"):
        train_model(data, tmp_path / "run", replace(tiny_config, renders=1))


@pytest.mark.usefixtures("fast_training")
def test_train_command_accepts_renders_without_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "_SIZE_HW", (160, 160))
    arguments = ["--from", "swift", "--renders", 6, "--crops", 32, "--crop-px", 64]

    result = run_cli(cli.train_app, "-o", tmp_path, "--cache", tmp_path / "cache", *arguments)

    assert Checkpoint.load(result.stdout.strip()).info.class_names == ("tassel",)
    assert "Training on" in result.stderr


def test_train_model_requires_dataset_or_renders(tmp_path, tiny_config):
    with pytest.raises(SettingError, match="dataset, or renders") as error_info:
        train_model(None, tmp_path, tiny_config)

    assert error_info.value.parameters == ("renders",)


@pytest.mark.parametrize(
    ("option", "value"),
    [("--crops", 0), ("--learning-rate", "nan"), ("--crop-px", 100), ("--preset", "unknown")],
)
def test_train_command_reports_invalid_value_with_option_name(tmp_path, option, value):
    result = run_cli(cli.train_app, tmp_path, "-o", tmp_path, option, value)

    assert result.exit_code == 2
    assert result.stderr.startswith(f"error: {option} must be")


@pytest.mark.usefixtures("fast_training")
def test_balance_domains_averages_domain_thresholds(dataset_directory, tmp_path, tiny_config):
    messages = []
    config = replace(
        tiny_config,
        start_from="swift",
        crops=8,
        unlabelled=tuple(sorted(dataset_directory.glob("train/images/*"))[:2]),
        balance_domains=True,
    )

    result = train_model(dataset_directory, tmp_path, config, on_message=messages.append)

    (message,) = (message for message in messages if "thresholds per domain" in message)
    thresholds = [float(number) for number in re.findall(r"0\.\d+", message)]
    assert len(thresholds) == 2
    assert result.held_out_metrics.threshold == pytest.approx(np.mean(thresholds), abs=1e-4)


def test_train_model_rejects_dinov2_without_backbone(dataset_directory, tmp_path):
    with pytest.raises(SettingError, match="requires backbone"):
        train_model(dataset_directory, tmp_path, TrainingConfig.from_preset("dinov2"))


@pytest.mark.usefixtures("fast_training")
def test_nan_loss_raises_and_preserves_finite_resume_weights(
    dataset_directory, tmp_path, tiny_config, monkeypatch
):
    def inject_nan(progress):
        if progress > 0.5:
            monkeypatch.setattr(
                optimization,
                "to_network_input",
                lambda images: to_network_input(images) * torch.nan,
            )

    with pytest.raises(optimization.DivergenceError, match=r"loss is nan.*resume\.safetensors"):
        train_model(dataset_directory, tmp_path, tiny_config, on_progress=inject_nan)

    weights = Checkpoint.load(tmp_path / "resume.safetensors").network.state_dict().values()
    assert all(tensor.isfinite().all() for tensor in weights)


def test_train_model_rejects_output_that_replaces_start_from(
    dataset_directory, tmp_path, tiny_config
):
    checkpoint_path = tmp_path / "swift.safetensors"
    Checkpoint.load().save(checkpoint_path)
    config = replace(tiny_config, start_from=str(checkpoint_path))

    with pytest.raises(SettingError, match="cannot replace") as error_info:
        train_model(dataset_directory, tmp_path, config)

    assert error_info.value.path == checkpoint_path


@pytest.mark.usefixtures("fast_training")
def test_train_model_backs_up_existing_checkpoint(dataset_directory, tmp_path, tiny_config):
    (tmp_path / "swift.safetensors").write_text("existing checkpoint")
    config = replace(tiny_config, crops=8)
    messages = []

    train_model(dataset_directory, tmp_path, config, on_message=messages.append)

    assert (tmp_path / "previous/swift.safetensors").read_text() == "existing checkpoint"
    assert "run tassel-export again" in messages[-1]


@pytest.mark.parametrize("relative_path", ["", "val/images", "val/images/field6.png"])
def test_train_model_rejects_val_images_as_backgrounds_or_unlabelled(
    dataset_directory, tmp_path, tiny_config, relative_path
):
    path = dataset_directory / relative_path
    for overrides in ({"backgrounds": path}, {"unlabelled": (path,)}):
        config = replace(tiny_config, start_from="swift", **overrides)
        with pytest.raises(DatasetError, match=r"field[67]\.png.* val"):
            train_model(dataset_directory, tmp_path, config)


@pytest.mark.usefixtures("fast_training")
@pytest.mark.parametrize(
    ("learning_rate", "expects_regression"), [(TrainingConfig().learning_rate, False), (9, True)]
)
def test_short_fine_tuning_preserves_ap50_or_warns(
    dataset_copy, tmp_path, learning_rate, expects_regression
):
    (dataset_copy / "data.yaml").write_text("train: train/images\nval: val/images\nnames: [Tassel]")
    config = TrainingConfig(start_from="swift", crops=96, learning_rate=learning_rate)
    messages = []

    result = train_model(dataset_copy, tmp_path, config, on_message=messages.append)

    assert (result.held_out_metrics.ap50 < 0.9) == expects_regression
    assert ("reduced the held-out AP50" in messages[-1]) == expects_regression
    assert Checkpoint.load(result.checkpoint_path).info.class_names == ("tassel",)


@pytest.mark.gpu
def test_gpu_training_resumes_converges_and_exports(
    dataset_directory, tmp_path, field, train_until_interrupted
):
    messages = []
    config = TrainingConfig(crops=9600, crop_px=96)
    train_until_interrupted(dataset_directory, tmp_path, config)

    result = train_model(dataset_directory, tmp_path, config, on_message=messages.append)
    (model_path,) = export_checkpoint(result.checkpoint_path).parity_reports

    assert any("on device cuda" in message for message in messages)
    assert any("Resuming" in message for message in messages)
    assert result.held_out_metrics.ap50 > 0.5
    with Detector(model_path, tassel_px=48) as detector:
        assert len(detector.detect(field.image_bgr)) == pytest.approx(len(field.boxes_px), rel=0.3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "preset"),
    [("ralsd-yolo", "ralsd-paper"), ("tassel-yolo@0.125", "tassel-paper")],
)
def test_gpu_training_with_paper_preset_exports(dataset_directory, tmp_path, architecture, preset):
    config = TrainingConfig.from_preset(architecture, preset, crops=64, crop_px=128)

    result = train_model(dataset_directory, tmp_path, config)

    assert len(export_checkpoint(result.checkpoint_path).parity_reports) == 1
