"""Read and write FFCV's `.beton` file format (version 2) with NumPy alone.

FFCV is not imported: it needs a compiler and OpenCV, and its import sets torch to one thread. Its writer also
re-encodes every JPEG, and hangs if an image is larger than a page or a worker fails.

A file consists of a header, one descriptor per field, one metadata row per sample, the image bytes, our
appendix, and the allocation table.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64

from dcnn.errors import UserError

FFCV_VERSION = 2
JPEG, RAW = 0, 1  # FFCV's image modes
HEADER_DTYPE = np.dtype(
    [
        ("version", "<u2"),
        ("num_fields", "<u2"),
        ("page_size", "<u4"),
        ("num_samples", "<u8"),
        ("alloc_table_ptr", "<u8"),
    ]
)
FIELD_DTYPE = np.dtype([("type_id", "u1"), ("name", "u1", 16), ("arguments", "u1", 1024)])
ALLOCATION_DTYPE = np.dtype([("sample_id", "<u8"), ("ptr", "<u8"), ("size", "<u8")])

_INT_FIELD, _IMAGE_FIELD = 1, 2
_BYTES_DTYPE = np.dtype([("ptr", "<u8"), ("size", "<u8")])
_METADATA_DTYPES: dict[int, np.dtype] = {
    0: np.dtype("<f8"),  # FloatField
    _INT_FIELD: np.dtype("<i8"),
    _IMAGE_FIELD: np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("data_ptr", "<u8")]),
    3: _BYTES_DTYPE,  # BytesField
    4: np.dtype("<u8"),  # NDArrayField
    5: _BYTES_DTYPE,  # JSONField
    6: np.dtype("<u8"),  # TorchTensorField
}
_MIN_PAGE_SIZE = 8 << 20

# FFCV leaves the arguments of an image field empty. Ours hold the marker, the format version as a digit,
# the offset of the appendix, and a checksum of everything but the image bytes.
PACK_FORMAT_VERSION = 2
_MARKER = b"dcnn-pack-"
_SIGNATURE = struct.Struct(f"<{len(_MARKER)}scQQ")


class Sample(NamedTuple):
    """One image to write: JPEG bytes, or raw uint8 HWC RGB pixels."""

    mode: int
    height: int
    width: int
    content: bytes
    label: int
    trailer: bytes  # stored directly after the content, where FFCV does not read


@dataclass
class BetonTables:
    """The tables of a file, with one row per sample."""

    images: np.ndarray  # structured, with the fields mode, width, height and data_ptr
    sizes: np.ndarray  # int64 bytes of each image
    labels: np.ndarray  # int64
    appendix: bytes | None  # None in a file from FFCV's writer
    format_version: int  # of the appendix


def get_metadata_dtype(type_ids: Iterable[int]) -> np.dtype:
    """Return the dtype of one metadata row, with the fields f0, f1, ... in the order of `type_ids`."""
    return np.dtype([("", _METADATA_DTYPES[type_id]) for type_id in type_ids], align=True)


class BetonWriter:
    """Write `sample_count` samples with the fields `image` and `label`."""

    def __init__(self, path: Path, sample_count: int) -> None:
        self._path = path
        self._header = np.array([(FFCV_VERSION, 2, _MIN_PAGE_SIZE, sample_count, 0)], HEADER_DTYPE)
        self._fields = np.zeros(2, FIELD_DTYPE)
        self._fields["type_id"] = _IMAGE_FIELD, _INT_FIELD
        self._fields["name"][:, :5] = list(b"image"), list(b"label")
        self._metadata = np.zeros(sample_count, get_metadata_dtype((_IMAGE_FIELD, _INT_FIELD)))
        self._allocations = np.zeros(sample_count, ALLOCATION_DTYPE)
        self._end_offset = self._header.nbytes + self._fields.nbytes + self._metadata.nbytes

    def write_samples(self, samples: Iterable[Sample]) -> None:
        """Write the image bytes, so that no image crosses one of FFCV's pages."""
        page_size = _MIN_PAGE_SIZE
        with self._path.open("wb") as file:
            for row, sample in enumerate(samples):
                offset, size = self._end_offset, len(sample.content)
                # Doubling keeps the earlier samples valid, since it only removes page boundaries.
                while size > page_size:
                    page_size *= 2
                if offset % page_size + size > page_size:
                    offset += -offset % page_size
                file.seek(offset)
                file.write(sample.content + sample.trailer)
                self._end_offset = offset + size + len(sample.trailer)
                self._metadata[row] = ((sample.mode, sample.width, sample.height, offset), sample.label)
                self._allocations[row] = (row, offset, size)
        self._header["page_size"] = page_size

    def write_tables(self, appendix: bytes) -> None:
        """Complete the file with its header, its tables and `appendix`."""
        self._header["alloc_table_ptr"] = self._end_offset + len(appendix)
        checksum = _compute_checksum(
            PACK_FORMAT_VERSION, self._header, self._metadata, self._allocations, appendix
        )
        signature = _SIGNATURE.pack(_MARKER, b"%d" % PACK_FORMAT_VERSION, self._end_offset, checksum)
        self._fields["arguments"][0, : _SIGNATURE.size] = list(signature)
        with self._path.open("r+b") as file:
            file.writelines((self._header.data, self._fields.data, self._metadata.data))
            file.seek(self._end_offset)
            file.writelines((appendix, self._allocations.data))


