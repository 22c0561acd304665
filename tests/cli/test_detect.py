import csv
import errno
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from simulators.media import to_pillow_image
from support import run_cli, write_video
from tassel_edge.cli.detect import app
from tassel_edge.datasets.labels import read_dataset
from tassel_edge.datasets.render import render_field
from tassel_edge.media.video import read_frames

pytestmark = pytest.mark.usefixtures("shared_detector")

HEIGHT = 256
WIDTH = 384


@pytest.fixture(scope="module")
def small_field():
    return render_field(1, size_hw=(HEIGHT, WIDTH), tassel_px=31)


@pytest.fixture(scope="module")
def camera_images(small_field):
    """One image for each camera directory, at two different scales."""
    distant_field = render_field(size_hw=(HEIGHT, WIDTH), tassel_px=20)
    return {"=1": small_field.image_bgr, "2": distant_field.image_bgr}


@pytest.fixture
def sd_card(tmp_path, camera_images, monkeypatch):
    """The working directory, with two camera directories that use the same file name."""
    monkeypatch.chdir(tmp_path)
    for directory_name, image in camera_images.items():
        (tmp_path / directory_name).mkdir()
        cv2.imwrite(f"{directory_name}/DJI.JPG", image)
    (tmp_path / "2" / "._DJI.JPG").write_text("macOS sidecar")
    return tmp_path


def parse_json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_directory_counts_match_single_image_detection(sd_card, detector):
    result = run_cli(app, ".", "--json")

    records = parse_json_lines(result)
    assert result.exit_code == 0
    assert [record["source"] for record in records] == ["2/DJI.JPG", "=1/DJI.JPG"]
    for record in records:
        assert record["count"] == len(record["boxes"]) == len(detector.detect(record["source"])) > 0
        assert (record["width"], record["height"]) == (WIDTH, HEIGHT)
        assert record["backend"] == detector.backend
    assert detector.backend in result.stderr
    assert "FPS" in result.stderr


def test_outputs_have_unique_names_and_are_excluded_from_rerun(sd_card):
    original_bytes = {path: path.read_bytes() for path in sd_card.rglob("*.JPG")}

    for _ in range(2):
        assert run_cli(app, ".", "-o", "2").exit_code == 0

    assert all(path.read_bytes() == content for path, content in original_bytes.items())
    output_names = sorted(path.name for path in sd_card.glob("2/*.jpg"))
    assert output_names == ["DJI-2.boxes.jpg", "DJI.boxes.jpg"]
    assert [row["source"] for row in read_csv_rows("2/counts.csv")] == ["2/DJI.JPG", "'=1/DJI.JPG"]


