"""Producer, consumer and initializer lookups for editing an ONNX graph."""

import copy
from collections import defaultdict
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import numpy_helper


class GraphIndex:
    """A snapshot of the connections of `graph`, by tensor name.

    Editing a node does not update the snapshot. The quantizer relies on this: it matches patterns
    in the FP32 graph while it inserts nodes between their tensors.

    Attributes:
        graph: The indexed graph.
        initializers: The constant tensors. `replace_nodes` writes changes back to `graph`.
        producers: The node that outputs each tensor.
        consumers: The nodes that read each tensor, each listed once.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.initializers: dict[str, NDArray[Any]] = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer
        }
        self.producers = {name: node for node in graph.node for name in node.output}
        self.consumers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in dict.fromkeys(node.input):
                self.consumers[name].append(node)

    def replace_nodes(self, nodes: list[onnx.NodeProto]) -> None:
        """Set the graph's nodes to `nodes`, and its initializers to those that `nodes` read."""
        nodes = copy.deepcopy(nodes)  # some belong to the repeated field that is cleared below
        input_names = {name for node in nodes for name in node.input}
        del self.graph.node[:]
        del self.graph.initializer[:]
        self.graph.node.extend(nodes)
        self.graph.initializer.extend(
            numpy_helper.from_array(array, name)
            for name, array in self.initializers.items()
            if name in input_names
        )


def get_int_attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    """Return the integer attribute `name` of `node`, or `default` if it is absent."""
    for attribute in node.attribute:
        if attribute.name == name:
            return int(attribute.i)
    return default
