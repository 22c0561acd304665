"""The same object in every label format and shape type, with analytically derived boxes."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from tassel_edge import DatasetError
from tassel_edge.datasets.labels import read_dataset
from tassel_edge.media.image_reader import open_image

SIZE_WH = 200, 100
SIZE_HW = 100, 200
BOX_PX = [80, 30, 120, 70]


def build_voc(box=BOX_PX, size_wh=SIZE_WH, image_name="a.jpg", label="tassel"):
    coordinates = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    bndbox = "".join(f"<{tag}>{value}</{tag}>" for tag, value in coordinates)
    return (
        f"<annotation><filename>{image_name}</filename>"
        f"<size><width>{size_wh[0]}</width><height>{size_wh[1]}</height></size>\n"
        f"<object><name>{label}</name><bndbox>{bndbox}</bndbox></object></annotation>"
    )


def build_coco(image_name="a.jpg", info=None, **overrides):
    return {
        "info": info,
        "categories": [{"id": 0, "name": "roboflow-supercategory"}, {"id": 7, "name": "tassel"}],
        "images": [{"id": 3, "file_name": image_name, "width": 200, "height": 100}],
        "annotations": [{"image_id": 3, "category_id": 7, "bbox": [80, 30, 40, 40]} | overrides],
    }


def build_labelme(*shapes):
    return {
        "imagePath": "..\\old name.jpg",
        "imageWidth": 200,
        "imageHeight": 100,
        "shapes": [
            {"label": "tassel", "shape_type": shape_type, "points": points, "group_id": 1}
            for shape_type, points in shapes
        ],
    }


def build_submission(*values, **fields):
    """Return one entry of the `annotations` of a Label Studio task."""
    size = {"original_width": 200, "original_height": 100}
    return {"result": [{"id": "r", "value": value} | size for value in values]} | fields


def build_label_studio(*submissions, url="/data/upload/4/e97d4735-a.jpg"):
    return [{"data": {"image": url}, "annotations": submissions}]


def build_cvat(shapes):
    image = f'<image name="a.jpg" width="200" height="100">{shapes}</image>'
    return f"<annotations>{image}</annotations>"


def write_labels(directory, file_name, content):
    """Write a label file, and the image a.jpg unless it exists. Return `directory`."""
    (directory / file_name).parent.mkdir(exist_ok=True)
    if not (directory / "a.jpg").exists():
        Image.new("RGB", SIZE_WH).save(directory / "a.jpg")
    text = content if isinstance(content, str) else json.dumps(content)
    (directory / file_name).write_bytes(text.encode())
    return directory


# Label Studio regions.
RECTANGLE = {"x": 40, "y": 30, "width": 20, "height": 40, "rectanglelabels": ["tassel"]}
SHIFTED_RECTANGLE = RECTANGLE | {"x": 5}
KEYPOINT = {"x": 50, "y": 50, "width": 1, "keypointlabels": ["tassel"]}
JSON_MIN_RECORD = {"image": "a.jpg", "id": 1, "annotator": 1, "annotation_id": 9}

# The label file name and content, by test ID.
BOX_CASES = {
    "yolo": ("a.txt", "0 0.5 0.5 0.2 0.4\n"),
    "yolo-bom-crlf": ("a.TXT", "\ufeff0\t0.5  0.5 0.2 0.4 \r\n\r\n"),
    "yolo-score": ("a.txt", "0.0 5e-1 0,5 .2 0.4 0.93"),
    "yolo-zero-area-duplicate": ("a.txt", "0 0.5 0.5 0.2 0.4\n0 0.1 0.1 0 0.3\n0 0.5 0.5 0.2 0.4"),
    "yolo-polygon": ("a.txt", "0 0.4 0.5 0.5 0.3 0.6 0.5 0.5 0.7"),
    "voc-stale-filename": ("a.xml", build_voc(image_name="old name.jpg")),
    "voc-windows-path": ("1.XML", build_voc(image_name="C:\\Users\\me\\A.JPG")),
    "voc-resized-image": ("a.xml", build_voc([160, 60, 240, 140], (400, 200))),
    "voc-zero-size": ("a.xml", build_voc([120, 70, 80, 30], (0, 0))),
    "coco-windows-path": ("annotations/x.json", build_coco("D:\\flight\\a.jpg")),
    "coco-polygons": (
        "x.json",
        build_coco(bbox=[], segmentation=[[80, 30, 90, 40, 85, 50], [120, 70, 99, 60, 99, 70]]),
    ),
    "coco-cvat-mask": (
        "x.json",
        build_coco(iscrowd=1, attributes={}, segmentation={"counts": []}, image_id="3"),
    ),
    "labelme-rectangle": ("a.json", build_labelme(("rectangle", [[120, 30], [80, 70]]))),
    "labelme-circle": ("a.json", build_labelme(("circle", [[100, 50], [112, 66]]))),
    "labelme-group": (
        "a.json",
        build_labelme(("polygon", [[80, 30], [90, 40]]), ("polygon", [[99, 60], [120, 70]])),
    ),
    "label-studio-upload": ("x.json", build_label_studio(build_submission(RECTANGLE))),
    "label-studio-local-file": (
        "x.json",
        build_label_studio(
            build_submission(RECTANGLE), url="/data/local-files/?d=some%20where/a.jpg"
        ),
    ),
    "label-studio-rotation": (
        "x.json",
        build_label_studio(build_submission(RECTANGLE | {"x": 60, "rotation": 90})),
    ),
    "label-studio-polygon": (
        "x.json",
        build_label_studio(
            build_submission({"points": [[40, 30], [60, 70]]}, {"labels": ["tassel"]})
        ),
    ),
    "label-studio-ellipse": (
        "x.json",
        build_label_studio(build_submission({"x": 50, "y": 50, "radiusX": 10, "radiusY": 20})),
    ),
    "label-studio-ground-truth": (
        "x.json",
        build_label_studio(
            build_submission(RECTANGLE, ground_truth=True), build_submission(SHIFTED_RECTANGLE)
        ),
    ),
    "label-studio-canceled": (
        "x.json",
        build_label_studio(build_submission(RECTANGLE), build_submission(was_cancelled=True)),
    ),
    "label-studio-json-min": ("x.json", [JSON_MIN_RECORD | {"tag": [RECTANGLE]}]),
    "cvat-rotation": (
        "x.xml",
        build_cvat('<box label="tassel" xtl="80" ytl="30" xbr="120" ybr="70" rotation="90"/>'),
    ),
    "cvat-polygon-tag": (
        "x.xml",
        build_cvat('<polygon label="tassel" points="80,30;120,40;99,70"/><tag label="dawn"/>'),
    ),
    "csv": (
        "x.csv",
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,400,200,tassel,160,60,240,140",
    ),
}
POINT_CASES = {
    "yolo": ("a.txt", "0 0.5 0.5"),
    "yolo-zero-size": ("a.txt", "0 0.5 0.5 0 0"),
    "coco": ("x.json", build_coco(keypoints=[100, 50, 2])),
    "labelme": ("a.json", build_labelme(("point", [[100, 50]]))),
    "label-studio": ("x.json", build_label_studio(build_submission(KEYPOINT))),
    "cvat": ("x.xml", build_cvat('<points label="tassel" points="100,50"/>')),
    "csv-title": ("x.csv", "Trial 7, north, July\n\nImage;X;Y\na.jpg;100,0;50,0\n"),
    "csv-imagej": ("a.csv", " ,Area,X,Y\n1,0,100,50\n"),
}


@pytest.mark.parametrize("case_name", BOX_CASES)
def test_read_dataset_parses_box(tmp_path, case_name):
    dataset = read_dataset(write_labels(tmp_path, *BOX_CASES[case_name]), "train")

    (image,) = dataset.images
    assert image.get_boxes_px(SIZE_HW).tolist() == [pytest.approx(BOX_PX, abs=1e-3)]
    assert (image.kind, dataset.class_names, dataset.warnings) == ("boxes", ("tassel",), [])


@pytest.mark.parametrize("case_name", POINT_CASES)
def test_read_dataset_parses_point(tmp_path, case_name):
    (image,) = read_dataset(write_labels(tmp_path, *POINT_CASES[case_name]), "val").images

    assert image.kind == "points"
    assert image.get_boxes_px(SIZE_HW).tolist() == [[100, 50, 100, 50]]


@pytest.mark.parametrize(
    ("text", "expected_warning_kinds"),
    [
        ("image,count\na.jpg,12\nb.jpg,0\n", []),
        ("sep=;\r\nCounted by:;Ana\r\n\r\nFile name;Tassels\r\nb;0\r\nA.JPG;12,0\r\n;\r\n", []),
        ("a.jpg\t12\nb.jpg\t0", []),
        ("count\n12\n0\n", ["count-order"]),
        ("12\n0\n", ["count-order"]),
    ],
)
def test_read_dataset_parses_count_csv_dialects(tmp_path, text, expected_warning_kinds):
    write_labels(tmp_path, "x.csv", text)
    shutil.copy(tmp_path / "a.jpg", tmp_path / "b.jpg")

    dataset = read_dataset(tmp_path, "val")

    assert [(image.kind, image.count) for image in dataset.images] == [("count", 12), ("count", 0)]
    assert [warning.kind for warning in dataset.warnings] == expected_warning_kinds


def test_read_dataset_clips_box_to_image(tmp_path):
    write_labels(tmp_path, "a.xml", build_voc([-3, 60, 50, 104]))

    (image,) = read_dataset(tmp_path, "val").images

    assert image.get_boxes_px(SIZE_HW).tolist() == [pytest.approx([0, 60, 50, 100])]


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("a.txt", "\n0 100 50 40 40", r"a\.txt, line 2: .*normalized"),
        ("a.txt", "0 .5 .5 .1 .1\n0 0.5 0.5", r"a\.txt, line 2: .*no width"),
        ("a.txt", "-1 .5 .5 .1 .1", "line 1: the class ID .* got -1"),
        ("a.txt", "0 nan .5 .1 .1", "line 1: expected"),
        ("a.xml", build_voc([300, 30, 340, 70]), r"a\.xml, line 2: .*outside the 200x100"),
        ("a.xml", build_voc(size_wh=(100, 200)), r"size is 100x200 px, but .*a\.jpg is 200x100"),
        ("a.xml", build_voc().replace("<ymax>70</ymax>", ""), "line 2: `bndbox/ymax` is missing"),
        ("a.xml", build_voc()[:-5], "invalid XML.*line 2"),
        ("x.json", build_coco(bbox=[0.4, 0.3, 0.2, 0.4]), "annotation 1: .*must be in pixels"),
        ("x.json", build_coco(category_id=8), "annotation 1: `category_id` 8 is not in"),
        ("x.json", build_coco(iscrowd=1), "no usable images.*iscrowd"),
        ("x.json", build_coco("absent.jpg"), r"x\.json: the image absent\.jpg was not found"),
        ("x.json", build_label_studio(build_submission({"rle": []})), "task 1: brush"),
        ("x.json", build_label_studio(), "no usable images.*unannotated"),
        ("x.csv", "image,count\na.jpg,1.000", r"line 2: count .*1\.000"),
        ("x.csv", "image,count\na.jpg,1\na.jpg,2", "line 3: duplicate count"),
        ("x.csv", "count\n1\n2", "cannot match 2 counts to 1 image"),
        ("x.csv", 'image,count\n"a.jpg,1\nb.jpg,2', "line 2: .*valid CSV"),
        # The output of tassel-detect is not ground truth.
        ("counts.csv", "source,count,scale_source\na.jpg,3,search", "no label files"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_read_dataset_reports_error_location(tmp_path, file_name, content, expected_message):
    with pytest.raises(DatasetError, match=expected_message):
        read_dataset(write_labels(tmp_path, file_name, content), "val")


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("a.txt", "\n0 100 50 40 40"),
        ("a.xml", build_voc([300, 30, 340, 70])),
        ("x.csv", "image,x,y\na.jpg,900,50"),
    ],
    ids=["yolo", "voc", "csv"],
)
def test_dataset_error_has_path_and_line_attributes(tmp_path, file_name, content):
    with pytest.raises(DatasetError) as error_info:
        read_dataset(write_labels(tmp_path, file_name, content), "val")

    assert (error_info.value.path, error_info.value.line) == (tmp_path / file_name, 2)


def test_label_studio_uses_latest_annotation_and_warns(tmp_path):
    tasks = build_label_studio(
        build_submission(RECTANGLE, updated_at="2027"),
        build_submission(SHIFTED_RECTANGLE, updated_at="2026"),
    )

    dataset = read_dataset(write_labels(tmp_path, "x.json", tasks), "val")

    assert dataset.images[0].get_boxes_px(SIZE_HW).tolist() == [pytest.approx(BOX_PX)]
    assert dataset.warnings[0].kind == "multiple-annotations"


def test_label_studio_json_min_uses_latest_annotation(tmp_path):
    records = [
        JSON_MIN_RECORD | {"tag": [RECTANGLE], "updated_at": "2027-07-16"},
        JSON_MIN_RECORD | {"tag": [SHIFTED_RECTANGLE], "updated_at": "2027-07-15"},
    ]

    (image,) = read_dataset(write_labels(tmp_path, "x.json", records), "val").images

    assert image.get_boxes_px(SIZE_HW).tolist() == [pytest.approx(BOX_PX, abs=1e-3)]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("label_frame", ["stored", "upright", "label-studio-coco"])
def test_read_dataset_applies_exif_orientation(tmp_path, orientation, label_frame):
    stored_box = 16, 8, 64, 40
    stored_image = Image.new("L", SIZE_WH)
    stored_image.paste(255, stored_box)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored_image.save(tmp_path / "a.jpg", exif=exif, quality=100)
    ys, xs = np.nonzero(open_image(tmp_path / "a.jpg").read_level()[..., 0] > 128)
    upright_box = [int(xs.min()), int(ys.min()), int(xs.max()) + 1, int(ys.max()) + 1]
    left, top, right, bottom = upright_box
    upright_ltwh = [left, top, right - left, bottom - top]
    file_name, content = {
        "stored": ("a.xml", build_voc(stored_box, (200, 100))),
        "upright": ("a.xml", build_voc(upright_box, (100, 200))),
        "label-studio-coco": (
            "x.json",
            build_coco(info={"contributor": "Label Studio"}, bbox=upright_ltwh),
        ),
    }[label_frame]

    (image,) = read_dataset(write_labels(tmp_path, file_name, content), "train").images

    assert image.get_boxes_px((200, 100)).tolist() == [pytest.approx(upright_box)]


def test_read_dataset_accepts_duplicate_labels_only_if_equivalent(tmp_path):
    write_labels(tmp_path, "labels/a.txt", "0 .5 .5 .2 .4")
    write_labels(tmp_path, "a.xml", build_voc(label="ear"))
    assert read_dataset(tmp_path, "val").class_names == ("ear",)

    write_labels(tmp_path, "labels/a.txt", "0 .6 .5 .2 .4")

    with pytest.raises(DatasetError, match="conflict with"):
        read_dataset(tmp_path, "val")
    for explicit_path, expected_left_px in (("labels", 100), ("a.xml", 80)):
        (image,) = read_dataset(tmp_path / explicit_path, "val").images
        assert image.get_boxes_px(SIZE_HW)[0, 0] == pytest.approx(expected_left_px)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("a.xml", build_voc(label="weed")),
        ("x.json", [JSON_MIN_RECORD | {"tag": [SHIFTED_RECTANGLE]}]),
        ("x.csv", "image,xmin,ymin,xmax,ymax\na.jpg,60,30,120,70"),
        ("x.json", build_label_studio(build_submission(SHIFTED_RECTANGLE))),
    ],
    ids=["voc", "json-min", "csv", "label-studio"],
)
def test_read_dataset_warns_about_conflict_in_lower_priority_format(tmp_path, file_name, content):
    write_labels(tmp_path, "a.txt", "0 .5 .5 .2 .4")
    write_labels(tmp_path, file_name, content)
    (tmp_path / "data.yaml").write_text("val: .\nnames: [tassel]")

    (warning,) = read_dataset(tmp_path, "val").warnings

    assert warning.kind == "conflicting-labels"
    assert f"{file_name[1:]}, which is ignored" in warning
    assert warning.endswith(": a.jpg")
    assert read_dataset(tmp_path / "data.yaml", "val").warnings == []


def test_sidecar_directory_matches_images_in_subdirectories(tmp_path):
    (tmp_path / "day2").mkdir()
    Image.new("L", SIZE_WH).save(tmp_path / "day2/b.jpg")
    for stem in "ab":
        write_labels(tmp_path, f"annotations/{stem}.xml", build_voc(image_name=f"{stem}.jpg"))

    assert [image.count for image in read_dataset(tmp_path, "val").images] == [1, 1]


def test_orphaned_sidecar_does_not_match_image_in_other_directory(tmp_path):
    for relative_path in ("x/a.jpg", "y/b.jpg"):
        (tmp_path / relative_path).parent.mkdir()
        Image.new("L", SIZE_WH).save(tmp_path / relative_path)
    for stem in "ab":
        (tmp_path / f"y/{stem}.xml").write_text(build_voc(image_name=f"{stem}.jpg"))

    dataset = read_dataset(tmp_path, "val")

    assert [image.path.name for image in dataset.images] == ["b.jpg"]
    assert "(a.xml)" in dataset.warnings[-1]


# Fuzzing: every mutation must give valid labels, or a `DatasetError` that names a file.
CONFIG_CASES = [
    ("data.yaml", "path: .\ntrain: [.]\nval: .\nnames: {0: tassel}\nkpt_shape: [1, 2]\n"),
    ("obj.data", "classes = 1\nvalid = .\nnames = a.txt\n"),
]
LABEL_CASES = [*BOX_CASES.values(), *POINT_CASES.values()]
JSON_CASES = [case for case in LABEL_CASES if not isinstance(case[1], str)]
TEXT_CASES = [case for case in LABEL_CASES if isinstance(case[1], str)] + CONFIG_CASES
EDGE_CASE_VALUES = st.sampled_from(
    [None, True, -1, 0, 1e308, 10**400, float("nan"), "", "x", "\0", [], {}, [[]]]
)
REPLACEMENT_TEXTS = st.text("019-.,;e \t\n\"'<>/&*:[]{}#\\\0é", max_size=4)


def assert_valid_or_rejected(directory):
    try:
        dataset = read_dataset(directory, "val")
    except DatasetError as error:
        error_message = str(error)
    else:
        for image in dataset.images:
            corners = image.boxes_unit.reshape(-1, 2, 2)
            assert ((corners >= 0) & (corners <= 1)).all()
            assert image.kind != "boxes" or (np.diff(corners, axis=1) > 0).all()
            assert set(image.class_ids) <= set(range(len(dataset.class_names)))
        return
    assert str(directory) in error_message


def mutate_json(value, draw):
    """Return a copy of `value` in which one element, at any depth, is replaced or deleted."""
    is_nonempty_container = isinstance(value, dict | list | tuple) and value
    if not is_nonempty_container or draw(st.integers(0, 9)) == 9:
        return draw(EDGE_CASE_VALUES)
    mutated = dict(value) if isinstance(value, dict) else list(value)
    key = draw(st.sampled_from(list(mutated) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 9)) == 9:
        del mutated[key]
    else:
        mutated[key] = mutate_json(mutated[key], draw)
    return mutated


@pytest.mark.filterwarnings("error")
@given(st.sampled_from(JSON_CASES), st.data())
def test_read_dataset_handles_mutated_json(tmp_path_factory, case, data):
    file_name, document = case
    content = json.dumps(mutate_json(document, data.draw))

    assert_valid_or_rejected(write_labels(tmp_path_factory.mktemp("fuzz"), file_name, content))


@pytest.mark.filterwarnings("error")
@given(st.sampled_from(TEXT_CASES), st.data())
def test_read_dataset_handles_mutated_text(tmp_path_factory, case, data):
    file_name, text = case
    start = data.draw(st.integers(0, len(text)))
    replacement = data.draw(REPLACEMENT_TEXTS)
    end = start + data.draw(st.integers(0, 6))
    directory = tmp_path_factory.mktemp("fuzz")
    write_labels(directory, file_name, text[:start] + replacement + text[end:])
    if case in CONFIG_CASES:
        write_labels(directory, "a.txt", "0 .5 .5 .1 .1")

    assert_valid_or_rejected(directory)


@pytest.mark.parametrize("reserved_label", ["__ignore__", "_background_"])
@pytest.mark.parametrize("format_name", ["labelme", "coco"])
def test_read_dataset_excludes_reserved_labels(tmp_path, format_name, reserved_label):
    if format_name == "labelme":
        file_name, document = "a.json", build_labelme(("rectangle", [[120, 30], [80, 70]]))
        document["shapes"].append({"label": reserved_label, "points": [[0, 0], [6, 0], [6, 6]]})
    else:
        file_name, document = "x.json", build_coco()
        document["categories"].insert(0, {"id": 99, "name": reserved_label})

    dataset = read_dataset(write_labels(tmp_path, file_name, document), "train")

    assert dataset.class_names == ("tassel",)
    assert dataset.images[0].class_ids.tolist() == [0]
