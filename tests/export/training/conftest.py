import hashlib
import shutil

import numpy as np
import pytest
import torch

from support import write_dataset
from tassel_export.checkpoint import Calibration
from tassel_export.training import loop, trainer
from tassel_export.training.config import TrainingConfig


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """The CPU, unless the test is marked `gpu`. GPU reductions are not deterministic."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    elif not torch.cuda.is_available():
        pytest.skip("torch detects no GPU")


@pytest.fixture(autouse=True)
def single_torch_thread():
    """These batches are too small to benefit from threads, which compete with other tests."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def dataset_directory(tmp_path_factory):
    """A read-only dataset with six training images and two validation images."""
    return write_dataset(tmp_path_factory.mktemp("dataset"))


@pytest.fixture
def dataset_copy(dataset_directory, tmp_path):
    return shutil.copytree(dataset_directory, tmp_path / "dataset")


@pytest.fixture
def tiny_config():
    return TrainingConfig(crops=48, batch=4, crop_px=64)


@pytest.fixture
def reduced_overhead(monkeypatch):
    """Fewer evaluations and calibration crops per run."""
    monkeypatch.setattr(loop, "_EVALUATIONS_PER_RUN", 3)
    monkeypatch.setattr(trainer, "_CALIBRATION_CROP_COUNT", 16)


@pytest.fixture
def fake_int8_calibration(monkeypatch):
    """A calibration that is a checksum of its inputs, which avoids a slow ONNX conversion."""

    def compute_checksum(network, info, crops):
        digest = hashlib.sha256(np.stack(crops).tobytes())
        for tensor in network.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return Calibration(means={"checksum": list(map(float, digest.digest()))})

    monkeypatch.setattr(trainer, "convert_to_onnx", lambda network: network)
    monkeypatch.setattr(trainer, "calibrate_network", compute_checksum)


@pytest.fixture
def fast_training(reduced_overhead, fake_int8_calibration, monkeypatch):
    """Real optimization, without the ONNX conversion and the plots that dominate a short run."""
    monkeypatch.setattr(loop, "write_curves", lambda history, output_directory: None)


@pytest.fixture
def train_until_interrupted():
    """A function that calls `train_model`, and interrupts it after half of the budget."""

    def raise_after_half(progress):
        if progress > 0.5:
            raise KeyboardInterrupt

    def run_training(data, output_directory, config, on_message=print):
        with pytest.raises(KeyboardInterrupt):
            trainer.train_model(
                data, output_directory, config, on_message=on_message, on_progress=raise_after_half
            )

    return run_training
