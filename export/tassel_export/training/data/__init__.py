"""Training samples, their sources and augmentation."""
