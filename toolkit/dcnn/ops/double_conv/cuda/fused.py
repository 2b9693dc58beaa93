"""The expanded form as one implicit matrix product, pooled in registers, so that nothing wide is stored.

With few input channels a layer is bound by memory traffic, and the products that shared taps would save cost
less than storing their results. Patches are gathered by pointer, so any channel count, stride and dilation
works, the three channels of a first layer included.
"""

# mypy: disable-error-code="no-untyped-def, assignment"

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from dcnn.ops.double_conv.cuda.expanded import fold_filters
from dcnn.ops.double_conv.cuda.primitives import select_member, store_maximum, unravel_index
from dcnn.ops.double_conv.cuda.problem import Problem, TileConfig
from dcnn.ops.double_conv.geometry import Pair

# Beyond these, the products dominate, and cuDNN or shared taps are faster.
MAX_FORWARD_PATCH_SIZE = 9 * 128
MAX_WEIGHT_GRAD_PATCH_SIZE = 9 * 64

# M counts pixels, N output channels (each with one column per pool member) and K patch elements.
FORWARD_TILES = (
    TileConfig(128, 64, 64, 8, 3),
    TileConfig(64, 64, 32, 4, 3, 2),
    TileConfig(64, 32, 32, 4, 3, 3),
)
# M counts output channels, N patch elements and K pixels.
WEIGHT_GRAD_TILES = (TileConfig(64, 32, 32, 4, 3, 4), TileConfig(64, 64, 32, 4, 3, 2))
FLOAT32_TILE = TileConfig(32, 32, 16, 4, 2, 4)


@dataclass(frozen=True)
class Layout:
    """The compile-time constants of the kernels. Pairs are (rows, columns)."""

    channels: int
    outputs: int
    patch: int  # Elements under one window.
    members: int
    pools: Pair
    pool: Pair
    meta: Pair
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    input_size: Pair
    output_size: Pair
    precision: str


@triton.jit
def _load_patches(x_ptr, pixels, pixel_count, elements, LAYOUT: tl.constexpr):
    """Gather the (output pixels, patch elements) block of the implicit matrix of patches."""
    height: tl.constexpr = LAYOUT.input_size[0]
    width: tl.constexpr = LAYOUT.input_size[1]
    image, row, column = unravel_index(pixels, LAYOUT.output_size[0], LAYOUT.output_size[1])
    top, left = row * LAYOUT.stride[0] - LAYOUT.padding[0], column * LAYOUT.stride[1] - LAYOUT.padding[1]
    term = elements // LAYOUT.channels
    row_offset, column_offset = (
        term // LAYOUT.kernel[1] * LAYOUT.dilation[0],
        term % LAYOUT.kernel[1] * LAYOUT.dilation[1],
    )
    rows, columns = top[:, None] + row_offset[None, :], left[:, None] + column_offset[None, :]
    mask = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    mask &= (pixels < pixel_count)[:, None] & (elements < LAYOUT.patch)[None, :]
    starts = ((image * height + top) * width + left) * LAYOUT.channels
    offsets = (row_offset * width + column_offset) * LAYOUT.channels + elements % LAYOUT.channels
    return tl.load(x_ptr + starts[:, None] + offsets[None, :], mask, other=0)


@triton.jit
def _load_windows(weight_ptr, outputs, members, elements, LAYOUT: tl.constexpr):
    """Gather the (windows, patch elements) block of filters. Window i is `members[i]` of `outputs[i]`."""
    meta_filter, pool_row, pool_column = unravel_index(outputs, LAYOUT.pools[0], LAYOUT.pools[1])
    top = pool_row * LAYOUT.pool[0] + members // LAYOUT.pool[1]
    left = pool_column * LAYOUT.pool[1] + members % LAYOUT.pool[1]
    starts = ((meta_filter * LAYOUT.meta[0] + top) * LAYOUT.meta[1] + left) * LAYOUT.channels
    row_length: tl.constexpr = LAYOUT.kernel[1] * LAYOUT.channels
    offsets = elements // row_length * (LAYOUT.meta[1] * LAYOUT.channels) + elements % row_length
    mask = (outputs < LAYOUT.outputs)[:, None] & (elements < LAYOUT.patch)[None, :]
    return tl.load(weight_ptr + starts[:, None] + offsets[None, :], mask, other=0)


