"""Benchmark input images and videos, generated from real photos with a tassel size of 62 px."""

import itertools
import shutil
from pathlib import Path

import av
import cv2

TASSEL_PX = 62
MEDIA_DIRECTORY = Path("runs/bench").resolve()


def write_frames(photo_paths, output_directory, side_px=640):
    """Write two 1280 px crops of each photo, resized to `side_px`, and return their paths.

    At 640 px, the frames are at the model's working scale.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for photo_path, offset_px in itertools.product(photo_paths, (200, 1500)):
        crop = cv2.imread(str(photo_path))[offset_px:, offset_px:][:1280, :1280]
        frame = cv2.resize(crop, (side_px, side_px), interpolation=cv2.INTER_AREA)
        path = output_directory / f"{photo_path.stem}-{offset_px}-{side_px}.jpg"
        cv2.imwrite(str(path), frame)
        paths.append(path)
    return paths


def write_photo_copies(photo_paths, output_directory, count):
    """Write `count` files that cycle through `photo_paths`, and return `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for index, photo_path in zip(range(count), itertools.cycle(photo_paths)):
        shutil.copyfile(photo_path, output_directory / f"{index:04}.jpg")
    return output_directory


def write_panning_video(photo_path, path, frame_count=240):
    """Write 1080p H.264 at 30 Mbit/s that pans and rotates over a photo, unless `path` exists."""
    if path.exists():
        return path
    photo = cv2.imread(str(photo_path))
    rate_control = {"maxrate": "30M", "bufsize": "30M", "x264-params": "nal-hrd=cbr"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", 30, {"preset": "veryfast", **rate_control})
        encoder = stream.codec_context
        encoder.width = 1920
        encoder.height = 1080
        encoder.bit_rate = 30_000_000
        for index in range(frame_count):
            photo_from_frame = cv2.getRotationMatrix2D((960, 540), 7 * index / frame_count, 1)
            photo_from_frame[0, 2] += 300 + 1500 * index / frame_count
            photo_from_frame[1, 2] += 200 + 1370 * index / frame_count
            flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
            frame = cv2.warpAffine(photo, photo_from_frame, (1920, 1080), flags=flags)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="bgr24")))
        container.mux(stream.encode())
    return path
