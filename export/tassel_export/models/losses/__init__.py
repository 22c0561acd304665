"""Target assignment and loss functions."""