@triton.jit
def _split_columns(tile):
    """Return the left and the right half of a tile. The values stay in their registers."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def forward_kernel(
    x_ptr,
    weight_ptr,
    y_ptr,
    argmax_ptr,
    pixel_count,
    LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    tiles_per_row: tl.constexpr = (LAYOUT.outputs + BLOCK_N - 1) // BLOCK_N
    tile_count = tl.cdiv(pixel_count, BLOCK_M) * tiles_per_row
    windows = tl.arange(0, LAYOUT.members * BLOCK_N)
    # A counter of its own keeps the epilogue independent of the loads, which run several steps ahead.
    stored_tile = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        pixels = tile // tiles_per_row * BLOCK_M + tl.arange(0, BLOCK_M)
        window_outputs = tile % tiles_per_row * BLOCK_N + windows % BLOCK_N
        accumulator = tl.zeros((BLOCK_M, LAYOUT.members * BLOCK_N), tl.float32)
        for start in range(0, LAYOUT.patch, BLOCK_K):
            elements = tl.multiple_of(start, BLOCK_K) + tl.arange(0, BLOCK_K)
            patches = _load_patches(x_ptr, pixels, pixel_count, elements, LAYOUT)
            filters = _load_windows(weight_ptr, window_outputs, windows // BLOCK_N, elements, LAYOUT)
            accumulator = tl.dot(patches, filters.T, accumulator, input_precision=LAYOUT.precision)
        responses = _split_columns(accumulator)
        if LAYOUT.members == 4:
            responses = _split_columns(responses[0]) + _split_columns(responses[1])
        stored_tile += tl.num_programs(0)
        rows = stored_tile // tiles_per_row * BLOCK_M + tl.arange(0, BLOCK_M)
        outputs = stored_tile % tiles_per_row * BLOCK_N + tl.arange(0, BLOCK_N)
        mask = (rows < pixel_count)[:, None] & (outputs < LAYOUT.outputs)[None, :]
        store_maximum(responses, y_ptr, argmax_ptr, rows[:, None] * LAYOUT.outputs + outputs[None, :], mask)


@triton.jit(do_not_specialize=["step_count"])
def weight_grad_kernel(
    grad_ptr,
    argmax_ptr,
    x_ptr,
    partials_ptr,
    pixel_count,
    step_count,
    LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Fill (splits, members, outputs, patch) partial sums. Grid: (patch tiles, output tiles, splits)."""
    elements = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    outputs = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    member_count: tl.constexpr = LAYOUT.members
    accumulators = (tl.zeros((BLOCK_M, BLOCK_N), tl.float32),) * member_count
    for step in range(step_count):
        pixels = (tl.program_id(2) * step_count + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        offsets = pixels[:, None] * LAYOUT.outputs + outputs[None, :]
        mask = (pixels < pixel_count)[:, None] & (outputs < LAYOUT.outputs)[None, :]
        grad, argmax = (
            tl.load(grad_ptr + offsets, mask, other=0),
            tl.load(argmax_ptr + offsets, mask, other=0),
        )
        patches = _load_patches(x_ptr, pixels, pixel_count, elements, LAYOUT)
        new_accumulators = ()
        for member in tl.static_range(member_count):
            member_grad = select_member(grad, argmax, member)
            new_accumulators += (
                tl.dot(member_grad.T, patches, accumulators[member], input_precision=LAYOUT.precision),
            )
        accumulators = new_accumulators
    is_valid = (outputs < LAYOUT.outputs)[:, None] & (elements < LAYOUT.patch)[None, :]
    for member in tl.static_range(member_count):
        rows = (tl.program_id(2) * LAYOUT.members + member) * LAYOUT.outputs + outputs
        tl.store(
            partials_ptr + rows[:, None] * LAYOUT.patch + elements[None, :], accumulators[member], is_valid
        )


def list_forward_tiles(problem: Problem) -> list[TileConfig]:
    layout = _get_layout(problem)
    tiles = _list_tiles(problem, FORWARD_TILES, MAX_FORWARD_PATCH_SIZE)
    return [tile.clip(tile.block_m, layout.outputs, layout.patch) for tile in tiles]


def list_weight_grad_tiles(problem: Problem) -> list[TileConfig]:
    layout = _get_layout(problem)
    tiles = _list_tiles(problem, WEIGHT_GRAD_TILES, MAX_WEIGHT_GRAD_PATCH_SIZE)
    return [tile.clip(layout.outputs, layout.patch, tile.block_k) for tile in tiles]


def forward(
    tile: TileConfig, problem: Problem, x: Tensor, weight: Tensor, y: Tensor, argmax: Tensor | None
) -> None:
    layout = _get_layout(problem)
    pixel_count = y.numel() // layout.outputs
    tile_count = triton.cdiv(pixel_count, tile.block_m) * triton.cdiv(layout.outputs, tile.block_n)
    grid = (min(tile_count, tile.count_programs(x)),)
    forward_kernel[grid](x, weight, y, argmax, pixel_count, layout, **tile.launch_options)


def compute_weight_grad(
    tile: TileConfig, problem: Problem, upstream: tuple[Tensor, Tensor], x: Tensor, weight: Tensor
) -> Tensor:
    layout, (grad, argmax) = _get_layout(problem), upstream
    pixel_count = grad.numel() // layout.outputs
    tile_counts = triton.cdiv(layout.patch, tile.block_n), triton.cdiv(layout.outputs, tile.block_m)
    split_count, step_count = tile.split_reduction(triton.cdiv(pixel_count, tile.block_k), tile_counts, x)
    shape = (split_count, layout.members * layout.outputs, *layout.kernel, layout.channels)
    partial_sums = x.new_empty(shape, dtype=torch.float32)
    weight_grad_kernel[(*tile_counts, split_count)](
        grad, argmax, x, partial_sums, pixel_count, step_count, layout, **tile.launch_options
    )
    return fold_filters(problem.geometry, partial_sums.sum(0))


def _list_tiles(
    problem: Problem, tiles: tuple[TileConfig, ...], max_patch_size: int
) -> tuple[TileConfig, ...]:
    layout = _get_layout(problem)
    if problem.geometry.conv_groups > 1 or layout.members not in (2, 4) or layout.patch > max_patch_size:
        return ()
    return (FLOAT32_TILE,) if problem.dtype == torch.float32 else tiles


@cache
def _get_layout(problem: Problem) -> Layout:
    geometry = problem.geometry
    return Layout(
        channels=problem.channel_count,
        outputs=problem.output_channel_count,
        patch=problem.channel_count * len(geometry.terms),
        members=geometry.member_count,
        pools=geometry.pool_grid,
        pool=geometry.pool,
        meta=geometry.meta,
        kernel=geometry.kernel,
        stride=geometry.stride,
        padding=geometry.padding,
        dilation=geometry.dilation,
        input_size=problem.input_size,
        output_size=problem.output_size,
        precision=problem.dot_precision,
    )
