"""Double convolution as one function, which takes the fastest path that is safe for its arguments."""

import operator

import torch
from torch import Tensor

from dcnn.ops.dispatch import is_exporting, needs_native_operators
from dcnn.ops.double_conv.custom_op import run_kernels
from dcnn.ops.double_conv.export_graph import build_export_graph
from dcnn.ops.double_conv.geometry import Geometry
from dcnn.ops.double_conv.reference import expanded_double_conv2d

_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The GPU's pooling kernels are unrolled over the windows of a pool.
MAX_GPU_POOL_WINDOWS = 64


def double_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel_size: list[int],
    pool_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """Convolve `x` with every window of the meta filters, and max-pool over the windows' offsets.

    Args:
        x: (images, channels, height, width), or one such image.
        weight: The meta filters, (meta filters, channels / groups, meta height, meta width).
        bias: One value per output channel, added after pooling.

    Returns:
        (images, meta filters × pools, height, width). As for `conv2d`, channels-last if an operand is.
    """
    if x.dim() not in (3, 4):
        raise ValueError(
            f"x must be (images, channels, height, width) or one such image; got {x.dim()} dimensions."
        )
    batch = x if x.dim() == 4 else x.unsqueeze(0)
    y: Tensor | None = None
    if not torch.jit.is_scripting():
        y = _try_fast_path(batch, weight, kernel_size, pool_size, stride, padding, dilation, groups)
    if y is None:
        y = expanded_double_conv2d(batch, weight, kernel_size, pool_size, stride, padding, dilation, groups)
    if bias is not None:
        y = y + bias.to(y.dtype)[:, None, None]
    if not (_is_channels_last(batch) or _is_channels_last(weight)):
        y = y.contiguous()
    return y if x.dim() == 4 else y.squeeze(0)


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) == 1 and tensor.size(2) * tensor.size(3) > 1


@torch.jit.unused
def _try_fast_path(
    x: Tensor,
    weight: Tensor,
    kernel: list[int],
    pool: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor | None:
    """Return the result, or None to leave the call to the expanded form, which reports bad operands."""
    if is_exporting():
        return build_export_graph(x, weight, kernel, pool, stride, padding, dilation, groups)
    if needs_native_operators() or not (x.is_cpu or x.is_cuda) or x.device != weight.device:
        return None
    dtype = _get_autocast_dtype(x)
    kernel_fits_input = all(x.shape[2 + i] + 2 * padding[i] > dilation[i] * (kernel[i] - 1) for i in (0, 1))
    if (
        not kernel_fits_input
        or x.shape[1] != weight.shape[1] * groups
        or x.numel() == 0
        or dtype != _get_autocast_dtype(weight)
    ):
        return None
    # operator.index makes torch.compile specialize on a size. The rules need none of the input's sizes.
    sizes = tuple(map(operator.index, (*weight.shape, *kernel, *pool, *padding, *stride, *dilation, groups)))
    if not should_use_kernels(x.is_cuda, dtype, sizes):
        return None
    x, weight = (tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in (x, weight))
    return run_kernels(x, weight, kernel, pool, stride, padding, dilation, groups)


@torch.compiler.assume_constant_result
def should_use_kernels(is_cuda: bool, dtype: torch.dtype, sizes: tuple[int, ...]) -> bool:
    """Decide by a fixed rule. `sizes` holds the weight's shape and the other fields of `Geometry`."""
    filter_count, channel_count, *spatial_sizes, groups = sizes
    geometry = Geometry.from_sizes(
        *zip(spatial_sizes[::2], spatial_sizes[1::2], strict=True), conv_groups=groups
    )
    if is_cuda:
        is_standard_convolution = geometry.meta == geometry.kernel
        return (
            dtype in _AUTOCAST_DTYPES
            and not is_standard_convolution
            and geometry.member_count <= MAX_GPU_POOL_WINDOWS
        )
    if not geometry.can_share_taps or dtype not in (torch.float64, *_AUTOCAST_DTYPES):
        return False
    from dcnn.ops.double_conv.cpu.cost_model import is_faster_than_expanded  # It imports a compiler.

    return is_faster_than_expanded(geometry, channel_count, filter_count, dtype)


def _get_autocast_dtype(tensor: Tensor) -> torch.dtype:
    device_type = "cuda" if tensor.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(device_type) and tensor.dtype in _AUTOCAST_DTYPES
    return torch.get_autocast_dtype(device_type) if is_cast else tensor.dtype
