"""The sizes, names and receptive fields of the architectures."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tassel_edge import SettingError
from tassel_export.folding import fold_network
from tassel_export.models import build_network
from tassel_export.models.layers.slim_neck import GSConv

pytestmark = pytest.mark.usefixtures("single_torch_thread")

# For one class: the unfolded and folded parameter counts, and the multiply-accumulate operations
# (MACs) for a 640x640 input.
EXPECTED_COUNTS = {
    "yolov8n": (3_011_027, 3_005_827, 4_040_832_000),
    "yolov8n+r": (2_644_787, 2_637_571, 3_544_458_240),
    "yolov8n+a": (2_731_475, 2_726_275, 3_785_241_600),
    "yolov8n+l": (3_283_923, 3_278_723, 4_148_966_400),
    "yolov8n+s": (2_570_643, 2_565_155, 3_628_288_000),
    "yolov8n+d": (2_366_804, 2_370_689, 3_260_953_600),
    "yolov8n+rs": (2_204_403, 2_196_899, 3_131_914_240),
    "yolov8n+rd": (2_000_564, 2_002_433, 2_764_579_840),
    "yolov8n+as": (2_291_091, 2_285_603, 3_372_697_600),
    "yolov8n+ad": (2_087_252, 2_091_137, 3_005_363_200),
    "yolov8n+ls": (2_843_539, 2_838_051, 3_736_422_400),
    "yolov8n+ld": (2_639_700, 2_643_585, 3_369_088_000),
    "yolov8n+sd": (1_926_420, 1_930_017, 2_848_409_600),
    "yolov8n+rsd": (1_560_180, 1_561_761, 2_352_035_840),
    "yolov8n+asd": (1_646_868, 1_650_465, 2_592_819_200),
    "yolov8n+lsd": (2_199_316, 2_202_913, 2_956_544_000),
    "yolov8n+rasd": (1_280_628, 1_282_209, 2_096_445_440),
    "yolov8n+rlsd": (1_833_076, 1_834_657, 2_460_170_240),
    "yolov8n+alsd": (1_919_764, 1_923_361, 2_700_953_600),
    "ralsd-yolo": (1_553_524, 1_555_105, 2_204_579_840),
    "yolov7": (37_196_556, 36_479_926, 51_576_012_800),
    "yolov7+siou": (37_196_556, 36_479_926, 51_576_012_800),
    "yolov7+g": (44_693_132, 43_972_982, 55_744_102_400),
    "yolov7+s": (26_477_116, 25_762_502, 42_845_414_400),
    "tassel-yolo": (33_973_692, 33_255_558, 47_013_504_000),
    "tassel-yolo@0.5": (8_535_316, 8_348_254, 11_874_112_000),
    "tassel-yolo@0.25": (2_154_816, 2_104_266, 3_028_896_000),
    "tassel-yolo@0.125": (549_238, 534_688, 787_408_000),
    "yolov7@0.25": (2_340_756, 2_290_582, 3_299_532_800),
}


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


@torch.no_grad()
def count_conv_macs(network, input_px):
    """Return the MACs of all convolutions for a square input with sides of `input_px`."""
    with FlopCounterMode(display=False) as counter:
        network(torch.empty(1, 3, input_px, input_px))
    return counter.get_flop_counts()["Global"][torch.ops.aten.convolution] // 2


@pytest.mark.parametrize("name", EXPECTED_COUNTS)
def test_parameter_and_mac_counts(name):
    with torch.device("meta"):
        network = build_network(name, 1)
        folded_network = fold_network(network)
        mac_count = count_conv_macs(folded_network, 640)

    counts = (count_parameters(network), count_parameters(folded_network), mac_count)
    assert counts == EXPECTED_COUNTS[name]


def test_swift_large_has_at_most_five_times_the_macs_of_swift():
    def count_macs_per_object_area(name):
        network = fold_network(build_network(name, 1))
        return count_conv_macs(network, 64) * network.object_px**2

    assert count_macs_per_object_area("swift-large") <= 5 * count_macs_per_object_area("swift")


@pytest.mark.parametrize("name", ["yolov9", "yolov8n+g", "yolov7@0.3", "swift+r", "../yolov7"])
def test_build_network_rejects_invalid_name(name):
    with pytest.raises(SettingError):
        build_network(name, 1)


@pytest.mark.parametrize("name", ["swift", "yolov8n+als@0.5", "tassel-yolo@0.125"])
@torch.no_grad()
def test_receptive_field_is_within_halo_px(name):
    network = build_network(name, 1).double().eval()
    halo_px = network.halo_px
    # A max pool can discard an input in its receptive field. An average pool propagates every NaN.
    for module_name, module in network.named_modules():
        if isinstance(module, nn.MaxPool2d):
            average_pool = nn.AvgPool2d(module.kernel_size, module.stride, module.padding)
            network.set_submodule(module_name, average_pool)
    # The NaN columns start exactly halo_px away from the central 32 columns.
    images = torch.zeros(1, 3, 32, 2 * halo_px + 96).double()
    images[..., :32] = torch.nan
    images[..., -32:] = torch.nan

    for output, stride in zip(network(images), network.strides, strict=True):
        assert output[..., (halo_px + 32) // stride : (halo_px + 64) // stride].isfinite().all()
        assert not output.isfinite().all()


@pytest.mark.parametrize("name", ["ralsd-yolo", "yolov8n+r", "yolov8n+d"])
def test_halo_px_is_none_with_global_pooling(name):
    assert build_network(name, 1).halo_px is None


def test_gsconv_orders_even_channels_before_odd_channels():
    block = GSConv(4, 8).eval()
    x = torch.rand(1, 4, 5, 5)
    unshuffled = torch.cat([block.dense(x), block.depthwise(block.dense(x))], dim=1)

    assert block(x).equal(unshuffled[:, [0, 2, 4, 6, 1, 3, 5, 7]])
