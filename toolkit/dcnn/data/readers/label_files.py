"""Label the images of a directory from a file: a table, one class per line, or ImageNet's devkit."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from dcnn.data.readers.devkit import is_devkit, read_validation_synsets
from dcnn.data.readers.image_folder import list_images, normalize_name
from dcnn.data.readers.label_table import LabelTable, parse_label_table, split_image_path
from dcnn.data.readers.text_files import INTEGER_PATTERN, group_spellings, match_class_spelling, read_text
from dcnn.errors import UserError

# What pandas, R and spreadsheets write for a missing or invalid value.
_MISSING_VALUE = re.compile(r"nan|n/?a|<na>|null|#(n/a|\S+[!?])", re.IGNORECASE)


def read_labels(
    path: Path, images: list[str], classes: Collection[str], directory_name: str = ""
) -> list[str]:
    """Return the class name of every image of a validation split. Rows for other images are ignored.

    Args:
        path: The label file.
        images: The images' paths within their directory.
        classes: The classes of the training split or the model, if they are known.
        directory_name: The name of that directory, which the table's paths may include.
    """
    if is_devkit(path):
        synsets = read_validation_synsets(path)
        table: LabelTable | None = LabelTable(list(synsets), list(synsets.values()))
    else:
        text = read_text(path)
        table = parse_label_table(path, text, _get_stems(images), classes)
    if table is None:
        labels = match_class_spelling(_parse_label_lines(path, text, images), classes)
    else:
        rows_by_image = _match_rows(path, table, images, directory_name)
        if missing := [image for index, image in enumerate(images) if index not in rows_by_image]:
            raise UserError(
                f"{path} has no class for {missing[0]} ({len(missing):,} such images). Add the rows."
            )
        labels = [
            _get_unique_value(path, image, table.labels, rows_by_image[index])
            for index, image in enumerate(images)
        ]
    if all(map(INTEGER_PATTERN.fullmatch, labels)) and not set(classes).issuperset(labels):
        raise UserError(
            f"{path} gives classes as numbers, and there are several ways to number them. Use class names, "
            "such as those in Kaggle's LOC_val_solution.csv, or give ILSVRC2012_devkit_t12.tar.gz."
        )
    return labels


def read_listed_images(
    path: Path, images: list[str], classes: Collection[str], directory: Path, root: Path
) -> dict[int, tuple[str, str | None]]:
    """Return the class name, and the split if the table gives one, by index for the images that it lists.

    Args:
        path: The table.
        images: The images' paths within `directory`.
        classes: The expected class names, if they are known.
        directory: The directory that holds the images.
        root: The data set's directory. Each row must name an image somewhere below it.
    """
    table = parse_label_table(path, read_text(path), _get_stems(images), classes)
    if table is None:
        raise UserError(
            f"{path} names none of the images in {directory} (such as {images[0]}). "
            "Write rows of image and class."
        )
    rows_by_image = _match_rows(path, table, images, directory.name)
    matched_rows = {row for rows in rows_by_image.values() for row in rows}
    if unmatched := [name for row, name in enumerate(table.image_names) if row not in matched_rows]:
        prefix = f"{directory.relative_to(root)}/"
        other_stems = _get_stems(
            [name for name in list_images(root) if directory != root and not name.startswith(prefix)]
        )
        if missing := [name for name in unmatched if split_image_path(name)[-1] not in other_stems]:
            raise UserError(
                f"{path} lists '{missing[0]}', but {directory} has no such image "
                f"({len(missing):,} such rows). Add the images, or remove the rows."
            )
    labels = [label if label in classes else _clean_label(label) for label in table.labels]
    listed_images = {
        index: (
            _get_unique_value(path, images[index], labels, rows),
            _get_unique_value(path, images[index], table.splits, rows, ("split", "splits"))
            if table.splits
            else None,
        )
        for index, rows in sorted(rows_by_image.items())
    }
    _check_new_classes(path, Counter(label for label, _ in listed_images.values()), set(classes))
    return listed_images


def _clean_label(label: str) -> str:
    """Collapse whitespace, and remove the ".0" that pandas appends to integers."""
    return match[1] if (match := INTEGER_PATTERN.fullmatch(label)) else " ".join(label.split())


def _check_new_classes(path: Path, counts: Counter[str], known: set[str]) -> None:
    """Refuse labels that are probably errors, unless they are `known`, since each would become a class."""
    for spellings in group_spellings(counts).values():
        if len(spellings) > 1 and not known.issuperset(spellings):
            raise UserError(
                f"{path} has the classes '{spellings[0]}' and '{spellings[1]}'. If they are one class, "
                "spell them alike or list it once in data.classes; if not, list both there."
            )
    text_labels = [label for label in counts if not INTEGER_PATTERN.fullmatch(label)]
    has_outlier = len(counts) > 2 and sum(counts[label] for label in text_labels) == 1
    for label in text_labels:
        if label not in known and (has_outlier or _MISSING_VALUE.fullmatch(label)):
            raise UserError(
                f"{path} has the label '{label}', which does not look like a class. Correct or remove its "
                "rows, or list it in data.classes."
            )


def _get_stems(images: list[str]) -> set[str]:
    return {split_image_path(normalize_name(image))[-1] for image in images}


def _match_rows(
    path: Path, table: LabelTable, images: list[str], directory_name: str
) -> dict[int, list[int]]:
    """Return, by image index, the rows whose paths share the most trailing components with the image's."""
    images_by_tail = defaultdict(list)
    for index, image in enumerate(images):
        components = split_image_path(normalize_name(f"{directory_name}/{image}"))
        for start in range(len(components)):
            images_by_tail["/".join(components[start:])].append(index)

    matches = []
    for row, name in enumerate(table.image_names):
        components = split_image_path(name)
        for start in range(len(components)):
            if indices := images_by_tail.get("/".join(components[start:])):
                matches.append((len(components) - start, len(components), row, indices))
                break
    # Where the table's directories match ours, a row with another directory denotes another image.
    has_matching_directories = any(length > 1 for length, *_ in matches)
    rows_by_image: dict[int, list[int]] = {}
    match_lengths: dict[int, int] = {}
    for length, component_count, row, indices in sorted(matches, key=lambda match: -match[0]):
        if has_matching_directories and length == 1 < component_count:
            continue
        index = (
            indices[0] if len(indices) == 1 else _choose_image(path, table.image_names[row], images, indices)
        )
        if match_lengths.setdefault(index, length) == length:
            rows_by_image.setdefault(index, []).append(row)
    return rows_by_image


