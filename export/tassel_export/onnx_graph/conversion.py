"""Converting a PyTorch network to an ONNX model in the format that the runtime loads."""

import copy
import logging
import warnings
from collections import Counter

import numpy as np
import onnx
import onnx_ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch.export import Dim

from tassel_edge.model_checksum import CHECKSUM_KEY, CHECKSUM_PLACEHOLDER, fill_checksum
from tassel_edge.model_metadata import INPUT_NAME, METADATA_KEY, ModelInfo, get_output_names
from tassel_export.folding import ExportWrapper
from tassel_export.models.base import Architecture
from tassel_export.onnx_graph.channel_shuffle import fold_channel_shuffles
from tassel_export.onnx_graph.graph_index import GraphIndex

# The latest versions that both TensorRT 10 and the ONNX Runtime of JetPack 6 support.
_OPSET_VERSION = 19
_IR_VERSION = 10
_FP16_MAX = 65504
_SHAPE_SCOPE = "shape"


def convert_to_onnx(
    network: Architecture,
    size_hw: tuple[int, int] | None = None,
    batch: int | None = None,
) -> onnx.ModelProto:
    """Return the folded and optimized FP32 ONNX model of `network`, without metadata.

    Args:
        network: The network to convert. It is not modified.
        size_hw: A static input height and width. By default, both axes are dynamic.
        batch: A static batch size. By default, the batch axis is dynamic.
    """
    model = _trace_network(network, size_hw, batch)
    model.ir_version = _IR_VERSION
    del model.graph.value_info[:]
    _assign_stable_names(model.graph)
    fold_channel_shuffles(model)
    _pack_patch_rows_into_channels(model.graph)
    return model


def convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an FP16 copy of the FP32 `model`.

    The outputs stay in FP32. So do reductions over entire feature maps, which would overflow.
    """
    with warnings.catch_warnings():
        # It warns about weights that underflow FP16. The parity check measures their effect.
        warnings.simplefilter("ignore")
        fp16_model = convert_float_to_float16(
            copy.deepcopy(model),
            max_finite_val=_FP16_MAX,
            keep_io_types=True,
            op_block_list=["InstanceNormalization", "ReduceMean"],
        )
    del fp16_model.graph.value_info[:]
    ir_model = onnx_ir.from_proto(fp16_model)
    ir_model.graph.sort()  # the inserted Cast nodes are not in topological order
    sorted_model: onnx.ModelProto = onnx_ir.to_proto(ir_model)
    return sorted_model


def serialize_with_metadata(model: onnx.ModelProto, info: ModelInfo) -> bytes:
    """Store `info` in `model`, run the ONNX checker, and serialize it with a checksum."""
    metadata = {METADATA_KEY: info.to_json(), CHECKSUM_KEY: CHECKSUM_PLACEHOLDER}
    onnx.helper.set_model_props(model, metadata)
    onnx.checker.check_model(model, full_check=True)
    return fill_checksum(model.SerializeToString())


def _trace_network(
    network: Architecture, size_hw: tuple[int, int] | None, batch: int | None
) -> onnx.ModelProto:
    size_multiple = network.size_multiple
    example_hw = size_hw or (2 * size_multiple, 3 * size_multiple)
    example_input = torch.zeros(batch or 2, *example_hw, 3, dtype=torch.uint8)
    dynamic_axes = {}
    if not batch:
        dynamic_axes[0] = Dim("batch")
    if not size_hw:
        dynamic_axes[1] = size_multiple * Dim("rows")
        dynamic_axes[2] = size_multiple * Dim("columns")

    # The exporter logs warnings if torchvision is not installed, although it is not needed.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # raised by PyTorch's internal calls
        program = torch.onnx.export(
            ExportWrapper(network).eval(),
            (example_input,),
            input_names=[INPUT_NAME],
            output_names=get_output_names(network.strides),
            dynamic_shapes=(dynamic_axes,),
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # the stack traces contain local file paths
    model: onnx.ModelProto = program.model_proto
    return model


def _pack_patch_rows_into_channels(graph: onnx.GraphProto) -> None:
    """Reshape each patch row into channels, if the first Conv's stride equals its kernel size.

    The pixels of a patch row are contiguous in the NHWC input. A kernel with enough input channels
    to fill the SIMD registers runs two to three times as fast as one with three channels.
    """
    index = GraphIndex(graph)
    conv = next(node for node in graph.node if node.op_type == "Conv")
    weight = index.initializers[conv.input[1]]
    size_attributes = [
        attribute for attribute in conv.attribute if attribute.name in {"strides", "kernel_shape"}
    ]
    if any(tuple(attribute.ints) != weight.shape[2:] for attribute in size_attributes):
        return

    for attribute in size_attributes:
        attribute.ints[1] = 1
    out_channels, in_channels, kernel_height, kernel_width = weight.shape
    packed_weight = weight.transpose(0, 3, 1, 2).reshape(out_channels, -1, kernel_height, 1)
    index.initializers[conv.input[1]] = packed_weight

    cast, transpose, *remaining_nodes = graph.node
    shape_name = "images/runs"
    reshape_name = "images/Reshape"
    index.initializers[shape_name] = np.array([0, 0, -1, kernel_width * in_channels], np.int64)
    reshape = onnx.helper.make_node(
        "Reshape", [cast.output[0], shape_name], [reshape_name], reshape_name
    )
    transpose.input[0] = reshape_name
    index.replace_nodes([cast, reshape, transpose, *remaining_nodes])


def _assign_stable_names(graph: onnx.GraphProto) -> None:
    """Rename each node and tensor to `<preceding convolution>/<operator>`, as in `stem.0/Relu`.

    Checkpoints store their calibration under these names. PyTorch's names are serial numbers,
    which depend on its version and on the choice of dynamic axes.
    """
    new_names = {value.name: value.name for value in (*graph.input, *graph.output)}
    scopes = {INPUT_NAME: INPUT_NAME}
    name_counts: Counter[str] = Counter()
    for node in graph.node:
        scope = _get_node_scope(node, scopes)
        base_name = f"{scope}/{node.op_type}"
        for output_name in node.output:
            scopes[output_name] = scope
            serial_number = name_counts[base_name]
            new_name = f"{base_name}{serial_number}" if serial_number else base_name
            new_names.setdefault(output_name, new_name)
            name_counts[base_name] += 1
        node.input[:] = [new_names.get(name, name) for name in node.input]
        node.output[:] = [new_names[name] for name in node.output]
        node.name = node.output[0]


def _get_node_scope(node: onnx.NodeProto, scopes: dict[str, str]) -> str:
    """Return the module name of a Conv, or else the scope of the first data input of `node`.

    Shape arithmetic exists only with dynamic axes, so it has a separate scope and numbering.
    """
    if node.op_type == "Conv":
        return str(node.input[1]).removeprefix("network.").removesuffix(".weight")
    if node.op_type != "Shape":
        for input_name in node.input:
            scope = scopes.get(input_name, _SHAPE_SCOPE)
            if scope != _SHAPE_SCOPE:
                return scope
    return _SHAPE_SCOPE
