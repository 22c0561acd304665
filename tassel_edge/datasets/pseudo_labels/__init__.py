"""Exporting detections as pseudo-labels for correction, ranked by uncertainty."""

from tassel_edge.datasets.pseudo_labels.writer import write_pseudo_labels

__all__ = ["write_pseudo_labels"]
