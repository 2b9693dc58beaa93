"""Traversing, indexing and extracting the MCUs of a scan.

A block's DC coefficient is coded as the difference from the previous block's. So a cursor carries the last DC
value of each component, and the differences of an MCU with a new predecessor are encoded again. Functions
that return a bool return False if the data is invalid.
"""

from typing import NamedTuple

import numpy as np

from dcnn.data.decoding.intrinsics import jit_inline, jit_kernel
from dcnn.data.decoding.jpeg.bitstream import append_bits, assemble_jpeg, copy_bits, unstuff_scan
from dcnn.data.decoding.jpeg.huffman import build_steps, encode_dc, read_dc, skip_ac

# A cursor is an int64 array: three DC values, the bit position, the next MCU, and the interval's end in bits.
_POSITION, _MCU, _INTERVAL_END = 3, 4, 5

# An index entry packs the cursor before every fourth MCU: 12 bits per DC value and 27 for the position.
_MCUS_PER_ENTRY = 4
_DC_BITS, _POSITION_BITS = 12, 27
_DC_BIAS = 1 << (_DC_BITS - 1)


class _Scan(NamedTuple):
    tables: np.ndarray
    components: np.ndarray
    interval: int  # MCUs per restart interval; a scan without restart markers is one interval
    bits: np.ndarray
    bounds: np.ndarray
    steps: np.ndarray


