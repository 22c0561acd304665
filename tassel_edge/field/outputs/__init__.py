"""The output files of a field count."""
