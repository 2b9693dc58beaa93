"""Rebuild a run's splits from its manifest and the data that is on disk, in order to resume."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dcnn.data.dataset import UNKNOWN_DIGEST, Split
from dcnn.data.manifest.listing import SampleListing
from dcnn.data.manifest.matching import match_listing
from dcnn.data.manifest.record import SPLIT_ROLES, Manifest, Role, SourceRecord
from dcnn.data.manifest.sample_match import NO_MATCH, SampleMatch
from dcnn.errors import UserError

logger = logging.getLogger(__name__)

# A run tolerates the repair of a few files per source. More changes make it another experiment.
MIN_TOLERATED_CHANGES = 4
MAX_CHANGED_FRACTION = 0.001


class DataChangedError(UserError):
    def __init__(self, location: str, difference: str) -> None:
        super().__init__(location, difference)
        self.location, self.difference = location, difference

    def __str__(self) -> str:
        return f"The run was trained on other data than {self.location}: {self.difference}."


def restore_splits(
    manifest: Manifest, sources: Mapping[str, Split], location: str, unreadable_count: int = 0
) -> tuple[dict[str, Split], Manifest]:
    """Return the run's splits in their recorded order, and the manifest with any new change logged.

    Args:
        manifest: The run's manifest.
        sources: The splits of the layout that is on disk.
        location: The data's path or name, for messages.
        unreadable_count: The number of images that were reported as unreadable. Repairing them does not
            count toward the limit of changes.
    """
    splits, descriptions = {}, []
    for source, record in sorted(manifest.records.items(), key=lambda item: SPLIT_ROLES[item[0]]):
        if source not in sources:
            raise DataChangedError(location, f"the {source} split is missing")
        listing = SampleListing(sources[source].with_pixel_range(manifest.pixel_range))
        match = match_listing(manifest, listing, source)
        sample_by_entry = np.full(len(record) + 1, NO_MATCH)  # the last element absorbs NO_MATCH
        is_usable = (match.roles == Role.TRAIN) | ~match.is_trained
        sample_by_entry[match.entries[is_usable]] = np.flatnonzero(is_usable)
        sample_by_entry = sample_by_entry[:-1]

        max_changes = max(MIN_TOLERATED_CHANGES, int(MAX_CHANGED_FRACTION * len(record))) + unreadable_count
        if difference := (
            _compare_classes(manifest, listing.split, match, source)
            or _compare_samples(match, source, max_changes)
            or _compare_pixels(record, listing, match, sample_by_entry)
        ):
            raise DataChangedError(location, difference)

        for name, role in SPLIT_ROLES.items():
            entries = np.flatnonzero(record.roles == role)
            samples, labels = sample_by_entry[entries], record.labels[entries].astype(np.int64)
            if role == Role.TRAIN:
                samples = _substitute_missing_samples(samples, labels)
            if (is_present := samples != NO_MATCH).any():
                rows = listing.split.rows[samples[is_present]]
                splits[name] = replace(
                    listing.split, rows=rows, labels=labels[is_present], classes=manifest.classes
                )
            elif len(entries):
                raise DataChangedError(location, f"no image of the {name} split is left")

        if match.changes:
            descriptions.append(f"{source}: {match.changes.describe()}")
        digests = listing.digests[match.is_in("train") & (listing.digests != UNKNOWN_DIGEST)]
        new_digests = digests[~np.isin(digests, manifest.get_digests(Role.TRAIN))].tolist()
        manifest = replace(manifest, replacement_digests=manifest.replacement_digests + new_digests)
    return splits, _log_changes(manifest, ". ".join(descriptions), location)


def _compare_classes(manifest: Manifest, split: Split, match: SampleMatch, source: str) -> str | None:
    present_classes = {split.classes[label] for label in np.flatnonzero(np.bincount(split.labels))}
    differences = [f"class {min(added)} is new"] if (added := present_classes - set(manifest.classes)) else []
    if source == "train":
        record = manifest.records[source]
        is_expected, is_found = (
            np.bincount(labels, minlength=len(manifest.classes)) > 0
            for labels in (
                record.labels[record.roles == Role.TRAIN],
                record.labels[match.entries[match.is_in(source)]],
            )
        )
        empty_classes = {manifest.classes[label] for label in np.flatnonzero(is_expected & ~is_found)}
        if removed_classes := set(manifest.classes) - set(split.classes):
            differences.insert(0, f"class {min(removed_classes)} is gone")
        elif empty_classes and not differences:
            return f"none of the training images of class {min(empty_classes)} is left"
    return " and ".join(differences) or None


def _compare_samples(match: SampleMatch, source: str, limit: int) -> str | None:
    changes = match.changes
    if changes.relabeled:
        return f"in its {source} split, {changes.describe()}"
    if len(changes.added) + len(changes.removed) + len(changes.replaced) > limit:
        return f"in its {source} split, {changes.describe()}; a run tolerates {limit:,} such changes"
    return None


def _compare_pixels(
    record: SourceRecord, listing: SampleListing, match: SampleMatch, sample_by_entry: np.ndarray
) -> str | None:
    """Detect a lossy pack, which has the names and digests of the original files."""
    for recorded_probe in record.probes:
        index = sample_by_entry[recorded_probe["index"]]
        if index == NO_MATCH or match.is_replaced[index] or (probe := listing.read_probe(index)) is None:
            continue
        if all(probe[key] != recorded_probe[key] for key in ("stored_digest", "pixel_digest")):
            return f"the pixels of {listing.split.get_name(index)} differ"
    return None


def _substitute_missing_samples(samples: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fill each gap with a sample of its class, so the epoch length and all other batches stay the same."""
    is_missing = samples == NO_MATCH
    for label in np.unique(labels[is_missing]):
        missing_indices = np.flatnonzero(is_missing & (labels == label))
        class_samples = samples[~is_missing & (labels == label)]
        samples[missing_indices] = class_samples[missing_indices % len(class_samples)]
    return samples


def _log_changes(manifest: Manifest, description: str, location: str) -> Manifest:
    if description:
        logger.warning(
            "%s has changed since the run started. %s.\nThe run ignores added images, and trains on another "
            "image of the same class instead of a removed one.",
            location,
            description,
        )
    if not description or manifest.changes[-1:] == [description]:
        return manifest
    return replace(manifest, changes=[*manifest.changes, description])
