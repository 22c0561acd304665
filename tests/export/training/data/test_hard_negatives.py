import numpy as np

from tassel_edge.datasets.render import render_field
from tassel_export.checkpoint import Checkpoint
from tassel_export.torch_backend import create_reference_inference
from tassel_export.training.data.hard_negatives import erase_objects, mine_hard_negatives
from tassel_export.training.data.samples import TrainingSample


def test_mine_hard_negatives_crops_detections_in_backgrounds():
    inference = create_reference_inference(Checkpoint.load())
    field = render_field(size_hw=(300, 400), tassel_px=31, tassels_at_px=[(300, 100)])
    uniform_sample = TrainingSample.from_background(np.full((300, 400, 3), 90, np.uint8))

    crops = list(mine_hard_negatives(inference, [TrainingSample.from_background(field.image_bgr)]))

    assert any(
        np.array_equal(crop.image_bgr[54, 54], field.image_bgr[y, x])
        for crop in crops
        for y in range(97, 104)
        for x in range(297, 304)
    )
    assert all(crop.is_empty and crop.image_bgr.shape == (108, 108, 3) for crop in crops)
    assert not list(mine_hard_negatives(inference, [uniform_sample]))


def test_erase_objects_removes_tassels_and_preserves_canopy(detector):
    field = render_field(5, size_hw=(480, 640), tasselled=0.4)
    class_ids = np.zeros(len(field.boxes_px), np.int32)
    sample = TrainingSample(field.image_bgr, field.boxes_px, class_ids, scale_factor=31 / 48)

    erased = erase_objects(sample, np.random.default_rng(0))

    assert len(field.boxes_px) > 5
    assert len(detector.detect(erased.image_bgr)) <= 1
    assert (erased.image_bgr == field.image_bgr).mean() > 0.7
