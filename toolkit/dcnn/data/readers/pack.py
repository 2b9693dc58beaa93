"""Read a split from an FFCV file, written by `dcnn pack` or by FFCV itself."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from dcnn.data.dataset import UNKNOWN_DIGEST, ImageReader, RandomAccessFile, Split, StoredImage
from dcnn.data.decoding.image import EncodedImage, UnreadableImageError
from dcnn.data.decoding.pixel_range import PixelRange
from dcnn.data.readers.beton import JPEG, BetonTables, read_tables
from dcnn.errors import UserError

PACK_SUFFIXES = (".beton", ".ffcv")
RECORD_DTYPE = np.dtype([("checksum", "<u8"), ("index_size", "<u4")])
DIGEST_DTYPE = np.dtype("<u8")
_MAX_UNNAMED_CLASSES = 1_000_000


class CorruptSampleError(UnreadableImageError):
    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}. Copy or pack the file again."


@dataclass
class Appendix:
    """What a pack holds beyond FFCV's tables.

    Args:
        records: The checksum and the block index size of each sample, as RECORD_DTYPE.
        digests: The digest of each sample's original file, as DIGEST_DTYPE. None in format 1.
        classes: The class names.
        pixel_range: The range by which high-depth images were scaled. None in format 1.
        compressed_names: The result of `compress_names`.
    """

    records: np.ndarray
    digests: np.ndarray | None
    classes: list[str]
    pixel_range: PixelRange | None
    compressed_names: bytes

    def to_bytes(self) -> bytes:
        """Serialize in the current format."""
        assert self.digests is not None
        header = json.dumps({"classes": self.classes, "pixel_range": self.pixel_range}).encode()
        return b"".join(
            (self.records.tobytes(), self.digests.tobytes(), header, b"\n", self.compressed_names)
        )

    @classmethod
    def from_bytes(cls, content: bytes, format_version: int, sample_count: int) -> "Appendix":
        records = np.frombuffer(content, RECORD_DTYPE, sample_count)
        if format_version == 1:
            classes, _, compressed_names = content[records.nbytes :].partition(b"\n")
            return cls(records, None, json.loads(classes), None, compressed_names)
        digests = np.frombuffer(content, DIGEST_DTYPE, sample_count, records.nbytes)
        header_line, _, compressed_names = content[records.nbytes + digests.nbytes :].partition(b"\n")
        header = json.loads(header_line)
        pixel_range = header["pixel_range"] and tuple(header["pixel_range"])
        return cls(records, digests, header["classes"], pixel_range, compressed_names)


def compress_names(names: Sequence[str] | None) -> bytes:
    """Serialize the samples' relative names as deflated JSON."""
    return zlib.compress(json.dumps(names).encode(), 1)


class PackReader(ImageReader):
    """Reads one sample at a time, so a pack may be far larger than memory. A row is FFCV's sample id."""

    def __init__(self, path: Path, tables: BetonTables, appendix: Appendix | None) -> None:
        self.file = RandomAccessFile(path)
        self.images, self.sizes, self.appendix = tables.images, tables.sizes, appendix
        self.pixel_range = appendix.pixel_range if appendix else None

    @cached_property
    def _names(self) -> list[str] | None:
        return json.loads(zlib.decompress(self.appendix.compressed_names)) if self.appendix else None

    def get_name(self, row: int) -> str:
        return f"{self.file.path}/{self._names[row]}" if self._names else f"{self.file.path} #{row}"

    def get_relative_names(self) -> list[str] | None:
        return self._names

    def read(self, row: int) -> StoredImage:
        mode, width, height, offset = self.images.item(row)
        size = self.sizes.item(row)
        checksum, index_size = self.appendix.records.item(row) if self.appendix else (None, 0)
        try:
            content = self.file.read(offset, size + index_size)
        except OSError as error:
            raise CorruptSampleError(self.get_name(row), str(error.strerror)) from error
        is_complete = len(content) == size + index_size and (mode == JPEG or size == 3 * height * width > 0)
        if not is_complete or (checksum is not None and checksum != xxh3_64_intdigest(content)):
            raise CorruptSampleError(self.get_name(row), "its bytes in the pack are corrupt")
        if mode == JPEG:
            return EncodedImage(content[:size], content[size:])
        return np.frombuffer(content, np.uint8).reshape(height, width, 3).copy()

    def read_digest(self, row: int) -> int:
        if self.appendix and self.appendix.digests is not None:
            return self.appendix.digests.item(row)
        if self.images["mode"][row] != JPEG:  # the original file's bytes are lost
            return UNKNOWN_DIGEST
        try:
            return super().read_digest(row)
        except CorruptSampleError:
            return UNKNOWN_DIGEST  # reading the image reports the cause


def open_pack(path: Path) -> Split:
    """Open all samples of one file. The classes of a file from FFCV's writer are named "0", "1" and so on."""
    tables = read_tables(path)
    sample_count, appendix = len(tables.labels), None
    if tables.appendix is not None:
        appendix = Appendix.from_bytes(tables.appendix, tables.format_version, sample_count)
    classes = appendix.classes if appendix else _create_numbered_classes(path, tables.labels)
    return Split(PackReader(path, tables, appendix), np.arange(sample_count), tables.labels, classes)


def _create_numbered_classes(path: Path, labels: np.ndarray) -> list[str]:
    if labels.min() < 0 or labels.max() >= _MAX_UNNAMED_CLASSES:
        raise UserError(
            f"{path} has labels from {labels.min()} to {labels.max()}, but they must lie in "
            f"0..{_MAX_UNNAMED_CLASSES - 1}. Write it again with class indices."
        )
    return [str(label) for label in range(labels.max() + 1)]
