"""Measure each command's wall time and peak memory on small, typical and 10x typical inputs.

usage: command_scaling.py DATA [KEYWORD...]

With keywords, only the cases whose title contains one of them are run.
"""

import math
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import rasterio
from rasterio.windows import Window

import input_media

# A process inherits ru_maxrss from its parent, so a minimal process launches each command.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""
PHOTO_SIZES_HW = {"0.4": (640, 640), "20": (3648, 5472), "45": (5460, 8192), "170": (11300, 15000)}


class LazyInput:
    """A command argument whose file is written on first use, by `write(path, *arguments)`."""

    def __init__(self, name, write, *arguments):
        self._path = input_media.MEDIA_DIRECTORY / name
        self._write = write
        self._arguments = arguments

    def materialize_path(self):
        if not self._path.exists():
            self._write(self._path, *self._arguments)
        return self._path


@dataclass(frozen=True)
class InputFactory:
    """Creates the `LazyInput` of each kind from the photos of the dataset."""

    photo_paths: list[Path]

    def create_photo(self, height, width):
        return LazyInput(f"{height}x{width}.jpg", write_photo, self.photo_paths[0], height, width)

    def create_photo_directory(self, count):
        return LazyInput(
            f"photos-{count}",
            lambda path: input_media.write_photo_copies(self.photo_paths, path, count),
        )

    def create_video(self, duration_s):
        return LazyInput(
            f"{duration_s}s.mp4",
            lambda path: input_media.write_panning_video(
                self.photo_paths[0], path, 30 * duration_s
            ),
        )


def tile_image(image, height, width):
    repeats = (math.ceil(height / image.shape[0]), math.ceil(width / image.shape[1]), 1)
    return np.tile(image, repeats)[:height, :width]


def write_photo(path, source_path, height, width):
    cv2.imwrite(str(path), tile_image(cv2.imread(str(source_path)), height, width))


def write_orthomosaic(path, source_path, side_px):
    transform = rasterio.Affine(0.0028, 0, 450_000, 0, -0.0028, 4_650_000)
    options = {"tiled": True, "compress": "jpeg", "photometric": "ycbcr", "bigtiff": "yes"}
    block_bgr = tile_image(cv2.imread(str(source_path)), 4096, 4096)
    block_bands = block_bgr[..., ::-1].transpose(2, 0, 1).copy()
    with rasterio.open(
        path, "w", "GTiff", side_px, side_px, 3, "EPSG:32615", transform, "uint8", **options
    ) as file:
        for top in range(0, side_px, 4096):
            for left in range(0, side_px, 4096):
                file.write(block_bands, window=Window(left, top, 4096, 4096))


def write_survey(directory, photo_count):
    """Write a lawnmower survey with 60% overlap and 2 m GPS noise, over a long-period texture."""
    from simulators import flights
    from tassel_edge.datasets.render import render_field

    rng = np.random.default_rng(0)
    column_count = round(photo_count**0.5)
    texture = render_field(size_hw=(3000, 3200), tassel_px=31).image_bgr
    row_count = photo_count // column_count + 1
    ground = tile_image(texture, 600 + 240 * row_count, 800 + 320 * column_count)
    for index in range(photo_count):
        row, column = divmod(index, column_count)
        if row % 2:
            column = column_count - 1 - column
        top = 240 * row
        left = 320 * column
        image = ground[top:, left:][:600, :800]
        camera_state = flights.CameraState(left * 0.17 / 31, -top * 0.17 / 31)
        gps_error_m = rng.normal(0, 1.4, 2)
        flights.write_photo(directory / f"{index:05}.jpg", image, camera_state, gps_error_m)


def write_val_copies(directory, dataset_directory, count):
    for index in range(count):
        shutil.copytree(dataset_directory / "val", directory / f"val/{index}")


def generate_cases(data_directory):
    """Yield the title of each case, and its command without the `tassel-` prefix."""
    dataset_directory = data_directory / "uav-tassels"
    inputs = InputFactory(sorted(dataset_directory.glob("photos/*")))
    output = ["-o", "out"]

    for megapixels, size_hw in PHOTO_SIZES_HW.items():
        yield f"detect, {megapixels} MP", ["detect", inputs.create_photo(*size_hw), "--json"]
    yield "detect, 45 MP, annotated", ["detect", inputs.create_photo(5460, 8192), *output]
    for count in (20, 200):
        yield f"detect, {count} photos", ["detect", inputs.create_photo_directory(count), "--json"]
    yield "detect, 20 photos, annotated", ["detect", inputs.create_photo_directory(20), *output]
    yield "detect, 4 photos without tassels", ["detect", data_directory / "no-tassels/val"]
    yield "detect, 8 s of video, annotated", ["detect", inputs.create_video(8), *output]
    for count in (1, 10):
        val_copies = LazyInput(f"val-{count}", write_val_copies, dataset_directory, count)
        yield f"eval, {40 * count} tiles", ["eval", val_copies]
    yield "data frames, 8 s", ["data", "frames", inputs.create_video(8), *output]
    yield "data split, 160 tiles", ["data", "split", dataset_directory, *output]
    yield "train, fixed overhead", ["train", dataset_directory, *output, "--crops", 16]
    yield "export, Swift", ["export", "--fp16", "--int8"]
    yield "heatmap, 20 MP", ["heatmap", inputs.create_photo(3648, 5472), *output]
    yield "build, Swift", ["build", "--target", "rtx3090"]
    for duration_s in (8, 24):
        yield f"count, {duration_s} s of video", ["count", inputs.create_video(duration_s), *output]
    for count in (40, 400):
        survey = LazyInput(f"survey-{count}", write_survey, count)
        yield f"count, {count} small photos", ["count", survey, *output]
    for side_px in (8192, 32768):
        mosaic = LazyInput(f"{side_px}.tif", write_orthomosaic, inputs.photo_paths[0], side_px)
        yield f"count, orthomosaic of {side_px**2 / 1e6:,.0f} MP", ["count", mosaic, *output]


def measure_command(name, *arguments):
    """Return the wall time in seconds, and the peak memory in MB or the error output."""
    command = [
        sys.executable,
        "-c",
        LAUNCHER_SCRIPT,
        Path(sys.executable).with_name(f"tassel-{name}"),
    ]
    for argument in arguments:
        is_lazy = isinstance(argument, LazyInput)
        command.append(argument.materialize_path() if is_lazy else str(argument))
    with tempfile.TemporaryDirectory() as working_directory:
        start_s = time.perf_counter()
        process = subprocess.run(command, cwd=working_directory, capture_output=True, text=True)
        elapsed_s = time.perf_counter() - start_s
    return elapsed_s, process.stdout.strip() or process.stderr[-400:]


def main(data, *keywords):
    input_media.MEDIA_DIRECTORY.mkdir(parents=True, exist_ok=True)
    print("| Command | Seconds | Peak MB |\n|---|---|---|")
    for title, command in generate_cases(Path(data).resolve()):
        if keywords and not any(keyword in title for keyword in keywords):
            continue
        elapsed_s, peak_mb = measure_command(*command)
        print(f"| {title} | {elapsed_s:.1f} | {peak_mb} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
