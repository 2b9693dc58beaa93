"""Every CPU kernel, compiled for processors with fewer instruction-set extensions than the host."""

import pytest
import torch
import torch.nn.functional as F

from dcnn.layers.max_pool import MaxPool
from dcnn.ops.batch_norm_relu import cpu as batch_norm_relu
from dcnn.ops.codegen.processor import Processor, get_host_processor
from dcnn.ops.double_conv.cpu import cost_model
from dcnn.ops.max_pool import cpu as max_pool
from dcnn.ops.max_pool.function import MaxPoolFunction
from tests.support.autograd import was_computed_by
from tests.support.double_conv import ConvTestCase, assert_equals_algorithm_1, has_kernel_node, make_integers


@pytest.fixture(autouse=True, params=["", "+avx,+avx2,+fma"], ids=["no extensions", "avx2"])
def older_processor(request, monkeypatch):
    features = ",".join(
        feature for feature in request.param.split(",") if get_host_processor().has_feature(feature[1:])
    )
    for module in (cost_model, max_pool, batch_norm_relu):
        monkeypatch.setattr(module, "get_host_processor", lambda: Processor("", features))
    monkeypatch.setattr(cost_model, "select_plan", cost_model.select_plan.__wrapped__)


def to_channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


@pytest.mark.slow
@pytest.mark.usefixtures("each_backward", "cpu_kernels_even_where_slower")
def test_double_conv_matches_algorithm_1():
    for case, dtype in [(ConvTestCase(), torch.bfloat16), (ConvTestCase.sample_random(3), torch.float64)]:
        assert has_kernel_node(assert_equals_algorithm_1(case, dtype))


def test_bfloat16_rounding_matches_torch():
    torch.manual_seed(0)
    ties = [1 + 2**-8, 1 + 3 * 2**-8]
    scales = torch.cat([torch.tensor([*ties, 3.4e38, torch.inf, torch.nan, 0]), torch.randn(1018).exp()])
    scales[4:5].view(torch.int32).fill_(0x7FFFFFFF)  # A NaN that rounding up would turn into zero.
    ones = to_channels_last(torch.ones(1, 1024, 2, 2, dtype=torch.bfloat16))
    y = batch_norm_relu.forward(ones, scales, torch.zeros(1024), torch.empty_like(ones))
    torch.testing.assert_close(y[0, :, 0, 0], scales.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_bfloat16_max_pool_matches_torch():
    x = to_channels_last(make_integers((2, 16, 7, 7)).bfloat16()).requires_grad_()
    actual, expected = MaxPool(3, 2)(x), F.max_pool2d(x, 3, 2)
    assert was_computed_by(actual, MaxPoolFunction)
    assert torch.equal(actual, expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)))
