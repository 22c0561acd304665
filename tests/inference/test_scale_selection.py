"""The scale search, metadata priors, resolution limits, stream scale and local scale."""

import functools
import logging
import math

import cv2
import numpy as np
import pytest

from support import compute_recall, resize_image, write_drone_photo, write_geotiff
from tassel_edge import Detector, TooCoarseError
from tassel_edge.datasets.render import render_field
from tassel_edge.datasets.synthetic.style import RenderStyle
from tassel_edge.detections import Boxes, compute_box_centers
from tassel_edge.inference.scale_search import snap_to_octave
from tassel_edge.inference.tiled_inference import TiledInference
from tassel_edge.media.image_pyramid import ImagePyramid


def render_scaled_field(tassel_px, height_in_tassels=14, **arguments):
    size_hw = round(height_in_tassels * tassel_px), round(1.5 * height_in_tassels * tassel_px)
    return render_field(4, size_hw=size_hw, tassel_px=tassel_px, **arguments)


@functools.cache
def render_background(tassel_px):
    """Return a canopy with no tassels, and no straw, which can cause false positives."""
    image = render_scaled_field(tassel_px, tasselled=0, style=RenderStyle(litter=0)).image_bgr
    image.flags.writeable = False
    return image


@pytest.fixture(scope="module")
def large_field():
    field = render_scaled_field(50, 20)
    field.image_bgr.flags.writeable = False
    return field


def create_frame(image_bgr, gsd_m):
    return ImagePyramid.from_array(image_bgr, is_video_frame=True).with_gsd(gsd_m)


def list_warning_kinds(detections):
    return [warning.kind for warning in detections.warnings]


@pytest.mark.parametrize("tassel_px", [16, 22, 31, 44, 62, 90, 150])
def test_search_estimates_tassel_size(detector, tassel_px):
    field = render_scaled_field(tassel_px)

    detections = detector.detect(field.image_bgr)

    assert detections.tassel_px == pytest.approx(tassel_px, rel=0.25)
    assert len(detections) == pytest.approx(len(field.boxes_px), rel=0.05)


def test_search_logs_estimated_scale(detector, field, caplog):
    with caplog.at_level(logging.DEBUG, "tassel_edge.inference"):
        detections = detector.detect(field.image_bgr)
        list(detector.stream([field.image_bgr] * 3))

    assert len(caplog.messages) == 2  # a stream logs only changes
    assert all(f"{detections.tassel_px:.1f}" in message for message in caplog.messages)


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("tassel_px", [31, 62, 100])
def test_search_detects_sparse_tassels_outside_center_crop(detector, count, tassel_px):
    positions_px = np.array([(2, 2), (28, 18), (3, 17)])[:count] * tassel_px
    field = render_scaled_field(tassel_px, 20, tassels_at_px=positions_px)

    detections = detector.detect(field.image_bgr)

    assert not count or compute_recall(field.boxes_px, detections.boxes_px) == 1
    # At 100 px, one pale leaf of this canopy is a false positive of the bundled model.
    assert len(detections) - count in ({0, 1} if tassel_px == 100 else {0})
    assert list_warning_kinds(detections) == ([] if count else ["scale-assumed"])


def test_search_upsamples_small_tassels_along_image_edge(detector):
    positions_px = [(x, y) for x in range(20, 990, 28) for y in (20, 85)]
    field = render_field(size_hw=(750, 1000), tassel_px=17, tassels_at_px=positions_px)

    detections = detector.detect(field.image_bgr)

    assert detections.tassel_px == pytest.approx(17, rel=0.25)
    assert len(detections) == pytest.approx(len(positions_px), rel=0.05)


def test_estimated_scale_is_continuous_under_gradual_resizing(detector):
    image = render_scaled_field(80, 12).image_bgr
    factors = 0.97 ** np.arange(30)

    sizes_px = [detector.detect(resize_image(image, factor)).tassel_px for factor in factors]

    assert np.abs(np.diff(np.log(sizes_px / factors))).max() < math.log(1.1)


def test_snap_to_octave_is_continuous_and_exact_near_octaves():
    sizes_px = np.geomspace(8, 300, 2000)

    snapped_px = np.array([snap_to_octave(size_px, 31) for size_px in sizes_px])

    assert (np.diff(np.log(snapped_px)) <= 1.7 * np.diff(np.log(sizes_px))).all()
    assert (np.diff(snapped_px) >= 0).all()
    assert np.abs(np.log(snapped_px / sizes_px)).max() < 0.14
    assert [snap_to_octave(size_px, 31) for size_px in (28, 34, 56, 69)] == [31, 31, 62, 62]


def test_threshold_is_independent_of_detection_density(detector, monkeypatch):
    ltrb = np.float32([[9, 9, 40, 40], [99, 9, 130, 40]])
    boxes = Boxes(ltrb, np.float32([0.9, detector.threshold + 0.01]), np.zeros(2, np.int32))
    monkeypatch.setattr(TiledInference, "finish_pass", lambda *_: boxes)
    monkeypatch.setattr(TiledInference, "begin_pass", lambda *_: None)

    counts = [len(detector.detect(np.zeros((side, side, 3), np.uint8))) for side in (160, 1500)]

    assert counts == [2, 2]


