"""Copy a pack to a node-local disk."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from xxhash import xxh3_64

from dcnn.data.readers.factory import find_packs
from dcnn.errors import UserError
from dcnn.fileio import atomic_write, lock_directory, remove_partial_files, require_disk_space
from dcnn.recipe.data import DataSettings


def stage_pack(settings: DataSettings) -> DataSettings:
    """Copy the pack to data.stage_to unless it is there, and return the settings with `path` at the copy.

    A lock makes the ranks and jobs on a node share one copy, which a requeued job finds again.
    """
    if not settings.stage_to:
        return settings
    packs = find_packs(Path(settings.path).expanduser()) if settings.path else {}
    if not packs or not all(file.is_file() for file in packs.values()):
        raise UserError(
            f"data.stage_to copies a pack, but {settings.path} is not one. Run `dcnn pack` first."
        )
    staging_root = os.path.expandvars(settings.stage_to)
    if "$" in staging_root:
        raise UserError(f"data.stage_to is {settings.stage_to}, but that variable is not set on this node.")

    # A pack that was written again gets a new directory.
    file_stats = [
        (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in packs.values()
    ]
    directory = (
        Path(staging_root).expanduser()
        / f"dcnn-{os.getuid()}-{xxh3_64(ascii(file_stats).encode()).hexdigest()}"
    )
    with lock_directory(directory, wait=True):
        source_by_target = {directory / f"{split}.beton": file for split, file in packs.items()}
        missing = {
            target_path: file for target_path, file in source_by_target.items() if not target_path.exists()
        }
        remove_partial_files(directory, "*.beton")
        require_disk_space(directory, sum(file.stat().st_size for file in missing.values()))
        for target_path, file in missing.items():
            with atomic_write(target_path) as partial_path:
                shutil.copyfile(file, partial_path)
    return replace(settings, path=str(directory))
