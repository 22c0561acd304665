"""Conversion to ONNX, and graph optimization passes."""
