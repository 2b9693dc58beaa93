"""Conversion of the convolutions of any model to double convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dcnn.errors import UserError
from dcnn.layers.double_conv import DoubleConv2d
from dcnn.models.selection import select_modules

CONV_ARGS = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
DEFAULT_MARGIN = 8.0


def convert(
    model: nn.Module,
    include: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    *,
    meta_size: int | Sequence[int] | None = None,
    pool_size: int | Sequence[int] | None = None,
    warm_start: bool = True,
    margin: float = DEFAULT_MARGIN,
) -> nn.Module:
    """Replace spatial convolutions by double ones with the same channels, in place, and return the model.

    Args:
        model: Any module. If it is itself a convolution, a new layer is returned.
        include: Names or glob patterns of the modules to convert. The default is all of them.
        exclude: Names or glob patterns of the modules to leave unchanged.
        meta_size: The size of the meta filters, or a list with one for each entry of `include`. The default
            adds 1 to each kernel dimension that is larger than 1.
        pool_size: The size of a pool of offsets, or such a list. The default pools all offsets.
        warm_start: Initialize the meta filters from the existing filters, see `warm_start_meta_filters`.
        margin: The magnitude of the new taps in a warm start. A smaller value changes the model's outputs
            more, but the new windows receive gradients more often.
    """
    patterns = ["*"] if include is None else [include] if isinstance(include, str) else include
    meta_sizes = _broadcast_sizes("meta_size", meta_size, len(patterns))
    pool_sizes = _broadcast_sizes("pool_size", pool_size, len(patterns))
    sizes_by_module = {
        module: sizes
        for pattern, *sizes in zip(patterns, meta_sizes, pool_sizes, strict=True)
        for module in select_modules(model, str(pattern))
    }
    excluded_modules = select_modules(model, exclude)
    convolutions = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Conv2d)]

    replacements: dict[nn.Module, nn.Module] = {}
    for index, (name, conv) in enumerate(convolutions):
        if conv in sizes_by_module and conv not in excluded_modules and max(conv.kernel_size) > 1:
            replacements[conv] = layer = _create_double_conv(name, conv, *sizes_by_module[conv])
            if warm_start:
                warm_start_meta_filters(layer, conv.weight, margin, is_first_layer=index == 0)
    if not replacements:
        raise UserError(
            f"There is nothing to convert: include={include} and exclude={list(exclude)} select no "
            "nn.Conv2d larger than 1×1."
        )
    # The model is modified last, so that an error leaves it unchanged. A shared layer stays shared.
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if name and module in replacements:
            model.set_submodule(name, replacements[module])
    return replacements.get(model, model)


@torch.no_grad()
def warm_start_meta_filters(
    layer: DoubleConv2d, filters: Tensor, margin: float, is_first_layer: bool
) -> None:
    """Initialize `layer` to approximate the plain convolution with `filters` (out, in / groups, z, z).

    Each filter becomes a corner window of its meta filter. The new taps are −margin × RMS(filter) / √(in /
    groups), so on non-negative inputs the original window is nearly always the maximum.

    Args:
        layer: The double convolution whose `weight` is overwritten.
        filters: The weight of the plain convolution.
        margin: The magnitude of the new taps.
        is_first_layer: Whether the input is an image. Pixels are signed but smooth, so the new taps repeat
            the filter periodically instead, which gives all windows the same response to a constant color.
    """
    weight, (kernel_height, kernel_width) = layer.weight, layer.kernel_size
    filters = filters.to(weight)
    if (pool_count := len(filters) // len(weight)) > 1:
        # Only the first channel of each meta filter can keep its filter. The other taps stay random.
        weight[..., :kernel_height, :kernel_width] = filters[::pool_count]
    elif is_first_layer:
        meta_height, meta_width = layer.meta_size
        tiled = filters.tile(meta_height // kernel_height + 1, meta_width // kernel_width + 1)
        weight.copy_(tiled[..., :meta_height, :meta_width])
    else:
        rms = filters.float().square().mean((1, 2, 3), keepdim=True).sqrt()
        weight.copy_(-margin * rms / filters.shape[1] ** 0.5)
        rows, columns = (_select_window_indices(layer, filters, dim) for dim in (0, 1))
        filter_indices = torch.arange(len(filters), device=weight.device)[:, None, None]
        weight[filter_indices, :, rows[:, :, None], columns[:, None, :]] = filters.permute(0, 2, 3, 1)


def _select_window_indices(layer: DoubleConv2d, filters: Tensor, dim: int) -> Tensor:
    """Return the meta filter's rows (`dim` 0) or columns (1) that each filter occupies: (out, kernel size).

    At one border of the image, the new taps fall on the zero padding, and a shifted copy of the filter
    competes without penalty. Its response exceeds the original's by the sum of the far edge minus that of
    the near edge, times the mean input. So the new taps go on the side where that difference is negative.
    """
    edge_sums = filters.float().sum((1, 3 - dim))
    # With a stride, the padding after the last row or column of an even-sized input is never read.
    uses_last_offset = (edge_sums[:, -1] > edge_sums[:, 0]) & (layer.stride[dim] == 1)
    offsets = uses_last_offset * (layer.meta_size[dim] - layer.kernel_size[dim])
    return offsets[:, None] + torch.arange(layer.kernel_size[dim], device=filters.device)


def _broadcast_sizes(name: str, size: int | Sequence[int] | None, pattern_count: int) -> Sequence[int | None]:
    if not isinstance(size, Sequence):
        return [size] * pattern_count
    if len(size) != pattern_count:
        raise UserError(
            f"{name} is {size}, but must be an integer or one for each of {pattern_count} include patterns."
        )
    return size


def _create_double_conv(name: str, conv: nn.Conv2d, meta_size: Any, pool_size: Any) -> DoubleConv2d:
    """Create the replacement of `conv`, with its bias and random meta filters."""
    if type(conv).forward is not nn.Conv2d.forward:
        raise UserError(
            f"Cannot convert {name}: {type(conv).__name__} overrides nn.Conv2d.forward. Add it to exclude."
        )
    if meta_size is None:
        meta_size = [size + (size > 1) for size in conv.kernel_size]
    try:
        layer = DoubleConv2d(
            **{key: getattr(conv, key) for key in CONV_ARGS},
            bias=conv.bias is not None,
            padding_mode=conv.padding_mode,
            device=conv.weight.device,
            dtype=conv.weight.dtype,
            meta_size=meta_size,
            pool_size=pool_size,
        )
    except UserError as error:
        raise UserError(f"Cannot convert {name}: {error}") from error
    layer.bias = conv.bias  # type: ignore[assignment]
    layer.weight.requires_grad_(conv.weight.requires_grad)
    return layer.train(conv.training)
