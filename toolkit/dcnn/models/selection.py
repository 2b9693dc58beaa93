"""Selection of a model's modules and parameters by name or glob pattern."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from dcnn.errors import UserError, format_suggestion

T = TypeVar("T")


def select_modules(model: nn.Module, patterns: str | Sequence[str]) -> set[nn.Module]:
    """Return the modules whose names match a pattern, and their descendants. Each pattern must match."""
    modules = dict(model.named_modules(remove_duplicate=False))
    return {child for module in match_names(modules, patterns, "module") for child in module.modules()}


def match_names(items: Mapping[str, T], patterns: str | Sequence[str], kind: str) -> list[T]:
    """Return the `items` whose names match a pattern, or raise a UserError for a pattern without a match."""
    selected = []
    for pattern in [patterns] if isinstance(patterns, str) else map(str, patterns):
        if not (matches := [item for name, item in items.items() if fnmatchcase(name, pattern)]):
            prefixes = ", ".join(dict.fromkeys(name.partition(".")[0] for name in items if name))
            hint = format_suggestion(pattern, items) or f" Names start with one of: {prefixes}."
            raise UserError(f"{pattern!r} matches no {kind} of the model.{hint}")
        selected += matches
    return selected
