"""The networks against the figures and layouts in their papers."""

from pathlib import Path

import pytest
import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

import dcnn
from benchmarks.models import format_model_table
from dcnn.errors import UserError


def create_meta_model(name, **args):
    return timm.create_model(name, device="meta", **args)


def count_conv_weights(model):
    return sum(parameter.numel() for parameter in model.features.parameters() if parameter.ndim == 4)


@pytest.mark.parametrize(
    ("name", "args", "weight_count", "channel_count"),
    [
        ("cnn_cifar", {}, 1_035_648, 128),
        ("maxout_cifar", {}, 4_142_592, 128),
        ("dcnn_cifar", {}, 1_841_152, 128),
        ("dcnn_cifar", {"block": "DC-32-6-3-2"}, 1_035_648, 128),
        ("dcnn_cifar", {"block": "DC-16-6-3-1"}, 1_033_920, 256),
        ("dcnn_cifar", {"block": "DC-4-10-3-1"}, 718_000, 256),
        ("dcnn_vgg16", {}, 26_151_936, 512),
        ("cnn_vgg16", {}, 14_710_464, 512),
        ("maxout_vgg16", {}, 4 * 14_710_464, 512),
        ("dcnn_vgg16_concat", {}, 26_151_936 // 4, 512),
        ("dcnn_mnist", {}, 360, 100),
        ("cnn_mnist", {}, 1_650, 100),
    ],
)
def test_conv_weight_count_matches_paper(name, args, weight_count, channel_count):
    model = create_meta_model(name, **args)
    assert (count_conv_weights(model), model.num_features) == (weight_count, channel_count)


@pytest.mark.parametrize(
    ("name", "args", "parameter_count"),
    [
        ("dcnn_mnist", {}, 315_082),
        ("cnn_mnist", {}, 402_776),
        ("cnn_mnist", {"pool": 2}, 18_776),
        ("googlenet", {}, 6_998_552),
        ("googlenet", {"aux_logits": True}, 13_378_280),
        ("googlenet_bn", {}, 7_005_832),
        ("googlenet_bn", {"aux_logits": True}, 13_385_816),
    ],
)
def test_parameter_count_matches_paper(name, args, parameter_count):
    assert (
        sum(parameter.numel() for parameter in create_meta_model(name, **args).parameters())
        == parameter_count
    )


def test_googlenet_multiply_adds_match_paper():
    with FlopCounterMode(display=False) as counter:
        create_meta_model("googlenet")(torch.empty(1, 3, 224, 224, device="meta"))
    assert round(counter.get_total_flops() / 2e9, 3) == 1.583


@pytest.mark.parametrize("depth", [11, 13, 16, 19])
def test_vgg_channels_match_timm(depth):
    actual = [
        m.out_channels
        for m in create_meta_model(f"dcnn_vgg{depth}").modules()
        if isinstance(m, dcnn.DoubleConv2d)
    ]
    assert actual == [
        m.out_channels for m in create_meta_model(f"vgg{depth}").features if isinstance(m, torch.nn.Conv2d)
    ]


def test_dcnn_googlenet_converts_only_3x3_and_5x5_layers():
    model = create_meta_model("dcnn_googlenet")
    kernel_sizes = [m.kernel_size[0] for m in model.modules() if isinstance(m, dcnn.DoubleConv2d)]
    assert kernel_sizes == [3, *[3, 5] * 9]
    assert {m.kernel_size[0] for m in model.modules() if isinstance(m, torch.nn.Conv2d)} == {1, 7}


def test_double_stages_selects_one_stage():
    model = create_meta_model("dcnn_cifar", block="DC-32-6-3-2", double_stages=[3])
    names = [name for name, module in model.named_modules() if isinstance(module, dcnn.DoubleConv2d)]
    assert names == ["features.conv3_1.conv", "features.conv3_2.conv"]
    assert count_conv_weights(model) == 1_035_648


def test_blocks_argument_sets_each_layer():
    model = create_meta_model("dcnn_cifar", blocks=["DC-4-6-3-2", "MC-8-5-2", *["C-6-3"] * 6], width=2)
    shapes = [tuple(parameter.shape) for parameter in model.parameters() if parameter.ndim == 4]
    assert shapes[:3] == [(8, 3, 6, 6), (16, 32, 5, 5), (12, 8, 3, 3)]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"blocks": ["C-8-3"]}, "list of 8"),
        ({"blocks": "C-8-3-33"}, "list of 8"),
        ({"double_stages": [0]}, "from 1 to 4"),
        ({"double_stages": 2}, "must be a list"),
    ],
)
def test_invalid_layout_is_rejected(args, message):
    with pytest.raises(UserError, match=message):
        create_meta_model("dcnn_cifar", **args)


def test_initialization_matches_papers():
    assert not any(
        parameter.any() for parameter in timm.create_model("dcnn_cifar", width=0.1).head.parameters()
    )
    first_conv = timm.create_model("googlenet", width=0.25).features.conv1.conv
    assert (first_conv.bias == 0.2).all()
    assert first_conv.weight.var().item() == pytest.approx(1 / (3 * 7 * 7), rel=0.1)


@pytest.mark.slow
def test_docs_model_table_is_current():
    page_path = Path(__file__).parents[2] / "docs" / "models.md"
    assert format_model_table() in page_path.read_text(encoding="utf-8"), (
        "paste the output of: python -m benchmarks.models"
    )
