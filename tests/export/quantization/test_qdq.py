"""Weight ranges, Q/DQ placement and bias correction of the INT8 models."""

import msgspec
import numpy as np
import onnx
import pytest

from export_support import INT8_VARIANTS
from tassel_edge import ModelError
from tassel_export.checkpoint import Checkpoint
from tassel_export.onnx_graph.graph_index import GraphIndex
from tassel_export.quantization.qdq import quantize_model


def test_cpu_scheme_limits_weights_to_7_bits(swift_exports):
    """Larger weights overflow on CPUs without VNNI."""
    initializers = GraphIndex(onnx.load(swift_exports["int8"]).graph).initializers
    weights = [array for array in initializers.values() if array.dtype == np.int8]

    assert max(np.abs(weight).max() for weight in weights) == 63


@pytest.mark.parametrize("variant", INT8_VARIANTS)
def test_head_outputs_are_not_quantized(swift_exports, variant):
    index = GraphIndex(onnx.load(swift_exports[variant]).graph)
    downstream_operators = set()
    pending_tensors = ["head/Conv"]
    while pending_tensors:
        for consumer in index.consumers[pending_tensors.pop()]:
            downstream_operators.add(consumer.op_type)
            pending_tensors.extend(consumer.output)

    assert {"Sigmoid", "Concat"} <= downstream_operators
    assert "QuantizeLinear" not in downstream_operators


def test_bias_correction_cancels_weight_rounding_error_at_mean_input(swift_exports):
    layer = "detail.2/Conv"
    calibration = msgspec.structs.replace(Checkpoint.load().calibration, float_layers={})
    input_means = np.array(calibration.means[layer])
    model = onnx.load(swift_exports["fp32"])
    index = GraphIndex(model.graph)
    weight, bias = (index.initializers[name] for name in index.producers[layer].input[1:])

    initializers = GraphIndex(quantize_model(model, calibration, "tensorrt").graph).initializers

    scales = initializers[f"{layer}/weight/scale"][:, None, None, None]
    dequantized_weight = initializers[f"{layer}/weight/q"] * scales
    corrected_bias = initializers[f"{layer}/corrected"]
    assert dequantized_weight.sum(axis=(2, 3)) @ input_means + corrected_bias == pytest.approx(
        weight.sum(axis=(2, 3)) @ input_means + bias, abs=1e-5
    )
    assert corrected_bias != pytest.approx(bias, abs=1e-4)


def test_quantize_model_rejects_wrong_input_mean_count(swift_exports):
    calibration = msgspec.structs.replace(
        Checkpoint.load().calibration, means={"detail.2/Conv": [0.0]}
    )

    with pytest.raises(ModelError, match=r"32 input means for detail\.2/Conv, got 1.*--data"):
        quantize_model(onnx.load(swift_exports["fp32"]), calibration, "cpu")
