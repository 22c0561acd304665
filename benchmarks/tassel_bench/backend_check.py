"""Checking which backends are usable on this machine."""

from pathlib import Path

import numpy as np

from tassel_edge import Detector, TasselError
from tassel_edge.backends.registry import BACKENDS, ENGINE_BACKENDS


def check_backends(
    model: str | Path | None = None, engine_path: Path | None = None
) -> dict[str, str | None]:
    """Run one detection on every backend.

    Args:
        model: A model file or a bundled model name. Defaults to swift.
        engine_path: An engine for the TensorRT backends to run instead of `model`.

    Returns:
        The error message of each backend by name, or None if it succeeded.
    """
    errors = {}
    for backend in BACKENDS:
        backend_model = engine_path if engine_path and backend in ENGINE_BACKENDS else model
        errors[backend] = _check_backend(backend_model, backend)
    return errors


def _check_backend(model: str | Path | None, backend: str) -> str | None:
    try:
        with Detector(model, backend=backend) as detector:
            detector.detect(np.zeros((64, 64, 3), np.uint8))
    except TasselError as error:
        return str(error)
    return None
