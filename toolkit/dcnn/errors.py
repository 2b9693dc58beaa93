"""Errors in the user's input, which the command line prints without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """An error whose message names the cause and the fix in one or two lines.

    A message names parameters, never command-line flags. It writes them in backticks, as `out` or
    `split=val`, and the command line prints those as `--out` and `--split val`.
    """


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the choice that is closest to `word`, or "" if none is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[matches[0]]}?" if matches else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, or raise a UserError that names the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"This needs {module}, which cannot be imported ({error}).\n"
            f'In the dcnn checkout, run: pip install ".[{extra}]"'
        ) from error
