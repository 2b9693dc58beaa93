"""The result of comparing the samples on disk with a manifest."""

from dataclasses import dataclass, field, fields

import numpy as np

from dcnn.data.manifest.record import SPLIT_ROLES

NO_MATCH = -1


@dataclass
class DataChanges:
    """The relative names of the samples that differ from a manifest. It is false if there are none."""

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    renamed: list[str] = field(default_factory=list)
    relabeled: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def describe(self) -> str:
        """Summarize, as in "1 image removed (cat/3.jpg); 2 images added (dog/a.jpg, dog/b.jpg)"."""
        parts = []
        for change_field in fields(self):
            if names := getattr(self, change_field.name):
                examples = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
                parts.append(f"{len(names):,} image{'s' * (len(names) > 1)} {change_field.name} ({examples})")
        return "; ".join(parts)


@dataclass
class SampleMatch:
    """Arrays with one value for each sample on disk.

    Args:
        entries: The index of the sample's entry in the source's record, or NO_MATCH.
        roles: That entry's Role, or NO_MATCH.
        is_replaced: It has the entry's name, but other content.
        is_trained: The run or an ancestor was, or may have been, trained on it or on a copy.
        is_held_out: It is one of the run's validation images or a copy, and not trained on.
        is_related: The samples are mostly the run's own, even if moved, packed, re-encoded or edited.
    """

    entries: np.ndarray
    roles: np.ndarray
    is_replaced: np.ndarray
    is_trained: np.ndarray
    is_held_out: np.ndarray
    is_related: bool
    changes: DataChanges

    def is_in(self, split: str) -> np.ndarray:
        """Return the mask of the run's own samples of `split`. Only "train" includes trained-on samples."""
        has_role = self.roles == SPLIT_ROLES[split]
        return has_role if split == "train" else has_role & ~self.is_trained
