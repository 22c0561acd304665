"""Scoring how much an image would benefit from manual correction."""

import numpy as np

from tassel_edge.array_types import Float32Array


def compute_uncertainty(scores: Float32Array, threshold: float) -> float:
    """Return the sum of the squared uncertainties of the detections in one image.

    Uncertainty is 1 at `threshold`, where a true and a false positive are equally likely, and
    decreases linearly to 0 at scores 0 and 1. Of six candidate measures, this one correlated best
    with the error count, on both tassels and wheat heads.

    Args:
        scores: The detection scores, including those below `threshold`.
        threshold: The minimum score of a counted detection.
    """
    uncertainties = np.interp(scores, (0, threshold, 1), (0, 1, 0))
    return float((uncertainties**2).sum())
