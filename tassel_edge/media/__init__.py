"""Readers and writers for images, videos and GeoTIFFs, and parsers for their metadata."""
