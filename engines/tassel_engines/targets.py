"""The build targets: each supported GPU, with its memory and batch size limits."""

from dataclasses import dataclass

from tassel_edge.backends.cuda.base import Gpu
from tassel_edge.errors import SettingError


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    """A GPU to build engines for.

    Attributes:
        gpu: The GPU, or None for the GPU in this machine.
        is_jetson: Whether the GPU is a Jetson module, whose engines cannot be cross-compiled.
        workspace_mib: The maximum scratch memory for any one layer.
        max_batch: The default maximum batch size. Buffers are allocated for the largest batch,
            and a Jetson's GPU shares its memory with the CPU.
    """

    gpu: Gpu | None
    is_jetson: bool = False
    workspace_mib: int
    max_batch: int


_ORIN_GPU = Gpu("Jetson Orin", "8.7")
# Targets that share a compute capability are in order of increasing memory.
TARGETS = {
    "rtx3090": Target(gpu=Gpu("GeForce RTX 3090", "8.6"), workspace_mib=4096, max_batch=8),
    "orin-nano": Target(gpu=_ORIN_GPU, is_jetson=True, workspace_mib=512, max_batch=1),
    "orin-nx": Target(gpu=_ORIN_GPU, is_jetson=True, workspace_mib=1024, max_batch=2),
    "agx-orin": Target(gpu=_ORIN_GPU, is_jetson=True, workspace_mib=2048, max_batch=4),
    "thor": Target(gpu=Gpu("Jetson Thor", "11.0"), is_jetson=True, workspace_mib=4096, max_batch=8),
    "native": Target(gpu=None, workspace_mib=1024, max_batch=4),
}


def get_target(name: str) -> Target:
    """Return `TARGETS[name]`, or raise `SettingError` if `name` is unknown."""
    if name not in TARGETS:
        raise SettingError(
            f"target must be one of {', '.join(TARGETS)}; got {name!r}.", parameters=["target"]
        )
    return TARGETS[name]


def select_native_target(gpu: Gpu) -> Target:
    """Return the smallest Jetson target with the compute capability of `gpu`, or else "native"."""
    for target in TARGETS.values():
        if target.is_jetson and target.gpu and target.gpu.capability == gpu.capability:
            return target
    return TARGETS["native"]
