import pytest
import timm
import torch
import torch.nn.functional as F

from dcnn import RotationConv2d
from dcnn.errors import UserError


def make_layer_and_input(out_channels, **settings):
    torch.manual_seed(0)
    layer = RotationConv2d(2, out_channels, 3, padding=1, dtype=torch.float64, **settings)
    torch.nn.init.normal_(layer.bias)
    return layer, torch.randn(2, 2, 5, 8, dtype=torch.float64)


def rotate(x, rotation_count=1):
    return x.rot90(rotation_count, (-2, -1))


@pytest.mark.parametrize("meta_size", [3, 4, 6])
def test_layer_matches_maximum_over_rotated_windows(meta_size):
    layer, x = make_layer_and_input(3, meta_size=meta_size)
    offsets = range(meta_size - 2)
    windows = [layer.weight[..., row : row + 3, column : column + 3] for row in offsets for column in offsets]
    responses = [
        F.conv2d(x, rotate(w, rotation_count), layer.bias, padding=1)
        for w in windows
        for rotation_count in range(4)
    ]
    actual, expected = layer(x), torch.stack(responses).amax(0)

    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(y.square().sum(), [*layer.parameters()]) for y in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("meta_size", [3, 4, 5])
@pytest.mark.parametrize("pool_turns", [4, 2, 1])
def test_layer_is_rotation_equivariant(meta_size, pool_turns):
    layer, x = make_layer_and_input(3 * 4 // pool_turns, meta_size=meta_size, pool_turns=pool_turns)
    torch.testing.assert_close(layer(rotate(x)), rotate(layer(x)).roll(3, dims=1))


def test_unpooled_offsets_rotate_with_input():
    layer, x = make_layer_and_input(3 * 4, meta_size=4, pool_size=1)
    grids = rotate(layer(x)).unflatten(1, (3, 2, 2))
    torch.testing.assert_close(layer(rotate(x)), grids.rot90(1, (2, 3)).flatten(1, 3))


@pytest.mark.parametrize(
    ("block", "invariant"), [("RC-6-3-4", True), ("RDC-6-4-3-2-4", True), ("C-6-3", False)]
)
def test_network_of_rotation_blocks_is_rotation_invariant(block, invariant):
    torch.manual_seed(0)
    model = timm.create_model("dcnn_cifar", block=block, num_classes=0, dtype=torch.float64).eval()
    x = torch.randn(2, 3, 16, 16, dtype=torch.float64)
    assert torch.allclose(model(rotate(x)), model(x)) == invariant


@pytest.mark.parametrize(
    "settings", [{"pool_turns": 3}, {"meta_size": 2}, {"meta_size": 5, "pool_size": 2}, {"pool_turns": 1}]
)
def test_constructor_rejects_inconsistent_sizes(settings):
    with pytest.raises(UserError, match="must"):
        RotationConv2d(2, 6, 3, **settings)
