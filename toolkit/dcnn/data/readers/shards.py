"""WebDataset shards and Hugging Face parquet files, as sources for packing."""

import json
import logging
import os
import re
import tarfile
import threading
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from dcnn.data.dataset import ImageReader, Layout, Split, StoredImage
from dcnn.data.decoding.image import EncodedImage
from dcnn.data.readers.class_list import read_class_names
from dcnn.data.readers.image_folder import format_names, is_image, normalize_name
from dcnn.data.readers.split_directories import SPLIT_WORDS
from dcnn.data.readers.text_files import LABEL_HEADERS, normalize_header
from dcnn.errors import UserError, import_extra

logger = logging.getLogger(__name__)

_SHARD_SUFFIXES = (".parquet", ".tar", ".tar.gz", ".tgz")
_SHARD_COUNT_PATTERN = re.compile(r"\d-of-(\d+)")
_TRAINING_SHARD_PATTERN = re.compile(r"train-\d{4}")
_CACHE_BYTES = 256 * 2**20
_MAX_SKIPPED_ROWS = 4096

# A class number, a class name, or None for an unlabeled image.
Label = int | str | None


@dataclass
class ShardIndex:
    """Each sample's name and label, and the names of the class numbers if the shard stores them."""

    names: list[str]
    labels: list[Label]
    classes: list[str] | None = None


@dataclass
class ShardReader(ImageReader):
    """Streams the shards. A cache of the latest images serves threads that read slightly out of order."""

    shards: list[Path]
    start_rows: list[int]
    names: list[str]
    may_hold_high_depth = True
    _stream: Iterator[bytes] | None = None
    _next_row: int = 0
    _cache: deque[bytes] = field(default_factory=deque)
    _cached_bytes: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def get_name(self, row: int) -> str:
        return f"{self.shards[bisect_right(self.start_rows, row) - 1]}/{self.names[row]}"

    def get_relative_names(self) -> list[str]:
        return self.names

    def read(self, row: int) -> StoredImage:
        shard_index = bisect_right(self.start_rows, row) - 1
        with self._lock:
            is_far_ahead = self.start_rows[shard_index] > self._next_row + _MAX_SKIPPED_ROWS
            if self._stream is None or is_far_ahead or row < self._next_row - len(self._cache):
                self._stream = chain.from_iterable(map(_iter_images, self.shards[shard_index:]))
                self._next_row, self._cache, self._cached_bytes = self.start_rows[shard_index], deque(), 0
            for content in islice(self._stream, max(row + 1 - self._next_row, 0)):
                while self._cached_bytes > _CACHE_BYTES:
                    self._cached_bytes -= len(self._cache.popleft())
                self._cache.append(content)
                self._cached_bytes += len(content)
                self._next_row += 1
            if row >= self._next_row:
                raise UserError(f"{self.shards[shard_index]} changed while it was being read. Pack it again.")
            return EncodedImage(self._cache[row - self._next_row])


def find_shards(path: Path) -> list[Path]:
    """Return the shard files at any depth below `path`, or `path` itself if it is one."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [
        file
        for file in files
        if file.name.endswith(_SHARD_SUFFIXES)
        and not any(part[0] == "." for part in file.relative_to(path).parts)
    ]


def has_training_shards(path: Path) -> bool:
    """Return whether a file below `path` has a shard's usual name, such as train-00003.tar."""
    return any(_TRAINING_SHARD_PATTERN.search(shard.name) for shard in find_shards(path))


def create_shard_layout(root: Path, shards: list[Path], class_list_path: Path | None) -> Layout:
    """Group the shards by the split in their paths. `class_list_path` may name their class numbers."""
    shards_by_split = defaultdict(list)
    for shard in shards:
        words = re.findall("[a-z]+", str(shard.relative_to(root) if shard != root else shard.name).lower())
        shards_by_split[
            next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), "")
        ].append(shard)
    if "" in shards_by_split and len(shards_by_split) > 1:
        raise UserError(f"The name of {shards_by_split[''][0]} gives no split. Rename it, or move it away.")

    layout: Layout = {}
    for name, files in shards_by_split.items():
        _check_shards_complete(files)
        indexes = [(_index_parquet if file.suffix == ".parquet" else _index_tar)(file) for file in files]
        if name == "test" and all(label is None for index in indexes for label in index.labels):
            logger.warning("Skipping the test shards, such as %s: they have no labels.", files[0])
        else:
            layout[name or "train"] = partial(_create_split, files, indexes, class_list_path)
    return layout


