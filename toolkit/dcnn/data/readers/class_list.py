"""A file of class names, which selects a subset of the classes and fixes their order."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from dcnn.data.dataset import Split
from dcnn.data.readers.text_files import LABEL_HEADERS, match_class_spelling, normalize_header, read_text
from dcnn.errors import UserError, format_suggestion

# As in ImageNet's LOC_synset_mapping.txt: "n01440764 tench, Tinca tinca".
_SYNSET_WITH_DESCRIPTION = re.compile(r"(n\d{8})\W.*")


def read_class_names(path: Path) -> list[str]:
    """Return the name on each line, without quotes, a spreadsheet's empty cells or a synset's description."""
    names = [name for line in read_text(path).splitlines() if (name := line.strip().strip(",;").strip())]
    names = [name[1:-1].replace('""', '"') if name[0] == name[-1] == '"' else name for name in names]
    if not names:
        raise UserError(f"{path} lists no class. Write one class name per line.")
    return [match[1] if (match := _SYNSET_WITH_DESCRIPTION.fullmatch(name)) else name for name in names]


def select_classes(split: Split, path: Path, require_all: bool) -> Split:
    """Keep the samples of the listed classes, and label them in the list's order.

    With `require_all`, a listed class that has no sample is an error.
    """
    label_by_name = {split.classes[label]: label for label in np.unique(split.labels).tolist()}
    names = match_class_spelling(read_class_names(path), label_by_name)
    if names[0] not in label_by_name and normalize_header(names[0]) in {"name", *LABEL_HEADERS}:
        del names[0]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{path} lists the class {duplicates[0]} more than once. Keep one line.")
    classes = [name for name in names if name in label_by_name]
    if not classes or (require_all and classes != names):
        unknown_name = next((name for name in names if name not in label_by_name), "")
        raise UserError(
            f"{path} lists '{unknown_name}', but the data has no image of such a class. Write one "
            "class name per "
            f"line, and nothing else.{format_suggestion(unknown_name, label_by_name)}"
        )
    new_labels = np.full(len(split.classes), -1)
    new_labels[[label_by_name[name] for name in classes]] = np.arange(len(classes))
    labels = new_labels[split.labels]
    return replace(split, labels=labels, classes=classes).subset(labels >= 0)
