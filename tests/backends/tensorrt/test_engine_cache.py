"""Looking up and writing cached engines."""

import json
import logging
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import read_model_without_checksum, run_cli
from tassel_edge import Detector
from tassel_edge.backends import registry
from tassel_edge.cli.detect import app as detect_app
from tassel_edge.io.files import write_atomically
from tassel_edge.model_registry import resolve_model_path
from tassel_engines.builder import build_engine
from tassel_engines.optimization_profile import ShapeOptions

SMALL_SHAPES = ShapeOptions(max_size_hw=(320, 320), max_batch=2)


@pytest.fixture(autouse=True)
def onnxruntime_fallback(monkeypatch):
    """Fall back to ONNX Runtime on a cache miss, because OpenVINO takes longer to load a model."""
    monkeypatch.setattr(registry, "CPU_BACKENDS", ("onnxruntime",))


def get_selection(model=None):
    """Return the selected engine's precision, or "cpu", and the detector's warnings as text."""
    with Detector(model) as detector:
        precision = detector.precision if detector.backend == "tensorrt" else "cpu"
        return precision, " ".join(map(str, detector.warnings))


def test_cache_miss_warns_once_with_build_command(fake_gpu):
    assert "`tassel-build swift-fp16 --target native`" in get_selection()[1]
    assert run_cli(detect_app, "missing.jpg").stderr.count("--target native") == 1


def test_engine_selection_prefers_fp16_regardless_of_file_times(fake_gpu):
    int8_path = build_engine("swift-int8", shapes=SMALL_SHAPES).path
    assert get_selection() == ("int8", "")

    fp16_path = build_engine(shapes=SMALL_SHAPES).path
    for oldest_path in (fp16_path, int8_path):
        os.utime(oldest_path, (0, 0))
        assert get_selection() == ("fp16", "")
    assert get_selection("swift-fp16") == ("fp16", "")
    assert get_selection("swift-int8") == ("int8", "")


def test_cache_is_keyed_by_model_digest(fake_gpu, tmp_path):
    build_engine(shapes=SMALL_SHAPES)
    model = resolve_model_path("swift-fp16", ".onnx").read_bytes()
    editable_model = read_model_without_checksum("swift-fp16")
    modified_metadata = re.sub(rb'"threshold":0\.\d', b'"threshold":0.9', editable_model)
    modified_weights = bytearray(editable_model)
    modified_weights[len(model) // 2] ^= 1
    path = tmp_path / "model.onnx"

    path.write_bytes(model)
    assert get_selection(path) == ("fp16", "")
    for content in (modified_metadata, modified_weights):
        path.write_bytes(content)
        assert get_selection(path)[0] == "cpu"


def test_cache_is_keyed_by_library_version_and_gpu_name(fake_gpu):
    build_engine(shapes=SMALL_SHAPES)

    sys.modules["tensorrt"].__version__ = "10.16.1"
    assert "this machine has TensorRT 10.16.1" in get_selection()[1]
    fake_gpu.name = "RTX A5000"
    assert "No engine is cached for RTX A5000" in get_selection()[1]


def test_cache_logs_miss_and_hit(fake_gpu, caplog):
    caplog.set_level(logging.INFO, "tassel_edge.backends.tensorrt.engine_cache")

    get_selection()
    assert "Engine cache miss" in caplog.text
    engine_path = build_engine(shapes=SMALL_SHAPES).path
    get_selection()
    assert re.search(f"Engine cache hit.*{re.escape(engine_path.name)}", caplog.text)


def test_concurrent_durable_writes_produce_one_complete_synced_file(tmp_path, monkeypatch):
    path = tmp_path / "a.engine"
    synced_inodes = set()
    original_fsync = os.fsync

    def record_fsync(descriptor):
        original_fsync(descriptor)
        synced_inodes.add(os.fstat(descriptor).st_ino)

    def write_file(value):
        with write_atomically(path, durable=True) as temporary_path:
            temporary_path.write_text(json.dumps([value] * 100_000))

    monkeypatch.setattr(os, "fsync", record_fsync)
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(write_file, range(16)))

    assert len(set(json.loads(path.read_text()))) == 1
    assert list(tmp_path.iterdir()) == [path]
    assert {path.stat().st_ino, tmp_path.stat().st_ino} <= synced_inodes