def test_invalid_files_produce_one_error_line_each_and_are_skipped(sd_card, small_field, capfd):
    png = cv2.imencode(".png", small_field.image_bgr)[1].tobytes()
    jpeg = cv2.imencode(".jpg", small_field.image_bgr)[1].tobytes()
    invalid_files = {
        "empty.jpg": b"",
        "empty.mp4": b"",
        "text.jpg": b"hello",
        "text.mp4": b"hello",
        "truncated.jpg": jpeg[: len(jpeg) // 2],
        "truncated.png": png[: len(png) // 2],
    }
    for name, content in invalid_files.items():
        (sd_card / "2" / name).write_bytes(content)
    (sd_card / "empty_directory").mkdir()
    invalid_sources = ["missing.jpg", "missing.mp4", "empty_directory"]

    result = run_cli(app, *invalid_sources, "2", "=1", "--json")

    assert result.exit_code == 1
    assert capfd.readouterr() == ("", "")  # C libraries write directly to the file descriptors
    *error_lines, _summary_line = result.stderr.splitlines()
    for name, line in zip([*invalid_sources, *invalid_files], error_lines, strict=True):
        assert name in line
    counted = [record["source"] for record in parse_json_lines(result) if "error" not in record]
    assert counted == ["2/DJI.JPG", "=1/DJI.JPG"]


def test_video_produces_record_per_frame_and_annotated_video(tmp_path, small_field):
    image = small_field.image_bgr
    video = write_video(tmp_path / "a.mp4", [np.zeros_like(image)] * 2 + [image] * 3)

    result = run_cli(app, video, "--json", "-o", tmp_path / "out")

    records = parse_json_lines(result)
    expected_counts = [0] * 2 + [len(small_field.boxes_px)] * 3
    assert [record["count"] for record in records] == pytest.approx(expected_counts, rel=0.05)
    assert [record["frame"] for record in records] == [0, 1, 2, 3, 4]
    assert result.stderr.count("warning") == 2  # once per kind, although two frames are black
    assert "underexposed" in result.stderr
    assert len(list(read_frames(tmp_path / "out" / "a.boxes.mp4"))) == 5


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code"),
    [
        (["--threshold", 40], 2),
        (["--backend", "tpu"], 2),
        (["--model", "x.onnx"], 1),
        (["-o", "2/DJI.JPG"], 2),
        (["--worst", 5], 2),
        (["--pre-label", "out", "-o", "out/counts"], 2),
    ],
)
def test_invalid_argument_produces_one_error_line(sd_card, arguments, expected_exit_code):
    result = run_cli(app, ".", *arguments)

    assert result.exit_code == expected_exit_code
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1


def test_partial_counts_are_saved_on_image_write_error(sd_card):
    (sd_card / "out" / "DJI-2.boxes.jpg").mkdir(parents=True)

    assert run_cli(app, "2", "=1", "-o", "out").exit_code == 1
    assert len((sd_card / "out" / "counts.partial.csv").read_text().splitlines()) == 3


def test_failed_or_interrupted_run_preserves_previous_counts(sd_card, monkeypatch):
    def raise_keyboard_interrupt(*_):
        raise KeyboardInterrupt

    run_cli(app, ".", "-o", "out")
    expected_counts = Path("out/counts.csv").read_text()

    missing_source_result = run_cli(app, "DCMI", "-o", "out")
    monkeypatch.setattr("tassel_edge.cli.detect_output.draw_detections", raise_keyboard_interrupt)
    interrupted_result = run_cli(app, ".", "-o", "out")

    assert Path("out/counts.csv").read_text() == expected_counts
    for result in (missing_source_result, interrupted_result):
        assert result.exit_code != 0
        assert "counts.partial.csv" in result.stderr


@pytest.mark.parametrize("directory", ["out", "out/job"])
def test_corrected_cvat_archive_is_read_from_extraction_directory(sd_card, directory):
    run_cli(app, "2", "--pre-label", "out")
    shutil.unpack_archive("out/cvat-yolo.zip", directory)
    Path(directory, "obj_train_data", "DJI.txt").write_text("0 0.5 0.5 0.1 0.1\n")

    (image,) = read_dataset(Path(directory, "obj.data"), "train").images

    assert image.count == 1


def test_symlinked_directories_are_traversed_once(sd_card):
    (sd_card / "2" / "other").symlink_to(sd_card / "=1")
    (sd_card / "2" / "loop").symlink_to(sd_card / "2")

    assert len(parse_json_lines(run_cli(app, "2", "--json"))) == 2


def test_pre_labels_round_trip_in_every_format(sd_card, small_field):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated_image = to_pillow_image(np.rot90(small_field.image_bgr[:200]))
    rotated_image.save("rotated #1.jpg", exif=exif, quality=95)

    result = run_cli(app, ".", "--json", "--pre-label", "out")

    records = {record["source"]: record for record in parse_json_lines(result)}
    rows = read_csv_rows("out/review.csv")
    assert sorted(row["image"] for row in rows) == ["DJI-2.jpg", "DJI.jpg", "rotated #1.jpg"]
    with Image.open("out/images/rotated #1.jpg") as upright_copy:
        assert upright_copy.size == (WIDTH, 200)
    shutil.unpack_archive("out/cvat-yolo.zip", "cvat")
    shutil.copytree("out/images", "cvat/images")
    label_studio_tasks = Path("out/label-studio.json").read_text()
    Path("out/export.json").write_text(label_studio_tasks.replace("predictions", "annotations"))
    for label_path in ("out", "out/labels", "out/annotations", "out/export.json", "cvat"):
        dataset = read_dataset(Path(label_path), "train")
        images = {image.path.name: image for image in dataset.images}
        assert dataset.class_names == ("tassel",)
        assert dataset.warnings == []
        for row in rows:
            record = records[row["original"].lstrip("'")]
            boxes_px = images[row["image"]].get_boxes_px((record["height"], record["width"]))
            np.testing.assert_allclose(boxes_px, record["boxes"], atol=0.02)


def test_worst_selects_most_uncertain_image(tmp_path, field):
    image = field.image_bgr[:400, :400]
    cv2.imwrite(str(tmp_path / "a.png"), image)
    cv2.imwrite(str(tmp_path / "b.png"), cv2.GaussianBlur(image, (0, 0), 3))
    cv2.imwrite(str(tmp_path / "c.png"), np.zeros_like(image))
    arguments = [tmp_path, "--tassel-px", 48, "--pre-label", tmp_path / "out", "--worst", 1]

    assert run_cli(app, *arguments).exit_code == 0
    assert [path.name for path in tmp_path.glob("out/images/*")] == ["b.png"]
    assert "not empty" in run_cli(app, *arguments).stderr  # it can contain corrected labels


def test_counts_csv_with_other_columns_is_not_replaced(sd_card):
    (sd_card / "counts.csv").write_text("image,count\nDJI.JPG,12\n")

    assert run_cli(app, "2", "-o", ".").exit_code == 2
    assert (sd_card / "counts.csv").read_text().endswith("12\n")


def test_rerun_skips_pre_label_copies_and_preserves_added_column(small_field, tmp_path):
    cv2.imwrite(str(tmp_path / "a.jpg"), small_field.image_bgr)
    output_directory = tmp_path / "out"
    run_cli(app, tmp_path, "-o", output_directory, "--pre-label", tmp_path / "pre")

    for source in (tmp_path, tmp_path / "pre"):
        assert len(run_cli(app, source, "-o", output_directory).stdout.splitlines()) == 1

    counts_path = output_directory / "counts.csv"
    edited_text = counts_path.read_text().replace("count,", "count,manual count,")
    counts_path.write_text(edited_text)
    result = run_cli(app, tmp_path, "-o", output_directory)
    assert result.exit_code == 0
    (backup_path,) = output_directory.glob("backup-*/[!.]*")
    assert backup_path.read_text() == edited_text
    assert f"{backup_path.parent}: counts.csv.\n" in result.stderr


def test_manual_counts_saved_over_counts_csv_are_read_as_labels(sd_card):
    run_cli(app, "2", "-o", "2")
    Path("2/counts.csv").write_text("image,count\nDJI.JPG,12\n")

    (image,) = read_dataset(Path("2"), "val").images

    assert image.count == 12


def test_outputs_of_release_without_manifest_are_backed_up(sd_card):
    released_files = {
        "counts.csv": b"\xef\xbb\xbfsource;count;scale_source;notes\r\n2/DJI.JPG;98765;search;\r\n",
        "counts.partial.csv": b"source,count,scale_source\r\n",
        "DJI.boxes.jpg": b"annotated by the user",
    }
    Path("out").mkdir()
    for name, content in released_files.items():
        Path("out", name).write_bytes(content)

    assert run_cli(app, "2", "-o", "out").exit_code == 0

    kept_paths = [*Path("out").glob("backup-*/[!.]*"), Path("out/counts.partial.csv")]
    assert {path.name: path.read_bytes() for path in kept_paths} == released_files


def test_counts_open_in_excel_keep_their_images_and_new_rows_are_saved(sd_card, monkeypatch):
    run_cli(app, "2", "-o", "out")
    expected_files = {path: path.read_bytes() for path in Path("out").glob("[!.]*")}
    replace_path = Path.replace

    def replace_unless_open(path, destination):
        if Path("out/counts.csv") in (path, destination):
            raise PermissionError(errno.EACCES, "The file is in use", "out/counts.csv")
        return replace_path(path, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_open)
        result = run_cli(app, "=1", "-o", "out")

    assert result.exit_code == 1
    assert "Close any program" in result.stderr
    assert {path: path.read_bytes() for path in expected_files} == expected_files
    assert [row["source"] for row in read_csv_rows("out/counts.partial.csv")] == ["'=1/DJI.JPG"]
    assert run_cli(app, "=1", "-o", "out").exit_code == 0
    assert set(Path("out").glob("[!.]*")) == expected_files.keys()


def test_other_products_and_unsupported_files_are_listed(small_field, tmp_path):
    image_bgr = small_field.image_bgr[:128, :128]
    cv2.imwrite(str(tmp_path / "a.jpe"), image_bgr)
    cv2.imwrite(str(tmp_path / "b.png"), cv2.applyColorMap(image_bgr[..., 1], cv2.COLORMAP_JET))
    cv2.imwrite(str(tmp_path / "c.tif"), image_bgr[..., 1].astype(np.float32))
    (tmp_path / "a.dng").touch()

    result = run_cli(app, tmp_path, "--json")
    (tmp_path / "d.heic").touch()
    failed_result = run_cli(app, tmp_path / "d.heic", tmp_path / "b.png", "--json")

    assert (result.exit_code, result.stderr.count("skipped: ")) == (0, 3)
    assert [Path(record["source"]).name for record in parse_json_lines(result)] == ["a.jpe"]
    failure, record = parse_json_lines(failed_result)
    assert (failed_result.exit_code, "JPEG" in failure["error"], "count" in record) == (
        1,
        True,
        True,
    )
