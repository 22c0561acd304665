import dataclasses
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tassel_edge import SettingError
from tassel_export.checkpoint import Checkpoint
from tassel_export.training import trainer
from tassel_export.training.config import SgdConfig, TrainingConfig
from tassel_export.training.distributed import DistributedContext
from tassel_export.training.history import HistoryEntry
from tassel_export.training.optimization import NetworkOptimizer
from tassel_export.training.resume import (
    compute_fingerprint,
    load_resume_state,
    save_resume_state,
    serialize_config,
)
from tassel_export.training.trainer import train_model

# The metadata of a resume file from release 0.1.0.
FORMAT_1_METADATA = {
    "tassel_edge": (
        '{"tassel_edge_format":1,"architecture":"swift","class_names":["tassel"],"strides":[8],'
        '"anchors_per_cell":1,"size_multiple":32,"object_px":31,"object_m":0.17,"halo_px":128,'
        '"window_px":null,"threshold":0.5,"nms_iou":0.5,"precision":"fp32","int8_form":null,'
        '"trained":true}'
    ),
    "calibration": '{"ranges": {}, "float_layers": {}, "means": {}}',
}


def assert_same_checkpoint(actual_result, expected_result):
    actual = Checkpoint.load(actual_result.checkpoint_path)
    expected = Checkpoint.load(expected_result.checkpoint_path)
    assert (actual.info, actual.calibration) == (expected.info, expected.calibration)
    torch.testing.assert_close(
        actual.network.state_dict(), expected.network.state_dict(), rtol=0, atol=0
    )


@pytest.fixture
def cached_onnx_conversion(monkeypatch):
    """The real ONNX conversion, run once for networks with identical weights."""
    convert_to_onnx = trainer.convert_to_onnx
    models = {}

    def convert_with_cache(network):
        key = b"".join(tensor.numpy().tobytes() for tensor in network.state_dict().values())
        if key not in models:
            models[key] = convert_to_onnx(network)
        return models[key]

    monkeypatch.setattr(trainer, "convert_to_onnx", convert_with_cache)


@pytest.fixture
def format_1_resume_path(tmp_path):
    """A resume file with the keys and dtypes of release 0.1.0. A real one has 3.2 MB."""
    network = Checkpoint.load("swift").network
    tensors = {
        "extra/counts": torch.tensor([11, 12]),
        "extra/history": torch.tensor([[0.55, 48, 1.5, 2.25, 0.125]], dtype=torch.float64),
        "extra/fingerprint": torch.arange(32, dtype=torch.uint8),
    }
    for name, tensor in network.state_dict().items():
        tensors[name] = tensor.contiguous()
        tensors[f"extra/weights/{name}"] = tensor.contiguous() + 1
    # Parameters are indexed in the order: kernels, other weights, biases.
    parameters = sorted(
        network.named_parameters(), key=lambda item: (item[1].ndim != 4, item[0].endswith("bias"))
    )
    for index, (_, parameter) in enumerate(parameters):
        tensors[f"extra/optimiser/{index}/step"] = torch.tensor(11.0)
        tensors[f"extra/optimiser/{index}/exp_avg"] = torch.full(parameter.shape, 0.5)
        tensors[f"extra/optimiser/{index}/exp_avg_sq"] = torch.full(parameter.shape, 0.25)
    path = tmp_path / "resume.safetensors"
    save_file(tensors, path, FORMAT_1_METADATA)
    return path


@pytest.mark.usefixtures("reduced_overhead")
@pytest.mark.parametrize(
    ("overrides", "calibration_fixture"),
    [
        pytest.param({}, "cached_onnx_conversion", id="adamw"),
        pytest.param(
            {"sgd": SgdConfig(min_warmup_batches=5, images_per_step=8)}, "fast_training", id="sgd"
        ),
        pytest.param({"echo_factor": 3}, "fast_training", id="data-echoing"),
        pytest.param({"muon": True}, "fast_training", id="muon"),
    ],
)
def test_resumed_run_equals_uninterrupted_run(
    request,
    dataset_directory,
    tmp_path,
    tiny_config,
    train_until_interrupted,
    overrides,
    calibration_fixture,
):
    request.getfixturevalue(calibration_fixture)
    config = replace(tiny_config, **overrides)
    messages = []
    train_until_interrupted(dataset_directory, tmp_path / "resumed", config)

    actual = train_model(
        dataset_directory, tmp_path / "resumed", config, on_message=messages.append
    )

    assert any("Resuming" in message for message in messages)
    assert_same_checkpoint(actual, train_model(dataset_directory, tmp_path / "expected", config))


