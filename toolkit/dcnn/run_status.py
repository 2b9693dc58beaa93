"""status.json: the state of a run, for readers that cannot afford to import torch or open a checkpoint."""

import json
import time
from dataclasses import asdict, dataclass, field, fields
from typing import Literal

from dcnn.errors import UserError
from dcnn.fileio import atomic_write
from dcnn.run_directory import STATUS_GENERATOR, MetricsRow, RunDirectory

RunState = Literal["running", "stopped", "failed", "finished"]


@dataclass(frozen=True)
class RunStatus:
    """What the latest attempt at a run last reported.

    Attributes:
        state: "stopped" is a signal after which the run saved; "failed" is an error.
        step: Completed optimizer steps.
        total_steps: The length of the run, or None until its data is open.
        metrics: The newest row of metrics.csv that has evaluation metrics, or else the newest row.
        steps_per_second: The wall-clock rate of the attempt, validation included.
        parameter_count: The size of the network.
        slurm_job_id: Such as "123", or "123_4" for a task of an array.
        host: The host name of rank 0.
        error: The message of a failed attempt.
        stopped_early: Whether a callback finished the run before `total_steps`.
        updated_at: Seconds since the epoch.
    """

    state: RunState
    step: int = 0
    total_steps: int | None = None
    metrics: MetricsRow = field(default_factory=dict)
    steps_per_second: float | None = None
    parameter_count: int | None = None
    slurm_job_id: str | None = None
    host: str | None = None
    error: str | None = None
    stopped_early: bool = False
    updated_at: float = field(default_factory=time.time)


def write_status(directory: RunDirectory, status: RunStatus) -> None:
    """Replace status.json atomically. The caller must hold the directory's lock."""
    with atomic_write(directory.status_file) as temporary_path:
        temporary_path.write_text(
            json.dumps({"generator": STATUS_GENERATOR, **asdict(status)}, indent=2) + "\n"
        )


def read_status(directory: RunDirectory) -> RunStatus | None:
    """Return status.json as it was written, or None if there is none.

    A killed attempt leaves the state "running" behind; only the directory's lock tells the two apart.
    """
    try:
        content = json.loads(directory.status_file.read_bytes())
        return RunStatus(
            **{
                status_field.name: content[status_field.name]
                for status_field in fields(RunStatus)
                if status_field.name in content
            }
        )
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{directory.status_file} is not as `dcnn fit` wrote it ({error}). Remove it."
        ) from error
