"""Model metadata is either valid, or rejected with a `ModelError` that names the file."""

import dataclasses
import json
import math
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import JSON_VALUES, compute_recall, corrupt_bytes
from tassel_edge import Detector, ModelError
from tassel_edge.backends.base import ShapeRange
from tassel_edge.inference.tiling import plan_tiles
from tassel_edge.inference.ultralytics import UltralyticsModel
from tassel_edge.model_metadata import ModelInfo, read_model_info

# The first release wrote this file. Never regenerate it: it pins format 1.
FORMAT_1_PATH = Path(__file__).parents[1] / "fixtures" / "format-1" / "swift-int8.onnx"
MODEL_PATH = Path("m.onnx")
NATIVE_METADATA = json.loads(read_model_info(FORMAT_1_PATH).to_json())
ULTRALYTICS_METADATA = {
    "names": "{0: 'tassel'}",
    "imgsz": "[640, 640]",
    "stride": "32",
    "args": "{'nms': True}",
}


def encode_native_metadata(overrides):
    return json.dumps(NATIVE_METADATA | overrides).encode()


def encode_ultralytics_metadata(overrides):
    """Return the properties in the protobuf encoding that an ONNX file uses."""
    properties = {"author": "Ultralytics", "task": "detect"} | ULTRALYTICS_METADATA | overrides
    content = b""
    for key, text in properties.items():
        value = text.encode()
        varint = bytes([len(value) & 127 | 128, len(value) >> 7 & 127 | 128, len(value) >> 14])
        content += b"\n%c%s\x12%s%s" % (len(key), key.encode(), varint, value)
    return content


def test_format_1_fixture_decodes_every_field():
    assert dataclasses.asdict(read_model_info(FORMAT_1_PATH)) == {
        "architecture": "swift",
        "class_names": ("tassel",),
        "strides": (8,),
        "anchors_per_cell": 1,
        "size_multiple": 32,
        "object_px": 31,
        "object_m": 0.17,
        "halo_px": 128,
        "window_px": None,
        "threshold": 0.238,
        "nms_iou": 0.5,
        "precision": "int8",
        "int8_form": "cpu",
        "trained": True,
    }


def test_to_json_reproduces_format_1_bytes():
    assert read_model_info(FORMAT_1_PATH).to_json().encode() in FORMAT_1_PATH.read_bytes()


def test_to_json_stores_every_model_info_field():
    assert len(NATIVE_METADATA) == 1 + len(dataclasses.fields(ModelInfo))


def test_format_1_fixture_detects_tassels(backend, field):
    with Detector(FORMAT_1_PATH, backend=backend) as detector:
        detections = detector.detect(field.image_bgr)

    assert len(detections) == pytest.approx(len(field.boxes_px), rel=0.05)
    assert compute_recall(field.boxes_px, detections.boxes_px) > 0.95


def test_from_bytes_applies_defaults_for_optional_keys():
    required = {
        "architecture": "swift",
        "class_names": ("épi",),
        "strides": (8, 16),
        "anchors_per_cell": 1,
        "size_multiple": 32,
        "object_px": 31.5,
    }
    content = json.dumps({"tassel_edge_format": 1} | required).encode()

    assert ModelInfo.from_bytes(content, MODEL_PATH) == ModelInfo(**required)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("architecture", 1),
        ("class_names", []),
        ("class_names", "tassel"),
        ("strides", [0]),
        ("strides", [24]),
        ("anchors_per_cell", True),
        ("size_multiple", 1024),
        ("object_px", math.nan),
        ("object_px", 10**400),
        ("object_m", 0),
        ("halo_px", 16_385),
        ("window_px", 640.0),
        ("threshold", 1),
        ("nms_iou", math.nan),
        ("precision", "fp8"),
        ("int8_form", "gpu"),
        ("trained", 1),
        ("unknown_key", 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_from_bytes_names_invalid_field(key, value):
    with pytest.raises(ModelError, match=key) as raised:
        ModelInfo.from_bytes(encode_native_metadata({key: value}), MODEL_PATH)

    assert raised.value.path == MODEL_PATH


@pytest.mark.parametrize("overrides", [{"precision": "\ud800"}, {"\ud800": 1}, {"a\nb": 1}])
def test_from_bytes_reports_unprintable_text_in_one_line(overrides):
    with pytest.raises(ModelError) as raised:
        ModelInfo.from_bytes(encode_native_metadata(overrides), MODEL_PATH)

    assert str(raised.value).isprintable()


@given(
    corrupt_bytes(encode_native_metadata({}))
    | st.dictionaries(st.sampled_from(list(NATIVE_METADATA)), JSON_VALUES, max_size=2).map(
        encode_native_metadata
    )
)
def test_fuzzed_native_metadata_is_valid_or_rejected(content):
    with suppress(ModelError):
        info = ModelInfo.from_bytes(content, MODEL_PATH)

        assert 0 < info.threshold < 1
        assert ModelInfo.from_bytes(info.to_json().encode(), MODEL_PATH) == info
        assert plan_tiles((1, 3000), ShapeRange.from_input_shape(info), info)


@given(
    corrupt_bytes(encode_ultralytics_metadata({}))
    | st.dictionaries(
        st.sampled_from(list(ULTRALYTICS_METADATA)), JSON_VALUES.map(repr), max_size=2
    ).map(encode_ultralytics_metadata)
)
def test_fuzzed_ultralytics_metadata_is_valid_or_rejected(content):
    with suppress(ModelError):
        model = UltralyticsModel.from_bytes(content, MODEL_PATH)
        if model:
            assert min(*model.size_hw, model.info.size_multiple, len(model.info.class_names)) > 0


@pytest.mark.parametrize(
    "content",
    [
        b'{"tassel_edge_format":1,"strides":' + b"[" * 200_000,
        encode_ultralytics_metadata({"names": "[" * 200_000}),
        encode_ultralytics_metadata({"names": "-" * 200_000 + "1"}),
        encode_ultralytics_metadata({"imgsz": "[1000000, 1000000]"}),
    ],
    ids=["native-nesting", "ultralytics-nesting", "ultralytics-unary-minus", "ultralytics-imgsz"],
)
def test_detector_rejects_excessive_nesting_and_input_size(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)

    with pytest.raises(ModelError, match=r"m\.onnx"):
        Detector(tmp_path / "m.onnx")
