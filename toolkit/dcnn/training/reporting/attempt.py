"""The files by which a run explains itself: status.json, train.log and attempts.jsonl."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from dcnn.distributed import get_slurm_job_id
from dcnn.errors import UserError
from dcnn.fileio import atomic_write
from dcnn.run_directory import MetricsRow, RunDirectory
from dcnn.run_status import RunStatus, read_status, write_status
from dcnn.training.job import is_evaluated
from dcnn.training.reporting.log_file import (
    append_error_to_log,
    append_to_log,
    capture_log,
    format_current_time,
)

STATUS_INTERVAL_SECONDS = 10


class AttemptRecorder:
    """Keeps status.json and this attempt's line of attempts.jsonl up to date.

    Args:
        directory: The run directory, whose lock this process holds, or None on ranks other than 0.
        status: The state of the run when the attempt starts.
        provenance: The first entries of the attempt's line.
    """

    def __init__(self, directory: RunDirectory | None, status: RunStatus, provenance: dict[str, Any]) -> None:
        self._directory = directory
        self._status = replace(status, slurm_job_id=get_slurm_job_id(), host=socket.gethostname())
        self._record = {"started_at": format_current_time(), "first_step": status.step, **provenance}
        self._earlier_lines = _read_attempt_lines(directory) if directory else []
        self._last_write_time = time.monotonic()

    @contextmanager
    def record(self, show_progress: bool) -> Iterator[None]:
        """Copy the log to train.log, and record an exception as the end of the attempt.

        An error before recipe.yaml is written leaves no file in a directory that was not a run yet.
        """
        directory = self._directory
        assert directory is not None, "only rank 0 records"
        was_run = directory.is_run()
        try:
            write_status(directory, self._status)
            self.update_record()
            with capture_log(directory, show_progress):
                yield
        except BaseException as error:
            if isinstance(error, Exception):
                append_error_to_log(directory, error)
                self.finish(state="failed", error=_summarize_error(error))
            else:
                self.finish(state="stopped")
            raise
        finally:
            if not was_run and not directory.recipe_file.exists():
                for path in (directory.log_file, directory.attempts_file, directory.status_file):
                    path.unlink(missing_ok=True)

    def update_record(self, **entries: Any) -> None:
        """Add JSON values to the attempt's line."""
        self._record |= entries
        if self._directory:
            _write_attempt_lines(self._directory, [*self._earlier_lines, json.dumps(self._record)])

    def update_status(self, *, force: bool = False, **changes: Any) -> None:
        """Set fields of RunStatus. Without `force`, write at most once per STATUS_INTERVAL_SECONDS."""
        self._status = replace(self._status, **changes, updated_at=time.time())
        if self._directory and (force or time.monotonic() - self._last_write_time > STATUS_INTERVAL_SECONDS):
            # Only rank 0 would raise. A full disk is reported by the next checkpoint, on every rank.
            with suppress(UserError):
                write_status(self._directory, self._status)
            self._last_write_time = time.monotonic()

    def finish(self, **changes: Any) -> None:
        """Record how the attempt ended, given the final fields of RunStatus."""
        self.update_status(force=True, **changes)
        status = self._status
        if self._directory and status.state != "failed":  # an error is the last line itself
            append_to_log(self._directory, f"The run is {status.state} at step {status.step:,}.")
        self.update_record(
            ended_at=format_current_time(), last_step=status.step, state=status.state, error=status.error
        )


def get_status_metrics(rows: list[MetricsRow]) -> MetricsRow:
    """Return the newest row with evaluation metrics, or else the newest row."""
    candidates = [row for row in rows if is_evaluated(row)] or rows
    return dict(candidates[-1]) if candidates else {}


def record_rank_failure(directory: RunDirectory, error: Exception, start_time: float) -> None:
    """Record the error that ended the local ranks of `start_time`, if rank 0 was killed before it could."""
    if not directory.is_run():
        return
    with suppress(UserError), directory.lock():
        if (
            (status := read_status(directory))
            and status.state == "running"
            and status.updated_at > start_time
        ):
            append_error_to_log(directory, error)
            write_status(directory, replace(status, state="failed", error=_summarize_error(error)))


def _summarize_error(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return first_line if isinstance(error, UserError) else f"{type(error).__name__}: {first_line}"


def _read_attempt_lines(directory: RunDirectory) -> list[str]:
    try:
        return directory.attempts_file.read_text(encoding="utf-8", errors="replace").splitlines()
    except FileNotFoundError:
        return []


def _write_attempt_lines(directory: RunDirectory, lines: list[str]) -> None:
    with suppress(UserError), atomic_write(directory.attempts_file) as temporary_path:
        temporary_path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
