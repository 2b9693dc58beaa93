import copy
import random

import pytest
import torch
from torch import nn

from dcnn.layers.block import ConvBlock
from dcnn.ops.batch_norm_relu import function
from tests.support.autograd import compute_second_derivatives, was_computed_by


@pytest.fixture(autouse=True)
def fusion_at_any_size(monkeypatch):
    monkeypatch.setattr(function, "MIN_ELEMENT_COUNT", 1)
    torch.manual_seed(0)


def make_block_and_reference(channel_count):
    norm = nn.BatchNorm2d(channel_count, momentum=0.3)
    nn.init.normal_(norm.weight)
    nn.init.normal_(norm.bias)
    return ConvBlock(nn.Identity(), norm), nn.Sequential(copy.deepcopy(norm), nn.ReLU()).double()


def make_random_tensor(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def run_train_and_eval(module, x, output_grad):
    x = x.clone().requires_grad_()
    y = module.train()(x)
    gradients = torch.autograd.grad(y, (x, *module.parameters()), output_grad.to(y))
    with torch.no_grad():
        return y, *gradients, *module.buffers(), module.eval()(x)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("seed", range(12))
def test_values_gradients_and_statistics_match_float64_torch(seed, dtype, tolerance):
    rng = random.Random(seed)
    shape = rng.randint(1, 5), rng.choice([2, 3, 4, 24, 64, 208]), rng.randint(2, 33), rng.choice([7, 32])
    block, reference = make_block_and_reference(shape[1])
    x, output_grad = (3 * make_random_tensor(*shape) + 1).to(dtype), make_random_tensor(*shape).to(dtype)
    actual = run_train_and_eval(block, x, output_grad)
    assert was_computed_by(actual[0], function.BatchNormReLUFunction)
    expected = run_train_and_eval(reference, x.double(), output_grad)
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=tolerance, atol=tolerance)


def test_variance_is_accurate_with_large_mean():
    (block, reference), x = make_block_and_reference(4), make_random_tensor(8, 4, 32, 32) + 1000
    block(x), reference(x.double())
    torch.testing.assert_close(block.bn.running_var, reference[0].running_var.float(), rtol=1e-5, atol=0)


def test_nan_propagates_to_its_channel():
    (block, reference), x = make_block_and_reference(4), make_random_tensor(2, 4, 5, 5)
    x[1, 2, 3, 0] = torch.nan
    assert torch.equal(block(x).isnan(), reference(x.double()).isnan())


def test_second_derivatives_match_torch():
    (block, reference), x = make_block_and_reference(4), make_random_tensor(2, 4, 5, 5)
    expected = compute_second_derivatives(reference, x.double())
    torch.testing.assert_close(
        compute_second_derivatives(block, x), expected, check_dtype=False, rtol=1e-3, atol=1e-2
    )


@pytest.mark.parametrize("name", ["conv", "bn"])
@torch.no_grad()
def test_forward_hooks_receive_unfused_outputs(name):
    block, x, outputs = (
        ConvBlock(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval(),
        make_random_tensor(2, 3, 8, 8),
        [],
    )
    block.act.inplace = False
    block.get_submodule(name).register_forward_hook(lambda *hook_args: outputs.append(hook_args[2]))
    block(x)
    assert outputs[0].min() < 0
