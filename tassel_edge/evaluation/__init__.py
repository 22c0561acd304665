"""Accuracy metrics against labels, and output parity between backends."""
