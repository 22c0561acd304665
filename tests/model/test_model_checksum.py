import zlib

from support import flip_bit
from tassel_edge.model_checksum import (
    CHECKSUM_PLACEHOLDER,
    clear_checksum,
    fill_checksum,
    has_checksum_mismatch,
)

PREFIX = bytes(range(256))
CONTENT = PREFIX + CHECKSUM_PLACEHOLDER.encode() + PREFIX


def test_fill_checksum_stores_crc32_of_content_with_placeholder():
    expected = PREFIX + b"tassel_edge_crc32=%08x" % zlib.crc32(CONTENT) + PREFIX

    assert fill_checksum(CONTENT) == expected
    assert clear_checksum(expected) == CONTENT
    assert not has_checksum_mismatch(expected)


def test_every_flipped_byte_outside_marker_is_a_mismatch():
    content = fill_checksum(CONTENT)

    undetected_offsets = [
        offset
        for offset in range(len(content))
        if not has_checksum_mismatch(flip_bit(content, offset))
    ]

    assert bytes(content[offset] for offset in undetected_offsets) == b"tassel_edge_crc32="


def test_content_without_checksum_is_accepted_unchanged():
    assert not has_checksum_mismatch(PREFIX)
    assert clear_checksum(PREFIX) == PREFIX
