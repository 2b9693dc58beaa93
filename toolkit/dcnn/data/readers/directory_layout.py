"""The splits of a directory tree whose images are labeled by class directories or by tables."""

import logging
from collections import Counter
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path

import numpy as np

from dcnn.data.dataset import FileReader, Layout, Split
from dcnn.data.readers.class_list import read_class_names
from dcnn.data.readers.image_folder import (
    format_names,
    has_images,
    list_directory,
    list_images,
    normalize_name,
    scan_classes,
)
from dcnn.data.readers.label_files import read_labels, read_listed_images
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings

logger = logging.getLogger(__name__)

_KAGGLE_LABEL_FILE = "LOC_val_solution.csv"
_TINY_IMAGENET_LABEL_FILE = "val_annotations.txt"


def create_directory_layout(
    root: Path, directories: dict[str, Path], settings: DataSettings, model_classes: Collection[str]
) -> Layout:
    """Return the layout of the split `directories` below `root`, or of `root` alone if there are none."""
    val_labels_path = Path(settings.val_labels).expanduser() if settings.val_labels else None
    if not directories:
        is_validation = val_labels_path and not settings.labels and _is_flat(root)
        directories = {"val" if is_validation else "train": root}
    layout: Layout = {}
    if settings.labels:
        if "train" not in directories:
            raise UserError(f"data.labels is {settings.labels}, but {root} has no training images.")
        shared_labels_path = None if "val" in directories else val_labels_path
        splits = _open_listed_images(root, directories["train"], settings, shared_labels_path)
        layout = {name: partial(splits.__getitem__, name) for name in splits}
        if conflicts := sorted(splits.keys() & directories.keys() - {"train"}):
            raise UserError(
                f"Both {directories[conflicts[0]]} and the rows of {settings.labels} give a "
                f"{conflicts[0]} split. Remove one."
            )
    elif "train" in directories:
        scan_train_split = partial(
            scan_classes, directories["train"], settings.class_depth, lambda: model_classes, "data.labels"
        )
        layout["train"] = cache(scan_train_split)

    def get_known_classes() -> set[str]:
        """Return the classes to expect in val and test, if possible without scanning the training images."""
        if "train" not in layout:
            return set(model_classes)
        if settings.labels or (settings.class_depth or 1) > 1:
            return {*model_classes, *layout["train"]().classes}
        return {*model_classes, *map(normalize_name, list_directory(directories["train"])[0])}

    if "val" in directories and has_images(val_directory := directories["val"]):
        if labels_path := val_labels_path or _find_validation_labels(val_directory):
            layout["val"] = partial(_open_labeled_directory, val_directory, labels_path, get_known_classes)
        else:
            layout["val"] = partial(
                scan_classes, val_directory, settings.class_depth, get_known_classes, "data.val_labels"
            )
    elif val_labels_path and "val" not in layout:
        raise UserError(
            f"data.val_labels is {val_labels_path}, but {root} has no validation images. Set it to null."
        )
    if "test" in directories and has_images(test_directory := directories["test"]):
        if _is_unlabeled(test_directory, get_known_classes() if "train" in layout else None):
            logger.warning("Skipping the images in %s: they are in no class directories.", test_directory)
        else:
            layout["test"] = partial(
                scan_classes, test_directory, settings.class_depth, get_known_classes, "data.val_labels"
            )
    return layout


def _is_flat(directory: Path) -> bool:
    """Whether the images lie directly in `directory`, or all in one subdirectory, such as images/."""
    subdirectories, images = list_directory(directory)
    return bool(images) or len(subdirectories) == 1


def _is_unlabeled(test_directory: Path, classes: set[str] | None) -> bool:
    """Competitions ship test images without labels, directly in test/ or in one directory such as images/."""
    subdirectories = list_directory(test_directory)[0]
    if len(subdirectories) != 1 or classes is None:
        return not subdirectories
    return classes.isdisjoint(
        map(normalize_name, [*subdirectories, *list_directory(test_directory / subdirectories[0])[0]])
    )


def _find_validation_labels(val: Path) -> Path | None:
    """Find the label file of Kaggle's ImageNet or of Tiny-ImageNet, unless `val` has class directories."""
    subdirectories = list_directory(val)[0]
    if subdirectories == ["images"]:
        candidates = [val / _TINY_IMAGENET_LABEL_FILE]
    else:
        candidates = (
            [] if subdirectories else [parent / _KAGGLE_LABEL_FILE for parent in val.absolute().parents[:4]]
        )
    return next(filter(Path.is_file, candidates), None)


def _open_labeled_directory(
    directory: Path, labels_path: Path, get_known_classes: Callable[[], set[str]]
) -> Split:
    files = list_images(directory)
    class_names = read_labels(labels_path, files, get_known_classes(), directory.name)
    return Split.from_class_names(FileReader(str(directory), files), class_names)


def _open_listed_images(
    root: Path, directory: Path, settings: DataSettings, val_labels_path: Path | None
) -> dict[str, Split]:
    """Open the images in `directory` that data.labels and `val_labels_path` list, by split."""
    if not (files := list_images(directory)):
        raise UserError(f"There are no images in {directory}. Check the path.")
    labels_path = Path(str(settings.labels)).expanduser()
    classes = set(read_class_names(Path(settings.classes).expanduser()) if settings.classes else [])
    listed_images = {
        index: (label, split or "train")
        for index, (label, split) in read_listed_images(labels_path, files, classes, directory, root).items()
    }
    if val_labels_path:
        classes = {label for label, _ in listed_images.values()}
        for index, (label, split) in read_listed_images(
            val_labels_path, files, classes, directory, root
        ).items():
            if listed_images.setdefault(index, (label, split or "val")) != (label, split or "val"):
                raise UserError(
                    f"Both {labels_path} and {val_labels_path} list {files[index]}. Remove it from one."
                )
    if skipped_counts := Counter(
        str((directory / name).parent) for index, name in enumerate(files) if index not in listed_images
    ):
        message = "Skipping the images in %s that %s does not list (%d)."
        logger.warning(message, format_names(skipped_counts), labels_path, skipped_counts.total())

    splits, reader = {}, FileReader(str(directory), files)
    for name in ("train", "val", "test"):
        if rows := sorted(index for index, (_, split) in listed_images.items() if split == name):
            splits[name] = Split.from_class_names(reader, [listed_images[row][0] for row in rows])
            splits[name].rows = np.array(rows)
    return splits
