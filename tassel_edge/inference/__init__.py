"""The stages of detection: scale estimation, tiling, box decoding and NMS."""
