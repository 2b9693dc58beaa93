"""Sparse backward kernels: only a pool's maximal window has a gradient, so an output costs z² multiply-adds.

Lanes run along one row of a patch, over a slice of the input channels. Every multiply-add loads one operand
from memory, so the buffers are sized to keep that operand in the L1 cache.
"""

import math
from collections.abc import Iterator

import torch

from dcnn.ops.codegen.control_flow import Variable, Worker, emit_for
from dcnn.ops.codegen.values import (
    Index,
    Pointer,
    Value,
    ceil_div,
    concatenate,
    full,
    minimum,
    multiply_add,
    to_index,
    where,
)
from dcnn.ops.double_conv.cpu.plan import Plan
from dcnn.ops.double_conv.cpu.tiles import Tiling

L1_BYTES = 32 * 1024


def get_slice_width(plan: Plan) -> int:
    """Return the number of input channels per slice: up to two vectors, if the patch fits in registers."""
    if plan.channel_count < plan.lane_count:
        return plan.channel_count
    vector_count = 2 if 2 * len(plan.geometry.terms) < plan.processor.register_count else 1
    return math.gcd(plan.channel_count, plan.lane_count * vector_count)


class _PatchAccumulator:
    """z × z × `slice_width` sums in registers."""

    def __init__(self, plan: Plan, slice_width: int) -> None:
        self.slice_width, self.lane_count = slice_width, plan.lane_count
        self.row_size = plan.geometry.kernel[1] * slice_width
        self.offsets = range(0, self.row_size, self.lane_count)
        zeros = full(self.lane_count, 0, plan.accumulator_dtype)
        self.rows = [[Variable(zeros) for _ in self.offsets] for _ in range(plan.geometry.kernel[0])]

    def add_scaled(self, scale: Pointer, source: Pointer, row_stride: Index) -> None:
        """Add `scale` times the patch at `source`. Lanes past `row_size` hold unspecified values."""
        factor = scale.load(1).broadcast(self.lane_count)
        for i, row in enumerate(self.rows):
            for offset, accumulator in zip(self.offsets, row, strict=True):
                values = (source + (i * row_stride + offset)).load(self.lane_count)
                accumulator.set(multiply_add(factor, values, accumulator.get()))

    def flush(self, destination: Pointer, row_stride: int) -> None:
        """Add the whole patch to `destination`."""
        for i, row in enumerate(self.rows):
            for offset, accumulator in zip(self.offsets, row, strict=True):
                (destination + (i * row_stride + offset)).accumulate(
                    accumulator.get()[: self.row_size - offset]
                )

    def flush_column(self, destination: Pointer, row_stride: Value) -> None:
        """Add the first column to `destination`, and shift the other columns left by one."""
        for i, row in enumerate(self.rows):
            values = concatenate([accumulator.get() for accumulator in row])
            (destination + i * row_stride).accumulate(values[: self.slice_width])
            for offset, accumulator in zip(self.offsets, row, strict=True):
                lanes = range(offset + self.slice_width, offset + self.slice_width + self.lane_count)
                accumulator.set(values.shuffle_lanes(n if n < self.row_size else len(values) for n in lanes))


