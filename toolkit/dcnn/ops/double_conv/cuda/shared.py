"""Tile configurations, lookup tables and launchers for the shared-tap kernels."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import product

import torch
import triton
from torch import Tensor

from dcnn.ops.double_conv.cuda import shared_kernels as kernels
from dcnn.ops.double_conv.cuda.blocks import Blocks, create_block_descriptor
from dcnn.ops.double_conv.cuda.problem import MAX_REGISTERS, Problem, TileConfig
from dcnn.ops.double_conv.geometry import Geometry, Pair

# The pooling kernels unroll one load for each term of each window.
MAX_WINDOW_TERMS = 16 * 9
# Above this, storing the gradient of the tap groups costs less than building it for every channel tile.
MAX_FUSED_CHANNELS = 128

# M counts pixels. Forward, N counts filters and K channels; for the input gradient it is the reverse.
# Without the tensor memory accelerator, addresses take registers, which leaves room for smaller tiles only.
PIXEL_TILES = (TileConfig(128, 128, 64, 8, 3), TileConfig(128, 128, 32, 4, 4, 2))
TMA_PIXEL_TILES = (
    TileConfig(256, 128, 64, 8, 3),
    TileConfig(128, 256, 64, 8, 3),
    TileConfig(128, 128, 64, 8, 5),
    TileConfig(128, 128, 32, 4, 4, 2),
)
FUSED_INPUT_GRAD_TILES = (TileConfig(64, 128, 32, 4, 2, 2),)
# M counts filters, N channels and K pixels. The row tiles hold one accumulator per tap of a row.
WEIGHT_GRAD_TILES = (TileConfig(128, 256, 32, 8, 4), TileConfig(128, 128, 64, 8, 3))
TMA_WEIGHT_GRAD_TILES = (
    TileConfig(128, 256, 64, 8, 4),
    TileConfig(128, 256, 32, 8, 6),
    TileConfig(128, 128, 64, 4, 3, 2),
    TileConfig(128, 128, 32, 4, 5, 2),
)
ROW_WEIGHT_GRAD_TILES = (TileConfig(64, 64, 32, 4, 4, 2), TileConfig(128, 64, 32, 8, 5))
FUSED_WEIGHT_GRAD_TILES = (TileConfig(64, 64, 16, 4, 3, 2),)
FLOAT32_TILE = TileConfig(64, 64, 16, 4, 3, 3)

IndexTable = tuple[tuple[int, ...], ...]
Box = tuple[int, int, int]
# The gradient of the tap groups, or the gradient of the output with its argmax.
Upstream = Tensor | tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Layout:
    """A geometry as compile-time constants. A window is named by its top-left tap."""

    tap_count: int
    meta: Pair
    kernel: Pair
    pool: Pair
    padding: Pair
    slack: Pair  # Anchors minus output pixels.
    origin: Pair  # How far the first anchor starts outside the input.
    pools: IndexTable  # The windows of each pool.
    tap_order: tuple[int, ...]  # The taps, sorted by group.
    finished_groups: tuple[int, ...]  # For each entry of `tap_order`, the group that it completes, or -1.
    tap_groups: tuple[int, ...]  # The group of each tap.
    group_windows: IndexTable  # The windows that contain each group, as indices into the flattened `pools`.
    window_groups: tuple[IndexTable, ...]  # The groups of each window, in the shape of `pools`.
    precision: str


def list_forward_tiles(problem: Problem) -> list[TileConfig]:
    tiles = _list_tiles(problem, TMA_PIXEL_TILES if problem.has_tma else PIXEL_TILES)
    return [tile.clip(tile.block_m, problem.filter_count, problem.channel_count) for tile in tiles]


def list_input_grad_tiles(problem: Problem, fused: bool = False) -> list[TileConfig]:
    stored_tiles = TMA_PIXEL_TILES if problem.has_tma else PIXEL_TILES
    tiles = _list_tiles(problem, FUSED_INPUT_GRAD_TILES if fused else stored_tiles, fused)
    return [tile.clip(tile.block_m, problem.channel_count, problem.filter_count) for tile in tiles]


def list_weight_grad_tiles(problem: Problem, fused: bool = False) -> list[TileConfig]:
    stored_tiles: tuple[TileConfig, ...] = TMA_WEIGHT_GRAD_TILES if problem.has_tma else WEIGHT_GRAD_TILES
    if _accumulates_tap_rows(problem):
        stored_tiles = ROW_WEIGHT_GRAD_TILES
    tiles = _list_tiles(problem, FUSED_WEIGHT_GRAD_TILES if fused else stored_tiles, fused)
    return [tile.clip(problem.filter_count, problem.channel_count, tile.block_k) for tile in tiles]


def forward(
    tile: TileConfig, problem: Problem, x: Tensor, weight: Tensor, y: Tensor, argmax: Tensor | None
) -> None:
    sums = _allocate_sums(problem, x)
    box, box_counts = _choose_box(tile.block_m, len(x), problem.anchor_size)
    filter_tile_count = triton.cdiv(problem.filter_count, tile.block_n)
    kernels.forward_kernel[(min(math.prod(box_counts) * filter_tile_count, tile.count_programs(x)),)](
        _make_pixel_descriptor(problem, x, box, tile.block_k),
        _make_weight_descriptor(problem, weight, tile.block_n, tile.block_k),
        _make_sum_descriptor(problem, sums, box, tile.block_n),
        math.prod(box_counts),
        *box_counts[1:],
        filter_tile_count,
        triton.cdiv(problem.channel_count, tile.block_k),
        _get_layout(problem.geometry, problem.dot_precision),
        box,
        **tile.launch_options,
    )
    _launch_pooling(kernels.pool_kernel, problem, problem.output_size, sums, y, argmax)


def unpool(problem: Problem, grad: Tensor, argmax: Tensor | None) -> Tensor:
    """Return the gradient of the tap groups, (tap groups, images, anchor rows, anchor columns, filters)."""
    sums = _allocate_sums(problem, grad)
    _launch_pooling(kernels.unpool_kernel, problem, problem.anchor_size, grad, argmax, sums)
    return sums


def compute_input_grad(
    tile: TileConfig, problem: Problem, upstream: Upstream, x: Tensor, weight: Tensor, out: Tensor
) -> Tensor:
    box, box_counts = _choose_box(tile.block_m, len(x), problem.input_size)
    channel_tile_count = triton.cdiv(problem.channel_count, tile.block_n)
    kernels.input_grad_kernel[(min(math.prod(box_counts) * channel_tile_count, tile.count_programs(x)),)](
        *_make_upstream_descriptors(problem, upstream, box, tile.block_k),
        _make_weight_descriptor(problem, weight, tile.block_k, tile.block_n),
        _make_pixel_descriptor(problem, out, box, tile.block_n),
        math.prod(box_counts),
        *box_counts[1:],
        channel_tile_count,
        triton.cdiv(problem.filter_count, tile.block_k),
        _get_layout(problem.geometry, problem.dot_precision),
        box,
        problem.geometry.meta[1] if isinstance(upstream, tuple) else 1,
        **tile.launch_options,
    )
    return out


def compute_weight_grad(
    tile: TileConfig, problem: Problem, upstream: Upstream, x: Tensor, weight: Tensor
) -> Tensor:
    geometry, filter_count, channel_count = problem.geometry, problem.filter_count, problem.channel_count
    tap_count = geometry.meta[1] if isinstance(upstream, tuple) or _accumulates_tap_rows(problem) else 1
    box, box_counts = _choose_box(tile.block_k, len(x), problem.input_size)
    tile_count = triton.cdiv(filter_count, tile.block_m) * triton.cdiv(channel_count, tile.block_n)
    grid = geometry.tap_count // tap_count, tile_count
    split_count, step_count = tile.split_reduction(math.prod(box_counts), grid, x)
    partial_sums = x.new_empty(split_count, filter_count, *geometry.meta, channel_count, dtype=torch.float32)
    kernels.weight_grad_kernel[(*grid, split_count)](
        *_make_upstream_descriptors(problem, upstream, box, tile.block_m),
        _make_pixel_descriptor(problem, x, box, tile.block_n),
        partial_sums,
        filter_count,
        channel_count,
        *box_counts[1:],
        step_count,
        _get_layout(geometry, problem.dot_precision),
        box,
        tap_count,
        **tile.launch_options,
    )
    return (partial_sums.sum(0) if split_count > 1 else partial_sums[0]).permute(0, 3, 1, 2)


def _list_tiles(
    problem: Problem, tiles: tuple[TileConfig, ...], fused: bool = False
) -> tuple[TileConfig, ...]:
    geometry = problem.geometry
    # Tensor descriptors need strides that are multiples of 16 bytes.
    is_aligned = math.gcd(problem.channel_count, problem.filter_count) * problem.dtype.itemsize % 16 == 0
    is_small = geometry.expanded_product_count <= MAX_WINDOW_TERMS
    if not (geometry.can_share_taps and is_aligned and is_small):
        return ()
    if fused:
        is_one_pool = len(geometry.pools) == 1 and geometry.member_count <= 4
        is_narrow = problem.channel_count <= MAX_FUSED_CHANNELS and problem.filter_count % 16 == 0
        return tiles if is_one_pool and is_narrow and _fits_tap_row(problem) else ()
    return (FLOAT32_TILE,) if problem.dtype == torch.float32 else tiles


def _accumulates_tap_rows(problem: Problem) -> bool:
    """Return whether one tap's tile is so narrow that a row of taps should share each load of the input."""
    return problem.channel_count <= 64 and _fits_tap_row(problem)