def test_threshold_changes_count_monotonically_and_preserves_scale(detector):
    image = render_scaled_field(40, tassels_at_px=[(100, 100), (300, 200), (500, 400)]).image_bgr
    thresholds = 0.02, detector.threshold, detector.threshold + 1e-4, 0.9

    results = [detector.detect(image, threshold=threshold) for threshold in thresholds]

    counts = list(map(len, results))
    assert counts == sorted(counts, reverse=True)
    assert len({detections.tassel_px for detections in results}) == 1


@pytest.mark.parametrize("gsd_m", [0.001, 0.0035, 0.01, 0.05])
def test_strong_evidence_overrides_metadata(detector, field, tmp_path, gsd_m):
    detections = detector.detect(write_drone_photo(tmp_path / "a.jpg", field.image_bgr, gsd_m))

    assert compute_recall(field.boxes_px, detections.boxes_px) > 0.95
    assert (detections.scale_source, detections.warnings) == ("search", ())


def test_metadata_sets_scale_without_detections(detector, tmp_path):
    path = write_drone_photo(tmp_path / "a.jpg", render_background(62), 0.17 / 62)

    detections = detector.detect(path)

    assert (len(detections), detections.scale_source) == (0, "metadata")
    assert detections.tassel_px == pytest.approx(62, rel=0.01)


def test_metadata_scale_is_clamped_to_17_px(detector, tmp_path):
    image = resize_image(render_background(34), 1 / 4)

    detections = detector.detect(write_drone_photo(tmp_path / "a.jpg", image, 0.02))

    assert (len(detections), detections.scale_source) == (0, "metadata")
    assert detections.tassel_px == pytest.approx(17)
    assert list_warning_kinds(detections) == ["coarse", "scale-assumed"]


def test_single_box_at_other_scale_does_not_override_metadata(detector, tmp_path):
    image = np.tile(render_background(31), (2, 2, 1))
    distractor = render_field(size_hw=(300, 300), tassel_px=124, tassels_at_px=[(150, 150)])
    image[:300, :300] = distractor.image_bgr

    detections = detector.detect(write_drone_photo(tmp_path / "a.jpg", image, 0.17 / 31))

    assert (detections.tassel_px, detections.scale_source) == (31, "metadata")


def test_metadata_scale_slightly_under_object_px_is_not_upsampled(detector, tmp_path):
    path = write_drone_photo(tmp_path / "a.jpg", render_background(31), 0.17 / 24)

    detections = detector.detect(path)

    assert (detections.tassel_px, detections.scale_source) == (31, "metadata")


def test_5_cm_gsd_is_rejected_unless_tassel_px_is_set(detector, large_field, tmp_path):
    image = resize_image(large_field.image_bgr, 3.4 / 50)
    path = write_geotiff(tmp_path / "a.tif", image, 0.05)

    with pytest.raises(TooCoarseError, match=r"a\.tif.*5\.0 cm.*needs 1\.0 cm") as raised:
        detector.detect(path)
    assert raised.value.path == path
    with Detector(tassel_px=3.4, backend="onnxruntime") as fixed_scale_detector:
        assert list_warning_kinds(fixed_scale_detector.detect(path)) == ["coarse"]


def test_15_mm_gsd_is_counted_with_coarse_warning(detector, large_field, tmp_path):
    image = resize_image(large_field.image_bgr, 0.17 / 0.015 / 50)

    for source in (image, write_geotiff(tmp_path / "a.tif", image, 0.015)):
        detections = detector.detect(source)
        assert len(detections) > 50
        assert list_warning_kinds(detections) == ["coarse"]


def test_stream_counts_match_independent_detection(detector):
    def render_frame(tassel_px, tassel_fraction):
        return render_field(tassel_px, tassel_px=tassel_px, tasselled=tassel_fraction).image_bgr

    images = {
        "empty": render_frame(62, 0),
        "medium": render_frame(62, 1),
        "small": np.tile(render_field(20, size_hw=(384, 512), tassel_px=20).image_bgr, (2, 2, 1)),
        "large": render_frame(110, 1),
    }
    sequence = ["empty", "empty", "medium", "medium", "small", "empty", "empty", "large"]
    expected_counts = {name: len(detector.detect(image)) for name, image in images.items()}

    results = detector.stream(images[name] for name in sequence)

    for name, detections in zip(sequence, results, strict=True):
        assert len(detections) == pytest.approx(expected_counts[name], rel=0.05)


def test_stream_with_constant_scale_searches_once(detector, field):
    detector.stage_timer.seconds.clear()

    search_times_s = [
        detector.stage_timer.seconds["scale search"] for _ in detector.stream([field.image_bgr] * 4)
    ]

    assert search_times_s[0] == search_times_s[-1] > 0


