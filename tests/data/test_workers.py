"""The native backend's worker processes."""

import errno
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from dcnn.data import ImageData
from dcnn.data.backends.base import CropRequest, LoaderContext
from dcnn.data.backends.native import NativeBackend
from dcnn.data.backends.pool import LoaderWorkerError
from dcnn.data.dataset import ImageReader, Split
from dcnn.data.decoding.image import UnreadableImageError
from dcnn.data.transforms.resize import CenterCrop
from tests.support.images import write_class_directories

DATA_OPTIONS = {"batch_size": 4, "image_size": 8, "workers": 2}


def get_child_pids(parent_pid="self"):
    children_paths = Path(f"/proc/{parent_pid}/task").glob("*/children")
    return {int(pid) for path in children_paths for pid in path.read_text().split()}


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def wait_until(condition):
    while not condition():  # pytest-timeout bounds the wait
        time.sleep(0.005)


@pytest.fixture
def get_worker_pids():
    """A function that returns the child processes that were started during the test."""
    existing_pids = get_child_pids()
    return lambda: get_child_pids() - existing_pids


class IndexReader(ImageReader):
    """Returns a pixel that holds the row, after calling `on_read(row)`."""

    def __init__(self, on_read=lambda row: None):
        self.on_read = on_read

    def get_name(self, row):
        return f"row {row}"

    def read(self, row):
        self.on_read(row)
        return np.array([[[row % 256, row // 256, 0]]], np.uint8)


def iter_rows(reader, batch_sizes, worker_count=1):
    """Load consecutive batches of `reader`, and yield the rows that each one holds."""
    split = Split.from_class_names(reader, ["any"] * sum(batch_sizes))
    crop = CenterCrop((1, 1, 3), 1.0, "bilinear", "center", (0,))
    batches = np.split(split.rows, np.cumsum(batch_sizes)[:-1])
    requests = (CropRequest.from_indices(crop, indices) for indices in batches)
    with closing(NativeBackend([split], False)) as backend:
        for images in backend.iter_crops(split, requests, LoaderContext(worker_count=worker_count)):
            yield (images.view(-1, 3).long() @ torch.tensor([1, 256, 0])).tolist()


def test_batch_may_exceed_all_slots():
    batches = list(iter_rows(IndexReader(), [3, 17_000, 1], worker_count=2))
    assert batches == [[0, 1, 2], list(range(3, 17_003)), [17_003]]


def test_slow_reads_overlap():
    barrier = threading.Barrier(8)

    def delay_read(row):
        # Rows 40 to 47 can only be read at the same time.
        return barrier.wait(timeout=30) if 40 <= row < 48 else time.sleep(0.002)

    assert list(iter_rows(IndexReader(delay_read), [64])) == [list(range(64))]


@pytest.mark.parametrize("worker_count", [0, 2])
def test_error_is_raised_with_its_batch(worker_count):
    def fail_read(row):
        if row in (13, 15, 17):
            raise UnreadableImageError(f"row {row}", "it is empty")

    batches = iter_rows(IndexReader(fail_read), [4] * 6, worker_count)
    assert list(islice(batches, 3)) == np.arange(12).reshape(3, 4).tolist()
    with pytest.raises(UnreadableImageError, match="row 13"):
        next(batches)


def test_corrupt_image_stops_only_its_step(tmp_path):
    data = ImageData(write_class_directories(tmp_path), **DATA_OPTIONS)
    expected = list(data.train_dataloader())
    (tmp_path / "train/class1/3.jpg").write_bytes(b"junk")
    failed_steps = []
    for step in range(6):
        try:
            torch.testing.assert_close(
                next(data.train_batches(range(step, 6))), expected[step], rtol=0, atol=0
            )
        except UnreadableImageError as error:
            failed_steps.append((step, error.name))
    assert [name for _, name in failed_steps] == [str(tmp_path / "train/class1/3.jpg")]


def test_next_epoch_is_prefetched(tmp_path):
    data = ImageData(write_class_directories(tmp_path), **DATA_OPTIONS | {"workers": 1})
    expected, loader = next(data.train_batches(range(6, 7))), data.train_dataloader()
    assert len(list(loader)) == 6
    assert len(list(data.val_dataloader())) == 2  # the only worker has now finished all earlier tasks
    (tmp_path / "train").rename(tmp_path / "moved")
    torch.testing.assert_close(next(iter(loader)), expected, rtol=0, atol=0)


def test_workers_persist_until_closed_or_collected(image_directory, get_worker_pids):
    data, initial_threads = ImageData(image_directory, **DATA_OPTIONS), set(threading.enumerate())
    next(iter(data.train_dataloader()))
    pids = get_worker_pids()
    assert len(pids) == 2
    assert [len(list(loader)) for loader in (data.train_dataloader(), data.val_dataloader())] == [6, 3]
    assert get_worker_pids() == pids
    assert pickle.loads(pickle.dumps(data)).split_sizes == data.split_sizes
    data.close()
    assert not get_worker_pids()
    assert len(list(data.train_dataloader())) == 6
    del data
    assert not get_worker_pids()
    assert set(threading.enumerate()) <= initial_threads


def test_tiny_data_set_starts_no_worker_by_default(image_directory, get_worker_pids):
    data = ImageData(image_directory, batch_size=4, image_size=8)
    assert len(list(data.train_dataloader())) == 6
    assert not get_worker_pids()


def test_workers_survive_job_signals(image_directory, get_worker_pids):
    data = ImageData(image_directory, **DATA_OPTIONS)
    next(data.train_batches(range(1)))
    pids = get_worker_pids()
    for pid in pids:
        for signal_number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            os.kill(pid, signal_number)
    assert len(list(data.train_batches(range(30)))) == 30
    assert get_worker_pids() == pids


def test_dead_worker_raises_at_next_batch(image_directory, get_worker_pids):
    data = ImageData(image_directory, **DATA_OPTIONS)
    batches = iter(data.train_dataloader())
    next(batches)
    pid = min(get_worker_pids())
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not get_worker_pids())
    with pytest.raises(LoaderWorkerError, match=rf"{pid} was killed by SIGKILL.*data.workers, which is 2"):
        next(batches)
    assert len(list(data.train_dataloader())) == 6


def test_worker_that_dies_during_batch_raises():
    with pytest.raises(LoaderWorkerError, match="exited with status=3"):
        list(iter_rows(IndexReader(lambda row: row == 5 and os._exit(3)), [4] * 30))


def test_failed_fork_raises_and_leaves_no_worker(monkeypatch, get_worker_pids):
    def fork_once():
        if get_worker_pids():
            raise OSError(errno.EAGAIN, "Resource temporarily unavailable")
        return original_fork()

    original_fork = os.fork
    monkeypatch.setattr(os, "fork", fork_once)
    with pytest.raises(LoaderWorkerError, match="Cannot start 2 loader workers: Resource temporarily"):
        list(iter_rows(IndexReader(), [4], worker_count=2))
    assert not get_worker_pids()


SCRIPT_WITHOUT_MAIN_GUARD = """
import sys
from dcnn.data.datamodule import ImageData

print("started")
data = ImageData(sys.argv[1], batch_size=4, image_size=8, workers=3, crop="center")
for step, _ in enumerate(data.train_batches(range(10**9))):
    if step == 10:
        print("loading", sorted({"numba", "ffcv"} & set(sys.modules)), flush=True)
"""


@pytest.mark.slow
def test_killed_trainer_leaves_no_process_or_shared_memory(image_directory, tmp_path):
    (script_path := tmp_path / "train.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    with subprocess.Popen(
        [sys.executable, script_path, image_directory], stdout=subprocess.PIPE, text=True
    ) as trainer:
        try:
            assert [trainer.stdout.readline() for _ in range(2)] == ["started\n", "loading []\n"]
            pids = get_child_pids(trainer.pid)
            assert [Path(f"/proc/{pid}/comm").read_text() for pid in pids] == ["dcnn-loader\n"] * 3
            assert not any(
                "/dev/shm" in Path(f"/proc/{pid}/maps").read_text() for pid in {trainer.pid, *pids}
            )
        finally:
            trainer.kill()
        assert trainer.stdout.read() == ""
    wait_until(lambda: not any(map(is_running, pids)))
