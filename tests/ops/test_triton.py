"""What can be checked of the GPU algorithms without a GPU: their results, and how they compile."""

import os
import subprocess
import sys

import pytest
import torch

from dcnn.ops.double_conv.cuda.algorithms import DEFAULT, REFERENCE, list_algorithms
from tests.support.double_conv import ConvTestCase
from tests.support.gpu_algorithms import (
    PASSES,
    compile_without_launching,
    create_problem,
    read_resource_usage,
    run_pass,
)

pytestmark = pytest.mark.slow

# Together they reach every half-precision tile configuration at its full size.
CASES = [
    ConvTestCase((32, channels, 6, 6), filters) for channels, filters in [(3, 64), (64, 128), (256, 256)]
]


def test_interpreted_kernels_equal_algorithm_1_and_train(request, tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", "tests.ops.interpreted", tmp_path],
        cwd=request.config.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("capability", "instruction", "shared_memory_kib"),
    [(80, "mma.sync", 163), (90, "wgmma", 227)],
    ids=["sm_80", "sm_90"],
)
def test_half_precision_kernels_use_tensor_cores_without_spilling(capability, instruction, shared_memory_kib):
    kernel_count = 0
    for case, pass_name in ((case, pass_name) for case in CASES for pass_name in PASSES):
        problem = create_problem(case, torch.bfloat16, has_tma=capability >= 90)
        for name, algorithm in list_algorithms(problem, pass_name).items():
            if name == REFERENCE:
                continue
            with compile_without_launching(capability) as kernels:
                run_pass(algorithm, pass_name, problem)
            context = f"{pass_name} {name} for {problem}"
            assert all(read_resource_usage(kernel)["STACK"] == 0 for kernel in kernels), context
            assert all(kernel.metadata.shared <= 1024 * shared_memory_kib for kernel in kernels), context
            ptx = "".join(kernel.asm["ptx"] for kernel in kernels)
            assert name == DEFAULT or instruction in ptx, context
            if name.startswith("shared"):
                assert ("cp.async.bulk.tensor" if problem.has_tma else "cp.async.cg") in ptx, context
            kernel_count += len(kernels)
    assert kernel_count > 30
