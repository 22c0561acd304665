import cv2
import numpy as np
import pytest

from support import run_cli, write_labelled_image, write_video
from tassel_edge.cli.data import app
from tassel_edge.datasets.labels import read_dataset

IMAGE = np.zeros((32, 32, 3), np.uint8)
BOXES_PX = [[1, 1, 9, 9]]


def write_input_images(directory, stems):
    for stem in stems:
        write_labelled_image(directory / "in", stem, IMAGE, BOXES_PX)


def run_split(directory, *options):
    return run_cli(app, "split", directory / "in", "-o", directory / "out", *options)


def read_dataset_contents(directory):
    """Return the class names, and the labels keyed by the content of each image file."""
    dataset = read_dataset(directory, "all")
    labels = {
        image.path.read_bytes(): (image.kind, image.count, image.boxes_unit.tolist())
        for image in dataset.images
    }
    return dataset.class_names, labels


def test_frames_saves_every_nth_frame_without_overwriting(tmp_path):
    video = write_video(tmp_path / "DJI.mp4", [IMAGE] * 7)
    (tmp_path / "card2").mkdir()
    same_name_video = write_video(tmp_path / "card2" / "DJI.mp4", [IMAGE + 99] * 7)

    result = run_cli(
        app, "frames", video, video, same_name_video, "-o", tmp_path / "out", "--every", 3
    )

    assert result.exit_code == 0
    assert {path.name for path in tmp_path.glob("out/*")} == {
        f"{stem}_f{index:06}.jpg" for stem in ("DJI", "DJI-2") for index in (0, 3, 6)
    }


def test_frames_distinguishes_videos_with_same_name_and_first_frame(tmp_path):
    for gray_level in (50, 100, 150):
        video = write_video(tmp_path / "DJI.mp4", [IMAGE] * 3 + [IMAGE + gray_level] * 4)
        run_cli(app, "frames", video, "-o", tmp_path / "out", "--every", 3)
        (tmp_path / "out/DJI-2_f000000.jpg").unlink(missing_ok=True)  # users delete takeoff frames

    gray_levels = [cv2.imread(str(path)).mean() for path in tmp_path.glob("out/*_f000006.jpg")]
    assert sorted(gray_levels) == pytest.approx([50, 100, 150], abs=4)


@pytest.mark.parametrize(
    ("stem_template", "options"),
    [
        ("s{source}_f00{index}", []),
        ("s{source}_x{index}_y0064", []),
        ("s{source}_jpg.rf.a{index}c", []),
        ("s{source}-pass{index}", ["--source", r"s\d-"]),
    ],
)
def test_split_assigns_each_source_to_one_split(tmp_path, stem_template, options):
    for source in range(10):
        for index in range(3):
            stem = stem_template.format(source=source, index=index)
            write_labelled_image(tmp_path / "in", stem, IMAGE + source, BOXES_PX)

    result = run_split(tmp_path, "--test", 0.1, *options)

    assert result.stdout == "train: 21 images\nval: 6 images\ntest: 3 images\n"
    splits = [read_dataset(tmp_path / "out", split).images for split in ("train", "val", "test")]
    assert [len({image.path.name[:2] for image in images}) for images in splits] == [7, 2, 1]
    assert all(len(image.class_ids) == 1 for images in splits for image in images)


def test_split_ignores_label_studio_prefix_in_source_name(tmp_path):
    write_input_images(tmp_path, [f"e97d473{index}-one_x{index}_y0" for index in range(5)])

    assert "without leaking" in run_split(tmp_path).stderr


def test_split_preserves_majority_of_background_images(tmp_path):
    write_input_images(tmp_path, "ab")
    background_directory = tmp_path / "in" / "backgrounds"
    background_directory.mkdir()
    for stem in "cdefghij":
        cv2.imwrite(str(background_directory / f"{stem}.png"), IMAGE)

    run_split(tmp_path)

    assert len(read_dataset(tmp_path / "out", "all").images) == 10


def test_split_rejects_single_source_and_nonempty_output(tmp_path):
    write_input_images(tmp_path, [f"one_f{index}" for index in range(5)])

    assert "without leaking" in run_split(tmp_path).stderr
    assert "not empty" in run_cli(app, "split", tmp_path / "in", "-o", tmp_path).stderr


def test_split_writes_no_label_file_for_unlabeled_image(tmp_path):
    write_input_images(tmp_path, "abc")
    (tmp_path / "in" / "labels" / "b.txt").unlink()

    run_split(tmp_path)

    assert "b.png" in read_dataset(tmp_path / "out", "all").warnings[0]


@pytest.mark.parametrize(
    ("header", "row_template"),
    [("class,xmin,ymin,xmax,ymax", "ear,4,8,{},24"), ("x,y", "{},8"), ("count", "{}")],
    ids=["boxes", "points", "counts"],
)
def test_split_preserves_labels_of_duplicate_file_names(tmp_path, header, row_template):
    rows = [f"image,{header}"]
    for name, value in (("x/a.png", 10), ("y/a.png", 20), ("y/b.png", 30)):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(tmp_path / "in" / name), IMAGE + value)
        rows.append(f"{name},{row_template.format(value)}")
    (tmp_path / "in" / "truth.csv").write_text("\n".join(rows))

    run_split(tmp_path)

    assert read_dataset_contents(tmp_path / "out") == read_dataset_contents(tmp_path / "in")


def test_split_leaves_output_empty_on_write_error(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    write_input_images(tmp_path, "ab")
    monkeypatch.setattr("shutil.copyfile", raise_disk_full)

    assert run_split(tmp_path).exit_code == 1
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize("corner", ["-93.6", "-93.6,north", "1,2,3"])
def test_plots_rejects_malformed_corner(tmp_path, corner):
    pytest.importorskip("shapely")

    result = run_cli(app, "plots", "--corner", corner, "--ranges", 1, "--rows", 1, "-o", tmp_path)

    assert result.exit_code == 2
    assert result.stderr.startswith("error: --corner must be")
    assert corner in result.stderr
