"""The manifest: each sample's name, label, split and content digest, and its stored format."""

import io
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from dcnn.data.dataset import UNKNOWN_DIGEST
from dcnn.data.decoding.pixel_range import PixelRange
from dcnn.data.manifest.listing import PROBE_DTYPE, SampleListing, anonymize_name, decode_names, encode_names
from dcnn.errors import UserError

FORMAT_VERSION = 1
# Reading every file of a larger data set would delay each start by minutes on a shared file system.
MAX_FULLY_HASHED_SAMPLES = 150_000
_SPARSE_DIGEST_COUNT = 2048
_PROBE_COUNT = 16


class Role(IntEnum):
    """The split that a run uses a sample for. The values are stored."""

    TRAIN = 0
    VAL = 1
    TEST = 2
    EXCLUDED = 3  # a validation or test sample that the model is trained on under another name


SPLIT_ROLES = {"train": Role.TRAIN, "val": Role.VAL, "test": Role.TEST}


@dataclass(eq=False)
class SourceRecord:
    """The entries of one source (a split directory or pack file), in the order of its listing."""

    compressed_names: np.ndarray  # uint8
    labels: np.ndarray  # int32
    roles: np.ndarray  # uint8
    digests: np.ndarray  # uint64; UNKNOWN_DIGEST where the content was not read
    probes: np.ndarray  # PROBE

    @classmethod
    def from_listing(cls, listing: SampleListing, roles: np.ndarray, hash_all: bool) -> "SourceRecord":
        split = listing.split
        probe_indices = split.sample_indices(_PROBE_COUNT)
        indices = np.arange(len(split))
        if not hash_all:
            # Each class's first and last image reveal a renamed or swapped class directory.
            first_indices = np.unique(split.labels, return_index=True)[1]
            last_indices = len(split) - 1 - np.unique(split.labels[::-1], return_index=True)[1]
            indices = np.unique(
                np.r_[first_indices, last_indices, probe_indices, split.sample_indices(_SPARSE_DIGEST_COUNT)]
            )
        listing.read_digests(indices)
        digests = np.full(len(split), UNKNOWN_DIGEST, np.uint64)
        digests[indices] = listing.digests[indices]
        probes = [probe for index in probe_indices if (probe := listing.read_probe(index)) is not None]
        compressed_names = _compress(listing.encoded_names)
        return cls(
            compressed_names, split.labels.astype(np.int32), roles, digests, np.array(probes, PROBE_DTYPE)
        )

    @classmethod
    def create_empty(cls) -> "SourceRecord":
        return cls(
            _compress(b""), *(np.empty(0, dtype) for dtype in (np.int32, np.uint8, np.uint64, PROBE_DTYPE))
        )

    def __len__(self) -> int:
        return len(self.labels)

    def decompress_names(self) -> bytes:
        return zlib.decompress(self.compressed_names.data)

    def get_names(self) -> list[str]:
        return decode_names(self.decompress_names())


