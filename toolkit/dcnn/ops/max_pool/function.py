"""Max pooling as a differentiable function that dispatches to a kernel or to torch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dcnn.ops.dispatch import can_use_cpu_kernels, needs_native_operators

# An argmax index is stored as uint8.
MAX_WINDOW_AREA = 256


def max_pool2d(x: Tensor, kernel_size: int, stride: int, padding: int) -> Tensor:
    """Compute `F.max_pool2d` with a square window and `ceil_mode=True`, with the same ties and NaNs."""
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips the branch only in this form.
        if _can_use_kernels(x, kernel_size, stride, padding):
            needs_grad = x.requires_grad and torch.is_grad_enabled()
            return MaxPoolFunction.apply(x, (kernel_size, stride, padding), needs_grad)
    return F.max_pool2d(x, kernel_size, stride, padding, ceil_mode=True)


def _can_use_kernels(x: Tensor, kernel_size: int, stride: int, padding: int) -> bool:
    return (
        can_use_cpu_kernels(x)
        and x.shape[1] % 4 == 0
        and min(x.shape[2:]) + 2 * padding >= kernel_size >= stride + padding
        and kernel_size**2 <= MAX_WINDOW_AREA
    )


class MaxPoolFunction(torch.autograd.Function):
    """Max pooling of a channels-last NCHW tensor. `window` is (kernel_size, stride, padding)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, window: tuple[int, int, int], needs_grad: bool) -> Tensor:
        from dcnn.ops.max_pool import cpu  # Imports LLVM, so it is deferred to the first call.

        kernel_size, stride, padding = window
        output_size = [math.ceil((size + 2 * padding - kernel_size) / stride) + 1 for size in x.shape[2:]]
        y = _allocate_feature_map(x, output_size, x.dtype)
        argmax_indices = _allocate_feature_map(x, output_size, torch.uint8) if needs_grad else None
        cpu.forward(x, y, argmax_indices, *window)
        ctx.save_for_backward(x, argmax_indices)
        ctx.window = window
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        from dcnn.ops.max_pool import cpu

        x, argmax_indices = ctx.saved_tensors
        if torch.is_grad_enabled() or needs_native_operators():
            # The kernel's result is not differentiable, so higher-order gradients use torch's operator.
            kernel_size, stride, padding = ctx.window
            with torch.enable_grad():
                y = F.max_pool2d(x, kernel_size, stride, padding, ceil_mode=True)
            return torch.autograd.grad(y, x, grad, create_graph=torch.is_grad_enabled())[0], None, None
        x_grad = _allocate_feature_map(x, x.shape[2:], x.dtype)
        cpu.backward(grad.contiguous(memory_format=torch.channels_last), argmax_indices, x_grad, *ctx.window)
        return x_grad, None, None


def _allocate_feature_map(x: Tensor, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a channels-last tensor with the batch size and channels of `x` and the spatial `size`."""
    return torch.empty(*x.shape[:2], *size, dtype=dtype, device=x.device, memory_format=torch.channels_last)
