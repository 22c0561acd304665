"""The FP32 graphs of the architectures that have attention blocks and channel shuffles."""

import numpy as np
import onnx
import pytest
import torch

from tassel_edge.backends.onnxruntime import open_session
from tassel_export.checkpoint import Checkpoint
from tassel_export.models.base import to_network_input

pytestmark = pytest.mark.usefixtures("single_torch_thread")


def assert_outputs_match(onnx_path, checkpoint):
    network = checkpoint.network
    images = np.random.default_rng(0).integers(0, 256, (1, 128, 160, 3), np.uint8)
    expected_outputs = network.decode_outputs(network(to_network_input(torch.from_numpy(images))))

    outputs = open_session(onnx_path, 1).run(None, {"images": images})

    anchor_shape = (network.anchors_per_cell, 4 + len(checkpoint.info.class_names), -1)
    for actual, expected, stride in zip(outputs, expected_outputs, network.strides, strict=True):
        difference = np.abs(actual - expected.detach().numpy()).reshape(anchor_shape)
        assert difference[:, :4].max() * stride < 0.25
        assert difference[:, 4:].max() < 1e-4


def assert_graph_is_folded(onnx_path, expected_shuffle_count):
    graph = onnx.load(onnx_path).graph
    operators = [node.op_type for node in graph.node]
    assert "BatchNormalization" not in operators
    assert operators.count("Gather") == expected_shuffle_count
    assert not any(".point" in node.name or ".wide" in node.name for node in graph.node)


def test_ralsd_yolo_graph_is_folded_and_matches_pytorch(ralsd_exports):
    assert_outputs_match(ralsd_exports["fp32"], Checkpoint.load("ralsd-yolo"))
    assert_graph_is_folded(ralsd_exports["fp32"], expected_shuffle_count=0)


def test_tassel_yolo_graph_is_folded_and_matches_pytorch(
    tassel_yolo_exports, tassel_yolo_checkpoint
):
    assert_outputs_match(tassel_yolo_exports["fp32"], Checkpoint.load(tassel_yolo_checkpoint))
    # The grouped convolutions of GAM cannot fold the shuffles that precede them.
    assert_graph_is_folded(tassel_yolo_exports["fp32"], expected_shuffle_count=2)
