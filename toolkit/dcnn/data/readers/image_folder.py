"""Find images and classes in a directory tree, without a `stat` for each file."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from dcnn.data.dataset import FileReader, Split
from dcnn.errors import UserError

# Pillow cannot read HEIC. It is listed so that such images are reported instead of silently skipped.
_IMAGE_SUFFIXES = (
    *(".jpeg", ".jpg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif"),
)
_IGNORED_DIRECTORIES = {
    *("__macosx", "__pycache__", "@eadir"),
    *("$recycle.bin", "system volume information", "lost+found"),
}
_LISTED_NAME_COUNT = 5


def is_image(file_name: str) -> bool:
    return file_name.lower().endswith(_IMAGE_SUFFIXES) and not file_name.startswith(".")


def normalize_name(name: str) -> str:
    """Convert to NFC, because macOS stores accented names in another Unicode form than other systems."""
    return unicodedata.normalize("NFC", name)


def format_names(names: Iterable[str]) -> str:
    """Join the first few names, and count the rest."""
    all_names = list(names)
    hidden_count = len(all_names) - _LISTED_NAME_COUNT
    return ", ".join(all_names[:_LISTED_NAME_COUNT]) + (
        f" and {hidden_count:,} more" if hidden_count > 0 else ""
    )


def list_directory(directory: Path) -> tuple[list[str], list[str]]:
    """Return the sorted names of the subdirectories, and of the images, directly inside `directory`."""
    subdirectories, images = [], []
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                name = entry.name
                # A link with an image's name is not followed, which would cost a `stat`.
                if is_image(name) and (entry.is_symlink() or not entry.is_dir()):
                    images.append(name)
                elif name.startswith(".") or name.lower() in _IGNORED_DIRECTORIES:
                    continue
                elif entry.is_dir():
                    subdirectories.append(name)
                elif entry.is_symlink() and not Path(entry).suffix and not Path(entry).exists():
                    raise UserError(f"{entry.path} is a broken link. Repair or remove it.")
    except OSError as error:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.") from error
    return sorted(subdirectories), sorted(images)


def _walk_images(
    directory: Path, prefix: str = "", ancestors: frozenset[Path] = frozenset()
) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory that holds images, as `prefix` + relative path + "/", with the images' names."""
    resolved = directory.resolve()
    if any(resolved == ancestor or resolved in ancestor.parents for ancestor in ancestors):  # a link cycle
        return
    subdirectories, images = list_directory(directory)
    if images:
        yield prefix, images
    for name in subdirectories:
        yield from _walk_images(directory / name, f"{prefix}{name}/", ancestors | {resolved})


def list_images(directory: Path) -> list[str]:
    """Return the relative paths of the images at any depth."""
    return [prefix + name for prefix, images in _walk_images(directory) for name in images]


def has_images(directory: Path) -> bool:
    return next(_walk_images(directory), None) is not None


def find_images(paths: Iterable[Path | str]) -> list[Path]:
    """Return the given files, and the images below the given directories."""
    image_paths = []
    for path in map(Path, paths):
        if not os.path.lexists(path):  # a broken link is reported as one unreadable image
            raise UserError(f"{path} does not exist. Check the path.")
        images = [path / name for name in list_images(path)] if path.is_dir() else [path]
        if not images:
            raise UserError(f"There are no images in {path}. Check the path.")
        image_paths += images
    return image_paths


def scan_classes(
    directory: Path,
    class_depth: int | None,
    get_known_classes: Callable[[], Collection[str]],
    labels_key: str,
) -> Split:
    """Open a tree of class directories.

    Args:
        directory: The directory of one split.
        class_depth: The level that holds the classes. If it is None, a tree with classes at several possible
            levels is refused, unless the names at one level are known classes.
        get_known_classes: Returns the classes of the model or the training split. Called for nested trees.
        labels_key: The recipe key of this split's label file, for messages.
    """
    subdirectories, unlabeled = list_directory(directory)
    if unlabeled:
        raise UserError(
            f"{directory / unlabeled[0]} is in no class directory ({len(unlabeled):,} such images). Give "
            f"each class its own subdirectory, or set {labels_key} to a table of image names and classes."
        )
    images_by_prefix = dict(
        pair for name in subdirectories for pair in _walk_images(directory / name, f"{name}/")
    )
    if not images_by_prefix:
        raise UserError(f"There are no images in {directory}. It should hold one subdirectory per class.")
    image_counts = {prefix: len(images) for prefix, images in images_by_prefix.items()}
    class_by_prefix = _choose_classes(directory, image_counts, class_depth, get_known_classes)
    files, class_names = [], []
    for prefix, images in images_by_prefix.items():
        files += [prefix + name for name in images]
        class_names += [class_by_prefix[prefix]] * len(images)
    return Split.from_class_names(FileReader(str(directory), files), class_names)


