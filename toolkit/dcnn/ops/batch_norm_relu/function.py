"""Batch norm and ReLU as one differentiable function. On the CPU, torch's two take a fifth of a step."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dcnn.ops.dispatch import can_use_cpu_kernels, has_hooks, needs_native_operators

# For smaller tensors, the launch overhead exceeds the gain.
MIN_ELEMENT_COUNT = 2**16


def can_fuse(x: Tensor, norm: nn.Module, activation: nn.Module) -> bool:
    """Return whether `batch_norm_relu(x, norm)` is equivalent to `activation(norm(x))` and faster."""
    return (
        type(norm) is nn.BatchNorm2d
        and type(activation) is nn.ReLU
        and can_use_cpu_kernels(x)
        and x.numel() >= max(MIN_ELEMENT_COUNT, 2 * norm.num_features)
        and x.shape[1] == norm.num_features
        and all(t is not None and t.is_cpu and t.dtype == torch.float32 for t in _get_norm_tensors(norm))
        and (norm.momentum is not None if norm.training else not torch.is_grad_enabled())
        and not has_hooks(norm, activation)
    )


def batch_norm_relu(x: Tensor, norm: nn.BatchNorm2d, allow_inplace: bool) -> Tensor:
    """Compute `relu(norm(x))` and update the running statistics as `norm` does. Requires `can_fuse`.

    Args:
        x: A channels-last NCHW tensor.
        norm: The layer whose parameters and statistics are used.
        allow_inplace: Whether the result may overwrite `x` in eval mode.
    """
    from dcnn.ops.batch_norm_relu import cpu  # Imports LLVM, so it is deferred to the first call.

    weight, bias, running_mean, running_var = _get_norm_tensors(norm)
    if norm.training:
        return BatchNormReLUFunction.apply(x, weight, bias, norm)
    scale, shift = _compute_scale_and_shift(weight, bias, running_mean, (running_var + norm.eps).rsqrt_())
    return cpu.forward(x, scale, shift, x if allow_inplace else torch.empty_like(x))


class BatchNormReLUFunction(torch.autograd.Function):
    """Batch norm in training mode, followed by ReLU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d) -> Tensor:
        from dcnn.ops.batch_norm_relu import cpu

        mean, variance = cpu.compute_moments(x)
        _update_running_statistics(norm, mean, variance, sample_count=x.numel() // x.shape[1])
        invstd = (variance + norm.eps).rsqrt_()
        ctx.save_for_backward(x, weight, bias, mean, invstd)
        ctx.eps = norm.eps
        scale, shift = _compute_scale_and_shift(weight, bias, mean, invstd)
        return cpu.forward(x, scale, shift, torch.empty_like(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        from dcnn.ops.batch_norm_relu import cpu

        x, weight, bias, mean, invstd = ctx.saved_tensors
        if torch.is_grad_enabled() or needs_native_operators():
            # The kernel's result is not differentiable, so higher-order gradients use torch's operators.
            def run_reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
                return F.batch_norm(x, None, None, weight, bias, training=True, eps=ctx.eps).relu()

            return *torch.func.vjp(run_reference, x, weight, bias)[1](grad), None
        grad = grad.contiguous(memory_format=torch.channels_last)
        scale, shift = _compute_scale_and_shift(weight, bias, mean, invstd)
        return *cpu.backward(grad, x, scale, shift, mean, invstd), None


def _update_running_statistics(
    norm: nn.BatchNorm2d, mean: Tensor, variance: Tensor, sample_count: int
) -> None:
    *_, running_mean, running_var = _get_norm_tensors(norm)
    assert norm.momentum is not None
    assert norm.num_batches_tracked is not None
    running_mean.lerp_(mean, norm.momentum)
    running_var.lerp_(variance * (sample_count / (sample_count - 1)), norm.momentum)
    norm.num_batches_tracked.add_(1)


def _compute_scale_and_shift(
    weight: Tensor, bias: Tensor, mean: Tensor, invstd: Tensor
) -> tuple[Tensor, Tensor]:
    scale = weight * invstd
    return scale, torch.addcmul(bias, mean, scale, value=-1)


def _get_norm_tensors(norm: nn.BatchNorm2d) -> tuple[Tensor, ...]:
    """Return the weight, bias, running mean and running variance. `can_fuse` rejects any that is None."""
    return cast(tuple[Tensor, ...], (norm.weight, norm.bias, norm.running_mean, norm.running_var))
