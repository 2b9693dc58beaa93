"""Atomic writes, overwrite protection and directory locks. Importing this module does not import torch."""

import errno
import fcntl
import os
import random
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dcnn.errors import UserError

LOCK_NAME = ".lock"
HEARTBEAT_SECONDS = 5.0
LEASE_SECONDS = 30.0
MARKER_SEARCH_BYTES = 512

_LOCK_HELD_ERRNOS = (errno.EAGAIN, errno.EACCES)
_LOCK_POLL_SECONDS = 0.1
# By process id and resolved directory. fcntl locks do not exclude the threads of one process.
_held_leases: dict[tuple[int, Path], Path] = {}


def get_cache_directory() -> Path:
    """Return $XDG_CACHE_HOME/dcnn, by default ~/.cache/dcnn. The directory may not exist yet."""
    # Unlike Path.expanduser(), this does not raise for a container user who has no home directory.
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "dcnn")  # noqa: PTH111


@contextmanager
def atomic_write(destination: Path, *, concurrent: bool = False) -> Iterator[Path]:
    """Yield a temporary path beside `destination`, then sync that file and rename it to `destination`.

    The temporary name is fixed, so the next write replaces what a killed process left. With `concurrent`,
    it is unique, so several processes may write one destination. An OSError is raised as a UserError.
    """
    suffix = f".{uuid.uuid4().hex}.partial" if concurrent else ".partial"
    partial_path = destination.with_name(f".{destination.name}{suffix}")
    try:
        _check_lease(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial_path
            _fsync_path(partial_path)
            partial_path.replace(destination)
        finally:
            partial_path.unlink(missing_ok=True)
        _fsync_path(destination.parent)
    except OSError as error:
        raise UserError(
            f"Cannot write {destination}: {error.strerror or error}. Free some space or choose another path."
        ) from error


def remove_partial_files(directory: Path, pattern: str) -> None:
    """Delete the temporary files of killed writers of `pattern`. The caller must hold the directory lock."""
    for partial_path in directory.glob(f".{pattern}.partial"):
        partial_path.unlink()


def require_disk_space(directory: Path, required_bytes: int) -> None:
    """Raise a UserError if the file system of `directory`, which need not exist, has less free space."""
    from rich.filesize import decimal

    directory = directory.absolute()
    existing_path = next(path for path in (directory, *directory.parents) if path.exists())
    if required_bytes > (free_bytes := shutil.disk_usage(existing_path).free):
        raise UserError(
            f"{directory} needs about {decimal(required_bytes)}, but only {decimal(free_bytes)} are free. "
            "Free some space or choose another path."
        )


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_replaceable(path: Path, signature: str | Callable[[Path], bool], kind: str) -> None:
    """Raise a UserError unless `path` is absent, an empty file, or a file of this kind that dcnn wrote.

    Every command calls this for each output file before it starts its work.

    Args:
        path: The output file.
        signature: Text within the first MARKER_SEARCH_BYTES of such a file, or a predicate on `path`.
            A predicate may raise ValueError, LookupError or TypeError on a file of another format.
        kind: The kind of output, for the error message, such as "a report".
    """
    try:
        if not os.path.lexists(path) or (path.is_file() and _is_empty_or_has_signature(path, signature)):
            return
    except OSError as error:
        raise UserError(f"Cannot check {path}: {error.strerror}. Choose another output path.") from error
    raise UserError(
        f"{path} exists and is not {kind} that dcnn wrote, so its content would be lost. "
        "Choose another output path, or remove it."
    )


def check_directory_replaceable(
    directory: Path, patterns: Iterable[str], is_own_output: Callable[[Path], bool], kind: str
) -> None:
    """Apply `check_replaceable` to the files of an output directory that match the glob `patterns`.

    `is_own_output(directory)` decides for all of them. Other files are never written, so they may exist.
    """
    if os.path.lexists(directory) and not directory.is_dir():
        raise UserError(f"{directory} exists and is not a directory. Choose another output path.")
    for pattern in patterns:
        for path in sorted(directory.glob(pattern)):
            check_replaceable(path, lambda _: is_own_output(directory), f"part of {kind}")


def _is_empty_or_has_signature(path: Path, signature: str | Callable[[Path], bool]) -> bool:
    if path.stat().st_size == 0:
        return True
    if isinstance(signature, str):
        with path.open("rb") as file:
            return signature.encode() in file.read(MARKER_SEARCH_BYTES)
    with suppress(ValueError, LookupError, TypeError, FileNotFoundError):
        return signature(path)
    return False


@contextmanager
def lock_directory(directory: Path, wait: bool) -> Iterator[None]:
    """Create `directory` and exclude all other processes, on any node, until the block or the process ends.

    The lock is an fcntl lock on LOCK_NAME, which the kernel releases when the process dies. Some file
    systems have no such locks, or keep them local to a node, so the holder also touches a lease file every
    HEARTBEAT_SECONDS. The lease of a process that was killed on another node expires after LEASE_SECONDS.
    Both files are removed on release.

    Args:
        directory: The directory to lock.
        wait: Whether to wait for another holder. If false, another holder raises a UserError, and a
            directory that this call created is removed again if it stayed empty.
    """
    key, is_new = (os.getpid(), directory.resolve()), not directory.exists()
    lease_path = key[1] / f"{LOCK_NAME}.{socket.gethostname()}.{os.getpid()}.{uuid.uuid4().hex[:8]}"
    while _held_leases.setdefault(key, lease_path) != lease_path:
        _wait_or_raise(directory, wait)
    try:
        descriptor = _acquire_lock(directory, lease_path, wait)
        release_event = threading.Event()
        heartbeat_thread = threading.Thread(
            target=_renew_lock, args=(descriptor, lease_path, release_event), daemon=True
        )
        heartbeat_thread.start()
        try:
            yield
        finally:
            release_event.set()
            heartbeat_thread.join()
            # In this order, a process that finds no lease also finds that its lock file was unlinked.
            with suppress(OSError):
                if lease_path.exists():
                    lease_path.with_name(LOCK_NAME).unlink(missing_ok=True)
                    lease_path.unlink()
            os.close(descriptor)
            if is_new and not wait:
                with suppress(OSError):
                    lease_path.parent.rmdir()
    finally:
        del _held_leases[key]


def is_directory_locked(directory: Path) -> bool:
    """Return whether a live process holds `lock_directory(directory)`. Takes no lock and writes nothing."""
    if not (directory / LOCK_NAME).exists():
        return False
    # Closing any descriptor of the lock file would release this process's own lock.
    if (os.getpid(), directory.resolve()) in _held_leases:
        return True
    has_kernel_locks = True
    try:
        with (directory / LOCK_NAME).open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except OSError as error:
                if error.errno in _LOCK_HELD_ERRNOS:
                    return True
                raise
    except OSError:
        has_kernel_locks = False
    return bool(_read_live_leases(directory, has_kernel_locks))


def _acquire_lock(directory: Path, lease_path: Path, wait: bool) -> int:
    """Return the descriptor of the lock file once this process holds its lock and the only live lease."""
    lock_path = directory / LOCK_NAME
    while True:
        descriptor = None
        try:
            directory.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o666)
            _check_no_flock(descriptor)
            has_kernel_locks = _try_kernel_lock(descriptor)
            # A heartbeat proves that the holder is alive. Without one, its lease expires during this loop.
            initial_leases = leases = _read_live_leases(directory, has_kernel_locks)
            while leases:
                _wait_or_raise(directory, wait or leases.items() <= initial_leases.items())
                leases = _read_live_leases(directory, has_kernel_locks)
            lease_path.touch()
            is_only_lease = _read_live_leases(directory, has_kernel_locks).keys() <= {lease_path.name}
            if is_only_lease and os.path.samestat(os.fstat(descriptor), lock_path.stat()):
                for expired_path in set(lease_path.parent.glob(f"{LOCK_NAME}.*.*.*")) - {lease_path}:
                    expired_path.unlink(missing_ok=True)
                locked_descriptor, descriptor = descriptor, None
                return locked_descriptor
            lease_path.unlink()
            time.sleep(random.SystemRandom().uniform(0, _LOCK_POLL_SECONDS))  # both contenders back off
        except BlockingIOError:
            _wait_or_raise(directory, wait)
        except OSError as error:
            if descriptor is None or error.errno not in (errno.ENOENT, errno.ESTALE):  # else just released
                raise UserError(
                    f"Cannot write to {directory}: {error.strerror}. Choose another path."
                ) from error
        finally:
            if descriptor is not None:
                lease_path.unlink(missing_ok=True)
                os.close(descriptor)