def describe_class_depths(directory: Path, max_depth: int) -> list[str]:
    """Return a line for each value of data.class_depth that gives other classes."""
    return _format_class_mappings(
        _list_class_mappings([prefix for prefix, _ in _walk_images(directory) if prefix], (), max_depth)
    )


def _choose_classes(
    directory: Path,
    image_counts: dict[str, int],
    class_depth: int | None,
    get_known_classes: Callable[[], Collection[str]],
) -> dict[str, str]:
    """Return the class name for each directory prefix in `image_counts`."""
    nested_count = sum(count for prefix, count in image_counts.items() if prefix.count("/") > 1)
    if class_depth == 1 or not nested_count:
        return _name_classes(image_counts, 1, ())
    if class_depth is not None:
        paths = {_truncate_path(prefix, class_depth) for prefix in image_counts}
        if parents := {str(parent) for path in paths for parent in Path(path).parents} & paths:
            raise UserError(
                f"data.class_depth is {class_depth}, but {directory / min(parents)} holds images beside "
                "its class directories. Move them into a class."
            )
        return _name_classes(image_counts, class_depth, get_known_classes())
    class_mappings = _list_class_mappings(image_counts, ())
    if len(class_mappings) == 1 or 2 * nested_count <= sum(image_counts.values()):
        return class_mappings[1]
    known_classes = set(get_known_classes())
    for class_mapping in _list_class_mappings(image_counts, known_classes).values():
        if known_classes.issuperset(class_mapping.values()):
            return class_mapping
    raise UserError(
        "\n  ".join(
            [
                f"The classes in {directory} could lie at several depths. Choose one:",
                *_format_class_mappings(class_mappings),
            ]
        )
    )


def _list_class_mappings(
    prefixes: Collection[str], known_classes: Collection[str], max_depth: int = 4
) -> dict[int, dict[str, str]]:
    """Return `_name_classes` for each depth that divides the images further than the one above."""
    mappings, path_count = {}, 0
    for depth in range(1, max_depth + 1):
        if (count := len({_truncate_path(prefix, depth) for prefix in prefixes})) > path_count:
            mappings[depth], path_count = _name_classes(prefixes, depth, known_classes), count
    return mappings


def _format_class_mappings(mappings: dict[int, dict[str, str]]) -> list[str]:
    classes_by_depth = {depth: sorted(set(mapping.values())) for depth, mapping in mappings.items()}
    return [
        f"`data.class_depth={depth}` gives {len(classes):,} class{'es' * (len(classes) > 1)}: "
        + format_names(classes)
        for depth, classes in classes_by_depth.items()
    ]


def _truncate_path(prefix: str, depth: int) -> str:
    return normalize_name("/".join(prefix.split("/")[:-1][:depth]))


def _name_classes(prefixes: Collection[str], depth: int, known_classes: Collection[str]) -> dict[str, str]:
    """Name each class by its directory, or by its whole path where that would merge different classes."""
    paths = {prefix: _truncate_path(prefix, depth) for prefix in prefixes}
    names = {prefix: path.rpartition("/")[2] for prefix, path in paths.items()}
    for candidate in (paths, names):
        if set(known_classes).issuperset(candidate.values()):
            return candidate
    names_by_parent = defaultdict(set)
    for prefix, path in paths.items():
        names_by_parent[path.rpartition("/")[0]].add(names[prefix])
    parent_counts = Counter(name for siblings in names_by_parent.values() for name in siblings)
    # Names that every parent has, as in site1/cat and site2/cat, are one class. Others, as in
    # church/indoor and market/indoor among other scenes, are not.
    is_shared = len(parent_counts) > 1 and set(parent_counts.values()) == {len(names_by_parent)}
    return names if is_shared or set(parent_counts.values()) == {1} else paths
