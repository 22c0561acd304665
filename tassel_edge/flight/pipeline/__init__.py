"""The capture, detection and counting stages of a flight, and the queues between them."""
