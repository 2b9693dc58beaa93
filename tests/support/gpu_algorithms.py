"""Runs the GPU algorithms: on a GPU, in Triton's interpreter, or only through its compiler."""

import random
import re
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import product
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from dcnn.ops.double_conv import custom_op, functional
from dcnn.ops.double_conv.cuda import launch, problem
from dcnn.ops.double_conv.cuda.algorithms import FORWARD, INPUT_GRAD, WEIGHT_GRAD, list_algorithms
from dcnn.ops.double_conv.geometry import Geometry
from tests.support.double_conv import ConvTestCase, assert_equals_algorithm_1, has_kernel_node

PASSES = (FORWARD, INPUT_GRAD, WEIGHT_GRAD)
ALL_ALGORITHMS = {
    *product(PASSES, ["reference", "expanded", "shared"]),
    *product([FORWARD, WEIGHT_GRAD], ["fused"]),
    *product([INPUT_GRAD, WEIGHT_GRAD], ["shared_fused"]),
}


@contextmanager
def use_gpu_backend_on_cpu(has_tma=True):
    """Send CPU tensors down the GPU path, as if on a device with three multiprocessors."""
    should_use_kernels = functional.should_use_kernels
    with (
        mock.patch.object(
            functional, "should_use_kernels", lambda _, *sizes: should_use_kernels(True, *sizes)
        ),
        mock.patch.object(custom_op, "_import_backend", return_value=launch),
        mock.patch.object(problem, "get_sm_count", return_value=3),
        mock.patch.object(launch, "has_tma", return_value=has_tma),
        mock.patch.object(torch.cuda, "get_device_name", return_value="interpreter"),
    ):
        yield


def sample_case(seed):
    """Return a small random case. Most have channel counts that tensor descriptors accept."""
    rng = random.Random(seed)
    kernel = rng.randint(2, 3), rng.randint(1, 3)
    pool = rng.choice([(2, 2), (2, 2), (1, 2), (2, 1), (1, 1), (3, 2)])
    offset_counts = [
        side * rng.choice([1, 1, 2]) if side == 2 else max(side, rng.randint(1, 2)) for side in pool
    ]
    meta = kernel[0] + max(offset_counts[0], 2 if pool == (1, 1) else 1) - 1, kernel[1] + offset_counts[1] - 1
    shape = rng.randint(1, 3), rng.choice([8, 16, 24]), rng.randint(5, 7), rng.randint(5, 9)
    options = {"padding": (rng.randint(0, 3), rng.randint(0, 1))}
    if seed % 3 == 2:
        options |= {"stride": (rng.randint(1, 2), 2), "dilation": (2, rng.randint(1, 2))}
        options["groups"] = rng.choice([1, 2])
    return ConvTestCase(shape, rng.choice([8, 16, 48]), meta, kernel, pool, **options)


def create_problem(case, dtype, has_tma, tf32=False):
    sizes = case.meta, case.kernel, case.pool, case.padding, case.stride, case.dilation, case.groups
    return problem.Problem(
        *case.shape[:2], case.shape[2:], case.filters, Geometry(*sizes), dtype, tf32, has_tma
    )


def iter_forced_algorithms(case, dtype, device):
    """Yield the names for the three passes, while they are forced, until every candidate has had a turn."""
    tf32 = dtype == torch.float32 and launch.uses_tf32()
    candidates = {
        name: list(
            list_algorithms(
                create_problem(case, dtype, launch.has_tma(torch.device(device)), tf32), name
            ).items()
        )
        for name in PASSES
    }
    for index in range(max(map(len, candidates.values()))):
        forced_algorithms = {name: options[index % len(options)] for name, options in candidates.items()}

        def select_forced(_problem, passes, _device, forced_algorithms=forced_algorithms):
            return {name: forced_algorithms[name][1] for name in passes}

        with mock.patch.object(launch, "select_algorithms", select_forced):
            yield {name: algorithm_name for name, (algorithm_name, _) in forced_algorithms.items()}


def assert_candidates_equal_algorithm_1(case, dtype, device):
    """Check values and both gradients of every candidate, and return the (pass, algorithm) pairs that ran."""
    covered_pairs = set()
    for algorithm_names in iter_forced_algorithms(case, dtype, device):
        try:
            assert has_kernel_node(assert_equals_algorithm_1(case, dtype, device)), case
        except triton.runtime.errors.OutOfResources:
            continue
        except AssertionError as error:
            error.add_note(f"Algorithms: {algorithm_names}")
            raise
        covered_pairs |= {(name, algorithm.partition("-")[0]) for name, algorithm in algorithm_names.items()}
    return covered_pairs


def assert_candidates_propagate_nan_and_infinity(dtype, device):
    case = ConvTestCase()
    x, weight = (tensor.detach() for tensor in case.create_operands(dtype, device))
    x[1, 3, 0, 5], x[0, 2, 3, 3] = torch.nan, -torch.inf
    expected = case.run_reference(x.cpu().double(), weight.cpu().double())
    for algorithm_names in iter_forced_algorithms(case, dtype, device):
        actual = case.run_op(x, weight).cpu().double()
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=0, atol=0, msg=str(algorithm_names))


@contextmanager
def compile_without_launching(capability):
    """Make kernel launches compile for sm_`capability` and do nothing else. Yields the compiled kernels."""
    target = GPUTarget("cuda", capability, 32)
    fake_driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    kernels, original_run = [], triton.JITFunction.run

    def compile_kernel(function, *arguments, grid, warmup, **options):
        kernels.append(original_run(function, *arguments, grid=grid, warmup=True, **options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", fake_driver),
        mock.patch.object(triton.JITFunction, "run", compile_kernel),
        mock.patch.object(problem, "get_sm_count", return_value=132),
    ):
        yield kernels


def read_resource_usage(kernel):
    """Return cuobjdump's figures for a compiled kernel. STACK counts the bytes of spilled registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        report = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return {name: int(value) for name, value in re.findall(r"(REG|STACK):(\d+)", report)}


def run_pass(algorithm, pass_name, sizes):
    """Run one pass on uninitialized CPU tensors, for `compile_without_launching`."""

    def allocate(*shape, dtype=sizes.dtype):
        return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)

    x, weight = (
        allocate(sizes.batch_size, sizes.channel_count, *sizes.input_size),
        allocate(sizes.filter_count, sizes.channel_count, *sizes.geometry.meta),
    )
    y = allocate(len(x), sizes.output_channel_count, *sizes.output_size)
    argmax = allocate(*y.shape, dtype=torch.uint8)
    if pass_name == FORWARD:
        algorithm.run(sizes, x, weight, y, argmax)
    else:
        algorithm.run(sizes, algorithm.unpool(sizes, y, argmax), x, weight, *[x] * (pass_name == INPUT_GRAD))
