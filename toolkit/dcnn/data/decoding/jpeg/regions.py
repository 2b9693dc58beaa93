"""Decoding the region of a JPEG under a box."""

from typing import NamedTuple

import numpy as np
import simplejpeg

from dcnn.data.decoding.image import EncodedImage, parse_baseline_header
from dcnn.data.decoding.jpeg.header import Header, read_header
from dcnn.data.decoding.jpeg.mcu import extract_mcus, index_mcus


class Box(NamedTuple):
    """A rectangle, in pixels."""

    top: int
    left: int
    height: int
    width: int


def build_block_index(content: bytes) -> bytes:
    """Build the index by which `decode_region` seeks. It is empty for a file that needs the full decoder."""
    if (header := parse_baseline_header(content)) is None:
        return b""
    return index_mcus(*_get_scan_arguments(content, header)).tobytes()


def find_region_header(image: EncodedImage) -> Header | None:
    """Return the header that `decode_region` takes, or None if `image` is no upright baseline JPEG."""
    # A file with an index passed the slower check of its EXIF orientation when it was packed.
    return read_header(image.content) if image.block_index else parse_baseline_header(image.content)


def decode_region(
    image: EncodedImage, header: Header, box: Box, min_shape: tuple[int, int] | None = None
) -> tuple[np.ndarray, Box] | None:
    """Decode the MCUs under `box` to the pixels that the full decoder gives there.

    Args:
        min_shape: If given, the region is decoded at the smallest scale among 1, 1/2, 1/4 and 1/8 at which
            the box still has this height and width.

    Returns:
        uint8 HWC RGB pixels and the box in their coordinates, or None if the file needs the full decoder.
    """
    top, bottom = _align_to_mcus(box.top, box.height, header.mcu_height, header.height)
    left, right = _align_to_mcus(box.left, box.width, header.mcu_width, header.width)
    row_stride = header.mcu_grid[1]
    content = extract_mcus(
        *_get_scan_arguments(image.content, header),
        np.frombuffer(image.block_index, np.int64),
        np.frombuffer(header.encode(bottom - top, right - left), np.uint8),
        top // header.mcu_height * row_stride + left // header.mcu_width,
        -((top - bottom) // header.mcu_height),
        -((left - right) // header.mcu_width),
        row_stride,
    )
    if not len(content):
        return None

    max_divisor = min(box.height // min_shape[0], box.width // min_shape[1], 8) if min_shape else 1
    divisor = 1 << max(max_divisor.bit_length() - 1, 0)
    try:
        pixels = _decode_scaled(content, bottom - top, right - left, divisor)
    except ValueError:
        return None
    row, height = _scale_interval(box.top - top, box.height, divisor)
    column, width = _scale_interval(box.left - left, box.width, divisor)
    return pixels, Box(row, column, height, width)


def _scale_interval(start: int, length: int, divisor: int) -> tuple[int, int]:
    """Return the start and length at the scale 1 / `divisor`, with each end at the nearest pixel."""
    scaled_start = (start + divisor // 2) // divisor
    return scaled_start, (start + length + divisor // 2) // divisor - scaled_start


def _decode_scaled(content: np.ndarray, height: int, width: int, divisor: int) -> np.ndarray:
    if divisor == 1:
        return simplejpeg.decode_jpeg(content)
    shape = -(-height // divisor), -(-width // divisor)
    pixels = simplejpeg.decode_jpeg(content, min_height=shape[0], min_width=shape[1])
    if pixels.shape[:2] != shape:
        raise ValueError(f"libjpeg decoded to {pixels.shape[:2]} instead of {shape}")
    return pixels


def _align_to_mcus(start: int, length: int, mcu_size: int, limit: int) -> tuple[int, int]:
    # Subsampled chroma is interpolated from the samples on either side.
    margin = 4 if mcu_size > 8 else 0
    stop = -(-(start + length + margin) // mcu_size) * mcu_size
    return max(start - margin, 0) // mcu_size * mcu_size, min(stop, limit)


def _get_scan_arguments(
    content: bytes, header: Header
) -> tuple[np.ndarray, int, np.ndarray, np.ndarray, int, int]:
    row_count, column_count = header.mcu_grid
    return (
        np.frombuffer(content, np.uint8),
        header.scan_offset,
        np.frombuffer(header.tables, np.uint8),
        np.array(header.components),
        header.restart_interval,
        row_count * column_count,
    )
