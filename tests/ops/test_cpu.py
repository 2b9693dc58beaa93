"""The CPU kernels against Algorithm 1."""

import ctypes
import logging
import mmap

import numpy as np
import pytest
import torch

from dcnn.ops.codegen import jit
from dcnn.ops.double_conv.cpu import launch
from tests.support.double_conv import (
    ConvTestCase,
    assert_equals_algorithm_1,
    has_kernel_node,
    make_integers,
    run_with_gradients,
)

pytestmark = pytest.mark.usefixtures("cpu_kernels_even_where_slower")

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.float16]


def make_seed_params(fast_count, total_count):
    return [
        pytest.param(seed, marks=[] if seed < fast_count else pytest.mark.slow) for seed in range(total_count)
    ]


@pytest.mark.parametrize("seed", make_seed_params(4, 28))
def test_random_cases_match_algorithm_1(seed, each_backward):
    assert has_kernel_node(assert_equals_algorithm_1(ConvTestCase.sample_random(seed), DTYPES[seed % 4]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    "case",
    [
        ConvTestCase((2, 64, 45, 50), 96),
        ConvTestCase((70, 32, 2, 2), 32),
        ConvTestCase((24, 2, 28, 28), 4, (6, 6), (5, 5), padding=(2, 2)),
        ConvTestCase((2, 32, 8, 8), 16, (6, 6)),
        ConvTestCase((2, 32, 8, 8), 4, (10, 10), pool=(1, 1)),
    ],
    ids=["several tiles and blocks", "tiny maps", "mnist", "DC-16-6-3-2", "DC-4-10-3-1"],
)
def test_paper_layers_match_algorithm_1(case, dtype):
    assert_equals_algorithm_1(case, dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 8e-3)])
def test_random_floats_match_within_rounding_error(dtype, tolerance):
    case = ConvTestCase()
    torch.manual_seed(0)
    operands = [torch.randn_like(tensor, requires_grad=True) for tensor in case.create_operands(dtype)]
    expected = run_with_gradients(case.run_reference, *(tensor.double() for tensor in operands))
    for actual, reference in zip(run_with_gradients(case.run_op, *operands), expected, strict=True):
        assert (actual - reference).abs().max() <= tolerance * reference.abs().max()


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_nan_propagates_only_to_dependent_outputs(dtype):
    case = ConvTestCase()
    x, weight = (tensor.detach() for tensor in case.create_operands(dtype))
    x[1, 3, 0, 5] = torch.nan
    for k, (row, column) in enumerate([(0, 0), (0, 3), (3, 0), (3, 3)]):  # Each tap is in one window.
        weight[k, 0, row, column] = torch.nan
    expected = torch.zeros(2, 16, 5, 6, dtype=torch.bool)
    expected[1, :, :2, 4:] = expected[:, :4] = True
    actual = case.run_op(x, weight).isnan()
    assert torch.equal(actual[:, 4:], expected[:, 4:])
    assert actual[:, :4, 1:-1, 1:-1].all()


def test_results_are_bit_identical_across_thread_counts(each_backward, monkeypatch):
    case = ConvTestCase((3, 16, 90, 80))
    operands = [torch.randn_like(tensor, requires_grad=True) for tensor in case.create_operands()]
    thread_counts, run_parallel, original_thread_count = [], jit._load_openmp(), torch.get_num_threads()
    monkeypatch.setattr(
        jit, "_load_openmp", lambda: lambda *args: (thread_counts.append(args[2]), run_parallel(*args))
    )
    try:
        torch.set_num_threads(1)
        single_threaded = run_with_gradients(case.run_op, *operands)
        assert not thread_counts
        torch.set_num_threads(5)
        multi_threaded = run_with_gradients(case.run_op, *operands)
    finally:
        torch.set_num_threads(original_thread_count)
    assert max(thread_counts) == 5
    assert all(map(torch.equal, single_threaded, multi_threaded))


def test_missing_openmp_warns_once_and_runs_on_one_thread(monkeypatch, caplog, request):
    monkeypatch.setattr(jit, "OPENMP_SYMBOL", "missing_symbol")
    jit._load_openmp.cache_clear()
    request.addfinalizer(jit._load_openmp.cache_clear)
    with caplog.at_level(logging.WARNING, jit.__name__):
        assert_equals_algorithm_1(ConvTestCase())
    assert caplog.text.count("CPU kernels use one thread") == 1


def copy_before_guard_page(tensor):
    """Return a copy of `tensor` that ends at the start of an inaccessible page."""
    byte_count = tensor.numel() * tensor.element_size()
    mapped_size = -(-byte_count // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, mapped_size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + mapped_size), mmap.PAGESIZE, 0) == 0
    return (
        memory[mapped_size - byte_count : mapped_size]
        .view(tensor.dtype)
        .as_strided(tensor.shape, tensor.stride())
        .copy_(tensor)
    )


@pytest.mark.parametrize("seed", make_seed_params(4, 16))
def test_kernels_access_no_memory_out_of_bounds(seed, each_backward, monkeypatch):
    def launch_guarded(kernel, plan, *arguments):
        guarded = [copy_before_guard_page(a) if torch.is_tensor(a) else a for a in arguments]
        jit.launch_kernel(kernel, plan, *guarded)
        for original, copy in zip(arguments, guarded, strict=True):
            if torch.is_tensor(original):
                original.data.copy_(copy)

    allocate_arena = jit._allocate_arena
    monkeypatch.setattr(launch, "launch_kernel", launch_guarded)
    monkeypatch.setattr(
        jit, "_allocate_arena", lambda size: copy_before_guard_page(allocate_arena(size).fill_(255))
    )
    assert_equals_algorithm_1(ConvTestCase.sample_random(seed), DTYPES[seed % 4])


@pytest.mark.slow
def test_offsets_exceed_int32():
    case = ConvTestCase((1, 128, 64, 64), filters=2)
    image, weight = case.create_operands()
    # Pages of zeros that are only read take no memory.
    batch = torch.from_numpy(np.zeros((4097, 64, 64, 128), np.float32)).permute(0, 3, 1, 2)
    batch[-1] = image.detach()
    assert batch[:-1].numel() == 2**31
    y = case.run_op(batch, weight)[-1:]
    expected = case.run_reference(image.detach(), weight)
    grad = make_integers(y.shape).float()
    assert torch.equal(y, expected)
    assert torch.equal(*(torch.autograd.grad(result, weight, grad)[0] for result in (y, expected)))