@pytest.mark.usefixtures("fast_training")
def test_edited_labels_restart_training(
    dataset_copy, tmp_path, tiny_config, train_until_interrupted
):
    train_until_interrupted(dataset_copy, tmp_path / "restarted", tiny_config)
    for path in dataset_copy.glob("train/labels/*"):
        path.write_text(path.read_text().split("\n", 1)[1])

    actual = train_model(dataset_copy, tmp_path / "restarted", tiny_config)

    assert_same_checkpoint(actual, train_model(dataset_copy, tmp_path / "expected", tiny_config))


@pytest.mark.usefixtures("fast_training")
def test_edited_initial_weights_restart_training(
    dataset_directory, tmp_path, tiny_config, train_until_interrupted
):
    pretrained = Checkpoint.load()
    pretrained_path = tmp_path / "pretrained.safetensors"
    config = replace(tiny_config, crops=16, start_from=str(pretrained_path))
    messages = []

    for _ in range(2):
        pretrained.network.head.bias.data += 1
        pretrained.save(pretrained_path)
        train_until_interrupted(dataset_directory, tmp_path, config, messages.append)

    assert any("Restarting" in message for message in messages)


@pytest.mark.usefixtures("fast_training")
def test_train_model_rejects_own_resume_file_as_start_from(
    dataset_directory, tmp_path, tiny_config, train_until_interrupted
):
    train_until_interrupted(dataset_directory, tmp_path, tiny_config)
    resume_path = tmp_path / "resume.safetensors"
    config = replace(tiny_config, start_from=str(resume_path))

    with pytest.raises(SettingError, match="cannot replace") as error_info:
        train_model(dataset_directory, tmp_path, config)

    assert error_info.value.path == resume_path


def test_format_1_resume_file_round_trips_through_optimizer(format_1_resume_path, tmp_path):
    state = load_resume_state(format_1_resume_path)
    network = Checkpoint.create_untrained("swift").network
    context = DistributedContext(torch.device("cpu"))
    optimizer = NetworkOptimizer(network, TrainingConfig(), context, epoch_size=9)

    optimizer.restore_state(state.optimization, state.ema_checkpoint.network)
    save_resume_state(replace(state, optimization=optimizer.get_state()), tmp_path / "saved")

    assert (optimizer.step_count, optimizer.batch_count) == (11, 12)
    assert state.history == [
        HistoryEntry(progress=0.55, crop_count=48, elapsed_s=1.5, loss=2.25, held_out_ap50=0.125)
    ]
    # Kernels are stored in FP16 if that is lossless.
    torch.testing.assert_close(
        load_file(tmp_path / "saved"),
        load_file(format_1_resume_path),
        rtol=0,
        atol=0,
        check_dtype=False,
    )


@pytest.mark.usefixtures("fast_training")
def test_format_1_resume_file_is_backed_up_and_usable_as_start_from(
    format_1_resume_path, dataset_directory, tmp_path, tiny_config
):
    expected_content = format_1_resume_path.read_bytes()
    backup_path = tmp_path / "previous/resume.safetensors"
    config = replace(tiny_config, crops=4)
    messages = []

    train_model(dataset_directory, tmp_path, config, on_message=messages.append)
    result = train_model(dataset_directory, tmp_path, replace(config, start_from=str(backup_path)))

    assert backup_path.read_bytes() == expected_content
    assert any(str(backup_path) in message for message in messages)
    assert result.held_out_metrics.ap50 > 0.9


@pytest.mark.usefixtures("fast_training")
def test_checkpoint_without_resume_tensors_is_backed_up(dataset_directory, tmp_path, tiny_config):
    Checkpoint.load().save(tmp_path / "resume.safetensors")
    expected_content = (tmp_path / "resume.safetensors").read_bytes()

    train_model(dataset_directory, tmp_path, replace(tiny_config, crops=4))

    assert (tmp_path / "previous/resume.safetensors").read_bytes() == expected_content


def test_serialize_config_covers_every_field_except_paths():
    config = TrainingConfig.from_preset(preset="tassel-paper", muon=True)
    expected = dataclasses.asdict(config)
    for name in ("start_from", "backbone", "backgrounds", "unlabelled", "teachers", "cache"):
        del expected[name]

    assert serialize_config(config) == expected


def test_fingerprint_is_stable_across_releases(format_1_resume_path):
    """A change of this digest restarts the interrupted runs of users who upgrade."""
    checkpoint = Checkpoint.load(format_1_resume_path)
    for tensor in checkpoint.network.state_dict().values():
        tensor.zero_()
    config = TrainingConfig.from_preset(preset="tassel-paper")

    fingerprint = compute_fingerprint(checkpoint, config, world_size=1, samples=[])

    assert fingerprint.hex()[:16] == "514273e52f2b53db"
