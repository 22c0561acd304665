import numpy as np
import pytest

from tassel_edge import Detections, DetectionWarning


@pytest.fixture
def detections():
    return Detections(
        boxes_px=np.arange(12, dtype=np.float32).reshape(3, 4),
        scores=np.float32([0.9, 0.6, 0.3]),
        class_ids=np.int32([0, 1, 2]),
        size_hw=(20, 30),
        tassel_px=31,
        scale_source="search",
        warnings=(DetectionWarning("coarse", "message"),),
        threshold=0.25,
    )


@pytest.mark.parametrize(
    ("index", "expected_indices"),
    [
        pytest.param(1, [1], id="int"),
        pytest.param(-1, [2], id="negative-int"),
        pytest.param(np.int64(0), [0], id="numpy-int"),
        pytest.param(slice(1, None), [1, 2], id="slice"),
        pytest.param(slice(5, 9), [], id="empty-slice"),
        pytest.param(np.array([True, False, True]), [0, 2], id="mask"),
        pytest.param([2, 0], [2, 0], id="list"),
        pytest.param(np.array([1, 1]), [1, 1], id="array"),
        pytest.param([], [], id="empty-list"),
    ],
)
def test_getitem_selects_rows_and_preserves_attributes(detections, index, expected_indices):
    subset = detections[index]

    assert len(subset) == len(expected_indices)
    assert subset.class_ids.tolist() == expected_indices
    assert np.array_equal(subset.boxes_px, detections.boxes_px[expected_indices])
    assert np.array_equal(subset.scores, detections.scores[expected_indices])
    for name in ("size_hw", "tassel_px", "scale_source", "warnings", "threshold"):
        assert getattr(subset, name) == getattr(detections, name)


@pytest.mark.parametrize("index", [3, -4, [0, 3], np.array([True, False])])
def test_getitem_rejects_out_of_range_index(detections, index):
    with pytest.raises(IndexError):
        detections[index]


def test_getitem_copies_arrays(detections):
    assert not np.shares_memory(detections[:].boxes_px, detections.boxes_px)


def test_iteration_yields_single_detections(detections):
    assert [detection.class_ids.tolist() for detection in detections] == [[0], [1], [2]]


@pytest.mark.parametrize("threshold", [None, 0.05, 0.6])
def test_threshold_attribute_is_the_applied_minimum_score(detector, field, threshold):
    detections = detector.detect(field.image_bgr, threshold=threshold)

    assert detections.threshold == (threshold or detector.threshold)
    assert detections.scores.min() >= np.float32(detections.threshold)
