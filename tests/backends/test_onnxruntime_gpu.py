"""The ONNX Runtime GPU backends, on a fake session that reports GPU providers but uses the CPU."""

from importlib import metadata

import onnxruntime
import pytest

from support import read_model_without_checksum, requires_no_gpu
from tassel_edge import BackendUnavailableError, Detector
from tassel_edge.model_registry import resolve_model_path

TENSORRT_PROVIDER = "TensorrtExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"
PROVIDERS = [TENSORRT_PROVIDER, CUDA_PROVIDER, CPU_PROVIDER]
BACKENDS = ["onnxruntime-cuda", "onnxruntime-tensorrt"]


@pytest.fixture
def fake_session(monkeypatch, tmp_path):
    """Simulate onnxruntime-gpu, which lists every provider and silently omits those that fail."""
    create_value = onnxruntime.OrtValue.ortvalue_from_numpy
    bind_output = onnxruntime.IOBinding.bind_output

    class FakeSession(onnxruntime.InferenceSession):
        usable_providers = PROVIDERS
        requested_providers = None  # name: options
        optimization_level = None
        allocation_count = 0

        def __init__(self, model, options, providers, **kwargs):
            super().__init__(model, options, [CPU_PROVIDER], **kwargs)
            FakeSession.optimization_level = options.graph_optimization_level
            FakeSession.requested_providers = dict(
                provider if isinstance(provider, tuple) else (provider, {})
                for provider in providers
            )

        def get_providers(self):
            return [name for name in self.requested_providers if name in self.usable_providers]

    def create_device_value(array, device_type, device_id):
        assert (device_type, device_id) == ("cuda", 0)
        FakeSession.allocation_count += 1
        return create_value(array.copy())

    def bind_cpu_output(binding, name, *_):
        bind_output(binding, name)

    monkeypatch.setattr(onnxruntime, "InferenceSession", FakeSession)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: PROVIDERS)
    monkeypatch.setattr(onnxruntime.OrtValue, "ortvalue_from_numpy", create_device_value)
    monkeypatch.setattr(onnxruntime.IOBinding, "bind_output", bind_cpu_output)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return FakeSession


@pytest.mark.parametrize("backend", BACKENDS)
def test_io_binding_updates_input_and_reallocates_on_shape_change(fake_session, backend, field):
    frames = [field.image_bgr[:300, :300], field.image_bgr[-300:, -300:], field.image_bgr[:400]] * 2

    with Detector(backend=backend, tassel_px=48) as detector:
        results = list(detector.stream(frames))

    assert (detector.backend, detector.precision) == (backend, "fp16")
    assert fake_session.allocation_count == 4
    if backend == "onnxruntime-tensorrt":
        options = fake_session.requested_providers[TENSORRT_PROVIDER]
        assert options["trt_profile_max_shapes"] == "images:1x2048x2048x3"
        assert fake_session.optimization_level == onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with Detector("swift-fp16", backend="onnxruntime", tassel_px=48) as cpu_detector:
        for actual, expected in zip(results, cpu_detector.stream(frames), strict=True):
            assert actual.boxes_px == pytest.approx(expected.boxes_px, abs=0.2)


@pytest.mark.parametrize(
    ("backend", "usable_providers"),
    [("onnxruntime-cuda", [CPU_PROVIDER]), ("onnxruntime-tensorrt", [CUDA_PROVIDER, CPU_PROVIDER])],
)
def test_provider_fallback_raises_error(fake_session, backend, usable_providers):
    fake_session.usable_providers = usable_providers

    with pytest.raises(BackendUnavailableError, match=r"failed to initialize.*It requires"):
        Detector(backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gpu_backend_rejects_cpu_int8_model(fake_session, backend):
    with pytest.raises(BackendUnavailableError, match="quantized for CPUs"):
        Detector(resolve_model_path("swift-int8", ".onnx"), backend=backend)


def test_tensorrt_provider_cache_is_keyed_by_model_digest(fake_session, tmp_path):
    model = read_model_without_checksum("swift-fp16")
    modified_model = bytearray(model)
    modified_model[len(model) // 2] ^= 1  # one bit of a weight
    path = tmp_path / "model.onnx"

    cache_paths = []
    for content in (model, modified_model, model):
        path.write_bytes(content)
        Detector(path, backend="onnxruntime-tensorrt").close()
        options = fake_session.requested_providers[TENSORRT_PROVIDER]
        cache_paths.append(options["trt_engine_cache_path"])

    assert cache_paths[0] == cache_paths[2] != cache_paths[1]


@requires_no_gpu
def test_conflicting_distributions_error_has_reinstall_command(monkeypatch):
    distributions = {"onnxruntime": ["onnxruntime", "onnxruntime-gpu"]}
    monkeypatch.setattr(metadata, "packages_distributions", lambda: distributions)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU_PROVIDER])

    with pytest.raises(BackendUnavailableError, match=r"overwritten.*uninstall.*onnxruntime-gpu\["):
        Detector(backend="onnxruntime-cuda")
