import shutil
import subprocess
import sys

import pytest

from dcnn.run_directory import RunDirectory
from dcnn.run_status import RunStatus, write_status
from tests.support.trained_models import read_last_metrics, run_cli, run_cli_expect_error, run_cli_json

# Holds the lock of a run, as a job does, until it is killed.
HOLD_LOCK_SCRIPT = """
import importlib.util, pathlib, sys
sys.modules["dcnn"] = importlib.util.module_from_spec(importlib.util.find_spec("dcnn"))
from dcnn.fileio import lock_directory
with lock_directory(pathlib.Path(sys.argv[1]), wait=False):
    print(flush=True)
    sys.stdin.read()
"""


def test_status_reports_a_finished_run(capsys, finished_run):
    (status,) = run_cli_json(capsys, "status", finished_run, finished_run.parent)
    expected = {"path": str(finished_run), "state": "finished", "step": 12, "total_steps": 12}
    assert status.items() >= expected.items()
    assert status["top1"] == read_last_metrics(finished_run)["val_top1_averaged"]


def test_status_tells_a_running_job_from_a_killed_one(capsys, tmp_path):
    metrics = {"val_top1": 12.5, "limit_val_batches": 2}
    write_status(RunDirectory(tmp_path), RunStatus("running", 25, 100, metrics, 0.5, slurm_job_id="7_3"))
    command = [sys.executable, "-c", HOLD_LOCK_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        row = run_cli(capsys, "status", tmp_path).out.splitlines()[1].split()
        job.kill()
    assert row[1:] == ["running", "25/100", "25%", "val", "12.50%*", "0:02:30", "7_3"]
    (status,) = run_cli_json(capsys, "status", tmp_path)
    assert (status["state"], status["seconds_left"]) == ("failed", None)
    assert "killed" in status["error"]


@pytest.mark.parametrize(("row_count", "state", "step"), [(3, "finished", 12), (2, "stopped", 8)])
def test_status_infers_the_state_without_a_status_file(
    capsys, finished_run, tmp_path, row_count, state, step
):
    directory = RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))
    directory.status_file.unlink()
    directory.write_metrics(directory.read_metrics()[:row_count])
    (status,) = run_cli_json(capsys, "status", tmp_path)
    assert (status["state"], status["step"], status["total_steps"]) == (state, step, 12)


def test_status_sorts_by_value_and_lists_an_unreadable_run(capsys, tmp_path, monkeypatch):
    names = ["a-seed2", "a-seed10", "a-lr=1e-3-seed0", "a-lr=0.125-seed0", "a-lr=0.5-seed0"]
    directories = [RunDirectory(tmp_path / "runs" / name) for name in names]
    for directory in directories:
        write_status(directory, RunStatus("stopped"))
    directories[0].status_file.write_text(directories[0].status_file.read_text()[:60])
    monkeypatch.chdir(tmp_path)
    statuses = run_cli_json(capsys, "status")
    assert [status["path"] for status in statuses] == [f"runs/{name}" for name in names]
    assert [status["state"] for status in statuses] == ["failed"] + ["stopped"] * 4
    assert "does not exist" in run_cli_expect_error(capsys, "status", "elsewhere")


def test_status_does_not_import_torch(finished_run):
    script = "import sys, dcnn_launcher; dcnn_launcher.main(); print({'torch', 'numpy'} & sys.modules.keys())"
    output = subprocess.check_output([sys.executable, "-c", script, "status", finished_run], text=True)
    assert output.splitlines()[-2:] == ["1 finished", "set()"]
