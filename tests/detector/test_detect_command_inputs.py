"""Unusual file names, sizes and orientations, tested end to end through tassel-detect."""

import csv
import json
import os

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from simulators.media import to_pillow_image
from support import (
    UNUSUAL_FILE_NAMES,
    compute_recall,
    run_cli,
    write_resizing_video,
    write_rotated_video,
    write_video,
)
from tassel_edge.cli.detect import app
from tassel_edge.datasets.render import render_field
from tassel_edge.media.video import read_frames


@pytest.fixture(scope="module")
def small_field():
    return render_field(1, size_hw=(256, 384), tassel_px=31)


def run_detect_json(*arguments):
    # ONNX Runtime loads a model faster than OpenVINO does.
    result = run_cli(app, "--json", "--backend", "onnxruntime", *arguments)
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_detect_handles_special_characters_in_file_names(small_field, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    video_bytes = write_video(tmp_path / ".a.mp4", [small_field.image_bgr]).read_bytes()
    png_bytes = cv2.imencode(".png", small_field.image_bgr)[1].tobytes()
    for stem in map(os.fsdecode, UNUSUAL_FILE_NAMES):
        (tmp_path / f"{stem}.PNG").write_bytes(png_bytes)
        (tmp_path / f"{stem}.MP4").write_bytes(video_bytes)
        (tmp_path / f"._{stem[:9]}.PNG").write_text("a macOS AppleDouble sidecar")
    output_name = os.fsdecode(b"\xe9 out")

    records = run_detect_json(".", "-o", output_name)

    assert [record["count"] for record in records] == pytest.approx(
        [len(small_field.boxes_px)] * 2 * len(UNUSUAL_FILE_NAMES), abs=2
    )
    assert all((tmp_path / record["source"]).exists() for record in records)
    output_directory = tmp_path / output_name
    assert len(list(output_directory.glob("*.boxes.*"))) == len(records)
    rows = list(csv.DictReader((output_directory / "counts.csv").read_text("utf-8").splitlines()))
    assert len(rows) == len(records)
    assert not any(row["source"].startswith(("=", "-")) for row in rows)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".bmp"])
def test_detect_counts_and_annotates_single_pixel_image(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    Image.new("RGB", (1, 1)).save(path)

    (record,) = run_detect_json(path, "-o", tmp_path)

    assert (record["count"], record["width"], record["height"]) == (0, 1, 1)
    assert (tmp_path / "a.boxes.jpg").exists()


def test_detect_applies_exif_orientation_to_boxes_and_annotated_image(small_field, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    to_pillow_image(np.rot90(small_field.image_bgr)).save(tmp_path / "a.jpg", exif=exif, quality=95)

    (record,) = run_detect_json(tmp_path / "a.jpg", "-o", tmp_path)

    assert compute_recall(small_field.boxes_px, np.array(record["boxes"])) > 0.9
    annotated = cv2.imread(str(tmp_path / "a.boxes.jpg")).astype(int)
    assert annotated.shape == small_field.image_bgr.shape == (record["height"], record["width"], 3)
    assert np.median(np.abs(annotated - small_field.image_bgr)) < 5
    left, top, right, _ = np.rint(record["boxes"][0]).astype(int)
    _, green, red = annotated[top, left:right].mean(axis=0)
    assert red > green + 40  # the box outline is magenta


def test_detect_preserves_video_rotation_and_variable_frame_rate(small_field, tmp_path):
    times_s = [0, 0.1, 0.2, 1.5]
    video = write_rotated_video(tmp_path / "a.mp4", [small_field.image_bgr] * 4, times_s)

    records = run_detect_json(video, "-o", tmp_path)

    annotated_frames = list(read_frames(tmp_path / "a.boxes.mp4"))
    assert [record["time_s"] for record in records] == pytest.approx(times_s)
    assert [frame.time_s for frame in annotated_frames] == pytest.approx(times_s)
    assert annotated_frames[0].image.size_hw == (256, 384)
    assert compute_recall(small_field.boxes_px, np.array(records[-1]["boxes"])) > 0.9


def test_detect_handles_resolution_change_within_video(small_field, tmp_path):
    image = small_field.image_bgr
    upsampled = cv2.resize(image, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    video = write_resizing_video(tmp_path / "a.ts", [image] * 2, [upsampled] * 2)

    records = run_detect_json(video, "-o", tmp_path)

    assert [record["width"] for record in records] == [384, 384, 768, 768]
    expected_counts = [len(small_field.boxes_px)] * 4
    assert [record["count"] for record in records] == pytest.approx(expected_counts, abs=2)
    assert len(list(read_frames(tmp_path / "a.boxes.mp4"))) == 4
