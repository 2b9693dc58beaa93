"""Shared taps on tensor cores.

An anchor is one placement of a whole meta filter on the padded image. Each window of that placement belongs
to another output pixel, but all read the same products. So each group of taps is multiplied once per anchor,
into `sums`, (tap groups, images, anchor rows, anchor columns, filters). Pooling adds up the groups
of each window.

A tile of pixels is a box of (images, rows, columns), so a tap only shifts the box, and reads past an edge
return the zeros of the padding.

Triton passes a flattened box to the tensor cores without a copy only as the right operand of a product, or if
the box spans images alone. So the weights are the left operand, and descriptors order their axes as
(rows, columns, images, channels).
"""

# mypy: ignore-errors

import triton
import triton.language as tl

from dcnn.ops.double_conv.cuda.blocks import load_matrix, store_matrix
from dcnn.ops.double_conv.cuda.primitives import get_table_entry, select_member, store_maximum, unravel_index


@triton.jit
def _locate_box(index, box_rows, box_columns, BOX: tl.constexpr):
    """Return the first (image, row, column) of a box, in a grid of `box_rows` × `box_columns` per image."""
    image, row, column = unravel_index(index, box_rows, box_columns)
    return image * BOX[0], row * BOX[1], column * BOX[2]


@triton.jit(do_not_specialize=["box_count", "box_rows", "box_columns", "filter_tiles", "slice_count"])
def forward_kernel(
    x,
    weight,
    sums,
    box_count,
    box_rows,
    box_columns,
    filter_tiles,
    slice_count,
    LAYOUT: tl.constexpr,
    BOX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Fill `sums`. One loop runs over tiles, taps and channel slices, so the pipeline never drains."""
    tile_count = tl.cdiv(box_count * filter_tiles - tl.program_id(0), tl.num_programs(0))
    tile = tl.program_id(0) - tl.num_programs(0)
    image, row, column, first_filter, tap_step, channel_slice = 0, 0, 0, 0, 0, 0
    accumulator = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for _ in range(tile_count * LAYOUT.tap_count * slice_count):
        if (tap_step == 0) & (channel_slice == 0):
            tile += tl.num_programs(0)
            image, row, column = _locate_box(tile // filter_tiles, box_rows, box_columns, BOX)
            first_filter = tile % filter_tiles * BLOCK_N
        tap, channel = get_table_entry(tl.constexpr(LAYOUT.tap_order), tap_step), channel_slice * BLOCK_K
        top, left = (
            row + tap // LAYOUT.meta[1] - LAYOUT.origin[0],
            column + tap % LAYOUT.meta[1] - LAYOUT.origin[1],
        )
        pixels = load_matrix(x, [top, left, image, channel], BLOCK_M, BLOCK_K)
        filters = load_matrix(weight, [tap, first_filter, channel], BLOCK_N, BLOCK_K)
        accumulator = tl.dot(filters, pixels.T, accumulator, input_precision=LAYOUT.precision)

        is_last_slice = channel_slice == slice_count - 1
        finished_group = get_table_entry(tl.constexpr(LAYOUT.finished_groups), tap_step)
        channel_slice = tl.where(is_last_slice, 0, channel_slice + 1)
        tap_step = tl.where(is_last_slice, (tap_step + 1) % LAYOUT.tap_count, tap_step)
        if is_last_slice & (finished_group >= 0):
            store_matrix(sums, [finished_group, row, column, image, first_filter], accumulator.T)
            accumulator = tl.zeros_like(accumulator)


@triton.jit
def _get_tile_indices(FILTERS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    tiles_per_row: tl.constexpr = (FILTERS + BLOCK_N - 1) // BLOCK_N
    rows = tl.program_id(0) // tiles_per_row * BLOCK_M + tl.arange(0, BLOCK_M)
    return rows, tl.program_id(0) % tiles_per_row * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit(do_not_specialize=["images", "height", "width"])
def pool_kernel(
    sums_ptr,
    y_ptr,
    argmax_ptr,
    images,
    height,
    width,
    LAYOUT: tl.constexpr,
    FILTERS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Add up the tap groups of each window, and pool the windows. `height` and `width` are the output's."""
    pixels, filters = _get_tile_indices(FILTERS, BLOCK_M, BLOCK_N)
    image, row, column = unravel_index(pixels, height, width)
    anchor_height, anchor_width = height + LAYOUT.slack[0], width + LAYOUT.slack[1]
    # The anchor whose first window belongs to this pixel. Later windows belong to earlier anchors.
    anchors = (image * anchor_height + row + LAYOUT.slack[0]) * anchor_width + column + LAYOUT.slack[1]
    pointers = sums_ptr + anchors[:, None] * FILTERS + filters[None, :]
    mask = (image < images)[:, None] & (filters < FILTERS)[None, :]
    for pool in tl.static_range(len(LAYOUT.pools)):
        responses = ()
        for member in tl.static_range(len(LAYOUT.pools[pool])):
            window = LAYOUT.pools[pool][member]
            shift = window // LAYOUT.meta[1] * anchor_width + window % LAYOUT.meta[1]
            response = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for index in tl.static_range(len(LAYOUT.window_groups[pool][member])):
                start = LAYOUT.window_groups[pool][member][index] * images * anchor_height * anchor_width
                response += tl.load(pointers + (start - shift) * FILTERS, mask).to(tl.float32)
            responses += (response,)
        offsets = (pixels[:, None] * FILTERS + filters[None, :]) * len(LAYOUT.pools) + pool
        store_maximum(responses, y_ptr, argmax_ptr, offsets, mask)


@triton.jit(do_not_specialize=["images", "height", "width"])
def unpool_kernel(
    grad_ptr,
    argmax_ptr,
    sums_ptr,
    images,
    height,
    width,
    LAYOUT: tl.constexpr,
    FILTERS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Fill `sums_ptr` with the gradient of each tap group. `height` and `width` are the output's."""
    anchors, filters = _get_tile_indices(FILTERS, BLOCK_M, BLOCK_N)
    anchor_height, anchor_width = height + LAYOUT.slack[0], width + LAYOUT.slack[1]
    image, anchor_row, anchor_column = unravel_index(anchors, anchor_height, anchor_width)
    mask = (image < images)[:, None] & (filters < FILTERS)[None, :]
    window_grads = ()
    for pool in tl.static_range(len(LAYOUT.pools)):
        for member in tl.static_range(len(LAYOUT.pools[pool])):
            row = anchor_row + (LAYOUT.pools[pool][member] // LAYOUT.meta[1] - LAYOUT.slack[0])
            column = anchor_column + (LAYOUT.pools[pool][member] % LAYOUT.meta[1] - LAYOUT.slack[1])
            in_bounds = mask & ((row >= 0) & (row < height) & (column >= 0) & (column < width))[:, None]
            pixels = (image * height + row) * width + column
            offsets = (pixels[:, None] * FILTERS + filters[None, :]) * len(LAYOUT.pools) + pool
            grad = tl.load(grad_ptr + offsets, in_bounds, other=0)
            if argmax_ptr is not None:
                grad = select_member(grad, tl.load(argmax_ptr + offsets, in_bounds, other=0), member)
            window_grads += (grad.to(tl.float32),)
    for group in tl.static_range(len(LAYOUT.group_windows)):
        group_grad = window_grads[LAYOUT.group_windows[group][0]]
        for index in tl.static_range(1, len(LAYOUT.group_windows[group])):
            group_grad += window_grads[LAYOUT.group_windows[group][index]]
        rows = group * images * anchor_height * anchor_width + anchors
        tl.store(
            sums_ptr + rows[:, None] * FILTERS + filters[None, :],
            group_grad.to(sums_ptr.dtype.element_ty),
            mask,
        )


@triton.jit
def _load_tap_grads(
    upstream,
    argmax,
    first_tap,
    image,
    row,
    column,
    first_filter,
    LAYOUT: tl.constexpr,
    TAPS: tl.constexpr,
    PIXELS: tl.constexpr,
    FILTERS: tl.constexpr,
):
    """Return the (filters, pixels) gradients of the products of a box of input pixels with `TAPS` taps.

    If `argmax` is None, `upstream` describes the gradient of `sums`. Otherwise it describes that of the
    output, the taps are one row of the meta filter, and their gradients are built in registers.
    """
    grads = ()
    if argmax is None:
        for index in tl.static_range(TAPS):
            tap = first_tap + index
            top, left = (
                row + LAYOUT.origin[0] - tap // LAYOUT.meta[1],
                column + LAYOUT.origin[1] - tap % LAYOUT.meta[1],
            )
            group = get_table_entry(tl.constexpr(LAYOUT.tap_groups), tap)
            grads += (load_matrix(upstream, [group, top, left, image, first_filter], PIXELS, FILTERS, True),)
    else:
        # `terms[a * kernel columns + j]` holds what kernel column j adds through the windows of row a.
        terms = ()
        for window_row in tl.static_range(tl.constexpr(LAYOUT.pool[0])):
            kernel_row = first_tap // TAPS - window_row
            # If these windows lack the tap row, the box moves past the last image, where it reads zeros.
            source_image = tl.where(
                (kernel_row >= 0) & (kernel_row < LAYOUT.kernel[0]), image, upstream.shape[2]
            )
            for kernel_column in tl.static_range(tl.constexpr(LAYOUT.kernel[1])):
                top, left = row + LAYOUT.padding[0] - kernel_row, column + LAYOUT.padding[1] - kernel_column
                offsets = [top, left, source_image, first_filter]
                terms += (
                    (
                        load_matrix(upstream, offsets, PIXELS, FILTERS),
                        load_matrix(argmax, offsets, PIXELS, FILTERS),
                    ),
                )
        for tap_column in tl.static_range(TAPS):
            tap_grad = tl.zeros_like(terms[0][0])
            for member in tl.static_range(len(LAYOUT.pools[0])):
                if tap_column >= member % LAYOUT.pool[1]:  # noqa: SIM102 - Triton evaluates these at compile time.
                    if tap_column - member % LAYOUT.pool[1] < LAYOUT.kernel[1]:
                        term = terms[
                            member // LAYOUT.pool[1] * LAYOUT.kernel[1] + tap_column - member % LAYOUT.pool[1]
                        ]
                        tap_grad += select_member(term[0], term[1], member)
            grads += (tap_grad.T,)
    return grads


@triton.jit(do_not_specialize=["box_count", "box_rows", "box_columns", "channel_tiles", "slice_count"])
def input_grad_kernel(
    upstream,
    argmax,
    weight,
    x_grad,
    box_count,
    box_rows,
    box_columns,
    channel_tiles,
    slice_count,
    LAYOUT: tl.constexpr,
    BOX: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Fill `x_grad`. A tile is BLOCK_M input pixels by BLOCK_N channels, and a step covers `TAPS` taps."""
    steps_per_slice: tl.constexpr = LAYOUT.tap_count // TAPS
    tl.assume(slice_count > 0)
    # A counter of its own keeps the epilogue independent of the loads, which run several steps ahead.
    stored_tile = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), box_count * channel_tiles, tl.num_programs(0), flatten=True):
        image, row, column = _locate_box(tile // channel_tiles, box_rows, box_columns, BOX)
        first_channel = tile % channel_tiles * BLOCK_N
        accumulator = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for step in range(slice_count * steps_per_slice):
            first_tap, first_filter = step % steps_per_slice * TAPS, step // steps_per_slice * BLOCK_K
            grads = _load_tap_grads(
                upstream, argmax, first_tap, image, row, column, first_filter, LAYOUT, TAPS, BLOCK_M, BLOCK_K
            )
            for index in tl.static_range(TAPS):
                filters = load_matrix(
                    weight, [first_tap + index, first_filter, first_channel], BLOCK_K, BLOCK_N, True
                )
                accumulator = tl.dot(filters, grads[index], accumulator, input_precision=LAYOUT.precision)
        stored_tile += tl.num_programs(0)
        box = _locate_box(stored_tile // channel_tiles, box_rows, box_columns, BOX)
        store_matrix(x_grad, [box[1], box[2], box[0], stored_tile % channel_tiles * BLOCK_N], accumulator.T)


@triton.jit(do_not_specialize=["box_rows", "box_columns", "step_count"])
def weight_grad_kernel(
    upstream,
    argmax,
    x,
    partials_ptr,
    filter_count,
    channel_count,
    box_rows,
    box_columns,
    step_count,
    LAYOUT: tl.constexpr,
    BOX: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Fill (splits, filters, taps, channels) partial sums. The grid is (taps / TAPS, tiles, splits)."""
    first_tap, split = tl.program_id(0) * TAPS, tl.program_id(2)
    channel_tile_count = tl.cdiv(channel_count, BLOCK_N)
    first_filter = tl.program_id(1) // channel_tile_count * BLOCK_M
    first_channel = tl.program_id(1) % channel_tile_count * BLOCK_N
    image, row, column = _locate_box(split * step_count, box_rows, box_columns, BOX)
    accumulators = (tl.zeros((BLOCK_M, BLOCK_N), tl.float32),) * TAPS
    for _ in range(step_count):
        grads = _load_tap_grads(
            upstream, argmax, first_tap, image, row, column, first_filter, LAYOUT, TAPS, BLOCK_K, BLOCK_M
        )
        pixels = load_matrix(x, [row, column, image, first_channel], BLOCK_K, BLOCK_N)
        new_accumulators = ()
        for index in tl.static_range(TAPS):
            new_accumulators += (
                tl.dot(grads[index], pixels, accumulators[index], input_precision=LAYOUT.precision),
            )
        accumulators = new_accumulators
        # Carrying from columns to rows to images spares the loop two divisions.
        is_row_end = column + BOX[2] == box_columns * BOX[2]
        is_image_end = is_row_end & (row + BOX[1] == box_rows * BOX[1])
        column = tl.where(is_row_end, 0, column + BOX[2])
        row = tl.where(is_image_end, 0, tl.where(is_row_end, row + BOX[1], row))
        image = tl.where(is_image_end, image + BOX[0], image)
    filters, channels = first_filter + tl.arange(0, BLOCK_M), first_channel + tl.arange(0, BLOCK_N)
    mask = (filters < filter_count)[:, None] & (channels < channel_count)[None, :]
    for index in tl.static_range(TAPS):
        rows = (split * filter_count + filters) * LAYOUT.tap_count + first_tap + index
        tl.store(partials_ptr + rows[:, None] * channel_count + channels[None, :], accumulators[index], mask)
