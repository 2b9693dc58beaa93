"""Terminal output that the commands share: tables on stdout, and progress on stderr."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dcnn.console import escape_control_characters

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LOG_LINES = 30


def escape_csv_cell(cell: str) -> str:
    """Escape control characters, and prefix an apostrophe to what a spreadsheet would read as a formula."""
    cell = escape_control_characters(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def measure_cell_width(cell: str) -> int:
    """Return the number of terminal columns that `cell` occupies once it is escaped."""
    from rich.cells import cell_len

    return cell_len(escape_control_characters(cell))


def print_row(cells: Sequence[str], widths: Sequence[int], align: str) -> None:
    """Print one table row, with each cell padded to its width. `align` has `<` or `>` per column."""
    padded_cells = []
    for cell, width, alignment in zip(cells, widths, align, strict=True):
        text, padding = escape_control_characters(cell), " " * (width - measure_cell_width(cell))
        padded_cells.append(text + padding if alignment == "<" else padding + text)
    print("  ".join(padded_cells).rstrip(" "))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> None:
    """Print columns that never wrap, so that grep and awk can parse them. `align` is as in `print_row`."""
    widths = [max(map(measure_cell_width, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        print_row(row, widths, align)


@contextmanager
def show_image_progress(allow_bar: bool = True) -> Iterator[Callable[..., None]]:
    """Yield a callback `(done_count, total_count, title)` that reports progress on stderr.

    A terminal gets one bar per title, and a log gets a line every SECONDS_BETWEEN_LOG_LINES.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TaskID

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bars = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task_ids: dict[str, TaskID] = {}
    last_log_time = time.monotonic()

    def update_bar(done_count: int, total_count: int, title: str = "Images") -> None:
        if title not in task_ids:
            task_ids[title] = bars.add_task(title, total=total_count)
        bars.update(task_ids[title], completed=done_count)

    def log_progress(done_count: int, total_count: int, title: str = "Images") -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time >= SECONDS_BETWEEN_LOG_LINES:
            last_log_time = time.monotonic()
            logger.info(f"{title}: {done_count:,} of {total_count:,} ({done_count / total_count:.0%})")

    if allow_bar and sys.stderr.isatty():
        with bars:
            yield update_bar
    else:
        yield log_progress
