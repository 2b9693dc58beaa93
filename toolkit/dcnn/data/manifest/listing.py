"""What identifies the samples that are on disk: names, content digests and probes of the pixels."""

import unicodedata
from functools import cached_property

import numpy as np
from PIL import Image
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from dcnn.data.dataset import UNKNOWN_DIGEST, ArrayReader, Split, compute_digest
from dcnn.data.decoding.image import UnreadableImageError
from dcnn.data.prefetch import get_default_worker_count, map_range

# A probe describes one decoded image, so that it is recognized in another encoding.
PROBE_DTYPE = np.dtype(
    [("index", "<i8"), ("stored_digest", "<u8"), ("pixel_digest", "<u8"), ("perceptual_hash", "<u8")]
)
_DIGESTS_PER_TASK = 128


def encode_names(names: list[str]) -> bytes:
    """Join names with NUL, in the Unicode form that is the same on every operating system."""
    return unicodedata.normalize("NFC", "\0".join(names)).encode(errors="surrogateescape")


def decode_names(encoded: bytes) -> list[str]:
    return encoded.decode(errors="surrogateescape").split("\0") if encoded else []


def anonymize_name(name: str) -> str:
    """Replace the directory and the stem by hashes, which can be compared but not read."""
    directory, _, file_name = name.rpartition("/")
    directory_hash, stem_hash = (
        xxh3_64_hexdigest(part.encode(errors="surrogateescape"))[:12]
        for part in (directory, remove_suffix(file_name))
    )
    return f"{directory_hash}/{stem_hash}"


def remove_suffix(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return stem if stem and "/" not in suffix else name


class SampleListing:
    """The samples of one split of a layout. Each digest is read at most once, and only on request."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self.digests = np.full(len(split), UNKNOWN_DIGEST, np.uint64)
        self._is_read = np.zeros(len(split), bool)

    @cached_property
    def encoded_names(self) -> bytes:
        return encode_names(self.split.get_relative_names())

    def read_digests(self, indices: np.ndarray) -> None:
        """Fill `digests` at `indices`. An unreadable image keeps UNKNOWN_DIGEST."""
        indices = indices[~self._is_read[indices]]
        rows = self.split.rows[indices].tolist()

        def read_chunk(chunk_index: int) -> None:
            chunk_slice = slice(chunk_index * _DIGESTS_PER_TASK, (chunk_index + 1) * _DIGESTS_PER_TASK)
            self.digests[indices[chunk_slice]] = np.array(
                [self._read_digest(row) for row in rows[chunk_slice]], np.uint64
            )

        worker_count = 0 if isinstance(self.split.reader, ArrayReader) else get_default_worker_count()
        list(map_range(read_chunk, -(-len(rows) // _DIGESTS_PER_TASK), worker_count))
        self._is_read[indices] = True

    def read_probe(self, index: int) -> np.void | None:
        """Compute the PROBE of an image, or return None if it is unreadable."""
        try:
            stored_image = self.split.read(index)
            pixels = self.split.decode(index, stored_image)
        except UnreadableImageError:
            return None
        probe_fields = (
            index,
            compute_digest(stored_image),
            xxh3_64_intdigest(pixels.tobytes()),
            _compute_perceptual_hash(pixels),
        )
        return np.array([probe_fields], PROBE_DTYPE)[0]

    def _read_digest(self, row: int) -> int:
        try:
            return self.split.reader.read_digest(row)
        except UnreadableImageError:
            return UNKNOWN_DIGEST


def _compute_perceptual_hash(pixels: np.ndarray) -> int:
    """Compute the 64-bit median hash of a uint8 HWC image. Resizing or compression flips few of its bits."""
    gray = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("F")
    blocks = np.asarray(gray.resize((8, 8), Image.Resampling.BOX))
    return int.from_bytes(np.packbits(blocks > np.median(blocks)).tobytes())
