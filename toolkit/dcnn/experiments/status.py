"""The state, progress and latest metric of runs, read without torch."""

import math
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from dcnn.errors import UserError
from dcnn.fileio import is_directory_locked
from dcnn.recipe.trainer import TrainerSettings
from dcnn.run_directory import MetricsRow, RunDirectory
from dcnn.run_status import RunState, RunStatus, read_status

KILLED_MESSAGE = "killed before it could save"
TOP1_COLUMNS = ("val_top1_averaged", "val_top1", "test_top1_averaged", "test_top1")


@dataclass(frozen=True)
class RunSummary:
    """One row of `dcnn status`. The fields are the keys of its JSON output.

    Attributes:
        top1: The latest top-1 accuracy in percent.
        metric: The column of metrics.csv that `top1` comes from.
        limit_val_batches: The number of batches behind `top1`, if that was not the whole split.
        seconds_left: The estimated remaining time of a running run.
        updated_at: When the run last reported, in seconds since the epoch.
    """

    path: str
    state: RunState
    step: int = 0
    total_steps: int | None = None
    top1: float | None = None
    metric: str | None = None
    limit_val_batches: int | None = None
    seconds_left: float | None = None
    slurm_job_id: str | None = None
    host: str | None = None
    error: str | None = None
    updated_at: float | None = None


def summarize_run(path: Path) -> RunSummary:
    """Summarize the run directory `path`. A run that cannot be read is reported as failed."""
    if path.is_file():
        raise UserError(f"{path} is a file. Give a run directory, or a directory that contains runs.")
    try:
        status = read_current_status(RunDirectory(path))
    except (UserError, OSError) as error:
        return RunSummary(str(path), "failed", error=str(error))
    metric = _find_top1_column(status.metrics)
    batch_limit = status.metrics.get("limit_val_batches")
    seconds_left = None
    if status.state == "running" and status.steps_per_second and status.total_steps:
        seconds_left = (status.total_steps - status.step) / status.steps_per_second
    return RunSummary(
        path=str(path),
        state=status.state,
        step=status.step,
        total_steps=status.total_steps,
        top1=status.metrics[metric] if metric else None,
        metric=metric,
        limit_val_batches=int(batch_limit) if metric and batch_limit else None,
        seconds_left=seconds_left,
        slurm_job_id=status.slurm_job_id,
        host=status.host,
        error=status.error,
        updated_at=status.updated_at,
    )


def read_current_status(directory: RunDirectory) -> RunStatus:
    """Return the run's status, corrected by whether a process holds its lock."""
    status = read_status(directory) or _infer_status(directory)
    if status.state == "finished":
        return status
    if is_directory_locked(directory.path):
        return status if status.state == "running" else replace(status, state="running", error=None)
    if status.state != "running":
        return status
    # The run may have ended normally between the first read and the test of the lock.
    latest = read_status(directory) or status
    return replace(status, state="failed", error=KILLED_MESSAGE) if latest == status else latest


def _find_top1_column(row: MetricsRow) -> str | None:
    return next((column for column in TOP1_COLUMNS if math.isfinite(row.get(column, math.nan))), None)


def _infer_status(directory: RunDirectory) -> RunStatus:
    """Derive the status of a run of version 0.1, which has no status.json, from its recipe and metrics."""
    rows = directory.read_metrics()
    if not rows or not directory.recipe_file.is_file():
        return RunStatus("stopped", updated_at=directory.path.stat().st_mtime)
    # Parsing the YAML of 1,000 runs would take seconds. `fit` wrote the file, so its layout is known.
    recipe_text = directory.recipe_file.read_text(encoding="utf-8")
    matches = re.findall(r"^  (max_epochs|max_steps|limit_val_batches): (\d+)$", recipe_text, re.MULTILINE)
    settings = {key: int(value) for key, value in matches}
    step, steps_per_epoch = int(rows[-1]["step"]), round(rows[0]["step"] / rows[0]["epoch"])
    total_steps = _count_total_steps(settings.get("max_epochs"), settings.get("max_steps"), steps_per_epoch)
    evaluated_rows = [row for row in rows if _find_top1_column(row)]
    is_evaluated = evaluated_rows[-1] is rows[-1] if evaluated_rows else "\n  holdout: 0.0\n" in recipe_text
    return RunStatus(
        "finished" if step == total_steps and is_evaluated else "stopped",
        step,
        total_steps,
        (evaluated_rows or rows)[-1] | {"limit_val_batches": settings.get("limit_val_batches", 0)},
        updated_at=directory.metrics_file.stat().st_mtime,
    )


@cache
def _count_total_steps(max_epochs: int | None, max_steps: int | None, steps_per_epoch: int) -> int:
    return TrainerSettings(max_epochs=max_epochs, max_steps=max_steps).compute_total_steps(steps_per_epoch)
