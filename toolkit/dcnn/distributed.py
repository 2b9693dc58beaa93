"""The rank layout of a job, its process group, and the GPU and cores of each rank.

Importing this module does not import torch; only the functions that need it do.
"""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, cast
from urllib.parse import urlsplit

from dcnn.errors import UserError

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup, Store

T = TypeVar("T")

# Long, because the ranks wait while one of them stages a pack or scans a directory tree.
PROCESS_GROUP_TIMEOUT = timedelta(minutes=30)
DEFAULT_RENDEZVOUS_TIMEOUT_SECONDS = 300
# Ranks that are merely slow to start get this long to arrive after a stop signal.
RENDEZVOUS_STOP_DELAY_SECONDS = 5

_RENDEZVOUS_POLL_SECONDS = 0.05
_cpu_group: "ProcessGroup | None" = None


class MissingRankError(UserError):
    """Not every rank arrived at the rendezvous."""


class RemoteRankError(UserError):
    """A collective failed because another rank had failed. The message repeats that rank's error."""


class RankZeroExitedError(RemoteRankError):
    """Rank 0 has exited, so its error is unknown here. It has printed it, and this one needs no output."""


@dataclass(frozen=True)
class DistributedContext:
    """The position of this process in its job. `launcher` is None for a process that runs alone."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    launcher: str | None = None
    rendezvous: str = "env://"

    @classmethod
    def from_environment(cls) -> "DistributedContext":
        """Read the variables that torchrun or srun has set."""
        env = os.environ
        if "LOCAL_WORLD_SIZE" in env:
            keys = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
            rank, world_size, local_rank, local_world_size = (int(env[key]) for key in keys)
            return cls(rank, world_size, local_rank, local_world_size, "torchrun")
        if not _is_srun_rank():
            return cls()
        world_size, node_count = int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_STEP_NUM_NODES"])
        local_world_size, tasks_per_node = world_size // node_count, env["SLURM_STEP_TASKS_PER_NODE"]
        if tasks_per_node not in (str(world_size), f"{local_world_size}(x{node_count})"):
            raise UserError(
                f"srun spread {world_size} tasks unevenly over {node_count} nodes ({tasks_per_node}). "
                "Use --ntasks-per-node."
            )
        rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
        return cls(rank, world_size, local_rank, local_world_size, "srun", _get_slurm_rendezvous())

    @property
    def is_global_zero(self) -> bool:
        return self.rank == 0

    @property
    def node_count(self) -> int:
        return self.world_size // self.local_world_size

    def get_cuda_device(self) -> "torch.device":
        """Return the GPU of this rank."""
        import torch

        gpu_count = torch.cuda.device_count()
        if gpu_count == 1 and self.launcher == "srun":
            # With --gpus-per-task, each task sees only its own GPU, and no variable says so reliably.
            # init_process_group checks that the GPUs differ.
            return torch.device("cuda", 0)
        if gpu_count < self.local_world_size:
            raise UserError(
                f"{self.local_world_size} ranks were started on a node with {gpu_count} GPUs. "
                "Start one rank per GPU."
            )
        return torch.device("cuda", self.local_rank)

    @contextmanager
    def init_process_group(
        self, device: "torch.device", should_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[None]:
        """Join the job's process group, with NCCL if `device` is a GPU and with gloo otherwise.

        Raises MissingRankError if a rank does not arrive within $DCNN_RENDEZVOUS_TIMEOUT seconds, or soon
        after `should_stop` returns true. If another rank fails, the lost connection is raised as a
        RemoteRankError, so the log ends with the cause and not with a network error.
        """
        import torch
        import torch.distributed as dist

        global _cpu_group
        store = dist.HashStore() if self.world_size == 1 else self._wait_for_ranks(should_stop)
        options: dict[str, Any] = {"backend": "gloo"}
        if device.type == "cuda":
            torch.cuda.set_device(device)
            options = {"backend": "nccl", "device_id": device}
            self._check_gpu_is_exclusive(store, str(torch.cuda.get_device_properties(device).uuid))
        store.set_timeout(PROCESS_GROUP_TIMEOUT)
        dist.init_process_group(
            store=store, rank=self.rank, world_size=self.world_size, timeout=PROCESS_GROUP_TIMEOUT, **options
        )
        try:
            if self.world_size > 1:
                _cpu_group = cast(
                    "ProcessGroup", dist.new_group(backend="gloo", timeout=PROCESS_GROUP_TIMEOUT)
                )
            yield
        except Exception as error:
            # The other ranks may be inside a collective, and destroying the group would wait for them.
            if self.world_size > 1:
                self._raise_first_failure(store, error)
            raise
        else:
            dist.destroy_process_group()
        finally:
            _cpu_group = None
            if self.world_size == 1 and dist.is_initialized():
                dist.destroy_process_group()

    def _wait_for_ranks(self, should_stop: Callable[[], bool]) -> "Store":
        """Return a store that all ranks have reached. It polls, because torch's waits ignore signals."""
        import torch.distributed as dist

        timeout_seconds = float(os.environ.get("DCNN_RENDEZVOUS_TIMEOUT", DEFAULT_RENDEZVOUS_TIMEOUT_SECONDS))
        start_time = time.monotonic()
        deadline, store, missing_ranks = start_time + timeout_seconds, None, [0]
        while time.monotonic() < deadline:
            if store is None:
                with suppress(OSError):  # rank 0 is not listening yet
                    job_store = _open_store(self)
                    # A program may call fit() several times, and each call needs keys of its own.
                    store = dist.PrefixStore(f"dcnn{job_store.add(f'joins{self.rank}', 1)}", job_store)
                    store.set(f"arrived{self.rank}", "")
                    missing_ranks = list(range(self.world_size))
            if store is not None:
                try:
                    missing_ranks = [rank for rank in missing_ranks if not store.check([f"arrived{rank}"])]
                except dist.DistError as error:
                    raise RankZeroExitedError("Rank 0 exited before all ranks had started.") from error
                if not missing_ranks:
                    return store
            if should_stop():
                deadline = min(deadline, time.monotonic() + RENDEZVOUS_STOP_DELAY_SECONDS)
            time.sleep(_RENDEZVOUS_POLL_SECONDS)
        hint = (
            "It was stopped by a signal; if one of those ranks failed, its error is above."
            if should_stop()
            else "Check that every task runs this command and can reach that address, or raise "
            "$DCNN_RENDEZVOUS_TIMEOUT."
        )
        raise MissingRankError(
            f"Rank {self.rank} of {self.world_size} waited {time.monotonic() - start_time:.0f} seconds at "
            f"{self.rendezvous}; missing ranks: {', '.join(map(str, missing_ranks))}. {hint}"
        )

    def _check_gpu_is_exclusive(self, store: "Store", gpu_uuid: str) -> None:
        # The MIG instances of a GPU share its UUID, but differ in CUDA_VISIBLE_DEVICES.
        key = f"{socket.gethostname()}/{gpu_uuid}/{os.environ.get('CUDA_VISIBLE_DEVICES')}"
        if (owner_rank := int(store.compare_set(key, "", str(self.rank)))) != self.rank:
            raise UserError(
                f"Ranks {owner_rank} and {self.rank} were given the same GPU. Request one GPU per task: "
                f"--gpus-per-node {self.local_world_size} or --gpus-per-task 1."
            )

    def _raise_first_failure(self, store: "Store", error: Exception) -> None:
        """Publish `error`, and raise the failure of another rank instead if that one caused it."""
        import torch.distributed as dist

        cause = error if isinstance(error, UserError | OSError) else f"{type(error).__name__}: {error}"
        message = f"Rank {self.rank} failed: {cause}"
        is_lost_connection = isinstance(error, RuntimeError)  # what gloo and NCCL raise
        try:
            first_message = store.compare_set(
                "failure", "", message.encode(errors="backslashreplace").decode()
            )
        except dist.DistError:
            if is_lost_connection:
                raise RankZeroExitedError("Rank 0 exited. Its output gives the cause.") from error
            return
        if is_lost_connection and not first_message.startswith(f"Rank {self.rank} ".encode()):
            raise RemoteRankError(first_message.decode()) from error


