"""Building detector architectures by name.

A name is a baseline, optional ablation switches after `+`, and an optional width multiplier after
`@`: `yolov8n+rsd`, `yolov7+g+siou@0.5`. Each paper's detector is its baseline with all switches.
"""

import re
from collections.abc import Callable, Set
from typing import NamedTuple

from tassel_edge.errors import SettingError
from tassel_export.models.base import Architecture
from tassel_export.models.dinov2 import Dinov2Detector
from tassel_export.models.resnet import ResNet18
from tassel_export.models.swift import Swift, SwiftLarge
from tassel_export.models.yolov7 import YoloV7
from tassel_export.models.yolov8 import YoloV8

__all__ = ["Architecture", "build_network"]


class _Baseline(NamedTuple):
    network_class: Callable[[int, Set[str], float], Architecture]
    switches: Set[str]
    width_step: float  # multiples of this keep every channel count an integer


_FIXED_ARCHITECTURES: dict[str, Callable[[int], Architecture]] = {
    "swift": Swift,
    "swift-large": SwiftLarge,
    "resnet18": ResNet18,
    "dinov2": Dinov2Detector,
}
_PAPER_ALIASES = {"ralsd-yolo": "yolov8n+ralsd", "tassel-yolo": "yolov7+gs+siou"}
_BASELINES = {
    "yolov8n": _Baseline(YoloV8, switches={"r", "a", "l", "s", "d"}, width_step=0.5),
    "yolov7": _Baseline(YoloV7, switches={"g", "s", "siou"}, width_step=0.125),
}
_MAX_WIDTH_MULTIPLIER = 4


def build_network(name: str, class_count: int) -> Architecture:
    """Return a randomly initialized network.

    Args:
        name: The architecture name, such as `swift`, `ralsd-yolo` or `yolov7+g@0.5`.
        class_count: The number of object classes.

    Raises:
        SettingError: If `name` has an unknown baseline, switch or width multiplier.
    """
    if name in _FIXED_ARCHITECTURES:
        return _FIXED_ARCHITECTURES[name](class_count)

    variant, _, width_text = name.lower().partition("@")
    baseline_name, _, switch_text = _PAPER_ALIASES.get(variant, variant).partition("+")
    if baseline_name not in _BASELINES:
        valid_names = ", ".join([*_FIXED_ARCHITECTURES, *_PAPER_ALIASES, *_BASELINES])
        raise SettingError(f"unknown architecture {name}. Choose one of {valid_names}.")
    baseline = _BASELINES[baseline_name]

    switches = set(re.findall(r"siou|[^+]", switch_text))
    if not switches <= baseline.switches:
        raise SettingError(
            f"architecture {name} has an unknown switch. "
            f"The switches of {baseline_name} are {', '.join(sorted(baseline.switches))}."
        )

    step = baseline.width_step
    step_counts = range(1, int(_MAX_WIDTH_MULTIPLIER / step) + 1)
    valid_widths = {f"{step * count:g}": step * count for count in step_counts}
    if width_text and width_text not in valid_widths:
        raise SettingError(
            f"the width multiplier in architecture {name} must be a multiple of {step} "
            f"and at most {_MAX_WIDTH_MULTIPLIER}, got {width_text}."
        )
    return baseline.network_class(class_count, switches, valid_widths[width_text or "1"])