def _fits_tap_row(problem: Problem) -> bool:
    """Return whether the operands for a whole row of taps fit into registers."""
    return problem.has_tma and problem.geometry.meta[1] <= 4 and problem.dtype != torch.float32


@cache
def _choose_box(pixel_count: int, batch_size: int, size: Pair) -> tuple[Box, Box]:
    """Return the box of `pixel_count` pixels that tiles a batch with the least waste, and its counts.

    Among equals the box with the most images wins, so that most layers of a network share compiled kernels.
    """
    side_lengths = [2**exponent for exponent in reversed(range(pixel_count.bit_length()))]
    boxes = [
        (a, pixel_count // (a * b), b) for a, b in product(side_lengths, side_lengths) if a * b <= pixel_count
    ]

    def count_boxes(box: Box) -> Box:
        return triton.cdiv(batch_size, box[0]), triton.cdiv(size[0], box[1]), triton.cdiv(size[1], box[2])

    best_box = min(boxes, key=lambda box: (math.prod(count_boxes(box)), -box[0], max(box[1:])))
    return best_box, count_boxes(best_box)


def _make_pixel_descriptor(problem: Problem, tensor: Tensor, box: Box, channel_block: int) -> Blocks:
    # Strides come from the shape, because torch reports any stride for an axis of size 1.
    batch_size, channel_count, height, width = tensor.shape
    shape, strides = (
        (height, width, batch_size, channel_count),
        (width * channel_count, channel_count, height * width * channel_count, 1),
    )
    return create_block_descriptor(tensor, shape, strides, (*box[1:], box[0], channel_block), problem.has_tma)


def _make_sum_descriptor(problem: Problem, sums: Tensor, box: Box, filter_block: int) -> Blocks:
    view = sums.movedim(1, 3)
    return create_block_descriptor(
        view, view.shape, view.stride(), (1, *box[1:], box[0], filter_block), problem.has_tma
    )


def _make_weight_descriptor(
    problem: Problem, weight: Tensor, filter_block: int, channel_block: int
) -> Blocks:
    tap_count, channel_count = problem.geometry.tap_count, problem.channel_count
    shape, strides = (
        (tap_count, problem.filter_count, channel_count),
        (channel_count, tap_count * channel_count, 1),
    )
    return create_block_descriptor(weight, shape, strides, (1, filter_block, channel_block), problem.has_tma)


def _make_upstream_descriptors(
    problem: Problem, upstream: Upstream, box: Box, filter_block: int
) -> list[Blocks | None]:
    if isinstance(upstream, tuple):
        return [_make_pixel_descriptor(problem, tensor, box, filter_block) for tensor in upstream]
    return [_make_sum_descriptor(problem, upstream, box, filter_block), None]


def _allocate_sums(problem: Problem, like: Tensor) -> Tensor:
    return like.new_empty(
        len(problem.geometry.tap_groups), len(like), *problem.anchor_size, problem.filter_count
    )


def _launch_pooling(
    kernel: triton.JITFunction, problem: Problem, size: Pair, *tensors: Tensor | None
) -> None:
    """Launch `kernel` over the filters of all the pixels or anchors in a batch of maps of `size`."""
    block_n = min(triton.next_power_of_2(problem.filter_count), 128)
    block_m = 1024 // block_n
    row_tile_count = triton.cdiv(problem.batch_size * size[0] * size[1], block_m)
    layout = _get_layout(problem.geometry, problem.dot_precision)
    kernel[(row_tile_count * triton.cdiv(problem.filter_count, block_n),)](
        *tensors,
        problem.batch_size,
        *problem.output_size,
        layout,
        problem.filter_count,
        block_m,
        block_n,
        maxnreg=MAX_REGISTERS,
    )


@cache
def _get_layout(geometry: Geometry, precision: str) -> Layout:
    max_offset = geometry.offsets[0] - 1, geometry.offsets[1] - 1
    windows = [window for pool in geometry.pools for window in pool]
    group_of_tap = {tap: group for group, (taps, _) in enumerate(geometry.tap_groups) for tap in taps}
    last_taps = {taps[-1] for taps, _ in geometry.tap_groups}
    return Layout(
        tap_count=geometry.tap_count,
        meta=geometry.meta,
        kernel=geometry.kernel,
        pool=geometry.pool,
        padding=geometry.padding,
        slack=max_offset,
        origin=(geometry.padding[0] + max_offset[0], geometry.padding[1] + max_offset[1]),
        pools=geometry.pools,
        tap_order=tuple(group_of_tap),
        finished_groups=tuple(group if tap in last_taps else -1 for tap, group in group_of_tap.items()),
        tap_groups=tuple(group_of_tap[tap] for tap in range(geometry.tap_count)),
        group_windows=tuple(tuple(map(windows.index, members)) for _, members in geometry.tap_groups),
        window_groups=tuple(
            tuple(geometry.window_groups[window] for window in pool) for pool in geometry.pools
        ),
        precision=precision,
    )
