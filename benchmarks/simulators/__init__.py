"""Simulated flights, vehicles and power loss, for benchmarks and tests."""
