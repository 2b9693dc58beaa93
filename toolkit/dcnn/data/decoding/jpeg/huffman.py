"""Skipping Huffman-coded blocks without decoding them.

`tables` is `Header.tables` as uint8, and `table` is the offset of one Huffman table in it.
"""

import numpy as np
from numba import int64, uint64

from dcnn.data.decoding.intrinsics import jit_inline, jit_kernel
from dcnn.data.decoding.jpeg.bitstream import load_window, peek_bits

INVALID_POSITION = 1 << 40  # a position past the end of any scan
_LOOKAHEAD_BITS = 11

# Bit fields of a step over AC coefficients: the end-of-block flag, coefficients skipped, and bits consumed.
_EOB_FLAG, _SKIP_MASK, _LENGTH_MASK = 1 << 15, 0x7F00, 0x3F
_UNKNOWN_STEP = _SKIP_MASK  # exceeds any block, which selects the slow path
_MAX_STEP_BITS = 15  # so that four steps fit one window


@jit_kernel
def build_steps(tables: np.ndarray, components: np.ndarray, merge: bool) -> np.ndarray:
    """Build a uint16 lookup table per component, from the next _LOOKAHEAD bits to a step.

    With `merge`, a step may cover several codes, which pays off only if most of the scan is skipped.
    """
    steps = np.full((len(components), 1 << _LOOKAHEAD_BITS), _UNKNOWN_STEP, np.uint16)
    code_lengths = np.zeros(1 << _LOOKAHEAD_BITS, np.uint8)
    for component in range(len(components)):
        table_offset = components[component, 2]
        symbol_offset, start = table_offset + 16, 0
        for length in range(1, _LOOKAHEAD_BITS + 1):
            for _ in range(tables[table_offset + length - 1]):
                step, span = _encode_step(tables[symbol_offset], length), 1 << (_LOOKAHEAD_BITS - length)
                if step & _LENGTH_MASK <= _MAX_STEP_BITS:
                    steps[component, start : start + span], code_lengths[start : start + span] = step, length
                symbol_offset, start = symbol_offset + 1, start + span
        if merge:
            _merge_steps(steps[component].copy(), code_lengths, steps[component])
    return steps


@jit_inline
def _merge_steps(single_steps: np.ndarray, code_lengths: np.ndarray, merged_steps: np.ndarray) -> None:
    """Extend each step over the following codes that lie within its lookahead bits."""
    for lookahead in range(len(single_steps)):
        step = int64(single_steps[lookahead])
        while step & (_EOB_FLAG | _SKIP_MASK) < 64 << 8:
            suffix = (lookahead << (step & _LENGTH_MASK)) & (len(single_steps) - 1)
            extended_step = step + single_steps[suffix]
            is_complete = (
                single_steps[suffix] != _UNKNOWN_STEP
                and (step & _LENGTH_MASK) + code_lengths[suffix] <= _LOOKAHEAD_BITS
            )
            if not is_complete or extended_step & _LENGTH_MASK > _MAX_STEP_BITS:
                break
            step = extended_step
        merged_steps[lookahead] = step


@jit_inline
def _encode_step(symbol: int, length: int) -> int:
    zero_run, size = int64(symbol) >> 4, int64(symbol) & 15
    return (_EOB_FLAG | 1 << 8 if size == 0 and zero_run != 15 else zero_run + 1 << 8) | length + size


@jit_inline
def _read_symbol(tables: np.ndarray, table_offset: int, bits: np.ndarray, position: int) -> tuple[int, int]:
    """Return the next symbol and the length of its code, which is 0 if no code matches."""
    lookahead, first_code, first_symbol = peek_bits(bits, position, 16), 0, table_offset + 16
    for length in range(1, 17):
        code_count, code_index = (
            int64(tables[table_offset + length - 1]),
            (lookahead >> (16 - length)) - first_code,
        )
        if 0 <= code_index < code_count:
            return int64(tables[first_symbol + code_index]), length
        first_code, first_symbol = (first_code + code_count) << 1, first_symbol + code_count
    return 0, 0


@jit_inline
def read_dc(tables: np.ndarray, table_offset: int, bits: np.ndarray, position: int) -> tuple[int, int]:
    """Return the DC difference at the start of a block, and the position after it."""
    size, length = _read_symbol(tables, table_offset, bits, position)
    # The 16-bit codes are those that `read_header` added, so they are invalid in the original file.
    if length == 0 or length == 16 or size > 11:
        return 0, INVALID_POSITION
    value = peek_bits(bits, position + length, size)
    return value if 2 * value >> size else value + 1 - (1 << size), position + length + size


@jit_inline
def encode_dc(tables: np.ndarray, table_offset: int, difference: int) -> tuple[int, int]:
    """Return the bits of a DC `difference` and their count, which is 0 if the table has no code for it."""
    size = 0
    while abs(difference) >> size:
        size += 1
    value = (difference - (difference < 0)) & ((1 << size) - 1)
    code, symbol_offset = 0, table_offset + 16
    for length in range(1, 17):
        for _ in range(tables[table_offset + length - 1]):
            if tables[symbol_offset] == size and size <= 11 and not code >> length:
                return code << size | value, length + size
            code, symbol_offset = code + 1, symbol_offset + 1
        code <<= 1
    return 0, 0


@jit_inline
def skip_ac(tables: np.ndarray, table_offset: int, steps: np.ndarray, bits: np.ndarray, position: int) -> int:
    """Return the position after the 63 AC coefficients of a block."""
    remaining = 63 << 8
    while remaining > 0:
        lookahead = load_window(bits, position)
        for _ in range(4):
            step = int64(steps[lookahead >> uint64(64 - _LOOKAHEAD_BITS)])
            if step & _SKIP_MASK > remaining:
                symbol, length = _read_symbol(tables, table_offset, bits, position)
                if length == 0:
                    return INVALID_POSITION
                step = _encode_step(symbol, length)
                position, remaining = (
                    position + (step & _LENGTH_MASK),
                    remaining - (step & (_EOB_FLAG | _SKIP_MASK)),
                )
                break
            lookahead <<= uint64(step & _LENGTH_MASK)
            position, remaining = (
                position + (step & _LENGTH_MASK),
                remaining - (step & (_EOB_FLAG | _SKIP_MASK)),
            )
            if remaining <= 0:
                break
    return position
