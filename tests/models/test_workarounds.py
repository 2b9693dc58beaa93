import copy

import pytest
import torch
from torch import nn

from dcnn.models.workarounds import rewrite_strided_pointwise_convs


@pytest.mark.parametrize("in_channels", [1, 3, 7, 12])
def test_rewritten_conv_matches_original_in_channels_last(in_channels):
    torch.manual_seed(0)
    original, x = nn.Conv2d(in_channels, 48, 1, stride=2), torch.randn(4, in_channels, 33, 32)
    rewritten = copy.deepcopy(original).to(memory_format=torch.channels_last)
    rewrite_strided_pointwise_convs(rewritten)
    assert rewritten.stride == (1, 1)
    actual = rewritten(x.contiguous(memory_format=torch.channels_last))
    expected = original.double()(x.double())
    for output in (actual, expected):
        output.square().mean().backward()
    torch.testing.assert_close(actual, expected.float())
    torch.testing.assert_close(rewritten.weight.grad, original.weight.grad.float())
