"""Image registration: feature matching, keyframes, pose-graph optimization and ground control."""
