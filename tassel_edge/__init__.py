"""Count maize tassels in drone imagery.

Importing this package loads NumPy, OpenCV and msgspec. Backends and decoders load on first use.
"""

import logging

from tassel_edge.detections import Detections, DetectionWarning
from tassel_edge.detector import Detector
from tassel_edge.detector_config import DetectorConfig
from tassel_edge.errors import (
    BackendUnavailableError,
    DatasetError,
    MediaError,
    ModelError,
    SettingError,
    TasselError,
    TooCoarseError,
    WarningMessage,
)

__all__ = [
    "BackendUnavailableError",
    "DatasetError",
    "DetectionWarning",
    "Detections",
    "Detector",
    "DetectorConfig",
    "MediaError",
    "ModelError",
    "SettingError",
    "TasselError",
    "TooCoarseError",
    "WarningMessage",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
