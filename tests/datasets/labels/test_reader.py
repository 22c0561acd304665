"""Directory layouts, split selection, and matching label files to images."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import write_labelled_image
from tassel_edge import DatasetError
from tassel_edge.datasets.labels import list_images, read_dataset, reject_validation_data

BLACK_IMAGE = np.zeros((100, 200, 3), np.uint8)
ONE_BOX = "0 .5 .5 .2 .2\n"
TWO_BOXES = "0 .2 .2 .1 .1\n0 .7 .7 .1 .1\n"


def write_files(directory, contents_by_path):
    """Write text files, and a unique image for each None. Return `directory`."""
    for relative_path, text in contents_by_path.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.frombytes("L", (20, 10), random.Random(relative_path).randbytes(200)).save(path)
        else:
            path.write_text(text)
    return directory


def build_coco(image_name, box_count, class_names=("tassel",)):
    annotations = [
        {"image_id": 1, "category_id": 0, "bbox": [left, 2, 4, 4]} for left in range(box_count)
    ]
    categories = [{"id": class_id, "name": name} for class_id, name in enumerate(class_names)]
    images = [{"id": 1, "file_name": image_name}]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations})


def build_yolo_files(image_template, label_template, train_name="train", val_name="valid"):
    """Return the files of a train image with one box and a val image with two boxes."""
    return {
        image_template.format(train_name): None,
        label_template.format(train_name): ONE_BOX,
        image_template.format(val_name): None,
        label_template.format(val_name): TWO_BOXES,
    }


def get_counts(dataset):
    return [image.count for image in dataset.images]


SPLIT_DIRECTORIES = build_yolo_files("{}/images/a.jpg", "{}/labels/a.txt")
LAYOUTS = {
    "directories": {
        **SPLIT_DIRECTORIES,
        "unlabeled/b.jpg": None,
        "train/images/a.boxes.jpg": None,
    },
    "roboflow": {
        **SPLIT_DIRECTORIES,
        "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
    },
    "missing-root": {
        **SPLIT_DIRECTORIES,
        "data.yaml": "path: C:\\missing\ntrain: train\\images\nval: [D:\\set\\valid\\images]",
    },
    "ultralytics": build_yolo_files("Images/{}/a.JPG", "Labels/{}/a.txt", "train", "val"),
    "cvat": {
        **build_yolo_files("obj_{}_data/a.jpg", "obj_{}_data/a.txt"),
        "obj.data": "train = data/train.txt\nvalid = data/valid.txt",
        "train.txt": "data/obj_train_data/a.jpg\r\n",
        "valid.txt": "data/obj_valid_data/a.jpg\r\n",
    },
    "image-sets": {
        **build_yolo_files("JPEGImages/{}.jpg", "labels/{}.txt", "a", "b"),
        "ImageSets/Main/train.txt": "a",
        "ImageSets/Main/val.txt": "b",
    },
    "coco": {
        "images/a.jpg": None,
        "annotations/instances_train.json": build_coco("a.jpg", 1),
        "images/b.jpg": None,
        "annotations/instances_val.json": build_coco("b.jpg", 2),
    },
    "coco-2017": {
        "train2017/a.jpg": None,
        "annotations/train2017.json": build_coco("a.jpg", 1),
        "val2017/a.jpg": None,
        "annotations/val2017.json": build_coco("a.jpg", 2),
    },
    "roboflow-coco": {
        "train/a.jpg": None,
        "train/_annotations.coco.json": build_coco("a.jpg", 1),
        "valid/a.jpg": None,
        "valid/_annotations.coco.json": build_coco("a.jpg", 2),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_dataset_separates_splits(tmp_path, monkeypatch, layout):
    monkeypatch.chdir(write_files(tmp_path, LAYOUTS[layout]))

    for dataset_path in (tmp_path, Path()):
        train = read_dataset(dataset_path, "train")
        val = read_dataset(dataset_path, "val")

        assert (get_counts(train), get_counts(val)) == ([1], [2])
        assert [*train.warnings, *val.warnings] == []
        assert list_images(dataset_path, "train") == [train.images[0].path]
        with pytest.raises(DatasetError, match=r"no test split|`test` path"):
            read_dataset(dataset_path, "test")


@pytest.mark.parametrize(
    ("layout", "val_path"),
    [
        ("roboflow", "valid"),
        ("roboflow", "valid/images"),
        ("ultralytics", "Images/val"),
        ("ultralytics", "Labels/val"),
        ("coco", "annotations/instances_val.json"),
    ],
)
def test_explicit_val_path_is_rejected_for_train_split(tmp_path, layout, val_path):
    dataset_path = write_files(tmp_path, LAYOUTS[layout]) / val_path

    assert get_counts(read_dataset(dataset_path, "val")) == [2]
    for read_split in (read_dataset, list_images):
        with pytest.raises(DatasetError, match="cannot be used for training"):
            read_split(dataset_path, "train")


def test_train_split_excludes_images_in_val(tmp_path):
    write_files(tmp_path, SPLIT_DIRECTORIES | {"data.yaml": "train: .\nval: valid"})
    dataset = read_dataset(tmp_path, "train")
    assert get_counts(dataset) == [1]
    assert dataset.warnings[0].kind == "split-overlap"

    write_files(tmp_path, {"data.yaml": "train: valid\nval: valid"})
    with pytest.raises(DatasetError, match="every train image is also in val"):
        read_dataset(tmp_path, "train")


def test_train_split_excludes_val_duplicates_by_content(tmp_path):
    # All three files have the same size.
    for stem, gray_level in (("valid/a", 1), ("train/copy", 1), ("train/other", 2)):
        write_files(tmp_path, {f"{stem}.txt": ONE_BOX})
        Image.new("L", (20, 10), gray_level).save(tmp_path / f"{stem}.tif")

    dataset = read_dataset(tmp_path, "train")

    assert [image.path.name for image in dataset.images] == ["other.tif"]
    assert "excluded: copy.tif" in dataset.warnings[0]
    assert len(read_dataset(tmp_path, "val").images) == 1
    duplicate_path = shutil.copy(tmp_path / "valid/a.tif", tmp_path / "background.tif")
    with pytest.raises(DatasetError, match="this is validation data"):
        reject_validation_data([duplicate_path], tmp_path)


def test_train_split_ignores_broken_symlink_in_val(tmp_path):
    write_files(tmp_path, SPLIT_DIRECTORIES)
    (tmp_path / "valid/images/broken.jpg").symlink_to(tmp_path / "missing")

    assert get_counts(read_dataset(tmp_path, "train")) == [1]


def test_missing_val_directory_does_not_resolve_to_train_images(tmp_path):
    config = "train: images\nval: val/images"
    write_files(tmp_path, {"images/a.jpg": None, "labels/a.txt": ONE_BOX, "data.yaml": config})

    assert len(read_dataset(tmp_path, "train").images) == 1
    with pytest.raises(DatasetError, match="val/images does not exist"):
        read_dataset(tmp_path, "val")


def test_train_split_excludes_val_list_entries_after_missing_image(tmp_path):
    files = {"data.yaml": "train: .\nval: val.txt", "val.txt": "missing.jpg\nvalid/images/a.jpg"}
    write_files(tmp_path, SPLIT_DIRECTORIES | files)

    assert get_counts(read_dataset(tmp_path, "train")) == [1]
    with pytest.raises(DatasetError, match=r"val\.txt, line 1: the image missing\.jpg"):
        read_dataset(tmp_path, "val")


@pytest.mark.parametrize(
    "files",
    [
        {
            **SPLIT_DIRECTORIES,
            "train/labels/classes.txt": "no\n007",
            "valid/labels/classes.txt": "007\nNo",
        },
        {
            **LAYOUTS["coco"],
            "annotations/instances_train.json": build_coco("a.jpg", 1, ("no", "007")),
            "annotations/instances_val.json": build_coco("b.jpg", 2, ("007", "no")),
        },
    ],
    ids=["yolo", "coco"],
)
def test_class_ids_are_consistent_across_splits(tmp_path, files):
    write_files(tmp_path, files)

    train = read_dataset(tmp_path, "train")
    val = read_dataset(tmp_path, "val")

    assert train.class_names == val.class_names
    assert train.class_names[train.images[0].class_ids[0]] == "no"
    assert train.class_names[val.images[0].class_ids[0]] == "007"


def test_split_directory_inherits_class_names_from_data_yaml(tmp_path):
    write_files(tmp_path, SPLIT_DIRECTORIES | {"data.yaml": "train: train\nnames: {0: no, 1: 007}"})

    assert read_dataset(tmp_path / "train/images", "train").class_names == ("no", "007")


def test_read_dataset_finds_relocated_labels_and_reports_unmatched_files(tmp_path):
    directory = tmp_path / "images/set"
    for stem in "abcde":
        write_labelled_image(directory, stem, BLACK_IMAGE, [[0, 0, 9, 9]])
    shutil.move(directory / "labels/b.txt", directory / "images")
    (directory / "second batch").mkdir()
    shutil.move(directory / "labels/c.txt", directory / "second batch")
    (directory / "labels/d.txt").unlink()
    (directory / "images/e.png").unlink()

    dataset = read_dataset(directory, "train")

    assert get_counts(dataset) == [1, 1, 1, 0]
    assert [warning.kind for warning in dataset.warnings] == ["assumed-background", "missing-image"]
    assert "background: d.png" in dataset.warnings[0]
    assert "not found: e (e.txt)" in dataset.warnings[1]
    explicit_dataset = read_dataset(directory / "labels", "train")
    assert "excluded: b.png, c.png, d.png" in explicit_dataset.warnings[0]


def test_orphaned_yolo_file_does_not_match_image_in_other_directory(tmp_path):
    images = dict.fromkeys(["x/images/a.jpg", "x/images/b.jpg", "y/images/b.jpg"])
    labels = {"x/labels/b.txt": ONE_BOX, "y/labels/b.txt": TWO_BOXES, "y/labels/a.txt": TWO_BOXES}
    write_files(tmp_path, images | labels)

    assert get_counts(read_dataset(tmp_path, "val")) == [0, 1, 2]


def test_read_dataset_rejects_ambiguous_image_name(tmp_path):
    write_files(tmp_path, {"x/a.jpg": None, "y/a.jpg": None, "c.json": build_coco("y/a.jpg", 1)})
    assert read_dataset(tmp_path, "val").images[0].path.parent.name == "y"

    write_files(tmp_path, {"c.json": build_coco("a.jpg", 1)})
    with pytest.raises(DatasetError, match=r"a\.jpg is ambiguous"):
        read_dataset(tmp_path, "val")


def test_read_dataset_matches_moved_image_by_name(tmp_path):
    write_files(tmp_path, {"x/a.jpg": None, "y/b.jpg": None, "c.json": build_coco("x/b.jpg", 2)})

    assert get_counts(read_dataset(tmp_path / "c.json", "val")) == [2]


def test_csv_image_path_does_not_match_other_flight_directory(tmp_path):
    images = dict.fromkeys(["x/DCIM/a.jpg", "x/DCIM/b.jpg", "y/DCIM/b.jpg"])
    csv_text = "image,count\ny/DCIM/a.jpg,9\nD:\\card\\y\\DCIM\\b.jpg,4"
    write_files(tmp_path, images | {"manual.csv": csv_text})

    dataset = read_dataset(tmp_path / "manual.csv", "val")

    assert [(image.path.parts[-3], image.count) for image in dataset.images] == [("y", 4)]
    assert "not found: y/DCIM/a.jpg" in dataset.warnings[0]


@pytest.mark.parametrize(
    "files",
    [
        {"b.jpg": None, "c.jpg": None, "a.txt": ONE_BOX},
        {"b.jpg": None, "x.json": build_coco("a.jpg", 1)},
    ],
    ids=["yolo", "coco"],
)
def test_read_dataset_excludes_unlabeled_images(tmp_path, files):
    dataset = read_dataset(write_files(tmp_path, {"a.jpg": None} | files), "val")

    assert [image.path.name for image in dataset.images] == ["a.jpg"]
    assert dataset.warnings[0].kind == "unlabeled"
    assert "excluded: b.jpg" in dataset.warnings[0]


def test_unlabeled_directory_is_background_only_if_named_backgrounds(tmp_path):
    files = {"x/a.jpg": None, "x/a.txt": ONE_BOX, "x/b.jpg": None, "x/b.txt": ONE_BOX}
    write_files(tmp_path, files | {"y/c.jpg": None, "backgrounds/d.jpg": None})

    dataset = read_dataset(tmp_path, "val")

    assert {image.path.stem: image.count for image in dataset.images} == {"a": 1, "b": 1, "d": 0}


def test_read_dataset_rejects_directory_without_labels(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "notes.txt": "sunny", "a.json": '{"gps": 1}'})

    with pytest.raises(DatasetError, match="no label files"):
        read_dataset(tmp_path, "train")
    assert list_images(tmp_path, "train") == [tmp_path / "a.jpg"]


def test_cvat_export_without_images_resolves_images_and_detects_conflicts(tmp_path):
    export_files = {
        "obj.data": "train = data/train.txt",
        "train.txt": "data/obj_train_data/a.jpg",
        "obj_train_data/a.txt": TWO_BOXES,
    }
    write_files(tmp_path, export_files | {"images/a.jpg": None})
    assert read_dataset(tmp_path, "train").images[0].count == 2

    write_files(tmp_path, {"labels/a.txt": ONE_BOX})
    with pytest.raises(DatasetError, match="conflict with"):
        read_dataset(tmp_path, "train")
    assert read_dataset(tmp_path / "obj_train_data", "train").images[0].count == 2


@pytest.mark.parametrize(
    "csv_text",
    [
        "image,x,y,count\nb.jpg,1,1,7\na.jpg,1,2,5",
        "Aufnahme,count\nb.JPG,7\na.JPG,5",
        "b.jpg,7.0\na.jpg,5.0",
    ],
)
def test_read_dataset_parses_counts_despite_unrelated_columns_and_files(tmp_path, csv_text):
    geotags = "filename,lat,lon\na.jpg,42,-93"
    write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "geotags.csv": geotags})
    assert len(list_images(tmp_path, "train")) == 2
    with pytest.raises(DatasetError, match=r"geotags\.csv: no label columns"):
        read_dataset(tmp_path, "val")

    dataset = read_dataset(write_files(tmp_path, {"manual.csv": csv_text}), "val")

    assert (get_counts(dataset), dataset.warnings) == ([5, 7], [])


def test_read_dataset_does_not_parse_camera_positions_as_points(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "cameras.csv": "Label,X,Y,Z\na.jpg,8.5,7.3,412"})

    with pytest.raises(DatasetError):
        read_dataset(tmp_path, "val")


@pytest.mark.parametrize(
    ("sample_name", "image_count", "object_count"),
    [
        ("cvat-yolo", 3, 5),
        ("labelimg-voc", 3, 4),
        ("labelme", 2, 11),
        ("roboflow-obb", 3, 3),
        ("roboflow-yolo", 6, 62),
    ],
)
def test_read_dataset_parses_real_export(real_data, sample_name, image_count, object_count):
    dataset = read_dataset(real_data / "samples/labels" / sample_name, "all")

    assert (len(dataset.images), sum(get_counts(dataset))) == (image_count, object_count)
    assert dataset.warnings == []


@pytest.mark.parametrize(
    ("sample_name", "object_count"), [("cvat-coco-boxes", 20), ("cvat-coco-polygons", 64)]
)
def test_real_coco_export_requires_images(real_data, tmp_path, sample_name, object_count):
    (label_path,) = (real_data / "samples/labels" / sample_name).glob("annotations/*.json")
    shutil.copy(label_path, tmp_path)
    with pytest.raises(DatasetError, match="nor was any other labeled image"):
        read_dataset(tmp_path, "val")

    for image in json.loads(label_path.read_text())["images"]:
        size_wh = image["width"] // 8, image["height"] // 8
        Image.new("L", size_wh).save(tmp_path / image["file_name"])

    assert sum(get_counts(read_dataset(tmp_path, "val"))) == object_count
