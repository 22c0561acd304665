"""Incremental visual odometry for the live count, with GPS drift correction."""
