"""The loader's worker process, and the protocol between it and the pool.

A slot is a shared buffer that holds a pickled request and the pixels of its images. A task is a range of
those images. All workers read tasks from one pipe and write each finished task to another. A record is
shorter than PIPE_BUF, so its transfer is atomic and needs no lock that a killed worker could leave held.
"""

import gc
import mmap
import os
import pickle
import select
import stat
import struct
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch

from dcnn.data.dataset import Split, StoredImage

# The slot's index, the start and the stop of the range, and whether the task failed.
TASK_RECORD = struct.Struct("<4i")

REQUEST_BYTES = 2**20
PIXEL_BYTES = 2**26

_READ_THREAD_COUNT = 16
_MAX_PENDING_READS = 32
_SLOW_READ_SECONDS = 0.25e-3
_MAX_COUNTED_READ_SECONDS = 2e-3  # so that one preempted read does not look like a slow file system
_READS_PER_PROBE = 512


def get_slot_pixels(slot: mmap.mmap, shape: tuple[int, ...]) -> np.ndarray:
    """Return the pixels of `slot` as a uint8 array of `shape`."""
    return np.ndarray(shape, np.uint8, slot, REQUEST_BYTES)


def initialize_worker(own_descriptors: Collection[int]) -> None:
    """Detach a forked process from the state of its parent."""
    gc.freeze()  # collecting the parent's garbage would run its destructors, such as those of CUDA tensors
    torch.set_num_threads(1)  # the parent's OpenMP threads do not exist here
    # An inherited pipe or socket would hide the parent's death from the other workers and the other ranks.
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in [int(path.name) for path in Path("/dev/fd").iterdir()]:
        if descriptor > 2 and descriptor not in own_descriptors:
            with suppress(OSError):  # the listing includes its own descriptor, which is closed by now
                if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                    os.dup2(null_descriptor, descriptor)
    with suppress(OSError):
        Path("/proc/self/comm").write_text("dcnn-loader")


def serve_tasks(
    splits: Sequence[Split], slots: Sequence[mmap.mmap], task_descriptor: int, result_descriptor: int
) -> None:
    """Run tasks until the pool's process is gone, which raises EOFError or BrokenPipeError."""
    scheduler = _ReadScheduler()
    poller = select.poll()
    poller.register(task_descriptor, select.POLLIN)
    claimed_tasks: deque[Callable[[], None]] = deque()

    def start_task(slot_index: int, start: int, stop: int, _: int) -> Callable[[], None]:
        split_index, request = pickle.loads(slots[slot_index])
        split, task_request = splits[split_index], request[start:stop]
        out = get_slot_pixels(slots[slot_index], request.shape)[start:stop]
        pending_reads = [scheduler.start_read(split, index) for index in task_request.indices.tolist()]

        def finish_task() -> None:
            has_failed = False
            try:
                task_request.render(split, (finish_read() for finish_read in pending_reads), out)
            except Exception:  # the pool repeats the task, which raises with the original type and traceback
                has_failed = True
            scheduler.pending_count -= len(pending_reads)
            os.write(result_descriptor, TASK_RECORD.pack(slot_index, start, stop, has_failed))

        return finish_task

    while True:
        if not claimed_tasks:
            poller.poll()
        with suppress(BlockingIOError):
            while not claimed_tasks or scheduler.wants_more_reads:
                if not (record := os.read(task_descriptor, TASK_RECORD.size)):
                    raise EOFError
                claimed_tasks.append(start_task(*TASK_RECORD.unpack(record)))
        if claimed_tasks:
            claimed_tasks.popleft()()


class _ReadScheduler:
    """Runs reads ahead in threads while the file system is slow.

    A read from the page cache costs less than handing it to a thread, so fast reads run inline. Only inline
    reads are timed, because a thread's time includes its wait for the interpreter lock.
    """

    def __init__(self) -> None:
        self.pending_count = 0
        self._started_count = 0
        self._mean_seconds = 0.0
        self._threads = ThreadPoolExecutor(_READ_THREAD_COUNT)

    @property
    def wants_more_reads(self) -> bool:
        return self._mean_seconds > _SLOW_READ_SECONDS and self.pending_count < _MAX_PENDING_READS

    def start_read(self, split: Split, index: int) -> Callable[[], StoredImage]:
        """Return a function that returns `split.read(index)`."""
        self.pending_count += 1
        self._started_count += 1
        if self._mean_seconds > _SLOW_READ_SECONDS and self._started_count % _READS_PER_PROBE:
            return self._threads.submit(split.read, index).result
        return partial(self._read_inline, split, index)

    def _read_inline(self, split: Split, index: int) -> StoredImage:
        start_time = time.perf_counter()
        stored_image = split.read(index)
        elapsed_seconds = min(time.perf_counter() - start_time, _MAX_COUNTED_READ_SECONDS)
        self._mean_seconds += (elapsed_seconds - self._mean_seconds) / 16
        return stored_image
