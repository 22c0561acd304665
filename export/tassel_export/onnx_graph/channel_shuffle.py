"""Folding channel shuffles into the weights of the convolutions that consume them.

A shuffle copies an entire feature map and prevents INT8 operator fusion. A dense convolution can
read the unshuffled channels instead, if its weights are permuted. This is a graph pass because
the consumers of a shuffle lie outside the block that contains it.
"""

from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from tassel_export.onnx_graph.graph_index import GraphIndex, get_int_attribute

_Permutation = NDArray[np.int64]
_OUTPUT_CHANNEL_AXIS = 0
_INPUT_CHANNEL_AXIS = 1
_CHANNELWISE_OPERATORS = {"MaxPool", "Resize"}


class _WeightPermutation(NamedTuple):
    conv: onnx.NodeProto
    axis: int
    permutation: _Permutation


def fold_channel_shuffles(model: onnx.ModelProto) -> None:
    """Remove, in place, each channel Gather that all of its consumers can fold into weights."""
    index = GraphIndex(model.graph)
    channel_counts = _infer_channel_counts(model)
    kept_nodes = []
    for node in model.graph.node:
        edits = None
        if _is_channel_shuffle(index, node):
            inverse_permutation = np.argsort(index.initializers[node.input[1]])
            edits = _plan_permutations(index, channel_counts, node.output[0], inverse_permutation)
        if edits is None:
            kept_nodes.append(node)
            continue
        for edit in edits:
            _permute_weights(index, edit)
        _bypass_node(index, node)
    index.replace_nodes(kept_nodes)


def _infer_channel_counts(model: onnx.ModelProto) -> dict[str, int]:
    """Return the channel count of each 4D tensor, or 0 where it is not static."""
    channel_counts = {}
    for value in onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info:
        dimensions = value.type.tensor_type.shape.dim
        if len(dimensions) == 4:
            channel_counts[value.name] = dimensions[1].dim_value
    return channel_counts


def _plan_permutations(
    index: GraphIndex, channel_counts: dict[str, int], tensor_name: str, permutation: _Permutation
) -> list[_WeightPermutation] | None:
    """Return the weight edits that compensate for a permuted tensor, or None if none can.

    Channel i of `tensor_name` holds the values that its consumers expect in `permutation[i]`.
    """
    edits = []
    for consumer in index.consumers[tensor_name]:
        if _is_dense_conv(consumer):
            edits.append(_WeightPermutation(consumer, _INPUT_CHANNEL_AXIS, permutation))
            continue

        output_permutation = permutation
        if consumer.op_type == "Concat" and get_int_attribute(consumer, "axis", 0) == 1:
            if not all(channel_counts.get(name) for name in consumer.input):
                return None
            output_permutation = _extend_to_concat_output(
                consumer, channel_counts, tensor_name, permutation
            )
        elif consumer.op_type == "Add":
            # The other operand needs the same channel order, so permute the Conv that outputs it.
            other_name = next(name for name in consumer.input if name != tensor_name)
            producer = index.producers.get(other_name)
            is_shared = len(index.consumers[other_name]) > 1
            if producer is None or not _is_dense_conv(producer) or is_shared:
                return None
            edits.append(_WeightPermutation(producer, _OUTPUT_CHANNEL_AXIS, permutation))
        elif consumer.op_type not in _CHANNELWISE_OPERATORS:
            return None

        downstream_edits = _plan_permutations(
            index, channel_counts, consumer.output[0], output_permutation
        )
        if downstream_edits is None:
            return None
        edits += downstream_edits
    return edits or None


def _extend_to_concat_output(
    concat: onnx.NodeProto,
    channel_counts: dict[str, int],
    tensor_name: str,
    permutation: _Permutation,
) -> _Permutation:
    """Return the permutation of the output of `concat` if only `tensor_name` is permuted."""
    segments = []
    offset = 0
    for name in concat.input:
        segment = permutation if name == tensor_name else np.arange(channel_counts[name])
        segments.append(offset + segment)
        offset += channel_counts[name]
    return np.concatenate(segments)


def _permute_weights(index: GraphIndex, edit: _WeightPermutation) -> None:
    conv, axis, permutation = edit
    # Input 1 is the weight. Input 2 is the bias, which has only the output channel axis.
    input_indices = range(1, len(conv.input)) if axis == _OUTPUT_CHANNEL_AXIS else [1]
    for input_index in input_indices:
        # Use a new initializer, because convolutions with equal weights can share one.
        name = f"{conv.name}/reordered{input_index}"
        original = index.initializers[conv.input[input_index]]
        index.initializers[name] = original.take(permutation, axis)
        conv.input[input_index] = name


def _bypass_node(index: GraphIndex, node: onnx.NodeProto) -> None:
    """Connect the consumers of the output of `node` to its first input."""
    for consumer in index.consumers[node.output[0]]:
        consumer.input[:] = [
            node.input[0] if name == node.output[0] else name for name in consumer.input
        ]


def _is_channel_shuffle(index: GraphIndex, node: onnx.NodeProto) -> bool:
    return (
        node.op_type == "Gather"
        and get_int_attribute(node, "axis", 0) == 1
        and node.input[1] in index.initializers
    )


def _is_dense_conv(node: onnx.NodeProto) -> bool:
    return node.op_type == "Conv" and get_int_attribute(node, "group", 1) == 1
