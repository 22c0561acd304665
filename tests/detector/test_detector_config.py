import dataclasses
import inspect
import math
import pickle

import pytest

from tassel_edge import Detector, DetectorConfig, SettingError


def test_config_defaults_match_detector_signature():
    parameters = inspect.signature(Detector).parameters

    expected = {name: parameter.default for name, parameter in parameters.items()}
    assert dataclasses.asdict(DetectorConfig()) == expected


def test_config_is_immutable_hashable_and_picklable():
    config = DetectorConfig(model="swift", threshold=0.4, threads=2)

    assert pickle.loads(pickle.dumps(config)) in {config}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.threads = 1


@pytest.mark.parametrize(
    ("name", "valid_values", "invalid_values"),
    [
        ("threshold", [1e-9, 1], [0, 1.01, math.nan]),
        ("tassel_px", [3, 65_500], [2.9, 65_501, math.nan]),
        ("threads", [1], [0, -1]),
        ("window_px", [64], [63, 0]),
    ],
)
def test_config_validates_range_and_names_parameter(name, valid_values, invalid_values):
    for value in valid_values:
        assert getattr(DetectorConfig(**{name: value}), name) == value
    for value in invalid_values:
        with pytest.raises(SettingError, match=f"{name}.*got {value}") as raised:
            DetectorConfig(**{name: value})
        assert raised.value.parameters == (name,)


def test_from_config_applies_arguments():
    config = DetectorConfig(model="swift-fp16", backend="onnxruntime", threshold=0.4, threads=1)

    with Detector.from_config(config) as detector:
        assert detector.config == config
        assert detector.model_path.name == "swift-fp16.onnx"
        assert (detector.backend, detector.threshold) == ("onnxruntime", 0.4)
