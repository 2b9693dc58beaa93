"""The splits of a run: matching labels by name, drawing the holdout, and keeping trained-on images out."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dcnn.data.dataset import UNKNOWN_DIGEST, FileReader, Split, compute_fingerprint
from dcnn.data.decoding.pixel_range import FULL_16_BIT_RANGE
from dcnn.data.manifest.listing import SampleListing
from dcnn.data.manifest.matching import match_listing
from dcnn.data.manifest.record import SPLIT_ROLES, Manifest, Role, should_hash_all
from dcnn.data.manifest.restore import DataChangedError, restore_splits
from dcnn.data.readers.factory import check_label_keys, find_layout
from dcnn.data.readers.image_folder import format_names
from dcnn.data.sampler import RngStream, create_generator
from dcnn.data.statistics import resolve_pixel_range
from dcnn.errors import UserError, format_suggestion
from dcnn.recipe.data import DataSettings

logger = logging.getLogger(__name__)


@dataclass
class RunSplits:
    """A run's "train", "val" and "test" splits, as far as it has them, and their manifest."""

    splits: dict[str, Split]
    manifest: Manifest


def open_run_splits(
    settings: DataSettings,
    seed: int,
    *,
    manifest: Manifest | None = None,
    parent: Manifest | None = None,
    repairable: Collection[str] = (),
) -> RunSplits:
    """Open the splits of a new run, or those of a resumed run from its manifest, and log them.

    Args:
        settings: The recipe's `data` section.
        seed: Decides the holdout of a new run.
        manifest: The resumed run's manifest. Data that differs too much raises DataChangedError.
        parent: The manifest of the run that a new run's initial weights come from.
        repairable: The names of the images that the resumed run reported as unreadable.
    """
    if manifest is None:
        run_splits = _create_run_splits(settings, seed, parent)
    else:
        layout = find_layout(settings, manifest.classes)
        sources = {name: open_source() for name, open_source in layout.items() if name in manifest.records}
        run_splits = RunSplits(
            *restore_splits(manifest, sources, _get_location(settings), len(set(repairable)))
        )
        for name in layout.keys() - sources:
            logger.warning("Skipping the %s split of %s: the run started without it.", name, settings.path)
    logger.info("%s", _describe_splits(run_splits))
    return run_splits


def open_source_splits(settings: DataSettings) -> dict[str, Split]:
    """Open every split that is on disk, without a holdout, for packing. Shards are accepted too."""
    check_label_keys(settings)
    layout = find_layout(settings, allow_shards=True)
    if not layout:
        raise UserError(f"{settings.path} has no labeled images. Give class directories or a label table.")
    sources = _align_labels({name: open_source() for name, open_source in layout.items()})
    pixel_range = resolve_pixel_range(settings, sources.get("train") or next(iter(sources.values())))
    return {name: split.with_pixel_range(pixel_range) for name, split in sources.items()}


def recover_manifest(
    settings: DataSettings, seed: int, fingerprint: Mapping[str, Any], classes: list[str]
) -> Manifest:
    """Create the manifest of a run that stored only a fingerprint, or raise DataChangedError."""
    layout = find_layout(settings, classes)
    if "train" not in layout:
        raise DataChangedError(_get_location(settings), "the train split is missing")
    all_sources = {
        name: open_source() for name, open_source in layout.items() if f"{name} images" in fingerprint
    }
    if changed_classes := sorted(set(classes) ^ set(all_sources["train"].classes)):
        state = "gone" if changed_classes[0] in classes else "new"
        raise DataChangedError(_get_location(settings), f"class {changed_classes[0]} is {state}")
    all_sources = {
        name: split.with_pixel_range(FULL_16_BIT_RANGE) for name, split in _align_labels(all_sources).items()
    }
    # Such a run may have drawn a holdout beside a directory, such as eval/, that is now the validation split.
    differences: list[str] = []
    for sources in (all_sources, {name: split for name, split in all_sources.items() if name != "val"}):
        roles = _create_roles(sources)
        is_held_out = _draw_holdout(sources["train"].labels, _get_holdout_fraction(settings, sources), seed)
        roles["train"][is_held_out] = Role.VAL
        actual = compute_fingerprint(_select_splits(sources, roles))
        if actual == fingerprint:
            return Manifest.from_listings(
                {name: SampleListing(split) for name, split in sources.items()}, roles
            )
        differences = differences or sorted(
            key for key in {*actual, *fingerprint} if actual.get(key) != fingerprint.get(key)
        )
    raise DataChangedError(_get_location(settings), f"the {' and '.join(differences)} differ")


def create_unlabeled_split(paths: Iterable[Path | str]) -> Split:
    """Create a split of image files whose labels are -1."""
    files = [str(path) for path in paths]
    return Split(FileReader("", files), np.arange(len(files)), np.full(len(files), -1), [])


def _create_run_splits(settings: DataSettings, seed: int, parent: Manifest | None) -> RunSplits:
    layout = find_layout(settings)
    if "train" not in layout:
        raise UserError(
            f"{settings.path} has no training split. It needs a train/ directory or a train.beton."
        )
    check_label_keys(settings)
    if settings.holdout and "val" in layout:
        raise UserError(
            f"data.holdout is {settings.holdout}, but {settings.path} has a validation split, so no image "
            "would be held out. Set data.holdout to null."
        )
    sources = _align_labels({name: open_source() for name, open_source in layout.items()})
    pixel_range = resolve_pixel_range(settings, sources["train"], parent.pixel_range if parent else None)
    sources = {name: split.with_pixel_range(pixel_range) for name, split in sources.items()}
    listings = {name: SampleListing(split) for name, split in sources.items()}
    roles = _create_roles(sources)

    if fraction := _get_holdout_fraction(settings, sources):
        roles["train"][_choose_holdout(listings["train"], fraction, seed, parent)] = Role.VAL
    for name in sources.keys() - {"train"}:
        if parent:
            is_trained = match_listing(parent, listings[name], name).is_trained
            _exclude_samples(listings[name], roles[name], is_trained, "model.init was trained on them")
    # The official splits of the built-in data sets stay comparable with published results.
    if not settings.dataset and should_hash_all(listings):
        _exclude_training_copies(listings, roles)

    manifest = Manifest.from_listings(listings, roles)
    splits = _select_splits(sources, roles)
    if "val" not in splits and (fraction or "val" in sources):
        logger.warning("No image is left for validation, so the run has no validation metrics.")
    return RunSplits(splits, manifest.with_parent(parent) if parent else manifest)


