"""Launcher variables, the driver check and the Slurm client's failures. tests/slurm has the real Slurm."""

import os
import socket
import subprocess
import tomllib

import pytest
import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from dcnn import distributed
from dcnn.distributed import DistributedContext, MissingRankError, get_cores_per_rank
from dcnn.errors import UserError
from dcnn.ops.cuda_driver import check_cuda_driver
from dcnn.recipe.trainer import TrainerSettings
from dcnn.training.distributed.environment import check_launch, count_gpus, get_process_count
from dcnn.training.preemption import slurm
from dcnn.training.preemption.signals import StopReason

SRUN_VARIABLES = {
    "SLURM_JOB_ID": "12",
    "SLURM_JOB_NUM_NODES": "2",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2)",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
}


@pytest.fixture
def set_variables(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.fixture
def install_command(tmp_path, monkeypatch):
    """Replace the PATH with a directory of shell scripts."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install_command(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\ncd {tmp_path}\n{body}\n")
        (tmp_path / name).chmod(0o755)

    return install_command


def patch_gpus(monkeypatch, count, is_available=True, capability=(9, 0), cuda_version="13.0"):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])


def test_srun_task_finds_rank_and_gpu(set_variables, monkeypatch):
    set_variables(**SRUN_VARIABLES)
    context = DistributedContext.from_environment()
    assert context == DistributedContext(5, 8, 1, 4, "srun", "tcp://gpu07:15192")
    for visible_count, expected_index in ((4, 1), (1, 0)):
        patch_gpus(monkeypatch, visible_count)
        assert context.get_cuda_device() == torch.device("cuda", expected_index)
    patch_gpus(monkeypatch, 2)
    with pytest.raises(UserError, match="4 ranks were started on a node with 2 GPUs"):
        context.get_cuda_device()


def test_ranks_that_share_gpu_are_rejected():
    store = dist.HashStore()
    first, second, third = (DistributedContext(rank, 3, rank, 3, "srun") for rank in range(3))
    first._check_gpu_is_exclusive(store, "GPU-a")
    second._check_gpu_is_exclusive(store, "GPU-b")
    with pytest.raises(UserError, match="Ranks 0 and 2 were given the same GPU"):
        third._check_gpu_is_exclusive(store, "GPU-a")


def test_uneven_tasks_and_idle_gpus_are_rejected(set_variables, monkeypatch):
    set_variables(**SRUN_VARIABLES)
    patch_gpus(monkeypatch, 8)
    with pytest.raises(UserError, match="--ntasks-per-node 8"):
        check_launch(TrainerSettings(), DistributedContext.from_environment())
    set_variables(SLURM_STEP_TASKS_PER_NODE="5,3")
    with pytest.raises(UserError, match="unevenly"):
        DistributedContext.from_environment()


@pytest.mark.parametrize("shell", ["batch script", "salloc", "srun --pty"])
def test_shell_runs_alone_but_not_silently_on_one_of_several_nodes(set_variables, shell):
    set_variables(SLURM_JOB_ID=12, SLURM_JOB_NUM_NODES=2)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as task:
        if shell == "salloc":
            set_variables(SLURM_STEP_ID=4294967290)
        elif shell == "srun --pty":
            set_variables(**SRUN_VARIABLES)
            set_variables(SLURM_PROCID=0, SLURM_PTY_PORT=4000, SLURM_TASK_PID=task.pid)
        context = DistributedContext.from_environment()
        assert context == DistributedContext()
        with pytest.raises(UserError, match="srun dcnn"):
            check_launch(TrainerSettings(accelerator="cpu"), context)
        check_launch(TrainerSettings(accelerator="cpu", num_nodes=1), context)


def test_command_started_directly_by_srun_pty_is_rank(set_variables):
    set_variables(**SRUN_VARIABLES)
    set_variables(SLURM_PROCID=0, SLURM_PTY_PORT=4000, SLURM_TASK_PID=os.getpid())
    assert DistributedContext.from_environment().world_size == 8


def test_process_without_launcher_starts_one_rank_per_gpu(monkeypatch):
    patch_gpus(monkeypatch, 4)
    assert get_process_count(TrainerSettings()) == 4
    assert get_process_count(TrainerSettings(accelerator="cpu")) == 1
    with pytest.raises(UserError, match="there are 4 GPUs"):
        get_process_count(TrainerSettings(devices=8))


@pytest.mark.parametrize(
    ("affinity_size", "variables", "expected"),
    [
        (64, {}, 16),
        (2, {}, 1),
        (64, {"SLURM_CPUS_ON_NODE": 8, "SLURM_CPUS_PER_TASK": 8}, 2),  # one task starts four ranks
        (64, SRUN_VARIABLES | {"SLURM_CPUS_ON_NODE": 48, "SLURM_CPUS_PER_TASK": 12}, 12),
        (12, SRUN_VARIABLES | {"SLURM_CPUS_ON_NODE": 48}, 12),  # each task is bound to its cores
        (
            64,
            SRUN_VARIABLES | {"SLURM_CPUS_ON_NODE": 32, "SLURM_CPUS_PER_TASK": 32, "LOCAL_WORLD_SIZE": 4},
            8,
        ),
    ],
)
def test_cores_are_divided_among_four_ranks(set_variables, monkeypatch, affinity_size, variables, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity_size), raising=False)
    set_variables(**variables)
    assert get_cores_per_rank(4) == expected


def test_rendezvous_names_missing_ranks_after_timeout(tmp_path, set_variables):
    set_variables(DCNN_RENDEZVOUS_TIMEOUT=0.1)
    context = DistributedContext(1, 3, 1, 3, "dcnn", f"file://{tmp_path}/store")
    with pytest.raises(MissingRankError, match="missing ranks: 0, 2"):
        context.init_process_group(torch.device("cpu")).__enter__()


def test_rendezvous_wait_can_be_stopped(monkeypatch):
    monkeypatch.setattr(distributed, "RENDEZVOUS_STOP_DELAY_SECONDS", 0)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        context = DistributedContext(1, 2, 0, 1, "srun", f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}")
        with pytest.raises(MissingRankError, match=r"waited \d seconds"):
            context.init_process_group(torch.device("cpu"), should_stop=lambda: True).__enter__()


@pytest.mark.parametrize(
    ("gpus", "driver", "message"),
    [
        ({"count": 1, "is_available": False}, "535.104.05", r"535\.104\.05.*CUDA 13\.0.*pip install.*cu126"),
        ({"count": 1, "is_available": False}, "470.82", "updated to 525"),
        ({"count": 1, "capability": (7, 0)}, "580.65", r"capability 7\.0.*cu126"),
        ({"count": 0, "cuda_version": None}, "580.65", "built without CUDA.*cu130"),
    ],
)
def test_unusable_gpu_is_error_with_install_line(monkeypatch, install_command, gpus, driver, message):
    patch_gpus(monkeypatch, **gpus)
    install_command("nvidia-smi", f"echo {driver}")
    with pytest.raises(UserError, match=f"(?s){message}"):
        count_gpus(TrainerSettings())
    assert count_gpus(TrainerSettings(accelerator="cpu")) == 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    check_cuda_driver()


@pytest.mark.usefixtures("install_command")
@pytest.mark.parametrize(
    "gpus",
    [
        {"count": 2, "capability": (8, 9)},
        {"count": 1, "capability": (13, 0)},
        {"count": 0},
        {"count": 0, "cuda_version": None},
    ],
)
def test_usable_or_absent_gpu_passes_driver_check(monkeypatch, gpus):
    patch_gpus(monkeypatch, **gpus)
    assert count_gpus(TrainerSettings()) == gpus["count"]


@pytest.mark.parametrize(
    ("name", "version"), [("torch", "2.11.0a0+eb65b36914.nv26.2"), ("torchvision", "0.26.0a0+1e53952f")]
)
def test_requirement_accepts_container_build(request, name, version):
    project = tomllib.loads((request.config.rootpath / "pyproject.toml").read_text())["project"]
    requirements = {
        requirement.name: requirement for requirement in map(Requirement, project["dependencies"])
    }
    assert requirements[name].specifier.contains(version, prereleases=True)


@pytest.mark.parametrize(
    ("reason", "job_state", "is_requeued"),
    [
        (StopReason.TIME_LIMIT, "RUNNING N/A", True),
        (StopReason.TERMINATE, "RUNNING 2027-01-08T10:00:00", True),
        (StopReason.TERMINATE, "RUNNING N/A", False),
        (StopReason.INTERRUPT, "RUNNING N/A", False),
        (StopReason.TIME_LIMIT, "COMPLETING N/A", False),
        (StopReason.TERMINATE, "COMPLETING 2027-01-08T10:00:00", False),
    ],
)
def test_requeue_survives_failed_squeue(
    tmp_path, monkeypatch, set_variables, install_command, reason, job_state, is_requeued
):
    monkeypatch.setattr(slurm, "RETRY_DELAYS_SECONDS", (0, 0))
    set_variables(SLURM_JOB_ID=12, SLURM_ARRAY_JOB_ID=12, SLURM_ARRAY_TASK_ID=3)
    install_command("squeue", f"[ -e failed ] || {{ : >failed; exit 1; }}; echo {job_state}")
    install_command("scontrol", 'echo "$@" >>requests')
    (tmp_path / "requests").touch()
    slurm.requeue_if_interrupted(reason)
    assert (tmp_path / "requests").read_text() == "requeue 12_3\n" * is_requeued


@pytest.mark.usefixtures("install_command")
def test_requeue_without_client_says_how_to_continue(set_variables, caplog):
    set_variables(SLURM_JOB_ID=12)
    slurm.requeue_if_interrupted(StopReason.TIME_LIMIT)
    assert "Cannot requeue job 12 (squeue: No such file or directory). Submit" in caplog.text
