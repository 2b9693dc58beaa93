"""`double_conv2d` under the ways PyTorch has of running a function."""

import random
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tests.support.double_conv import (
    ConvTestCase,
    assert_equals_algorithm_1,
    has_kernel_node,
    run_with_gradients,
)

SMALL_CASE = ConvTestCase((1, 2, 3, 3), 2, (3, 3), (2, 2))


@pytest.mark.parametrize("seed", range(20))
def test_strides_dilations_and_groups_equal_algorithm_1(seed):
    rng, case = random.Random(seed), ConvTestCase.sample_random(seed, max_pool_count=3)
    groups, steps = rng.randint(1, 3), [(rng.randint(1, 2), 2), (1, rng.randint(1, 2))]
    rng.shuffle(steps)
    sizes = {"shape": (2, 3 * groups, 9, 8), "filters": 2 * groups, "stride": steps[0], "dilation": steps[1]}
    assert_equals_algorithm_1(replace(case, groups=groups, **sizes))


@pytest.mark.parametrize("stride", [(1, 1), (2, 2)], ids=["kernels", "expanded"])
def test_tie_sends_gradient_to_first_window(stride):
    case = ConvTestCase(padding=(0, 0), stride=stride)
    x, weight = (torch.ones_like(tensor, requires_grad=True) for tensor in case.create_operands())
    case.run_op(x, weight).sum().backward()
    assert (weight.grad[..., :3, :3] > 0).all()
    assert not weight.grad[..., 3, :].any()
    assert not weight.grad[..., 3].any()


@pytest.mark.parametrize("meta", [(3, 3), (17, 17)], ids=["plain convolution", "huge meta filter"])
def test_unsupported_geometry_uses_expanded_form(meta):
    case = ConvTestCase((1, 2, 4, 4), 2, meta, pool=(1, 1))
    assert not has_kernel_node(assert_equals_algorithm_1(case))


@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("stride", [(1, 1), (2, 2)], ids=["kernels", "expanded"])
def test_memory_formats_follow_conv2d(x_format, weight_format, stride):
    case = ConvTestCase(stride=stride)

    def run_in_formats(x, weight):
        x, weight = x.contiguous(memory_format=x_format), weight.contiguous(memory_format=weight_format)
        y = case.run_op(x, weight)
        assert y.is_contiguous() == torch.conv2d(x, weight).is_contiguous()
        return y

    assert_equals_algorithm_1(case, function=run_in_formats)


def test_strided_views_equal_algorithm_1():
    def run_on_views(x, weight):
        return ConvTestCase().run_op(x.repeat_interleave(2, 3)[..., 1::2], weight.mT.contiguous().mT)

    assert_equals_algorithm_1(ConvTestCase(), function=run_on_views)


def test_empty_batch_gives_empty_output_and_zero_gradient():
    case = ConvTestCase((0, 16, 5, 6))
    y, x_grad, weight_grad = run_with_gradients(case.run_op, *case.create_operands())
    assert y.shape == x_grad.shape == (0, 16, 5, 6)
    assert not weight_grad.any()


def test_unbatched_input_is_accepted():
    x, weight = ConvTestCase().create_operands()
    assert torch.equal(ConvTestCase().run_op(x[1], weight), ConvTestCase().run_reference(x, weight)[1])


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (lambda x: x[:, :15], "to have 16 channels"),
        (lambda x: x[:, :, :2], "Kernel size can't be greater"),
        (lambda x: x.double(), "type"),
        (lambda x: x[0, 0], "height, width"),
    ],
)
def test_invalid_input_raises(corrupt_input, message):
    case = ConvTestCase(padding=(0, 0))
    x, weight = case.create_operands()
    with pytest.raises((RuntimeError, ValueError), match=message):
        case.run_op(corrupt_input(x), weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_output_but_not_gradients(dtype):
    case = ConvTestCase()
    with torch.autocast("cpu", dtype):
        actual = run_with_gradients(case.run_op, *case.create_operands())
        assert SMALL_CASE.run_op(*SMALL_CASE.create_operands(torch.float64)).dtype == torch.float64
    assert [tensor.dtype for tensor in actual] == [dtype, torch.float32, torch.float32]
    assert has_kernel_node(actual[0])
    assert all(map(torch.equal, actual, run_with_gradients(case.run_reference, *case.create_operands())))


@pytest.mark.parametrize("input_index", [0, 1], ids=["input", "weight"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_single_gradient_equals_algorithm_1(input_index, create_graph):
    operands = [
        tensor.requires_grad_(index == input_index)
        for index, tensor in enumerate(ConvTestCase().create_operands())
    ]
    actual_grad, expected_grad = (
        torch.autograd.grad(function(*operands).sum(), operands[input_index], create_graph=create_graph)[0]
        for function in (ConvTestCase().run_op, ConvTestCase().run_reference)
    )
    assert torch.equal(actual_grad, expected_grad)


def test_first_and_second_derivatives_match_finite_differences():
    torch.manual_seed(0)
    operands = [
        torch.randn_like(tensor, requires_grad=True) for tensor in SMALL_CASE.create_operands(torch.float64)
    ]
    assert torch.autograd.gradcheck(SMALL_CASE.run_op, operands, fast_mode=True)
    assert torch.autograd.gradgradcheck(SMALL_CASE.run_op, operands, fast_mode=True)


def test_function_transforms_and_forward_mode():
    x, weight = (tensor.detach() for tensor in ConvTestCase().create_operands())

    def compute_per_image_gradients(function):
        return torch.vmap(torch.func.grad(lambda w, image: function(image[None], w).sum()), (None, 0))(
            weight, x
        )

    def compute_tangent(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.flip(0)), weight)).tangent

    for differentiate in (compute_per_image_gradients, compute_tangent):
        assert torch.equal(differentiate(ConvTestCase().run_op), differentiate(ConvTestCase().run_reference))


@pytest.mark.parametrize("hooks", [torch.autograd.graph.save_on_cpu, torch.enable_grad])
def test_activation_checkpointing_and_offloading(hooks):
    with hooks():
        assert_equals_algorithm_1(ConvTestCase())
        assert_equals_algorithm_1(
            ConvTestCase(), function=lambda *t: checkpoint(ConvTestCase().run_op, *t, use_reentrant=False)
        )


def test_backward_saves_operands_and_one_byte_per_output():
    operands, saved_byte_counts = ConvTestCase().create_operands(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_byte_counts.append(tensor.nbytes), lambda _: None
    ):
        y = ConvTestCase().run_op(*operands)
    assert sum(saved_byte_counts) == sum(operand.nbytes for operand in operands) + y.numel()


@pytest.mark.slow
def test_operator_passes_opcheck():
    arguments = (*ConvTestCase().create_operands(), True, [3, 3], [2, 2], [1, 1], [1, 1], [1, 1], 1)
    assert set(torch.library.opcheck(torch.ops.dcnn.double_conv, arguments).values()) == {"SUCCESS"}
