import functools
import os
from contextlib import contextmanager

import pytest
import torch
from filelock import FileLock

from export_support import VARIANTS, randomize_normalization
from support import run_cli
from tassel_edge.evaluation import parity
from tassel_export import cli
from tassel_export.checkpoint import Checkpoint


@contextmanager
def use_one_torch_thread():
    """Avoid OpenMP's spin waits, which dominate small operations when the cores are shared."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@functools.cache
def render_cached_samples(object_px, sample_count):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parity, "RENDERED_SAMPLE_COUNT", sample_count)
        return parity.render_samples(object_px)


@contextmanager
def limit_sample_count(sample_count):
    """Make the exporter run its parity checks on `sample_count` cached synthetic images."""
    render_samples = functools.partial(render_cached_samples, sample_count=sample_count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tassel_export.quantization.samples.render_samples", render_samples)
        yield


def export_once(tmp_path_factory, name, *arguments):
    """Run tassel-export once for all pytest-xdist workers, and return each variant's path."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    directory = root / f"exported-{name}"
    with FileLock(root / f"exported-{name}.lock"), use_one_torch_thread():
        if not directory.exists():
            result = run_cli(cli.export_app, *arguments, "--fp16", "--int8", "-o", directory)
            assert result.exit_code == 0, result.stderr
            assert "against PyTorch" in result.stdout
    return {variant: next(directory.glob(f"*-{variant}.onnx")) for variant in VARIANTS}


@pytest.fixture
def single_torch_thread():
    with use_one_torch_thread():
        yield


@pytest.fixture
def few_samples():
    with limit_sample_count(2):
        yield


@pytest.fixture(scope="session")
def swift_exports(tmp_path_factory):
    """The default checkpoint, exported with dynamic axes and the default parity samples."""
    return export_once(tmp_path_factory, "swift")


@pytest.fixture(scope="session")
def static_swift_exports(tmp_path_factory):
    with limit_sample_count(2):
        return export_once(tmp_path_factory, "static-swift", "--size", 640, "--batch", 2)


@pytest.fixture(scope="session")
def ralsd_exports(tmp_path_factory):
    """The bundled RALSD-YOLO, exported with dynamic axes."""
    with limit_sample_count(4):
        return export_once(tmp_path_factory, "ralsd-yolo", "ralsd-yolo")


@pytest.fixture(scope="session")
def tassel_yolo_checkpoint(tmp_path_factory):
    """The path of a narrow two-class Tassel-YOLO with seeded random weights."""
    torch.manual_seed(0)
    checkpoint = Checkpoint.create_untrained("tassel-yolo@0.125", ("early", "late"))
    randomize_normalization(checkpoint.network)
    path = tmp_path_factory.mktemp("tassel-yolo") / "tassel-yolo.safetensors"
    checkpoint.save(path)
    return path


@pytest.fixture(scope="session")
def tassel_yolo_exports(tmp_path_factory, tassel_yolo_checkpoint):
    """`tassel_yolo_checkpoint`, exported with dynamic axes."""
    with limit_sample_count(2):
        return export_once(tmp_path_factory, "tassel-yolo", tassel_yolo_checkpoint)
