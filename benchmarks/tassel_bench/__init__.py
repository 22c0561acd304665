"""Measuring a model's latency, throughput and power consumption on this machine."""
