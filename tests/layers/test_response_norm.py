import pytest
import torch
from torch import nn

from dcnn.layers.response_norm import ResponseNorm


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("channel_count", [2, 4, 9])
def test_response_norm_matches_torch_values_and_gradients(channel_count, memory_format):
    torch.manual_seed(0)
    x = (200 * torch.randn(2, channel_count, 3, 4, dtype=torch.float64)).to(memory_format=memory_format)
    output_grad = torch.randn_like(x.requires_grad_())
    actual, expected = ResponseNorm()(x), nn.LocalResponseNorm(5, alpha=1e-4, beta=0.75)(x)

    assert actual.is_contiguous(memory_format=memory_format)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, output_grad) for y in (actual, expected)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_activations_do_not_overflow_half_precision(dtype):
    x = torch.linspace(0, 2000, 24).reshape(1, 6, 2, 2).to(dtype)
    expected = nn.LocalResponseNorm(5, alpha=1e-4, beta=0.75)(x.float())
    torch.testing.assert_close(ResponseNorm()(x), expected.to(dtype), rtol=0.02, atol=0)
