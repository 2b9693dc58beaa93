"""Whether two runs used the same images, decided from their checkpoints."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from dcnn.checkpoint import Checkpoint
from dcnn.data.run_manifest import load_run_manifest

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class DataIdentity:
    """The images of a run. Holdouts of the same size from the same images count as the same split.

    Attributes:
        split_digests: For each split, the digest and image count of its source, which do not depend on the
            seed, and the number of images that were removed during the run. Empty for a run of version
            0.1 whose images are no longer available.
        holdout_digest: Identifies the images that were held out.
        fingerprint: What version 0.1 recorded instead of a manifest.
        location: The recipe's data.path and data.dataset.
    """

    split_digests: dict[str, tuple[str, int, int]] = field(default_factory=dict)
    holdout_digest: str | None = None
    fingerprint: dict[str, Any] = field(default_factory=dict)
    location: tuple[str | None, ...] = ()
    seed: int = 0

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, path: Path) -> "DataIdentity":
        """Identify the data of `checkpoint`, which was read from the run directory or file `path`."""
        digests, holdout_digest = {}, checkpoint.fingerprint.get("val pixels")
        if (checkpoint.manifest or checkpoint.fingerprint) and (
            manifest := load_run_manifest(checkpoint, path)
        ):
            sizes = manifest.split_sizes
            for split, size in sizes.items():
                # Dropping copies of training images makes a holdout's own size depend on the seed.
                source_size = sizes[manifest.get_source(split)]
                removed_count = size - checkpoint.split_sizes.get(split, 0)
                digests[split] = (manifest.get_source_digest(split), source_size, removed_count)
            roles = manifest.records["train"].roles
            holdout_digest = xxh3_64_hexdigest(roles.tobytes()) if manifest.is_holdout else None
        location = tuple(checkpoint.recipe["data"][key] for key in ("path", "dataset"))
        return cls(digests, holdout_digest, checkpoint.fingerprint, location, checkpoint.recipe["seed"])

    def has_same_images(self, other: "DataIdentity") -> bool:
        return all(self.has_same_split(other, split) for split in SPLITS)

    def has_same_split(self, other: "DataIdentity", split: str) -> bool:
        if self.split_digests and other.split_digests:
            return self.split_digests.get(split) == other.split_digests.get(split)
        keys = self.fingerprint | other.fingerprint
        changed_keys = {key for key in keys if self.fingerprint.get(key) != other.fingerprint.get(key)}
        if keys and not changed_keys & {
            "class names",
            f"{split} images",
            f"{split} labels",
            f"{split} pixels",
        }:
            return True
        # A fingerprint covers the splits as they were drawn, so another seed changes both train and val.
        resampled_keys = {"train pixels", "val pixels"}
        is_resampled = self.seed != other.seed and resampled_keys <= changed_keys <= resampled_keys | {
            "train labels",
            "val labels",
        }
        return is_resampled and self.location == other.location

    def has_redrawn_holdout(self, other: "DataIdentity") -> bool:
        """Return whether both runs held out validation images from the same data, but different ones."""
        digests = {self.holdout_digest, other.holdout_digest} - {None}
        return len(digests) == 2 and self.has_same_split(other, "val")