@dataclass(eq=False)
class Manifest:
    """The samples of a run as they were at its start. Later changes are appended, never applied.

    Args:
        classes: The class names that the labels index.
        records: The entries by source: "train", "val" or "test". A holdout is part of the source "train".
        source_digests: For each source, a hash of its samples that does not depend on the holdout.
        has_all_digests: Whether every sample's content was hashed, or only a few of each class.
        replacement_digests: Images that the run was trained on after they replaced a recorded one.
        changes: A description of the data at each resume that found it different.
        ancestors: The manifests of the runs that this run's initial weights come from.
    """

    classes: list[str]
    records: dict[str, SourceRecord]
    source_digests: dict[str, str]
    has_all_digests: bool
    pixel_range: PixelRange | None = None
    is_anonymous: bool = False
    replacement_digests: list[int] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    ancestors: list["Manifest"] = field(default_factory=list)

    @classmethod
    def from_listings(
        cls, listings: Mapping[str, SampleListing], roles: Mapping[str, np.ndarray]
    ) -> "Manifest":
        """Record the sources of a layout, whose labels are aligned, with each sample's Role (uint8)."""
        train_split = listings["train"].split
        hash_all = should_hash_all(listings)
        records, source_digests = {}, {}
        for source, listing in listings.items():
            records[source] = record = SourceRecord.from_listing(listing, roles[source], hash_all)
            digest = xxh3_64(encode_names(train_split.classes))
            digest.update(listing.encoded_names)
            for values in (record.labels, record.digests, record.probes["pixel_digest"]):
                digest.update(values.tobytes())
            source_digests[source] = digest.hexdigest()
        return cls(train_split.classes, records, source_digests, hash_all, train_split.pixel_range)

    @property
    def split_sizes(self) -> dict[str, int]:
        counts = sum(np.bincount(record.roles, minlength=len(Role)) for record in self.records.values())
        return {split: count for split, role in SPLIT_ROLES.items() if (count := int(np.take(counts, role)))}

    @property
    def is_holdout(self) -> bool:
        """Whether the validation split was drawn from the training images."""
        return bool((self.records["train"].roles == Role.VAL).any())

    def get_source(self, split: str) -> str:
        """Return the split of the layout that holds the run's `split`."""
        return "train" if split == "val" and self.is_holdout else split

    def get_source_digest(self, split: str) -> str:
        """Return a hash of the source of `split`. It is equal for all seeds, and for a lossless pack."""
        return self.source_digests[self.get_source(split)]

    def get_digests(self, *roles: Role) -> np.ndarray:
        """Return the known content digests (uint64) of the samples with these roles."""
        parts = [record.digests[np.isin(record.roles, roles)] for record in self.records.values()]
        if Role.TRAIN in roles:
            parts.append(np.array(self.replacement_digests, np.uint64))
        digests = np.concatenate(parts)
        return digests[digests != UNKNOWN_DIGEST]

    def with_parent(self, parent: "Manifest") -> "Manifest":
        """Add `parent` and its ancestors, except those that add no trained-on sample."""
        lineage = [replace(parent, ancestors=[]), *parent.ancestors]
        return replace(self, ancestors=[ancestor for ancestor in lineage if not self._includes(ancestor)])

    def _includes(self, other: "Manifest") -> bool:
        own_record, other_record = self.records["train"], other.records["train"]
        return (
            self.source_digests["train"] == other.source_digests["train"]
            and not other.replacement_digests
            and bool((own_record.roles[other_record.roles == Role.TRAIN] == Role.TRAIN).all())
        )

    def anonymize(self) -> "Manifest":
        """Return a manifest that matches the same samples but holds no file name, for sharing."""
        records = self.records
        if not self.is_anonymous:
            records = {
                source: replace(
                    record,
                    compressed_names=_compress(encode_names([*map(anonymize_name, record.get_names())])),
                )
                for source, record in records.items()
            }
        ancestors = [ancestor.anonymize() for ancestor in self.ancestors]
        return replace(self, records=records, is_anonymous=True, changes=[], ancestors=ancestors)

    def to_bytes(self) -> bytes:
        """Serialize as an .npz archive: a JSON header, the arrays of each record, and the ancestors."""
        header = {key: value for key, value in vars(self).items() if key not in ("records", "ancestors")}
        header |= {"format_version": FORMAT_VERSION, "ancestor_count": len(self.ancestors)}
        arrays: dict[str, Any] = {"header": _to_array(json.dumps(header).encode())}
        for source, record in self.records.items():
            arrays |= {f"{source}_{key}": values for key, values in vars(record).items()}
        for index, ancestor in enumerate(self.ancestors):
            arrays[f"ancestor_{index}"] = _to_array(ancestor.to_bytes())
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Manifest":
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            header = json.loads(arrays["header"].tobytes())
            if (version := header.pop("format_version")) > FORMAT_VERSION:
                raise UserError(
                    f"The manifest has format {version}, which is newer than this dcnn. Upgrade it."
                )
            records = {
                source: SourceRecord(*(arrays[f"{source}_{column.name}"] for column in fields(SourceRecord)))
                for source in header["source_digests"]
            }
            ancestors = [
                cls.from_bytes(arrays[f"ancestor_{index}"].tobytes())
                for index in range(header.pop("ancestor_count"))
            ]
        header["pixel_range"] = header["pixel_range"] and tuple(header["pixel_range"])
        return cls(records=records, ancestors=ancestors, **header)

    def to_dict(self) -> dict[str, torch.Tensor]:
        """Serialize for a checkpoint. `torch.save` stores a uint8 tensor more compactly than bytes."""
        return {"content": torch.from_numpy(_to_array(self.to_bytes()).copy())}

    @classmethod
    def from_dict(cls, values: Mapping[str, torch.Tensor]) -> "Manifest":
        return cls.from_bytes(values["content"].numpy().tobytes())


def should_hash_all(listings: Mapping[str, SampleListing]) -> bool:
    return sum(len(listing.split) for listing in listings.values()) <= MAX_FULLY_HASHED_SAMPLES


def _to_array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)


def _compress(content: bytes) -> np.ndarray:
    return _to_array(zlib.compress(content, level=1))
