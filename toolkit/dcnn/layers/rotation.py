"""Weight sharing over 90° rotations, as double convolution shares weights over translations."""

import torch
from timm.layers import register_notrace_module
from torch import Tensor, nn

from dcnn.errors import UserError
from dcnn.layers.maxout import max_pool_channels
from dcnn.ops.double_conv.functional import double_conv2d

ROTATION_COUNT = 4


@register_notrace_module
class RotationConv2d(nn.Module):
    """A convolution that applies each filter in its four 90° rotations and max-pools over them.

    With the default pooling, the layer is equivariant to 90° rotations, and so is a stack of them. With less
    pooling, rotating the input also permutes the channels, which are ordered by rotation, filter, offset.

    Args:
        meta_size: If larger than `kernel_size`, weights are shared over translations too, as in
            `DoubleConv2d`.
        pool_size: The size of a pool of offsets. The default pools all of them.
        pool_turns: The number of rotations pooled into one channel: all 4, the 2 opposite ones, or 1.

    Attributes:
        bias: One value for each filter, shared by its rotations to preserve equivariance.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        *,
        padding: int = 0,
        bias: bool = True,
        meta_size: int | None = None,
        pool_size: int | None = None,
        pool_turns: int = ROTATION_COUNT,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        meta_size = kernel_size if meta_size is None else meta_size
        offset_count = meta_size - kernel_size + 1
        pool_size = offset_count if pool_size is None else pool_size
        if pool_turns not in (1, 2, ROTATION_COUNT):
            raise UserError(f"pool_turns must be 1, 2 or 4; got {pool_turns}.")
        if min(offset_count, pool_size) < 1 or offset_count % pool_size:
            raise UserError(
                f"pool_size {pool_size} must divide meta_size - kernel_size + 1 = {offset_count}."
            )
        channels_per_filter = (offset_count // pool_size) ** 2 * ROTATION_COUNT // pool_turns
        if out_channels < 1 or out_channels % channels_per_filter:
            raise UserError(
                f"out_channels ({out_channels}) must be a multiple of {channels_per_filter}, "
                "the number of channels per filter."
            )

        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.padding = [kernel_size] * 2, [padding] * 2
        self.pool_size, self.pool_turns = [pool_size] * 2, pool_turns
        shape = (out_channels // channels_per_filter, in_channels, meta_size, meta_size)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(shape[0], device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        rotated: list[Tensor] = [self.weight]
        for _ in range(3):
            rotated.append(rotated[-1].flip(3).transpose(2, 3))  # rot90, which ONNX lacks
        bias: Tensor | None = self.bias
        if bias is not None:
            pool_count = self.out_channels * self.pool_turns // (len(rotated) * bias.shape[0])
            bias = bias[None, :, None].expand(len(rotated), -1, pool_count).flatten()
        filters = torch.cat(rotated)
        y = double_conv2d(x, filters, bias, self.kernel_size, self.pool_size, [1, 1], self.padding, [1, 1], 1)
        return max_pool_channels(y, self.pool_turns)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size[0]}, "
            f"meta_size={self.weight.shape[-1]}, pool_size={self.pool_size[0]}, "
            f"pool_turns={self.pool_turns}, padding={self.padding[0]}, bias={self.bias is not None}"
        )
