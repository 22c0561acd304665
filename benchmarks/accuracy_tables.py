"""Markdown tables of relative errors."""

import numpy as np


def format_errors(errors, tolerance=None):
    """Return the mean and the largest of `errors`, and how many are within `tolerance`."""
    if not len(errors):
        return ""
    text = f"{np.mean(errors):+.1%} ({max(errors, key=abs):+.1%})"
    if tolerance is None:
        return text
    within_count = np.sum(np.abs(errors) <= tolerance)
    return f"{text}; {within_count} of {len(errors)} within {tolerance:.0%}"


def print_table(columns, rows):
    for cells in (columns, ["---"] * len(columns), *rows):
        print("|", " | ".join(cells), "|")
