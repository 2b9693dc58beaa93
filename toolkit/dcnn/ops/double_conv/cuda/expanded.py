"""The expanded form through cuDNN. It serves every shape, and is the default algorithm of every pass.

cuDNN convolves with all windows, and one kernel each way converts between the responses, laid out as
(pixels, groups, pool members, output channels per group), and the pooled tensor with its uint8 argmax.
The `*_reference` functions do that in plain PyTorch: every candidate is validated against them.
"""

# mypy: disable-error-code="no-untyped-def, assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor

from dcnn.ops.double_conv.cuda.primitives import select_member, store_maximum
from dcnn.ops.double_conv.cuda.problem import Problem
from dcnn.ops.double_conv.geometry import Geometry

BLOCK = 1024


@triton.jit
def _get_offsets(WIDTH: tl.constexpr, MEMBERS: tl.constexpr, BLOCK: tl.constexpr):
    """Return this program's offsets in the pooled tensor, and those of member 0 in the responses."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return offsets, offsets // WIDTH * (MEMBERS * WIDTH) + offsets % WIDTH


@triton.jit
def pool_kernel(
    responses_ptr,
    y_ptr,
    argmax_ptr,
    output_count,
    WIDTH: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    offsets, response_offsets = _get_offsets(WIDTH, MEMBERS, BLOCK)
    responses = ()
    for member in tl.static_range(MEMBERS):
        responses += (tl.load(responses_ptr + response_offsets + member * WIDTH, offsets < output_count),)
    store_maximum(responses, y_ptr, argmax_ptr, offsets, offsets < output_count)


@triton.jit
def unpool_kernel(
    grad_ptr,
    argmax_ptr,
    out_ptr,
    output_count,
    WIDTH: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    offsets, response_offsets = _get_offsets(WIDTH, MEMBERS, BLOCK)
    grad = tl.load(grad_ptr + offsets, offsets < output_count)
    argmax = tl.load(argmax_ptr + offsets, offsets < output_count)
    for member in tl.static_range(MEMBERS):
        tl.store(
            out_ptr + response_offsets + member * WIDTH,
            select_member(grad, argmax, member),
            offsets < output_count,
        )


def forward(problem: Problem, x: Tensor, weight: Tensor, y: Tensor, argmax: Tensor | None) -> None:
    _launch_pooling(pool_kernel, problem, convolve(problem, x, weight), y, argmax, y.numel())


def forward_reference(problem: Problem, x: Tensor, weight: Tensor, y: Tensor, argmax: Tensor | None) -> None:
    values, indices = split_members(problem, convolve(problem, x, weight)).max(-2)
    for source, destination in ((values, y), (indices, argmax)):
        if destination is not None:
            destination.copy_(source.flatten(3).permute(0, 3, 1, 2))


def unpool(problem: Problem, grad: Tensor, argmax: Tensor | None) -> Tensor:
    """Return the gradient of the responses of all windows."""
    if argmax is None:
        return grad
    shape = (len(grad), *problem.output_size, grad.shape[1] * problem.geometry.member_count)
    result = grad.new_empty(shape).permute(0, 3, 1, 2)
    _launch_pooling(unpool_kernel, problem, grad, argmax, result, grad.numel())
    return result


def unpool_reference(problem: Problem, grad: Tensor, argmax: Tensor | None) -> Tensor:
    if argmax is None:
        return grad
    members = torch.arange(problem.geometry.member_count, dtype=torch.uint8, device=grad.device)
    selected = split_members(problem, grad).where(split_members(problem, argmax) == members[:, None], 0)
    return selected.flatten(3).contiguous().permute(0, 3, 1, 2)


def compute_input_grad(problem: Problem, unpooled: Tensor, x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """Return the input gradient. cuDNN allocates its own result, so `out` is left untouched."""
    filters = expand_filters(problem.geometry, weight)
    return _convolve_backward(problem.geometry, unpooled, x, filters, input_index=0)


def compute_weight_grad(problem: Problem, unpooled: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    # Only the shape and the memory format of the filters matter.
    shape = (unpooled.shape[1], *problem.geometry.kernel, weight.shape[1])
    filters = weight.new_empty(shape).permute(0, 3, 1, 2)
    filters_grad = _convolve_backward(problem.geometry, unpooled, x, filters, input_index=1)
    return fold_filters(problem.geometry, filters_grad.permute(0, 2, 3, 1).float())


def convolve(problem: Problem, x: Tensor, weight: Tensor) -> Tensor:
    """Return the responses of all windows, channels-last."""
    geometry = problem.geometry
    options = geometry.stride, geometry.padding, geometry.dilation, geometry.conv_groups
    responses = torch.conv2d(x, expand_filters(geometry, weight), None, *options)
    return responses.contiguous(memory_format=torch.channels_last)


def split_members(problem: Problem, tensor: Tensor) -> Tensor:
    """View NCHW responses as (images, height, width, groups, members, output channels per group)."""
    group_count = problem.geometry.conv_groups
    return tensor.permute(0, 2, 3, 1).unflatten(
        3, (group_count, -1, problem.output_channel_count // group_count)
    )


# From (group, meta filter, channel, pool row, member row, pool column, member column, row, column)
# to (group, member row, member column, meta filter, pool row, pool column, row, column, channel).
_FILTER_PERMUTATION = (0, 4, 6, 1, 3, 5, 7, 8, 2)


def expand_filters(geometry: Geometry, weight: Tensor) -> Tensor:
    """Return all windows as channels-last filters, in the order of the responses. It takes one copy."""
    windows = weight.unfold(2, geometry.kernel[0], 1).unfold(3, geometry.kernel[1], 1)
    windows = windows.unflatten(3, (-1, geometry.pool[1])).unflatten(2, (-1, geometry.pool[0]))
    permuted_windows = windows.unflatten(0, (geometry.conv_groups, -1)).permute(_FILTER_PERMUTATION)
    return permuted_windows.contiguous().flatten(0, 5).permute(0, 3, 1, 2)


def fold_filters(geometry: Geometry, filters_grad: Tensor) -> Tensor:
    """Sum the gradients of the windows, (windows, rows, columns, channels), into that of the meta filters."""
    permuted_grad = filters_grad.unflatten(0, (geometry.conv_groups, *geometry.pool, -1, *geometry.pool_grid))
    windows = (
        permuted_grad.movedim(tuple(range(9)), _FILTER_PERMUTATION).flatten(5, 6).flatten(3, 4).flatten(0, 1)
    )
    leading_shape, (kernel_height, kernel_width) = windows.shape[:2], geometry.kernel
    unfold_backward = torch.ops.aten.unfold_backward.default
    row_grads = unfold_backward(
        windows, (*leading_shape, geometry.offsets[0], geometry.meta[1], kernel_height), 3, kernel_width, 1
    )
    return unfold_backward(row_grads, (*leading_shape, *geometry.meta), 2, kernel_height, 1)


def _convolve_backward(
    geometry: Geometry, grad: Tensor, x: Tensor, filters: Tensor, input_index: int
) -> Tensor:
    options = geometry.stride, geometry.padding, geometry.dilation, False, (0, 0), geometry.conv_groups
    mask = [index == input_index for index in range(3)]
    return torch.ops.aten.convolution_backward.default(grad, x, filters, None, *options, mask)[input_index]


def _launch_pooling(kernel: triton.JITFunction, problem: Problem, *arguments: Tensor | int | None) -> None:
    channels_per_group = problem.output_channel_count // problem.geometry.conv_groups
    kernel[(triton.cdiv(arguments[-1], BLOCK),)](
        *arguments, channels_per_group, problem.geometry.member_count, BLOCK
    )
