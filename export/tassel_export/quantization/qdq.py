"""INT8 quantization with QuantizeLinear/DequantizeLinear (Q/DQ) pairs, in two schemes.

|             | cpu                                     | tensorrt          |
| ----------- | --------------------------------------- | ----------------- |
| activations | uint8, with a zero point                | int8, symmetric   |
| weights     | [-63, 63]: 127 overflows without VNNI   | [-127, 127]       |
| biases      | int32                                   | float32           |
| Q/DQ pairs  | before and after each layer             | before each layer |

Both schemes use the same calibration. The output convolutions stay in floating point, so boxes and
scores never share a quantization scale.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from tassel_edge.array_types import Float32Array
from tassel_edge.errors import ModelError
from tassel_edge.model_metadata import Int8Scheme
from tassel_export.checkpoint import Calibration
from tassel_export.onnx_graph.graph_index import GraphIndex, get_int_attribute

# These operators only copy values, so they can run on quantized tensors.
_DATA_MOVEMENT_OPERATORS = {"Concat", "MaxPool", "Resize", "Split"}
_INPUT_LAYOUT_NODES = {"images/Reshape", "images/Transpose"}
_ATTENTION_GATE_INFIX = ".gate."  # in the names of the convolutions of FusedEMA.gate
_MIN_SILU_INPUT = -8.0  # below this, the magnitude of SiLU is less than 0.003
_MAX_WEIGHT_BY_SCHEME: dict[Int8Scheme, int] = {"cpu": 63, "tensorrt": 127}
_MAX_QUANTIZED_BIAS = 2**30


def quantize_model(
    model: onnx.ModelProto, calibration: Calibration, scheme: Int8Scheme
) -> onnx.ModelProto:
    """Return an INT8 copy of `model`.

    Args:
        model: An FP32 model from `convert_to_onnx`.
        calibration: The activation statistics, and the layers to keep in floating point.
        scheme: The quantization scheme, `cpu` or `tensorrt`.

    Raises:
        ModelError: If `calibration` does not match `model`.
    """
    quantized_model = copy.deepcopy(model)
    _Quantizer(quantized_model.graph, calibration, scheme).insert_qdq_nodes()
    return quantized_model


def find_quantizable_layers(graph: onnx.GraphProto) -> list[str]:
    """Return the names of all Conv nodes except output convolutions and attention gates."""
    upstream_tensors: set[str] = set()  # those that some Conv depends on
    layers = []
    for node in reversed(graph.node):
        precedes_conv = not upstream_tensors.isdisjoint(node.output)
        is_conv = node.op_type == "Conv"
        if precedes_conv or is_conv:
            upstream_tensors.update(node.input)
        if precedes_conv and is_conv and _ATTENTION_GATE_INFIX not in node.name:
            layers.append(node.name)
    return layers[::-1]


class _QuantizedTensor(NamedTuple):
    dequantized_name: str
    scale: np.float32


class _Quantizer:
    """Inserts the Q/DQ nodes of one scheme into a graph, in place."""

    def __init__(
        self, graph: onnx.GraphProto, calibration: Calibration, scheme: Int8Scheme
    ) -> None:
        self._index = GraphIndex(graph)
        self._calibration = calibration
        self._is_cpu_scheme = scheme == "cpu"
        self._max_weight = _MAX_WEIGHT_BY_SCHEME[scheme]
        float_layers = calibration.float_layers.get(scheme, [])
        self._int8_layers = set(find_quantizable_layers(graph)) - set(float_layers)
        self._output_nodes: list[onnx.NodeProto] = []
        self._quantized_tensors: dict[str, _QuantizedTensor] = {}
        # The inputs and outputs of a data movement operator must share one scale.
        self._scale_groups: dict[str, set[str]] = {}

    def insert_qdq_nodes(self) -> None:
        """Quantize the activations, weights and biases of the INT8 layers."""
        selected_tensors = self._select_activations()
        for node in self._index.graph.node:
            input_names = list(node.input)
            for input_index, name in enumerate(input_names):
                if name in selected_tensors and self._is_quantized_consumer(node):
                    node.input[input_index] = self._quantize_activation(name).dequantized_name
            if node.name in _INPUT_LAYOUT_NODES and input_names[0] in self._quantized_tensors:
                scale = self._quantized_tensors[input_names[0]].scale
                self._quantized_tensors[node.output[0]] = _QuantizedTensor(node.output[0], scale)
            if node.name in self._int8_layers:
                self._quantize_parameters(node, self._quantized_tensors[input_names[0]].scale)
            self._output_nodes.append(node)
        self._index.replace_nodes(self._output_nodes)

    def _is_quantized_consumer(self, node: onnx.NodeProto) -> bool:
        # CPU backends store a quantized tensor only as uint8, so all of its consumers read that.
        return (
            self._is_cpu_scheme
            or node.name in self._int8_layers
            or node.op_type == "Add"
            or node.op_type in _DATA_MOVEMENT_OPERATORS
        )

    def _select_activations(self) -> set[str]:
        """Return each INT8 layer's input, and the tensors that are copied or added to form it."""
        producers = self._index.producers
        selected = set()
        for node in reversed(self._index.graph.node):
            if node.name in self._int8_layers:
                selected.add(node.input[0])
                if self._is_cpu_scheme:
                    selected.update(self._find_uint8_outputs(node))
            elif selected.isdisjoint(node.output):
                continue
            elif node.op_type in _DATA_MOVEMENT_OPERATORS:
                data_inputs = node.input if node.op_type == "Concat" else node.input[:1]
                selected.update(data_inputs)
                self._merge_scale_groups([*data_inputs, *node.output])
            elif node.op_type == "Add" and all(name in producers for name in node.input):
                # TensorRT fuses an Add with the preceding Conv only if no Q/DQ pair separates them.
                selected.update(
                    name
                    for name in node.input
                    if self._is_cpu_scheme or producers[name].op_type != "Conv"
                )
            elif node.name in _INPUT_LAYOUT_NODES and self._is_cpu_scheme:
                # Unless the pair directly follows the Cast, OpenVINO converts the image to float.
                selected.add(node.input[0])
        return selected

    def _find_uint8_outputs(self, conv: onnx.NodeProto) -> list[str]:
        """Return the tensors after `conv` that ONNX Runtime computes in uint8.

        Its INT8 convolution outputs uint8 and includes a following ReLU. It can also compute a
        following SiLU in uint8.
        """
        consumer = self._index.consumers[conv.output[0]][0]
        names = [consumer.output[0] if consumer.op_type == "Relu" else conv.output[0]]
        sigmoid_name = self._find_silu_sigmoid(conv.output[0])
        if sigmoid_name is not None:
            names.append(sigmoid_name)
        return names

    def _find_silu_sigmoid(self, tensor_name: str) -> str | None:
        """Return the Sigmoid's output name if the only consumer of `tensor_name` is a SiLU."""
        consumers = self._index.consumers[tensor_name]
        if sorted(node.op_type for node in consumers) != ["Mul", "Sigmoid"]:
            return None
        return next(str(node.output[0]) for node in consumers if node.op_type == "Sigmoid")

    def _merge_scale_groups(self, tensor_names: list[str]) -> None:
        merged_group: set[str] = set()
        for name in tensor_names:
            merged_group |= self._scale_groups.get(name, {name})
        for name in merged_group:
            self._scale_groups[name] = merged_group

    def _quantize_activation(self, name: str) -> _QuantizedTensor:
        """Append a Q/DQ pair for the tensor `name`, unless it already has one."""
        if name in self._quantized_tensors:
            return self._quantized_tensors[name]

        ranges = [self._get_range(member) for member in self._scale_groups.get(name, {name})]
        minimum = min(low for low, _ in ranges)
        maximum = max(high for _, high in ranges)
        if self._is_cpu_scheme:
            scale = np.float32(max(maximum - minimum, 1e-6) / 255)
            zero_point = np.array(round(-minimum / scale), np.uint8)
        else:
            scale = np.float32(max(-minimum, maximum, 1e-6) / 127)
            zero_point = np.array(0, np.int8)
        # The OpenVINO backend finds nodes by the "/dq" suffix.
        self._append_node("QuantizeLinear", name, f"{name}/q", np.array(scale), zero_point)
        self._append_node(
            "DequantizeLinear", f"{name}/q", f"{name}/dq", np.array(scale), zero_point
        )
        self._quantized_tensors[name] = _QuantizedTensor(f"{name}/dq", scale)
        return self._quantized_tensors[name]

    def _get_range(self, tensor_name: str) -> tuple[float, float]:
        if tensor_name not in self._calibration.activation_ranges:
            raise ModelError(
                f"the checkpoint's calibration has no activation range for {tensor_name}. "
                "Set data (--data) to recalibrate."
            )
        minimum, maximum = self._calibration.activation_ranges[tensor_name]
        if self._find_silu_sigmoid(tensor_name) is not None:
            minimum = max(minimum, _MIN_SILU_INPUT)
        return minimum, maximum

    def _quantize_parameters(self, conv: onnx.NodeProto, input_scale: np.float32) -> None:
        """Quantize the weight of `conv` per output channel, and correct and quantize its bias."""
        weight = self._index.initializers[conv.input[1]]
        # The lower bound keeps the quantized bias of an all-zero channel within int32.
        min_magnitude = 1e-3 * np.abs(weight).max() + 1e-6
        magnitudes = np.abs(weight).max(axis=(1, 2, 3)).clip(min=min_magnitude)
        scales = (magnitudes / self._max_weight).astype(np.float32)
        quantized_weight = _round_preserving_sums(weight / scales[:, None, None, None])
        quantized_weight = quantized_weight.clip(-self._max_weight, self._max_weight)
        conv.input[1] = f"{conv.name}/weight"
        self._add_quantized_initializer(conv.input[1], quantized_weight, scales)

        has_bias = len(conv.input) > 2
        if has_bias and conv.name in self._calibration.means:
            self._correct_bias(conv, quantized_weight * scales[:, None, None, None] - weight)
        if has_bias and self._is_cpu_scheme:
            self._quantize_bias(conv, scales * input_scale)

    def _correct_bias(self, conv: onnx.NodeProto, weight_error: Float32Array) -> None:
        """Subtract from the bias the output error that `weight_error` causes at the mean input.

        Inputs are mostly positive, so weight rounding biases each output, and therefore the count.
        """
        input_means = self._calibration.means[conv.name]
        group_count = get_int_attribute(conv, "group", 1)
        channels_per_group = weight_error.shape[1]
        if len(input_means) != group_count * channels_per_group:
            raise ModelError(
                f"the checkpoint's calibration must have {group_count * channels_per_group} input "
                f"means for {conv.name}, got {len(input_means)}. Set data (--data) to recalibrate."
            )
        grouped_means = np.reshape(input_means, (group_count, 1, channels_per_group))
        grouped_errors = weight_error.sum(axis=(2, 3)).reshape(group_count, -1, channels_per_group)
        output_errors = (grouped_errors * grouped_means).sum(axis=2).ravel()
        bias = self._index.initializers[conv.input[2]]
        conv.input[2] = f"{conv.name}/corrected"
        self._index.initializers[conv.input[2]] = bias - output_errors.astype(np.float32)

    def _quantize_bias(self, conv: onnx.NodeProto, scales: Float32Array) -> None:
        scaled_bias = self._index.initializers[conv.input[2]].astype(float) / scales
        quantized_bias = np.rint(scaled_bias).clip(-_MAX_QUANTIZED_BIAS, _MAX_QUANTIZED_BIAS)
        conv.input[2] = f"{conv.name}/bias"
        self._add_quantized_initializer(conv.input[2], quantized_bias.astype(np.int32), scales)

    def _add_quantized_initializer(
        self, name: str, values: NDArray[Any], scales: Float32Array
    ) -> None:
        """Store the integer `values`, and append a node that dequantizes them to `name`."""
        self._index.initializers[f"{name}/q"] = values
        zero_points = np.zeros(len(scales), values.dtype)
        self._append_node("DequantizeLinear", f"{name}/q", name, scales, zero_points)

    def _append_node(
        self,
        op_type: str,
        input_name: str,
        output_name: str,
        scale: NDArray[Any],
        zero_point: NDArray[Any],
    ) -> None:
        """Append a Q or DQ node. It is per-channel if `scale` is a vector, else per-tensor."""
        scale_name = f"{output_name}/scale"
        zero_point_name = f"{output_name}/zero"
        self._index.initializers[scale_name] = scale
        self._index.initializers[zero_point_name] = zero_point
        node = onnx.helper.make_node(
            op_type,
            [input_name, scale_name, zero_point_name],
            [output_name],
            name=output_name,
            axis=0 if scale.ndim else None,
        )
        self._output_nodes.append(node)


def _round_preserving_sums(weight: Float32Array) -> NDArray[np.int8]:
    """Round `weight` to int8 so that each kernel's sum equals its rounded original sum.

    Adjacent activations are correlated, so an error in a kernel's sum biases every output in the
    same direction, and therefore the count. This is the largest remainder method. A 1x1 weight is
    summed over its input channels.
    """
    tap_count = weight[0, 0].size
    kernels = weight.reshape(-1, tap_count if tap_count > 1 else weight.shape[1])
    floors = np.floor(kernels)
    round_up_counts = np.rint((kernels - floors).sum(axis=1, keepdims=True))
    remainder_ranks = np.argsort(floors - kernels, axis=1).argsort(axis=1)
    rounded = floors + (remainder_ranks < round_up_counts)
    quantized: NDArray[np.int8] = rounded.clip(-127, 127).astype(np.int8)
    return quantized.reshape(weight.shape)
