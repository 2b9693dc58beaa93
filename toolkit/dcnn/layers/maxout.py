"""The maxout convolution (Goodfellow et al., 2013), the paper's baseline with unshared filters."""

import torch
import torch.nn.functional as F
from timm.layers import register_notrace_module
from torch import Tensor, nn

from dcnn.errors import UserError


def max_pool_channels(x: Tensor, chunk_count: int) -> Tensor:
    """Return the elementwise maximum of `chunk_count` equal slices of the channels of an NCHW tensor."""
    # max_pool2d makes one vectorized pass over channels-last memory, where `amax` makes several.
    stacked = x.unflatten(1, (chunk_count, -1)).flatten(3).permute(0, 2, 3, 1)
    return F.max_pool2d(stacked, (1, chunk_count)).squeeze(3).unflatten(2, (x.shape[2], x.shape[3]))


@register_notrace_module
class MaxoutConv2d(nn.Conv2d):
    """MC-c-z-k: a convolution with c filters, then the maximum of each group of k = `piece_count`."""

    def __init__(
        self,
        in_channels: int,
        filter_count: int,
        kernel_size: int,
        *,
        piece_count: int,
        padding: int = 0,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if piece_count < 1 or filter_count % piece_count:
            raise UserError(f"piece_count ({piece_count}) must divide filter_count ({filter_count}).")
        super().__init__(
            in_channels, filter_count, kernel_size, padding=padding, bias=bias, device=device, dtype=dtype
        )
        self.piece_count = piece_count

    def forward(self, x: Tensor) -> Tensor:
        bias: Tensor | None = self.bias
        if bias is not None:
            bias = self._reorder_by_piece(bias)
        return max_pool_channels(
            self._conv_forward(x, self._reorder_by_piece(self.weight), bias), self.piece_count
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, piece_count={self.piece_count}"

    def _reorder_by_piece(self, parameter: Tensor) -> Tensor:
        return parameter.unflatten(0, (-1, self.piece_count)).transpose(0, 1).flatten(0, 1)