def _check_no_flock(descriptor: int) -> None:
    """Raise BlockingIOError if a job of version 0.1, which used flock, is still writing to the directory."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:
        if isinstance(error, BlockingIOError):
            raise


def _try_kernel_lock(descriptor: int) -> bool:
    """Lock a file, or return False if its file system has no locks. Raises BlockingIOError if it is held."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _LOCK_HELD_ERRNOS:
            raise BlockingIOError from error
        return False
    return True


def _read_live_leases(directory: Path, has_kernel_locks: bool) -> dict[str, float]:
    """Return the heartbeat time by file name for the leases of holders that the kernel does not know."""
    leases = {}
    for path in directory.glob(f"{LOCK_NAME}.*.*.*"):
        host, pid, _ = path.name.removeprefix(f"{LOCK_NAME}.").rsplit(".", 2)
        with suppress(FileNotFoundError, ProcessLookupError, ValueError):
            if host == socket.gethostname():
                if has_kernel_locks:
                    continue
                with suppress(PermissionError):  # the process exists, but belongs to another user
                    os.kill(int(pid), 0)
            with path.open("rb") as file:  # NFS revalidates its cached attributes on open
                heartbeat_time = os.fstat(file.fileno()).st_mtime
            if time.time() - heartbeat_time < LEASE_SECONDS:
                leases[path.name] = heartbeat_time
    return leases


def _renew_lock(descriptor: int, lease_path: Path, release_event: threading.Event) -> None:
    while not release_event.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):
            os.utime(lease_path)
            _try_kernel_lock(descriptor)  # code that copies the directory closes the file, which unlocks it


def _check_lease(destination: Path) -> None:
    """Keep a holder that was suspended until its lease expired from overwriting its successor's files."""
    for (pid, directory), lease_path in _held_leases.copy().items():
        if pid == os.getpid() and destination.resolve().is_relative_to(directory) and not lease_path.exists():
            raise UserError(f"This job lost its lock on {directory}: another job took it, or it was deleted.")


def _wait_or_raise(directory: Path, wait: bool) -> None:
    if not wait:
        raise UserError(f"Another job is writing to {directory}. Wait for it, or choose another path.")
    time.sleep(_LOCK_POLL_SECONDS)
