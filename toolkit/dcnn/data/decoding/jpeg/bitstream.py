"""Reading and writing JPEG bit strings, in which a zero byte is stuffed after each 0xFF byte.

`bits` is a uint8 array, and a `position` is an offset into it in bits.
"""

import numpy as np
from numba import int64, uint64

from dcnn.data.decoding.intrinsics import jit_inline, jit_kernel, load_word, store_word, swap_bytes

# A reader checks its position once per block, which spans at most 64 codes of 31 bits.
_PADDING_BYTES = 512

_BYTE_LSB_MASK = uint64(0x0101010101010101)
_RST0, _EOI = 0xD0, 0xD9


@jit_inline
def load_window(bits: np.ndarray, position: int) -> int:
    """Return a uint64 whose 57 or more high bits are those from `position` on."""
    return swap_bytes(load_word(bits, position >> 3)) << uint64(position & 7)


@jit_inline
def peek_bits(bits: np.ndarray, position: int, bit_count: int) -> int:
    """Return the `bit_count` bits from `position` on, as an integer."""
    return int64(load_window(bits, position) >> uint64(1) >> uint64(63 - bit_count))


@jit_inline
def append_bits(bits: np.ndarray, position: int, value: int, bit_count: int) -> int:
    """Append the `bit_count` (1 to 56) low bits of `value`, zero what follows, and return the new end."""
    word = uint64(value) << uint64(64 - bit_count - (position & 7))
    store_word(bits, position >> 3, swap_bytes(word) | uint64(bits[uint64(position >> 3)]))
    return position + bit_count


@jit_inline
def copy_bits(source: np.ndarray, start: int, stop: int, bits: np.ndarray, position: int) -> int:
    """Append the bits of `source` from `start` to `stop`, and return the new end."""
    end_position = position + stop - start
    head_bits = min(-position & 7, stop - start)
    if head_bits:
        position, start = (
            append_bits(bits, position, peek_bits(source, start, head_bits), head_bits),
            start + head_bits,
        )
    while stop - start > 56:
        store_word(bits, position >> 3, swap_bytes(load_window(source, start)))
        position, start = position + 56, start + 56
    if stop > start:
        bits[position >> 3] = 0
        append_bits(bits, position, peek_bits(source, start, stop - start), stop - start)
    return end_position


@jit_inline
def _copy_until_ff(
    source: np.ndarray, read_offset: int, stop: int, target: np.ndarray, write_offset: int
) -> int:
    """Copy bytes up to the next 0xFF or to `stop`, and return their count."""
    byte_count = 0
    while read_offset + byte_count + 8 <= stop:
        word = load_word(source, read_offset + byte_count)
        store_word(target, write_offset + byte_count, word)
        flags = (~word - _BYTE_LSB_MASK) & word & (_BYTE_LSB_MASK << uint64(7))
        if flags:
            # The multiplication counts the bytes below the lowest flag.
            lower_mask = ((flags - uint64(1)) & ~flags) >> uint64(7)
            return byte_count + int64((lower_mask & _BYTE_LSB_MASK) * _BYTE_LSB_MASK >> uint64(56))
        byte_count += 8
    while read_offset + byte_count < stop and source[read_offset + byte_count] != 0xFF:
        target[write_offset + byte_count] = source[read_offset + byte_count]
        byte_count += 1
    return byte_count


@jit_kernel
def unstuff_scan(content: np.ndarray, read_offset: int, interval_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Remove the stuffing and the markers from the scan that begins at byte `read_offset`.

    Returns:
        The padded bits, and the `interval_count + 1` positions that bound the restart intervals. All bounds
        are 0 unless the scan has exactly the expected markers, in sequence, and an end marker.
    """
    bits, write_offset = np.empty(len(content) + _PADDING_BYTES, np.uint8), 0
    bounds, interval_index = np.zeros(interval_count + 1, np.int64), 0
    while interval_index < interval_count:
        byte_count = _copy_until_ff(content, read_offset, len(content), bits, write_offset)
        read_offset, write_offset = read_offset + byte_count + 2, write_offset + byte_count
        marker = content[read_offset - 1] if read_offset <= len(content) else 0xFF
        if marker == 0:
            bits[write_offset] = 0xFF
            write_offset += 1
        elif marker == (_EOI if interval_index == interval_count - 1 else _RST0 + interval_index % 8):
            interval_index += 1
            bounds[interval_index] = 8 * write_offset
        else:
            bounds[:], write_offset = 0, 0
            break
    bits[write_offset : write_offset + _PADDING_BYTES] = 0
    return bits[: write_offset + _PADDING_BYTES], bounds


@jit_kernel
def assemble_jpeg(header: np.ndarray, bits: np.ndarray, position: int) -> np.ndarray:
    """Return the JPEG file, as uint8, that consists of `header` and the bits before `position`."""
    scan_size = (position + 7) >> 3
    append_bits(bits, position, 0x7F, 7)
    content = np.empty(len(header) + 2 * scan_size + 16, np.uint8)
    read_offset, write_offset = 0, len(header)
    for offset in range(len(header)):
        content[offset] = header[offset]
    while read_offset < scan_size:
        byte_count = _copy_until_ff(bits, read_offset, scan_size, content, write_offset)
        read_offset, write_offset = read_offset + byte_count, write_offset + byte_count
        if read_offset < scan_size:
            content[write_offset], content[write_offset + 1] = 0xFF, 0
            read_offset, write_offset = read_offset + 1, write_offset + 2
    content[write_offset], content[write_offset + 1] = 0xFF, _EOI
    return content[: write_offset + 2]
