"""Recognize what a path holds, and which splits it has."""

import logging
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from dcnn.data.dataset import Layout, Split
from dcnn.data.readers import builtin
from dcnn.data.readers.class_list import select_classes
from dcnn.data.readers.directory_layout import create_directory_layout
from dcnn.data.readers.image_folder import has_images, list_directory
from dcnn.data.readers.imagenet_tar import find_tar_layout
from dcnn.data.readers.pack import PACK_SUFFIXES, open_pack
from dcnn.data.readers.shards import create_shard_layout, find_shards, has_training_shards
from dcnn.data.readers.split_directories import (
    SPLIT_NAMES,
    assign_splits,
    find_split_directories,
    match_split_names,
)
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings

logger = logging.getLogger(__name__)


def find_layout(
    settings: DataSettings, classes: Collection[str] | None = None, *, allow_shards: bool = False
) -> Layout:
    """Find the splits of the data. A bare directory of classes, or one pack file, counts as "train".

    Args:
        settings: The recipe's `data` section.
        classes: A trained model's classes. They decide between the readings of an ambiguous directory tree.
        allow_shards: Accept WebDataset and parquet shards, which are only fast to read in order.
    """
    layout = _find_complete_layout(settings, classes or (), allow_shards)
    if not settings.classes:
        return layout
    path = Path(settings.classes).expanduser()
    return {name: partial(_open_subset, open_split, path, name) for name, open_split in layout.items()}


def find_packs(path: Path) -> dict[str, Path]:
    """Return the pack files by split. ffcv-imagenet's names, such as train_500_0.50_90.ffcv, count too."""
    if not path.is_dir():
        return {"train": path} if path.suffix in PACK_SUFFIXES else {}
    files = [file for suffix in PACK_SUFFIXES for file in sorted(path.glob(f"[!.]*{suffix}"))]
    words = [(word, file) for file in files for word in re.findall("[a-z]+", file.stem.lower())]
    packs = assign_splits((SPLIT_NAMES[word], file) for word, file in words if word in SPLIT_NAMES)
    if files and not packs:
        raise UserError(
            f"The name of {files[0]} gives no split. Call it train.beton, val.beton or test.beton."
        )
    return packs


def check_label_keys(settings: DataSettings) -> None:
    """Refuse the keys that label image files if the data has its own labels, which would silently win.

    A resumed run skips this check, because it may continue on a pack of its images.
    """
    keys = [key for key in ("labels", "val_labels", "class_depth") if getattr(settings, key)]
    if keys and (_is_builtin(settings) or (settings.path and find_packs(Path(settings.path).expanduser()))):
        raise UserError(
            f"`data.{keys[0]}` is {getattr(settings, keys[0])}, but {settings.path or settings.dataset} "
            "has its own labels. Leave it out, or set it to null."
        )


def _is_builtin(settings: DataSettings) -> bool:
    return settings.dataset is not None and not _has_custom_images(settings.dataset, settings)


def _open_subset(open_split: Callable[[], Split], class_list_path: Path, split_name: str) -> Split:
    return select_classes(open_split(), class_list_path, require_all=split_name == "train")


def _find_complete_layout(settings: DataSettings, classes: Collection[str], allow_shards: bool) -> Layout:
    if settings.dataset and _is_builtin(settings):
        return builtin.create_builtin_layout(settings.dataset, builtin.get_download_root(settings.path))
    if not settings.path:
        raise UserError(
            "No data is given. Set `data.path` to class directories or a pack, or set `data.dataset`."
        )
    path = Path(settings.path).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Give class directories, or the output of `dcnn pack`.")
    if packs := find_packs(path):
        _log_unpacked_splits(path, packs)
        return {name: partial(open_pack, file) for name, file in packs.items()}
    directories = find_split_directories(path, settings, classes) if path.is_dir() else {}
    val_labels_path = Path(settings.val_labels).expanduser() if settings.val_labels else None
    if not directories and not settings.labels and (tar_layout := find_tar_layout(path, val_labels_path)):
        return tar_layout
    if path.is_dir() and has_images(path):
        # A data set's repository may hold a few images, such as its README's figures, beside the shards.
        if not allow_shards or directories or settings.labels or not has_training_shards(path):
            return create_directory_layout(path, directories, settings, classes)
        logger.warning("Skipping the image files in %s: only its shards are read.", path)
    if not (shards := find_shards(path)):
        raise UserError(
            f"There are no images in {path}. Give a directory with one subdirectory per class, or a pack."
        )
    if not allow_shards:
        raise UserError(
            f"{path} holds shards, which cannot be read in random order. Run: dcnn pack {path} DEST"
        )
    if settings.labels or settings.val_labels:
        raise UserError(f"The shards in {path} have their own labels. Leave out the label files.")
    return create_shard_layout(
        path, shards, Path(settings.classes).expanduser() if settings.classes else None
    )


def _log_unpacked_splits(path: Path, packs: Collection[str]) -> None:
    """Name the split directories beside the pack files that have no pack file of their own."""
    for name, split in match_split_names(list_directory(path)[0] if path.is_dir() else []).items():
        if split not in packs and has_images(path / name):
            logger.warning(
                "Skipping the images in %s: only the pack files in %s are read.", path / name, path
            )


def _has_custom_images(dataset: str, settings: DataSettings) -> bool:
    """Whether data.path holds the images to use instead of a built-in data set, or is its download root."""
    root = builtin.get_download_root(settings.path)
    if not settings.path or builtin.is_downloaded(dataset, root):
        return False
    subdirectories = list_directory(root)[0] if root.is_dir() else []
    if find_packs(root) or (match_split_names(subdirectories) and find_split_directories(root, settings, ())):
        return True
    # A directory of classes could be meant as either.
    if dataset == "digits" or any(list_directory(root / name)[1] for name in subdirectories):
        raise UserError(
            f"data.dataset is {dataset}, but {settings.path} does not hold it. To train on your own images, "
            f"use the recipe photos or set `data.dataset=null`; for {dataset}, leave out `data.path`."
        )
    return False
