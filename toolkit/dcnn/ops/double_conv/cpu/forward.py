"""The forward kernel: one matmul for all taps, then window sums and pooling while its result is in cache."""

import math
import operator
from functools import reduce

from dcnn.ops.codegen.control_flow import CACHE_LINE_BYTES, Variable, Worker, emit_for, emit_while
from dcnn.ops.codegen.values import (
    Pointer,
    Value,
    ceil_div,
    interleave,
    maximum,
    minimum,
    reduce_argmax,
    to_index,
    where,
)
from dcnn.ops.double_conv.cpu.matmul import MatmulMicrokernel
from dcnn.ops.double_conv.cpu.plan import Plan


def forward_kernel(
    worker: Worker,
    plan: Plan,
    x: Pointer,
    weight: Pointer,
    y: Pointer,
    argmax_indices: Pointer | None,
    batch_size: Value,
    height: Value,
    width: Value,
    rows_per_task: Value,
) -> None:
    """Compute `rows_per_task` output rows, which may span images, of one block of meta filters per task."""
    geometry = plan.geometry
    out_height, out_width = height + geometry.growth[0], width + geometry.growth[1]
    matmul = MatmulMicrokernel(plan, plan.column_count, plan.channel_count // plan.pack_factor)
    panels = worker.allocate_scratch(plan.accumulator_dtype, matmul.packed_size)
    ring = _RingBuffer(worker, matmul, panels, x, batch_size * height, width)

    for task in worker.iter_tasks(ceil_div(batch_size * out_height, rows_per_task) * plan.block_count):
        first_row = task // plan.block_count * rows_per_task
        first_filter = task % plan.block_count * plan.block_size
        _pack_filters(matmul, weight + first_filter * (geometry.tap_count * plan.channel_count), panels)
        ring.next_pixel.set(0)
        for row in emit_for(minimum(first_row + rows_per_task, batch_size * out_height), start=first_row):
            image_top, top = row // out_height * height, row % out_height - geometry.padding[0]
            ring.skip_to((image_top + minimum(maximum(top, 0), height)) * width)
            patch_rows = [
                ring.get_row(image_top + top + i, in_bounds=(top + i >= 0) & (top + i < height))
                for i in range(geometry.kernel[0])
            ]
            for column in emit_for(out_width):
                right = minimum(column + geometry.kernel[1] - geometry.padding[1], width)
                patch_end = (image_top + top + geometry.halo[0]) * width + right
                ring.fill_to(minimum(patch_end, (image_top + height) * width))
                patch = [patch_row + column * ring.pixel_stride for patch_row in patch_rows]
                maxima, argmax = _pool_windows(plan, patch, ring.pixel_stride)
                offset = (row * out_width + column) * plan.out_channels + first_filter * len(geometry.pools)
                (y + offset).store(maxima)
                if argmax_indices is not None:
                    (argmax_indices + offset).store(argmax)


class _RingBuffer:
    """The tap products of the most recent input rows. Zero columns and one zero row serve as the padding."""

    def __init__(
        self,
        worker: Worker,
        matmul: MatmulMicrokernel,
        panels: Pointer,
        x: Pointer,
        input_row_count: Value,
        width: Value,
    ) -> None:
        plan = matmul.plan
        self.matmul, self.panels, self.x, self.last_pixel = matmul, panels, x, input_row_count * width - 1
        self.width, self.padding, self.next_pixel = width, plan.geometry.padding[1], Variable(0)
        self.pixel_stride = matmul.padded_column_count
        self.row_stride = (width + 2 * self.padding) * self.pixel_stride
        # The matmul computes `matmul.row_count` pixels at a time, so it can write past the current patch.
        self.row_count = ceil_div(to_index(matmul.row_count - 1), width) + plan.geometry.kernel[0]
        self.buffer = worker.allocate_scratch(plan.accumulator_dtype, (self.row_count + 1) * self.row_stride)

    def get_row(self, input_row: Value, in_bounds: Value) -> Pointer:
        return self.buffer + where(in_bounds, input_row % self.row_count, self.row_count) * self.row_stride

    def skip_to(self, pixel: Value) -> None:
        self.next_pixel.set(maximum(self.next_pixel.get(), pixel))

    def fill_to(self, pixel: Value) -> None:
        for _ in emit_while(lambda: self.next_pixel.get() < pixel):
            self._compute_products(self.next_pixel.get())
            self.next_pixel.set(self.next_pixel.get() + self.matmul.row_count)

    def _compute_products(self, pixel: Value) -> None:
        matmul, channel_count = self.matmul, self.matmul.plan.channel_count
        inputs = [
            self.x + minimum(pixel + i, self.last_pixel) * channel_count for i in range(matmul.row_count)
        ]
        # With channel_count <= 128 the matmul is too short to hide memory latency, so prefetch the input
        # 2 * matmul.row_count pixels ahead.
        if channel_count <= 128:
            for offset in range(
                0, matmul.row_count * channel_count, CACHE_LINE_BYTES // self.x.dtype.itemsize
            ):
                (self.x + ((pixel + 2 * matmul.row_count) * channel_count + offset)).prefetch()
        row, column = pixel // self.width % self.row_count, pixel % self.width
        destinations = []
        for _ in inputs:
            pixel_offset = row * self.row_stride + (column + self.padding) * self.pixel_stride
            destinations.append(self.buffer + pixel_offset)
            is_row_end = (column + 1).equals(self.width)
            column = where(is_row_end, 0, column + 1)
            row = where(is_row_end, where((row + 1).equals(self.row_count), 0, row + 1), row)
        for panel_start in emit_for(self.pixel_stride, step=matmul.panel_width):
            outputs = [destination + panel_start for destination in destinations]
            matmul.multiply(inputs, self.panels + panel_start * matmul.depth, outputs, matmul.depth)


def _pack_filters(matmul: MatmulMicrokernel, filters: Pointer, panels: Pointer) -> None:
    """Transpose a block of meta filters into `panels`, the matrix (channel, column)."""
    plan, words = matmul.plan, filters.view(matmul.plan.accumulator_dtype)
    block_size, chunk_size = plan.block_size, math.gcd(matmul.depth, plan.lane_count)
    filter_stride = plan.geometry.tap_count * matmul.depth
    for tap in emit_for(plan.geometry.tap_count):
        for depth_index in emit_for(matmul.depth, step=chunk_size):
            source = words + (tap * matmul.depth + depth_index)
            transposed = interleave(
                [(source + k * filter_stride).load(chunk_size) for k in range(block_size)]
            )
            destination = matmul.get_address(panels, depth_index, tap * block_size)
            for i in range(chunk_size):
                (destination + i * matmul.panel_width).store(
                    transposed[i * block_size : (i + 1) * block_size]
                )


def get_windows_per_vector(plan: Plan) -> int:
    """Return how many horizontally adjacent windows, whose taps are contiguous, are summed in one vector."""
    return math.gcd(plan.geometry.offsets[1], plan.lane_count // plan.block_size)


def _pool_windows(plan: Plan, patch: list[Pointer], pixel_stride: int) -> tuple[Value, Value]:
    """Return one pixel's outputs for a block, and the corner tap of each maximal window."""
    geometry, block_size, windows_per_vector = plan.geometry, plan.block_size, get_windows_per_vector(plan)
    responses: dict[int, Value] = {}
    for corner in geometry.windows[::windows_per_vector]:
        terms = [
            patch[i] + (j * pixel_stride + (corner + shift) * block_size) for i, j, shift in geometry.terms
        ]
        window_sums = reduce(operator.add, (term.load(windows_per_vector * block_size) for term in terms))
        for n in range(windows_per_vector):
            responses[corner + n] = window_sums[n * block_size : (n + 1) * block_size]

    pooled = [reduce_argmax([responses[corner] for corner in pool], pool) for pool in geometry.pools]
    maxima, corners = zip(*pooled, strict=True)
    return interleave(maxima), interleave(corners)
