"""Reading and validating engine metadata, and checking an engine's compatibility."""

import json
import re
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import (
    JSON_VALUES,
    corrupt_bytes,
    flip_bit,
    requires_no_gpu,
    run_cli,
    run_python,
    write_sparse_file,
)
from tassel_bench.cli import app as bench_app
from tassel_edge import BackendUnavailableError, Detector, ModelError, TasselError
from tassel_edge.backends.cuda.base import Gpu
from tassel_edge.backends.tensorrt.engine_metadata import (
    EngineInfo,
    get_platform_name,
    is_engine,
    read_engine_info,
)
from tassel_edge.model_checksum import CHECKSUM_PLACEHOLDER, fill_checksum
from tassel_edge.model_metadata import read_model_info
from tassel_edge.model_registry import resolve_model_path
from tassel_engines.builder import build_engine
from tassel_engines.cli import app as build_app
from tassel_engines.optimization_profile import ShapeOptions

# The first 2,048 bytes of an engine from release 0.1.0, with the header's size field set to match:
# tassel-build swift-int8 --target rtx3090 --max-size 480x640 --max-batch 2
FORMAT_1_PATH = Path(__file__).parents[2] / "fixtures/format-1/swift-int8-rtx3090.engine"
ENGINE_INFO = EngineInfo(
    library_name="tensorrt_rtx",
    library_version="1.0.0",
    platform=get_platform_name(),
    gpu_name="GeForce RTX 3090",
    capability="8.6",
    source_sha256="ab" * 32,
    build_arguments=["swift-fp16"],
)
STORED_FIELDS = {"tassel_edge_engine": 1, **msgspec.to_builtins(ENGINE_INFO)}
MODEL_INFO = read_model_info(resolve_model_path("swift-fp16", ".onnx"))
NETWORK_NAME = ENGINE_INFO.to_network_name(MODEL_INFO).encode()


def create_plan(network_name):
    """Return `network_name` after a TensorRT-RTX header with the magic number and the size."""
    return b"vtrt".ljust(16) + (24 + len(network_name)).to_bytes(8, "little") + network_name


def create_plan_with_field(key, value):
    return create_plan(json.dumps(STORED_FIELDS | {key: value}).encode())


@pytest.fixture
def engine_path(tmp_path):
    return tmp_path / "a.engine"


def test_format_1_engine_decodes_every_field():
    assert is_engine(FORMAT_1_PATH)
    assert read_engine_info(FORMAT_1_PATH) == EngineInfo(
        library_name="tensorrt_rtx",
        library_version="1.7.1.116",
        platform="Linux x86_64",
        gpu_name="GeForce RTX 3090",
        capability="8.6",
        source_sha256="930f9e46f35408ff515fdcb521e5721087d4b72759ddde774a8188009fc2fe52",
        build_arguments=["swift-int8-tensorrt", "--max-size", "480x640", "--max-batch", "2"],
    )
    assert json.loads(read_model_info(FORMAT_1_PATH).to_json()) == {
        "tassel_edge_format": 1,
        "architecture": "swift",
        "class_names": ["tassel"],
        "strides": [8],
        "anchors_per_cell": 1,
        "size_multiple": 32,
        "object_px": 31,
        "object_m": 0.17,
        "halo_px": 128,
        "window_px": None,
        "threshold": 0.238,
        "nms_iou": 0.5,
        "precision": "int8",
        "int8_form": "tensorrt",
        "trained": True,
    }


def test_format_1_engine_info_encodes_to_identical_bytes():
    network_name = read_engine_info(FORMAT_1_PATH).to_network_name(MODEL_INFO)

    engine_json = network_name.removesuffix(MODEL_INFO.to_json() + CHECKSUM_PLACEHOLDER)
    assert engine_json.encode() in FORMAT_1_PATH.read_bytes()


@pytest.mark.parametrize("model_name", ["swift-fp16", "玉米.onnx", "Ma\udcefs.onnx"], ids=ascii)
def test_engine_info_round_trips(engine_path, model_name):
    engine_info = msgspec.structs.replace(ENGINE_INFO, build_arguments=[model_name])
    plan = create_plan(engine_info.to_network_name(MODEL_INFO).encode())
    engine_path.write_bytes(fill_checksum(plan))

    assert read_engine_info(engine_path) == engine_info


