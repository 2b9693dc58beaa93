"""Find out which recorded sample, if any, each sample on disk is.

Content decides where its digest is known. Names decide elsewhere, but only if they still denote the same
images. A sample that might have been trained on counts as trained on.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from dcnn.data.dataset import UNKNOWN_DIGEST, Split
from dcnn.data.manifest.listing import SampleListing, anonymize_name, decode_names, remove_suffix
from dcnn.data.manifest.record import MAX_FULLY_HASHED_SAMPLES, Manifest, Role, SourceRecord
from dcnn.data.manifest.sample_match import NO_MATCH, DataChanges, SampleMatch

# Of 64 bits. Unrelated images differ in about 32.
_MAX_PERCEPTUAL_DISTANCE = 12
_NAME_BLOCK_LENGTH = 256


def match_samples(manifest: Manifest, split: Split, source: str) -> SampleMatch:
    """Compare `split`, which is the `source` ("train", "val" or "test") of any layout, with a manifest."""
    return match_listing(manifest, SampleListing(split), source)


def match_listing(manifest: Manifest, listing: SampleListing, source: str) -> SampleMatch:
    match = _Matcher(manifest, listing, source).match()
    for ancestor in manifest.ancestors:
        match.is_trained |= _Matcher(ancestor, listing, source).match().is_trained
    match.is_held_out &= ~match.is_trained
    return match


def _gather(values: np.ndarray, indices: np.ndarray, default: int) -> np.ndarray:
    """Return values[indices], with `default` where an index is NO_MATCH."""
    return np.append(values, np.array(default, values.dtype))[indices]


def _match_equal_blocks(names: list[str], recorded_names: list[str]) -> np.ndarray:
    """Return each name's index in `recorded_names` if its whole block is there, faster than a dict."""
    entries, shift = np.full(len(names), NO_MATCH), 0
    for start in range(0, len(names), _NAME_BLOCK_LENGTH):
        block, expected_start = names[start : start + _NAME_BLOCK_LENGTH], start + shift
        with suppress(ValueError):
            match_start = recorded_names.index(
                block[0], max(expected_start - _NAME_BLOCK_LENGTH, 0), expected_start + _NAME_BLOCK_LENGTH
            )
            shift = match_start - start
            if recorded_names[match_start : match_start + len(block)] == block:
                entries[start : start + len(block)] = np.arange(match_start, match_start + len(block))
    return entries


def _get_stem(name: str) -> str:
    return remove_suffix(name.rpartition("/")[2])


