"""The doubly convolutional layer of Zhai, Cheng, Lu and Zhang (NIPS 2016)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dcnn.errors import UserError
from dcnn.ops.double_conv.functional import double_conv2d
from dcnn.ops.double_conv.reference import extract_effective_filters

# FX records the function as one node, because it dispatches on shapes, which a symbolic trace lacks.
torch.fx.wrap("double_conv2d")

Size = int | Sequence[int]
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class DoubleConv2d(nn.Module):
    """A convolution whose filters are the windows of larger meta filters, max-pooled over their offsets.

    It takes `nn.Conv2d`'s arguments and two more. The paper's DC-c-z′-z-s is
    `DoubleConv2d(in_channels, c * n, z, padding=z // 2, meta_size=z′, pool_size=s)`, where each meta filter
    gives n = ((z′ − z + 1) / s)² channels. Channels are ordered by meta filter, row offset, column offset.

    Args:
        meta_size: The size z′ of a meta filter. The default is `kernel_size + 1`.
        pool_size: The size s of a pool of offsets. It must divide z′ − z + 1, which is the default.

    Attributes:
        weight: The meta filters, (out_channels / n, in_channels / groups, z′, z′), Glorot-initialized.
        bias: One value for each output channel, added after pooling.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        meta_size: Size | None = None,
        pool_size: Size | None = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = height, width = _to_pair("kernel_size", kernel_size)
        self.stride = _to_pair("stride", stride)
        self.dilation = _to_pair("dilation", dilation)
        self.meta_size = _to_pair("meta_size", (height + 1, width + 1) if meta_size is None else meta_size)
        offset_counts = (self.meta_size[0] - height + 1, self.meta_size[1] - width + 1)
        if min(offset_counts) < 1:
            raise UserError(f"meta_size {meta_size} must be at least kernel_size {kernel_size}.")
        self.pool_size = _to_pair("pool_size", offset_counts if pool_size is None else pool_size)
        self.padding = padding if isinstance(padding, str) else _to_pair("padding", padding, minimum=0)
        self.padding_mode = padding_mode
        self._explicit_padding, self._conv_padding = self._split_padding()

        shape = (self._count_meta_filters(offset_counts), in_channels // groups, *self.meta_size)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(out_channels, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def effective_filters(self) -> Tensor:
        """Return every window of every meta filter: (meta filters, offsets, in_channels / groups, z, z)."""
        return extract_effective_filters(self.weight, list(self.kernel_size))

    def forward(self, x: Tensor) -> Tensor:
        if self._explicit_padding is not None:
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x = F.pad(x, self._explicit_padding, mode)
        return double_conv2d(
            x,
            self.weight,
            self.bias,
            list(self.kernel_size),
            list(self.pool_size),
            list(self.stride),
            list(self._conv_padding),
            list(self.dilation),
            self.groups,
        )

    def extra_repr(self) -> str:
        defaults = {
            "stride": (1, 1),
            "padding": (0, 0),
            "dilation": (1, 1),
            "groups": 1,
            "padding_mode": "zeros",
        }
        names = ["kernel_size", "meta_size", "pool_size"]
        names += [name for name, value in defaults.items() if getattr(self, name) != value]
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"

    def _count_meta_filters(self, offset_counts: tuple[int, int]) -> int:
        if offset_counts[0] % self.pool_size[0] or offset_counts[1] % self.pool_size[1]:
            raise UserError(
                f"pool_size {self.pool_size} must divide meta_size - kernel_size + 1 = {offset_counts}."
            )
        if min(self.in_channels, self.out_channels, self.groups) < 1 or self.in_channels % self.groups:
            raise UserError(
                f"in_channels ({self.in_channels}), out_channels ({self.out_channels}) and groups "
                f"({self.groups}) must be positive, and groups must divide in_channels."
            )
        pool_count = (offset_counts[0] // self.pool_size[0]) * (offset_counts[1] // self.pool_size[1])
        if self.out_channels % (pool_count * self.groups):
            raise UserError(
                f"out_channels ({self.out_channels}) must be a multiple of {pool_count * self.groups}: "
                f"each meta filter gives {pool_count} channel(s), in each of {self.groups} group(s)."
            )
        return self.out_channels // pool_count

    def _split_padding(self) -> tuple[list[int] | None, tuple[int, int]]:
        """Return the argument of `F.pad`, or None, and the convolution's own zero padding."""
        if self.padding_mode not in PADDING_MODES:
            raise UserError(f"padding_mode {self.padding_mode!r} must be one of {', '.join(PADDING_MODES)}.")
        if not isinstance(self.padding, str):
            pad_height, pad_width = (2 * size for size in self.padding)
        elif self.padding == "valid":
            pad_height = pad_width = 0
        elif self.padding == "same" and self.stride == (1, 1):
            pad_height, pad_width = (
                d * (z - 1) for d, z in zip(self.dilation, self.kernel_size, strict=True)
            )
        else:
            raise UserError(
                f"padding {self.padding!r} must be a size, 'valid' or, at stride 1, 'same'; "
                f"got stride={self.stride}."
            )
        if self.padding_mode == "zeros" and pad_height % 2 == pad_width % 2 == 0:
            return None, (pad_height // 2, pad_width // 2)
        return [pad_width // 2, pad_width - pad_width // 2, pad_height // 2, pad_height - pad_height // 2], (
            0,
            0,
        )


def _to_pair(name: str, size: Size, minimum: int = 1) -> tuple[int, int]:
    values = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(values) != 2 or not all(hasattr(value, "__index__") and value >= minimum for value in values):
        raise UserError(f"{name} must be an integer of at least {minimum}, or a pair of them; got {size!r}.")
    return int(values[0]), int(values[1])
