"""Parsing the segments that precede a JPEG's scan."""

import struct
from functools import lru_cache
from typing import NamedTuple

# Markers, by their names in the standard (ITU T.81).
_SOI, _SOF0, _SOF1, _DHT, _SOS, _DQT, _DRI = 0xFFD8, 0xFFC0, 0xFFC1, 0xFFC4, 0xFFDA, 0xFFDB, 0xFFDD
_APP0, _APP1, _APP14, _COM = 0xFFE0, 0xFFE1, 0xFFEE, 0xFFFE
_REQUIRED_MARKERS = {_DQT, _SOS, _APP0, _APP14}  # APP0 and APP14 determine the color space
_DC_SIZES = bytes(range(12))
_TWO_SHORTS = struct.Struct(">HH")


class Header(NamedTuple):
    """The header of a baseline JPEG. Sizes are in pixels, and offsets in bytes."""

    height: int
    width: int
    mcu_height: int
    mcu_width: int
    scan_offset: int
    restart_interval: int  # in MCUs, or 0 without restart markers
    components: list[tuple[int, int, int]]  # blocks per MCU, and the offsets of the DC and AC `tables`
    frame: bytes  # the SOF segment
    tables: bytes  # the other segments that a decoder requires
    metadata: list[bytes]  # EXIF and XMP

    @property
    def mcu_grid(self) -> tuple[int, int]:
        """The numbers of MCU rows and MCU columns."""
        return -(-self.height // self.mcu_height), -(-self.width // self.mcu_width)

    def encode(self, height: int, width: int) -> bytes:
        """Return this header with another `height` and `width`, and without a restart interval."""
        return b"".join(
            (b"\xff\xd8", self.frame[:5], _TWO_SHORTS.pack(height, width), self.frame[9:], self.tables)
        )


def read_header(content: bytes) -> Header | None:
    """Return the header of a single-scan baseline JPEG with one or three components, or else None."""
    try:
        return _parse_segments(content) if content.startswith(_SOI.to_bytes(2)) else None
    except (struct.error, IndexError, KeyError, ValueError):
        return None


def _parse_segments(content: bytes) -> Header | None:
    offset, marker, restart_interval, frame = 2, _SOI, 0, b""
    required_segments, metadata = [], []
    huffman_tables: dict[int, bytes] = {}
    while marker != _SOS:
        marker, length = _TWO_SHORTS.unpack_from(content, offset)
        start, offset = offset, offset + 2 + length
        if marker in _REQUIRED_MARKERS:
            required_segments.append(content[start:offset])
        elif marker in (_SOF0, _SOF1) and not frame:
            frame = content[start:offset]
        elif marker == _DHT:
            huffman_tables |= _parse_huffman_tables(content[start + 4 : offset])
        elif marker == _DRI and length == 4:
            restart_interval = int.from_bytes(content[start + 4 : offset])
        elif marker == _APP1:
            metadata.append(content[start + 4 : offset])
        elif not _APP0 <= marker <= _COM:
            return None

    scan = required_segments[-1]
    height, width = _TWO_SHORTS.unpack_from(frame, 5)
    component_count = frame[9]
    is_single_scan = component_count == scan[4] and frame[10::3] == scan[5 : 5 + 2 * component_count : 2]
    if frame[4] != 8 or component_count not in (1, 3) or not is_single_scan or not height * width:
        return None
    # A single component is coded block by block, whatever its sampling factors are.
    v_sampling, h_sampling = (frame[11] & 15, frame[11] >> 4) if component_count == 3 else (1, 1)
    if not (0 < v_sampling <= 2 and 0 < h_sampling <= 2) or (
        component_count == 3 and frame[14::3] != b"\x11\x11"
    ):
        return None
    if offset >= len(content):
        return None
    tables, offsets = _TWO_SHORTS.pack(_DHT, 2 + sum(map(len, huffman_tables.values()))), {}
    for table_id, table in huffman_tables.items():
        tables, offsets[table_id] = tables + table, len(tables) + 1
    components = [
        (block_count, offsets[selector >> 4], offsets[16 + (selector & 15)])
        for block_count, selector in zip(
            (v_sampling * h_sampling, 1, 1), scan[6 : 5 + 2 * component_count : 2], strict=False
        )
    ]
    return Header(
        height,
        width,
        8 * v_sampling,
        8 * h_sampling,
        offset,
        restart_interval,
        components,
        frame,
        b"".join([tables, *required_segments]),
        metadata,
    )


@lru_cache(maxsize=16)  # most files use the standard's tables
def _parse_huffman_tables(segment: bytes) -> dict[int, bytes]:
    """Split a DHT segment into tables: an identifier, 16 counts of codes by length, and the symbols."""
    tables = {}
    while segment:
        end = 17 + sum(segment[1:17])
        if end > len(segment):
            raise ValueError(f"a Huffman table of {end} bytes is truncated to {len(segment)}")
        table, segment = segment[:end], segment[end:]
        if table[0] < 16:
            # An optimized DC table lacks the sizes that its image never uses, but a region may need them.
            # Giving them 16-bit codes leaves the other codes unchanged.
            missing_sizes = _DC_SIZES.translate(None, table[17:])
            table = table[:16] + bytes([table[16] + len(missing_sizes)]) + table[17:] + missing_sizes
        tables[table[0]] = table
    return tables
