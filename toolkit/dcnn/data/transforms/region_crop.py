"""The center crop of a JPEG, from only the pixels that contribute to it.

The kernels repeat the integer arithmetic of torch's antialiased uint8 resize, so the result has the same
bytes as `CenterCrop.apply` on the fully decoded image.
"""

import math
from functools import cache

import numpy as np
import simplejpeg
from numba import int32, uint8

from dcnn.data.decoding.image import EncodedImage
from dcnn.data.decoding.intrinsics import (
    accumulate_taps,
    jit_inline,
    jit_kernel,
    load_word,
    shift_right,
    store_word,
)
from dcnn.data.decoding.jpeg.regions import Box, decode_region, find_region_header
from dcnn.data.transforms.random_crop import resample_box
from dcnn.data.transforms.resize import CenterCrop, get_center_offset

# For each output pixel its first input pixel and its int16 weights, then the weights' fractional bits.
Filter = tuple[np.ndarray, np.ndarray, int]

_TAP_GROUP_SIZE = 4  # the taps that `accumulate_taps` takes at once


def render_center_region(crop: CenterCrop, stored: EncodedImage, out: np.ndarray) -> bool:
    """Fill `out` with the crop of `stored`, or return False if that needs the full decoder."""
    header = find_region_header(stored)
    if header is None or crop.shape[2] != 3 or crop.interpolation not in ("bilinear", "bicubic"):
        return False
    shape = header.height, header.width
    resized_height, resized_width = crop.get_resized_shape(*shape)
    height, width, _ = crop.shape
    if crop.get_trimmed_shape(*shape) != shape or resized_height < height or resized_width < width:
        return False
    is_cubic = crop.interpolation == "bicubic"
    row_filter, top, bottom = _build_filter(
        header.height, resized_height, get_center_offset(resized_height, height), height, is_cubic
    )
    column_filter, left, right = _build_filter(
        header.width, resized_width, get_center_offset(resized_width, width), width, is_cubic
    )
    region = decode_region(stored, header, Box(top, left, bottom - top, right - left))
    if region is not None:
        _resize_box(region[0], *region[1], *row_filter, *column_filter, out)
    return region is not None


@cache
def load_kernels() -> None:
    """Run the kernels of both crops once, so that forked workers inherit the machine code."""
    pixels, out = np.zeros((16, 16, 3), np.uint8), np.empty((8, 8, 3), np.uint8)
    crop = CenterCrop(out.shape, 1.0, "bilinear", "center", (0,))
    render_center_region(crop, EncodedImage(simplejpeg.encode_jpeg(pixels)), out)
    resample_box(pixels, 0, 0, 16, 16, False, out)


@jit_inline
def _evaluate_filter(x: float, is_cubic: bool) -> float:
    if not is_cubic:
        return max(1.0 - x, 0.0)
    if x < 1:  # Keys' cubic with a = -0.5
        return (1.5 * x - 2.5) * x * x + 1
    return ((-0.5 * x + 2.5) * x - 4) * x + 2 if x < 2 else 0.0


