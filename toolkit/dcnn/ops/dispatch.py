"""Queries of the modes that PyTorch is in, which decide whether our kernels may replace its operators.

This module is the only place in `ops` and `layers` that reads torch's private state.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook


def needs_native_operators() -> bool:
    """Return whether a graph is being exported or traced, or a transform lacks rules for our operators."""
    return (
        is_exporting()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Ask outside the compiler's trace, which in torch 2.11 answers true under `torch.compile` too."""
    return torch.compiler.is_exporting()


def can_use_cpu_kernels(x: Tensor) -> bool:
    """Return whether `x` suits the kernels that are not registered operators: untraced and channels-last."""
    return (
        not (torch.compiler.is_compiling() or needs_native_operators())
        and type(x) is Tensor
        and not torch.overrides.has_torch_function((x,))
        and x.is_cpu
        and x.dtype in (torch.float32, torch.bfloat16)
        and x.is_contiguous(memory_format=torch.channels_last)
    )


def has_hooks(*modules: nn.Module) -> bool:
    """Return whether a hook expects one of `modules` to be called, or may keep its output."""
    return bool(_has_any_global_hook()) or any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for m in modules
    )


_cudnn: Any = torch.backends.cudnn


def uses_tf32() -> bool:
    """Return whether float32 convolutions on a GPU round their factors to TF32, as they do by default."""
    return _cudnn.conv.fp32_precision == "tf32"


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Use IEEE float32. TF32's errors vary with the batch and the kernel, enough to change predictions."""
    previous_precision, _cudnn.conv.fp32_precision = _cudnn.conv.fp32_precision, "ieee"
    try:
        yield
    finally:
        _cudnn.conv.fp32_precision = previous_precision
