"""The layout of a run directory, its lock, and the rotation of its checkpoints."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import dcnn
from dcnn.checkpoint import Checkpoint, read_checkpoint, save_checkpoint
from dcnn.errors import UserError
from dcnn.run_directory import RunDirectory, find_run_directories
from dcnn.training import fit
from dcnn.training.preflight import run_preflight
from tests.support.runs import make_tiny_recipe

CHECKPOINT = Checkpoint({}, {}, [], {}, {"weight": torch.zeros(100_000)}, None, step=1, history=[{"step": 1}])
HOLD_LOCK_SCRIPT = (
    "import fcntl, sys; f = open(sys.argv[1], 'a'); fcntl.flock(f, fcntl.LOCK_EX); print(flush=True); input()"
)


def test_second_job_is_refused_until_first_is_killed(image_directory, tmp_path):
    command = [sys.executable, "-c", HOLD_LOCK_SCRIPT, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(UserError, match="Another job is writing"):
            fit(make_tiny_recipe(image_directory), tmp_path)
        holder.kill()
    assert fit(make_tiny_recipe(image_directory, {"trainer.max_steps": 1}), tmp_path).finished


def test_failed_write_changes_no_checkpoint(tmp_path):
    directory = RunDirectory(tmp_path)
    save_checkpoint(directory, CHECKPOINT, is_best=True)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .* Free some space"):
            save_checkpoint(directory, replace(CHECKPOINT, step=2), is_best=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.name: Checkpoint.read(file).step for file in directory.checkpoints.iterdir()} == {
        "last.ckpt": 1,
        "best.ckpt": 1,
    }


@pytest.mark.parametrize("rename_count", range(5))
def test_kill_between_any_two_renames_leaves_readable_run(tmp_path, rename_count):
    directory = RunDirectory(tmp_path)
    save_checkpoint(directory, CHECKPOINT, is_best=True)
    if (child_pid := os.fork()) == 0:
        countdown = iter(range(rename_count, -1, -1))
        sys.addaudithook(
            lambda event, _: event == "os.rename" and not next(countdown) and signal.raise_signal(9)
        )
        try:
            save_checkpoint(directory, replace(CHECKPOINT, step=2), is_best=True)
        finally:
            os._exit(0)
    assert os.waitpid(child_pid, 0)[1] == signal.SIGKILL
    assert read_checkpoint(tmp_path).step == (2 if rename_count == 4 else 1)
    assert Checkpoint.read(directory.best).step == (2 if rename_count >= 2 else 1)


def test_check_space_rejects_full_disk(tmp_path):
    with pytest.raises(UserError, match="needs about"):
        RunDirectory(tmp_path / "new").check_space(10**15)


def test_startup_error_leaves_no_directory(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        fit(make_tiny_recipe(tmp_path / "nowhere"), tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


def test_reading_checkpoint_runs_no_code(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"format_version": 1, "recipe": MakesDirectory()}, tmp_path / "other.ckpt")
    with pytest.raises(UserError, match="not written by dcnn"):
        Checkpoint.read(tmp_path / "other.ckpt")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["recipe.yaml", "metrics.csv", "status.json", "train.log", "attempts.jsonl"])
def test_user_file_is_never_overwritten(image_directory, tmp_path, name):
    (tmp_path / ".lock").touch()  # as a failed `dcnn check` of version 0.1 left it
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name} exists and is not part of a run"):
        fit(make_tiny_recipe(image_directory), tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_failed_check_and_fit_leave_user_directory_unchanged(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    recipe = make_tiny_recipe(tmp_path / "nowhere")
    for command in (lambda: list(run_preflight(recipe, tmp_path, 1)), lambda: fit(recipe, tmp_path)):
        with pytest.raises(UserError, match="does not exist"):
            command()
        assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_run_without_last_checkpoint_loads_previous(finished_run, tmp_path, caplog):
    directory = RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))
    directory.last.replace(directory.previous)
    actual = dcnn.load(directory.path).state_dict()
    torch.testing.assert_close(actual, dcnn.load(finished_run).state_dict(), rtol=0, atol=0)
    assert "last.ckpt is missing; using previous.ckpt" in caplog.text


def test_find_run_directories_skips_other_directories_and_link_cycles(tmp_path):
    for name in ("b/seed1", "b/seed0", "a", "a/nested"):
        save_checkpoint(RunDirectory(tmp_path / name), CHECKPOINT, is_best=False)
    (tmp_path / "b/recipe.yaml").write_text("base: quickstart")
    (tmp_path / "b/up").symlink_to(tmp_path)
    expected = [tmp_path / name for name in ("a", "b/seed0", "b/seed1")]
    assert [run.path for run in find_run_directories(tmp_path)] == expected