def _check_shards_complete(files: list[Path]) -> None:
    if other := next((file for file in files if file.parent != files[0].parent), None):
        raise UserError(f"{files[0]} and {other} could belong to different data sets. Give one's directory.")
    if (match := _SHARD_COUNT_PATTERN.search(files[0].name)) and int(match[1]) != len(files):
        raise UserError(
            f"{files[0]} is one of {int(match[1])} shards, but there are {len(files)}. Complete the "
            "download, or rename the files to pack only these."
        )


def _create_split(files: list[Path], indexes: list[ShardIndex], class_list_path: Path | None) -> Split:
    names = [name for index in indexes for name in index.names]
    if len(set(names)) < len(names):
        names = [
            f"{file.name}/{name}" for file, index in zip(files, indexes, strict=True) for name in index.names
        ]
    reader = ShardReader(files, [0, *accumulate(len(index.names) for index in indexes[:-1])], names)
    labels = [label for index in indexes for label in index.labels]
    if not labels or None in labels:
        raise UserError(
            f"{reader.get_name(labels.index(None)) if labels else files[0]} has no label. Each sample "
            "needs one image, and a class in a field called cls or label."
        )
    if any(index.classes != indexes[0].classes for index in indexes):
        raise UserError(f"The shards beside {files[0]} name different classes. Pack one data set at a time.")
    if not all(isinstance(label, int) for label in labels):
        return Split.from_class_names(reader, [normalize_name(str(label)) for label in labels])
    class_ids = np.array(labels, np.int64)
    classes = indexes[0].classes
    if (
        classes is None
        and class_list_path
        and not all(map(str.isdecimal, listed_classes := read_class_names(class_list_path)))
    ):
        classes = listed_classes
    if classes is None:
        present_ids, class_ids = np.unique(class_ids, return_inverse=True)
        classes = [str(class_id) for class_id in present_ids]
    if class_ids.max() >= len(classes):
        raise UserError(
            f"The shards beside {files[0]} have the label {class_ids.max()}, "
            f"but only {len(classes)} classes are named."
        )
    if duplicates := [name for name, count in Counter(classes).items() if count > 1]:
        raise UserError(
            f"Several classes of {files[0]} are called {duplicates[0]}. Class names must be unique."
        )
    return Split(reader, np.arange(len(class_ids)), class_ids, classes)


def _iter_images(path: Path) -> Iterator[bytes]:
    if path.suffix != ".parquet":
        yield from (content for _, content, _ in _iter_tar_samples(path))
        return
    with _open_parquet(path) as file:
        column = _find_image_column(path, file.schema_arrow)
        for batch in file.iter_batches(batch_size=64, columns=[column]):
            for image in batch[column].to_pylist():
                yield (image["bytes"] if isinstance(image, dict) else image) or b""


def _choose_label_field(path: Path, fields: list[str], is_label: Callable[[str], bool]) -> str | None:
    """Return the one field that holds the labels. A field called label or cls wins over others."""
    candidates = [name for name in fields if name in ("label", "cls")] or [
        name for name in fields if is_label(name)
    ]
    if len(candidates) > 1:
        raise UserError(
            f"Cannot tell which field of {path} holds the classes ({format_names(candidates)}). "
            "Call it label."
        )
    return candidates[0] if candidates else None


def _is_label_name(name: str) -> bool:
    return normalize_header(name) in LABEL_HEADERS


