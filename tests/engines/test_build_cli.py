"""The `tassel-build` command."""

import re

import pytest

from support import read_model_without_checksum, requires_no_gpu, run_cli, run_python
from tassel_edge.backends.tensorrt.engine_metadata import read_engine_info
from tassel_edge.model_metadata import read_model_info
from tassel_edge.model_registry import resolve_model_path
from tassel_engines.cli import app

pytest.importorskip("tensorrt_rtx")
FP16_PATH = resolve_model_path("swift-fp16", ".onnx")


@requires_no_gpu
def test_rtx3090_build_requires_neither_gpu_nor_torch(tmp_path):
    engine_path = tmp_path / "a.engine"
    script = """if True:
        import sys
        sys.modules["torch"] = sys.modules["onnx"] = None
        from tassel_engines.cli import app
        app()
    """

    result = run_python(script, "--target", "rtx3090", "-o", engine_path)

    assert result.returncode == 0, result.stderr
    assert len(result.stderr.splitlines()) == 2
    assert "not been run" in result.stderr
    engine_info = read_engine_info(engine_path)
    assert (engine_info.library_name, engine_info.capability) == ("tensorrt_rtx", "8.6")
    assert read_model_info(engine_path) == read_model_info(FP16_PATH)


@requires_no_gpu
@pytest.mark.parametrize("target", ["orin-nano", "orin-nx", "agx-orin", "thor"])
def test_jetson_target_without_jetson_prints_build_command(target):
    result = run_cli(app, "swift-int8", "--target", target, "--size", 640)

    assert result.exit_code == 1
    assert f"tassel-build swift-int8-tensorrt --size 640x640 --target {target}`" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--size", 100), "100"),
        (("--size", 640, "--max-size", 640), "(--max-size) are mutually exclusive"),
        (("--batch", 0), "--batch must be at least 1, got 0"),
        (("--batch", 1, "--max-batch", 2), "--batch and --max-batch are mutually exclusive"),
        (("--target", "h200"), "--target must be one of"),
        (("--max-size", 64000), "64000x64000"),
    ],
)
def test_invalid_option_prints_one_line_usage_error(arguments, message, tmp_path):
    result = run_cli(app, "--target", "rtx3090", "-o", tmp_path / "a.engine", *arguments)

    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert message in result.stderr


def test_output_cannot_overwrite_source_model(tmp_path):
    model_path = tmp_path / "model.onnx"
    model_path.write_bytes(FP16_PATH.read_bytes())

    assert run_cli(app, model_path, "--target", "rtx3090", "-o", model_path).exit_code == 2
    assert model_path.read_bytes() == FP16_PATH.read_bytes()


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (lambda model: model[:5000], "truncated"),
        (lambda model: model[5000:], "cannot load"),
        (lambda model: model.replace(b"detail.0/Relu", b"detail.0/Rel\xe9", 1), "cannot load"),
        (lambda model: model.replace(b'["tassel"]', b'["t","ss"]'), "metadata specifies"),
        (lambda _: resolve_model_path("swift", ".safetensors").read_bytes(), "not written by"),
    ],
)
def test_corrupt_model_prints_one_line_error_and_writes_no_engine(
    corrupt_model, message, tmp_path, capfd
):
    model_path = tmp_path / "model.onnx"
    model_path.write_bytes(corrupt_model(read_model_without_checksum("swift-fp16")))

    result = run_cli(app, model_path, "--target", "rtx3090", "-o", tmp_path / "a.engine")

    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert re.search(rf"model\.onnx.*{message}", result.stderr)
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == [model_path]
