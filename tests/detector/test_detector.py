import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from simulators.media import to_pillow_image
from support import (
    compute_recall,
    run_cli,
    run_python,
    write_geotiff,
    write_labelled_image,
    write_video,
)
from tassel_edge import Detector, MediaError, SettingError, TasselError
from tassel_edge.cli import evaluate
from tassel_edge.datasets.render import render_field
from tassel_edge.media.video import read_frames

# For tests that do not depend on the backend. It loads a model faster than OpenVINO does.
FAST_LOADING_BACKEND = "onnxruntime"


@pytest.fixture(scope="module")
def small_field():
    return render_field(1, size_hw=(384, 512))


@pytest.fixture(scope="module", params=[None, 10, 500])
def scaled_detector(request):
    with Detector(tassel_px=request.param) as detector:
        yield detector


def write_rotated_jpeg(path, image_bgr):
    """Store the image rotated by 90 degrees, with the EXIF orientation that restores it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    to_pillow_image(np.rot90(image_bgr)).save(path, exif=exif, quality=95)
    return path


@pytest.mark.parametrize("model", ["swift", "swift-fp16"])
def test_detect_matches_ground_truth_with_default_settings(field, backend, model):
    with Detector(model, backend=backend) as detector:
        detections = detector.detect(field.image_bgr)

    assert detector.backend == backend
    assert len(detections) == pytest.approx(len(field.boxes_px), rel=0.05)
    assert compute_recall(field.boxes_px, detections.boxes_px) > 0.95
    assert (np.diff(detections.scores) <= 0).all()
    assert (detections.boxes_px.dtype, detections.scores.dtype) == (np.float32, np.float32)
    assert detections.size_hw == (768, 1024)
    assert (detections.scale_source, detections.warnings) == ("search", ())


def test_detect_counts_5000_tassels(detector):
    positions_px = np.indices((10, 10)).reshape(2, -1).T * 50 + 25
    patch = render_field(size_hw=(500, 500), tassel_px=31, tassels_at_px=positions_px)

    detections = detector.detect(np.tile(patch.image_bgr, (5, 10, 1)))

    assert len(detections) == pytest.approx(5000, rel=0.02)


def test_detect_is_independent_of_elapsed_time(detector, field, monkeypatch):
    expected = detector.detect(field.image_bgr).boxes_px
    times_s = itertools.count(step=3600)
    for clock in ("time", "monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, lambda: next(times_s))

    assert np.array_equal(detector.detect(field.image_bgr).boxes_px, expected)


def test_detect_returns_identical_boxes_for_lossless_formats(detector, small_field, tmp_path):
    image_bgr = small_field.image_bgr
    to_pillow_image(image_bgr).save(tmp_path / "a.png")
    write_geotiff(tmp_path / "a.tif", image_bgr, 0.17 / 31)
    video = write_video(tmp_path / "a.mkv", [image_bgr], codec="ffv1", pixels="bgr0")
    expected = detector.detect(image_bgr).boxes_px

    assert len(expected)
    for source in (tmp_path / "a.png", str(tmp_path / "a.tif"), next(read_frames(video)).image_bgr):
        assert np.array_equal(detector.detect(source).boxes_px, expected)


def test_detect_applies_exif_orientation(detector, field, tmp_path):
    detections = detector.detect(write_rotated_jpeg(tmp_path / "a.jpg", field.image_bgr))

    assert detections.size_hw == (768, 1024)
    assert compute_recall(field.boxes_px, detections.boxes_px) > 0.95


def test_evaluation_matches_labels_after_exif_orientation(field, tmp_path):
    write_labelled_image(tmp_path, "a", field.image_bgr, field.boxes_px)
    (tmp_path / "images/a.png").unlink()
    write_rotated_jpeg(tmp_path / "images/a.jpg", field.image_bgr)

    result = run_cli(evaluate.app, tmp_path, "--json", "--backend", FAST_LOADING_BACKEND)

    assert json.loads(result.stdout)["ap50"] > 0.95


@pytest.mark.parametrize("tassel_px", [24, 31, 45, 62])
def test_detect_maps_corner_boxes_of_odd_sized_jpeg_to_source_pixels(tassel_px, tmp_path):
    inset_px = 0.7 * tassel_px
    corners = [(x, y) for x in (inset_px, 1001 - inset_px) for y in (inset_px, 333 - inset_px)]
    field = render_field(3, size_hw=(333, 1001), tassel_px=tassel_px, tassels_at_px=corners)
    to_pillow_image(field.image_bgr).save(tmp_path / "a.jpg", quality=95)

    with Detector(tassel_px=tassel_px, backend=FAST_LOADING_BACKEND) as detector:
        detections = detector.detect(tmp_path / "a.jpg")

    assert (len(detections), detections.scale_source) == (4, "given")
    assert compute_recall(field.boxes_px, detections.boxes_px) == 1
    assert (detections.boxes_px >= 0).all()
    assert (detections.boxes_px <= [1001, 333, 1001, 333]).all()


@pytest.mark.parametrize("size_hw", [(1, 1), (1, 3000), (7, 5), (2049, 3)])
def test_detect_returns_no_boxes_for_degenerate_sizes(scaled_detector, size_hw):
    detections = scaled_detector.detect(np.full((*size_hw, 3), 90, np.uint8))

    assert detections.boxes_px.shape == (0, 4)


def test_detections_are_unaffected_by_earlier_later_and_concurrent_calls(backend, small_field):
    other_image = render_field(2, size_hw=(512, 512), tassel_px=90).image_bgr

    with Detector(backend=backend) as detector:
        first = detector.detect(small_field.image_bgr)
        expected = first.boxes_px.copy()
        detector.detect(other_image)
        # Twelve calls are enough for OpenVINO to compile a model for the fixed input shape.
        with ThreadPoolExecutor(3) as executor:
            later = list(executor.map(detector.detect, [small_field.image_bgr] * 12))

    assert len(expected)
    for detections in (first, *later):
        assert np.array_equal(detections.boxes_px, expected)


def test_stream_copies_reused_frame_buffer(detector, small_field):
    def generate_frames():
        buffer = np.empty_like(small_field.image_bgr)
        for image in (small_field.image_bgr, 0, small_field.image_bgr, 0):
            buffer[:] = image
            yield buffer

    count = len(detector.detect(small_field.image_bgr))

    assert count > 0
    assert list(map(len, detector.stream(generate_frames()))) == [count, 0, count, 0]


def test_stream_yields_earlier_results_before_raising(detector, field):
    results = detector.stream([field.image_bgr, "missing.jpg"])

    assert len(next(results)) > 0
    with pytest.raises(MediaError, match=r"missing\.jpg"):
        next(results)


def test_stream_closes_while_frame_source_blocks(detector, field, monkeypatch):
    monkeypatch.setattr("tassel_edge.prefetch._JOIN_TIMEOUT_S", 0.01)
    frames = SimpleQueue()
    frames.put(field.image_bgr)
    results = detector.stream(frames.get() for _ in range(2))

    assert len(next(results)) > 0
    results.close()
    frames.put(field.image_bgr)  # unblocks the prefetch thread


def test_peak_memory_is_bounded_over_500_input_shapes(backend):
    # The smallest shapes are the fastest to run, and a cache entry is created for any shape.
    code = """if True:
        import itertools, math, resource, sys, numpy as np, tassel_edge
        detector = tassel_edge.Detector(backend=sys.argv[1], tassel_px=31, threads=1)
        detector.detect(np.zeros((800, 800, 3), np.uint8))
        sizes_hw = sorted(itertools.product(range(32, 2049, 32), repeat=2), key=math.prod)[:500]
        for count, size_hw in enumerate(np.random.default_rng(0).permutation(sizes_hw), 1):
            detector.detect(np.zeros((*size_hw, 3), np.uint8))
            if count % 250 == 0:
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    midpoint_rss, final_rss = map(int, run_python(code, backend).stdout.split())

    assert final_rss < 1.1 * midpoint_rss


