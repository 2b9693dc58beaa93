"""Dense backward kernels: scatter the output gradient to the tap products, then run a matmul.

They cost z′² multiply-adds for any pool size, and bfloat16 computes two per instruction and lane.
"""

import math
import operator
from collections import defaultdict
from functools import partial, reduce

import torch

from dcnn.ops.codegen.control_flow import Worker, emit_for
from dcnn.ops.codegen.values import Index, Pointer, Value, ceil_div, interleave, minimum, where
from dcnn.ops.double_conv.cpu.matmul import MatmulMicrokernel
from dcnn.ops.double_conv.cpu.plan import Plan
from dcnn.ops.double_conv.cpu.tiles import Tile, Tiling

# In pixels, halo included.
TILE_CAPACITY = 400


def input_gradient_kernel(
    worker: Worker,
    plan: Plan,
    grad: Pointer,
    argmax_indices: Pointer | None,
    weight: Pointer,
    x_grad: Pointer,
    batch_size: Value,
    height: Value,
    width: Value,
) -> None:
    """Compute one tile of `x_grad` per task."""
    tiling = Tiling(batch_size, height, width, plan.geometry.halo, TILE_CAPACITY)
    matmul = MatmulMicrokernel(plan, plan.channel_count, plan.column_count // plan.pack_factor)
    sum_stride, row_count = matmul.padded_column_count, matmul.row_count
    chunk_size = math.gcd(plan.channel_count, matmul.panel_width)
    tap_grads = _TapGradients(worker, plan, grad, argmax_indices, extra_row_count=row_count)
    panels = worker.allocate_scratch(plan.accumulator_dtype, matmul.packed_size)
    sums = worker.allocate_scratch(plan.accumulator_dtype, (TILE_CAPACITY + row_count) * sum_stride)

    for task in worker.iter_tasks(tiling.tile_count):
        tile = tiling.get_tile(task)
        sums.fill_zeros((tile.pixel_count + row_count) * sum_stride)
        for first_filter in emit_for(plan.filter_count, step=plan.block_size):
            tap_grads.compute(tile, first_filter)
            for depth_index in emit_for(matmul.depth):
                matmul.pack_rows(panels, depth_index, partial(_get_tap_address, plan, weight, first_filter))
            for panel_start in emit_for(sum_stride, step=matmul.panel_width):
                for tile_index in emit_for(tile.pixel_count, step=row_count):
                    rows = [tap_grads.get_row(tile_index + i) for i in range(row_count)]
                    outputs = [sums + ((tile_index + i) * sum_stride + panel_start) for i in range(row_count)]
                    panel = panels + panel_start * matmul.depth
                    matmul.multiply(rows, panel, outputs, matmul.depth, accumulate=True)
        for tile_index, batch_index, _ in tile.iter_pixels():
            for channel in emit_for(plan.channel_count, step=chunk_size):
                destination = x_grad + (batch_index * plan.channel_count + channel)
                destination.store((sums + (tile_index * sum_stride + channel)).load(chunk_size))


def weight_gradient_kernel(
    worker: Worker,
    plan: Plan,
    grad: Pointer,
    argmax_indices: Pointer | None,
    x: Pointer,
    partial_grads: Pointer,
    batch_size: Value,
    height: Value,
    width: Value,
    shard_count: Value,
) -> None:
    """Sum one block of meta filters over one shard of the tiles per task, into `partial_grads[shard]`."""
    channel_count, block_size, pack_factor = plan.channel_count, plan.block_size, plan.pack_factor
    tiling = Tiling(batch_size, height, width, plan.geometry.halo, TILE_CAPACITY)
    matmul = MatmulMicrokernel(plan, plan.column_count, TILE_CAPACITY // pack_factor)
    sum_stride, row_count = matmul.padded_column_count, min(matmul.row_count, channel_count)
    chunk_size = math.gcd(channel_count, plan.lane_count)
    # One extra cache line per pixel keeps consecutive pixels out of the same cache set.
    input_stride = channel_count + 16
    tap_grads = _TapGradients(worker, plan, grad, argmax_indices, extra_row_count=1)
    panels = worker.allocate_scratch(plan.accumulator_dtype, matmul.packed_size)
    batch_indices = worker.allocate_scratch(torch.int64, TILE_CAPACITY)
    inputs = worker.allocate_scratch(plan.accumulator_dtype, matmul.depth * input_stride)
    sums = worker.allocate_scratch(plan.accumulator_dtype, (channel_count + row_count) * sum_stride)

    for task in worker.iter_tasks(shard_count * plan.block_count):
        shard, first_filter = task // plan.block_count, task % plan.block_count * block_size
        sums.fill_zeros((channel_count + row_count) * sum_stride)
        for tile in tiling.iter_shard(shard, shard_count):
            tap_grads.compute(tile, first_filter)
            # With an odd pixel count, this zero row completes the last bfloat16 pair.
            tap_grads.get_row(tile.pixel_count).fill_zeros(plan.column_count)
            for tile_index, batch_index, _ in tile.iter_pixels():
                (batch_indices + tile_index).store(batch_index)
            depth = ceil_div(tile.pixel_count, pack_factor)
            for k in emit_for(depth):
                matmul.pack_rows(panels, k, tap_grads.get_row)
                tile_indices = [
                    minimum(k * pack_factor + i, tile.pixel_count - 1) for i in range(pack_factor)
                ]
                pixels = [x + (batch_indices + index).load_index() * channel_count for index in tile_indices]
                for channel in emit_for(channel_count, step=chunk_size):
                    words = interleave([(pixel + channel).load_raw(chunk_size) for pixel in pixels])
                    (inputs + (k * input_stride + channel)).view(plan.dtype).store(words)
            for panel_start in emit_for(sum_stride, step=matmul.panel_width):
                for channel in emit_for(channel_count, step=row_count):
                    rows = [inputs + (channel + i) for i in range(row_count)]
                    outputs = [sums + ((channel + i) * sum_stride + panel_start) for i in range(row_count)]
                    panel = panels + panel_start * matmul.depth
                    matmul.multiply(rows, panel, outputs, depth, input_stride, accumulate=True)

        for tap in emit_for(plan.geometry.tap_count):
            for channel in emit_for(channel_count, step=chunk_size):
                source = sums + (channel * sum_stride + tap * block_size)
                transposed = interleave(
                    [(source + i * sum_stride).load(block_size) for i in range(chunk_size)]
                )
                for n in range(block_size):
                    block_start = shard * plan.filter_count + first_filter
                    destination = _get_tap_address(plan, partial_grads, block_start, tap * block_size + n)
                    (destination + channel).store(transposed[n * chunk_size : (n + 1) * chunk_size])


def _get_tap_address(plan: Plan, weight: Pointer, first_filter: Value, column: Index) -> Pointer:
    """Return the address of the channels of matmul `column` in the block that starts at `first_filter`."""
    tap_index = (
        first_filter + column % plan.block_size
    ) * plan.geometry.tap_count + column // plan.block_size
    return weight + tap_index * plan.channel_count


class _TapGradients:
    """The gradient of the tap products, (pixel, column), for one input tile and one block of meta filters."""

    def __init__(
        self, worker: Worker, plan: Plan, grad: Pointer, argmax_indices: Pointer | None, extra_row_count: int
    ) -> None:
        self.plan, self.grad, self.argmax_indices = plan, grad, argmax_indices
        self.window_offsets = {corner: n * plan.block_size for n, corner in enumerate(plan.geometry.windows)}
        self.pixel_stride = len(self.window_offsets) * plan.block_size
        self.response_grads = worker.allocate_scratch(
            plan.accumulator_dtype, TILE_CAPACITY * self.pixel_stride
        )
        self.buffer = worker.allocate_scratch(
            plan.dtype, (TILE_CAPACITY + extra_row_count) * plan.column_count
        )

    def get_row(self, tile_index: Index) -> Pointer:
        return self.buffer + tile_index * self.plan.column_count

    def compute(self, tile: Tile, first_filter: Value) -> None:
        """Fill each tap with the sum of the response gradients of all windows that read it."""
        geometry, block_size = self.plan.geometry, self.plan.block_size
        self._unpool_gradient(tile, first_filter)
        for tile_index, _, buffer_index in tile.iter_pixels():
            sources_by_tap = defaultdict(list)
            for i, j, shift in geometry.terms:
                output_row_start = buffer_index + (geometry.halo[0] - i) * tile.tiling.row_stride
                pixel_grads = (
                    self.response_grads + (output_row_start + (geometry.halo[1] - j)) * self.pixel_stride
                )
                for corner, offset in self.window_offsets.items():
                    sources_by_tap[corner + shift].append(pixel_grads + offset)
            for tap, sources in sources_by_tap.items():
                total = reduce(operator.add, (source.load(block_size) for source in sources))
                (self.get_row(tile_index) + tap * block_size).store(total)

    def _unpool_gradient(self, tile: Tile, first_filter: Value) -> None:
        """Fill `response_grads` for each window at every output pixel that reads `tile`."""
        plan, geometry, pool_count = self.plan, self.plan.geometry, len(self.plan.geometry.pools)
        out_height, out_width = (
            tile.tiling.height + geometry.growth[0],
            tile.tiling.width + geometry.growth[1],
        )
        padding = geometry.halo[0] - geometry.padding[0], geometry.halo[1] - geometry.padding[1]
        for buffer_index, batch_index, in_bounds in tile.iter_buffer(out_height, out_width, padding):
            offset = batch_index * plan.out_channels + first_filter * pool_count
            output_grads = where(in_bounds, (self.grad + offset).load(plan.block_size * pool_count), 0)
            for n, pool in enumerate(geometry.pools):
                for corner in pool:
                    window_grad = output_grads[n::pool_count]
                    if self.argmax_indices is not None:
                        argmax = (self.argmax_indices + offset).load(plan.block_size * pool_count)
                        window_grad = where(argmax[n::pool_count].equals(corner), window_grad, 0)
                    window_offset = buffer_index * self.pixel_stride + self.window_offsets[corner]
                    (self.response_grads + window_offset).store(window_grad)
