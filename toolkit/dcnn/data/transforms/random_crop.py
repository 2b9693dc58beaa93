"""The random resized crop for training.

One kernel crops, resizes (bilinear, antialiased) and mirrors. It matches Pillow within two gray levels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numba import uint16, uint64

from dcnn.data.dataset import Split, StoredImage
from dcnn.data.decoding.image import EncodedImage
from dcnn.data.decoding.intrinsics import jit_inline, jit_kernel, load_word, store_word
from dcnn.data.decoding.jpeg.regions import Box, decode_region, find_region_header
from dcnn.data.transforms.resize import convert_channels, resize

# Weights are multiples of 1/256, which is too coarse for the many taps of a greater reduction.
MAX_REDUCTION = 3

_ATTEMPT_COUNT = 10
_ROUNDING_BIAS = 128
_PACKED_ROUNDING_BIAS = uint64(0x0080008000800080)


@jit_kernel
def _build_filter(input_size: int, output_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first input pixel and an even number of uint16 weights for each output pixel."""
    scale = input_size / output_size
    radius = max(scale, 1.0)
    starts, weights = (
        np.empty(output_size, np.int64),
        np.zeros((output_size, 2 * math.ceil(radius)), np.uint16),
    )
    for pixel in range(output_size):
        center = (pixel + 0.5) * scale - 0.5
        start = starts[pixel] = max(math.floor(center - radius) + 1, 0)
        tap_count = min(weights.shape[1], input_size - start)
        total = running_sum = 0.0
        for tap in range(tap_count):
            total += max(radius - abs(start + tap - center), 0.0)
        # Rounding the running sum makes the weights add up to exactly 256.
        assigned_weight = 0
        for tap in range(tap_count):
            running_sum += max(radius - abs(start + tap - center), 0.0)
            weights[pixel, tap] = int(256 * running_sum / total + 0.5) - assigned_weight
            assigned_weight += weights[pixel, tap]
    return starts, weights


@jit_inline
def _blend_rows(rows: np.ndarray, first_row: int, left: int, weights: np.ndarray, line: np.ndarray) -> None:
    """Filter `rows` vertically, from row `first_row` and byte `left` on, into the uint16 `line`."""
    byte_count = len(line)
    for tap in range(0, len(weights), 2):
        upper = rows[min(first_row + tap, len(rows) - 1), left : left + byte_count]
        lower = rows[min(first_row + tap + 1, len(rows) - 1), left : left + byte_count]
        upper_weight, lower_weight = weights[tap], weights[tap + 1]
        shift = 8 if tap + 2 == len(weights) else 0
        for offset in range(byte_count):
            partial_sum = line[offset] if tap else uint16(_ROUNDING_BIAS)
            line[offset] = uint16(
                partial_sum + upper[offset] * upper_weight + lower[offset] * lower_weight
            ) >> uint16(shift)


@jit_inline
def _blend_columns(line: np.ndarray, starts: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Filter `line` horizontally. A pixel's three uint16 values share a word, and so a multiplication."""
    tap_count = weights.shape[1]
    for pixel in range(len(starts)):
        offset = starts[pixel]
        total = (
            _PACKED_ROUNDING_BIAS
            + load_word(line, offset) * weights[pixel, 0]
            + load_word(line, offset + 3) * weights[pixel, 1]
        )
        if tap_count > 2:
            total += (
                load_word(line, offset + 6) * weights[pixel, 2]
                + load_word(line, offset + 9) * weights[pixel, 3]
            )
        if tap_count > 4:
            total += (
                load_word(line, offset + 12) * weights[pixel, 4]
                + load_word(line, offset + 15) * weights[pixel, 5]
            )
        store_word(sums, 3 * pixel, total)


@jit_kernel
def resample_box(
    pixels: np.ndarray, top: int, left: int, height: int, width: int, mirror: bool, out: np.ndarray
) -> None:
    """Fill `out` from a box of `pixels` up to MAX_REDUCTION times its size. Both are dense uint8 HWC RGB."""
    row_starts, row_weights = _build_filter(height, out.shape[0])
    starts, weights = _build_filter(width, out.shape[1])
    direction = -1 if mirror else 1
    starts, weights = 3 * starts[::direction], weights[::direction].astype(np.uint64)
    rows, out_rows = pixels.reshape(len(pixels), -1), out.reshape(len(out), -1)
    line, sums = np.zeros(3 * width + 24, np.uint16), np.empty(out_rows.shape[1] + 1, np.uint16)
    for row in range(len(out)):
        _blend_rows(rows, top + row_starts[row], 3 * left, row_weights[row], line[: 3 * width])
        _blend_columns(line, starts, weights, sums)
        for offset in range(out_rows.shape[1]):
            out_rows[row, offset] = sums[offset] >> 8


@dataclass(frozen=True)
class RandomCrop:
    """Crops a random box, distributed as in torchvision's RandomResizedCrop, and resizes it to `shape`."""

    RANDOM_NUMBER_COUNT: ClassVar[int] = 2 + 2 * _ATTEMPT_COUNT

    shape: tuple[int, int, int]
    min_area: float
    max_aspect: float

    def choose_box(self, height: int, width: int, random_numbers: Sequence[float]) -> Box:
        """Choose the box in an image of `height` and `width`, from RANDOM_NUMBER_COUNT numbers in [0, 1)."""
        for offset in range(2, self.RANDOM_NUMBER_COUNT, 2):
            area = height * width * (self.min_area + (1 - self.min_area) * random_numbers[offset])
            aspect = self.max_aspect ** (2 * random_numbers[offset + 1] - 1)
            box_height, box_width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < box_height <= height and 0 < box_width <= width:
                top = int(random_numbers[0] * (height - box_height + 1))
                return Box(top, int(random_numbers[1] * (width - box_width + 1)), box_height, box_width)
        box_height = min(height, round(width * self.max_aspect))
        box_width = min(width, round(height * self.max_aspect))
        return Box((height - box_height) // 2, (width - box_width) // 2, box_height, box_width)

    def render(
        self,
        split: Split,
        index: int,
        stored: StoredImage,
        random_numbers: list[float],
        mirror: bool,
        out: np.ndarray,
    ) -> None:
        height, width, channels = self.shape
        region = None
        if isinstance(stored, EncodedImage) and (header := find_region_header(stored)):
            box = self.choose_box(header.height, header.width, random_numbers)
            region = decode_region(stored, header, box, (height, width))
        if region is None:
            pixels = split.decode(index, stored)
            region = pixels, self.choose_box(pixels.shape[0], pixels.shape[1], random_numbers)
        pixels, box = region
        is_small_reduction = box.height <= MAX_REDUCTION * height and box.width <= MAX_REDUCTION * width
        if pixels.shape[2] == channels == 3 and is_small_reduction:
            resample_box(np.ascontiguousarray(pixels), *box, mirror, out)
        else:
            cropped = pixels[box.top : box.top + box.height, box.left : box.left + box.width]
            out[:] = convert_channels(resize(cropped, height, width), channels)[:, :: -1 if mirror else 1]
