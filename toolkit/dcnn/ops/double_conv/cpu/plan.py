"""The compile-time parameters of a kernel. The batch size and the image size vary at run time."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from dcnn.ops.codegen.processor import Processor
from dcnn.ops.double_conv.geometry import Geometry

L2_BUDGET_BYTES = 480 * 1024


@dataclass(frozen=True)
class Plan:
    """A layer with `channel_count` input channels and `filter_count` meta filters, on one processor."""

    processor: Processor
    geometry: Geometry
    channel_count: int
    filter_count: int
    dtype: torch.dtype

    @property
    def accumulator_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    @property
    def lane_count(self) -> int:
        return self.processor.vector_bytes // self.accumulator_dtype.itemsize

    @property
    def pack_factor(self) -> int:
        """The number of matmul operands in one lane: 2 for bfloat16, otherwise 1."""
        return self.accumulator_dtype.itemsize // self.dtype.itemsize

    @property
    def out_channels(self) -> int:
        return self.filter_count * len(self.geometry.pools)

    @cached_property
    def block_size(self) -> int:
        """The number of meta filters in one matmul, limited so that its operands fit in the L2 cache."""
        block_size = math.gcd(self.filter_count, self.lane_count)
        # With few channels the results dominate: 800 bytes per tap hold those of 200 pixels.
        bytes_per_filter = self.geometry.tap_count * max(self.channel_count * self.dtype.itemsize, 800)
        while block_size > 4 and block_size * bytes_per_filter > L2_BUDGET_BYTES:
            block_size //= 2
        return block_size

    @property
    def block_count(self) -> int:
        return self.filter_count // self.block_size

    @property
    def column_count(self) -> int:
        """The number of matmul columns of one block, which are ordered by (tap, meta filter)."""
        return self.geometry.tap_count * self.block_size
