"""The forward and backward passes on tensors: pad the operands to a plan's sizes and launch its kernels.

The order of every sum depends only on the shapes and the processor, not on timing or the thread count, so
results are bit-identical between calls. The caller allocates the outputs, in channels-last format.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dcnn.ops.codegen.jit import advise_huge_pages, launch_kernel
from dcnn.ops.codegen.values import ceil_div
from dcnn.ops.double_conv.cpu import cost_model
from dcnn.ops.double_conv.cpu.forward import forward_kernel
from dcnn.ops.double_conv.cpu.plan import Plan
from dcnn.ops.double_conv.geometry import Geometry


def forward(geometry: Geometry, x: Tensor, weight: Tensor, y: Tensor, argmax_indices: Tensor | None) -> None:
    """Fill `y`, and `argmax_indices` (uint8, the shape of `y`) with the corner tap of each maximal window."""
    plan = cost_model.select_plan(geometry, weight.shape[1], weight.shape[0], weight.dtype)
    batch_size, _, height, width = x.shape
    rows_per_task = _get_rows_per_task(plan, batch_size, *y.shape[2:])
    y_buffer = _allocate_output(y, plan.out_channels, plan.dtype)
    argmax_buffer = (
        None if argmax_indices is None else _allocate_output(argmax_indices, plan.out_channels, torch.uint8)
    )
    operands = _pad_operand(x, plan.channel_count, plan.dtype), _pad_weight(weight, plan)
    sizes = batch_size, height, width
    launch_kernel(forward_kernel, plan, *operands, y_buffer, argmax_buffer, *sizes, rows_per_task)
    _copy_output(y_buffer, y)
    _copy_output(argmax_buffer, argmax_indices)


def backward(
    geometry: Geometry,
    grad: Tensor,
    argmax_indices: Tensor | None,
    x: Tensor,
    weight: Tensor,
    x_grad: Tensor | None,
    weight_grad: Tensor | None,
) -> None:
    """Fill `x_grad` and `weight_grad`, unless they are None, from the output gradient `grad`."""
    plan = cost_model.select_plan(geometry, weight.shape[1], weight.shape[0], weight.dtype)
    batch_size, _, height, width = x.shape
    sizes = batch_size, height, width
    grad = _pad_operand(grad, plan.out_channels, plan.dtype)
    if argmax_indices is not None:
        argmax_indices = _pad_operand(argmax_indices, plan.out_channels, torch.uint8)
    if x_grad is not None:
        buffer = _allocate_output(x_grad, plan.channel_count, plan.dtype)
        kernel = cost_model.select_input_gradient_kernel(plan)
        launch_kernel(kernel, plan, grad, argmax_indices, _pad_weight(weight, plan), buffer, *sizes)
        _copy_output(buffer, x_grad)
    if weight_grad is not None:
        # Sharding the pixels adds tasks if there are few meta filters. Each shard has its own partial sum.
        filter_count = plan.filter_count
        shard_count = max(1, min(2048 // filter_count, 64, batch_size * height * width // 8192))
        dtype = plan.accumulator_dtype if shard_count > 1 else plan.dtype
        buffer = _allocate_output(weight_grad, plan.channel_count, dtype, shard_count * filter_count)
        kernel = cost_model.select_weight_gradient_kernel(plan)
        x = _pad_operand(x, plan.channel_count, plan.dtype)
        launch_kernel(kernel, plan, grad, argmax_indices, x, buffer, *sizes, shard_count)
        for shard in range(1, shard_count):  # Tensor.sum does not guarantee a fixed order.
            buffer[:filter_count] += buffer[shard * filter_count : (shard + 1) * filter_count]
        _copy_output(buffer, weight_grad)


def _get_rows_per_task(plan: Plan, batch_size: int, out_height: int, out_width: int) -> int:
    """Use whole images unless threads would be idle, because adjacent tasks recompute their halo rows."""
    row_count = out_height * ceil_div(2048, out_height * out_width)
    min_task_count = 2 * torch.get_num_threads() - 1
    while row_count > 8 and ceil_div(batch_size * out_height, row_count) * plan.block_count < min_task_count:
        row_count = ceil_div(row_count, 2)
    return row_count


def _pad_operand(tensor: Tensor, channel_count: int, dtype: torch.dtype) -> Tensor:
    """Return `tensor` as dense channels-last `dtype`, zero-padded to `channel_count` channels."""
    if tensor.shape[1] < channel_count:
        tensor = F.pad(tensor.permute(0, 2, 3, 1), (0, channel_count - tensor.shape[1])).permute(0, 3, 1, 2)
    tensor = tensor.contiguous(memory_format=torch.channels_last)
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _pad_weight(weight: Tensor, plan: Plan) -> Tensor:
    if weight.shape[0] < plan.filter_count:
        weight = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, plan.filter_count - weight.shape[0]))
    return _pad_operand(weight, plan.channel_count, plan.dtype)


def _allocate_output(
    output: Tensor, channel_count: int, dtype: torch.dtype, leading_size: int | None = None
) -> Tensor:
    """Return the buffer that a kernel writes: `output` itself if it has the required shape and dtype."""
    shape = (leading_size or output.shape[0], channel_count, *output.shape[2:])
    if shape != output.shape or dtype != output.dtype:
        output = torch.empty(shape, dtype=dtype, device="cpu", memory_format=torch.channels_last)
    advise_huge_pages(output)
    return output


def _copy_output(buffer: Tensor | None, output: Tensor | None) -> None:
    if buffer is not None and output is not None and buffer is not output:
        output.copy_(buffer[: output.shape[0], : output.shape[1]])
