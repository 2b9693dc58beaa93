"""Deterministic selection of the fastest kernels. Costs are approximate cycles per pixel on a Zen 5 core."""

import math
from functools import cache
from itertools import product

import torch

from dcnn.ops.codegen.jit import Kernel
from dcnn.ops.codegen.processor import get_host_processor
from dcnn.ops.codegen.values import ceil_div
from dcnn.ops.double_conv.cpu import backward_dense, backward_sparse
from dcnn.ops.double_conv.cpu.forward import get_windows_per_vector
from dcnn.ops.double_conv.cpu.matmul import MatmulMicrokernel
from dcnn.ops.double_conv.cpu.plan import Plan
from dcnn.ops.double_conv.geometry import Geometry

# Window sums are unrolled, so this bounds the compilation time.
MAX_TERM_COUNT = 1024
# A tile must hold at least one patch, and an argmax index must fit in uint8.
MAX_META_SIZE = 16
CYCLES_PER_MULTIPLY_ADD = 0.55


@cache
def select_plan(geometry: Geometry, channel_count: int, filter_count: int, dtype: torch.dtype) -> Plan:
    """Return the cheapest plan. It may pad `channel_count` and `filter_count` with zeros to fill vectors.

    Half precision is widened to float32, unless the processor has the bfloat16 dot-product instruction.
    """
    processor = get_host_processor()
    is_paired = dtype == torch.bfloat16 and processor.has_feature("avx512bf16")
    dtype = dtype if is_paired or dtype == torch.float64 else torch.float32
    multiples = (2, 4, 8, 16, 32) if is_paired else (1, 2, 4, 8, 16, 32)
    padded_counts = ([ceil_div(count, m) * m for m in multiples] for count in (channel_count, filter_count))

    def estimate_cost(plan: Plan) -> float:
        return sum(_estimate_pass_costs(plan)) + 3 * _estimate_padding_cost(plan, channel_count, filter_count)

    return min(
        (Plan(processor, geometry, c, f, dtype) for c, f in product(*padded_counts)), key=estimate_cost
    )


@cache
def is_faster_than_expanded(
    geometry: Geometry, channel_count: int, filter_count: int, dtype: torch.dtype
) -> bool:
    """Return whether the kernels are faster in both inference and training, so that both take one path."""
    if (
        max(geometry.meta) > MAX_META_SIZE
        or geometry.expanded_product_count > MAX_TERM_COUNT
        or len(geometry.windows) == 1
    ):
        return False
    # oneDNN uses the AMX matrix unit, which is several times faster than the kernels' vector unit.
    if dtype == torch.bfloat16 and get_host_processor().has_feature("amx-bf16") and channel_count >= 32:
        return False
    plan = select_plan(geometry, channel_count, filter_count, dtype)
    padding_cost = _estimate_padding_cost(plan, channel_count, filter_count)
    forward_cost, *gradient_costs = (cost + padding_cost for cost in _estimate_pass_costs(plan))
    expanded_cost = _estimate_expanded_cost(plan, channel_count, filter_count)
    return forward_cost < expanded_cost and forward_cost + sum(gradient_costs) < 3 * expanded_cost


@cache
def select_input_gradient_kernel(plan: Plan) -> Kernel:
    return min(costs := _estimate_input_gradient_costs(plan), key=costs.__getitem__)


@cache
def select_weight_gradient_kernel(plan: Plan) -> Kernel:
    return min(costs := _estimate_weight_gradient_costs(plan), key=costs.__getitem__)


def _estimate_pass_costs(plan: Plan) -> tuple[float, float, float]:
    """Return the costs of the forward pass, the input gradient and the weight gradient."""
    geometry = plan.geometry
    pool_cost = (
        10 + 0.7 * geometry.expanded_product_count / get_windows_per_vector(plan) + 2 * len(geometry.windows)
    )
    return (
        plan.block_count * (_estimate_matmul_cost(plan, plan.column_count, plan.channel_count) + pool_cost),
        min(_estimate_input_gradient_costs(plan).values()),
        min(_estimate_weight_gradient_costs(plan).values()),
    )


def _estimate_input_gradient_costs(plan: Plan) -> dict[Kernel, float]:
    matmul_cost = _estimate_matmul_cost(plan, plan.channel_count, plan.column_count)
    return {
        backward_dense.input_gradient_kernel: plan.block_count * (_estimate_unpool_cost(plan) + matmul_cost),
        backward_sparse.input_gradient_kernel: _estimate_sparse_cost(plan, 0.65),
    }


def _estimate_weight_gradient_costs(plan: Plan) -> dict[Kernel, float]:
    packing_cost = 2 * plan.channel_count / math.gcd(plan.channel_count, plan.lane_count)
    matmul_cost = _estimate_matmul_cost(plan, plan.column_count, plan.channel_count)
    dense_cost = plan.block_count * (_estimate_unpool_cost(plan) + packing_cost + matmul_cost)
    sorting_cost = 4 * plan.out_channels
    return {
        backward_dense.weight_gradient_kernel: dense_cost,
        backward_sparse.weight_gradient_kernel: sorting_cost + _estimate_sparse_cost(plan, 0.75),
    }


def _estimate_matmul_cost(plan: Plan, column_count: int, depth: int) -> float:
    vector_count = MatmulMicrokernel(plan, column_count, depth).padded_column_count / plan.lane_count
    return vector_count * (1 + CYCLES_PER_MULTIPLY_ADD * depth / plan.pack_factor)


def _estimate_unpool_cost(plan: Plan) -> float:
    return 30 + plan.geometry.expanded_product_count


def _estimate_sparse_cost(plan: Plan, cycles_per_vector: float) -> float:
    if not plan.geometry.is_pooled:
        return math.inf
    slice_width, (kernel_height, kernel_width) = backward_sparse.get_slice_width(plan), plan.geometry.kernel
    vector_count = kernel_height * ceil_div(kernel_width * slice_width, plan.lane_count)
    spill_factor = 1 if vector_count < plan.processor.register_count else 3
    patch_cost = max(4, vector_count * spill_factor * cycles_per_vector)
    return plan.out_channels * plan.channel_count / slice_width * patch_cost


def _estimate_padding_cost(plan: Plan, channel_count: int, filter_count: int) -> float:
    """Return the cost of copying a pixel into and out of tensors with the plan's padded channel counts."""
    input_cost = 20 + plan.channel_count if plan.channel_count > channel_count else 0
    output_cost = 20 + plan.out_channels if plan.filter_count > filter_count else 0
    return input_cost + output_cost


def _estimate_expanded_cost(plan: Plan, channel_count: int, filter_count: int) -> float:
    """Return the cost of the expanded form's forward pass."""
    response_count = filter_count * len(plan.geometry.windows)
    vector_count = ceil_div(response_count, plan.lane_count)
    multiply_add_count = channel_count * len(plan.geometry.terms) * vector_count / plan.pack_factor
    return 0.5 * multiply_add_count + (60 + response_count if plan.geometry.is_pooled else response_count / 4)
