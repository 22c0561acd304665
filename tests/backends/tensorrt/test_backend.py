"""The TensorRT backend, on a simulated GPU."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

from fakes.gpu import APPLICATION_CONTEXT
from support import requires_no_gpu
from tassel_edge import BackendUnavailableError, Detector
from tassel_edge.datasets.render import render_field
from tassel_edge.system import get_cache_directory
from tassel_engines.builder import build_engine
from tassel_engines.optimization_profile import ShapeOptions

SMALL_SHAPES = ShapeOptions(max_size_hw=(320, 320), max_batch=2)
BACKENDS = ["tensorrt", "tensorrt-pycuda"]
NARROW_HW = 192, 256
WIDE_HW = 256, 760  # three tiles, so the last batch is partial
FRAME_SIZES_HW = [NARROW_HW] * 4 + [WIDE_HW, NARROW_HW] * 2 + [WIDE_HW]


@pytest.fixture(scope="module")
def frames():
    return [
        render_field(seed, size_hw=size_hw, tassel_px=31).image_bgr
        for seed, size_hw in enumerate(FRAME_SIZES_HW)
    ]


@pytest.fixture(scope="module")
def cpu_results(frames):
    with Detector("swift-fp16", backend="onnxruntime", tassel_px=31) as detector:
        return list(detector.stream(frames))


@pytest.fixture
def cached_engine(fake_gpu):
    return build_engine(shapes=SMALL_SHAPES)


def assert_results_match(actual_results, expected_results):
    expected_counts = list(map(len, expected_results))
    assert list(map(len, actual_results)) == pytest.approx(expected_counts, abs=1)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        # Small tiles have a reduced overlap, which shifts boxes slightly.
        assert np.abs(actual.boxes_px - expected.boxes_px[0]).max(axis=1).min() < 2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("library_name", ["tensorrt", "tensorrt_rtx"])
def test_detections_match_cpu_for_every_frame(
    fake_gpu, block_import, library_name, backend, frames, cpu_results
):
    if library_name == "tensorrt_rtx":
        block_import("tensorrt")
    build_engine(shapes=SMALL_SHAPES)
    fake_gpu.graph_launch_count = 0

    with Detector(backend=backend, tassel_px=31) as detector:
        initial_allocation_count = fake_gpu.allocation_count
        assert_results_match([detector.detect(frame) for frame in frames], cpu_results)
        assert_results_match(list(detector.stream(frames)), cpu_results)

    assert (detector.backend, detector.precision) == (backend, "fp16")
    assert fake_gpu.allocation_count == initial_allocation_count
    assert (fake_gpu.graph_launch_count > 0) == (library_name == backend == "tensorrt")
    runtime_caches = [path.read_bytes() for path in get_cache_directory().rglob("*rtx*.cache")]
    assert runtime_caches == ([b"kernels"] if library_name == "tensorrt_rtx" else [])


@pytest.mark.parametrize("tassel_px", [31, None])
def test_stream_overlaps_upload_with_inference(fake_gpu, field, tassel_px):
    build_engine()
    fake_gpu.overlapped_upload_count = 0

    with Detector(tassel_px=tassel_px) as detector:
        counts = set(map(len, detector.stream([field.image_bgr[:400, :400]] * 12)))

    assert len(counts) == 1
    assert fake_gpu.overlapped_upload_count > 0


def test_stream_yields_result_without_waiting_for_next_frame(cached_engine, frames):
    result_received = threading.Semaphore(0)

    def generate_frames():
        for frame in frames[:3]:
            yield frame
            assert result_received.acquire(timeout=60)

    result_count = 0
    with Detector(tassel_px=31) as detector:
        for _ in detector.stream(generate_frames()):
            result_count += 1
            result_received.release()

    assert result_count == 3


def test_abandoned_stream_does_not_affect_next_detection(cached_engine, frames, cpu_results):
    with Detector(tassel_px=31) as detector:
        for start_index in range(4):
            list(islice(detector.stream(frames[start_index:]), 2))
            assert_results_match([detector.detect(frames[-1])], cpu_results[-1:])


def test_rejected_input_shape_fails_only_its_frames(fake_gpu, cached_engine, frames, cpu_results):
    fake_gpu.rejected_shapes = {(1, 256, 320, 3)}  # the partial batch of a wide frame

    with Detector(tassel_px=31) as detector:
        results = list(detector.attempt_each(frames))
        with pytest.raises(BackendUnavailableError, match=r"failed to set input shape.*profiles"):
            detector.detect(frames[-1])

    successes = {
        index: result[1] for index, result in enumerate(results) if isinstance(result, tuple)
    }
    assert list(successes) == [0, 1, 2, 3, 5, 7]  # the narrow frames
    assert_results_match(list(successes.values()), [cpu_results[index] for index in successes])


def test_inference_succeeds_if_graph_capture_fails(fake_gpu, frames, cpu_results):
    fake_gpu.can_capture_graphs = False
    build_engine(shapes=SMALL_SHAPES)

    with Detector(tassel_px=31) as detector:
        assert_results_match([detector.detect(frame) for frame in frames[:4]], cpu_results[:4])

    assert fake_gpu.graph_launch_count == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_detector_recovers_from_failed_inference_across_threads(
    fake_gpu, cached_engine, backend, frames, cpu_results
):
    with (
        ThreadPoolExecutor(1) as open_thread,
        ThreadPoolExecutor(1) as detect_thread,
        ThreadPoolExecutor(1) as close_thread,
    ):
        detector = open_thread.submit(Detector, backend=backend, tassel_px=31).result()
        fake_gpu.pending_failure_count = 1
        error = detect_thread.submit(detector.detect, frames[1]).exception()
        detections = detect_thread.submit(detector.detect, frames[0]).result()
        close_thread.submit(detector.close).result()

    assert "out of memory" in str(error)
    assert_results_match([detections], cpu_results[:1])
    assert not fake_gpu.resources  # although the traceback of `error` references the backend


def test_pycuda_backend_uses_application_context(fake_gpu, cached_engine, frames, cpu_results):
    fake_gpu.expected_context = APPLICATION_CONTEXT
    fake_gpu.context_stack.append(APPLICATION_CONTEXT)

    with (
        Detector(backend="tensorrt-pycuda", tassel_px=31) as detector,
        ThreadPoolExecutor() as executor,
    ):
        detections = executor.submit(detector.detect, frames[0]).result()

    assert_results_match([detections], cpu_results[:1])
    assert fake_gpu.context_stack.pop() == APPLICATION_CONTEXT


def test_unreferenced_detector_frees_gpu_resources(fake_gpu, cached_engine, frames):
    Detector(tassel_px=31).detect(frames[0])

    assert not fake_gpu.resources


def test_static_shape_engine_tiles_larger_image(fake_gpu, field):
    engine_path = build_engine("swift-int8", shapes=ShapeOptions(size_hw=(320, 320), batch=2)).path

    with Detector(engine_path) as detector:
        assert detector.precision == "int8"
        assert len(detector.detect(field.image_bgr)) == pytest.approx(len(field.boxes_px), rel=0.05)


@requires_no_gpu
def test_insufficient_driver_is_not_reported_as_corrupt_engine(rtx_engine_path, request):
    import tensorrt_rtx as real_rtx

    request.getfixturevalue("fake_gpu")
    sys.modules["tensorrt_rtx"].Runtime = real_rtx.Runtime  # this machine has no driver

    with pytest.raises(BackendUnavailableError, match="driver is too old"):
        Detector(rtx_engine_path)
