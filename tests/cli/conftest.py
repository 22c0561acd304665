from contextlib import nullcontext

import pytest

from tassel_edge.cli import common
from tassel_edge.detector_config import DetectorConfig


@pytest.fixture
def shared_detector(detector, monkeypatch):
    """Makes commands with default options reuse the session's detector, which is slow to load."""

    def open_detector(config):
        if config == DetectorConfig():
            return nullcontext(detector)
        return common.open_detector(config)

    for module_name in ("detect", "evaluate"):
        monkeypatch.setattr(f"tassel_edge.cli.{module_name}.open_detector", open_detector)
