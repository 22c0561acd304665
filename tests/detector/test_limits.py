"""The limits in docs/limits.md. An oversized input is rejected before its memory is allocated."""

import os
import re
import struct
import sys
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from support import run_python, write_sparse_file, write_video
from tassel_edge import Detector, MediaError
from tassel_edge.media.dji_srt import read_srt_telemetry
from tassel_edge.media.image_reader import open_image

MEMORY_LIMITED_READER = """if True:
    import resource, sys
    from pathlib import Path
    import numpy as np
    from tassel_edge import Detector, TasselError
    from tassel_edge.media.dji_srt import read_srt_telemetry
    from tassel_edge.media.image_pyramid import ImagePyramid
    from tassel_edge.media.image_reader import open_image
    from tassel_edge.media.video import read_frames

    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 150_000_000,) * 2)
    oversized_array = np.broadcast_to(np.uint8(0), (40_000, 40_000, 3))
    readers = {
        ".mp4": lambda path: next(read_frames(path)),
        ".mkv": lambda path: next(read_frames(path)),
        ".srt": read_srt_telemetry,
        ".onnx": Detector,
        ".array": lambda _: ImagePyramid.from_array(oversized_array),
    }
    for path in map(Path, sys.argv[1:]):
        try:
            readers.get(path.suffix, open_image)(path)
        except TasselError as error:
            print(error)
"""


def write_image_with_header_size(path, height, width):
    """Write a 16 x 16 image whose header declares `height` and `width`."""
    content = bytearray(cv2.imencode(path.suffix, np.zeros((16, 16, 3), np.uint8))[1])
    if path.suffix == ".jpg":
        struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, height, width)
    elif path.suffix == ".png":
        struct.pack_into(">II", content, 16, width, height)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    elif path.suffix == ".bmp":
        struct.pack_into("<II", content, 18, width, height)
    else:
        for tag, length in (256, width), (257, height):
            offset = content.index(struct.pack("<HHI", tag, 3, 1))
            struct.pack_into("<H", content, offset + 8, length)
    path.write_bytes(content)
    return path


def write_mkv_with_header_size(path, height, width):
    """Write a 400 x 300 video whose Matroska header declares `height` and `width`."""
    write_video(path, [np.zeros((300, 400, 3), np.uint8)], codec="ffv1")
    original_size = struct.pack(">2sH2sH", b"\xb0\x82", 400, b"\xba\x82", 300)
    declared_size = struct.pack(">2sH2sH", b"\xb0\x82", width, b"\xba\x82", height)
    path.write_bytes(path.read_bytes().replace(original_size, declared_size))
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS and /proc")
def test_oversized_inputs_are_rejected_within_memory_limit(tmp_path):
    jpeg_signature = b"\xff\xd8\xff"
    expected_patterns = {
        write_image_with_header_size(tmp_path / f"a{suffix}", 30_000, 30_000): "500 megapixels"
        for suffix in (".jpg", ".png", ".tif", ".bmp")
    }
    expected_patterns |= {
        write_image_with_header_size(tmp_path / "wide.png", 1, 70_000): "65,500 px per side",
        write_image_with_header_size(tmp_path / "large.tif", 15_000, 15_000): "JPEG or PNG",
        tmp_path / "a.array": "500 megapixels",
        write_mkv_with_header_size(tmp_path / "a.mkv", 15_000, 15_000): "100 (million|mega)",
        write_sparse_file(tmp_path / "large.jpg", 20 * 10**9, jpeg_signature): "2,000 MB",
        write_sparse_file(tmp_path / "zeros.jpg", 10**9): "JPEG, PNG, TIFF",
        write_sparse_file(tmp_path / "no-header.jpg", 10**9, jpeg_signature): "damaged|corrupt",
        write_sparse_file(tmp_path / "large.mp4", 20 * 10**9): "not a readable",
        write_sparse_file(tmp_path / "large.srt", 10**9): "200 MB",
        write_sparse_file(tmp_path / "large.onnx", 20 * 10**9): "2,000 MB",
    }

    result = run_python(MEMORY_LIMITED_READER, *expected_patterns)

    assert result.stderr == ""
    messages = result.stdout.splitlines()
    for (path, pattern), message in zip(expected_patterns.items(), messages, strict=True):
        assert re.search(pattern, message)
        assert path.name in message or path.suffix == ".array"


@pytest.mark.filterwarnings("error")
def test_open_image_accepts_200_megapixels_without_changing_pillow_limit(tmp_path):
    pillow_limit = Image.MAX_IMAGE_PIXELS
    path = write_image_with_header_size(tmp_path / "a.jpg", 12_240, 16_320)

    assert open_image(path).size_hw == (12_240, 16_320)
    assert pillow_limit == Image.MAX_IMAGE_PIXELS < 200e6


def test_detect_rejects_excessive_upsampling_before_decoding(tmp_path):
    path = write_image_with_header_size(tmp_path / "a.jpg", 5460, 8192)

    with (
        Detector(tassel_px=3, backend="onnxruntime") as detector,
        pytest.raises(MediaError, match=r"a\.jpg.*tassel-px"),
    ):
        detector.detect(path)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [("-->" * 1_000_001, "1,000,000 cues"), ("00:00:01,000 -->\n" + ", D " * 999, "2,000 char")],
    ids=["cues", "characters"],
)
def test_read_srt_telemetry_rejects_oversized_file(tmp_path, text, pattern):
    (tmp_path / "a.srt").write_text(text)

    with pytest.raises(MediaError, match=pattern):
        read_srt_telemetry(tmp_path / "a.srt")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="requires named pipes")
def test_open_image_rejects_named_pipe_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")

    with pytest.raises(MediaError, match="not a regular file"):
        open_image(tmp_path / "a.jpg")
