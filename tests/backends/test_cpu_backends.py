"""The OpenVINO and ONNX Runtime backends: corrupt models, precision, threads and signals."""

import os
import sys

import numpy as np
import pytest

from support import compute_recall, read_model_without_checksum, run_python
from tassel_edge import Detector, ModelError
from tassel_edge.datasets.render import render_field

FP16_MODEL = read_model_without_checksum("swift-fp16")
BLACK_IMAGE = np.zeros((96, 128, 3), np.uint8)


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        pytest.param(b'"strides":[8]', b'"strides":[4]', "metadata specifies", id="output-name"),
        pytest.param(b'["tassel"]', b'["t","ss"]', "with 6 channels", id="channel-count"),
        pytest.param(b"detail.0/Relu", b"detail.0/Rel\xe9", "cannot load", id="invalid-utf-8"),
        pytest.param(b"strides@\x02@\x02", b"strides@\x02@\x03", "cannot (load|run)", id="stride"),
        pytest.param(b"\x12\x07pytorch", b"\x17\x07pytorch", "cannot load", id="invalid-protobuf"),
    ],
)
def test_corrupt_graph_raises_model_error_without_printing(
    backend, original, replacement, message, tmp_path, capfd
):
    prefix, _, suffix = FP16_MODEL.rpartition(original)
    path = tmp_path / "model.onnx"
    path.write_bytes(prefix + replacement + suffix)

    with pytest.raises(ModelError, match=rf"model\.onnx.*{message}"):
        Detector(path, backend=backend, tassel_px=31).detect(BLACK_IMAGE)
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
def test_backend_loads_non_utf_8_path(backend, tmp_path):
    path = tmp_path / os.fsdecode(b"Ma\xefs.onnx")
    path.write_bytes(FP16_MODEL)

    with Detector(path, backend=backend, tassel_px=31) as detector:
        assert len(detector.detect(BLACK_IMAGE)) == 0


def test_fp16_model_preserves_large_box_at_large_offset(backend):
    """At x = 8000, FP16 has a resolution of 4 px, and the area of a 300 px box overflows it."""
    field = render_field(size_hw=(960, 960), tassel_px=310, tassels_at_px=[(420, 480)])
    small_offset_px = 1280
    large_offset_px = 7680  # both align with the output grid, so the network's inputs are equal

    def detect_at_offset(offset_px):
        image = np.pad(field.image_bgr, ((0, 0), (offset_px, 1280), (0, 0)))
        return detector.detect(image).boxes_px

    with Detector("swift-fp16", backend=backend, tassel_px=310) as detector:
        reference_boxes = detect_at_offset(small_offset_px)
        boxes = detect_at_offset(large_offset_px)

    x_mask = np.array([1, 0, 1, 0])
    assert boxes.dtype == np.float32
    assert compute_recall(field.boxes_px + large_offset_px * x_mask, boxes) == 1
    expected_boxes = reference_boxes + (large_offset_px - small_offset_px) * x_mask
    assert boxes == pytest.approx(expected_boxes, abs=0.05)


def test_openvino_runs_fp16_model_in_fp32():
    pytest.importorskip("openvino")

    with Detector("swift-fp16", backend="openvino") as detector:
        compiled_model = detector._backend._default_request.get_compiled_model()

    assert detector.precision == "fp32"
    assert compiled_model.get_property("INFERENCE_PRECISION_HINT").get_type_name() == "f32"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="requires Linux CPU affinity")
def test_default_thread_count_matches_cpu_affinity(backend):
    script = """if True:
        import os, sys
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        from tassel_edge import Detector
        backend = Detector(backend=sys.argv[1])._backend
        if backend.name == "openvino":
            compiled_model = backend._default_request.get_compiled_model()
            print(compiled_model.get_property("INFERENCE_NUM_THREADS"))
        else:
            print(backend._session.get_session_options().intra_op_num_threads)
    """

    assert run_python(script, backend).stdout == "1\n"


def test_signal_handler_runs_after_detectors_are_deleted_in_creation_order(backend):
    script = """if True:
        import signal, sys
        from tassel_edge import Detector
        first, second = (Detector(backend=sys.argv[1]) for _ in range(2))
        del first, second
        signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        signal.raise_signal(signal.SIGTERM)
    """

    assert run_python(script, backend).stdout == "handled\n"


def test_concurrent_first_inferences_do_not_deadlock(backend):
    """The bindings import NumPy on first use. A delayed import forces a thread switch there."""
    script = """if True:
        import builtins, faulthandler, sys, time
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        from tassel_edge import Detector
        detectors = [Detector(backend=sys.argv[1], tassel_px=31) for _ in range(2)]
        original_import = builtins.__import__
        builtins.__import__ = lambda *args, **kwargs: (
            time.sleep(0.05) or original_import(*args, **kwargs)
        )
        faulthandler.dump_traceback_later(60, exit=True)
        image = np.zeros((64, 64, 3), np.uint8)
        print(*ThreadPoolExecutor().map(lambda detector: len(detector.detect(image)), detectors))
    """
    result = run_python(script, backend)

    assert result.stdout == "0 0\n", result.stderr
