"""The GPU fixtures. The conftest.py of each directory that uses them imports them."""

import functools
import gc
import sys
import warnings
from types import SimpleNamespace

import pytest

from fakes.cuda import create_cuda_bindings_driver, create_pycuda_driver
from fakes.gpu import FakeGpu
from fakes.tensorrt import create_tensorrt_module
from tassel_edge import model_loader
from tassel_edge.backends.tensorrt.library import load_library
from tassel_edge.evaluation import parity
from tassel_engines import builder

_CUDA_MODULE_NAMES = "tassel_edge.backends.cuda.cuda_bindings", "tassel_edge.backends.cuda.pycuda"
_render_cached_samples = functools.cache(parity.render_samples)


@pytest.fixture
def fake_gpu(monkeypatch, tmp_path):
    """Simulate an RTX 3090 with TensorRT 10.3 and TensorRT-RTX. A resource leak fails the test."""
    real_rtx = pytest.importorskip("tensorrt_rtx")
    gpu = FakeGpu()
    modules = {
        "cuda.bindings": SimpleNamespace(driver=create_cuda_bindings_driver(gpu)),
        "pycuda": SimpleNamespace(driver=create_pycuda_driver(gpu)),
        "tensorrt": create_tensorrt_module(gpu, real_rtx, "10.3.0"),
        "tensorrt_rtx": create_tensorrt_module(gpu, real_rtx),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(model_loader, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(parity, "RENDERED_SAMPLE_COUNT", 2)
    monkeypatch.setattr(builder, "render_samples", _render_cached_samples)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    # The fake TensorRT builds with TensorRT-RTX, in which timing caches are deprecated.
    warnings.filterwarnings("ignore", "Use (Deprecated in TensorRT-RTX|del obj)")
    _clear_import_caches()
    yield gpu
    _clear_import_caches()
    if gpu.resources:
        gc.collect()
    gpu.assert_no_leaks_or_violations()


@pytest.fixture
def block_import(monkeypatch):
    """Return a function that makes importing the named module raise `ImportError`."""

    def block_module(name):
        monkeypatch.setitem(sys.modules, name, None)
        _clear_import_caches()

    return block_module


@pytest.fixture(scope="session")
def rtx_engine_path(tmp_path_factory):
    """Return the path of a real TensorRT-RTX engine of swift-fp16 for an RTX 3090."""
    pytest.importorskip("tensorrt_rtx")
    path = tmp_path_factory.getbasetemp() / "swift-rtx3090.engine"
    if not path.exists():  # pytest calls this once for each conftest.py that imports it
        builder.build_engine(None, "rtx3090", path)
    return path


def _clear_import_caches():
    load_library.cache_clear()
    for name in _CUDA_MODULE_NAMES:
        sys.modules.pop(name, None)