def _parse_label(path: Path, value: Any) -> Label:
    if isinstance(value, bytes):
        value = value.decode().strip()
        value = int(value) if re.fullmatch(r"-?\d+", value) else value
    if not isinstance(value, Label):
        raise UserError(f"{path} has the label {value}, but each image needs one class number or name.")
    return None if value == "" or (isinstance(value, int) and value < 0) else value


def _iter_tar_samples(path: Path) -> Iterator[tuple[str, bytes, dict[str, bytes]]]:
    """Yield each sample's image name, its image, and its other files by suffix."""
    iterators = import_extra("webdataset.tariterators", "shards")
    try:
        with path.open("rb") as stream:
            # Given an open file, webdataset does not interpret the path as a URL or a command.
            for sample in iterators.group_by_keys(
                iterators.tar_file_expander([{"url": str(path), "stream": stream}])
            ):
                image_keys = [suffix for suffix in sample if is_image(f"image.{suffix}")]
                if len(image_keys) != 1:
                    raise UserError(
                        f"The sample {sample['__key__']} in {path} has {len(image_keys)} images, but "
                        "needs one."
                    )
                yield f"{sample['__key__']}.{image_keys[0]}", sample.pop(image_keys[0]), sample
            if path.suffix == ".tar":  # tarfile takes a missing header for the end of the archive
                stream.seek(-2 * tarfile.BLOCKSIZE, os.SEEK_END)
                if any(stream.read()):
                    raise tarfile.ReadError("no end-of-archive marker")
    except UserError:
        raise
    except (OSError, EOFError, ValueError, tarfile.TarError) as error:
        cause = str(error.args[0]).partition(" @ ")[0]
        raise UserError(
            f"{path} is truncated, corrupt or no WebDataset shard ({cause}). Download it again."
        ) from error


def _index_tar(path: Path) -> ShardIndex:
    index = ShardIndex([], [])
    for name, _, files in _iter_tar_samples(path):
        try:
            fields = files if any(map(_is_label_name, files)) else dict(json.loads(files.get("json", b"{}")))
            label_field = _choose_label_field(path, list(fields), _is_label_name)
            index.labels.append(_parse_label(path, fields[label_field]) if label_field else None)
        except (json.JSONDecodeError, UnicodeDecodeError, TypeError) as error:
            raise UserError(f"Cannot parse the label of {name} in {path}: {error}.") from error
        index.names.append(name)
    return index


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    pyarrow, parquet = import_extra("pyarrow", "shards"), import_extra("pyarrow.parquet", "shards")
    try:
        with parquet.ParquetFile(path) as file:
            yield file
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(
            f"{path} is truncated, corrupt or no parquet file ({error}). Download it again."
        ) from error


def _find_image_column(path: Path, schema: Any) -> str:
    """Find the column of Hugging Face's Image type, a struct of bytes and path, or of plain bytes."""
    columns = [
        column.name for column in schema if re.match(r"(struct<.*bytes: )?(large_)?binary", str(column.type))
    ]
    columns = ["image"] if "image" in columns else columns
    if len(columns) != 1:
        raise UserError(
            f"{path} has {len(columns)} columns of image bytes, but needs one, or one called image."
        )
    return columns[0]


def _index_parquet(path: Path) -> ShardIndex:
    with _open_parquet(path) as file:
        schema, row_count = file.schema_arrow, file.metadata.num_rows
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        features = metadata.get("info", {}).get("features", {})
        classes_by_column = {
            name: feature["names"] for name, feature in features.items() if "names" in feature
        }
        is_label = classes_by_column.__contains__ if len(classes_by_column) == 1 else _is_label_name
        label_column = _choose_label_field(path, schema.names, is_label)
        values = file.read([label_column])[label_column].to_pylist() if label_column else [None] * row_count
        image_column = _find_image_column(path, schema)
        names = [""]
        if "path: " in str(schema.field(image_column).type):
            names = file.read([f"{image_column}.path"]).flatten().column(0).to_pylist()
    if not all(names) or len(set(names)) < row_count:
        names = [f"#{row}" for row in range(row_count)]
    return ShardIndex(
        names, [_parse_label(path, value) for value in values], classes_by_column.get(label_column)
    )
