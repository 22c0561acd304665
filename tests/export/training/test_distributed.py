import os
import subprocess
import sys

import pytest
import torch

from tassel_edge import SettingError
from tassel_export.training.distributed import open_distributed_context

# Runs torchrun, with ranks that skip INT8 calibration and write checksums of their final weights
# and first batch. The ranks are forked, so that the slow imports happen once.
LAUNCHER_SCRIPT = """
import torch._dynamo
from torch.distributed import run as torchrun

from tassel_export.training import trainer
from tassel_export.training.loop import TrainingLoop

run_loop = TrainingLoop.run

def run_and_write_checksums(loop):
    checkpoint = run_loop(loop)
    images, _ = next(loop.iterate_batches(0))
    checksums = f"{checkpoint.network.head.weight.sum().item()!r} {images.sum()}"
    (loop.resume_path.parent / f"rank{loop.context.rank}").write_text(checksums)
    return checkpoint

TrainingLoop.run = run_and_write_checksums
trainer._calibrate_int8 = lambda checkpoint, dataset: checkpoint
torchrun.main()
"""
TORCHRUN_OPTIONS = [
    "--run-path",
    "--start-method=fork",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


def test_distributed_context_rejects_more_processes_than_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")

    with pytest.raises(SettingError, match="--nproc-per-node 1"), open_distributed_context():
        pass


def test_torchrun_ranks_synchronize_weights_and_read_different_batches(dataset_directory, tmp_path):
    script_path = tmp_path / "train.py"
    script_path.write_text("from tassel_export import cli; cli.train_app()")
    arguments = [
        dataset_directory,
        "-o",
        tmp_path,
        "--crops",
        "48",
        "--batch",
        "4",
        "--crop-px",
        "64",
    ]

    result = subprocess.run(
        [sys.executable, "-c", LAUNCHER_SCRIPT, *TORCHRUN_OPTIONS, script_path, *arguments],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ
        | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
    )

    assert result.stdout.splitlines() == [str(tmp_path / "swift.safetensors")], result.stderr
    assert result.stderr.count("in 2 processes") == result.stderr.count("100%  48 crops") == 1
    weight_checksums, batch_checksums = zip(
        *((tmp_path / f"rank{rank}").read_text().split() for rank in (0, 1)), strict=True
    )
    assert weight_checksums[0] == weight_checksums[1]
    assert batch_checksums[0] != batch_checksums[1]
