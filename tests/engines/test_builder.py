"""Building engines with `build_engine`."""

import shutil
import signal

import pytest

from tassel_edge import BackendUnavailableError, ModelError
from tassel_edge.backends.tensorrt.library import load_library
from tassel_edge.model_registry import resolve_model_path
from tassel_edge.system import get_cache_directory
from tassel_engines.builder import build_engine
from tassel_engines.network import BuildError, ParsedNetwork
from tassel_engines.optimization_profile import ShapeOptions

pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def default_sigint_handler():
    """Install Python's SIGINT handler. A background job starts with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_build_reports_monotonic_progress(tmp_path):
    progress = []

    build_engine(None, "rtx3090", tmp_path / "a.engine", on_progress=progress.append)

    assert progress == sorted(progress)
    assert len(set(progress)) > 5
    assert progress[-1] > 0.8
    assert [path.name for path in tmp_path.iterdir()] == ["a.engine"]


def test_sigint_cancels_build_without_writing_output(tmp_path, default_sigint_handler):
    def raise_sigint(_):
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        build_engine(None, "rtx3090", tmp_path / "a.engine", on_progress=raise_sigint)
    assert list(tmp_path.iterdir()) == []


def test_build_rejects_cpu_int8_model(tmp_path):
    model_path = shutil.copy(resolve_model_path("swift-int8", ".onnx"), tmp_path / "my-int8.onnx")

    with pytest.raises(ModelError, match=r"my-int8-tensorrt\.onnx"):
        build_engine(model_path, "rtx3090", tmp_path / "a.engine")


def test_bundled_int8_name_resolves_to_tensorrt_model(tmp_path):
    result = build_engine("swift-int8", "rtx3090", tmp_path / "a.engine")

    assert result.source_path.stem.endswith("tensorrt")


def test_parser_error_includes_node_name(tmp_path):
    model = resolve_model_path("swift-fp16", ".onnx").read_bytes()
    path = tmp_path / "unknown-operator.onnx"
    path.write_bytes(model.replace(b'"\x03Abs', b'"\x03Foo'))

    with pytest.raises(BuildError, match=r"node head/Abs \(Foo\)") as caught:
        ParsedNetwork(load_library("tensorrt_rtx"), path)
    assert "cudaError" not in str(caught.value)


def test_unwritable_output_fails_before_build(tmp_path):
    (tmp_path / "file").touch()
    progress = []

    with pytest.raises(OSError, match="file"):
        build_engine(None, "rtx3090", tmp_path / "file/a.engine", on_progress=progress.append)
    assert not progress


def test_native_build_without_libraries_reports_tensorrt_import_error(fake_gpu, block_import):
    block_import("tensorrt")
    block_import("tensorrt_rtx")

    with pytest.raises(BackendUnavailableError, match="pip install tensorrt`") as caught:
        build_engine()
    assert isinstance(caught.value.__cause__, ImportError)


def test_jetson_build_applies_target_limits_and_saves_timing_cache(fake_gpu):
    fake_gpu.name = "Orin"
    fake_gpu.capability = 8, 7
    shapes = ShapeOptions(size_hw=(320, 320))

    orin_nx_build = build_engine(None, "orin-nx", shapes=shapes)
    native_build = build_engine(None, "native", shapes=shapes)

    assert (orin_nx_build.shapes.batch, native_build.shapes.batch) == (2, 1)
    assert orin_nx_build.library == "TensorRT 10.3.0"
    assert orin_nx_build.parity.count > 20
    cached_paths = sorted(orin_nx_build.path.parent.iterdir())
    assert [path.suffix for path in cached_paths] == [".engine", ".cache"]


def test_failed_parity_check_preserves_cached_engine(fake_gpu):
    valid_build = build_engine(shapes=ShapeOptions(max_size_hw=(320, 320), max_batch=2))
    valid_plan = valid_build.path.read_bytes()
    fake_gpu.transform_output = lambda output: output / 2

    with pytest.raises(BuildError, match="failed the parity check"):
        build_engine()

    assert [path.read_bytes() for path in get_cache_directory().rglob("*.engine")] == [valid_plan]