@pytest.fixture(scope="module")
def ascent_images():
    """Pairs of a GSD and a 256 px frame, as the GSD increases from 0.55 to 5 cm/px."""
    ground = np.tile(render_field(size_hw=(600, 600), tassel_px=31).image_bgr, (4, 4, 1))
    pairs = []
    for gsd_m in [0.0055] * 3 + [*np.geomspace(0.0055, 0.05, 30)] + [0.05] * 3:
        side_px = round(256 * gsd_m / 0.0055)
        image = cv2.resize(ground[:side_px, :side_px], (256, 256), interpolation=cv2.INTER_AREA)
        pairs.append((gsd_m, image))
    return pairs


@pytest.mark.parametrize("has_metadata", [True, False])
def test_stream_rejects_frames_beyond_gsd_limit(detector, ascent_images, has_metadata):
    frames = [
        create_frame(image, gsd_m if has_metadata else None) for gsd_m, image in ascent_images
    ]

    results = detector.attempt_each(frames)

    for (gsd_m, _), result in zip(ascent_images, results, strict=True):
        if gsd_m > 0.026:
            assert isinstance(result, TooCoarseError)
        elif gsd_m < 0.012:
            assert len(result[1]) > 3


def test_stream_recovers_after_too_coarse_frame(detector, field):
    fine_frame = create_frame(field.image_bgr, 0.0035)
    coarse_frame = create_frame(np.tile(resize_image(field.image_bgr, 1 / 16), (16, 16, 1)), 0.056)

    (_, before), error, (_, after) = detector.attempt_each([fine_frame, coarse_frame, fine_frame])

    assert isinstance(error, TooCoarseError)
    assert len(before) == len(after) > 0


def test_stream_ignores_invalidated_metadata_for_sparse_frame(detector, field):
    sparse_field = render_field(1, tassels_at_px=[(600, 450), (450, 500)])
    frames = [create_frame(field.image_bgr, 0.03), create_frame(sparse_field.image_bgr, 0.03)]

    _, detections = detector.stream(frames)

    assert 0 < len(detections) == len(sparse_field.boxes_px) < 5


def test_stream_clamps_scale_of_coarse_empty_frame_to_17_px(detector, field):
    background = np.tile(resize_image(render_field(1, tasselled=0).image_bgr, 1 / 4), (4, 4, 1))
    frames = [create_frame(field.image_bgr, 0.0035), create_frame(background, 0.02)]

    _, detections = detector.stream(frames)

    assert detections.tassel_px == 17
    assert "coarse" in list_warning_kinds(detections)


def test_local_scale_detects_two_scales_in_one_image(detector, large_field):
    image = np.zeros((1000, 2100, 3), np.uint8)
    image[:, :1500] = large_field.image_bgr
    image[:400, 1500:] = resize_image(large_field.image_bgr, 0.4)
    small_boxes_px = 0.4 * large_field.boxes_px + [1500, 0, 1500, 0]

    detections = detector.detect(image)

    assert compute_recall(large_field.boxes_px, detections.boxes_px) > 0.95
    assert compute_recall(small_boxes_px, detections.boxes_px) > 0.9
    assert len(detections) == pytest.approx(2 * len(large_field.boxes_px), rel=0.04)


def warp_to_oblique_view(field, far_fraction):
    """Return the image from a tilted camera, and the number of visible tassels."""
    height, width = field.image_bgr.shape[:2]
    near_width = far_fraction * width
    ground_corners = [
        (0, 0),
        (width, 0),
        ((width + near_width) / 2, height),
        ((width - near_width) / 2, height),
    ]
    size_wh = round(1.2 * near_width), round(1.2 * far_fraction * height)
    image_corners = [(0, 0), (size_wh[0], 0), size_wh, (0, size_wh[1])]
    homography = cv2.getPerspectiveTransform(np.float32(ground_corners), np.float32(image_corners))
    centers_px = cv2.perspectiveTransform(compute_box_centers(field.boxes_px)[None], homography)[0]
    visible_count = ((centers_px >= 0) & (centers_px < size_wh)).all(axis=1).sum()
    return cv2.warpPerspective(field.image_bgr, homography, size_wh), visible_count


def test_local_scale_counts_oblique_photo(detector):
    field = render_field(size_hw=(2200, 3000))
    image, expected_count = warp_to_oblique_view(field, far_fraction=0.45)

    assert len(detector.detect(image)) == pytest.approx(expected_count, rel=0.06)


def test_local_scale_warns_of_coarse_region(detector, large_field):
    fine = resize_image(large_field.image_bgr, 31 / 50)
    coarse = np.tile(resize_image(fine, 0.4), (3, 1, 1))[: len(fine)]

    detections = detector.detect(np.hstack([fine, coarse]))

    assert list_warning_kinds(detections) == ["coarse"]
    assert "A region of the image" in detections.warnings[0].message
