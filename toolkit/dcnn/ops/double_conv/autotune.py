"""The record of which GPU algorithm each layer shape uses.

The first call of a shape on a GPU validates and times the candidates (`cuda/selection.py`). Timing is noisy
and the algorithms round differently, so a run stores its choices, which every rank and every resume adopts.
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class AutotuneState:
    choices: dict[str, str] = field(default_factory=dict)  # From passes and sizes to algorithm names.
    is_enabled: bool = True  # If false, a shape without a choice gets the default algorithm.
    seconds_spent: float = 0.0
    resolved: dict[Hashable, Any] = field(default_factory=dict)  # Spares each call the formatting of a key.

    def adopt(self, choices: Mapping[str, str]) -> None:
        self.choices.update(choices)
        self.resolved.clear()


# Not a context variable: autograd runs the backward pass on threads of its own.
_state = AutotuneState()


def get_state() -> AutotuneState:
    return _state


def get_choices() -> dict[str, str]:
    """Return the choices that were adopted or made so far, as plain types for a checkpoint."""
    return dict(_state.choices)


@contextmanager
def use_choices(choices: Mapping[str, str]) -> Iterator[None]:
    """Start from the recorded `choices` with tuning enabled, and restore the previous state on exit."""
    global _state
    previous_state, _state = _state, AutotuneState(dict(choices))
    try:
        yield
    finally:
        _state = previous_state


@contextmanager
def disable_tuning() -> Iterator[None]:
    """Give shapes that have no choice yet the default algorithm, without timing anything."""
    state = _state
    was_enabled, state.is_enabled = state.is_enabled, False
    try:
        yield
    finally:
        state.is_enabled = was_enabled