@pytest.mark.parametrize(
    ("image", "pattern"),
    [
        (np.zeros((9, 9, 3), np.float32), "float32.*Scale it"),
        (np.zeros((9, 9, 3), np.uint16), "uint16.*Scale it"),
        (np.zeros((9, 9, 4), np.uint8), "fourth channel"),
        (np.zeros((3, 9, 9), np.uint8), "transpose"),
        (np.zeros((1, 9, 9, 3), np.uint8), "one image at a time"),
        (np.zeros((0, 9, 3), np.uint8), "at least one pixel"),
        (Image.new("RGB", (9, 9)), "got Image"),
        (None, "got NoneType"),
    ],
)
def test_detector_rejects_ambiguous_array_formats(detector, image, pattern):
    with pytest.raises(MediaError, match=pattern):
        detector.detect(image)
    with pytest.raises(MediaError, match=pattern):
        next(detector.stream([image]))


def test_detector_accepts_strided_read_only_and_grayscale_arrays(detector, field):
    image = field.image_bgr[:256, :320]
    gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    cases = [
        (image, image.copy()),
        (image[:, ::-1], image[:, ::-1].copy()),
        (np.asfortranarray(image), image.copy()),
        (np.asfortranarray(gray), np.dstack([gray] * 3)),
        (gray[..., None], np.dstack([gray] * 3)),
    ]

    assert not image.flags.writeable
    for array, contiguous_bgr in cases:
        expected = detector.detect(contiguous_bgr).boxes_px
        assert len(expected)
        assert np.array_equal(detector.detect(array).boxes_px, expected)
        assert np.array_equal(next(detector.stream([array])).boxes_px, expected)


@pytest.mark.parametrize(
    "arguments",
    [
        {"threshold": 0},
        {"threshold": 50},
        {"tassel_px": float("nan")},
        {"tassel_px": 1e300},
        {"threads": 0},
        {"backend": "x"},
    ],
)
def test_detector_rejects_out_of_range_arguments(arguments):
    with pytest.raises(SettingError):
        Detector(**arguments)


@pytest.mark.parametrize("threshold", [-1, 0, 1.01, 50, float("nan")])
def test_detection_methods_reject_out_of_range_threshold(detector, field, threshold):
    with pytest.raises(SettingError, match="threshold must be above 0 and at most 1"):
        detector.detect(field.image_bgr, threshold=threshold)
    for method in (detector.stream, detector.attempt_each):
        with pytest.raises(SettingError, match="threshold must be above 0 and at most 1"):
            list(method([field.image_bgr], threshold=threshold))


def test_closed_detector_raises_tassel_error(field):
    detector = Detector(backend=FAST_LOADING_BACKEND)
    with detector:
        pass

    with pytest.raises(TasselError, match="closed"):
        detector.detect(field.image_bgr)
    with pytest.raises(TasselError, match="closed"):
        next(detector.attempt_each([field.image_bgr]))


def test_import_loads_no_heavy_library_and_prints_no_log_record():
    result = run_python(
        "import logging, sys, tassel_edge\n"
        "logging.getLogger('tassel_edge.detector').warning('unhandled record')\n"
        "print(*sys.modules)"
    )

    modules = set(result.stdout.split())
    assert "cv2" in modules
    assert not modules & {"torch", "onnxruntime", "openvino", "PIL", "av", "typer", "yaml"}
    assert result.stderr == ""
