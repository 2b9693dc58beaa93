"""CPU kernels for channels-last max pooling. An argmax index takes one byte, where torch's takes eight."""

import math
from dataclasses import dataclass
from itertools import product

from torch import Tensor

from dcnn.ops.codegen.control_flow import Worker, emit_for
from dcnn.ops.codegen.jit import advise_huge_pages, launch_kernel
from dcnn.ops.codegen.processor import Processor, get_host_processor
from dcnn.ops.codegen.values import Pointer, Value, maximum, minimum, reduce_argmax, where


@dataclass(frozen=True)
class PoolPlan:
    """The compile-time parameters of a kernel, which processes `lane_count` channels at a time."""

    processor: Processor
    kernel_size: int
    stride: int
    padding: int
    lane_count: int

    def get_input_indices(self, output_index: Value, input_size: Value) -> list[Value]:
        """Return a window's rows or columns, clamped to the input, which leaves the maximum unchanged."""
        start = output_index * self.stride - self.padding
        return [maximum(minimum(start + offset, input_size - 1), 0) for offset in range(self.kernel_size)]


def forward(x: Tensor, y: Tensor, argmax_indices: Tensor | None, *window: int) -> None:
    """Fill `y` with the maxima, and `argmax_indices` (uint8) with their row-major indices in the window.

    All tensors are channels-last NCHW. `window` is (kernel_size, stride, padding).
    """
    advise_huge_pages(y)
    launch_kernel(_forward_kernel, _create_plan(x, *window), x, y, argmax_indices, *x.shape, *y.shape[2:])


def backward(grad: Tensor, argmax_indices: Tensor, x_grad: Tensor, *window: int) -> None:
    """Fill `x_grad` from the output gradient `grad` and the `argmax_indices` of `forward`."""
    advise_huge_pages(x_grad)
    plan = _create_plan(grad, *window)
    launch_kernel(_backward_kernel, plan, grad, argmax_indices, x_grad, *x_grad.shape, *grad.shape[2:])


def _create_plan(tensor: Tensor, kernel_size: int, stride: int, padding: int) -> PoolPlan:
    return PoolPlan(get_host_processor(), kernel_size, stride, padding, math.gcd(tensor.shape[1], 16))


def _forward_kernel(
    worker: Worker, plan: PoolPlan, x: Pointer, y: Pointer, argmax_indices: Pointer | None, *sizes: Value
) -> None:
    """Compute one output row per task."""
    batch_size, channel_count, height, width, out_height, out_width = sizes
    for task in worker.iter_tasks(batch_size * out_height):
        rows = [task // out_height * height + r for r in plan.get_input_indices(task % out_height, height)]
        for column in emit_for(out_width):
            columns = plan.get_input_indices(column, width)
            window = [x + (r * width + c) * channel_count for r, c in product(rows, columns)]
            for channel in emit_for(channel_count, step=plan.lane_count):
                values = [(pixel + channel).load(plan.lane_count) for pixel in window]
                maxima, argmax = reduce_argmax(values, range(len(window)))
                offset = (task * out_width + column) * channel_count + channel
                (y + offset).store(maxima)
                if argmax_indices is not None:
                    (argmax_indices + offset).store(argmax)


def _backward_kernel(
    worker: Worker, plan: PoolPlan, grad: Pointer, argmax_indices: Pointer, x_grad: Pointer, *sizes: Value
) -> None:
    """Compute one image per task, so that overlapping windows accumulate in a fixed order."""
    batch_size, channel_count, height, width, out_height, out_width = sizes
    for image in worker.iter_tasks(batch_size):
        image_grad = x_grad + image * height * width * channel_count
        image_grad.fill_zeros(height * width * channel_count)
        for row in emit_for(out_height):
            rows = plan.get_input_indices(row, height)
            for column in emit_for(out_width):
                columns = plan.get_input_indices(column, width)
                window = [image_grad + (r * width + c) * channel_count for r, c in product(rows, columns)]
                for channel in emit_for(channel_count, step=plan.lane_count):
                    offset = ((image * out_height + row) * out_width + column) * channel_count + channel
                    output_grad = (grad + offset).load(plan.lane_count)
                    argmax = (argmax_indices + offset).load_raw(plan.lane_count)
                    for index, pixel in enumerate(window):
                        (pixel + channel).accumulate(where(argmax.equals(index), output_grad, 0))
