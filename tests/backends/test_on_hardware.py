"""Tests that require an NVIDIA GPU: `pytest -m gpu`. The first three do not require TensorRT.

test_real_bindings.py also runs the two tests named `test_device_*`, on a fake driver.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from tassel_edge import BackendUnavailableError, Detector
from tassel_edge.backends.cuda.base import NoGpuError, load_cuda
from tassel_edge.backends.tensorrt import backend as backend_module
from tassel_engines.builder import build_engine

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["cuda_bindings", "pycuda"])
def cuda_library(request):
    try:
        assert float(load_cuda(request.param).find_gpu().capability) >= 5
    except NoGpuError as error:
        pytest.skip(str(error))
    return request.param


def test_device_memory_round_trips_on_another_thread(cuda_library):
    uploaded = np.random.default_rng(0).integers(0, 255, 1000, np.uint8)

    def run_round_trip():
        with device.activate_context():
            buffer.host[:1000] = uploaded
            stream.time_work(lambda: stream.enqueue_upload(buffer, 1000))
            stream.synchronize()
            buffer.host[:] = 255
            stream.enqueue_download(buffer, 900)
            stream.synchronize()
            return buffer.host.copy(), stream.get_elapsed_ms()

    with closing(load_cuda(cuda_library).open_device()) as device, ThreadPoolExecutor() as executor:
        with device.activate_context():
            buffer = device.allocate_buffer(4096)
            stream = device.create_stream()
        downloaded, elapsed_ms = executor.submit(run_round_trip).result()

    assert downloaded.tolist() == [*uploaded[:900], *[255] * 3196]
    assert 0 <= elapsed_ms < 10_000
    assert stream.handle > 2  # 0 to 2 are the default streams


def test_device_graph_runs_on_launch_and_not_on_capture(cuda_library):
    def enqueue_upload():
        stream.enqueue_upload(buffer, 64)
        return True

    with closing(load_cuda(cuda_library).open_device()) as device, device.activate_context():
        buffer = device.allocate_buffer(64)
        stream = device.create_stream()
        buffer.host[:] = 1
        launch_graph = stream.capture_graph(enqueue_upload)
        assert (launch_graph is None) == (cuda_library == "pycuda")
        if launch_graph is None:
            return
        for value in (2, 3):
            buffer.host[:] = value
            launch_graph()
            stream.synchronize()
            buffer.host[:] = 0
            stream.enqueue_download(buffer, 64)
            stream.synchronize()
            assert set(buffer.host) == {value}


def test_pipelined_batches_match_cpu_across_graph_captures_and_shape_changes(
    cuda_library, field, monkeypatch, tmp_path
):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch.cuda is not available")
    from fakes.torch_engine import TorchEngine
    from tassel_export.checkpoint import Checkpoint
    from tassel_export.torch_backend import TorchBackend

    engine = TorchEngine(Checkpoint.load())
    cpu_backend = TorchBackend(Checkpoint.load())
    engine_info = SimpleNamespace(load_compatible_library=lambda *_: SimpleNamespace(is_rtx=False))
    monkeypatch.setattr(backend_module, "_Engine", lambda _: engine)
    monkeypatch.setattr(backend_module, "read_engine_info", lambda _: engine_info)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    engine_path = tmp_path / "a.engine"
    engine_path.touch()
    image = field.image_bgr
    batches = [
        np.stack([image[7 * step :, 64 * index :][:height, :width] for index in range(batch_size)])
        for batch_size, height, width in [(1, 256, 320), (2, 512, 512), (1, 256, 320)]
        for step in range(10)
    ]

    def run_pipelined():
        gpu_backend.submit(batches[0])
        for batch in batches[1:]:
            gpu_backend.submit(batch)
            yield gpu_backend.collect()
        yield gpu_backend.collect()

    gpu_backend = backend_module.TensorRtBackend(engine_path, engine.info, cuda_library)
    with closing(gpu_backend), ThreadPoolExecutor() as executor:
        outputs = executor.submit(list, run_pipelined()).result()

    for batch, (output,) in zip(batches, outputs, strict=True):
        np.testing.assert_allclose(output, cpu_backend.run(batch)[0], atol=1e-3)
    # With graphs, each of 2 slots enqueues each of 3 shapes twice: to run it, and to capture it.
    assert engine.enqueue_count == (len(batches) if cuda_library == "pycuda" else 2 * 3 * 2)
    assert gpu_backend.engine_ms > 0


@pytest.mark.parametrize("model", ["swift-fp16", "swift-int8"])
def test_engine_counts_match_cpu(cuda_library, model, field, tmp_path):
    try:
        engine_path = build_engine(model, output=tmp_path / "a.engine").path
    except BackendUnavailableError as error:
        if not isinstance(error.__cause__, ImportError):
            raise
        pytest.skip(str(error))
    frames = [field.image_bgr] * 8 + [field.image_bgr[:500], field.image_bgr[:, :500]] * 2
    backend = "tensorrt-pycuda" if cuda_library == "pycuda" else "tensorrt"

    with (
        Detector(engine_path, backend=backend) as gpu_detector,
        Detector(model, backend="onnxruntime") as cpu_detector,
    ):
        gpu_counts = [len(detections) for detections in gpu_detector.stream(frames)]
        cpu_counts = [len(detections) for detections in cpu_detector.stream(frames)]

    assert gpu_counts == pytest.approx(cpu_counts, abs=2)


@pytest.mark.parametrize("backend_name", ["onnxruntime-cuda", "onnxruntime-tensorrt"])
def test_gpu_provider_count_matches_ground_truth(backend_name, field):
    try:
        detector = Detector(backend=backend_name)
    except BackendUnavailableError as error:
        pytest.skip(str(error))

    with detector:
        detections = detector.detect(field.image_bgr)

    assert len(detections) == pytest.approx(len(field.boxes_px), rel=0.05)
