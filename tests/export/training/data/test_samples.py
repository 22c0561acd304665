import sys

import pytest
from PIL import ExifTags, Image

from tassel_edge.datasets.labels import read_dataset
from tassel_export.training.data.loader import create_loader
from tassel_export.training.data.samples import load_labelled_samples


def test_load_labelled_samples_applies_exif_orientation(tmp_path):
    stored_image = Image.new("L", (200, 100))
    stored_image.paste(255, (16, 8, 48, 40))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored_image.save(tmp_path / "a.jpg", exif=exif)
    (tmp_path / "a.txt").write_text("0 0.76 0.16 0.32 0.16")  # rotated 90 degrees clockwise

    (sample,) = load_labelled_samples(read_dataset(tmp_path, "train").images, 32)

    left, top, right, bottom = sample.boxes_px[0].round().astype(int)
    assert sample.image_bgr[top:bottom, left:right].min() > 200


@pytest.mark.skipif(sys.platform != "linux", reason="fork is unsafe or unavailable")
def test_loader_workers_do_not_pickle_samples():
    class UnpicklableList(list):
        def __reduce__(self):
            pytest.fail("The samples were pickled.")

    assert list(create_loader(UnpicklableList("abc"), [2, 0], worker_count=2)) == ["c", "a"]
