"""Parse a table of image names and classes.

The separator and the image column are found by content, so the column order and a title do not matter.
The label column is found by its header.
"""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from dcnn.data.readers.image_folder import format_names, is_image
from dcnn.data.readers.split_directories import SPLIT_WORDS
from dcnn.data.readers.text_files import (
    INTEGER_PATTERN,
    LABEL_HEADERS,
    match_class_spelling,
    normalize_header,
)
from dcnn.errors import UserError

_SEPARATORS = ",;\t| "
_SEPARATOR_SEARCH_CHARACTERS = 100_000
_KAGGLE_BOXES = re.compile(r"(n\d{8})( \d+){4}.*")
_IMAGE_HEADER = re.compile(r"(image|img|file|photo|picture)?(id|name|path|file|filename)?")
_SPLIT_HEADERS = {"split", "subset", "partition", "isvalid", "isval"}
# These may also name something else, such as the collection that an image comes from.
_AMBIGUOUS_SPLIT_HEADERS = {"set", "dataset", "usage", "phase", "mode"}
_SPLIT_BY_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}

Row = list[str]


@dataclass
class LabelTable:
    """The columns of the data rows. `splits` holds train, val or test, if the table has such a column."""

    image_names: list[str]
    labels: list[str]
    splits: list[str] | None = None


def split_image_path(name: str) -> list[str]:
    """Return the components of a path as a table may spell it: in any case, and with or without a suffix."""
    *directories, file_name = name.lower().replace("\\", "/").split("/")
    stem = file_name.rpartition(".")[0] if is_image(file_name) else file_name
    return [*(directory for directory in directories if directory not in ("", ".")), stem]


def parse_label_table(path: Path, text: str, stems: set[str], classes: Collection[str]) -> LabelTable | None:
    """Parse `text`, or return None if no column names an image with one of the `stems`.

    `classes`, which may be empty, are the class names to expect.
    """
    separator = _find_separator(text[:_SEPARATOR_SEARCH_CHARACTERS], stems) or _find_separator(text, stems)
    if separator is None:
        return None
    try:
        rows = _parse_rows(text, separator)
    except csv.Error as error:
        raise UserError(f"Cannot parse {path}: {error}. Check its quotes.") from error
    image_cells = _find_image_cells(rows, stems)
    first_image_row = next(index for index, row in enumerate(rows) if _find_image_cells([row], stems))
    header_index = _find_header(rows[:first_image_row], len(rows[first_image_row]))
    header = [] if header_index is None else rows[header_index]
    image_column = _find_image_column(path, rows, image_cells, header)

    # A title or a footnote has a single cell, or precedes the header.
    start = first_image_row if header_index is None else header_index + 1
    rows = [
        row
        for index, row in enumerate(rows)
        if (name := _get_cell(row, image_column)) and row != header
        if is_image(name)
        or split_image_path(name)[-1] in stems
        or (index >= start and sum(map(bool, row)) > 1)
    ]
    if separator == " " and image_column == 0 and len(header) <= 2:  # a class name may contain spaces
        names = match_class_spelling([" ".join(row[1:]).strip() for row in rows], classes)
        rows = [[row[0], name] if name in classes else row for row, name in zip(rows, names, strict=True)]
    columns = {column: [_get_cell(row, column) for row in rows] for column in range(max(map(len, rows)))}
    image_names = columns.pop(image_column)
    splits = _pop_split_column(path, columns, header)
    columns = {
        column: match_class_spelling([_KAGGLE_BOXES.sub(r"\1", cell) for cell in cells], classes)
        for column, cells in columns.items()
    }
    return LabelTable(image_names, _choose_labels(path, columns, header, classes), splits)


def _parse_rows(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in reader]


def _get_cell(row: Row, column: int) -> str:
    return row[column] if column < len(row) else ""


def _find_image_cells(rows: list[Row], stems: set[str]) -> dict[int, set[str]]:
    """Return, for each column, the cells that name an image."""
    cells = defaultdict(set)
    for row in rows:
        for column, cell in enumerate(row if len(row) > 1 else []):
            if split_image_path(cell)[-1] in stems:
                cells[column].add(cell)
    return cells


def _find_separator(text: str, stems: set[str]) -> str | None:
    """Return the separator under which one column names the most images."""
    match_counts = {}
    for separator in _SEPARATORS:
        try:
            rows = _parse_rows(text, separator)
        except csv.Error:
            continue
        match_counts[separator] = max(map(len, _find_image_cells(rows, stems).values()), default=0)
    return max(match_counts, key=match_counts.__getitem__) if any(match_counts.values()) else None


