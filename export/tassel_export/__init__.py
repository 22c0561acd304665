"""Network architectures, training and ONNX export. This package requires PyTorch."""

import tassel_edge.backends  # noqa: F401  (disables telemetry before ONNX Runtime is imported)
