"""The TensorRT backend, engine metadata and the engine cache."""
