"""File writers, metrics and Hypothesis strategies that several tests share."""

import subprocess
import sys

import av
import cv2
import numpy as np
import pytest
from hypothesis import strategies as st
from PIL import ExifTags, Image
from typer.testing import CliRunner

from simulators.media import to_pillow_image
from tassel_edge.datasets.render import render_field
from tassel_edge.inference.nms import compute_iou
from tassel_edge.model_registry import resolve_model_path
from tassel_edge.system import has_nvidia_driver

requires_no_gpu = pytest.mark.skipif(has_nvidia_driver(), reason="requires a machine without a GPU")


def run_cli(app, *arguments):
    return CliRunner().invoke(app, [str(a) for a in arguments], catch_exceptions=False)


def run_python(code, *arguments):
    """Run `code` in a subprocess, to observe its imports, memory and native stderr output."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def compute_recall(true_boxes, boxes):
    return (compute_iou(true_boxes[:, None], boxes) > 0.5).any(axis=1).mean()


def resize_image(image, factor):
    return cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


def write_drone_photo(path, image_bgr, gsd_m):
    """Write a JPEG tagged with a 24 mm lens and the altitude that gives `gsd_m`."""
    height_m = gsd_m * np.hypot(*image_bgr.shape[:2]) * 24 / np.hypot(36, 24)
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 24
    xmp = f'<rdf:Description drone-dji:RelativeAltitude="+{height_m:.3f}"/>'.encode()
    to_pillow_image(image_bgr).save(path, exif=exif, xmp=xmp, quality=95)
    return path


def write_geotiff(path, image_bgr, step, geo_keys=((1024, 1),)):
    """`step` is the pixel size in map units: one number, or the width and height."""
    keys = [1, 1, 0, len(geo_keys), *(n for key, value in geo_keys for n in (key, 0, 1, value))]
    pixel_scale = (*np.broadcast_to(step, 2).tolist(), 0.0)
    to_pillow_image(image_bgr).save(path, tiffinfo={33550: pixel_scale, 34735: tuple(keys)})
    return path


def write_video(path, frames, *, codec="h264", pixels="yuv420p", options=None):
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(codec, 30, {"crf": "20"} if codec == "h264" else {})
        encoder = stream.codec_context
        (encoder.height, encoder.width), encoder.pix_fmt = frames[0].shape[:2], pixels
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.copy(), format="bgr24")))
        container.mux(stream.encode())
    return path


def write_labelled_image(directory, name, image_bgr, boxes_px, class_ids=None):
    for kind in ("images", "labels"):
        (directory / kind).mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(directory / "images" / f"{name}.png"), image_bgr)
    boxes = np.reshape(boxes_px, (-1, 4)) / (image_bgr.shape[1::-1] * 2)
    class_ids = np.zeros(len(boxes)) if class_ids is None else class_ids
    rows = np.c_[class_ids, (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]
    np.savetxt(directory / "labels" / f"{name}.txt", rows, "%g")


def write_dataset(directory, *, train=6, val=2, names=("tassel",)):
    for seed, split in enumerate(["train"] * train + ["val"] * val):
        field = render_field(seed, size_hw=(480, 480))
        class_ids = np.arange(len(field.boxes_px)) % len(names)
        write_labelled_image(
            directory / split, f"field{seed}", field.image_bgr, field.boxes_px, class_ids
        )
    (directory / "data.yaml").write_text(
        f"train: train/images\nval: val/images\nnames: {list(names)}\n"
    )
    return directory


def write_rotated_video(path, frames, times_s):
    """Write a video with a 90-degree display rotation and a variable frame rate."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", 30, {"crf": "18", "preset": "ultrafast"})
        stream.codec_context.width, stream.codec_context.height = frames[0].shape[:2]
        stream.set_display_rotation(90)
        for image, time_s in zip(frames, times_s, strict=True):
            stored = av.VideoFrame.from_ndarray(np.rot90(image, -1).copy(), format="bgr24")
            stored.pts = round(30 * time_s)
            container.mux(stream.encode(stored))
        container.mux(stream.encode())
    return path


def write_resizing_video(path, *segments):
    """Write an MPEG-TS video whose resolution changes between `segments` of frames."""
    with av.open(str(path), "w") as container:
        stream, timestamp = container.add_stream("h264", 30), 0
        stream.codec_context.height, stream.codec_context.width = segments[0][0].shape[:2]
        for frames in segments:
            encoder = av.CodecContext.create("h264", "w")
            (encoder.height, encoder.width), encoder.pix_fmt = frames[0].shape[:2], "yuv420p"
            encoder.framerate, encoder.options = 30, {"crf": "18", "preset": "ultrafast"}
            stored = [av.VideoFrame.from_ndarray(image.copy(), format="bgr24") for image in frames]
            for packet in (packet for image in (*stored, None) for packet in encoder.encode(image)):
                packet.stream, packet.pts, packet.dts = stream, timestamp, timestamp
                container.mux(packet)
                timestamp += 1
    return path


def write_sparse_file(path, size, start=b""):
    """Write a sparse file of `size` bytes that begins with `start`."""
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


def read_model_without_checksum(name):
    """Return a bundled ONNX file whose checksum is disabled, so that a test can modify it."""
    content = resolve_model_path(name, ".onnx").read_bytes()
    return content.replace(b"tassel_edge_crc32=", b"disabled_checksum=")


def flip_bit(content, offset):
    """Return `content` with the lowest bit of the byte at `offset` inverted."""
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


def corrupt_bytes(content):
    """Return a strategy that overwrites, deletes or repeats a few byte ranges of `content`."""

    def apply_edits(edits):
        result = bytearray(content)
        for offset, length, replacement in edits:
            result[offset : offset + length] = (
                result[offset : offset + length] * 2 if replacement is None else replacement
            )
        return bytes(result)

    offsets = st.integers(0, len(content) - 1)
    overwrite = st.tuples(offsets, st.binary(min_size=1, max_size=4)).map(
        lambda edit: (edit[0], len(edit[1]), edit[1])
    )
    resize = st.tuples(offsets, st.integers(1, 40), st.sampled_from([b"", None]))
    return st.lists(overwrite | resize, min_size=1, max_size=4).map(apply_edits)


UNUSUAL_FILE_NAMES = [
    b"Ma\xefs",
    "玉米".encode(),
    b"a\nb",
    b"-o",
    b"=1+1",
    b"a!b:%d?#'<i>",
    b"x" * 250,
]
EDGE_CASE_NUMBERS = st.sampled_from(
    ["0", "-1", "0/0", "1/3", "65535", "1e-320", "1e308", "9" * 400, "0." + "0" * 400 + "1"]
) | st.floats().map(str)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)
