"""Building TensorRT engines from the ONNX files that tassel-export writes, without torch."""
