"""File access that all packages share: bounded reads, atomic writes, CSV and output directories."""
