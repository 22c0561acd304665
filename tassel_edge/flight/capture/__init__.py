"""Video capture from RTSP, V4L2, GStreamer and files."""
