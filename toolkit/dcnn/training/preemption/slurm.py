"""Requeueing of Slurm jobs. Importing this module does not import torch."""

import logging
import os
import subprocess
import time
from pathlib import Path

from dcnn.distributed import get_slurm_job_id
from dcnn.training.preemption.signals import StopReason

logger = logging.getLogger(__name__)

# A busy controller drops requests. The delays stay well below the 30 seconds from SIGTERM to SIGKILL.
RETRY_DELAYS_SECONDS = (0, 1, 2, 4)


def requeue_if_interrupted(reason: StopReason) -> None:
    """Requeue this job if it stopped for its time limit or for preemption. Call it on one rank only.

    Slurm requeues neither a job at its time limit nor one that exits within a partition's GraceTime. A job
    that is no longer RUNNING was cancelled or requeued already, and `scontrol requeue` would revive it.
    """
    job_id = get_slurm_job_id()
    if job_id is None or reason not in (StopReason.TIME_LIMIT, StopReason.TERMINATE):
        return
    for delay in RETRY_DELAYS_SECONDS:
        time.sleep(delay)
        try:
            _requeue_running_job(job_id, reason)
            return
        except subprocess.CalledProcessError as error:
            error_message = error.stderr.strip() or str(error)
        except OSError as error:  # a container has the job's variables, but no Slurm client
            error_message = f"{error.filename}: {error.strerror}"
            break
    if not (request_path := os.environ.get("DCNN_REQUEUE_FILE")):
        logger.warning(
            "Cannot requeue job %s (%s). Submit the same command to continue.", job_id, error_message
        )
    elif reason is StopReason.TIME_LIMIT:  # the batch script detects preemption by itself
        logger.info("Cannot requeue job %s from here (%s), so the batch script will.", job_id, error_message)
        Path(request_path).touch()


def _requeue_running_job(job_id: str, reason: StopReason) -> None:
    fields = _run_slurm_command(
        "squeue", "--noheader", "--jobs", job_id, "--Format", "State,PreemptTime"
    ).split()
    if fields[:1] != ["RUNNING"]:
        return
    is_preempted = fields[-1][0].isdigit()
    if is_preempted or reason is StopReason.TIME_LIMIT:
        cause = "The job is being preempted" if is_preempted else "The time limit is near"
        logger.info("%s, so job %s goes back in the queue.", cause, job_id)
        _run_slurm_command("scontrol", "requeue", job_id)


def _run_slurm_command(*command: str) -> str:
    environment = os.environ | {"SLURM_TIME_FORMAT": "standard"}
    # The user's defaults for squeue, such as SQUEUE_STATES, could hide the job.
    environment = {name: value for name, value in environment.items() if not name.startswith("SQUEUE_")}
    return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
