"""Loading released, corrupt and third-party checkpoint files."""

import json
import struct
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support import JSON_VALUES, corrupt_bytes, flip_bit, run_cli, write_sparse_file
from tassel_edge import Detector, ModelError
from tassel_edge.model_checksum import CHECKSUM_KEY
from tassel_edge.model_metadata import ModelInfo
from tassel_edge.model_registry import resolve_model_path
from tassel_export import cli
from tassel_export.checkpoint import Calibration, Checkpoint
from tassel_export.exporter import export_checkpoint

pytestmark = pytest.mark.usefixtures("single_torch_thread")

# The `swift` checkpoint of the first release. It pins the format, so never regenerate it.
FORMAT_1_PATH = Path(__file__).parents[1] / "fixtures" / "format-1" / "swift.safetensors"
SWIFT_PATH = resolve_model_path("swift", ".safetensors")
SWIFT_BYTES = SWIFT_PATH.read_bytes()
HEADER_END = 8 + int.from_bytes(SWIFT_BYTES[:8], "little")


def read_metadata(path):
    """Return the metadata of the checkpoint at `path`, except for its checksum."""
    with safe_open(path, "pt") as file:
        return {key: value for key, value in file.metadata().items() if key != CHECKSUM_KEY}


def test_load_reads_every_format_1_tensor():
    expected = load_file(FORMAT_1_PATH)

    checkpoint = Checkpoint.load(FORMAT_1_PATH)

    assert len(expected) == 110
    assert checkpoint.extras == {}
    torch.testing.assert_close(
        checkpoint.network.state_dict(), expected, rtol=0, atol=0, check_dtype=False
    )


def test_load_reads_every_format_1_metadata_field():
    assert Checkpoint.load(FORMAT_1_PATH).info == ModelInfo(
        architecture="swift",
        class_names=("tassel",),
        strides=(8,),
        anchors_per_cell=1,
        size_multiple=32,
        object_px=31,
        object_m=0.17,
        halo_px=128,
        window_px=None,
        threshold=0.238,
        nms_iou=0.5,
        precision="fp32",
        int8_form=None,
        trained=True,
    )


def test_load_reads_every_format_1_calibration_entry():
    expected = json.loads(read_metadata(FORMAT_1_PATH)["calibration"])

    calibration = Checkpoint.load(FORMAT_1_PATH).calibration

    assert {key: len(entries) for key, entries in expected.items()} == {
        "ranges": 33,
        "float_layers": 2,
        "means": 12,
    }
    assert calibration.activation_ranges == {
        name: tuple(bounds) for name, bounds in expected["ranges"].items()
    }
    assert calibration.float_layers == expected["float_layers"]
    assert calibration.means == expected["means"]


def test_save_writes_format_1(tmp_path):
    path = tmp_path / "copy.safetensors"

    Checkpoint.load(FORMAT_1_PATH).save(path)

    assert read_metadata(path) == read_metadata(FORMAT_1_PATH)
    torch.testing.assert_close(load_file(path), load_file(FORMAT_1_PATH), rtol=0, atol=0)


def test_save_stores_extras_under_format_1_prefix(tmp_path):
    path = tmp_path / "resume.safetensors"

    replace(Checkpoint.load(FORMAT_1_PATH), extras={"counts": torch.arange(3)}).save(path)

    assert load_file(path)["extra/counts"].tolist() == [0, 1, 2]
    assert Checkpoint.load(path).extras["counts"].tolist() == [0, 1, 2]


@pytest.mark.usefixtures("few_samples")
def test_format_1_checkpoint_exports_in_every_precision(tmp_path, field):
    result = export_checkpoint(
        FORMAT_1_PATH, tmp_path, fp16=True, int8=True, size_hw=(480, 640), batch=1
    )

    assert len(result.parity_reports) == 4
    with Detector(tmp_path / "swift-480x640-batch1-int8.onnx", tassel_px=48) as detector:
        assert len(detector.detect(field.image_bgr)) == pytest.approx(len(field.boxes_px), rel=0.1)


def write_modified_checkpoint(path, *, weights=None, calibration=None, **info_fields):
    metadata = read_metadata(SWIFT_PATH)
    metadata["tassel_edge"] = json.dumps(json.loads(metadata["tassel_edge"]) | info_fields)
    metadata["calibration"] = calibration or metadata["calibration"]
    save_file(load_file(SWIFT_PATH) | (weights or {}), path, metadata)


def write_checkpoint_with_corrupt_weight(path):
    Checkpoint.load(FORMAT_1_PATH).save(path)
    path.write_bytes(flip_bit(path.read_bytes(), 200_000))


def write_oversized_safetensors(path):
    """Write a valid, sparse safetensors file of 100 GB, which does not fit in memory."""
    size = 10**11
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    write_sparse_file(path, 8 + len(header) + size, struct.pack("<Q", len(header)) + header)


