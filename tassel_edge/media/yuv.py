"""Lazy conversion of decoded video frames to BGR, at the resolution that is requested."""

from typing import cast

import av
import cv2
import numpy as np

from tassel_edge.array_types import Float32Array, UInt8Array
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.media.pose import validate_angle

# The luma coefficients of red and blue.
_BT709_COEFFICIENTS = (0.2126, 0.0722)
_BT601_COEFFICIENTS = (0.299, 0.114)
# Keyed by FFmpeg's AVColorSpace. FFmpeg treats 2 (unspecified) as BT.601.
_LUMA_COEFFICIENTS = {
    1: _BT709_COEFFICIENTS,
    2: _BT601_COEFFICIENTS,
    5: _BT601_COEFFICIENTS,
    6: _BT601_COEFFICIENTS,
}
_FULL_COLOR_RANGE = 2  # FFmpeg's AVCOL_RANGE_JPEG


def convert_video_frame(frame: av.VideoFrame, name: str) -> ImagePyramid:
    """Return `frame` as an image with its display rotation applied. Conversion to BGR is lazy.

    Args:
        frame: The decoded frame.
        name: The path or description that error messages show.
    """
    rotation_steps = _get_rotation_steps(frame)
    supports_half_resolution = (
        frame.format.name in {"yuv420p", "yuvj420p"}
        and frame.colorspace in _LUMA_COEFFICIENTS
        and frame.height % 2 == frame.width % 2 == 0
    )

    def decode_level(downsample_factor: int) -> tuple[UInt8Array, int]:
        applied_factor = 2 if downsample_factor > 1 and supports_half_resolution else 1
        if applied_factor == 2:
            pixels = _convert_at_half_resolution(frame)
        else:
            pixels = cast(UInt8Array, frame.to_ndarray(format="bgr24"))
        return np.ascontiguousarray(np.rot90(pixels, rotation_steps), np.uint8), applied_factor

    is_transposed = rotation_steps % 2 == 1
    size_hw = (frame.width, frame.height) if is_transposed else (frame.height, frame.width)
    return ImagePyramid(size_hw, decode_level, name=name, is_video_frame=True)


def _get_rotation_steps(frame: av.VideoFrame) -> int:
    """Return the display rotation in counterclockwise steps of 90 degrees.

    A zero display matrix has no angle: PyAV raises `ValueError`, and older releases return -2**31.
    """
    try:
        return round((validate_angle(frame.rotation) or 0) / 90)
    except ValueError:
        return 0


def _convert_at_half_resolution(frame: av.VideoFrame) -> UInt8Array:
    """Return a YUV 4:2:0 frame as BGR at the resolution of its chroma planes.

    This takes a quarter of the time of a conversion at full resolution followed by a resize.
    """
    luma, *chroma = (
        np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    )
    # The worker threads of cv2.resize would busy-wait on the cores that the decoder needs.
    averaged_rows = cv2.addWeighted(luma[::2], 0.5, luma[1::2], 0.5, 0)
    even_columns, odd_columns = cv2.split(averaged_rows.reshape(len(averaged_rows), -1, 2))
    downsampled_luma = cv2.addWeighted(even_columns, 0.5, odd_columns, 0.5, 0)
    image_yuv = cv2.merge([downsampled_luma, *chroma])
    return cast(UInt8Array, cv2.transform(image_yuv, _compute_color_matrix(frame)))


def _compute_color_matrix(frame: av.VideoFrame) -> Float32Array:
    """Return the 3 x 4 affine transform from the frame's YUV to BGR."""
    red_weight, blue_weight = _LUMA_COEFFICIENTS[frame.colorspace]
    green_weight = 1 - red_weight - blue_weight
    blue_from_u = 2 * (1 - blue_weight)
    red_from_v = 2 * (1 - red_weight)
    green_from_u = -blue_weight * blue_from_u / green_weight
    green_from_v = -red_weight * red_from_v / green_weight
    bgr_from_yuv = np.array(
        [[1, blue_from_u, 0], [1, green_from_u, green_from_v], [1, 0, red_from_v]]
    )
    black_yuv = np.array([0, 128, 128])
    is_full_range = frame.color_range == _FULL_COLOR_RANGE or frame.format.name == "yuvj420p"
    if not is_full_range:
        bgr_from_yuv *= 255 / np.array([219, 224, 224])
        black_yuv[0] = 16
    return np.column_stack([bgr_from_yuv, -bgr_from_yuv @ black_yuv]).astype(np.float32)
