"""The GPU exports, checked with NVIDIA's engine builder and against TensorRT's Q/DQ rules."""

import numpy as np
import onnx
import pytest

from tassel_edge import BackendUnavailableError, Detector
from tassel_edge.backends.tensorrt.engine_metadata import read_engine_info
from tassel_edge.datasets.render import render_field
from tassel_edge.model_metadata import read_model_info
from tassel_engines.builder import build_engine
from tassel_export.checkpoint import Checkpoint
from tassel_export.onnx_graph.graph_index import GraphIndex, get_int_attribute

GPU_VARIANTS = ["fp16", "int8-tensorrt"]


@pytest.fixture(params=["swift", "ralsd", "tassel_yolo"])
def exports(request):
    return request.getfixturevalue(f"{request.param}_exports")


def load_graph_index(path):
    return GraphIndex(onnx.load(path).graph)


@pytest.mark.parametrize("variant", GPU_VARIANTS)
def test_tensorrt_builds_sm86_engine(exports, variant, tmp_path):
    pytest.importorskip("tensorrt_rtx")

    engine_path = build_engine(exports[variant], "rtx3090", tmp_path / "a.engine").path

    assert read_engine_info(engine_path).capability == "8.6"
    assert read_model_info(engine_path) == read_model_info(exports[variant])


@pytest.mark.parametrize("variant", GPU_VARIANTS)
def test_uint8_input_is_consumed_only_by_cast(exports, variant):
    consumers = load_graph_index(exports[variant]).consumers["images"]

    assert [node.op_type for node in consumers if node.op_type != "Shape"] == ["Cast"]


def test_qdq_nodes_are_symmetric_int8_with_valid_scales(exports):
    index = load_graph_index(exports["int8-tensorrt"])
    qdq_nodes = [
        node for node in index.graph.node if node.op_type in {"QuantizeLinear", "DequantizeLinear"}
    ]

    assert len(qdq_nodes) > 20
    assert not [node for node in index.graph.node if "QLinear" in node.op_type]
    for node in qdq_nodes:
        weight, scale, zero_point = (index.initializers.get(name) for name in node.input)
        assert (zero_point.dtype, scale.dtype) == (np.int8, np.float32)
        assert not zero_point.any()
        assert (scale > 0).all()
        if weight is None:  # an activation
            assert scale.ndim == 0
        else:  # a 4D weight, never a bias
            assert (weight.dtype, weight.ndim) == (np.int8, 4)
            assert weight.min() >= -127
            assert scale.shape == weight.shape[:1]
            assert get_int_attribute(node, "axis", 1) == 0


def test_qdq_placement_allows_tensorrt_fusion(exports):
    index = load_graph_index(exports["int8-tensorrt"])
    producer_types = {name: node.op_type for name, node in index.producers.items()}
    convs = [node for node in index.graph.node if node.op_type == "Conv"]
    int8_convs = [conv for conv in convs if producer_types.get(conv.input[1]) == "DequantizeLinear"]

    assert len(int8_convs) > len(convs) / 2
    for conv in int8_convs:
        assert producer_types[conv.input[0]] == "DequantizeLinear"
        assert all(index.initializers[bias].dtype == np.float32 for bias in conv.input[2:])
        for consumer in index.consumers[conv.output[0]]:
            if consumer.op_type == "Add":  # the residual is quantized, and the Conv output is not
                (residual,) = set(consumer.input) - {conv.output[0]}
                assert producer_types[residual] in {"DequantizeLinear", "Conv"}
    for node in index.graph.node:
        if node.op_type == "QuantizeLinear" and producer_types[node.input[0]] == "Conv":
            # A Q/DQ pair between a Conv and its activation function would prevent their fusion.
            consumers = index.consumers[f"{node.input[0]}/dq"]
            consumer_types = {consumer.op_type for consumer in consumers}
            assert consumer_types <= {"Conv", "Concat", "Add", "Resize", "MaxPool", "Split"}


def test_only_head_and_float_layers_are_not_quantized(swift_exports):
    index = load_graph_index(swift_exports["int8-tensorrt"])
    sensitive_layers = Checkpoint.load().calibration.float_layers["tensorrt"]

    convs = [node for node in index.graph.node if node.op_type == "Conv"]
    float_layers = {conv.name for conv in convs if conv.input[1] in index.initializers}

    assert float_layers == {"head/Conv", *sensitive_layers}


def test_tensorrt_scheme_does_not_run_on_openvino(swift_exports):
    """Its 8-bit weights overflow in OpenVINO's kernels."""
    with Detector(swift_exports["int8-tensorrt"]) as detector:
        assert detector.backend == "onnxruntime"
    with pytest.raises(BackendUnavailableError):
        Detector(swift_exports["int8-tensorrt"], backend="openvino")


@pytest.mark.parametrize("source", ["synthetic", "real"])
def test_bundled_tensorrt_int8_count_is_within_2_percent_of_fp32(swift_exports, source, request):
    if source == "real":
        images = sorted(request.getfixturevalue("real_data").glob("uav-tassels/photos/*"))
    else:
        images = [render_field(size_hw=(1200, 1600), tassel_px=31).image_bgr]

    def count_detections(model):
        with Detector(model, backend="onnxruntime", threads=1) as detector:
            return sum(len(detections) for detections in detector.stream(images))

    fp32_count = count_detections(swift_exports["fp32"])

    assert fp32_count > 200
    assert count_detections("swift-int8-tensorrt") == pytest.approx(fp32_count, rel=0.02)
