"""Decide whether the subdirectories of a path are splits or classes."""

import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from dcnn.data.readers.image_folder import describe_class_depths, format_names, has_images, list_directory
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings

logger = logging.getLogger(__name__)

SPLIT_NAMES = {
    **dict.fromkeys(("training", "train"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "val"),
    **dict.fromkeys(("testing", "test"), "test"),
}
SPLIT_WORDS = SPLIT_NAMES | dict.fromkeys(("evaluation", "eval", "dev"), "val")
# "train" and "valid" are also ordinary class names.
_UNLIKELY_CLASS_NAMES = ("test", "testing", "val", "validation")
_SPLIT_PATTERN = re.compile(f"(.*?)({'|'.join(SPLIT_WORDS)})(.*)")
_GENERIC_AFFIX = re.compile(r"(set|data|images?|imgs?|split|\d)*")
_IMAGE_WORD = re.compile(r"(?<![a-z])(images|imgs)(?![a-z])")
_KAGGLE_TREES = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")
_TABLE_SUFFIXES = (".csv", ".tsv")


def assign_splits(candidates: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    """Convert (split, path) pairs to a dict, or raise UserError if two paths claim one split."""
    paths: dict[str, Path] = {}
    for split, path in candidates:
        if paths.setdefault(split, path) != path:
            raise UserError(f"Both {paths[split]} and {path} could be the {split} split. Move or rename one.")
    return paths


def find_split_directories(
    root: Path, settings: DataSettings, known_classes: Collection[str]
) -> dict[str, Path]:
    """Return the directory of each split, or {} if `root` itself holds the classes.

    Where both are possible, `known_classes` (a model's) or data.class_depth decide, or UserError is raised.
    """
    root = _skip_wrapper_directories(root)
    subdirectories, images = list_directory(root)
    candidates = match_split_names(subdirectories)
    if not candidates:
        _check_no_label_table(root, subdirectories, settings, known_classes)
        return {}
    if len(subdirectories) > 1 and set(known_classes).issuperset(subdirectories):
        return {}
    other_names = [name for name in subdirectories if name not in candidates and has_images(root / name)]
    if not settings.labels and not _are_splits(root, candidates, other_names, settings, known_classes):
        return {}
    # A usual name wins over an unusual one: beside val/, eval/ is no split.
    standard_splits = {SPLIT_NAMES.get(name.lower()) for name in candidates}
    split_by_name = {
        name: split
        for name, split in candidates.items()
        if name.lower() in SPLIT_NAMES or split not in standard_splits
    }
    directories = assign_splits((split, root / name) for name, split in split_by_name.items())
    for name in [
        *other_names,
        *(name for name in candidates if name not in split_by_name and has_images(root / name)),
    ]:
        logger.warning("Skipping the images in %s: it is not a train, val or test directory.", root / name)
    if images:
        logger.warning(
            "Skipping the images directly in %s, such as %s: they are in no split.", root, images[0]
        )
    # Extracting train.zip into train/ gives train/train/.
    return {
        split: path / path.name
        if list_directory(path) == ([path.name], []) and _has_subdirectories(path / path.name)
        else path
        for split, path in directories.items()
    }


def _has_subdirectories(directory: Path) -> bool:
    return bool(list_directory(directory)[0])


def _skip_wrapper_directories(root: Path) -> Path:
    """Descend into Kaggle's ImageNet tree, or into an only subdirectory that holds the splits."""
    for tree in _KAGGLE_TREES:
        if (root / tree).is_dir():
            return root / tree
    subdirectories, images = list_directory(root)
    if len(subdirectories) == 1 and not images and not match_split_names(subdirectories):
        splits = set(match_split_names(list_directory(root / subdirectories[0])[0]).values())
        if "train" in splits and len(splits) > 1:
            return root / subdirectories[0]
    return root


def match_split_names(names: list[str]) -> dict[str, str]:
    """Return the split that each name denotes, such as "Training Set", "val2017" or "seg_test".

    A name with a specific affix, such as "bullet_train", counts only if another split has that affix too.
    """
    parsed = {
        name: (SPLIT_WORDS[match[2]], match[1] + match[3])
        for name in names
        if (match := _SPLIT_PATTERN.fullmatch(re.sub(r"[\W_]", "", name.lower())))
    }
    train_affixes = {affix for split, affix in parsed.values() if split == "train"}
    shared_affixes = {affix for split, affix in parsed.values() if split != "train"} & train_affixes
    return {
        name: split
        for name, (split, affix) in parsed.items()
        if affix in shared_affixes or _GENERIC_AFFIX.fullmatch(affix)
    }


def _are_splits(
    root: Path,
    candidates: dict[str, str],
    other_names: list[str],
    settings: DataSettings,
    known_classes: Collection[str],
) -> bool:
    """Decide whether the `candidates` are splits or classes. `other_names` are their siblings with images."""
    children = {name: set(list_directory(root / name)[0]) for name in candidates}
    splits = set(candidates.values())
    if not any(children.values()):  # flat directories are classes, or splits that need a label table
        if not other_names and all(name.lower() in SPLIT_NAMES for name in candidates):
            return True
        if settings.class_depth:
            return False
        if not other_names:
            return "train" in splits or len(candidates) == 1
        if splits >= {"train", "val"} or ("train" in splits and _find_label_tables(root)):
            raise _create_label_table_error(root, sorted([*candidates, *other_names]))
        _check_no_unlabeled_split(root, sorted([*candidates, *other_names]), known_classes)
        return False
    if not other_names:
        return True
    train_children = {child for name in candidates if candidates[name] == "train" for child in children[name]}
    evaluation_children = [children[name] for name in candidates if candidates[name] != "train"]
    # An evaluation split shares classes with the training split, or is unlabeled.
    if train_children and any(len(names) <= 1 or names & train_children for names in evaluation_children):
        return True
    known, all_children = set(known_classes), set().union(*children.values())
    other_children = {child for name in other_names for child in list_directory(root / name)[0]}
    if other_children and other_children <= known - all_children:
        return False
    if any(names and names <= known for names in children.values()):
        return True
    if settings.class_depth:
        return False
    name = next(name for name in candidates if children[name])
    lines = [
        f"In {root}, {name}/ could be a split, or a class like "
        f"{format_names(f'{other}/' for other in other_names)}. Choose one:",
        f"`data.path={root / name}` uses only that directory: {format_names(sorted(children[name]))}",
        *describe_class_depths(root, max_depth=2),
        "If the other directories are splits, rename them to train, val or test.",
    ]
    raise UserError("\n  ".join(lines))


def _check_no_unlabeled_split(root: Path, subdirectories: list[str], known_classes: Collection[str]) -> None:
    """Refuse to take a flat directory such as test/ for one more class."""
    for name in subdirectories:
        if name.lower() in _UNLIKELY_CLASS_NAMES and name not in known_classes and has_images(root / name):
            raise UserError(
                f"In {root}, {name}/ could be a split without labels, or a class. Choose one:\n"
                f"  `data.class_depth=1` gives the classes {format_names(subdirectories)}\n"
                f"  If {name}/ is a split, move it out of {root}."
            )


def _find_label_tables(root: Path) -> list[Path]:
    return sorted(path for suffix in _TABLE_SUFFIXES for path in root.glob(f"[!.]*{suffix}"))


def _check_no_label_table(
    root: Path, subdirectories: list[str], settings: DataSettings, known_classes: Collection[str]
) -> None:
    """Refuse to take directories such as images_part_1/ for classes if a table lies beside them."""
    if (
        settings.labels
        or settings.val_labels
        or settings.class_depth
        or set(known_classes) & set(subdirectories)
    ):
        return
    is_generic = len(subdirectories) == 1 or any(_IMAGE_WORD.search(name.lower()) for name in subdirectories)
    if (
        is_generic
        and _find_label_tables(root)
        and not any(_has_subdirectories(root / name) for name in subdirectories)
    ):
        raise _create_label_table_error(root, subdirectories)


def _create_label_table_error(root: Path, subdirectories: list[str]) -> UserError:
    table_paths = _find_label_tables(root)
    table_path = next(
        (path for path in table_paths if "train" in path.name.lower()),
        table_paths[0] if table_paths else "FILE",
    )
    return UserError(
        f"The directories in {root} do not look like classes. Choose one:\n"
        f"  `data.labels={table_path}` reads the classes from a table of image names and classes\n"
        f"  `data.class_depth=1` gives the classes {format_names(subdirectories)}"
    )
