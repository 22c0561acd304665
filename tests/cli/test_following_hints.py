"""Following the command or the option that an error message recommends succeeds."""

import copy
import json
import re
import shlex
import shutil
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import cv2
import pytest

from fakes.fixtures import fake_gpu  # noqa: F401
from support import (
    flip_bit,
    run_cli,
    write_drone_photo,
    write_labelled_image,
    write_video,
)
from tassel_edge import model_registry
from tassel_edge.datasets.render import render_field
from tassel_edge.model_registry import resolve_model_path

FIELD = render_field(1, size_hw=(192, 256), tassel_px=31)
COMMAND_PATTERN = r"`(?P<command>tassel-[^`]*)`"


def run_command_line(command_line):
    command_name, *arguments = shlex.split(command_line)
    return run_cli(distribution("tassel-edge").entry_points[command_name].load(), *arguments)


def write_coarse_photo(_):
    write_drone_photo(Path("coarse.jpg"), cv2.blur(FIELD.image_bgr, (31, 31)), gsd_m=0.05)


def write_color_map(_):
    Path("maps").mkdir()
    cv2.imwrite("maps/a.png", cv2.applyColorMap(FIELD.image_bgr[..., 1], cv2.COLORMAP_JET))


def write_short_video(_):
    write_video(Path("my flight.mp4"), [FIELD.image_bgr])


def write_training_split(_):
    for index in range(2):
        field = render_field(index, size_hw=(128, 128), tassel_px=31)
        write_labelled_image(Path("my data/train"), f"{index}", field.image_bgr, field.boxes_px)


def write_mosaic(name, image_bgr):
    """Write a PNG with a world file, whose north-west corner is at 93 W, 42 N."""
    pytest.importorskip("rasterio")
    cv2.imwrite(f"{name}.png", image_bgr)
    Path(f"{name}.pgw").write_text("0.0055\n0\n0\n-0.0055\n500000\n4649776\n")
    Path(f"{name}.prj").write_text("EPSG:32615")


def write_undated_mosaics(_):
    write_mosaic("early", render_field(2, size_hw=(192, 256), tassel_px=31).image_bgr)
    write_mosaic("late", FIELD.image_bgr)


def write_plots_with_equal_ids(_):
    write_mosaic("ortho", FIELD.image_bgr)
    ring = [[-93, 42], [-92.99999, 42], [-92.99999, 41.99999], [-93, 42]]
    geometry = {"type": "Polygon", "coordinates": [ring]}
    features = [
        {"type": "Feature", "geometry": geometry, "properties": {"plot": 1, "barcode": barcode}}
        for barcode in "AB"
    ]
    Path("plots.json").write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def copy_checkpoint(request):
    request.getfixturevalue("cached_trace")
    shutil.copy(resolve_model_path("swift", ".safetensors"), "my model.safetensors")


def write_corrupt_samples(request):
    copy_checkpoint(request)
    Path("my model.samples.npz").touch()


def bundle_only_checkpoint(request):
    pytest.importorskip("tensorrt_rtx")
    copy_checkpoint(request)
    Path("bundle").mkdir()
    Path("my model.safetensors").rename("bundle/example.safetensors")
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.setattr(model_registry, "_BUNDLE_DIRECTORY", Path("bundle").resolve())


def simulate_gpu(request):
    request.getfixturevalue("fake_gpu")


def write_corrupt_engine(request):
    simulate_gpu(request)
    run_command_line("tassel-build --target native --size 320 -o 'my model.engine'")
    path = Path("my model.engine")
    path.write_bytes(flip_bit(path.read_bytes(), path.stat().st_size - 1000))


class HintCase(NamedTuple):
    """An error and the commands that follow its advice.

    Attributes:
        prepare: Takes pytest's `request`, and writes the inputs to the working directory.
        failing_command: The command line that prints the error.
        advice_pattern: A pattern that the error must match.
        next_commands: The command lines that must succeed. Their fields are the pattern's groups,
            and `original` for the failing command.
    """

    prepare: Callable | None
    failing_command: str
    advice_pattern: str
    next_commands: list[str]