# Each case has a function that writes the file, and a substring of the expected error message.
INVALID_CHECKPOINTS = {
    "truncated": (lambda path: path.write_bytes(SWIFT_BYTES[:-99]), "truncated"),
    "onnx": (
        lambda path: path.write_bytes(resolve_model_path("swift", ".onnx").read_bytes()),
        "not a safetensors",
    ),
    "empty": (Path.touch, "truncated"),
    "third-party": (write_oversized_safetensors, "not written by tassel-train"),
    "unknown-architecture": (
        lambda path: write_modified_checkpoint(path, architecture="yolov9"),
        "unknown architecture yolov9",
    ),
    "wrong-class-count": (
        lambda path: write_modified_checkpoint(path, class_names=["early", "late"]),
        "do not match architecture swift",
    ),
    "wrong-strides": (
        lambda path: write_modified_checkpoint(path, strides=[16]),
        "strides in the metadata must be (8,)",
    ),
    "nan-weight": (
        lambda path: write_modified_checkpoint(
            path, weights={"head.bias": torch.full([5], torch.nan)}
        ),
        "head.bias contains NaN",
    ),
    "corrupt-weight": (write_checkpoint_with_corrupt_weight, "does not match its checksum"),
    "corrupt-calibration": (
        lambda path: write_modified_checkpoint(path, calibration="[" * 100_000),
        "calibration metadata is corrupt",
    ),
    "newer-format": (
        lambda path: write_modified_checkpoint(path, tassel_edge_format=2),
        "Upgrade",
    ),
}


@pytest.mark.parametrize("case", INVALID_CHECKPOINTS)
def test_commands_report_invalid_checkpoint_in_one_line(case, tmp_path):
    write_checkpoint, expected_message = INVALID_CHECKPOINTS[case]
    path = tmp_path / "invalid.safetensors"
    write_checkpoint(path)

    for result in (
        run_cli(cli.export_app, path),
        run_cli(cli.heatmap_app, "a.jpg", "-o", tmp_path, "--checkpoint", path),
    ):
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
        assert str(path) in result.stderr
        assert expected_message in result.stderr
    assert list(tmp_path.iterdir()) == [path]
    path.unlink()  # pytest keeps its directories, and a backup tool could expand a sparse file


def test_load_rejects_pickle_file(tmp_path):
    path = tmp_path / "best.pt"
    torch.save({}, path)

    with pytest.raises(ModelError, match="pickle files are not loaded") as error_info:
        Checkpoint.load(path)

    assert error_info.value.path == path


@given(corrupt_bytes(SWIFT_BYTES[:HEADER_END]))
def test_load_with_fuzzed_header_succeeds_or_raises_model_error(tmp_path_factory, header):
    path = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    length_prefix = struct.pack("<Q", max(0, len(header) - 8))
    path.write_bytes(length_prefix + header[8:] + SWIFT_BYTES[HEADER_END:])

    try:
        outcome = Checkpoint.load(path).info.architecture
    except ModelError as error:
        outcome = str(error)

    assert outcome == "swift" or outcome.startswith(str(path))


CALIBRATION_KEYS = st.sampled_from(["ranges", "float_layers", "means", "x"])
CALIBRATION_VALUES = st.dictionaries(
    st.sampled_from(["cpu", "a/Conv"]), st.lists(st.floats()) | JSON_VALUES
)


@given(st.dictionaries(CALIBRATION_KEYS, CALIBRATION_VALUES | JSON_VALUES))
def test_calibration_from_fuzzed_json_is_valid_or_raises_model_error(fields):
    try:
        calibration = Calibration.from_json(json.dumps(fields), SWIFT_PATH)
    except ModelError:
        return

    assert all(low <= 0 <= high for low, high in calibration.activation_ranges.values())
    for values in (*calibration.activation_ranges.values(), *calibration.means.values()):
        assert torch.tensor(values, dtype=torch.float32).isfinite().all()
    for layers in calibration.float_layers.values():
        assert all(isinstance(layer, str) for layer in layers)


@pytest.mark.parametrize(
    ("fields", "invalid_key"),
    [
        ({"ranges": {"a/Conv": [1, 2]}}, "ranges"),
        ({"ranges": {"a/Conv": [-2, -1]}}, "ranges"),
        ({"ranges": {"a/Conv": [0, 1, 2]}}, "ranges"),
        ({"means": {"a/Conv": [1e39]}}, "means"),
        ({"float_layers": {"npu": []}}, "float_layers"),
        ({"activation_ranges": {}}, "activation_ranges"),
    ],
)
def test_calibration_error_names_invalid_key(fields, invalid_key):
    with pytest.raises(ModelError, match=invalid_key):
        Calibration.from_json(json.dumps(fields), SWIFT_PATH)
