"""Trial plots: their outlines, counts, statistics and tasseling dates."""
