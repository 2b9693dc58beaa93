"""The scripts in slurm/, unedited, on two nodes."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dcnn.checkpoint import read_checkpoint
from tests.support.images import write_class_directories
from tests.support.runs import assert_same_run

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.timeout(900)]

CONTAINER_TASK_PATH = Path(__file__).with_name("container_task.py")
CPU_OPTIONS = ("--trainer.accelerator=cpu",)
SMALL_OPTIONS = (*CPU_OPTIONS, "--data.image_size=32", "--data.batch_size=8", "--model.args.width=0.125")
PAUSE_OPTIONS = (
    f"--imports={Path(__file__).with_name('pause_callback.py')}",
    "--trainer.callbacks=[{class_path: pause_callback.PauseCallback}]",
)
FFCV_OPTIONS = (
    *SMALL_OPTIONS,
    *PAUSE_OPTIONS,
    "--data.loader=ffcv",
    "--model.args.aux_logits=false",
    "--optim.lr=0.01",
    "--trainer.max_epochs=4",
)


def write_script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture(scope="module")
def without_ffcv(tmp_path_factory):
    """Environment variables under which FFCV cannot be imported."""
    directory = tmp_path_factory.mktemp("without_ffcv")
    (directory / "ffcv.py").write_text("raise ImportError('FFCV is not installed')")
    return {"PYTHONPATH": f"{directory}:{os.environ.get('PYTHONPATH', '')}"}


@pytest.fixture(scope="module")
def pack(cluster, without_ffcv):
    write_class_directories(cluster.working_directory / "images", classes=4, train=20, val=3)
    cluster.wait_for_exit(cluster.submit("pack.sh", "images", "pack", **without_ffcv), "COMPLETED")
    return str(cluster.working_directory / "pack")


@pytest.fixture(scope="module")
def reference_run(cluster, pack):
    log = cluster.wait_for_exit(cluster.submit("imagenet_dcnn.sh", *FFCV_OPTIONS, IMAGENET=pack), "COMPLETED")
    assert "Ranks: 2 on cpu" in log
    assert "arning" not in log
    return cluster.working_directory / "runs/imagenet_dcnn-seed0"


@pytest.mark.ffcv
def test_interrupted_ffcv_job_is_bit_exact(cluster, pack, reference_run, tmp_path):
    run_directory, pause_file = tmp_path / "run", tmp_path / "pause"
    pause_file.touch()

    def submit(*sbatch, **variables):
        variables |= {"IMAGENET": pack, "PAUSE_FILE": str(pause_file)}
        return cluster.submit(
            "imagenet_dcnn.sh", *FFCV_OPTIONS, "--out", run_directory, sbatch=sbatch, **variables
        )

    job_id = submit("--partition=grace")
    cluster.wait_for_log(job_id, " paused", count=2)
    cluster.preempt_jobs()
    cluster.wait_for_log(job_id, " paused", count=4)
    cluster.run("scancel", "--signal=USR1", job_id)
    cluster.wait_for_log(job_id, " paused", count=6)
    cluster.run("scancel", job_id)
    log = cluster.wait_for_exit(job_id, "CANCELLED")
    assert re.findall(r"(preempted|near), so job", log) == ["preempted", "near"]
    assert f"Stopped at step {read_checkpoint(run_directory).step}." in log

    job_id = submit()
    cluster.wait_for_log(job_id, " paused", count=2)
    cluster.preempt_jobs()
    cluster.wait_for_log(job_id, " paused", count=4)
    pid = re.findall(r"Rank 1 paused in process (\d+)", cluster.read_log(job_id))[-1]
    os.kill(int(pid), signal.SIGKILL)
    cluster.wait_for_exit(job_id, "FAILED", "CANCELLED")

    pause_file.unlink()
    cluster.wait_for_exit(submit(), "COMPLETED")
    assert_same_run(reference_run, run_directory)


def test_native_job_trains_and_evaluates_without_ffcv(cluster, pack, without_ffcv, tmp_path):
    options = (*SMALL_OPTIONS, "--trainer.max_steps=3", "--out", tmp_path / "run")
    job_id = cluster.submit(
        "imagenet_googlenet.sh", *options, sbatch=["--nodes=1"], IMAGENET=pack, **without_ffcv
    )
    cluster.wait_for_exit(job_id, "COMPLETED")
    assert cluster.get_job_field(job_id, "MinMemoryNode") == "128G"
    sbatch_options = ["--nodes=2", "--error=/dev/null"]
    job_id = cluster.submit("evaluate.sh", tmp_path / "run", "--json", sbatch=sbatch_options, **without_ffcv)
    metrics = json.loads(cluster.wait_for_exit(job_id, "COMPLETED"))
    logged_metrics = read_checkpoint(tmp_path / "run").history[-1]
    assert (metrics["samples"], metrics["top1"]) == (12, logged_metrics["val_top1_averaged"])
    assert metrics["loss"] == pytest.approx(logged_metrics["val_loss_averaged"], rel=1e-4)


@pytest.mark.usefixtures("pack")
def test_log_ends_with_cause_when_one_rank_fails(cluster, tmp_path):
    image_directory = str(cluster.working_directory / "images")
    options = (*SMALL_OPTIONS, *PAUSE_OPTIONS, "--out", tmp_path / "run")
    job_id = cluster.submit("imagenet_dcnn.sh", *options, IMAGENET=image_directory, FAILING_RANK="1")
    log = cluster.wait_for_exit(job_id, "FAILED", "CANCELLED")
    dcnn_lines = [line for line in log.splitlines() if not line.startswith(("srun:", "slurmstepd"))]
    assert dcnn_lines[-1].endswith("This is the cause.")
    assert "Traceback" not in log
    assert f"dcnn pack {image_directory} " in log


def test_script_requeues_container_task_although_squeue_fails(cluster, tmp_path):
    write_script(tmp_path / "bin/dcnn", f'exec {sys.executable} {CONTAINER_TASK_PATH} "$@"')
    write_script(
        tmp_path / "bin/squeue",  # every other call fails
        f"if mkdir {tmp_path}/failed 2>/dev/null; then exit 1; fi; rmdir {tmp_path}/failed\n"
        f'exec {cluster.client_directory}/squeue "$@"',
    )
    write_script(tmp_path / "bin/sleep", "")
    search_path = f"{tmp_path}/bin:{cluster.environment['PATH']}"
    job_id = cluster.submit("imagenet_dcnn.sh", sbatch=["--partition=grace", "--nodes=1"], PATH=search_path)
    cluster.wait_for_log(job_id, "Started by srun")
    cluster.run("scancel", "--signal=USR1", job_id)
    cluster.wait_for_log(job_id, "Started by srun", count=2)
    cluster.preempt_jobs()
    cluster.wait_for_log(job_id, "Started by srun", count=3)
    cluster.run("scancel", job_id)
    cluster.wait_for_exit(job_id, "CANCELLED")
    assert cluster.get_job_field(job_id, "Restarts") == "2"
    assert list(cluster.working_directory.glob(".dcnn-requeue-*")) == []


def test_interactive_shell_is_not_taken_for_rank(cluster, tmp_path):
    task_command = f"{sys.executable} {CONTAINER_TASK_PATH} >>{tmp_path}/output"
    rank_zero_commands = f"{task_command}; srun --overlap --ntasks=1 {task_command}"
    commands = f'if [ "$SLURM_PROCID" = 0 ]; then {rank_zero_commands}; fi; exit 0'
    srun_command = ["srun", "--nodes=1", "--ntasks=2", "--mem=1G", "--pty", "bash", "--norc", "-ic", commands]
    controller_fd, terminal_fd = pty.openpty()
    with os.fdopen(controller_fd), os.fdopen(terminal_fd):
        subprocess.run(
            srun_command, stdin=terminal_fd, stdout=terminal_fd, env=cluster.environment, check=True
        )
    assert (tmp_path / "output").read_text() == "Started by a shell.\nStarted by srun.\n"


def test_sweep_array_shows_each_state(cluster, tmp_path):
    """Of six runs, the first is preempted and the last diverges."""
    pause_file, output_directory = tmp_path / "pause", tmp_path / "sweep"
    pause_file.touch()

    def read_states():
        runs = json.loads(cluster.run("dcnn", "status", output_directory, "--json"))
        return sorted(run["state"] for run in runs)

    grid_options = ("--grid", "optim.lr=0.01,0.02,0.03,0.04,0.05,1e38", "--out", output_directory)
    options = ("quickstart", *grid_options, *CPU_OPTIONS, *PAUSE_OPTIONS, "--trainer.max_steps=12")
    sbatch_options = ["--array=0-5%1", "--partition=grace"]
    job_id = cluster.submit("sweep.sh", *options, sbatch=sbatch_options, PAUSE_FILE=str(pause_file))
    cluster.wait_for_log(job_id, " paused")
    assert read_states() == ["running"]
    urgent_job_id = cluster.preempt_jobs(command="sleep 600")
    cluster.wait_until(job_id, lambda: cluster.get_job_field(urgent_job_id, "JobState") == "RUNNING")
    assert read_states() == ["stopped"]
    pause_file.unlink()
    cluster.run("scancel", urgent_job_id)
    cluster.wait_until(job_id, lambda: not cluster.is_active(job_id), timeout_seconds=800)
    assert read_states() == ["failed", *["finished"] * 5], cluster.read_log(job_id)
    assert re.findall(r"job (\S+) goes back in the queue", cluster.read_log(job_id)) == [f"{job_id}_0"]