def _create_roles(sources: Mapping[str, Split]) -> dict[str, np.ndarray]:
    return {name: np.full(len(split), SPLIT_ROLES[name], np.uint8) for name, split in sources.items()}


def _select_splits(sources: Mapping[str, Split], roles: Mapping[str, np.ndarray]) -> dict[str, Split]:
    return {
        name: split.subset(mask)
        for name, role in SPLIT_ROLES.items()
        for source, split in sources.items()
        if (mask := roles[source] == role).any()
    }


def _get_holdout_fraction(settings: DataSettings, sources: Collection[str]) -> float:
    if "val" in sources:
        return 0
    if settings.holdout is not None:
        return settings.holdout
    return 0 if "test" in sources else 0.2 if settings.dataset == "digits" else 0.1


def _draw_holdout(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask with `fraction` of each class, but at least one of its images and never all."""
    is_held_out = np.zeros(len(labels), bool)
    if not fraction:
        return is_held_out
    shuffled = create_generator(seed, RngStream.HOLDOUT).permutation(len(labels))
    sorted_indices = shuffled[np.argsort(labels[shuffled], kind="stable")]
    for indices in np.split(sorted_indices, np.cumsum(np.bincount(labels))[:-1]):
        is_held_out[indices[: min(max(round(fraction * len(indices)), 1), len(indices) - 1)]] = True
    return is_held_out


def _choose_holdout(
    listing: SampleListing, fraction: float, seed: int, parent: Manifest | None
) -> np.ndarray:
    """Keep the parent's validation images, and draw only from images that it has never seen."""
    labels = listing.split.labels
    if parent is None:
        return _draw_holdout(labels, fraction, seed)
    match = match_listing(parent, listing, "train")
    is_held_out, is_new = match.is_held_out, ~match.is_held_out & ~match.is_trained
    if not np.isin(labels[is_held_out], labels[~is_held_out]).all():  # such as the parent's val/ alone
        is_held_out, is_new = np.zeros_like(is_new), ~match.is_trained
    is_held_out[is_new] = _draw_holdout(labels[is_new], fraction, seed)
    if match.is_trained.any():
        logger.info(
            "model.init was trained on %s of the images. None is held out.", f"{match.is_trained.sum():,}"
        )
    return is_held_out


def _exclude_training_copies(listings: Mapping[str, SampleListing], roles: Mapping[str, np.ndarray]) -> None:
    for listing in listings.values():
        listing.read_digests(np.arange(len(listing.split)))
    trained_digests = listings["train"].digests[roles["train"] == Role.TRAIN]
    for name, listing in listings.items():
        is_copy = np.isin(listing.digests, trained_digests) & (listing.digests != UNKNOWN_DIGEST)
        _exclude_samples(listing, roles[name], is_copy, "they are copies of training images")


def _exclude_samples(listing: SampleListing, roles: np.ndarray, mask: np.ndarray, reason: str) -> None:
    """Set the `roles` of the validation and test samples in `mask` to EXCLUDED."""
    for name in ("val", "test"):
        if len(indices := np.flatnonzero(mask & (roles == SPLIT_ROLES[name]))):
            roles[indices] = Role.EXCLUDED
            example = listing.split.get_name(indices[0])
            logger.warning(
                "Skipping %s %s images, such as %s: %s.", f"{len(indices):,}", name, example, reason
            )


def _align_labels(splits: dict[str, Split]) -> dict[str, Split]:
    """Relabel the splits with the classes of "train", if there is one."""
    if "train" not in splits:
        return splits
    return {name: _relabel_split(split, splits["train"].classes) for name, split in splits.items()}


def _relabel_split(split: Split, classes: list[str]) -> Split:
    label_by_name = {name: label for label, name in enumerate(classes)}
    labels = np.array([label_by_name.get(name, -1) for name in split.classes])[split.labels]
    if len(unknown_indices := np.flatnonzero(labels < 0)):
        names = [split.classes[label] for label in np.unique(split.labels[unknown_indices])]
        raise UserError(
            f"The training split has no class {format_names(names)}, but "
            f"{split.get_name(unknown_indices[0])} "
            "belongs to one. Rename the class, remove it, or add training images."
            + format_suggestion(names[0], classes)
        )
    return replace(split, labels=labels, classes=classes)


def _describe_splits(run_splits: RunSplits) -> str:
    manifest = run_splits.manifest
    sizes = ", ".join(
        f"{len(split):,} {name}" + " (held out)" * (name == "val" and manifest.is_holdout)
        for name, split in run_splits.splits.items()
    )
    text = f"Classes: {len(manifest.classes):,} ({format_names(manifest.classes)}). Images: {sizes}."
    if manifest.pixel_range not in (None, FULL_16_BIT_RANGE):
        text += f" Pixel range: {list(manifest.pixel_range or ())}."
    return text


def _get_location(settings: DataSettings) -> str:
    return str(settings.path or settings.dataset)
