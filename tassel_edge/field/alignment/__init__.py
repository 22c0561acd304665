"""Aligning the surveys of different dates to each other."""
