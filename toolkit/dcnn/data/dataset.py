"""Readers, which give access to images by row, and `Split`, a labeled selection of a reader's rows."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from dcnn.data.decoding.image import EncodedImage, decode_image, read_file
from dcnn.data.decoding.pixel_range import PixelRange
from dcnn.errors import UserError

# Either an image file, or uint8 HWC pixels.
StoredImage = EncodedImage | np.ndarray

UNKNOWN_DIGEST = 0
# These are part of the manifest and pack formats.
_DIGEST_BLOCK_BYTES = 32_768
_DIGEST_BLOCK_COUNT = 8
_FINGERPRINT_IMAGE_COUNT = 16


def compute_digest(image: StoredImage) -> int:
    """Compute the nonzero 64-bit digest that identifies an image whatever its name."""
    content = image.content if isinstance(image, EncodedImage) else image.tobytes()
    return hash_blocks(len(content), lambda offset, size: content[offset : offset + size])


def hash_blocks(size: int, read: Callable[[int, int], bytes]) -> int:
    """Hash `size` bytes, given `read(offset, size)`. Above 256 KiB, hash eight evenly spaced blocks."""
    digest = xxh3_64(seed=size)
    if size <= _DIGEST_BLOCK_COUNT * _DIGEST_BLOCK_BYTES:
        digest.update(read(0, size))
    else:
        for block_index in range(_DIGEST_BLOCK_COUNT):
            offset = block_index * (size - _DIGEST_BLOCK_BYTES) // (_DIGEST_BLOCK_COUNT - 1)
            digest.update(read(offset, _DIGEST_BLOCK_BYTES))
    return digest.intdigest() or 1


class ImageReader(ABC):
    """Images by row number. Any thread may read them."""

    # The range by which high-depth images were already scaled to uint8, as in a pack.
    pixel_range: PixelRange | None = None
    # Whether `read` may return a file that is signed or has more than 8 bits.
    may_hold_high_depth = False

    @abstractmethod
    def read(self, row: int) -> StoredImage:
        """Read an image, or raise UnreadableImageError."""

    @abstractmethod
    def get_name(self, row: int) -> str:
        """Return the image's name for messages, usually its full path."""

    def get_relative_names(self) -> list[str] | None:
        """Return each row's path within its split, such as "cat/1.jpg", or None if rows have no names."""
        return None

    def read_digest(self, row: int) -> int:
        """Return `compute_digest` of the image's original file, or UNKNOWN_DIGEST if that is lost."""
        return compute_digest(self.read(row))


@dataclass
class FileReader(ImageReader):
    root: str
    files: list[str]
    may_hold_high_depth = True

    def get_name(self, row: int) -> str:
        return os.path.join(self.root, self.files[row])  # noqa: PTH118

    def get_relative_names(self) -> list[str]:
        return self.files

    def read(self, row: int) -> StoredImage:
        return EncodedImage(read_file(self.get_name(row)))

    def read_digest(self, row: int) -> int:
        try:
            descriptor = os.open(self.get_name(row), os.O_RDONLY)
            try:
                file_size = os.fstat(descriptor).st_size
                return hash_blocks(file_size, lambda offset, size: os.pread(descriptor, size, offset))
            finally:
                os.close(descriptor)
        except OSError:
            return UNKNOWN_DIGEST  # reading the image reports the cause


@dataclass
class ArrayReader(ImageReader):
    title: str
    pixels: np.ndarray  # uint8 NHWC

    def get_name(self, row: int) -> str:
        return f"{self.title} #{row}"

    def read(self, row: int) -> StoredImage:
        return self.pixels[row]


class RandomAccessFile:
    """Reads byte ranges from any thread. Unlike a memory map, it does not crash if the file shrinks.

    It stays open, because on a cluster's file system each `open` is a request to a server.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return RandomAccessFile, (self.path,)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)


@dataclass
class Split:
    """Some `rows` of a reader, with int64 `labels` that index `classes`."""

    reader: ImageReader
    rows: np.ndarray
    labels: np.ndarray
    classes: list[str]
    title: str = "all"  # or train, val or test
    pixel_range: PixelRange | None = None

    @classmethod
    def from_class_names(cls, reader: ImageReader, class_names: Sequence[str]) -> "Split":
        """Create a split of all rows, given the class name of each."""
        classes = sorted(set(class_names))
        label_by_name = {name: label for label, name in enumerate(classes)}
        labels = np.array([label_by_name[name] for name in class_names], np.int64)
        return cls(reader, np.arange(len(labels)), labels, classes)

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, indices: np.ndarray) -> "Split":
        """Select samples by indices or a boolean mask, as `torch.utils.data.Subset` does."""
        return replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def with_pixel_range(self, pixel_range: PixelRange | None) -> "Split":
        """Return the split that decodes high-depth images with a model's `pixel_range`."""
        packed_range = self.reader.pixel_range
        if pixel_range and packed_range and tuple(pixel_range) != tuple(packed_range):
            raise UserError(
                f"{self.get_name(0)} was packed with pixel_range {list(packed_range)}, but the model needs "
                f"{list(pixel_range)}. Use the original images, or pack them again with that pixel_range."
            )
        return replace(self, pixel_range=pixel_range)

    def sample_indices(self, count: int) -> np.ndarray:
        """Return at most `count` evenly spaced indices."""
        return np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(np.int64)

    def get_name(self, index: int) -> str:
        return self.reader.get_name(self.rows[index])

    def get_relative_names(self) -> list[str]:
        """Return each sample's path within the split, or "#ROW" if the reader has no names."""
        names = self.reader.get_relative_names()
        if names is None:
            return [f"#{row}" for row in self.rows.tolist()]
        if np.array_equal(self.rows, np.arange(len(names))):
            return names
        return [names[row] for row in self.rows.tolist()]

    def read(self, index: int) -> StoredImage:
        return self.reader.read(self.rows[index])

    def load_array(self, index: int) -> np.ndarray:
        """Decode the upright image as uint8 HWC. It is RGB, except in the built-in gray data sets."""
        return self.decode(index, self.read(index))

    def decode(self, index: int, stored: StoredImage) -> np.ndarray:
        """Decode the result of `read(index)`, as `load_array` does."""
        if isinstance(stored, EncodedImage):
            return decode_image(stored.content, self.get_name(index), self.pixel_range)
        return stored

    def load_tensor(self, index: int) -> torch.Tensor:
        """Decode the upright image as uint8 CHW."""
        return torch.from_numpy(self.load_array(index)).permute(2, 0, 1)


# A function that opens each of "train", "val" and "test", so that evaluation never scans the training images.
Layout = dict[str, Callable[[], Split]]


def compute_fingerprint(splits: dict[str, Split]) -> dict[str, Any]:
    """Hash the class names, the labels and a few images of each split, as runs without a manifest did."""
    classes = splits["train"].classes
    class_names_digest = xxh3_64("\0".join(classes).encode(errors="surrogateescape")).hexdigest()
    fingerprint: dict[str, Any] = {"classes": len(classes), "class names": class_names_digest}
    for name, split in sorted(splits.items()):
        pixel_hasher = xxh3_64()
        for index in split.sample_indices(_FINGERPRINT_IMAGE_COUNT):
            pixel_hasher.update(split.load_array(index).tobytes())
        fingerprint[f"{name} images"] = len(split)
        fingerprint[f"{name} labels"] = xxh3_64(split.labels.astype(np.int64).tobytes()).hexdigest()
        fingerprint[f"{name} pixels"] = pixel_hasher.hexdigest()
    return fingerprint
