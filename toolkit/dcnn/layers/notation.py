"""The paper's notation for a layer, such as DC-128-4-3-2, extended to rotations."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn

from dcnn.errors import UserError
from dcnn.layers.double_conv import DoubleConv2d
from dcnn.layers.maxout import MaxoutConv2d
from dcnn.layers.rotation import ROTATION_COUNT, RotationConv2d

# The fields that follow each prefix, in order.
FIELDS_BY_KIND = {
    "C": ("filter_count", "kernel_size"),
    "MC": ("filter_count", "kernel_size", "piece_count"),
    "DC": ("filter_count", "meta_size", "kernel_size", "pool_size"),
    "RC": ("filter_count", "kernel_size", "pool_turns"),
    "RDC": ("filter_count", "meta_size", "kernel_size", "pool_size", "pool_turns"),
}
BLOCK_SYNTAX = "C-c-z, MC-c-z-k, DC-c-z′-z-s, RC-c-z-t or RDC-c-z′-z-s-t"


@dataclass(frozen=True)
class LayerSpec:
    """A parsed layer. Fields that do not apply to its `kind` keep their defaults, which have no effect."""

    kind: str
    filter_count: int
    kernel_size: int
    meta_size: int | None = None
    pool_size: int = 1
    piece_count: int = 1
    pool_turns: int = ROTATION_COUNT

    def __post_init__(self) -> None:
        if self.offset_count < 1:
            raise UserError(f"In {self}, z′ = {self.meta_size} must be at least z = {self.kernel_size}.")
        if self.offset_count % self.pool_size:
            raise UserError(f"In {self}, s = {self.pool_size} must divide z′ − z + 1 = {self.offset_count}.")
        if self.filter_count % self.piece_count:
            raise UserError(f"In {self}, k = {self.piece_count} must divide c = {self.filter_count}.")
        if ROTATION_COUNT % self.pool_turns:
            raise UserError(f"In {self}, t = {self.pool_turns} must be 1, 2 or 4.")

    @classmethod
    def from_string(cls, text: str) -> Self:
        match = re.fullmatch(r"([A-Z]+)-([1-9]\d*(?:-[1-9]\d*)*)", str(text).strip().upper())
        if match:
            kind, values = match[1], [int(value) for value in match[2].split("-")]
            if len(values) == len(FIELDS_BY_KIND.get(kind, ())):
                return cls(kind, **dict(zip(FIELDS_BY_KIND[kind], values, strict=True)))
        raise UserError(
            f"Invalid block {text!r}. Write {BLOCK_SYNTAX} with positive integers, as in DC-128-4-3-2."
        )

    def __str__(self) -> str:
        return "-".join([self.kind, *(str(getattr(self, name)) for name in FIELDS_BY_KIND[self.kind])])

    @property
    def offset_count(self) -> int:
        """The number of windows along one dimension of a meta filter."""
        return (self.meta_size or self.kernel_size) - self.kernel_size + 1

    @property
    def out_channels(self) -> int:
        pool_count = (self.offset_count // self.pool_size) ** 2
        return self.filter_count // self.piece_count * pool_count * (ROTATION_COUNT // self.pool_turns)

    def scale_filters(self, width: float) -> Self:
        """Return the spec with `width` times as many filters, rounded, and at least one output channel."""
        if not width > 0:
            raise UserError(f"width must be positive; got {width}.")
        group_count = max(1, round(self.filter_count // self.piece_count * width))
        return replace(self, filter_count=group_count * self.piece_count)

    def to_plain(self) -> Self:
        """Return the spec of the plain convolution with the same output channels and kernel size."""
        return type(self)("C", self.out_channels, self.kernel_size)

    def create_layer(self, in_channels: int, **conv_kwargs: Any) -> nn.Module:
        """Construct the layer. `conv_kwargs` are further constructor arguments, such as padding and bias."""
        conv_kwargs["kernel_size"] = self.kernel_size
        meta_kwargs: dict[str, Any] = conv_kwargs | {"meta_size": self.meta_size, "pool_size": self.pool_size}
        match self.kind:
            case "C":
                return nn.Conv2d(in_channels, self.out_channels, **conv_kwargs)
            case "MC":
                return MaxoutConv2d(
                    in_channels, self.filter_count, piece_count=self.piece_count, **conv_kwargs
                )
            case "DC":
                return DoubleConv2d(in_channels, self.out_channels, **meta_kwargs)
            case _:
                return RotationConv2d(
                    in_channels, self.out_channels, pool_turns=self.pool_turns, **meta_kwargs
                )