@pytest.mark.parametrize(
    "plans",
    [
        pytest.param(corrupt_bytes(create_plan(NETWORK_NAME)), id="plan"),
        pytest.param(corrupt_bytes(NETWORK_NAME).map(create_plan), id="network-name"),
        pytest.param(
            st.builds(create_plan_with_field, st.sampled_from(list(STORED_FIELDS)), JSON_VALUES),
            id="field",
        ),
    ],
)
@given(st.data())
def test_fuzzed_engine_raises_one_line_error_with_path(tmp_path_factory, plans, data):
    path = tmp_path_factory.getbasetemp() / "fuzzed.engine"
    path.write_bytes(data.draw(plans))

    # No installed library has this version, so even valid metadata fails the compatibility check.
    with pytest.raises((ModelError, BackendUnavailableError)) as caught:
        read_engine_info(path).load_compatible_library(Gpu("RTX A5000", "8.6"), path)

    assert re.fullmatch(f"{re.escape(str(path))}.*", str(caught.value))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        pytest.param("source_sha256", "../" + "a" * 61, id="path-traversal-in-digest"),
        pytest.param("source_sha256", "a" * 64 + "\n", id="newline-in-digest"),
        pytest.param("builder", "os", id="unknown-library"),
        pytest.param("builder", "\udc80", id="surrogate-in-library"),
        pytest.param("gpu", "RTX\n3090", id="newline-in-gpu-name"),
        pytest.param("arguments", [1], id="non-string-argument"),
        pytest.param("unknown\nkey", 1, id="unknown-key"),
        pytest.param("\udc80", 1, id="surrogate-in-key"),
    ],
)
def test_read_engine_info_rejects_invalid_field(engine_path, key, value):
    engine_path.write_bytes(create_plan_with_field(key, value))

    with pytest.raises(ModelError, match="metadata is corrupt") as caught:
        read_engine_info(engine_path)
    assert caught.value.reason.isprintable()


@pytest.mark.parametrize("name", ["large.engine", "large.onnx"])
def test_commands_reject_100_gb_file_without_reading_it(name, tmp_path):
    path = write_sparse_file(tmp_path / name, 10**11)

    for result in (run_cli(bench_app, path), run_cli(build_app, path, "--target", "rtx3090")):
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
        assert name in result.stderr
    path.unlink()


@pytest.mark.parametrize(
    ("modify_plan", "message"),
    [
        (lambda plan: plan[:-1], "truncated"),
        (lambda plan: plan[:300], "truncated"),
        (lambda plan: b"", "truncated"),
        (lambda plan: flip_bit(plan, len(plan) - 1000), "checksum"),
        (lambda plan: plan + b"\n", "trailing bytes"),
        (lambda plan: b'\x19\0\0\0{"author": "Ultralytics"}' + plan[:300], "Ultralytics"),
        (lambda plan: plan.replace(b'_engine":1', b'_engine":2'), "Upgrade"),
    ],
)
def test_invalid_engine_is_rejected_without_gpu(rtx_engine_path, engine_path, modify_plan, message):
    engine_path.write_bytes(modify_plan(rtx_engine_path.read_bytes()))

    with pytest.raises(ModelError, match=message) as caught:
        Detector(engine_path)
    assert "tassel-build" in str(caught.value) or message == "Upgrade"


@requires_no_gpu
def test_embedded_metadata_passes_tensorrt_rtx_plan_validation(rtx_engine_path):
    """Deserialization cannot succeed without a GPU, but it validates the plan's size first."""
    script = """if True:
        import sys, tensorrt_rtx as trt
        plan = open(sys.argv[1], "rb").read()
        trt.Runtime(trt.Logger()).deserialize_cuda_engine(plan[: len(plan) - int(sys.argv[2])])
    """
    complete = run_python(script, rtx_engine_path, 0)
    truncated = run_python(script, rtx_engine_path, 1)

    assert "blobSize" in truncated.stdout + truncated.stderr
    assert "assertion" not in (complete.stdout + complete.stderr).lower()


def test_incompatible_engine_error_has_cause_and_rebuild_command(fake_gpu, block_import):
    shapes = ShapeOptions(max_size_hw=(320, 320), max_batch=2)
    path = build_engine(output=Path("my engine.plan"), shapes=shapes).path
    command = "`tassel-build swift-fp16 --max-size 320x320 --max-batch 2 --target native -o 'my "

    def get_load_error():
        with pytest.raises(TasselError) as caught:
            Detector(path)
        assert command in str(caught.value)
        return str(caught.value)

    truncated_plan = path.read_bytes()[:-9]
    path.write_bytes(truncated_plan)
    assert "does not match its checksum" in get_load_error()
    path.write_bytes(fill_checksum(truncated_plan))
    assert "cannot deserialize" in get_load_error()
    sys.modules["tensorrt"].__version__ = "10.16.1"
    assert "for TensorRT 10.3.0, but this machine has TensorRT 10.16.1" in get_load_error()
    block_import("tensorrt")
    assert "TensorRT cannot be imported" in get_load_error()
    fake_gpu.name = "Orin"
    fake_gpu.capability = 8, 7
    assert "8.6), but this machine has Orin (compute capability 8.7)" in get_load_error()
