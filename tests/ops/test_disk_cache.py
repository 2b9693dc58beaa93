"""The cache of machine code: shared, corrupt, or impossible to write."""

import os
import subprocess
import sys

import pytest

from dcnn.ops import disk_cache
from dcnn.ops.codegen import jit
from tests.support.double_conv import ConvTestCase, assert_equals_algorithm_1

TINY_CASE = ConvTestCase((1, 2, 3, 3), 2, (3, 3), (2, 2))


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jit._load_kernel.cache_clear()
    return tmp_path / "dcnn"


def test_corrupt_entry_counts_as_absent(cache_directory):
    disk_cache.write("namespace", "key", b"content")
    assert disk_cache.read("namespace", "key") == b"content"
    assert disk_cache.read("namespace", "other key") is None
    (entry_path,) = (cache_directory / "namespace").iterdir()
    for corrupt_content in (entry_path.read_bytes()[:-1], b""):
        entry_path.write_bytes(corrupt_content)
        assert disk_cache.read("namespace", "key") is None


def test_kernels_run_with_unwritable_cache(cache_directory):
    cache_directory.write_text("a file, in the way of the directory")
    assert_equals_algorithm_1(TINY_CASE)
    assert cache_directory.read_text() == "a file, in the way of the directory"


@pytest.mark.slow
def test_concurrent_writers_leave_complete_cache(cache_directory, monkeypatch, request):
    script = f"from tests.support.double_conv import *; assert_equals_algorithm_1({TINY_CASE!r})"
    command = [sys.executable, "-c", script]
    processes = [subprocess.Popen(command, cwd=request.config.rootpath, env=os.environ) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len(list((cache_directory / "cpu").iterdir())) == 3
    monkeypatch.delattr(jit, "_compile_ir")
    assert_equals_algorithm_1(TINY_CASE)
