import json

import pytest

from dcnn.checkpoint import read_checkpoint
from dcnn.cli.main import main
from dcnn.run_directory import RunDirectory
from dcnn.run_status import RunStatus, write_status
from tests.support.trained_models import run_cli, run_cli_expect_error, run_cli_json


@pytest.fixture
def sweep(tmp_path, image_directory):
    """The arguments of a sweep over a recipe of two steps."""
    recipe = {
        "model": {"name": "cnn_cifar", "args": {"width": 1 / 32}},
        "data": {"path": str(image_directory), "image_size": 16, "batch_size": 6, "in_memory": True},
        "trainer": {"max_steps": 2, "accelerator": "cpu", "logger": []},
    }
    (tmp_path / "tiny.yaml").write_text(json.dumps(recipe))
    return ["sweep", str(tmp_path / "tiny.yaml"), "--out", str(tmp_path / "runs")]


@pytest.mark.slow
def test_sweep_skips_finished_runs_and_continues_after_a_failure(capsys, sweep, tmp_path):
    sweep += ["--grid", "optim.lr=0.1,1e38,0.2"]
    run_cli(capsys, *sweep, "--index", 0)
    finished_directory = RunDirectory(tmp_path / "runs" / "tiny-lr=0.1-seed0")
    attempts_text = finished_directory.attempts_file.read_text()

    assert main(sweep) == 1
    assert "2 finished, 1 failed" in capsys.readouterr().out
    statuses = run_cli_json(capsys, "status", tmp_path / "runs")
    assert [status["state"] for status in statuses] == ["finished", "finished", "failed"]
    assert "NaN" in statuses[2]["error"]
    assert finished_directory.attempts_file.read_text() == attempts_text
    assert read_checkpoint(tmp_path / "runs" / "tiny-lr=0.2-seed0").recipe["optim"]["lr"] == 0.2
    assert "other settings" in run_cli_expect_error(capsys, *sweep, "--data.batch_size", 4)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("model.name=cnn_cifar,cnn_cfiar", "Did you mean cnn_cifar"),
        ("data.batch_size=6,600", "batch_size=600-seed0: "),
    ],
)
def test_sweep_validates_every_combination_before_it_starts_any(capsys, sweep, tmp_path, entry, message):
    assert message in run_cli_expect_error(capsys, *sweep, "--grid", entry)
    assert not list(tmp_path.glob("runs/*"))


def test_sweep_reports_a_process_that_is_killed_at_start_up(capsys, sweep, tmp_path, monkeypatch):
    monkeypatch.setattr("dcnn.experiments.sweep.FIT_COMMAND", ("sh", "-c", "kill -KILL $$"))
    write_status(RunDirectory(tmp_path / "runs" / "tiny-seed1"), RunStatus("stopped"))
    assert main([*sweep, "--seeds", "2"]) == 1
    statuses = run_cli_json(capsys, "status", tmp_path / "runs")
    assert [(status["state"], status["error"][:18]) for status in statuses] == [
        ("failed", "killed by signal 9")
    ] * 2


def test_dry_run_lists_the_indices_and_writes_nothing(capsys, sweep, tmp_path):
    lines = run_cli(capsys, *sweep, "--seeds", 2, "--dry_run").out.splitlines()
    assert [line.split() for line in lines[1:]] == [
        [str(i), str(tmp_path / "runs" / f"tiny-seed{i}")] for i in (0, 1)
    ]
    assert not list(tmp_path.glob("runs/*"))


def test_array_task_that_fails_at_start_up_shows_in_status(capsys, sweep, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "12")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    run_cli_expect_error(capsys, *sweep, "--index", 1, "--data.path", tmp_path / "missing")
    (status,) = run_cli_json(capsys, "status", tmp_path / "runs")
    assert (status["state"], status["slurm_job_id"]) == ("failed", "12_1")
    assert str(tmp_path / "missing") in status["error"]
    run_cli(capsys, *sweep, "--dry_run", "--index", 1)
