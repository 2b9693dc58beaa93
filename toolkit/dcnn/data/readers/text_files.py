"""What label tables and class lists share: reading the text, and comparing names as people type them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from dcnn.data.readers.image_folder import normalize_name
from dcnn.errors import UserError

MAX_FILE_BYTES = 200_000_000
# In the form of `normalize_header`.
LABEL_HEADERS = {
    *("label", "labels", "labelname", "labelid", "finelabel", "target", "groundtruth", "truelabel", "gt"),
    *(
        "class",
        "classes",
        "classname",
        "classlabel",
        "classid",
        "cls",
        "category",
        "categoryname",
        "categoryid",
    ),
    *("synset", "wnid", "species", "breed", "diagnosis"),
}
INTEGER_PATTERN = re.compile(r"([+-]?\d{1,18})([.,]0*)?")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(
                f"{path} is over {MAX_FILE_BYTES // 10**6} MB, the limit for label and class files."
            )
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
    return normalize_name(text)


def normalize_header(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def normalize_spelling(name: str) -> str:
    """Remove the differences that typing or a spreadsheet cause: letter case, spacing, and "7.0" for "07"."""
    match = INTEGER_PATTERN.fullmatch(name)
    return str(int(match[1])) if match else " ".join(name.casefold().split())


def group_spellings(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in sorted(set(names)):
        groups[normalize_spelling(name)].append(name)
    return groups


def match_class_spelling(labels: list[str], classes: Collection[str]) -> list[str]:
    """Replace each label that is another spelling of exactly one class by that class."""
    groups = group_spellings(classes)
    matches = {label: groups.get(normalize_spelling(label), []) for label in set(labels)}
    return [matches[label][0] if len(matches[label]) == 1 else label for label in labels]
