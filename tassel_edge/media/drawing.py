"""Drawing of detections on images, and JPEG encoding."""

from pathlib import Path

import cv2

from tassel_edge.array_types import UInt8Array
from tassel_edge.detections import Detections
from tassel_edge.io.files import write_atomically
from tassel_edge.media.discovery import DRAWING_MARKER

# Indexed by class ID. All of these contrast with vegetation and soil.
CLASS_COLORS_BGR = [(200, 40, 255), (255, 220, 0), (0, 150, 255), (255, 255, 255), (255, 90, 90)]
_BLACK = (0, 0, 0)
_WHITE = (255, 255, 255)
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_JPEG_COMMENT_MARKER = b"\xff\xfe"


def draw_detections(image_bgr: UInt8Array, detections: Detections) -> UInt8Array:
    """Return a copy of `image_bgr` annotated with the bounding boxes and their count.

    Args:
        image_bgr: The upright image at full resolution.
        detections: The detections in that image.
    """
    canvas = image_bgr.copy()
    short_side_px = min(detections.size_hw)
    tassel_px = detections.tassel_px or short_side_px / 40
    thickness = max(1, round(tassel_px / 28))
    boxes_px = detections.boxes_px.round().astype(int).tolist()
    for box_px, class_id in zip(boxes_px, detections.class_ids, strict=True):
        color_bgr = CLASS_COLORS_BGR[class_id % len(CLASS_COLORS_BGR)]
        cv2.rectangle(canvas, box_px[:2], box_px[2:], color_bgr, thickness)
    _draw_caption(canvas, str(len(detections)), font_scale=max(0.4, short_side_px / 800))
    return canvas


def encode_jpeg(image_bgr: UInt8Array, quality: int = 88) -> bytes:
    """Return `image_bgr` encoded as a JPEG.

    Args:
        image_bgr: The image to encode.
        quality: The JPEG quality, from 0 to 100.
    """
    _, encoded = cv2.imencode(".jpg", image_bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return encoded.tobytes()


def save_jpeg(path: Path, image_bgr: UInt8Array) -> None:
    """Write `image_bgr` atomically as a JPEG file with the comment `DRAWING_MARKER`.

    Args:
        path: The output file. Its parent directories are created.
        image_bgr: The image to encode.
    """
    content = encode_jpeg(image_bgr)
    # JFIF requires its segment to come first. A segment's length includes its own two bytes.
    offset = 4 + int.from_bytes(content[4:6], "big")
    comment = _JPEG_COMMENT_MARKER + (len(DRAWING_MARKER) + 2).to_bytes(2, "big") + DRAWING_MARKER
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content[:offset] + comment + content[offset:])


def _draw_caption(canvas: UInt8Array, text: str, font_scale: float) -> None:
    """Draw `text` in white on black in the top left corner of `canvas`."""
    thickness = max(1, round(2 * font_scale))
    margin = round(8 * font_scale)
    (width, height), _ = cv2.getTextSize(text, _FONT, font_scale, thickness)
    cv2.rectangle(canvas, (0, 0), (width + 2 * margin, height + 2 * margin), _BLACK, cv2.FILLED)
    origin_xy = (margin, height + margin)
    cv2.putText(canvas, text, origin_xy, _FONT, font_scale, _WHITE, thickness, cv2.LINE_AA)
