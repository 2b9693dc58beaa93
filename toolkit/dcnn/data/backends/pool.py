"""A pool of forked workers that crop images into shared memory.

Forking takes milliseconds, shares the sample tables and the compiled kernels, and does not import the user's
main module again. As in torch's DataLoader, it is safe after CUDA's initialization because workers never call
CUDA. The shared memory is anonymous, so it does not count against /dev/shm and vanishes with the processes.
"""

import mmap
import os
import pickle
import select
import selectors
import signal
import threading
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from dcnn.data.backends.base import CropRequest
from dcnn.data.backends.worker import (
    PIXEL_BYTES,
    REQUEST_BYTES,
    TASK_RECORD,
    get_slot_pixels,
    initialize_worker,
    serve_tasks,
)
from dcnn.data.dataset import Split
from dcnn.errors import UserError

_SLOT_COUNT = 16  # only the pages that get written take memory
_MAX_IMAGES_PER_SLOT = 1024  # so that the pickled request fits in REQUEST_BYTES
_MAX_IMAGES_PER_TASK = 8


class LoaderWorkerError(UserError):
    """A worker process of the loader died or could not be started."""


@dataclass
class _Block:
    """The part of a batch that occupies one slot."""

    request: CropRequest
    out: np.ndarray
    remaining_count: int
    failed_tasks: list[slice] = field(default_factory=list)
    is_done: bool = False


class PendingBatch(NamedTuple):
    split: Split
    images: torch.Tensor
    blocks: list[_Block]


