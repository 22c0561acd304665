"""Ground truth: reading and splitting labeled datasets, pseudo-labeling, and 2D rendering."""
