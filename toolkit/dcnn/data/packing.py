"""Write a data set as FFCV files, one per split."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simplejpeg
from xxhash import xxh3_64_intdigest

from dcnn.data.dataset import Split, compute_digest
from dcnn.data.decoding.image import EncodedImage, UnreadableImageError, parse_baseline_header
from dcnn.data.decoding.jpeg.regions import build_block_index
from dcnn.data.prefetch import get_default_worker_count, map_range
from dcnn.data.readers.beton import JPEG, RAW, BetonWriter, Sample, has_pack_marker
from dcnn.data.readers.factory import find_packs
from dcnn.data.readers.pack import DIGEST_DTYPE, RECORD_DTYPE, Appendix, PackReader, compress_names
from dcnn.data.splits import open_source_splits
from dcnn.data.transforms.resize import resize
from dcnn.data.verify import capture_decode_error
from dcnn.errors import UserError
from dcnn.fileio import (
    atomic_write,
    check_replaceable,
    lock_directory,
    remove_partial_files,
    require_disk_space,
)
from dcnn.recipe.data import DataSettings

# Called with the count of images done, their total count, and the name of the split.
ProgressCallback = Callable[[int, int, str], None]

_MAX_SIDE = 65_500  # JPEG's limit; FFCV stores a side as uint16
_DEFAULT_RESIZED_QUALITY = 90
_ESTIMATE_SAMPLE_COUNT = 24
_TABLE_BYTES_PER_SAMPLE = 128


@dataclass(frozen=True)
class Compression:
    """The lossy re-encoding of the training images. By default there is none.

    Args:
        quality: The JPEG quality, from 1 to 100.
        max_side: The longest side in pixels. Larger images are downscaled.
    """

    quality: int | None = None
    max_side: int | None = None

    def __post_init__(self) -> None:
        if self.quality is not None and not 1 <= self.quality <= 100:
            raise UserError(f"`quality` is {self.quality}, but must be between 1 and 100.")
        if self.max_side is not None and self.max_side < 1:
            raise UserError(f"`max_side` is {self.max_side}, but must be at least 1.")


class _EncodedSample(NamedTuple):
    sample: Sample
    digest: int  # of the original file


def pack_dataset(
    source: DataSettings,
    destination: Path,
    compression: Compression | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = lambda *_: None,
) -> dict[Path, int]:
    """Write `destination`/SPLIT.beton for each split, and return the image count of each file.

    `compression` applies only to the training split. No file appears until all are complete. If any image is
    unreadable, the error lists every such image.
    """
    _check_destination(Path(source.path or "").expanduser(), destination, overwrite)
    splits = open_source_splits(source)
    pack_paths = {name: destination / f"{name}.beton" for name in splits}
    compressions = dict.fromkeys(splits, Compression()) | {"train": compression or Compression()}
    worker_count = get_default_worker_count() if source.workers is None else source.workers
    errors: list[UnreadableImageError] = []

    def iter_valid_samples(name: str, split: Split) -> Iterator[_EncodedSample]:
        for done_count, result in enumerate(_encode_split(split, compressions[name], worker_count), 1):
            progress(done_count, len(split), name)
            if isinstance(result, UnreadableImageError):
                errors.append(result)
            elif not errors:  # after an error the pass only looks for more
                yield result

    with lock_directory(destination, wait=False), ExitStack() as exit_stack:
        _check_destination(Path(source.path or "").expanduser(), destination, overwrite)  # now under the lock
        if stale_paths := sorted(set(find_packs(destination).values()) - set(pack_paths.values())):
            raise UserError(
                f"{stale_paths[0]} would be read as part of this pack. Move it, or choose another directory."
            )
        remove_partial_files(destination, "*.beton")
        sizes = (_estimate_bytes(split, compressions[name], worker_count) for name, split in splits.items())
        require_disk_space(destination, sum(sizes))
        for name, split in splits.items():
            partial_path = exit_stack.enter_context(atomic_write(pack_paths[name]))
            _write_pack(partial_path, split, iter_valid_samples(name, split))
        if errors:
            lines = "".join(f"\n  {error.name}: {error.reason}" for error in errors)
            raise UserError(f"Nothing was packed. Replace or remove these images ({len(errors)}):{lines}")
    return {pack_paths[name]: len(split) for name, split in splits.items()}


def _check_destination(source_path: Path, destination: Path, overwrite: bool) -> None:
    if destination.exists() and not destination.is_dir():
        raise UserError(f"{destination} is a file. Give a directory for the packed files.")
    if destination.resolve() == source_path.resolve():
        raise UserError(
            f"A pack in {source_path} itself would hide the images there. Choose another directory."
        )
    existing_paths = sorted(find_packs(destination).values()) if destination.is_dir() else []
    for path in existing_paths:
        check_replaceable(path, has_pack_marker, "a pack")
    if existing_paths and not overwrite:
        raise UserError(f"{existing_paths[0]} exists. Choose another directory, or pass `overwrite`.")


def _estimate_bytes(split: Split, compression: Compression, worker_count: int) -> int:
    """Estimate the file size from a few evenly spaced samples, with a margin of 10%."""
    subset = split.subset(split.sample_indices(_ESTIMATE_SAMPLE_COUNT))
    subset_bytes = sum(
        len(result.sample.content) + len(result.sample.trailer)
        for result in _encode_split(subset, compression, worker_count)
        if isinstance(result, _EncodedSample)
    )
    return int(len(split) * (1.1 * subset_bytes / len(subset) + _TABLE_BYTES_PER_SAMPLE))


def _encode_split(
    split: Split, compression: Compression, worker_count: int
) -> Iterator[_EncodedSample | UnreadableImageError]:
    encode = capture_decode_error(lambda index: _encode_sample(split, index, compression))
    return map_range(encode, len(split), worker_count)


def _encode_sample(split: Split, index: int, compression: Compression) -> _EncodedSample:
    stored, label = split.read(index), int(split.labels[index])
    # Decoded even if its bytes are kept, so that a corrupt image is found now.
    pixels = split.decode(index, stored)
    if max(pixels.shape[:2]) > _MAX_SIDE:
        raise UnreadableImageError(split.get_name(index), f"it has a side of over {_MAX_SIDE:,} pixels")
    original_bytes = stored.content if isinstance(stored, EncodedImage) else b""
    pixels, content = _compress(pixels, original_bytes, compression)
    # A pack of a pack keeps the digests of the files that the first was made from.
    is_repacked = isinstance(split.reader, PackReader)
    digest = split.reader.read_digest(split.rows[index]) if is_repacked else compute_digest(stored)
    with suppress(ValueError, KeyError):
        height, width, color_space, _ = simplejpeg.decode_jpeg_header(content)
        if color_space in ("YCbCr", "RGB", "Gray"):  # those that FFCV decodes
            return _EncodedSample(
                Sample(JPEG, height, width, content, label, build_block_index(content)), digest
            )
    return _EncodedSample(Sample(RAW, pixels.shape[0], pixels.shape[1], pixels.tobytes(), label, b""), digest)


def _compress(pixels: np.ndarray, original: bytes, compression: Compression) -> tuple[np.ndarray, bytes]:
    """Return the uint8 HWC pixels and the file content to store, given those of the original."""
    quality, long_side = compression.quality, max(pixels.shape[:2])
    if compression.max_side and long_side > compression.max_side:
        height, width = (max(round(side * compression.max_side / long_side), 1) for side in pixels.shape[:2])
        pixels, original = resize(pixels, height, width, "bicubic"), b""
        quality = quality or _DEFAULT_RESIZED_QUALITY
    if not quality:
        return pixels, original
    content = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling="420")
    keeps_original = len(original) <= len(content) and parse_baseline_header(original)
    return pixels, original if keeps_original else content


def _write_pack(path: Path, split: Split, samples: Iterable[_EncodedSample]) -> None:
    records, digests = np.zeros(len(split), RECORD_DTYPE), np.zeros(len(split), DIGEST_DTYPE)

    def iter_recorded_samples() -> Iterator[Sample]:
        for row, (sample, digest) in enumerate(samples):
            records[row] = xxh3_64_intdigest(sample.content + sample.trailer), len(sample.trailer)
            digests[row] = digest
            yield sample

    writer = BetonWriter(path, len(split))
    writer.write_samples(iter_recorded_samples())
    names = None if split.reader.get_relative_names() is None else split.get_relative_names()
    appendix = Appendix(records, digests, split.classes, split.pixel_range, compress_names(names))
    writer.write_tables(appendix.to_bytes())
