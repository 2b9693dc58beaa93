"""Execution of a queue of commands as child processes, each on the least loaded GPUs."""

import os
import signal
import subprocess
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO

from dcnn.training.preemption.signals import StopReason, block_stop_signals, get_stop_reason

POLL_SECONDS = 0.1
OUTPUT_TAIL_BYTES = 4096
CPU = "cpu"


@dataclass(frozen=True)
class Task:
    """A command that needs `gpu_count` GPUs. With 0, it runs on the CPU."""

    name: str
    command: Sequence[str]
    gpu_count: int
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskStarted:
    task: Task
    devices: Sequence[str]


@dataclass(frozen=True)
class TaskExited:
    """`exit_status` is negative if a signal ended the process. `output` is the end of stdout and stderr."""

    task: Task
    exit_status: int
    output: str


@dataclass
class _Child:
    task: Task
    devices: Sequence[str]
    process: subprocess.Popen[bytes]
    output_file: IO[bytes]


def run_tasks(
    tasks: Sequence[Task], gpus: Sequence[str], tasks_per_device: int
) -> Iterator[TaskStarted | TaskExited]:
    """Run `tasks` in order, with at most `tasks_per_device` on each GPU and on the CPU, and yield events.

    Call it within `catch_stop_signals`. A stop signal is forwarded to the running tasks, and no further
    task starts. `gpus` are entries of CUDA_VISIBLE_DEVICES; no task may need more than there are.
    """
    queue = deque(tasks)
    children: list[_Child] = []
    forwarded_reason = StopReason.NONE
    try:
        while children or (queue and not get_stop_reason()):
            if (reason := get_stop_reason()) > forwarded_reason:
                # Never SIGINT: the terminal sends it to the children too, and a second one skips the save.
                for child in children:
                    child.process.send_signal(
                        signal.SIGUSR1 if reason is StopReason.TIME_LIMIT else signal.SIGTERM
                    )
                forwarded_reason = reason
            if (
                queue
                and not reason
                and (devices := _select_devices(queue[0], gpus, children, tasks_per_device))
            ):
                children.append(_start_child(queue.popleft(), devices))
                yield TaskStarted(children[-1].task, devices)
            elif exited := next((child for child in children if child.process.poll() is not None), None):
                children.remove(exited)
                yield TaskExited(exited.task, exited.process.returncode, _read_tail(exited.output_file))
            else:
                time.sleep(POLL_SECONDS)
    finally:
        for child in children:
            child.process.terminate()
            child.output_file.close()


def _select_devices(
    task: Task, gpus: Sequence[str], children: Sequence[_Child], tasks_per_device: int
) -> list[str]:
    """Return the least loaded devices for `task`, or an empty list if it has to wait."""
    task_counts = Counter(device for child in children for device in child.devices)
    devices = sorted(gpus, key=lambda gpu: task_counts[gpu])[: task.gpu_count] if task.gpu_count else [CPU]
    return devices if all(task_counts[device] < tasks_per_device for device in devices) else []


def _start_child(task: Task, devices: Sequence[str]) -> _Child:
    environment = {**os.environ, **task.environment}
    if task.gpu_count:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    # A file, because a pipe that nobody reads would block the child.
    output_file = tempfile.TemporaryFile()  # noqa: SIM115 - it stays open for as long as the child runs.
    with block_stop_signals():
        process = subprocess.Popen(
            task.command, env=environment, stdin=subprocess.DEVNULL, stdout=output_file, stderr=output_file
        )
    return _Child(task, devices, process, output_file)


def _read_tail(file: IO[bytes]) -> str:
    with file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - OUTPUT_TAIL_BYTES))
        return file.read().decode(errors="replace")
