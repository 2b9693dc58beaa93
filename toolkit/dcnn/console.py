"""Text on the terminal: the handler for the package's log, and escaping of control characters."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# C0 and C1 controls, line separators, bidirectional overrides, and the surrogates of undecodable file names.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace control characters by their Python escapes, so that a file name cannot drive the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def print_to_stderr(message: str) -> None:
    """Print `message` with its line breaks kept and all other control characters escaped."""
    lines = map(escape_control_characters, message.split("\n"))
    # One write, so that the lines of several ranks do not interleave.
    print("\n".join(lines) + "\n", end="", file=sys.stderr, flush=True)


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because progress bars replace it while they are shown."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print_to_stderr(self.format(record))
        except OSError:  # a closed pipe or a full log disk must not end a run
            self.handleError(record)


@contextmanager
def log_to_stderr(level: int = logging.INFO) -> Iterator[None]:
    """Print the package's log records of `level` and above on stderr, and nowhere else, within the block."""
    logger = logging.getLogger("dcnn")
    previous_handlers, previous_level, previous_propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = previous_handlers, previous_propagate
        logger.setLevel(previous_level)
