"""Running Ultralytics ONNX exports.

Ultralytics is not a dependency, so these tests use fake models with the same interface, which
detect every pure red pixel. benchmarks/peers/parity.py tests real Ultralytics models.
"""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from tassel_edge import Detector, ModelError, SettingError

INPUT_PX = 128
MAX_DETECTIONS = 30
CLASS_NAME = "spot " * 40  # long enough for a two-byte protobuf length prefix
SCORE_NODES = """
    pixels = Reshape(images, pixels_shape)
    red, green, blue = Split<axis = 1, num_outputs = 3>(pixels)
    scores = Sub(red, blue)
"""
RAW_OUTPUT_NODES = "output0 = Concat<axis = 1>(boxes_xywh, scores)"
END_TO_END_OUTPUT_NODES = """
    top_scores, top_indices = TopK(scores, max_detections)
    flat_indices = Reshape(top_indices, flat_shape)
    top_boxes = Gather<axis = 2>(boxes_ltrb, flat_indices)
    class_ids = Sub(top_scores, top_scores)
    columns = Concat<axis = 1>(top_boxes, top_scores, class_ids)
    output0 = Transpose<perm = [0, 2, 1]>(columns)
"""


def write_fake_model(path, *, end_to_end=False, task="detect"):
    output_shape = f"1, {MAX_DETECTIONS}, 6" if end_to_end else f"1, 5, {INPUT_PX**2}"
    output_nodes = END_TO_END_OUTPUT_NODES if end_to_end else RAW_OUTPUT_NODES
    model = parser.parse_model(
        '<ir_version: 10, opset_import: ["": 19]> '
        f"yolo (float[1, 3, {INPUT_PX}, {INPUT_PX}] images) => (float[{output_shape}] output0) "
        f"{{ {SCORE_NODES} {output_nodes} }}"
    )

    y, x = np.indices((INPUT_PX, INPUT_PX), np.float32).reshape(2, -1) + 0.5
    side_px = np.full_like(x, 8)
    initializers = {
        "pixels_shape": np.array([1, 3, -1]),
        "flat_shape": np.array([-1]),
        "max_detections": np.array([MAX_DETECTIONS]),
        "boxes_xywh": np.stack([x, y, side_px, side_px])[None],
        "boxes_ltrb": np.stack([x - 4, y - 4, x + 4, y + 4])[None],
    }
    model.graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in initializers.items()
    )

    metadata = {
        "author": "Ultralytics",
        "task": task,
        "stride": 32,
        "imgsz": [INPUT_PX, INPUT_PX],
        "names": {0: CLASS_NAME},
        "end2end": end_to_end,
    }
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


def draw_red_squares(size_hw, positions_xy, side_px=1):
    image_bgr = np.zeros((*size_hw, 3), np.uint8)
    for x, y in positions_xy:
        image_bgr[y : y + side_px, x : x + side_px, 2] = 255
    return image_bgr


@pytest.mark.parametrize("end_to_end", [False, True])
def test_letterboxed_boxes_map_to_image_coordinates(tmp_path, backend, end_to_end):
    model_path = write_fake_model(tmp_path / "model.onnx", end_to_end=end_to_end)
    image_bgr = draw_red_squares((100, 256), [(20, 40), (200, 80)], side_px=2)

    with Detector(model_path, backend=backend) as detector:
        detections = detector.detect(image_bgr)

    assert sorted(detections.boxes_px.tolist()) == [[13, 33, 29, 49], [193, 73, 209, 89]]
    assert detections.tassel_px is None
    assert detections.warnings == ()
    assert detector.class_names == (CLASS_NAME,)


@pytest.mark.parametrize("end_to_end", [False, True])
def test_tiled_inference_detects_every_object_once_beyond_max_detections(tmp_path, end_to_end):
    model_path = write_fake_model(tmp_path / "model.onnx", end_to_end=end_to_end)
    positions_xy = [(x, y) for x in range(5, 495, 11) for y in range(5, 295, 11)]

    with Detector(model_path, window_px=INPUT_PX) as detector:
        boxes_px = detector.detect(draw_red_squares((300, 500), positions_xy)).boxes_px

    centers_px = (boxes_px[:, :2] + boxes_px[:, 2:]) / 2
    assert sorted(centers_px.tolist()) == [[x + 0.5, y + 0.5] for x, y in positions_xy]


def test_downscaling_by_more_than_3_recommends_window_px(tmp_path):
    with Detector(write_fake_model(tmp_path / "model.onnx")) as detector:
        (warning,) = detector.detect(draw_red_squares((200, 400), [])).warnings

    assert "--window-px" in warning.message


def test_detector_rejects_unsupported_task_and_options(tmp_path):
    with pytest.raises(ModelError, match="segment"):
        Detector(write_fake_model(tmp_path / "model.onnx", task="segment"))
    with pytest.raises(SettingError):
        Detector(write_fake_model(tmp_path / "model.onnx"), tassel_px=30)
    with pytest.raises(SettingError):
        Detector(window_px=512)
