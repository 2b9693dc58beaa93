"""train.log, and where a run's log records go besides."""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime

from dcnn.console import escape_control_characters, log_to_stderr
from dcnn.errors import UserError
from dcnn.run_directory import RunDirectory

PROGRESS_LOGGER_NAME = "dcnn.training.reporting.progress"


@contextmanager
def use_default_logging() -> Iterator[None]:
    """Show the package's INFO records, unless the program has set a level on the "dcnn" logger."""
    logger = logging.getLogger("dcnn")
    with ExitStack() as stack:
        level = logger.level or logging.INFO
        if not logger.hasHandlers():
            stack.enter_context(log_to_stderr(level))
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(level)
        yield


@contextmanager
def capture_log(directory: RunDirectory, show_progress: bool) -> Iterator[None]:
    """Append the package's records of INFO and above to train.log, whatever its other handlers get.

    Args:
        show_progress: Whether those handlers get the progress lines.
    """
    logger = logging.getLogger("dcnn")
    previous = logging.Logger(logger.name, logger.level)
    previous.handlers, previous.propagate, previous.parent = logger.handlers, logger.propagate, logger.parent
    logger.handlers, logger.propagate = [_LogFileHandler(directory, previous, show_progress)], False
    logger.setLevel(min(previous.getEffectiveLevel(), logging.INFO))
    try:
        yield
    finally:
        logger.handlers, logger.propagate = previous.handlers, previous.propagate
        logger.setLevel(previous.level)


class _LogFileHandler(logging.Handler):
    """Writes a record to train.log, and passes it on to the logger's `previous` configuration."""

    def __init__(self, directory: RunDirectory, previous: logging.Logger, show_progress: bool) -> None:
        super().__init__()
        self._directory, self._previous, self._show_progress = directory, previous, show_progress
        self._process_id = os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.INFO and os.getpid() == self._process_id:  # not in a forked worker
            append_to_log(self._directory, self.format(record))
        is_hidden = record.name == PROGRESS_LOGGER_NAME and not self._show_progress
        if self._previous.isEnabledFor(record.levelno) and not is_hidden:
            self._previous.handle(record)


def append_error_to_log(directory: RunDirectory, error: Exception) -> None:
    """Append the message of a UserError, or the traceback of any other exception."""
    text = str(error) if isinstance(error, UserError) else "".join(traceback.format_exception(error))
    append_to_log(directory, text)


def format_current_time() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def append_to_log(directory: RunDirectory, text: str) -> None:
    """Append each line of `text` with a timestamp. A failed write is ignored, so it cannot end a run."""
    timestamp = format_current_time()
    lines = [f"{timestamp} {escape_control_characters(line)}\n" for line in text.rstrip().split("\n")]
    with suppress(OSError), directory.log_file.open("a", encoding="utf-8") as file:
        file.writelines(lines)
