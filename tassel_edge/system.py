"""Queries about this machine: its CPU count, NVIDIA driver and cache directory."""

import os
from pathlib import Path


def get_available_cpu_count() -> int:
    """Return the size of this process's CPU affinity set, falling back to `os.cpu_count()`."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def has_nvidia_driver() -> bool:
    """Return whether an NVIDIA driver file exists. Querying CUDA would take at least 0.1 s."""
    driver_paths = [
        Path("/dev/nvidiactl"),  # Linux
        Path("/dev/nvmap"),  # Jetson
        Path("/usr/lib/wsl/lib/libcuda.so.1"),  # WSL
        Path(os.environ.get("SYSTEMROOT", ""), "System32", "nvcuda.dll"),  # Windows
    ]
    return any(path.exists() for path in driver_paths)


def get_cache_directory() -> Path:
    """Return the `tassel-edge` directory in `XDG_CACHE_HOME`, or else in `~/.cache`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tassel-edge")