@jit_kernel
def _open_scan(
    content: np.ndarray,
    scan_offset: int,
    tables: np.ndarray,
    components: np.ndarray,
    restart_interval: int,
    mcu_count: int,
    has_index: bool,
) -> tuple[_Scan, np.ndarray]:
    """Return the scan and a cursor at its start."""
    interval = restart_interval if restart_interval else mcu_count
    bits, bounds = unstuff_scan(content, scan_offset, -(-mcu_count // interval))
    cursor = np.zeros(6, np.int64)
    cursor[_INTERVAL_END] = bounds[1]
    steps = build_steps(tables, components, not has_index)
    return _Scan(tables, components, interval, bits, bounds, steps), cursor


@jit_inline
def _skip_blocks(scan: _Scan, cursor: np.ndarray, component: int) -> bool:
    """Move the cursor over one `component` of an MCU."""
    end, position = cursor[_INTERVAL_END], cursor[_POSITION]
    dc_table_offset, ac_table_offset = scan.components[component, 1], scan.components[component, 2]
    for _ in range(scan.components[component, 0]):
        difference, position = read_dc(scan.tables, dc_table_offset, scan.bits, position)
        if position <= end:
            position = skip_ac(scan.tables, ac_table_offset, scan.steps[component], scan.bits, position)
        if position > end:
            return False
        cursor[component] += difference
    cursor[_POSITION] = position
    return True


@jit_inline
def _restart_if_due(scan: _Scan, cursor: np.ndarray) -> None:
    """At the start of an interval, resynchronize on its marker as libjpeg does, skipping any stray bytes."""
    if len(scan.bounds) > 2 and cursor[_MCU] % scan.interval == 0:
        interval_index = cursor[_MCU] // scan.interval
        cursor[0] = cursor[1] = cursor[2] = 0
        cursor[_POSITION], cursor[_INTERVAL_END] = (
            scan.bounds[interval_index],
            scan.bounds[interval_index + 1],
        )


@jit_inline
def _seek_mcu(scan: _Scan, index: np.ndarray, cursor: np.ndarray, mcu: int) -> bool:
    """Move the cursor to the end of the MCU before `mcu`, by the restart markers or the optional `index`."""
    entry_index = min(mcu // _MCUS_PER_ENTRY, len(index) - 1)
    if len(scan.bounds) > 2:
        cursor[_MCU] = max(cursor[_MCU], (mcu - 1) // scan.interval * scan.interval)
    elif entry_index * _MCUS_PER_ENTRY > cursor[_MCU]:
        position = index[entry_index] >> 3 * _DC_BITS
        if not cursor[_POSITION] <= position <= cursor[_INTERVAL_END]:
            return False
        cursor[_POSITION], cursor[_MCU] = position, entry_index * _MCUS_PER_ENTRY
        for component in range(3):
            cursor[component] = (index[entry_index] >> component * _DC_BITS) % (2 * _DC_BIAS) - _DC_BIAS
    while cursor[_MCU] < mcu:
        _restart_if_due(scan, cursor)
        for component in range(len(scan.components)):
            if not _skip_blocks(scan, cursor, component):
                return False
        cursor[_MCU] += 1
    return True


@jit_kernel
def index_mcus(
    content: np.ndarray,
    scan_offset: int,
    tables: np.ndarray,
    components: np.ndarray,
    restart_interval: int,
    mcu_count: int,
) -> np.ndarray:
    """Build the int64 index of a scan. It is empty if the scan is invalid or larger than 16 MB."""
    scan, cursor = _open_scan(content, scan_offset, tables, components, restart_interval, mcu_count, False)
    index = np.empty(mcu_count // _MCUS_PER_ENTRY + 1, np.int64)
    for entry_index in range(len(index)):
        is_valid = _seek_mcu(scan, index[:0], cursor, entry_index * _MCUS_PER_ENTRY)
        if not is_valid or cursor[_POSITION] >> _POSITION_BITS:
            return index[:0]
        index[entry_index] = cursor[_POSITION] << 3 * _DC_BITS
        for component in range(3):
            if abs(cursor[component]) >= _DC_BIAS:
                return index[:0]
            index[entry_index] |= cursor[component] + _DC_BIAS << component * _DC_BITS
    return index


@jit_inline
def _copy_mcus(
    scan: _Scan, index: np.ndarray, cursor: np.ndarray, stop: int, bits: np.ndarray, out_cursor: np.ndarray
) -> bool:
    """Append the MCUs from `cursor` to `stop`, which lie in one interval, at `out_cursor` of `bits`."""
    _restart_if_due(scan, cursor)
    copy_start = cursor[_POSITION]
    for component in range(len(scan.components)):
        table_offset, start, previous_dc = scan.components[component, 1], cursor[_POSITION], cursor[component]
        difference, ac_start = read_dc(scan.tables, table_offset, scan.bits, start)
        code, length = encode_dc(scan.tables, table_offset, previous_dc + difference - out_cursor[component])
        if length == 0 or not _skip_blocks(scan, cursor, component):
            return False
        position = copy_bits(scan.bits, copy_start, start, bits, out_cursor[_POSITION])
        out_cursor[_POSITION], copy_start = append_bits(bits, position, code, length), ac_start
    cursor[_MCU] += 1
    if not _seek_mcu(scan, index, cursor, stop):
        return False
    out_cursor[_POSITION] = copy_bits(scan.bits, copy_start, cursor[_POSITION], bits, out_cursor[_POSITION])
    out_cursor[0], out_cursor[1], out_cursor[2] = cursor[0], cursor[1], cursor[2]
    return True


@jit_kernel
def extract_mcus(
    content: np.ndarray,
    scan_offset: int,
    tables: np.ndarray,
    components: np.ndarray,
    restart_interval: int,
    mcu_count: int,
    index: np.ndarray,
    header: np.ndarray,
    first_mcu: int,
    row_count: int,
    column_count: int,
    row_stride: int,
) -> np.ndarray:
    """Return a JPEG of `header` and a rectangle of MCUs, as uint8. It is empty if the data is invalid."""
    scan, cursor = _open_scan(
        content, scan_offset, tables, components, restart_interval, mcu_count, len(index) > 0
    )
    out_cursor = np.zeros_like(cursor)
    # Each MCU can grow by three DC differences of 27 bits.
    bits = np.empty(len(scan.bits) + 11 * row_count * column_count, np.uint8)
    bits[0] = 0
    for row_start in range(first_mcu, first_mcu + row_count * row_stride, row_stride):
        row_end = row_start + column_count
        is_valid = _seek_mcu(scan, index, cursor, row_start)
        while is_valid and cursor[_MCU] < row_end:
            stop = min(row_end, (cursor[_MCU] // scan.interval + 1) * scan.interval)
            is_valid = _copy_mcus(scan, index, cursor, stop, bits, out_cursor)
        if not is_valid:
            return bits[:0]
    return assemble_jpeg(header, bits, out_cursor[_POSITION])