class _Matcher:
    """Assigns entries to samples one to one, from the strongest evidence to the weakest."""

    def __init__(self, manifest: Manifest, listing: SampleListing, source: str) -> None:
        self.manifest, self.listing = manifest, listing
        self.record = manifest.records.get(source) or SourceRecord.create_empty()
        self.entries = np.full(len(listing.split), NO_MATCH)
        label_by_name = {name: label for label, name in enumerate(manifest.classes)}
        label_map = np.array([label_by_name.get(name, NO_MATCH) for name in listing.split.classes], np.int64)
        self.labels = _gather(label_map, listing.split.labels, NO_MATCH)
        self.encoded_recorded_names = self.record.decompress_names()
        self.entries_by_name = self._look_up_names()
        self.expected_digests = _gather(self.record.digests, self.entries_by_name, UNKNOWN_DIGEST)
        self.digests = self._read_digests()
        self.is_comparable = (self.digests != UNKNOWN_DIGEST) & (self.expected_digests != UNKNOWN_DIGEST)
        self.is_identical = self.is_comparable & (self.digests == self.expected_digests)
        self.is_different = self.is_comparable & ~self.is_identical
        self.is_reencoded = bool(self.is_different.sum() > self.is_identical.sum())

    def match(self) -> SampleMatch:
        self._assign_by_name(self.is_identical)
        self._assign_by_digest()
        is_replaced = np.zeros(len(self.entries), bool)
        if self.names_are_valid:
            is_unverified = ~self.is_comparable & ~np.isin(self.labels, self._find_renumbered_classes())
            self._assign_by_name(is_unverified & ~self._has_digest_of(*Role))
            is_replaced = self._assign_replacements()
        is_trained_by_name = self._assign_by_stem()

        roles = _gather(self.record.roles.astype(np.int8), self.entries, NO_MATCH)
        # A built-in data set's test images stay as published, even those with a copy in the training split.
        is_own_test_image = self.is_identical & np.isin(roles, [Role.VAL, Role.TEST])
        is_trained = (roles == Role.TRAIN) | (self._has_digest_of(Role.TRAIN) & ~is_own_test_image)
        is_trained |= is_trained_by_name | self._find_possibly_renamed()
        is_held_out = (roles == Role.VAL) | self._has_digest_of(Role.VAL)
        is_related = bool(2 * (roles != NO_MATCH).sum() > min(len(roles), len(self.record)))
        changes = self._list_changes(is_replaced)
        return SampleMatch(self.entries, roles, is_replaced, is_trained, is_held_out, is_related, changes)

    @cached_property
    def names(self) -> list[str]:
        return decode_names(self.listing.encoded_names)

    @cached_property
    def keys(self) -> list[str]:
        """The samples' names in the manifest's form."""
        return [*map(anonymize_name, self.names)] if self.manifest.is_anonymous else self.names

    @cached_property
    def recorded_names(self) -> list[str]:
        return decode_names(self.encoded_recorded_names)

    @cached_property
    def names_are_valid(self) -> bool:
        """False for other data that merely uses the same names, such as cat/1.jpg."""
        if self.is_comparable.any() and not self.is_reencoded:
            return True
        # High-depth images are comparable only under the range that the recorded probes were decoded with.
        split = self.listing.split
        listing = SampleListing(replace(split, pixel_range=self.manifest.pixel_range or split.pixel_range))
        match_flags = []
        for recorded_probe in self.record.probes:
            for index in np.flatnonzero(self.entries_by_name == recorded_probe["index"])[:1]:
                if (probe := listing.read_probe(index)) is not None:
                    distance = int(probe["perceptual_hash"] ^ recorded_probe["perceptual_hash"]).bit_count()
                    match_flags.append(distance <= _MAX_PERCEPTUAL_DISTANCE)
        return 2 * sum(match_flags) > len(match_flags) if match_flags else not self.is_reencoded

    def _look_up_names(self) -> np.ndarray:
        if self.listing.encoded_names == self.encoded_recorded_names:
            return np.arange(len(self.entries))
        entries = _match_equal_blocks(self.keys, self.recorded_names)
        # The second pass finds images that were converted to another format.
        for get_key in (str, remove_suffix):
            unassigned_entries = self._find_unassigned_entries(entries).tolist()
            entry_by_key = {get_key(self.recorded_names[entry]): entry for entry in unassigned_entries}
            indices = np.flatnonzero(entries == NO_MATCH)
            entries[indices] = [
                entry_by_key.get(get_key(self.keys[index]), NO_MATCH) for index in indices.tolist()
            ]
        return entries

    def _read_digests(self) -> np.ndarray:
        indices = np.arange(len(self.entries))
        if not self.manifest.has_all_digests:
            new_indices = indices[self.entries_by_name == NO_MATCH][:MAX_FULLY_HASHED_SAMPLES]
            indices = np.r_[indices[self.expected_digests != UNKNOWN_DIGEST], new_indices]
        self.listing.read_digests(indices)
        return self.listing.digests

    def _has_digest_of(self, *roles: Role) -> np.ndarray:
        hashed_indices = np.flatnonzero(self.digests != UNKNOWN_DIGEST)
        mask = np.zeros(len(self.digests), bool)
        mask[hashed_indices] = np.isin(self.digests[hashed_indices], self.manifest.get_digests(*roles))
        return mask

    def _find_unassigned_entries(self, entries: np.ndarray) -> np.ndarray:
        is_assigned = np.zeros(len(self.record) + 1, bool)  # the last element absorbs NO_MATCH
        is_assigned[entries] = True
        return np.flatnonzero(~is_assigned[:-1])

    def _assign_by_name(self, mask: np.ndarray) -> np.ndarray:
        """Assign each unassigned sample in `mask` the entry with its name, if that is free."""
        indices = np.flatnonzero(mask & (self.entries == NO_MATCH) & (self.entries_by_name != NO_MATCH))
        sample_by_entry = np.full(len(self.record), NO_MATCH)
        sample_by_entry[self.entries_by_name[indices]] = indices
        free_entries = self._find_unassigned_entries(self.entries)
        free_entries = free_entries[sample_by_entry[free_entries] != NO_MATCH]
        self.entries[sample_by_entry[free_entries]] = free_entries
        return sample_by_entry[free_entries]

    def _assign_by_digest(self) -> None:
        free_entries = self._find_unassigned_entries(self.entries)
        free_entries = free_entries[self.record.digests[free_entries] != UNKNOWN_DIGEST]
        # First within each class, so that copies of one image in two classes do not look relabeled.
        for compare_labels in (True, False):
            entries_by_key = defaultdict(list)
            for entry in free_entries[::-1]:
                entries_by_key[self.record.digests[entry], self.record.labels[entry] * compare_labels].append(
                    entry
                )
            for index in np.flatnonzero((self.entries == NO_MATCH) & (self.digests != UNKNOWN_DIGEST)):
                if candidates := entries_by_key.get(
                    (self.digests[index], self.labels[index] * compare_labels)
                ):
                    self.entries[index] = candidates.pop()
            free_entries = np.array(
                sorted(entry for entries in entries_by_key.values() for entry in entries), np.int64
            )

    def _find_renumbered_classes(self) -> np.ndarray:
        """Return the labels of classes in which several hashed files changed, so the others may have too."""
        if self.manifest.has_all_digests or self.is_reencoded or not self.is_different.any():
            return np.empty(0, np.int64)
        is_changed = self.record.digests != UNKNOWN_DIGEST
        is_changed[self.entries_by_name[self.is_identical]] = False
        labels, counts = np.unique(self.record.labels[is_changed], return_counts=True)
        return np.intersect1d(labels[counts > 1], self.labels[self.is_different])

    def _assign_replacements(self) -> np.ndarray:
        """Accept new content under a recorded name, unless that would mix training and evaluation images."""
        is_replaced = np.zeros(len(self.entries), bool)
        is_training = _gather(self.record.roles, self.entries_by_name, Role.EXCLUDED) == Role.TRAIN
        is_candidate = self.is_different & is_training & ~self._has_digest_of(Role.VAL, Role.TEST)
        is_replaced[self._assign_by_name(is_candidate)] = True
        if self.manifest.has_all_digests or self.is_reencoded:
            is_candidate = self.is_different & ~is_training & ~self._has_digest_of(Role.TRAIN)
            is_replaced[
                self._assign_by_name(is_candidate & ~np.isin(self.digests, self.digests[is_replaced]))
            ] = True
        return is_replaced

    def _assign_by_stem(self) -> np.ndarray:
        """Find moved files whose content cannot be compared, by a file name that is unique in the manifest.

        Returns the mask of those that were trained on, which may also lie in another source now.
        """
        is_trained = np.zeros(len(self.entries), bool)
        pairs = self._pair_unique_stems()
        digest_matches = [
            self.digests[index] == record.digests[entry]
            for index, record, entry in pairs
            if self.digests[index] and record.digests[entry]
        ]
        if 2 * sum(digest_matches) < len(
            digest_matches
        ):  # other images that are numbered alike, as in a new test split
            return is_trained
        free_entries = set(self._find_unassigned_entries(self.entries).tolist())
        for index, record, entry in pairs:
            if self.entries[index] == NO_MATCH and not (self.digests[index] and record.digests[entry]):
                is_trained[index] = record.roles[entry] == Role.TRAIN
                if record is self.record and entry in free_entries:
                    self.entries[index] = entry
                    free_entries.remove(entry)
        return is_trained

    def _pair_unique_stems(self) -> list[tuple[int, SourceRecord, int]]:
        """Return (sample index, record, entry) for new names whose stem occurs once in the manifest."""
        records, indices = self.manifest.records.values(), np.flatnonzero(self.entries_by_name == NO_MATCH)
        is_content_known = all(record.digests.all() for record in records) and self.digests[indices].all()
        if is_content_known or (self.entries[indices] != NO_MATCH).all() or not self.names_are_valid:
            return []
        indices_by_stem = defaultdict(list)
        for index in indices.tolist():
            if not self.names[index].startswith("#"):  # a row number, which identifies nothing
                indices_by_stem[_get_stem(self.keys[index])].append(index)
        entries_by_stem = defaultdict(list)
        for record in records:
            for entry, stem in enumerate(map(_get_stem, record.get_names())):
                if stem in indices_by_stem:
                    entries_by_stem[stem].append((record, entry))
        return [
            (index, *entries[0])
            for stem, entries in entries_by_stem.items()
            if len(entries) == 1
            for index in indices_by_stem[stem]
        ]

    def _find_possibly_renamed(self) -> np.ndarray:
        """Return the mask of unknown samples in classes that lost a training image of unknown content."""
        missing_entries = self._find_unassigned_entries(self.entries)
        missing_entries = missing_entries[
            (self.record.roles[missing_entries] == Role.TRAIN)
            & (self.record.digests[missing_entries] == UNKNOWN_DIGEST)
        ]
        is_unknown = self.entries == NO_MATCH
        if (
            not len(missing_entries) or (~is_unknown).sum() < 2
        ):  # one shared image does not relate two data sets
            return np.zeros(len(self.entries), bool)
        return is_unknown & (
            np.isin(self.labels, self.record.labels[missing_entries]) | (self.labels == NO_MATCH)
        )

    def _list_changes(self, is_replaced: np.ndarray) -> DataChanges:
        is_assigned = self.entries != NO_MATCH
        is_relabeled = is_assigned & (self.labels != _gather(self.record.labels, self.entries, NO_MATCH))
        masks = {
            "added": ~is_assigned,
            "replaced": is_replaced,
            "renamed": is_assigned & ~is_relabeled & (self.entries != self.entries_by_name),
            "relabeled": is_relabeled,
        }
        removed_entries = self._find_unassigned_entries(self.entries)
        removed_entries = removed_entries[self.record.roles[removed_entries] != Role.EXCLUDED]
        return DataChanges(
            removed=[self.recorded_names[entry] for entry in removed_entries.tolist()],
            **{kind: [self.names[index] for index in np.flatnonzero(mask)] for kind, mask in masks.items()},
        )
