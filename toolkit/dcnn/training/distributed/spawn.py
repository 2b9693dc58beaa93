"""Starting and supervising several ranks on this machine, when no launcher has started them."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Sequence
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

from dcnn.console import log_to_stderr
from dcnn.distributed import DistributedContext, RemoteRankError
from dcnn.errors import UserError
from dcnn.imports import import_user_modules
from dcnn.training.job import FitResult, RunSpec
from dcnn.training.preemption import signals
from dcnn.training.preemption.signals import StopReason

RANK_MODULE = "dcnn.training.runner"


class RankDiedError(UserError):
    """A rank exited without reporting a result or an error, as after SIGKILL."""


def start_fork_server(preload_modules: Sequence[str]) -> None:
    """Start the process that imports `preload_modules` once and forks every rank, unless it is running."""
    multiprocessing.set_forkserver_preload(list(preload_modules))
    # Two blocks, because starting the resource tracker unblocks the signals.
    with signals.block_stop_signals():
        resource_tracker.ensure_running()
    with signals.block_stop_signals():
        forkserver.ensure_running()


def run_local_ranks(spec: RunSpec, world_size: int) -> FitResult:
    """Run `spec` on `world_size` new processes, and return the result of rank 0.

    Stop signals are forwarded to the ranks. If one of them fails, the others are killed.
    """
    start_fork_server([RANK_MODULE])
    fork_server = multiprocessing.get_context("forkserver")
    # The server's environment may be out of date, and it has not imported the user's modules.
    log_level = logging.getLogger("dcnn").getEffectiveLevel()
    arguments = (dict(os.environ), log_level, spec.imports, _pickle_spec(spec))
    processes: dict[Connection, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="dcnn-") as store_directory:
        try:
            for rank in range(world_size):
                rendezvous_url = f"file://{store_directory}/rendezvous"
                context = DistributedContext(rank, world_size, rank, world_size, "dcnn", rendezvous_url)
                receiver, sender = fork_server.Pipe(duplex=False)
                process = fork_server.Process(
                    target=_run_rank, args=(context, sender, *arguments), name=f"Rank {rank}"
                )
                process.start()
                processes[receiver] = process
                sender.close()
            return _supervise_ranks(processes)
        except BaseException:
            for rank_process in processes.values():
                rank_process.kill()
            raise
        finally:
            for rank_process in processes.values():
                rank_process.join()


def _pickle_spec(spec: RunSpec) -> bytes:
    try:
        return pickle.dumps(spec)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"The callbacks cannot be sent to the other ranks: {error}. Define their classes at the top "
            "level of a module, or list them in trainer.callbacks."
        ) from error


def _supervise_ranks(processes: dict[Connection, BaseProcess]) -> FitResult:
    results: dict[Connection, FitResult] = {}
    forwarded_reason = StopReason.NONE
    while pending_pipes := [pipe for pipe in processes if pipe not in results]:
        if signals.get_stop_reason() > forwarded_reason:
            forwarded_reason = signals.get_stop_reason()
            # Ctrl-C has reached the ranks already, and a second SIGINT would abort them.
            signum = signal.SIGUSR1 if forwarded_reason is StopReason.TIME_LIMIT else signal.SIGTERM
            for pipe in pending_pipes:
                if (pid := processes[pipe].pid) and processes[pipe].is_alive():
                    os.kill(pid, signum)
        ready_pipes = cast(list[Connection], wait(pending_pipes, timeout=0.1))
        new_results = {pipe: _receive_result(pipe, processes[pipe]) for pipe in ready_pipes}
        if errors := [result for result in new_results.values() if isinstance(result, BaseException)]:
            # Prefer the cause to its consequences, which are a RemoteRankError or a lost connection.
            raise min(
                errors, key=lambda error: (isinstance(error, RemoteRankError), type(error) is RuntimeError)
            )
        results |= cast(dict[Connection, FitResult], new_results)
    return results[next(iter(processes))]


def _receive_result(pipe: Connection, process: BaseProcess) -> FitResult | BaseException:
    try:
        return pipe.recv()
    except EOFError:
        process.join()
        return RankDiedError(
            f"{process.name} died with status {process.exitcode}; -9 often means that memory ran out. "
            "The same command continues from the last checkpoint."
        )


def _run_rank(
    context: DistributedContext,
    pipe: Connection,
    environment: dict[str, str],
    log_level: int,
    imports: Sequence[str],
    pickled_spec: bytes,
) -> None:
    from dcnn.training.runner import run_training

    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # the ranks share a machine, so use only loopback
    with signals.catch_stop_signals(), log_to_stderr(log_level):
        try:
            import_user_modules(imports)  # first, because the pickled callbacks may be defined in them
            pipe.send(run_training(pickle.loads(pickled_spec), context))
        except (UserError, OSError, KeyboardInterrupt) as error:
            pipe.send(error)
        except Exception:
            pipe.send(RuntimeError(f"Rank {context.rank} failed.\n{traceback.format_exc()}"))


def _exit_with_parent() -> None:
    """Exit when the supervisor dies. An orphaned rank would keep training and hold the run's lock."""
    cast(BaseProcess, multiprocessing.parent_process()).join()
    os._exit(1)
