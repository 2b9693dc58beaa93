"""What a run records about itself: status.json, train.log, attempts.jsonl and TensorBoard events."""

import json
import logging
import os
import shutil
import subprocess

import pytest
import torch
from lightning.pytorch import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dcnn.errors import UserError
from dcnn.run_directory import RunDirectory
from dcnn.run_status import read_status
from dcnn.training import fit, resume
from dcnn.training.reporting.provenance import get_git_commit
from tests.support.runs import SIMPLE_MODEL_OVERRIDES, SendSignalCallback, make_tiny_recipe


@pytest.fixture
def recipe(image_directory):
    return make_tiny_recipe(image_directory, SIMPLE_MODEL_OVERRIDES | {"data.workers": 0})


class CallAtStepCallback(Callback):
    required_on_resume = False

    def __init__(self, step, function):
        self.step, self.function = step, function

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.function()


@pytest.mark.slow
def test_run_records_status_log_and_every_attempt(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    monkeypatch.setenv("SOME_TOKEN", "secret-value")
    monkeypatch.setattr("dcnn.training.runner.requeue_if_interrupted", lambda reason: None)
    directory, statuses = RunDirectory(tmp_path), []
    observer = CallAtStepCallback(0, lambda: statuses.append(read_status(directory)))
    fit(recipe, tmp_path, callbacks=[observer, SendSignalCallback(5)])
    statuses.append(read_status(directory))
    with pytest.raises(UserError, match="other settings"):
        fit(recipe, tmp_path, overrides={"seed": 1})
    assert read_status(directory) == statuses[-1]
    with pytest.raises(ZeroDivisionError):
        resume(tmp_path, callbacks=[CallAtStepCallback(7, lambda: 1 / 0)])
    statuses.append(read_status(directory))
    result = resume(tmp_path)
    statuses.append(read_status(directory))

    assert [(status.state, status.step, status.total_steps) for status in statuses] == [
        ("running", 0, 8),
        ("stopped", 5, 8),
        ("failed", 5, 8),
        ("finished", 8, 8),
    ]
    assert statuses[2].error == "ZeroDivisionError: division by zero"
    assert (statuses[3].metrics, statuses[3].slurm_job_id) == (result.metrics, "17")
    attempts = [json.loads(line) for line in directory.attempts_file.read_text().splitlines()]
    assert [(attempt["first_step"], attempt["last_step"], attempt["state"]) for attempt in attempts] == [
        (0, 5, "stopped"),
        (5, 5, "failed"),
        (5, 8, "finished"),
    ]
    assert attempts[0]["versions"]["torch"] == torch.__version__.partition("+")[0]
    log = directory.log_file.read_text()
    for text in ("Starting", "epoch 1/2", "stopped at step 5", "Traceback", "Continuing", "epoch 2/2"):
        assert text in log
    assert not any(b"secret-value" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_fit_restores_process_wide_state(recipe, tmp_path):
    def get_state():
        loggers = map(logging.getLogger, ("dcnn", "dcnn.training.reporting.progress", "lightning.pytorch"))
        logger_states = [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers]
        torch_state = torch.are_deterministic_algorithms_enabled(), torch.get_rng_state().tolist()
        return logger_states, dict(os.environ), torch_state

    expected = get_state()
    fit(recipe, tmp_path, overrides={"trainer.max_steps": 1})
    assert get_state() == expected


@pytest.mark.parametrize(("level", "is_shown"), [(logging.NOTSET, True), (logging.WARNING, False)])
def test_log_file_has_progress_at_any_log_level(recipe, tmp_path, caplog, level, is_shown):
    caplog.set_level(level, "dcnn")
    caplog.handler.setLevel(logging.NOTSET)
    fit(recipe, tmp_path, overrides={"trainer.max_steps": 1, "trainer.enable_progress_bar": True})
    assert "epoch 1/1" in (tmp_path / "train.log").read_text()
    assert ("epoch 1/1" in caplog.text) == is_shown


def test_git_commit_marks_changed_checkout(tmp_path):
    def run_git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    assert get_git_commit(tmp_path) is None
    (tmp_path / "model.py").write_text("width = 1")
    (tmp_path / "untracked").mkdir()
    for arguments in (["init"], ["add", "model.py"], ["commit", "-m", "Add a model"]):
        run_git(*arguments)
    commit = run_git("log", "--format=%H")
    assert (get_git_commit(tmp_path), get_git_commit(tmp_path / "untracked")) == (commit, None)
    (tmp_path / "model.py").write_text("width = 22")
    assert get_git_commit(tmp_path) == f"{commit}-dirty"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_deleted_tensorboard_directory_is_recreated(recipe, tmp_path):
    events_directory = tmp_path / "tensorboard"
    remover = CallAtStepCallback(6, lambda: shutil.move(events_directory, tmp_path / "removed"))
    overrides = {"trainer.logger": "tensorboard", "trainer.log_every_n_steps": 1}
    assert fit(recipe, tmp_path, overrides=overrides, callbacks=[remover]).finished
    events = EventAccumulator(str(events_directory)).Reload()
    assert [event.step for event in events.Scalars("batch_loss")][-2:] == [6, 7]


@pytest.mark.parametrize(("limit", "is_partial"), [(1, True), (2, False)])
def test_limited_validation_is_marked(recipe, tmp_path, limit, is_partial):
    result = fit(recipe, tmp_path, overrides={"trainer.limit_val_batches": limit, "trainer.max_steps": 1})
    directory = RunDirectory(tmp_path)
    for row in (result.metrics, directory.read_metrics()[-1], read_status(directory).metrics):
        assert ("limit_val_batches" in row) == is_partial
    for text in (*result.format_metrics(), directory.log_file.read_text()):
        assert ("partial: limit_val_batches=1" in text) == is_partial
