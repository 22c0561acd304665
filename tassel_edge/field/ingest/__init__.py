"""Splitting sources into tasks, running detection on them, and caching the results."""