def _choose_image(path: Path, name: str, images: list[str], indices: list[int]) -> int:
    """Choose among images that differ only in directory, letter case or suffix."""
    file_name = re.split(r"[/\\]", name)[-1]
    for candidates in (
        [index for index in indices if normalize_name(images[index]) == name],
        [index for index in indices if normalize_name(images[index]).rpartition("/")[2] == file_name],
    ):
        if len(candidates) == 1:
            return candidates[0]
    raise UserError(
        f"'{name}' in {path} could be {images[indices[0]]} or {images[indices[1]]}. Write the whole path."
    )


def _get_unique_value(
    path: Path, image: str, column: list[str], rows: list[int], nouns: tuple[str, str] = ("class", "classes")
) -> str:
    """Return the one value that an image's `rows` have in `column`."""
    values = sorted({column[row] for row in rows} - {""})
    if not values:
        raise UserError(f"{path} has no {nouns[0]} for {image}. Fill in its row.")
    if len(values) > 1:
        raise UserError(f"{path} gives {image} several {nouns[1]}: {', '.join(values)}. Keep one.")
    return values[0]


def _parse_label_lines(path: Path, text: str, images: list[str]) -> list[str]:
    labels = [label for line in text.splitlines() if (label := line.strip().strip(",;").strip('"'))]
    if len(labels) != len(images):
        raise UserError(
            f"{path} names none of the images (such as {images[0]}), and has {len(labels):,} lines for "
            f"{len(images):,} images. Write rows of image and class, or exactly one class on each line."
        )
    if images != sorted(images, key=_get_natural_sort_key):
        raise UserError(
            f"{path} has one class on each line, but the order of the images is ambiguous, because "
            "their names sort differently as text and as numbers. Write rows of image and class."
        )
    return labels


def _get_natural_sort_key(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name.lower()))]