def read_tables(path: Path) -> BetonTables:
    """Read and verify the tables of a file that we or FFCV wrote. The first image and int fields are used."""
    try:
        with path.open("rb") as file:
            return _parse_tables(file, path.stat().st_size)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, IndexError) as error:
        raise UserError(
            f"{path} is truncated, corrupt or not an FFCV file of images ({error}). Copy or pack it again."
        ) from error


def has_pack_marker(path: Path) -> bool:
    """Return whether `BetonWriter` wrote `path`. The rest of the file may be corrupt."""
    with path.open("rb") as file:
        file.seek(HEADER_DTYPE.itemsize)
        return _read_array(file, FIELD_DTYPE, 1)["arguments"].tobytes().startswith(_MARKER)


def _parse_tables(file: BinaryIO, file_size: int) -> BetonTables:
    header = _read_array(file, HEADER_DTYPE, 1)
    version, field_count, _, sample_count, table_offset = header.item(0)
    if version != FFCV_VERSION:
        raise ValueError(f"its format version is {version}, not {FFCV_VERSION}")
    # Checked before any table is read, since a corrupt header can claim more rows than fit in memory.
    allocation_count, remainder = divmod(file_size - table_offset, ALLOCATION_DTYPE.itemsize)
    is_plausible = 0 < sample_count <= allocation_count <= sample_count * field_count
    if remainder or not is_plausible or sample_count * field_count > table_offset:
        raise ValueError(f"its size of {file_size:,} bytes does not match its header")

    fields = _read_array(file, FIELD_DTYPE, field_count)
    type_ids = fields["type_id"].tolist()
    if unknown_type_ids := set(type_ids) - _METADATA_DTYPES.keys():
        raise ValueError(f"it has a field of the custom type {min(unknown_type_ids)}")
    if _IMAGE_FIELD not in type_ids or _INT_FIELD not in type_ids:
        raise ValueError("it needs an RGBImageField and an IntField")
    image_field, label_field = type_ids.index(_IMAGE_FIELD), type_ids.index(_INT_FIELD)
    metadata = _read_array(file, get_metadata_dtype(type_ids), sample_count)
    file.seek(table_offset)
    allocations = _read_array(file, ALLOCATION_DTYPE, allocation_count)

    appendix, format_version = None, 0
    marker, version_digit, appendix_offset, checksum = _SIGNATURE.unpack_from(
        fields["arguments"][image_field]
    )
    if any(marker) or appendix_offset or checksum:
        if marker != _MARKER or version_digit not in b"123456789" or appendix_offset >= table_offset:
            raise ValueError("its signature is invalid")
        if (format_version := int(version_digit)) > PACK_FORMAT_VERSION:
            raise ValueError(f"it has pack format {format_version}, which a newer dcnn may have written")
        file.seek(appendix_offset)
        appendix = file.read(table_offset - appendix_offset)
        if checksum != _compute_checksum(format_version, header, metadata, allocations, appendix):
            raise ValueError("its tables fail their checksum")
    images, labels = metadata[f"f{image_field}"].copy(), metadata[f"f{label_field}"].copy()
    sizes = _find_image_sizes(images, allocations, table_offset)
    return BetonTables(images, sizes, labels, appendix, format_version)


def _read_array(file: BinaryIO, dtype: np.dtype, count: int) -> np.ndarray:
    return np.frombuffer(file.read(dtype.itemsize * count), dtype, count)


def _find_image_sizes(images: np.ndarray, allocations: np.ndarray, end_offset: int) -> np.ndarray:
    allocations = allocations[np.lexsort((allocations["size"], allocations["ptr"]))]
    # An empty BytesField shares its pointer with the next allocation, so take the largest at each pointer.
    matches = allocations[np.searchsorted(allocations["ptr"], images["data_ptr"], side="right") - 1]
    if (matches["ptr"] != images["data_ptr"]).any() or (matches["ptr"] + matches["size"] > end_offset).any():
        raise ValueError("its metadata and its allocation table disagree")
    return matches["size"].astype(np.int64)


def _compute_checksum(format_version: int, *parts: np.ndarray | bytes) -> int:
    digest = xxh3_64(seed=format_version - 1)  # so that a corrupt version digit fails the checksum too
    for part in parts:
        digest.update(part if isinstance(part, bytes) else part.data)
    return digest.intdigest()
