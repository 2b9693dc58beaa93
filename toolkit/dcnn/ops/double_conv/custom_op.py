"""Double convolution as a PyTorch operator, with rules for autograd, torch.compile and `FlopCounterMode`.

A device's backend is a module with `forward` and `backward` functions that fill channels-last tensors. The
forward pass saves one byte per output, which identifies the window that won its pool.
"""

import math
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from dcnn.ops.double_conv.geometry import Geometry
from dcnn.ops.double_conv.reference import expanded_double_conv2d

# Both operators end with these arguments, which the functions below receive as `options`.
_OPTIONS_SCHEMA = "int[2] kernel, int[2] pool, int[2] stride, int[2] padding, int[2] dilation, int groups"
Shape = Sequence[int]


def run_kernels(x: Tensor, weight: Tensor, *options: Any) -> Tensor:
    """Call the operator. `options` are those of `expanded_double_conv2d`."""
    keep_argmax = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return torch.ops.dcnn.double_conv.default(x, weight, keep_argmax, *options)[0]


@cache
def _import_backend(device_type: str) -> ModuleType:
    # On first use, because each backend imports a compiler.
    if device_type == "cuda":
        from dcnn.ops.double_conv.cuda import launch as cuda_launch

        return cuda_launch
    from dcnn.ops.double_conv.cpu import launch as cpu_launch

    return cpu_launch


def _get_geometry(weight_shape: Shape, *options: Any) -> Geometry:
    kernel, pool, stride, padding, dilation, groups = options
    return Geometry.from_sizes(weight_shape[2:], kernel, pool, padding, stride, dilation, conv_groups=groups)


def _allocate_tensor(like: Tensor, shape: Shape | None, dtype: torch.dtype | None = None) -> Tensor:
    """Return an uninitialized channels-last tensor, or an empty placeholder if `shape` is None."""
    if shape is None:
        return like.new_empty(0, dtype=dtype)
    return torch.empty(
        shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last
    )


def _allocate_outputs(x: Tensor, weight: Tensor, keep_argmax: bool, *options: Any) -> tuple[Tensor, Tensor]:
    geometry = _get_geometry(weight.shape, *options)
    shape = (x.shape[0], weight.shape[0] * len(geometry.pools), *geometry.get_output_size(x.shape[2:]))
    return _allocate_tensor(x, shape), _allocate_tensor(
        x, shape if keep_argmax and geometry.is_pooled else None, torch.uint8
    )


def _forward(x: Tensor, weight: Tensor, keep_argmax: bool, *options: Any) -> tuple[Tensor, Tensor]:
    y, argmax = _allocate_outputs(x, weight, keep_argmax, *options)
    backend = _import_backend(x.device.type)
    backend.forward(_get_geometry(weight.shape, *options), x, weight, y, argmax if argmax.numel() else None)
    return y, argmax


def _allocate_gradients(
    grad: Tensor, argmax: Tensor, x: Tensor, weight: Tensor, needs_grad: Sequence[bool], *options: Any
) -> tuple[Tensor, Tensor]:
    x_shape, weight_shape = x.shape if needs_grad[0] else None, weight.shape if needs_grad[1] else None
    return _allocate_tensor(x, x_shape), _allocate_tensor(weight, weight_shape)


def _backward(
    grad: Tensor, argmax: Tensor, x: Tensor, weight: Tensor, needs_grad: Sequence[bool], *options: Any
) -> tuple[Tensor, Tensor]:
    gradients = _allocate_gradients(grad, argmax, x, weight, needs_grad)
    geometry = _get_geometry(weight.shape, *options)
    outputs = (gradient if gradient.numel() else None for gradient in gradients)
    backend = _import_backend(x.device.type)
    backend.backward(geometry, grad, argmax if geometry.is_pooled else None, x, weight, *outputs)
    return gradients


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, *ctx.options = inputs
    ctx.save_for_backward(output[1], x, weight)
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    argmax, x, weight = ctx.saved_tensors
    needs_grad, option_grads = ctx.needs_input_grad[:2], (None,) * (1 + len(ctx.options))
    if grad is None:
        return None, None, *option_grads
    if torch.is_grad_enabled():
        # The caller passed create_graph=True, and only the expanded form has a differentiable gradient.
        inputs = [tensor for tensor, is_needed in zip((x, weight), needs_grad, strict=True) if is_needed]
        y = expanded_double_conv2d(x, weight, *ctx.options)
        gradients = torch.autograd.grad(y, inputs, grad, create_graph=True)
    else:
        gradients = torch.ops.dcnn.double_conv_backward.default(
            grad, argmax, x, weight, needs_grad, *ctx.options
        )
    return gradients[0] if needs_grad[0] else None, gradients[-1] if needs_grad[1] else None, *option_grads


def _register_operator(name: str, arguments: str, implementation: Any, fake: Any) -> None:
    schema = f"({arguments}, {_OPTIONS_SCHEMA}) -> (Tensor, Tensor)"
    torch.library.define(name, schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(name, ("cpu", "cuda"), implementation)
    torch.library.register_fake(name, fake)


_register_operator(
    "dcnn::double_conv", "Tensor x, Tensor weight, bool keep_argmax", _forward, _allocate_outputs
)
_register_operator(
    "dcnn::double_conv_backward",
    "Tensor grad, Tensor argmax, Tensor x, Tensor weight, bool[2] needs_grad",
    _backward,
    _allocate_gradients,
)
torch.library.register_autograd("dcnn::double_conv", _compute_gradients, setup_context=_save_context)


def _count_flops(y_shape: Shape, weight_shape: Shape, *options: Any) -> int:
    """Count one product per tap and output pixel where taps can be shared, and else the expanded form's."""
    product_count = _get_geometry(weight_shape, *options).product_count
    return 2 * y_shape[0] * math.prod(y_shape[2:]) * math.prod(weight_shape[:2]) * product_count


@register_flop_formula(torch.ops.dcnn.double_conv)
def _count_forward_flops(x: Shape, weight: Shape, _: bool, *options: Any, out_shape: Sequence[Shape]) -> int:
    return _count_flops(out_shape[0], weight, *options)


@register_flop_formula(torch.ops.dcnn.double_conv_backward)
def _count_backward_flops(
    grad: Shape, argmax: Shape, x: Shape, weight: Shape, needs_grad: Sequence[bool], *options: Any, **_: Any
) -> int:
    return sum(needs_grad) * _count_flops(grad, weight, *options)