@jit_kernel
def _build_filter(
    input_size: int, output_size: int, offset: int, pixel_count: int, is_cubic: bool
) -> tuple[Filter, int, int]:
    """Build the filter for `pixel_count` pixels from `offset` on, of an axis resized to `output_size`.

    Returns:
        The filter, and the start and stop of the input pixels that it reads. It indexes from that start.
    """
    scale = input_size / output_size
    support, inverse_scale = (2 if is_cubic else 1) * max(scale, 1.0), 1 / max(scale, 1.0)
    starts, tap_counts = np.empty(output_size, np.int64), np.empty(output_size, np.int64)
    exact_weights = np.zeros((output_size, 2 * math.ceil(support) + 1))
    max_weight = 0.0
    for pixel in range(output_size):
        center = scale * (pixel + 0.5)
        start = starts[pixel] = max(int(center - support + 0.5), 0)
        tap_count = tap_counts[pixel] = min(int(center + support + 0.5), input_size) - start
        total = 0.0
        for tap in range(tap_count):
            weight = _evaluate_filter(abs((tap + start - center + 0.5) * inverse_scale), is_cubic)
            exact_weights[pixel, tap] = weight
            total += weight
        for tap in range(tap_count):
            exact_weights[pixel, tap] /= total
            max_weight = max(max_weight, exact_weights[pixel, tap])
    # The precision depends on the largest weight of the whole axis, also outside the crop.
    precision = 0
    while precision < 22 and int(0.5 + max_weight * (2 << precision)) < 1 << 15:
        precision += 1

    input_start, last_pixel, max_tap_count = starts[offset], offset + pixel_count - 1, 0
    for pixel in range(offset, offset + pixel_count):
        max_tap_count = max(max_tap_count, tap_counts[pixel])
    weights = np.zeros((pixel_count, -(-max_tap_count // _TAP_GROUP_SIZE) * _TAP_GROUP_SIZE), np.int16)
    for pixel in range(pixel_count):
        for tap in range(tap_counts[offset + pixel]):
            value = exact_weights[offset + pixel, tap] * (1 << precision)
            weights[pixel, tap] = int(value - 0.5 if value < 0 else value + 0.5)
    input_stop = starts[last_pixel] + tap_counts[last_pixel]
    for pixel in range(offset, offset + pixel_count):
        starts[pixel] -= input_start
    return (starts[offset : offset + pixel_count], weights, precision), input_start, input_stop


@jit_inline
def _round_sums(sums: np.ndarray, precision: int, out: np.ndarray) -> None:
    """Write the fixed-point `sums` to `out` as uint8, and reset them to zero."""
    half, shift = int32(1 << precision - 1), int32(precision)
    for index in range(len(sums)):
        out[index] = uint8(min(max(shift_right(int32(sums[index] + half), shift), int32(0)), int32(255)))
        sums[index] = 0


@jit_inline
def _accumulate_rows(rows: np.ndarray, start: int, weights: np.ndarray, sums: np.ndarray) -> None:
    for tap in range(0, len(weights), 2):
        upper_weight, lower_weight = weights[tap], weights[tap + 1]
        if upper_weight or lower_weight:
            upper, lower = rows[start + tap], rows[start + tap + 1]
            for index in range(len(sums)):
                sums[index] += int32(upper[index] * upper_weight + lower[index] * lower_weight)


@jit_kernel
def _resize_box(
    pixels: np.ndarray,
    top: int,
    left: int,
    height: int,
    width: int,
    row_starts: np.ndarray,
    row_weights: np.ndarray,
    row_precision: int,
    column_starts: np.ndarray,
    column_weights: np.ndarray,
    column_precision: int,
    out: np.ndarray,
) -> None:
    """Resize a box of `pixels` horizontally, then vertically. Between the passes a pixel takes four bytes."""
    out_width, tap_count = column_weights.shape
    in_rows, out_rows = pixels.reshape(len(pixels), -1), out.reshape(len(out), -1)
    flat_weights = column_weights.reshape(-1)
    # Zero weights reach beyond the box, into the padding of `line` and `rows`.
    line = np.zeros(3 * (width + tap_count) + 16, np.uint8)
    rows = np.empty((height + row_weights.shape[1], 4 * out_width), np.uint8)
    sums = np.zeros(4 * out_width, np.int32)
    for y in range(height):
        input_row = in_rows[top + y, 3 * left : 3 * (left + width)]
        for index in range(len(input_row)):
            line[index] = input_row[index]
        for tap in range(0, tap_count, _TAP_GROUP_SIZE):
            for x in range(out_width):
                accumulate_taps(
                    line, 3 * (column_starts[x] + tap), flat_weights, x * tap_count + tap, sums, 4 * x
                )
        _round_sums(sums, column_precision, rows[y])

    padded_line, packed_line = np.empty(4 * out_width + 8, np.uint8), np.empty(3 * out_width + 8, np.uint8)
    for y in range(len(out)):
        _accumulate_rows(rows, row_starts[y], row_weights[y], sums)
        _round_sums(sums, row_precision, padded_line)
        for x in range(out_width):
            store_word(packed_line, 3 * x, load_word(padded_line, 4 * x))
        for index in range(3 * out_width):
            out_rows[y, index] = packed_line[index]
