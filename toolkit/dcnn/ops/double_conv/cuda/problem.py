"""The sizes of one call, and the tile configuration of a kernel."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from dcnn.ops.double_conv.geometry import Geometry, Pair

# Larger batches are processed in chunks, which bounds scratch memory and keeps offsets within 32 bits.
MAX_CHUNK_ELEMENTS = 2**30
# The hardware limit. Unless it is stated, ptxas may spill a few registers to reach a higher occupancy.
MAX_REGISTERS = 255


@dataclass(frozen=True)
class Problem:
    """Everything that decides which algorithm is fastest on a given device."""

    batch_size: int
    channel_count: int
    input_size: Pair
    filter_count: int
    geometry: Geometry
    dtype: torch.dtype
    tf32: bool = False
    has_tma: bool = False  # Whether the GPU has the tensor memory accelerator, which serves descriptors.

    def __str__(self) -> str:
        geometry = self.geometry
        sizes = {
            "input": (self.batch_size, self.channel_count, *self.input_size),
            "filters": (self.filter_count,),
            "meta": geometry.meta,
            "kernel": geometry.kernel,
            "pool": geometry.pool,
            "stride": geometry.stride,
            "padding": geometry.padding,
            "dilation": geometry.dilation,
            "groups": (geometry.conv_groups,),
        }
        fields = [f"{name}={'x'.join(map(str, size))}" for name, size in sizes.items()]
        return " ".join([*fields, "tf32" if self.tf32 else str(self.dtype).removeprefix("torch.")])

    @cached_property
    def output_size(self) -> Pair:
        return self.geometry.get_output_size(self.input_size)

    @cached_property
    def output_channel_count(self) -> int:
        return self.filter_count * len(self.geometry.pools)

    @cached_property
    def anchor_size(self) -> Pair:
        """The rows and columns of the placements of a whole meta filter that touch an output pixel."""
        offsets = self.geometry.offsets
        return self.output_size[0] + offsets[0] - 1, self.output_size[1] + offsets[1] - 1

    @cached_property
    def elements_per_image(self) -> int:
        """An upper bound on one image's elements in any operand or intermediate tensor."""
        max_channel_count = max(len(self.geometry.windows), len(self.geometry.tap_groups)) * self.filter_count
        input_element_count = self.channel_count * self.input_size[0] * self.input_size[1]
        return max(input_element_count, max_channel_count * self.anchor_size[0] * self.anchor_size[1])

    @cached_property
    def chunks(self) -> tuple[tuple[slice, "Problem"], ...]:
        """The slices of the batch that are processed one after another, each with its own problem."""
        max_chunk_size = max(MAX_CHUNK_ELEMENTS // self.elements_per_image, 1)
        if self.batch_size <= max_chunk_size:
            return ((slice(None), self),)
        chunk_size = 1 << max_chunk_size.bit_length() - 1  # Tiles span a power of two of images.
        return tuple(
            (
                slice(start, start + chunk_size),
                replace(self, batch_size=min(chunk_size, self.batch_size - start)),
            )
            for start in range(0, self.batch_size, chunk_size)
        )

    @property
    def has_32_bit_offsets(self) -> bool:
        """Whether the kernels can address one image and the weights. If not, only the reference applies."""
        weight_element_count = self.filter_count * self.channel_count * self.geometry.tap_count
        return max(self.elements_per_image, weight_element_count) <= 2**30

    @property
    def dot_precision(self) -> str:
        return "tf32" if self.tf32 else "ieee"


class TileConfig(NamedTuple):
    """The block sizes of a matrix product (M × K) @ (K × N), and how its programs are scheduled."""

    block_m: int
    block_n: int
    block_k: int
    warp_count: int
    stage_count: int
    programs_per_sm: int = 1

    def __str__(self) -> str:
        return "{}x{}x{}-w{}-s{}-p{}".format(*self)

    def clip(self, m: int, n: int, k: int) -> "TileConfig":
        """Shrink the blocks to a product of size (m, n, k). Tensor cores need at least 16 per side."""
        block_sizes = (
            min(block_size, max(triton.next_power_of_2(size), 16))
            for block_size, size in zip(self[:3], (m, n, k), strict=True)
        )
        return TileConfig(*block_sizes, *self[3:])  # type: ignore[call-arg]

    @property
    def launch_options(self) -> dict[str, int]:
        block_sizes = {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "BLOCK_K": self.block_k}
        return block_sizes | {
            "num_warps": self.warp_count,
            "num_stages": self.stage_count,
            "maxnreg": MAX_REGISTERS,
        }

    def count_programs(self, operand: Tensor) -> int:
        """Return how many programs run at once on the device of `operand`."""
        return self.programs_per_sm * get_sm_count(operand.device)

    def split_reduction(self, step_count: int, grid: Pair, operand: Tensor) -> Pair:
        """Split a reduction of `step_count` steps, so that `grid` times the splits fills the device once.

        Returns:
            The number of splits and the steps of each.
        """
        split_count = max(self.count_programs(operand) // (grid[0] * grid[1]), 1)
        steps_per_split = triton.cdiv(step_count, split_count)
        return triton.cdiv(step_count, steps_per_split), steps_per_split


@cache
def has_tma(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 9


@cache
def get_sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
