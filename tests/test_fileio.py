"""Atomic writes, overwrite protection and the directory lock, with real processes."""

import errno
import fcntl
import json
import multiprocessing
import os
import signal
import socket
import time
from contextlib import contextmanager

import pytest

from dcnn import fileio
from dcnn.errors import UserError
from dcnn.fileio import (
    atomic_write,
    check_directory_replaceable,
    check_replaceable,
    get_cache_directory,
    is_directory_locked,
    lock_directory,
)

FORK_CONTEXT = multiprocessing.get_context("fork")


def raise_not_supported(*_):
    raise OSError(524, "Unknown error 524")  # NERSC's home directories


@pytest.fixture(params=["cluster-wide", "node-local", "unsupported"])
def lock_support(request, monkeypatch):
    """Emulate what a file system does with fcntl locks. With node-local locks, each process is a node."""
    monkeypatch.setattr(fileio, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(fileio, "LEASE_SECONDS", 2.0)
    if request.param != "cluster-wide":
        lock_function = raise_not_supported if request.param == "unsupported" else lambda *_: None
        monkeypatch.setattr(fcntl, "lockf", lock_function)
        monkeypatch.setattr(os, "lockf", lock_function)
        monkeypatch.setattr(fcntl, "flock", lock_function)
    if request.param == "node-local":
        monkeypatch.setattr(socket, "gethostname", lambda: f"node{os.getpid()}.cluster")
    return request.param


@contextmanager
def hold_lock_in_child(directory):
    locked = FORK_CONTEXT.Event()

    def hold_lock():
        with lock_directory(directory, wait=False):
            locked.set()
            signal.pause()

    holder = FORK_CONTEXT.Process(target=hold_lock)
    holder.start()
    try:
        assert locked.wait(60)
        yield
    finally:
        holder.kill()
        holder.join()


def test_lock_excludes_second_process_until_holder_is_killed(tmp_path, lock_support):
    assert not is_directory_locked(tmp_path)
    with hold_lock_in_child(tmp_path):
        assert is_directory_locked(tmp_path)
        with pytest.raises(UserError, match="Another job is writing"), lock_directory(tmp_path, wait=False):
            pass
        assert is_directory_locked(tmp_path)
    if lock_support != "node-local":  # there, the lease must expire first
        assert not is_directory_locked(tmp_path)
    with lock_directory(tmp_path, wait=False):
        assert is_directory_locked(tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("lock_support")
def test_lock_serializes_concurrent_increments(tmp_path):
    counter_path = tmp_path / "counter"
    counter_path.write_text("0")

    def increment():
        for _ in range(4):
            with lock_directory(tmp_path, wait=True):
                value = int(counter_path.read_text())
                time.sleep(0.005)
                counter_path.write_text(str(value + 1))

    processes = [FORK_CONTEXT.Process(target=increment) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert counter_path.read_text() == "16"


def test_lock_survives_query_and_second_attempt_in_same_process(tmp_path):
    with lock_directory(tmp_path, wait=False):
        assert is_directory_locked(tmp_path)
        with pytest.raises(UserError, match="Another job is writing"), lock_directory(tmp_path, wait=False):
            pass
        observer = FORK_CONTEXT.Process(target=lambda: os._exit(is_directory_locked(tmp_path)))
        observer.start()
        observer.join()
        assert observer.exitcode == 1


def test_lock_removes_only_directory_that_it_created(tmp_path):
    with lock_directory(tmp_path / "new", wait=False), lock_directory(tmp_path, wait=False):
        pass
    assert list(tmp_path.iterdir()) == []


def test_atomic_write_fails_after_lease_was_taken_over(tmp_path):
    with lock_directory(tmp_path, wait=False):
        next(tmp_path.glob(".lock.*")).unlink()
        with (
            pytest.raises(UserError, match="lost its lock"),
            atomic_write(tmp_path / "a/b") as temporary_path,
        ):
            temporary_path.touch()


def test_atomic_write_keeps_old_content_on_failure(tmp_path):
    (tmp_path / "file").write_text("old")

    def write_until_disk_is_full():
        with atomic_write(tmp_path / "file") as temporary_path:
            temporary_path.write_text("new")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match="No space left"):
        write_until_disk_is_full()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_concurrent_atomic_writes_do_not_mix(tmp_path):
    path = tmp_path / "file"
    with atomic_write(path, concurrent=True) as first_path:
        first_path.write_text("first")
        with atomic_write(path, concurrent=True) as second_path:
            second_path.write_text("second")
        assert path.read_text() == "second"
    assert path.read_text() == "first"


def test_check_replaceable_accepts_only_absent_empty_and_signed_files(tmp_path):
    for name, content in {"empty": "", "signed": "# dcnn marker", "foreign": "notes"}.items():
        (tmp_path / name).write_text(content)
    (tmp_path / "directory").mkdir()
    (tmp_path / "dangling").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")
    for name in ("absent", "empty", "signed"):
        check_replaceable(tmp_path / name, "dcnn marker", "a report")
    for name in ("foreign", "directory", "dangling", "pipe"):
        with pytest.raises(UserError, match=f"{name} exists and is not a report"):
            check_replaceable(tmp_path / name, "dcnn marker", "a report")


@pytest.mark.parametrize("config", [None, "not JSON", "[]", '{"dcnn": 1}', '{"dcnn": {"format": 2}}'])
def test_check_directory_replaceable_protects_foreign_files(tmp_path, config):
    def check_export():
        def is_export(directory):
            return json.loads((directory / "config.json").read_text())["dcnn"]["format"] == 1

        check_directory_replaceable(tmp_path, ["*.bin", "config.json"], is_export, "an export")

    (tmp_path / "README").write_text("unrelated")
    check_export()
    (tmp_path / "model.bin").write_text("weights")
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(UserError, match=r"model\.bin exists and is not part of an export"):
        check_export()
    (tmp_path / "config.json").write_text('{"dcnn": {"format": 1}}')
    check_export()


def test_cache_directory_follows_xdg_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert get_cache_directory() == tmp_path / ".cache/dcnn"
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch/cache")
    assert get_cache_directory().as_posix() == "/scratch/cache/dcnn"
