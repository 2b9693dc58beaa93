"""The manifest of a checkpoint. A run that started in format 1 gets its manifest when first opened."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from dcnn.checkpoint import Checkpoint, read_archive, write_archive
from dcnn.data.manifest import Manifest
from dcnn.data.splits import recover_manifest
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings
from dcnn.recipe.loading import resolve_recipe
from dcnn.run_directory import RunDirectory


def load_run_manifest(
    checkpoint: Checkpoint, source: Path, settings: DataSettings | None = None
) -> Manifest | None:
    """Return `require_run_manifest`, or None if the data to recover it from is missing or has changed."""
    with suppress(UserError):
        return require_run_manifest(checkpoint, source, settings)
    return None


def require_run_manifest(
    checkpoint: Checkpoint, source: Path, settings: DataSettings | None = None
) -> Manifest:
    """Return the manifest of `checkpoint`, which was read from the run directory or file `source`.

    A checkpoint of format 1 has none. Its manifest is recovered from the images, if they match its
    fingerprint, and is stored in its run directory, after which the images may change.

    Args:
        settings: Where to look for those images if they are not where the run's recipe says.
    """
    if checkpoint.manifest is not None:
        return Manifest.from_dict(checkpoint.manifest)
    directory = RunDirectory(source) if source.is_dir() else RunDirectory.from_checkpoint_file(source)
    if directory:
        with suppress(UserError):  # a missing or corrupt file is written again
            archive = read_archive(directory.manifest_file)
            if archive and archive["fingerprint"] == checkpoint.fingerprint:
                return Manifest.from_dict(archive["manifest"])
    manifest = _recover_manifest(checkpoint, settings)
    if directory:
        with suppress(UserError):  # a colleague's run may be read-only
            content = {"fingerprint": checkpoint.fingerprint, "manifest": manifest.to_dict()}
            write_archive(directory.manifest_file, content, concurrent=True)
    return manifest


def _recover_manifest(checkpoint: Checkpoint, settings: DataSettings | None) -> Manifest:
    recipe = resolve_recipe(checkpoint.recipe)
    run_settings = recipe.data
    recover = partial(
        recover_manifest, seed=recipe.seed, fingerprint=checkpoint.fingerprint, classes=checkpoint.classes
    )
    if settings is None:
        return recover(run_settings)
    # The original goes first, because a fingerprint covers too few images to detect every edit of a copy.
    if run_settings.path and not run_settings.dataset and run_settings.path != settings.path:
        with suppress(UserError):
            return recover(run_settings)
    return recover(replace(settings, holdout=run_settings.holdout))
