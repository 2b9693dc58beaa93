import signal
import sys
from collections import Counter

from dcnn.experiments.scheduler import Task, TaskExited, TaskStarted, run_tasks
from dcnn.training.preemption.signals import catch_stop_signals


def create_task(name, script, gpu_count=1):
    return Task(name, ["sh", "-c", script], gpu_count)


def test_run_tasks_fills_each_gpu_up_to_the_limit_and_survives_failures():
    gpu_counts = [1, 1, 1, 1, 2, 1, 2, 1]
    tasks = [
        create_task(str(i), f"echo $CUDA_VISIBLE_DEVICES; exit {i}", gpu_count)
        for i, gpu_count in enumerate(gpu_counts)
    ]
    load, peak_load, devices_by_task, exit_statuses = Counter(), Counter(), {}, {}
    for event in run_tasks(tasks, ["3", "GPU-a"], tasks_per_device=2):
        name = event.task.name
        if isinstance(event, TaskStarted):
            devices_by_task[name] = event.devices
            load.update(event.devices)
            peak_load |= load
        else:
            load.subtract(devices_by_task[name])
            assert event.output.strip().split(",") == devices_by_task[name]
            exit_statuses[name] = event.exit_status
    assert peak_load == {"3": 2, "GPU-a": 2}
    assert [devices_by_task[name] for name in "01"] == [["3"], ["GPU-a"]]
    assert [len(set(task_devices)) for task_devices in devices_by_task.values()] == gpu_counts
    assert exit_statuses == {str(i): i for i in range(len(tasks))}


def test_run_tasks_forwards_an_interrupt_as_sigterm_and_starts_no_further_task():
    # Like `dcnn fit`, the child starts with the stop signals blocked and has to collect them itself.
    command = [
        sys.executable,
        "-S",
        "-c",
        "from signal import *; raise SystemExit(int(sigwait([SIGINT, SIGTERM])))",
    ]
    events = []
    with catch_stop_signals():
        for event in run_tasks([Task(name, command, 0) for name in "abc"], [], tasks_per_device=2):
            events.append(event)
            if len(events) == 2:
                signal.raise_signal(signal.SIGINT)
    exit_statuses = {event.task.name: event.exit_status for event in events if isinstance(event, TaskExited)}
    assert exit_statuses == {"a": signal.SIGTERM, "b": signal.SIGTERM}
