"""The training pipeline, which all architectures share."""
