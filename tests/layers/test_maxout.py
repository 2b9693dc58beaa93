import pytest
import torch
import torch.nn.functional as F

from dcnn.errors import UserError
from dcnn.layers.maxout import MaxoutConv2d


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("piece_count", "bias"), [(1, True), (3, True), (4, False)])
def test_maxout_matches_maximum_of_consecutive_filters(piece_count, bias, memory_format):
    torch.manual_seed(0)
    layer = MaxoutConv2d(3, 12, 3, piece_count=piece_count, padding=1, bias=bias, dtype=torch.float64)
    x = torch.randn(2, 3, 5, 7, dtype=torch.float64).to(memory_format=memory_format).requires_grad_()
    groups = F.conv2d(x, layer.weight, layer.bias, padding=1).split(piece_count, dim=1)
    expected = torch.stack([group.amax(1) for group in groups], dim=1)

    actual, inputs, output_grad = layer(x), [x, *layer.parameters()], torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, output_grad) for y in (actual, expected)))


def test_maxout_preserves_channels_last_and_accepts_empty_batch():
    layer = MaxoutConv2d(3, 8, 3, piece_count=2)
    x = torch.randn(2, 3, 6, 6).to(memory_format=torch.channels_last)
    assert layer(x).is_contiguous(memory_format=torch.channels_last)
    assert layer(x[:0]).shape == (0, 4, 4, 4)


def test_maxout_rejects_indivisible_filter_count():
    with pytest.raises(UserError, match="must divide"):
        MaxoutConv2d(3, 10, 3, piece_count=4)
