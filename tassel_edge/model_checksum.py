"""The checksum that is embedded in each checkpoint, ONNX file and engine. See docs/formats.md.

A writer stores `CHECKSUM_PLACEHOLDER` in any text field of its container format, and then passes
the serialized file to `fill_checksum`. A reader needs no library for that format.
"""

import zlib

_MARKER = b"tassel_edge_crc32="
_ZERO_DIGITS = b"00000000"

CHECKSUM_KEY = "tassel_edge_checksum"  # the metadata key in a checkpoint or an ONNX file
CHECKSUM_PLACEHOLDER = (_MARKER + _ZERO_DIGITS).decode()


def fill_checksum(content: bytes) -> bytes:
    """Return `content` with its CRC-32 in the digits of its `CHECKSUM_PLACEHOLDER`."""
    digits_slice = _find_digits(content)
    if digits_slice is None:
        raise ValueError(f"content does not contain {CHECKSUM_PLACEHOLDER}.")
    return _replace_digits(content, digits_slice, _compute_digits(content, digits_slice))


def clear_checksum(content: bytes) -> bytes:
    """Return the bytes that `fill_checksum` received, or `content` if it has no checksum."""
    digits_slice = _find_digits(content)
    if digits_slice is None:
        return content
    return _replace_digits(content, digits_slice, _ZERO_DIGITS)


def has_checksum_mismatch(content: bytes) -> bool:
    """Return whether `content` has a checksum, and was modified after it was computed."""
    digits_slice = _find_digits(content)
    if digits_slice is None:
        return False
    return content[digits_slice] != _compute_digits(content, digits_slice)


def _find_digits(content: bytes) -> slice | None:
    marker_offset = content.rfind(_MARKER)
    if marker_offset < 0:
        return None
    start = marker_offset + len(_MARKER)
    return slice(start, start + len(_ZERO_DIGITS))


def _compute_digits(content: bytes, digits_slice: slice) -> bytes:
    view = memoryview(content)
    checksum = 0
    for chunk in (view[: digits_slice.start], _ZERO_DIGITS, view[digits_slice.stop :]):
        checksum = zlib.crc32(chunk, checksum)
    return b"%08x" % checksum


def _replace_digits(content: bytes, digits_slice: slice, digits: bytes) -> bytes:
    view = memoryview(content)
    return b"".join([view[: digits_slice.start], digits, view[digits_slice.stop :]])
