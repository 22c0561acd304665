"""Initializing networks from pretrained weights."""

import pytest
import torch
from safetensors.torch import save_file

from tassel_edge import ModelError
from tassel_edge.model_registry import resolve_model_path
from tassel_export.checkpoint import Checkpoint
from tassel_export.models import build_network

pytestmark = pytest.mark.usefixtures("single_torch_thread")


def create_conv_norm_state(conv_name, norm_name, in_channels, out_channels, kernel_size):
    norm_state = torch.nn.BatchNorm2d(out_channels).state_dict()
    state = {f"{norm_name}.{key}": tensor for key, tensor in norm_state.items()}
    state[f"{conv_name}.weight"] = torch.randn(out_channels, in_channels, kernel_size, kernel_size)
    return state


def create_resnet18_state():
    """Return random weights for the first three stages, with torchvision's keys."""
    state = create_conv_norm_state("conv1", "bn1", 3, 64, 7)
    for stage_number, channels in enumerate((64, 128, 256), start=1):
        for block_index, in_channels in enumerate((max(64, channels // 2), channels)):
            block = f"layer{stage_number}.{block_index}"
            state |= create_conv_norm_state(
                f"{block}.conv1", f"{block}.bn1", in_channels, channels, 3
            )
            state |= create_conv_norm_state(f"{block}.conv2", f"{block}.bn2", channels, channels, 3)
            state |= create_conv_norm_state(
                f"{block}.downsample.0", f"{block}.downsample.1", in_channels, channels, 1
            )
    return state


def test_resnet18_loads_imagenet_backbone_and_rejects_other_weights(tmp_path):
    pretrained = create_resnet18_state()
    save_file(pretrained, tmp_path / "imagenet.safetensors")
    teacher = build_network("resnet18", 1)

    teacher.load_backbone(tmp_path / "imagenet.safetensors")

    assert teacher.context[0].skip.conv.weight.equal(pretrained["layer3.0.downsample.0.weight"])
    assert teacher.stem[2][1].conv2.conv.weight.equal(pretrained["layer1.1.conv2.weight"])
    with pytest.raises(ModelError, match="ResNet-18"):
        teacher.load_backbone(resolve_model_path("swift", ".safetensors"))


def test_dinov2_freezes_backbone_and_rejects_other_weights():
    teacher = build_network("dinov2", 1)

    (output,) = teacher(torch.rand(2, 3, 64, 96))
    output.sum().backward()

    assert output.shape == (2, 5, 8, 12)
    trainable_modules = {
        name.split(".")[0]
        for name, parameter in teacher.named_parameters()
        if parameter.grad is not None
    }
    assert trainable_modules == {"stem", "detail", "narrow", "mix", "head"}
    with pytest.raises(ModelError, match="dinov2-small"):
        teacher.load_backbone(resolve_model_path("swift", ".safetensors"))


def test_swift_large_with_swift_weights_matches_swift_outputs():
    swift = Checkpoint.load().network
    swift_large = build_network("swift-large", 1).eval()
    images = torch.rand(1, 3, 64, 96)

    swift_large.load_narrower_weights(swift)

    torch.testing.assert_close(swift_large(images), swift(images), atol=1e-4, rtol=1e-4)
