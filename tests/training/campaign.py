"""Fault injection: interrupt runs at random times, and compare each with an uninterrupted run.

python -m tests.training.campaign 100
"""

import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from dcnn.cli.main import main
from dcnn.errors import UserError
from dcnn.training import fit
from dcnn.training.distributed.spawn import RANK_MODULE, start_fork_server
from dcnn.training.preemption import signals
from tests.support.images import write_class_directories
from tests.support.runs import assert_same_run, make_tiny_recipe

CONFIGURATIONS = list(itertools.product((2, 3, 4), ("ddp", "deepspeed_stage_2"), ("directories", "pack")))
FAULTS = ("SIGUSR1", "SIGTERM", "SIGINT", "SIGKILL", "worker SIGKILL")
EXPECTED_ERRORS = {"SIGKILL": "died with status -9", "worker SIGKILL": "worker"}
HANG_TIMEOUT_SECONDS = 300


def preload_rank_modules():
    """Import the slow modules once in the fork server, and not in each rank of each attempt."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    slow_modules = ["deepspeed", "dcnn.data.transforms.region_crop", "dcnn.ops.double_conv.cpu.launch"]
    start_fork_server([RANK_MODULE, *slow_modules])


def run_fault_injection(directory, interruption_count, configurations=CONFIGURATIONS, width=0.5, seed=0):
    """Return the counts of faults and compared runs. Fail on a differing bit, a hang or a leaked worker."""
    preload_rank_modules()
    rng, counts = random.Random(seed), Counter()
    reference_run, interrupted_run = directory / "reference", directory / "interrupted"
    write_class_directories(directory / "directories", classes=3, train=16, val=5)
    assert main(["pack", str(directory / "directories"), str(directory / "pack")]) == 0
    for index, (world_size, strategy, data_format) in enumerate(configurations):
        trainer = {"devices": world_size, "strategy": strategy, "checkpoint_minutes": 0.02}
        overrides = {"trainer": trainer, "data.batch_size": 12, "data.workers": 2, "model.args.width": width}
        recipe = make_tiny_recipe(directory / data_format, overrides)
        start_time = time.monotonic()
        assert fit(recipe, reference_run).finished
        run_seconds = time.monotonic() - start_time
        target_count = interruption_count * (index + 1) / len(configurations)
        while counts["interruptions"] < target_count:
            while counts["interruptions"] < target_count:
                fault = min(rng.sample(FAULTS, len(FAULTS)), key=counts.__getitem__)
                delay_seconds = rng.uniform(0, 0.6 * run_seconds)
                is_first_attempt, start_time = not interrupted_run.exists(), time.monotonic()
                if run_attempt(recipe, interrupted_run, fault, delay_seconds, rng):
                    if is_first_attempt:  # the reference run was slower, because it filled the caches
                        run_seconds = time.monotonic() - start_time
                    break
                counts.update(["interruptions", fault])
            else:
                assert run_attempt(recipe, interrupted_run, None, None, rng)
            assert_same_run(reference_run, interrupted_run)
            counts["identical runs"] += 1
            shutil.rmtree(interrupted_run)
        shutil.rmtree(reference_run)
        print(world_size, strategy, data_format, dict(counts), flush=True)
    return counts


def run_attempt(recipe, run_directory, fault, delay_seconds, rng):
    """Call fit(), inject `fault` after `delay_seconds`, and return whether the run finished."""
    has_ended, has_hung, workers = threading.Event(), threading.Event(), []

    def inject_fault():
        if fault and not has_ended.wait(delay_seconds):
            while fault == "worker SIGKILL" and not list_loader_workers() and not has_ended.wait(0.02):
                pass
            workers.extend(list_loader_workers())
            send_signal(fault, workers, rng)
        if not has_ended.wait(HANG_TIMEOUT_SECONDS):
            has_hung.set()
            for rank_process in multiprocessing.active_children():
                rank_process.kill()

    with signals.catch_stop_signals():
        injector = threading.Thread(target=inject_fault)
        injector.start()
        try:
            is_finished = fit(recipe, run_directory).finished
        except UserError as error:
            if fault not in EXPECTED_ERRORS or EXPECTED_ERRORS[fault] not in str(error):
                raise
            is_finished = False
        finally:
            has_ended.set()
            injector.join()
    assert not has_hung.is_set(), f"an attempt hung after {fault}"
    assert_processes_exit(workers)
    return is_finished


def send_signal(fault, workers, rng):
    """Signal one process or, like a terminal or Slurm, all of them."""
    signum = signal.Signals[fault.removeprefix("worker ")]
    worker_pids = [worker.pid for worker in workers]
    pids = sorted(process.pid for process in multiprocessing.active_children())
    if fault == "worker SIGKILL":
        pids = worker_pids
    elif signum != signal.SIGKILL:
        pids.append(os.getpid())
    for pid in {*pids, *worker_pids} if rng.random() < 0.25 else rng.sample(pids, min(len(pids), 1)):
        with suppress(ProcessLookupError):
            os.kill(pid, signum)


def list_loader_workers():
    workers = []
    for rank_process in multiprocessing.active_children():
        with suppress(psutil.NoSuchProcess):
            workers += [
                child
                for child in psutil.Process(rank_process.pid).children()
                if child.name() == "dcnn-loader"
            ]
    return workers


def assert_processes_exit(processes):
    deadline = time.monotonic() + HANG_TIMEOUT_SECONDS
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} outlived its rank"
                time.sleep(0.02)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_fault_injection(Path(temporary_directory), int(sys.argv[1]))