def get_global_rank() -> int:
    """Return the rank that torchrun or srun gave this process, or 0."""
    return int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))


def get_slurm_job_id() -> str | None:
    """Return the job id as squeue prints it, such as "123" or "123_4" in an array, or None outside Slurm."""
    if array_job_id := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array_job_id}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def get_cores_per_rank(local_world_size: int = 1) -> int:
    """Return the number of cores that a rank may use, of `local_world_size` ranks on this node."""
    env = os.environ
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Slurm may or may not bind a task to its cores, so the affinity mask is only an upper bound.
    allocated_count = int(env.get("SLURM_CPUS_ON_NODE", core_count))
    if "LOCAL_WORLD_SIZE" in env or not _is_srun_rank():
        return max(min(core_count, allocated_count) // local_world_size, 1)
    return max(min(core_count, int(env.get("SLURM_CPUS_PER_TASK", allocated_count // local_world_size))), 1)


def get_cpu_group() -> "ProcessGroup | None":
    """Return a gloo group of all ranks, or None on one rank. Its collectives never synchronize a GPU."""
    return _cpu_group


def run_on_rank_zero(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only. Every rank returns its result, or raises its UserError."""
    import torch.distributed as dist

    if not dist.is_initialized() or dist.get_world_size() == 1:
        return function()
    message: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            message = [function()]
        except UserError as error:
            message = [error]
    dist.broadcast_object_list(message, group=_cpu_group)
    if isinstance(message[0], UserError):
        raise message[0]
    return message[0]


def is_srun_task() -> bool:
    """Return whether srun started this command, as opposed to a batch script or an interactive shell."""
    env = os.environ
    # Ids from 0xFFFFFFF0 belong to Slurm's special steps, such as the shell of salloc.
    if not 0 <= int(env.get("SLURM_STEP_ID", -1)) < 0xFFFFFFF0:
        return False
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID", "0") != "0":
        return True
    # Under `srun --pty`, an interactive shell gives each command its own process group; a script does not.
    try:
        return "SLURM_TASK_PID" in env and os.getpgid(int(env["SLURM_TASK_PID"])) == os.getpgrp()
    except ProcessLookupError:  # a container with its own PID namespace
        return not os.isatty(0)


def _is_srun_rank() -> bool:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and is_srun_task()


def _get_slurm_rendezvous() -> str:
    from lightning.fabric.plugins.environments import SLURMEnvironment

    env = os.environ
    host = env.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(env["SLURM_STEP_NODELIST"])
    # Jobs and steps that share a node must not share a port. This range is below the ephemeral ports.
    port = 15000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 16000
    return f"tcp://{host}:{env.get('MASTER_PORT', port)}"


@cache  # a server that rank 0 closed after one fit() could drop a rank that has begun the next
def _open_store(context: DistributedContext) -> "Store":
    """Open the job's key-value store. Raises OSError while its server on rank 0 is not listening."""
    import torch.distributed as dist

    if context.launcher != "srun":
        return next(dist.rendezvous(context.rendezvous, context.rank, context.world_size))[0]
    address = urlsplit(context.rendezvous)
    host, port = address.hostname or "", address.port or 0
    if not context.is_global_zero:
        socket.create_connection((host, port), timeout=1).close()
    try:
        return dist.TCPStore(host, port, is_master=context.is_global_zero, wait_for_workers=False)
    except dist.DistNetworkError as error:
        raise UserError(
            f"Cannot open {context.rendezvous}: {error}. Set MASTER_PORT to a free port."
        ) from error
