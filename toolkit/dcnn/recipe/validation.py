"""Checks that the sections of a recipe share."""

from math import inf
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from dcnn.errors import UserError, format_suggestion


def get_literals(hint: Any) -> tuple[str, ...]:
    """Return the values of every Literal in the type `hint`."""
    if get_origin(hint) is Literal:
        return get_args(hint)
    return tuple(literal for part in get_args(hint) for literal in get_literals(part))


def get_choices(hint: Any) -> tuple[str, ...]:
    """Return the values of a Literal, optional or in a list too, or () if `hint` allows other types."""
    if get_origin(hint) in (Union, UnionType):
        parts = [part for part in get_args(hint) if part is not type(None)]
        if not all(map(get_choices, parts)):
            return ()
    return get_literals(hint)


def check_choice(key: str, value: Any, choices: tuple[str, ...]) -> None:
    """Raise a UserError unless `value`, or each of its items, is None or in `choices`, if there are any."""
    for item in value if isinstance(value, list) else [value]:
        if choices and item is not None and item not in choices:
            suggestion = format_suggestion(str(item), choices)
            raise UserError(f"{key} is {item}, but must be one of {', '.join(choices)}.{suggestion}")


def check_choices(section: str, settings: object) -> None:
    """Raise a UserError unless every Literal field of `settings` holds one of its values."""
    for key, hint in get_type_hints(type(settings)).items():
        check_choice(f"{section}.{key}", getattr(settings, key), get_choices(hint))


def check_ranges(section: str, settings: object, **ranges: tuple[float, float]) -> None:
    """Raise a UserError unless every named field of `settings` is None or lies in its closed range."""
    for key, (low, high) in ranges.items():
        value = getattr(settings, key)
        if value is not None and not low <= value <= high:
            bounds = f"at least {low}" if high == inf else f"between {low} and {high}"
            raise UserError(f"{section}.{key} is {value}, but must be {bounds}.")
