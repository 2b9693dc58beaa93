"""Validation and execution of the runs of a sweep."""

import logging
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from dcnn.distributed import DistributedContext, get_cores_per_rank, get_global_rank, get_slurm_job_id
from dcnn.errors import UserError
from dcnn.experiments.grid import SweepRun
from dcnn.experiments.scheduler import CPU, Task, TaskExited, TaskStarted, run_tasks
from dcnn.experiments.status import RunSummary, read_current_status, summarize_run
from dcnn.run_directory import RunDirectory
from dcnn.run_status import RunStatus, read_status, write_status
from dcnn.training.distributed.environment import count_gpus
from dcnn.training.preemption.signals import catch_stop_signals, get_stop_reason
from dcnn.training.preflight import validate_run

logger = logging.getLogger(__name__)

FIT_COMMAND = (sys.executable, "-m", "dcnn_launcher", "fit")


def run_sweep(runs: Sequence[SweepRun], runs_per_gpu: int = 1) -> list[RunSummary]:
    """Validate all runs, then train each unfinished one in a process of its own.

    A failed run stops no other. A stop signal makes the running ones save and exit, and starts no more.

    Args:
        runs: The runs, in the order in which they start.
        runs_per_gpu: The number of concurrent runs on each GPU or, without GPUs, on the machine.
    """
    if runs_per_gpu < 1:
        raise UserError(f"`runs_per_gpu` must be at least 1; got {runs_per_gpu}.")
    if (launcher := DistributedContext.from_environment().launcher) is not None:
        raise UserError(f"{launcher} started several ranks, which can share only one run. Give an `index`.")
    errors: dict[str, str] = {}
    with catch_stop_signals():
        validate_sweep(runs)
        pending_runs = {run.directory.name: run for run in runs if _is_pending(run)}
        gpus = _list_gpus(max((count_gpus(run.recipe.trainer) for run in pending_runs.values()), default=0))
        tasks = _create_tasks(list(pending_runs.values()), len(gpus), runs_per_gpu)
        logger.info(f"Training {len(tasks):,} of {len(runs):,} runs. `dcnn status` shows their progress.")
        for event in run_tasks(tasks, gpus, runs_per_gpu):
            if isinstance(event, TaskStarted):
                devices = "the CPU" if event.devices == [CPU] else f"GPU {','.join(event.devices)}"
                logger.info(f"{event.task.name} started on {devices}.")
            elif (error := _handle_exit(pending_runs[event.task.name], event)) is not None:
                errors[event.task.name] = error
    return [_summarize_sweep_run(run, errors.get(run.directory.name)) for run in runs]


@contextmanager
def record_startup_failure(run: SweepRun) -> Iterator[None]:
    """Show an error of the block in `dcnn status`, even if `run` failed before it created its directory."""
    try:
        yield
    except Exception as error:
        if get_global_rank() == 0:
            _record_failure(run, str(error))
        raise


def validate_sweep(runs: Sequence[SweepRun]) -> None:
    """Check the data and the model of each combination, and that each existing run has the same settings."""
    validated_names = set()
    for run in runs:
        if get_stop_reason():
            return
        if run.combination.name in validated_names and not run.directory.exists():
            continue
        try:
            validate_run(run.recipe, run.directory)
        except UserError as error:
            raise UserError(f"{run.directory.name}: {error}") from error
        validated_names.add(run.combination.name)


def _is_pending(run: SweepRun) -> bool:
    directory = RunDirectory(run.directory)
    return not directory.is_run() or read_current_status(directory).state in ("stopped", "failed")


def _list_gpus(gpu_count: int) -> list[str]:
    """Return the first `gpu_count` visible GPUs as entries of CUDA_VISIBLE_DEVICES."""
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [entry.strip() for entry in visible_devices.split(",")][:gpu_count]
    return [str(index) for index in range(gpu_count)]


def _create_tasks(runs: Sequence[SweepRun], gpu_count: int, runs_per_gpu: int) -> list[Task]:
    gpu_counts = [_count_required_gpus(run, gpu_count) for run in runs]
    concurrent_rank_count = min(sum(max(count, 1) for count in gpu_counts), max(gpu_count, 1) * runs_per_gpu)
    thread_count = str(get_cores_per_rank(max(concurrent_rank_count, 1)))
    tasks = []
    for run, required_gpu_count in zip(runs, gpu_counts, strict=True):
        options = run.fit_options
        environment = {}
        # On its own, each run would start a thread for every core.
        if concurrent_rank_count > 1:
            environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", thread_count)
            if run.recipe.data.workers is None:
                options["data.workers"] = thread_count
        command = [*FIT_COMMAND, run.combination.source, *_format_options(options)]
        tasks.append(Task(run.directory.name, command, required_gpu_count, environment))
    return tasks


def _format_options(options: Mapping[str, object]) -> list[str]:
    """Format as command-line options. A list, such as that of imports, repeats its option."""
    items_by_key = {key: value if isinstance(value, list) else [value] for key, value in options.items()}
    return [f"--{key}={item}" for key, items in items_by_key.items() for item in items]


def _count_required_gpus(run: SweepRun, gpu_count: int) -> int:
    settings = run.recipe.trainer
    if not gpu_count or settings.accelerator == "cpu":
        return 0
    required_count = 1 if settings.devices == "auto" else settings.devices
    if required_count > gpu_count:
        raise UserError(
            f"{run.directory.name}: trainer.devices is {required_count}, but there are {gpu_count} GPUs."
        )
    return required_count


def _handle_exit(run: SweepRun, event: TaskExited) -> str | None:
    """Log how `run` ended, and return its error message if it failed."""
    name = event.task.name
    if event.exit_status == 0:
        summary = summarize_run(run.directory)
        is_partial = summary.limit_val_batches is not None
        metric_suffix = f": {summary.metric} {summary.top1:.2f}%" if summary.metric and not is_partial else ""
        logger.info(f"{name} finished{metric_suffix}.")
    elif event.exit_status == os.EX_TEMPFAIL or (event.exit_status < 0 and get_stop_reason()):
        logger.info(f"{name} stopped.")
    else:
        message = _extract_error_message(event)
        logger.error(f"{name} failed: {message}")
        _record_failure(run, message)
        return message
    return None


def _summarize_sweep_run(run: SweepRun, error: str | None) -> RunSummary:
    summary = (
        summarize_run(run.directory) if run.directory.exists() else RunSummary(str(run.directory), "stopped")
    )
    # A process that fails before it takes the lock leaves the status of the previous attempt.
    return (
        replace(summary, state="failed", error=error)
        if error is not None and summary.state == "stopped"
        else summary
    )


def _extract_error_message(event: TaskExited) -> str:
    if event.exit_status < 0:
        return f"killed by signal {-event.exit_status} ({signal.strsignal(-event.exit_status)})"
    _, separator, message = f"\n{event.output}".rpartition("\ndcnn: ")
    return (message if separator else event.output.strip().rpartition("\n")[2]).strip()


def _record_failure(run: SweepRun, message: str) -> None:
    """Write the failed state for a run that could not, because it never started or was killed."""
    directory = RunDirectory(run.directory)
    # The lock is refused if another job has the run, or if the directory holds someone else's files.
    with suppress(UserError), directory.lock():
        status = read_status(directory) or RunStatus("stopped")
        if status.state == "running" or not directory.list_checkpoints():
            write_status(
                directory, replace(status, state="failed", error=message, slurm_job_id=get_slurm_job_id())
            )
