"""The drawing routines of the 2D renderer, `tassel_edge.datasets.render`."""
