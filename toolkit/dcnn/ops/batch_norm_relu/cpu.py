"""CPU kernels for fused batch norm and ReLU: two passes over a channels-last tensor in each direction.

The kernels view the tensor as a matrix with several pixels per row, so that few channels still fill a vector.
Feature maps are NCHW in float32 or bfloat16; per-channel vectors are float32.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dcnn.ops.codegen.control_flow import Worker, emit_for
from dcnn.ops.codegen.jit import Kernel, advise_huge_pages, launch_kernel
from dcnn.ops.codegen.processor import Processor, get_host_processor
from dcnn.ops.codegen.values import Pointer, Value, ceil_div, minimum, multiply_add, where

# Each task sums its rows in float32. The partial sums of the tasks are added in float64.
ROWS_PER_TASK = 256
# The rows of the table of per-channel constants. The moments kernel has only NEGATED_PIVOT.
SCALE, SHIFT, NEGATED_MEAN, GRAD_SLOPE, GRAD_OFFSET = range(5)
NEGATED_PIVOT = 0


@dataclass(frozen=True)
class RowPlan:
    """The compile-time parameters of a kernel."""

    processor: Processor
    lane_count: int


def compute_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance of each channel."""
    # Subtracting one sample of each channel avoids catastrophic cancellation when the mean is large.
    pivot = x[0, :, x.shape[2] // 2, x.shape[3] // 2].float()
    offset, mean_square = _reduce_channels(_moments_kernel, [-pivot], x, None) / (x.numel() // x.shape[1])
    return (pivot + offset).float(), (mean_square - offset * offset).clamp_(min=0).float()


def forward(x: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> Tensor:
    """Write `relu(x * scale + shift)` to `out`, which may be `x`, and return it."""
    advise_huge_pages(out)
    _launch_over_rows(_forward_kernel, [scale, shift], x, None, out)
    return out


def backward(
    grad: Tensor, x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, invstd: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the input, the weight and the bias."""
    constants = [scale, shift, -mean]
    bias_grad, centered_sum = _reduce_channels(_gradient_sums_kernel, constants, x, grad).float()
    weight_grad, factor = centered_sum * invstd, scale / -(x.numel() // x.shape[1])
    constants += [factor * invstd * weight_grad, factor * bias_grad]
    advise_huge_pages(x_grad := torch.empty_like(x))
    _launch_over_rows(_input_gradient_kernel, constants, x, grad, x_grad)
    return x_grad, weight_grad, bias_grad


def _get_pixels_per_row(x: Tensor) -> int:
    channel_count, pixel_count = x.shape[1], 1
    while x.numel() // channel_count % (2 * pixel_count) == 0 and (
        pixel_count * channel_count < 128 or pixel_count * channel_count % 16
    ):
        pixel_count *= 2
    return pixel_count


def _launch_over_rows(
    kernel: Kernel, constants: list[Tensor], x: Tensor, grad: Tensor | None, out: Tensor
) -> None:
    constant_table = torch.cat([vector for vector in constants for _ in range(_get_pixels_per_row(x))])
    row_size = len(constant_table) // len(constants)
    plan = RowPlan(get_host_processor(), math.gcd(row_size, 16))
    launch_kernel(kernel, plan, constant_table, x, grad, out, x.numel() // row_size, row_size)


def _reduce_channels(kernel: Kernel, constants: list[Tensor], x: Tensor, grad: Tensor | None) -> Tensor:
    """Run a reduction kernel and return its two sums per channel: float64, (2, channels)."""
    pixels_per_row, channel_count = _get_pixels_per_row(x), x.shape[1]
    task_count = ceil_div(x.numel(), ROWS_PER_TASK * pixels_per_row * channel_count)
    partial_sums = x.new_zeros(task_count, 2, pixels_per_row, channel_count, dtype=torch.float32)
    _launch_over_rows(kernel, constants, x, grad, partial_sums)
    return partial_sums.sum((0, 2), dtype=torch.float64)


@dataclass
class _Cursor:
    """The position of one vector in the matrix."""

    lane_count: int
    table: Pointer
    row_size: Value
    task: Value
    column: Value
    offset: Value

    def load(self, tensor: Pointer) -> Value:
        return (tensor + self.offset).load(self.lane_count)

    def load_constant(self, table_row: int) -> Value:
        return (self.table + (table_row * self.row_size + self.column)).load(self.lane_count)

    def apply_relu_mask(self, x: Value, value: Value | None = None) -> Value:
        """Return `value`, by default the normalized `x`, with zeros where the normalized `x` is at most 0."""
        normalized = multiply_add(x, self.load_constant(SCALE), self.load_constant(SHIFT))
        is_active = normalized.is_greater_or_nan(normalized.coerce(0))
        return where(is_active, normalized if value is None else value, 0)

    def accumulate_sums(self, partial_sums: Pointer, value: Value, factor: Value) -> None:
        """Add `value` to the task's first sum and `value * factor` to its second."""
        sums = partial_sums + (2 * self.task * self.row_size + self.column)
        sums.accumulate(value)
        (sums + self.row_size).store(
            multiply_add(value, factor, (sums + self.row_size).load(self.lane_count))
        )


def _iter_vectors(
    worker: Worker, plan: RowPlan, constants: Pointer, row_count: Value, row_size: Value
) -> Iterator[_Cursor]:
    for task in worker.iter_tasks(ceil_div(row_count, ROWS_PER_TASK)):
        for row in emit_for(minimum(row_count, (task + 1) * ROWS_PER_TASK), start=task * ROWS_PER_TASK):
            for column in emit_for(row_size, step=plan.lane_count):
                yield _Cursor(plan.lane_count, constants, row_size, task, column, row * row_size + column)


def _moments_kernel(
    worker: Worker, plan: RowPlan, constants: Pointer, x: Pointer, _: None, sums: Pointer, *sizes: Value
) -> None:
    for cursor in _iter_vectors(worker, plan, constants, *sizes):
        centered = cursor.load(x) + cursor.load_constant(NEGATED_PIVOT)
        cursor.accumulate_sums(sums, centered, centered)


def _forward_kernel(
    worker: Worker, plan: RowPlan, constants: Pointer, x: Pointer, _: None, y: Pointer, *sizes: Value
) -> None:
    for cursor in _iter_vectors(worker, plan, constants, *sizes):
        (y + cursor.offset).store(cursor.apply_relu_mask(cursor.load(x)))


def _gradient_sums_kernel(
    worker: Worker, plan: RowPlan, constants: Pointer, x: Pointer, grad: Pointer, sums: Pointer, *sizes: Value
) -> None:
    for cursor in _iter_vectors(worker, plan, constants, *sizes):
        value = cursor.load(x)
        masked_grad = cursor.apply_relu_mask(value, cursor.load(grad))
        cursor.accumulate_sums(sums, masked_grad, value + cursor.load_constant(NEGATED_MEAN))


def _input_gradient_kernel(
    worker: Worker,
    plan: RowPlan,
    constants: Pointer,
    x: Pointer,
    grad: Pointer,
    x_grad: Pointer,
    *sizes: Value,
) -> None:
    for cursor in _iter_vectors(worker, plan, constants, *sizes):
        value = cursor.load(x)
        centered = value + cursor.load_constant(NEGATED_MEAN)
        moments_grad = multiply_add(
            centered, cursor.load_constant(GRAD_SLOPE), cursor.load_constant(GRAD_OFFSET)
        )
        masked_grad = cursor.apply_relu_mask(value, cursor.load(grad))
        (x_grad + cursor.offset).store(multiply_add(masked_grad, cursor.load_constant(SCALE), moments_grad))