HINT_CASES = {
    "coarse-photo": HintCase(
        write_coarse_photo,
        "tassel-detect coarse.jpg",
        r"set tassel_px \((?P<option>--\S+)\)",
        ["{original} {option} 31"],
    ),
    "skipped-map": HintCase(
        write_color_map,
        "tassel-detect maps",
        r"skipped: (?P<path>\S+): .* pass it as a source",
        ["tassel-detect {path}"],
    ),
    "window-for-native-model": HintCase(
        None,
        "tassel-detect photo.jpg --window-px 640",
        r"Use (?P<option>--\S+) to set the scale",
        ["tassel-detect photo.jpg {option} 31 --backend onnxruntime"],
    ),
    "8-bit-weights-on-openvino": HintCase(
        lambda _: pytest.importorskip("openvino"),
        "tassel-detect photo.jpg --model swift-int8-tensorrt --backend openvino",
        r"Use the (?P<backend>\w+) backend",
        ["{original} --backend {backend}"],
    ),
    "pre-label-video": HintCase(
        write_short_video,
        "tassel-detect 'my flight.mp4' --pre-label labels",
        COMMAND_PATTERN,
        ["{command}", "tassel-detect frames --pre-label labels"],
    ),
    "missing-split-command": HintCase(
        write_training_split,
        "tassel-eval 'my data'",
        COMMAND_PATTERN,
        ["{command}", "tassel-eval split-dataset"],
    ),
    "missing-split-option": HintCase(
        write_training_split,
        "tassel-eval 'my data'",
        r"set split \((?P<option>--\S+)\) to (?P<split>\w+)",
        ["{original} {option} {split}"],
    ),
    "undated-mosaics": HintCase(
        write_undated_mosaics,
        "tassel-count early.png late.png -o field --backend onnxruntime",
        r"set dates \((?P<option>--\S+)\)",
        ["{original} {option} 2027-07-10 {option} 2027-07-20"],
    ),
    "equal-plot-ids": HintCase(
        write_plots_with_equal_ids,
        "tassel-count ortho.png -o field --plots plots.json --backend onnxruntime",
        r"Set plot_id \((?P<option>--\S+)\) .* such as (?P<attribute>\w+)",
        ["{original} {option} {attribute}"],
    ),
    "checkpoint-as-model": HintCase(
        copy_checkpoint,
        "tassel-detect photo.jpg --model 'my model.safetensors' --backend onnxruntime",
        rf"{COMMAND_PATTERN}, and pass (?P<model>.*) as the model",
        ["{command}", "{original} --model '{model}'"],
    ),
    "corrupt-export-samples": HintCase(
        write_corrupt_samples,
        "tassel-export 'my model.safetensors'",
        r"set data \((?P<option>--\S+)\)",
        ["{original} {option} ."],
    ),
    "checkpoint-only-bundled-model": HintCase(
        bundle_only_checkpoint,
        "tassel-build example --target rtx3090",
        rf"{COMMAND_PATTERN}, and pass (?P<model>\S+)",
        ["{command}", "tassel-build {model} --target rtx3090"],
    ),
    "no-cached-engine": HintCase(
        simulate_gpu,
        "tassel-detect photo.jpg --backend tensorrt",
        COMMAND_PATTERN,
        ["{command}", "{original}"],
    ),
    "corrupt-engine": HintCase(
        write_corrupt_engine,
        "tassel-detect photo.jpg --model 'my model.engine'",
        COMMAND_PATTERN,
        ["{command}", "{original}"],
    ),
}


@pytest.fixture(scope="module")
def swift_trace():
    pytest.importorskip("torch")
    from tassel_export.checkpoint import Checkpoint
    from tassel_export.onnx_graph.conversion import convert_to_onnx

    return convert_to_onnx(Checkpoint.load().network)


@pytest.fixture
def cached_trace(swift_trace, monkeypatch):
    """Make tassel-export reuse one trace of the default model, and check it on one sample."""
    monkeypatch.setattr(
        "tassel_export.exporter.convert_to_onnx", lambda *_: copy.deepcopy(swift_trace)
    )
    monkeypatch.setattr("tassel_edge.evaluation.parity.RENDERED_SAMPLE_COUNT", 1)


@pytest.mark.usefixtures("shared_detector")
@pytest.mark.parametrize("name", HINT_CASES)
def test_following_hint_succeeds(name, request, tmp_path, monkeypatch):
    case = HINT_CASES[name]
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("photo.jpg", FIELD.image_bgr)
    if case.prepare:
        case.prepare(request)

    failure = run_command_line(case.failing_command)
    advice = re.search(case.advice_pattern, failure.stderr)

    assert failure.exit_code != 0
    assert advice, failure.stderr
    for template in case.next_commands:
        command_line = template.format(original=case.failing_command, **advice.groupdict())
        result = run_command_line(command_line)
        assert result.exit_code == 0, f"{command_line}: {result.stderr}"
