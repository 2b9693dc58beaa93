"""A cache on disk for compiled CPU kernels and tuned GPU choices.

Any number of processes may share it. A corrupt entry counts as absent, and a failed write is ignored.
"""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from dcnn.errors import UserError
from dcnn.fileio import atomic_write, get_cache_directory

_DIGEST_BYTES = hashlib.sha256().digest_size


def read(namespace: str, key: str) -> bytes | None:
    try:
        entry = _get_entry_path(namespace, key).read_bytes()
    except OSError:
        return None
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(namespace: str, key: str, content: bytes) -> None:
    with (
        suppress(UserError),
        atomic_write(_get_entry_path(namespace, key), concurrent=True) as temporary_path,
    ):
        temporary_path.write_bytes(hashlib.sha256(content).digest() + content)


@cache
def compute_source_digest() -> str:
    """Return a digest of this package's source, so that a key changes whenever a kernel could have."""
    source_paths = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in source_paths)).hexdigest()


def _get_entry_path(namespace: str, key: str) -> Path:
    return get_cache_directory() / namespace / hashlib.sha256(key.encode()).hexdigest()
