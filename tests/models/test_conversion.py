import copy

import pytest
import timm
import torch
from torch import nn

import dcnn
from dcnn.errors import UserError


def get_double_conv_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, dcnn.DoubleConv2d)]


def create_resnet():
    return timm.create_model("resnet10t", device="meta")


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3, "stride": 2, "groups": 2, "bias": False},
        {"kernel_size": (1, 5), "padding": "same"},
        {"kernel_size": 3, "dilation": 2, "padding": 2, "padding_mode": "reflect"},
    ],
)
def test_large_margin_is_exact_in_the_interior(settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Softplus(), nn.Conv2d(4, 6, **settings)).double()
    x = torch.randn(2, 3, 13, 13, dtype=torch.float64)
    expected = model(x)
    assert dcnn.convert(model, margin=100) is model
    assert get_double_conv_names(model) == ["2"]
    torch.testing.assert_close(model(x)[..., 2:-2, 2:-2], expected[..., 2:-2, 2:-2])


def test_default_margin_reduces_error_and_new_taps_get_gradients():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 8, 3, padding=1))
    x = torch.randn(4, 3, 24, 24)
    warm_started, zero_margin = (
        dcnn.convert(copy.deepcopy(model)),
        dcnn.convert(copy.deepcopy(model), margin=0),
    )
    assert (warm_started(x) - model(x)).abs().mean() < (zero_margin(x) - model(x)).abs().mean() / 5
    warm_started(x).sum().backward()
    gradient = warm_started[2].weight.grad
    assert gradient[warm_started[2].weight == warm_started[2].weight.amin((1, 2, 3), keepdim=True)].any()


@pytest.mark.parametrize("meta_size", [4, 5])
def test_warm_start_is_exact_at_the_borders_of_a_constant_image(meta_size):
    """For a separable filter with a positive profile, the selected corner dominates at every border."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Conv2d(1, 16, 3, padding=1, bias=False)).double()
    rows, columns = torch.rand(2, 16, 3, dtype=torch.float64) + 1
    model[1].weight.data = (rows[:, :, None] * columns[:, None, :])[:, None]
    x = torch.ones(1, 1, 6, 6, dtype=torch.float64)
    expected = model[1](x)
    torch.testing.assert_close(dcnn.convert(model, meta_size=meta_size, margin=100)[1](x), expected)


def test_warm_start_is_exact_with_stride_2_on_an_even_size():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Softplus(), nn.Conv2d(8, 8, 3, stride=2, padding=1))
    x = torch.randn(2, 3, 8, 8)
    expected = model(x)
    torch.testing.assert_close(dcnn.convert(model, margin=100)(x), expected)


def test_first_layer_preserves_response_to_constant_color():
    conv = nn.Conv2d(3, 4, 5)
    x = torch.randn(2, 3, 1, 1).expand(-1, -1, 6, 6)
    torch.testing.assert_close(dcnn.convert(conv)(x), conv(x))


def test_convert_applies_patterns_and_per_pattern_sizes():
    assert len(get_double_conv_names(dcnn.convert(create_resnet()))) == 11
    model = dcnn.convert(create_resnet(), ["layer[34]", "layer1"], "*.conv2", meta_size=[6, 4], pool_size=1)
    assert get_double_conv_names(model) == ["layer1.0.conv1", "layer3.0.conv1", "layer4.0.conv1"]
    assert model.layer1[0].conv1.weight.shape == (16, 64, 4, 4)
    assert model.layer4[0].conv1.weight.shape == (32, 256, 6, 6)


def test_convert_preserves_sharing_mode_and_requires_grad():
    conv = nn.Conv2d(2, 2, 3).requires_grad_(False)
    model = dcnn.convert(nn.Sequential(conv, conv).eval())
    assert model[0] is model[1]
    assert not model[0].training
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"include": ["layer5"]}, "matches no module.*Did you mean layer"),
        ({"include": ["fc"]}, "nothing to convert"),
        ({"meta_size": [4, 4]}, "one for each"),
        ({"include": ["layer1", "conv1"], "meta_size": [2, 4]}, r"Cannot convert layer1\.0\.conv1"),
    ],
)
def test_invalid_arguments_raise_and_leave_model_unchanged(args, message):
    model = create_resnet()
    with pytest.raises(UserError, match=message):
        dcnn.convert(model, **args)
    assert not get_double_conv_names(model)


def test_convert_rejects_subclass_with_own_forward():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), timm.layers.StdConv2d(4, 4, 3))
    with pytest.raises(UserError, match="Cannot convert 1: StdConv2d overrides"):
        dcnn.convert(model)
    assert get_double_conv_names(dcnn.convert(model, exclude=["1"])) == ["0"]
