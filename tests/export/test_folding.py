"""Folding and rewriting preserve the outputs of blocks and networks, in FP64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from export_support import randomize_normalization
from tassel_export.folding import count_foldable_blocks, fold_network, optimize_for_inference
from tassel_export.models import build_network
from tassel_export.models.layers.attention import EMA
from tassel_export.models.layers.blocks import ConvNorm, Foldable, RepConv, RepVGGDW
from tassel_export.models.layers.yolov7_blocks import IDetect
from tassel_export.models.layers.yolov8_blocks import ADown, SplitConv

pytestmark = pytest.mark.usefixtures("single_torch_thread")

SMALL_COUNTS = st.integers(1, 4)
SIZES_HW = st.tuples(st.integers(2, 9), st.integers(2, 9))
KERNEL_SIZES = st.sampled_from([1, 3, 7])
STRIDES = st.sampled_from([1, 2])


@torch.no_grad()
def optimize_and_verify_block(block, in_channels, size_hw):
    """Return the optimized form of `block`, after asserting that its outputs are the same."""
    network = randomize_normalization(nn.Sequential(block)).double()
    x = torch.randn(2, in_channels, *size_hw).double()

    optimized_network = optimize_for_inference(network)

    torch.testing.assert_close(optimized_network(x), network(x), rtol=0, atol=1e-9)
    return optimized_network[0]


@given(SMALL_COUNTS, SMALL_COUNTS, SMALL_COUNTS, KERNEL_SIZES, STRIDES, st.booleans(), SIZES_HW)
def test_conv_norm_folds_to_one_conv(
    groups, inputs_per_group, outputs_per_group, kernel_size, stride, bias, size_hw
):
    in_channels = groups * inputs_per_group
    out_channels = groups * outputs_per_group
    block = ConvNorm(in_channels, out_channels, kernel_size, stride, groups=groups, bias=bias)

    assert isinstance(optimize_and_verify_block(block, in_channels, size_hw), nn.Conv2d)


@given(SMALL_COUNTS, SMALL_COUNTS, SMALL_COUNTS, STRIDES, st.booleans(), SIZES_HW)
def test_repconv_folds_to_one_conv(
    groups, inputs_per_group, outputs_per_group, stride, identity, size_hw
):
    in_channels = groups * inputs_per_group
    out_channels = groups * outputs_per_group
    if identity:
        out_channels = in_channels
        stride = 1
    block = RepConv(in_channels, out_channels, stride, groups=groups, identity=identity)

    assert isinstance(optimize_and_verify_block(block, in_channels, size_hw), nn.Conv2d)


@given(st.integers(1, 20), SMALL_COUNTS, SIZES_HW)
def test_repvggdw_and_idetect_fold_to_one_conv(channels, class_count, size_hw):
    for block in (RepVGGDW(channels), IDetect(channels, class_count, 8)):
        assert isinstance(optimize_and_verify_block(block, channels, size_hw), nn.Conv2d)


@given(SMALL_COUNTS, SIZES_HW)
def test_rewritten_blocks_are_equivalent_including_borders(channels_per_group, size_hw):
    channels = 8 * channels_per_group
    for block in (EMA(channels), ADown(channels, 6), SplitConv(channels, 6)):
        rewritten_block = optimize_and_verify_block(block, channels, size_hw)
        folded_block = fold_network(nn.Sequential(block))[0]

        assert str(rewritten_block) != str(folded_block)


@pytest.mark.parametrize(
    "name", ["swift", "yolov8n@0.5", "ralsd-yolo@0.5", "yolov7@0.125", "tassel-yolo@0.125"]
)
@torch.no_grad()
def test_folded_network_is_equivalent_and_original_is_unchanged(name):
    network = randomize_normalization(build_network(name, 2)).double()
    images = torch.rand(2, 3, 64, 96).double()

    transformed_networks = (fold_network(network), optimize_for_inference(network))

    expected = network(images)
    for transformed in transformed_networks:
        torch.testing.assert_close(transformed(images), expected, rtol=0, atol=1e-9)
        for module in transformed.modules():
            assert not isinstance(module, Foldable | nn.BatchNorm2d)
    assert any(isinstance(module, Foldable) for module in network.modules())


def test_count_foldable_blocks_excludes_nested_blocks():
    assert count_foldable_blocks(build_network("swift", 1)) == {"ConvNorm": 4, "RepConv": 7}
