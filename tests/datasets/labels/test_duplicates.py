import cv2
import numpy as np
import pytest

from support import resize_image, write_labelled_image
from tassel_edge.datasets.labels import duplicates, read_dataset
from tassel_edge.datasets.labels.duplicates import find_duplicate_images

COPY_TRANSFORMS = {
    "re-encoded": lambda image: image,
    "halved": lambda image: resize_image(image, 0.5),
    "stretched": lambda image: cv2.resize(image, (416, 416)),
    "mirrored": lambda image: image[:, ::-1],
    "rotated": np.rot90,
    "brightened": lambda image: cv2.convertScaleAbs(image, alpha=1.3, beta=10),
}


def write_images(directory, images_by_name):
    for name, image_bgr in images_by_name.items():
        cv2.imwrite(str(directory / name), image_bgr, [cv2.IMWRITE_JPEG_QUALITY, 50])
    return {directory / name for name in images_by_name}


@pytest.mark.parametrize("name", COPY_TRANSFORMS)
def test_transformed_copy_is_duplicate_and_overlapping_image_is_not(field, tmp_path, name):
    image_bgr = field.image_bgr[:384, :512]
    reference_paths = write_images(tmp_path, {"val.bmp": image_bgr})
    paths = write_images(
        tmp_path,
        {"copy.jpg": COPY_TRANSFORMS[name](image_bgr), "next.jpg": field.image_bgr[32:416, :512]},
    )

    assert find_duplicate_images(paths, reference_paths) == {tmp_path / "copy.jpg"}


def test_images_that_share_only_padding_are_not_duplicates(field, tmp_path):
    padding = ((96, 96), (0, 0), (0, 0))
    first, second = (
        np.pad(field.image_bgr[top : top + 128, :320], padding, constant_values=255)
        for top in (0, 300)
    )

    paths = write_images(tmp_path, {"a.jpg": first})

    assert find_duplicate_images(paths, write_images(tmp_path, {"b.jpg": second})) == set()


def test_unrelated_images_are_rarely_compared(monkeypatch, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(100, 32, 32), dtype=np.uint8)
    paths = sorted(write_images(tmp_path, {f"{i}.bmp": image for i, image in enumerate(noise)}))
    monkeypatch.setattr(duplicates, "_MIN_CORRELATION", -1)  # every compared pair then matches

    compared_paths = find_duplicate_images(set(paths[:50]), set(paths[50:]))

    assert len(compared_paths) <= 10  # of 2,500 pairs, 48 * 8 / 2**18 are expected to collide


def test_train_split_excludes_resized_copy_of_val_image(field, tmp_path):
    image_bgr = field.image_bgr[:256, :256]
    box_px = [10, 10, 40, 40]
    write_labelled_image(tmp_path / "val", "original", image_bgr, box_px)
    write_labelled_image(tmp_path / "train", "copy", resize_image(image_bgr, 0.6), box_px)
    write_labelled_image(tmp_path / "train", "other", field.image_bgr[256:512, :256], box_px)

    dataset = read_dataset(tmp_path, "train")

    assert [image.path.stem for image in dataset.images] == ["other"]
    assert [warning.kind for warning in dataset.warnings] == ["split-overlap"]
