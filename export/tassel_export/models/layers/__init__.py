"""Network layers and blocks."""