def input_gradient_kernel(
    worker: Worker,
    plan: Plan,
    grad: Pointer,
    argmax_indices: Pointer,
    weight: Pointer,
    x_grad: Pointer,
    batch_size: Value,
    height: Value,
    width: Value,
) -> None:
    """Compute one channel slice of a few images per task. A patch of sums slides along each output row."""
    geometry, pool_count, slice_width = plan.geometry, len(plan.geometry.pools), get_slice_width(plan)
    slice_count, filter_stride = plan.channel_count // slice_width, geometry.tap_count * slice_width
    max_block_size = min(L1_BYTES // (filter_stride * plan.accumulator_dtype.itemsize), 32 // pool_count)
    block_size = _find_largest_divisor(plan.filter_count, max_block_size)
    out_height, out_width = height + geometry.growth[0], width + geometry.growth[1]
    row_stride = (width + 2 * geometry.padding[1]) * slice_width
    image_stride = (height + 2 * geometry.padding[0]) * row_stride
    images_per_task = minimum(ceil_div(to_index(2048), out_height * out_width), batch_size)
    filters = worker.allocate_scratch(plan.accumulator_dtype, block_size * filter_stride + plan.lane_count)
    sums = worker.allocate_scratch(plan.accumulator_dtype, images_per_task * image_stride)

    for task in worker.iter_tasks(ceil_div(batch_size, images_per_task) * slice_count):
        first_image, channel = task // slice_count * images_per_task, task % slice_count * slice_width
        image_count = minimum(images_per_task, batch_size - first_image)
        sums.fill_zeros(image_count * image_stride)
        for first_filter in emit_for(plan.filter_count, step=block_size):
            for tap in emit_for(block_size * geometry.tap_count):
                source = weight + ((first_filter * geometry.tap_count + tap) * plan.channel_count + channel)
                (filters + tap * slice_width).store(source.load(slice_width))
            for image in emit_for(image_count):
                for row in emit_for(out_height):
                    row_sums = sums + (image * image_stride + row * row_stride)
                    patch = _PatchAccumulator(plan, slice_width)
                    for column in emit_for(out_width):
                        pixel = ((first_image + image) * out_height + row) * out_width + column
                        offset = pixel * plan.out_channels + first_filter * pool_count
                        for tensor in (grad, argmax_indices):
                            (tensor + (offset + 4 * plan.out_channels)).prefetch()
                        for n in range(block_size * pool_count):
                            corner = (argmax_indices + offset + n).load_index()
                            window = filters + n // pool_count * filter_stride + corner * slice_width
                            patch.add_scaled(grad + offset + n, window, geometry.meta[1] * slice_width)
                        patch.flush_column(row_sums + column * slice_width, row_stride)
                    for halo_column in range(geometry.halo[1]):
                        patch.flush_column(row_sums + (out_width + halo_column) * slice_width, row_stride)

        for image in emit_for(image_count):
            for row in emit_for(height):
                row_sums = sums + (image * image_stride + (row + geometry.padding[0]) * row_stride)
                for column in emit_for(width):
                    pixel = ((first_image + image) * height + row) * width + column
                    total = (row_sums + (column + geometry.padding[1]) * slice_width).load(slice_width)
                    (x_grad + (pixel * plan.channel_count + channel)).store(total)


def weight_gradient_kernel(
    worker: Worker,
    plan: Plan,
    grad: Pointer,
    argmax_indices: Pointer,
    x: Pointer,
    partial_grads: Pointer,
    batch_size: Value,
    height: Value,
    width: Value,
    shard_count: Value,
) -> None:
    """Sum one block of meta filters over one shard of the tiles per task, into `partial_grads[shard]`.

    A tile's gradients are first sorted into one bucket per window, so that its sums stay in registers.
    """
    geometry, pool_count, slice_width = plan.geometry, len(plan.geometry.pools), get_slice_width(plan)
    channel_count, dtype = plan.channel_count, plan.accumulator_dtype
    # Not a power of two, or all buckets would map to the same cache set.
    capacity = L1_BYTES // (max(slice_width, plan.lane_count) * dtype.itemsize) + 8
    out_height, out_width = height + geometry.growth[0], width + geometry.growth[1]
    tiling = Tiling(batch_size, out_height, out_width, geometry.halo, capacity)
    block_size = _find_largest_divisor(plan.filter_count, min(256 // len(geometry.windows), 64))
    block_count, taps_per_block = plan.filter_count // block_size, block_size * geometry.tap_count
    # A bucket entry has two words: an output gradient, and the offset of its patch in `inputs`.
    entries = worker.allocate_scratch(dtype, block_size * len(geometry.windows) * capacity * 2)
    bucket_ends = worker.allocate_scratch(torch.int32, taps_per_block)
    inputs = worker.allocate_scratch(dtype, capacity * slice_width + plan.lane_count)
    sums = worker.allocate_scratch(dtype, taps_per_block * channel_count)

    def iter_buckets() -> Iterator[tuple[Value, Value]]:
        """Yield each window's corner tap within the block, and its bucket's first word in `entries`."""
        for k in emit_for(block_size):
            for top in emit_for(geometry.offsets[0]):
                for left in emit_for(geometry.offsets[1]):
                    bucket = (k * geometry.offsets[0] + top) * geometry.offsets[1] + left
                    yield k * geometry.tap_count + top * geometry.meta[1] + left, bucket * (capacity * 2)

    for task in worker.iter_tasks(shard_count * block_count):
        shard, first_filter = task // block_count, task % block_count * block_size
        sums.fill_zeros(taps_per_block * channel_count)
        for tile in tiling.iter_shard(shard, shard_count):
            for corner, bucket_start in iter_buckets():
                (bucket_ends + corner).store(bucket_start)
            for _, batch_index, buffer_index in tile.iter_pixels():
                offset = batch_index * plan.out_channels + first_filter * pool_count
                for n in emit_for(block_size * pool_count):
                    corner = (
                        n // pool_count * geometry.tap_count + (argmax_indices + (offset + n)).load_index()
                    )
                    bucket_end = bucket_ends + corner
                    entry_offset = bucket_end.load_index()
                    bucket_end.store(entry_offset + 2)
                    (entries + entry_offset).store((grad + (offset + n)).load(1))
                    (entries + entry_offset + 1).view(torch.int32).store(buffer_index * slice_width)

            for channel in emit_for(channel_count, step=slice_width):
                for buffer_index, batch_index, in_bounds in tile.iter_buffer(height, width, geometry.padding):
                    values = (x + (batch_index * channel_count + channel)).load(slice_width)
                    (inputs + buffer_index * slice_width).store(where(in_bounds, values, 0))
                for corner, bucket_start in iter_buckets():
                    patch = _PatchAccumulator(plan, slice_width)
                    for entry_offset in emit_for(
                        (bucket_ends + corner).load_index(), start=bucket_start, step=2
                    ):
                        source = inputs + (entries + entry_offset + 1).view(torch.int32).load_index()
                        patch.add_scaled(entries + entry_offset, source, tiling.row_stride * slice_width)
                    window_sums = sums + (channel * taps_per_block + corner * slice_width)
                    patch.flush(window_sums, geometry.meta[1] * slice_width)

        for tap in emit_for(taps_per_block):
            tap_index = (shard * plan.filter_count + first_filter) * geometry.tap_count + tap
            tap_grad = partial_grads + tap_index * channel_count
            for channel in emit_for(channel_count, step=slice_width):
                destination = tap_grad + channel
                destination.store((sums + (channel * taps_per_block + tap * slice_width)).load(slice_width))


def _find_largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(max(limit, 1), 0, -1) if number % divisor == 0)
