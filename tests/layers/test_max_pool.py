import random

import pytest
import torch
import torch.nn.functional as F

from dcnn.layers.max_pool import MaxPool
from dcnn.ops.max_pool.function import MaxPoolFunction
from tests.support.autograd import compute_second_derivatives, was_computed_by

WINDOWS = [(3, 1, 1), (3, 2, 0), (2, 2, 0)]


def make_integer_tensor(*shape, dtype=torch.float32):
    """Return channels-last small integers: ties are common, and sums are exact in every dtype."""
    return torch.randint(-3, 4, shape).to(dtype).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", WINDOWS)
def test_kernel_matches_torch_values_and_gradients(window, dtype):
    torch.manual_seed(0)
    rng, pool = random.Random(0), MaxPool(*window)
    for _ in range(20):
        shape = rng.randint(0, 3), rng.choice([4, 32, 48]), rng.randint(3, 9), rng.randint(3, 9)
        x = make_integer_tensor(*shape, dtype=dtype)
        x[x == 3] = rng.choice([3, torch.nan, torch.inf, -torch.inf])
        actual, expected = pool(x.requires_grad_()), F.max_pool2d(x, *window, ceil_mode=True)
        output_grad = make_integer_tensor(*expected.shape, dtype=dtype).contiguous()

        assert was_computed_by(actual, MaxPoolFunction)
        for output in (actual, pool(x.detach())):
            torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(*(torch.autograd.grad(y, x, output_grad)[0] for y in (actual, expected)))


@pytest.mark.parametrize("window", WINDOWS)
def test_unsupported_inputs_use_torch(window):
    x = make_integer_tensor(2, 4, 5, 6)
    for unsupported in (x.contiguous(), x.double(), x[:, :3], x[:, :, :2], x[0]):
        actual = MaxPool(*window)(unsupported.requires_grad_())
        assert not was_computed_by(actual, MaxPoolFunction)
        assert torch.equal(actual, F.max_pool2d(unsupported, *window, ceil_mode=True))


def test_second_derivatives_and_jacobian_match_torch():
    torch.manual_seed(0)
    x, pool = make_integer_tensor(2, 4, 5, 5).requires_grad_(), MaxPool(3, 2)

    expected = compute_second_derivatives(torch.nn.MaxPool2d(3, 2), x)
    torch.testing.assert_close(compute_second_derivatives(pool, x), expected)
    torch.testing.assert_close(torch.func.jacrev(pool)(x), torch.func.jacrev(torch.nn.MaxPool2d(3, 2))(x))
