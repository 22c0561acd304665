"""Coordinate transforms between images, the ground plane and WGS 84."""
