"""Distributed data parallelism across the processes that `torchrun` starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as distributed

from tassel_edge.errors import SettingError


@dataclass(frozen=True, slots=True)
class DistributedContext:
    """The device and rank of this process. Without `torchrun`, `world_size` is 1."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only process that reports progress and writes outputs."""
        return self.rank == 0

    def broadcast_value(self, value: float) -> float:
        """Return rank 0's `value` in every process."""
        if self.world_size == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64, device=self.device)
        distributed.broadcast(tensor, src=0)
        return float(tensor)


@contextmanager
def open_distributed_context() -> Iterator[DistributedContext]:
    """Select this process's device, and initialize the process group if WORLD_SIZE exceeds 1."""
    device = _select_device()
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size == 1:
        yield DistributedContext(device)
        return
    if device.type == "cuda":
        distributed.init_process_group("nccl", device_id=device)
    else:
        distributed.init_process_group("gloo")
    try:
        yield DistributedContext(device, distributed.get_rank(), world_size)
    finally:
        distributed.destroy_process_group()


def _select_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gpu_count = torch.cuda.device_count()
    if process_count > gpu_count:
        raise SettingError(
            f"LOCAL_WORLD_SIZE ({process_count}) exceeds the GPU count ({gpu_count}), and each "
            f"process requires a separate GPU. Pass --nproc-per-node {gpu_count} to torchrun."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