class WorkerPool:
    """Worker processes for `splits`, and a thread that copies each finished slot into its batch."""

    def __init__(self, splits: Sequence[Split], worker_count: int) -> None:
        self.owner_pid = os.getpid()
        self._splits, self._worker_count = splits, worker_count
        self._slots = [mmap.mmap(-1, REQUEST_BYTES + PIXEL_BYTES) for _ in range(_SLOT_COUNT)]
        self._condition = threading.Condition()  # guards the next three attributes, and _Block.is_done
        self._free_slots = list(range(_SLOT_COUNT))
        self._blocks: dict[int, _Block] = {}
        self._error: Exception | None = None

        task_reader, self._task_writer = _open_pipe()
        self._result_reader, result_writer = _open_pipe()
        self._stop_reader, self._stop_writer = _open_pipe()
        os.set_blocking(task_reader.fileno(), False)
        self._pids: dict[FileIO, int] = {}  # by a pipe that reaches its end when the worker dies
        self._collector = threading.Thread(target=self._run_collector, name="dcnn-collector", daemon=True)
        # Slurm and terminals signal every process of a job, but the trainer needs its workers until it has
        # saved. So they keep all signals blocked, from before the fork, and never run an inherited handler.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with task_reader, result_writer:
                for _ in range(worker_count):
                    self._fork_worker(task_reader.fileno(), result_writer.fileno())
            self._collector.start()
        except BaseException:
            self._reap_workers()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def submit(self, split: Split, request: CropRequest, images: torch.Tensor) -> PendingBatch:
        """Start to fill `images`, a uint8 host tensor of `request.shape`. Block while no slot is free."""
        split_index = next(index for index, candidate in enumerate(self._splits) if candidate is split)
        out, blocks = images.numpy(), []
        block_size = min(PIXEL_BYTES // out[0].nbytes, _MAX_IMAGES_PER_SLOT)
        for start in range(0, len(out), block_size):
            rows = slice(start, start + block_size)
            blocks.append(_Block(request[rows], out[rows], len(out[rows])))
            self._submit_block(split_index, blocks[-1])
        return PendingBatch(split, images, blocks)

    def wait(self, batch: PendingBatch) -> torch.Tensor:
        """Return the filled tensor. Raise the error of its first unreadable image, or LoaderWorkerError."""
        with self._condition:
            self._condition.wait_for(lambda: self._error or all(block.is_done for block in batch.blocks))
            if self._error:
                raise self._error
        for block in batch.blocks:
            for rows in sorted(block.failed_tasks, key=lambda rows: rows.start):
                request = block.request[rows]
                request.render(batch.split, map(batch.split.read, request.indices.tolist()), block.out[rows])
        return batch.images

    def close(self) -> None:
        """Kill the workers and wait for them. In a forked copy of the owner, do nothing."""
        if os.getpid() != self.owner_pid or self._stop_writer.closed:
            return
        self._stop_writer.write(b"\0")
        if threading.current_thread() is not self._collector:  # garbage collection may run in any thread
            self._collector.join()
            for pipe in (self._stop_writer, self._stop_reader, self._task_writer, self._result_reader):
                pipe.close()

    def _submit_block(self, split_index: int, block: _Block) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._error or self._free_slots)
            if self._error:
                raise self._error
            slot_index = self._free_slots.pop()  # the most recently used, so that few slots are ever written
            self._blocks[slot_index] = block
            message = pickle.dumps((split_index, block.request), pickle.HIGHEST_PROTOCOL)
            self._slots[slot_index][: len(message)] = message
        image_count = len(block.out)
        task_size = min(max(image_count // self._worker_count, 1), _MAX_IMAGES_PER_TASK)
        records = b"".join(
            TASK_RECORD.pack(slot_index, start, min(start + task_size, image_count), False)
            for start in range(0, image_count, task_size)
        )
        with suppress(BrokenPipeError):  # the collector reports the workers' death
            for offset in range(0, len(records), select.PIPE_BUF):
                self._task_writer.write(records[offset : offset + select.PIPE_BUF])

    def _fork_worker(self, task_descriptor: int, result_descriptor: int) -> None:
        sentinel_reader, sentinel_writer = _open_pipe()
        with sentinel_writer:
            # Python 3.12 warns of any fork with threads. The workers use no lock of the parent's threads.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                pid = os.fork()
            if pid == 0:
                self._run_worker(task_descriptor, result_descriptor, sentinel_writer.fileno())
        self._pids[sentinel_reader] = pid

    def _run_worker(self, task_descriptor: int, result_descriptor: int, sentinel_descriptor: int) -> NoReturn:
        try:
            initialize_worker({task_descriptor, result_descriptor, sentinel_descriptor})
            serve_tasks(self._splits, self._slots, task_descriptor, result_descriptor)
        except (EOFError, BrokenPipeError):
            pass
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)  # without the parent's exit handlers and buffered output

    def _run_collector(self) -> None:
        error: Exception = RuntimeError("The loader was closed while a batch was pending.")
        try:
            self._collect_results()
        except Exception as caught:
            error = caught
        finally:
            self._reap_workers()
            with self._condition:
                self._error, self._slots, self._blocks = error, [], {}
                self._condition.notify_all()

    def _collect_results(self) -> None:
        with selectors.DefaultSelector() as selector:
            for pipe in (self._stop_reader, self._result_reader, *self._pids):
                selector.register(pipe, selectors.EVENT_READ, pipe)
            while True:
                for key, _ in selector.select():
                    if key.data is self._stop_reader:
                        return
                    if key.data is not self._result_reader:
                        raise self._make_worker_error(key.data)
                    for record in TASK_RECORD.iter_unpack(key.data.read(1024 * TASK_RECORD.size)):
                        self._finish_task(*record)

    def _finish_task(self, slot_index: int, start: int, stop: int, has_failed: int) -> None:
        block = self._blocks[slot_index]
        block.remaining_count -= stop - start
        if has_failed:
            block.failed_tasks.append(slice(start, stop))
        if not block.remaining_count:
            block.out[:] = get_slot_pixels(self._slots[slot_index], block.out.shape)
            with self._condition:
                block.is_done = True
                del self._blocks[slot_index]
                self._free_slots.append(slot_index)
                self._condition.notify_all()

    def _make_worker_error(self, sentinel: FileIO) -> LoaderWorkerError:
        pid = self._pids.pop(sentinel)
        sentinel.close()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status=}"
        return LoaderWorkerError(
            f"The loader's worker process {pid} {cause}. If memory ran out, request more or lower "
            f"data.workers, which is {self._worker_count}. With data.workers=0, no worker is started."
        )

    def _reap_workers(self) -> None:
        for pid in self._pids.values():
            with suppress(ProcessLookupError):  # a program that ignores SIGCHLD has no zombies
                os.kill(pid, signal.SIGKILL)
        while self._pids:
            sentinel, pid = self._pids.popitem()
            sentinel.close()
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _open_pipe() -> tuple[FileIO, FileIO]:
    read_descriptor, write_descriptor = os.pipe()
    return FileIO(read_descriptor, "r"), FileIO(write_descriptor, "w")
