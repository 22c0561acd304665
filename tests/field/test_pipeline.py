"""The options, errors and warnings of `count_field` and `tassel-count`."""

import inspect
import json
from dataclasses import fields
from datetime import date

import cv2
import numpy as np
import pytest

from simulators.flights import CameraState, write_photo
from support import run_cli
from tassel_edge import MediaError, SettingError
from tassel_edge.cli.count import app
from tassel_edge.field import Settings, count_field

MODEL_SIDE_PX = 128


@pytest.fixture(scope="module")
def ultralytics_model(tmp_path_factory):
    """A model in Ultralytics' export format, which detects an 8 px box at each pure red pixel."""
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 19]>
        yolo (float[1, 3, {MODEL_SIDE_PX}, {MODEL_SIDE_PX}] images)
            => (float[1, 5, {MODEL_SIDE_PX**2}] output0) {{
            channels = Reshape(images, channels_shape)
            red, green, blue = Split<axis = 1, num_outputs = 3>(channels)
            scores = Sub(red, blue)
            output0 = Concat<axis = 1>(boxes, scores)
        }}
    """)
    y, x = np.indices((MODEL_SIDE_PX, MODEL_SIDE_PX), np.float32).reshape(2, -1) + 0.5
    sides = np.full_like(x, 8)
    initializers = {
        "channels_shape": np.array([1, 3, -1]),
        "boxes": np.stack([x, y, sides, sides])[None],
    }
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    metadata = {
        "author": "Ultralytics",
        "task": "detect",
        "stride": "32",
        "imgsz": str([MODEL_SIDE_PX, MODEL_SIDE_PX]),
        "names": "{0: 'tassel'}",
    }
    onnx.helper.set_model_props(model, metadata)
    path = tmp_path_factory.mktemp("model") / "yolo.onnx"
    onnx.save(model, path)
    return path


@pytest.fixture
def red_pixel_photo(tmp_path):
    """The path of a photo that is 8 times as wide as the model's input, and its object count."""
    image_bgr = np.zeros((768, 1024, 3), np.uint8)
    image_bgr[20::47, 20::47, 2] = 255
    cv2.imwrite(str(tmp_path / "photo.png"), image_bgr)
    return tmp_path / "photo.png", np.count_nonzero(image_bgr)


def test_count_field_passes_window_px_to_ultralytics_model(ultralytics_model, red_pixel_photo):
    photo, expected_count = red_pixel_photo

    tiled = count_field(photo, model=ultralytics_model, window_px=MODEL_SIDE_PX)
    downscaled = count_field(photo, model=ultralytics_model)

    assert tiled.count == expected_count
    assert downscaled.count < expected_count / 2


def test_cli_passes_window_px_to_ultralytics_model(ultralytics_model, red_pixel_photo, tmp_path):
    photo, expected_count = red_pixel_photo
    options = "--model", ultralytics_model, "--window-px", MODEL_SIDE_PX, "--threads", 1

    result = run_cli(app, photo, "-o", tmp_path / "out", "--json", *options)

    assert json.loads(result.stdout)["count"] == expected_count


def test_task_key_includes_window_px_and_excludes_threads(
    ultralytics_model, red_pixel_photo, executed_tasks, tmp_path
):
    def count_executed_tasks(**options):
        executed_tasks.clear()
        count_field(red_pixel_photo[0], tmp_path / "out", model=ultralytics_model, **options)
        return len(executed_tasks)

    assert count_executed_tasks(window_px=512, threads=1) == 1
    assert count_executed_tasks(window_px=512, threads=2) == 0
    assert count_executed_tasks(window_px=640, threads=1) == 1


def test_count_field_documents_every_setting_as_a_parameter():
    parameters = inspect.signature(count_field).parameters

    assert {field.name for field in fields(Settings)} < set(parameters)
    assert all(f"{name}: " in count_field.__doc__ for name in parameters)


@pytest.mark.parametrize(
    ("options", "expected_parameters"),
    [
        ({"altitude_m": 0}, ("altitude_m",)),
        ({"canopy_height_m": 250}, ("canopy_height_m",)),
        ({"canopy_height_m": float("nan")}, ("canopy_height_m",)),
        ({"altitude_m": 2}, ("canopy_height_m", "altitude_m")),
        ({"fov_deg": 170}, ("fov_deg",)),
        ({"hand_counts": "counts.csv"}, ("hand_counts", "plots")),
        ({"threads": 0}, ("threads",)),
    ],
)
def test_invalid_option_error_lists_parameters(options, expected_parameters, tmp_path):
    with pytest.raises(SettingError) as error:
        count_field(tmp_path, **options)

    assert error.value.parameters == expected_parameters


def test_count_field_rejects_mismatched_date_count(tmp_path):
    with pytest.raises(SettingError, match=r"--date.*expected 1, got 2"):
        count_field(tmp_path, dates=[date(2027, 7, 10), date(2027, 7, 20)])


def test_cli_reports_unreadable_files_and_counts_the_others(survey_photos, tmp_path):
    photo = survey_photos[0]
    truncated = tmp_path / "truncated.jpg"
    truncated.write_bytes(photo.read_bytes()[:9000])

    result = run_cli(app, photo, truncated, tmp_path / "missing.mp4", "-o", tmp_path / "out")

    assert (result.exit_code, result.stderr.count("error: ")) == (1, 2)
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["count"] > 50
    assert "2 files that failed" in summary["warnings"][-1]


def test_empty_count_error_has_path_of_first_failure(tmp_path):
    (tmp_path / "a.lrf").touch()
    (tmp_path / "b.sqlite").write_text("not a database" * 99)

    with pytest.raises(MediaError, match=r"corrupt.*1 other input skipped") as error:
        count_field(tmp_path)

    assert error.value.path == tmp_path / "b.sqlite"
    assert "b.sqlite" not in error.value.reason


def test_warnings_are_strings_with_kinds(crop_bgr, tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), crop_bgr)

    result = count_field([tmp_path / "a.png", tmp_path / "missing.png"], scout=True)

    assert all(isinstance(warning, str) and warning.kind for warning in result.warnings)
    assert [warning.kind for warning in result.warnings[-4:]] == [
        "inputs-failed",
        "georeferencing-required",
        "scouting-only",
        "scouting-without-plots",
    ]


def test_zero_focal_length_gives_no_area_and_a_warning(crop_bgr, tmp_path):
    photo = write_photo(tmp_path / "a.jpg", crop_bgr, CameraState(1, 1), CalibratedFocalLength=0)

    result = count_field(photo)

    assert result.area_m2 is None
    assert "--fov-deg" in " ".join(result.warnings)