def _is_image_header(cell: str) -> bool:
    return bool(cell) and _IMAGE_HEADER.fullmatch(normalize_header(cell)) is not None


def _find_header(rows: list[Row], column_count: int) -> int | None:
    """Return the index of the header among the rows that precede the first named image."""
    candidates = [
        index for index, row in enumerate(rows) if sum(map(bool, row)) > 1 and not any(map(is_image, row))
    ]
    for index in reversed(candidates):
        row = rows[index]
        is_title = len(row) > column_count and all(row)  # a sentence that contains the separator
        if not is_title and any(
            normalize_header(cell) in LABEL_HEADERS or _is_image_header(cell) for cell in row
        ):
            return index
    return next((index for index in reversed(candidates) if len(rows[index]) == column_count), None)


def _find_image_column(path: Path, rows: list[Row], image_cells: dict[int, set[str]], header: Row) -> int:
    # If the images are called 1.jpg, 2.jpg and so on, row numbers match too, but they have no suffix.
    scores = {
        column: (sum(map(is_image, cells)), _is_image_header(_get_cell(header, column)), len(cells))
        for column, cells in image_cells.items()
    }
    best_column, *tied_columns = (column for column in scores if scores[column] == max(scores.values()))
    if any(
        split_image_path(_get_cell(row, best_column))[-1] != split_image_path(_get_cell(row, other))[-1]
        for other in tied_columns
        for row in rows
        if _get_cell(row, best_column) in image_cells[best_column]
    ):
        raise UserError(f"Cannot tell which column of {path} names the images. Give it the header 'image'.")
    return best_column


def _pop_split_column(path: Path, columns: dict[int, list[str]], header: Row) -> list[str] | None:
    for column, cells in columns.items():
        name = normalize_header(_get_cell(header, column))
        split_by_value = _SPLIT_BY_IS_VALID if name.startswith("is") else SPLIT_WORDS
        if name in _SPLIT_HEADERS | _AMBIGUOUS_SPLIT_HEADERS:
            unknown_values = [cell for cell in cells if cell.lower() not in split_by_value]
            if not unknown_values:
                return [split_by_value[cell.lower()] for cell in columns.pop(column)]
            if name in _SPLIT_HEADERS or len(unknown_values) < len(cells):
                raise UserError(
                    f"The column '{header[column]}' of {path} holds '{unknown_values[0]}', but must "
                    "hold one of "
                    f"{', '.join(split_by_value)}. Correct it, or remove the column."
                )
    return None


def _choose_labels(
    path: Path, columns: dict[int, list[str]], header: Row, classes: Collection[str]
) -> list[str]:
    label_columns = [
        column for column in columns if normalize_header(_get_cell(header, column)) in LABEL_HEADERS
    ]
    # pandas writes its row numbers under an empty header.
    columns = {
        column: cells
        for column, cells in columns.items()
        if column in label_columns
        or (any(cells) and not (header and not _get_cell(header, column) and _is_numeric(cells)))
    }
    class_columns = [column for column, cells in columns.items() if any(cell in classes for cell in cells)]
    text_columns = [column for column, cells in columns.items() if not _is_numeric(cells)]
    if label_columns and all(
        _is_same_partition(columns[label_columns[0]], columns[column]) for column in label_columns
    ):
        # Beside class numbers, a column may hold the same classes by name.
        equivalent_columns = [
            column
            for column in class_columns
            if _is_same_partition(columns[label_columns[0]], columns[column])
        ]
        candidates = (
            [column for column in label_columns if column in class_columns]
            or equivalent_columns
            or [column for column in label_columns if column in text_columns][:1]
            or label_columns[:1]
        )
    else:
        candidates = label_columns or (
            list(columns) if header else class_columns or text_columns or list(columns)
        )
    # The only column left in a wider table may be a measurement, such as the width.
    is_guess = not label_columns and sum(map(bool, header)) > 2 and set(candidates).isdisjoint(class_columns)
    if is_guess or len({tuple(columns[column]) for column in candidates}) != 1:
        names = format_names(f"'{_get_cell(header, column) or column + 1}'" for column in candidates)
        raise UserError(
            f"Cannot tell which column of {path} holds the classes ({names or 'all are empty'}). "
            "Give one column, and no other, the header 'label'."
        )
    return columns[candidates[0]]


def _is_numeric(cells: list[str]) -> bool:
    return all(INTEGER_PATTERN.fullmatch(cell) for cell in cells if cell)


def _is_same_partition(first: list[str], second: list[str]) -> bool:
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))
