"""Synchronization of batch-norm statistics across ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


def broadcast_buffers(module: nn.Module) -> None:
    """Overwrite the buffers of `module` with those of rank 0."""
    if dist.is_initialized():
        for buffer in module.buffers():
            dist.broadcast(buffer, src=0)


def all_reduce_mean(buffers: Sequence[Tensor]) -> None:
    """Replace each floating-point tensor, in place, with its mean over the ranks."""
    if dist.is_initialized():
        for buffer in buffers:
            dist.all_reduce(buffer.div_(dist.get_world_size()))


class CpuSyncBatchNormMode(TorchFunctionMode):
    """Makes `F.batch_norm` compute its statistics over all ranks. `nn.SyncBatchNorm` runs on GPUs only."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return (_apply_sync_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


class _AllReduceMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        mean = values / dist.get_world_size()
        dist.all_reduce(mean)
        return mean

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:  # type: ignore[override]
        return _AllReduceMean.apply(grad_output)


def _apply_sync_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Normalize `x` of shape (N, C, ...) like `F.batch_norm`, with float32 statistics over all ranks."""
    if not training:
        return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    # All ranks have the same number of images, so the mean of their means is the global mean.
    channels_last = x.float().movedim(1, -1)
    mean = _AllReduceMean.apply(channels_last.flatten(0, -2).mean(0))
    centered = channels_last - mean
    variance = _AllReduceMean.apply(centered.square().flatten(0, -2).mean(0))
    if running_mean is not None and running_var is not None:
        value_count = x.numel() // x.shape[1] * dist.get_world_size()
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * value_count / (value_count - 1), momentum)
    normalized = centered * (variance + eps).rsqrt()
    scaled = normalized if weight is None else normalized * weight
    return (scaled if bias is None else scaled + bias).movedim(-1, 1).to(x.dtype)
