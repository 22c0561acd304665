"""Inference backends."""

import os

# OpenVINO and ONNX Runtime send telemetry unless these are set before they are imported.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
