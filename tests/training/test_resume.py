"""Stopping and resuming on one rank."""

import math
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from timm.models import register_model
from torch import nn

from dcnn.checkpoint import Checkpoint, read_checkpoint
from dcnn.errors import UserError
from dcnn.training import fit, resume
from tests.support.runs import (
    SIMPLE_MODEL_OVERRIDES,
    SendSignalCallback,
    assert_same_run,
    make_tiny_recipe,
    read_metrics,
)


@pytest.fixture(scope="module")
def reference_run(image_directory, tmp_path_factory):
    run = tmp_path_factory.mktemp("reference")
    assert fit(make_tiny_recipe(image_directory), run).finished
    return run


@pytest.fixture
def run_copy(reference_run, tmp_path):
    return Path(shutil.copytree(reference_run, tmp_path / "run"))


@pytest.mark.parametrize(
    ("step", "hook", "signal_number", "expected_step"),
    [
        (0, "on_fit_start", signal.SIGUSR1, 1),
        (3, "on_train_batch_end", signal.SIGINT, 3),
        (4, "on_train_batch_end", signal.SIGTERM, 4),
        (4, "on_validation_start", signal.SIGTERM, 4),
        (4, "on_validation_batch_start", signal.SIGUSR1, 4),
        (6, "on_train_batch_end", signal.SIGTERM, 6),
        (8, "on_validation_batch_start", signal.SIGTERM, 8),
    ],
)
def test_resume_is_bit_exact(
    image_directory, reference_run, tmp_path, step, hook, signal_number, expected_step
):
    result = fit(
        make_tiny_recipe(image_directory), tmp_path, callbacks=[SendSignalCallback(step, hook, signal_number)]
    )
    assert (result.finished, result.step, read_checkpoint(tmp_path).step) == (
        False,
        expected_step,
        expected_step,
    )
    assert resume(tmp_path, {"data.workers": 2}).finished
    assert_same_run(reference_run, tmp_path)


@pytest.mark.parametrize(
    "overrides",
    [
        {"optim.name": "adam", "optim.lr": 0.001, "trainer.accumulate_grad_batches": 2},
        {"optim.name": "adadelta", "averaging.kind": "mean", "averaging.start": 0.3},
        {
            "trainer.precision": "bf16-mixed",
            "trainer.gradient_clip_val": 1,
            "averaging.recalibration_batches": 0,
        },
        {"trainer.precision": "16-mixed", "trainer.gradient_clip_val": 1, "trainer.max_steps": 6},
        {"data.train_sizes": [[0, 32], [1, 40]], "model.freeze": ["features.conv1*"]},
    ],
    ids=lambda overrides: str(next(iter(overrides.values()))),
)
def test_resume_is_bit_exact_under_other_settings(image_directory, tmp_path, overrides):
    recipe = make_tiny_recipe(image_directory, overrides)
    fit(recipe, tmp_path / "reference")
    assert not fit(recipe, tmp_path / "stopped", callbacks=[SendSignalCallback(5)]).finished
    assert fit(recipe, tmp_path / "stopped").finished
    assert_same_run(tmp_path / "reference", tmp_path / "stopped")


def test_periodic_checkpoint_survives_crash(image_directory, reference_run, tmp_path):
    class CrashCallback(Callback):
        required_on_resume = False

        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:
                raise MemoryError

    with pytest.raises(MemoryError):
        fit(
            make_tiny_recipe(image_directory, {"trainer.checkpoint_minutes": 0}),
            tmp_path,
            callbacks=[CrashCallback()],
        )
    assert read_checkpoint(tmp_path).step in (1, 2)
    fit(make_tiny_recipe(image_directory), tmp_path)
    assert_same_run(reference_run, tmp_path)


def test_finished_run_is_not_saved_again(image_directory, reference_run, run_copy):
    expected_mtime_ns = (run_copy / "checkpoints/last.ckpt").stat().st_mtime_ns
    (run_copy / "metrics.csv").unlink()
    result = fit(make_tiny_recipe(image_directory), run_copy)
    assert result.finished
    assert result.metrics == read_checkpoint(reference_run).history[-1]
    assert (run_copy / "checkpoints/last.ckpt").stat().st_mtime_ns == expected_mtime_ns
    assert read_metrics(run_copy) == read_metrics(reference_run)


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-999], lambda data: data[:9999] + b"\xff" * 9 + data[10008:]]
)
def test_corrupt_last_checkpoint_falls_back_to_previous(reference_run, run_copy, caplog, corrupt):
    last_path = run_copy / "checkpoints/last.ckpt"
    last_path.write_bytes(corrupt(last_path.read_bytes()))
    assert resume(run_copy).finished
    assert "corrupt; using previous.ckpt, at step 4" in caplog.text
    assert_same_run(reference_run, run_copy)
    assert Checkpoint.read(run_copy / "checkpoints/previous.ckpt").step == 4


def test_run_with_only_corrupt_checkpoints_does_not_restart(image_directory, run_copy):
    for file in (run_copy / "checkpoints").iterdir():
        file.write_bytes(b"")
    with pytest.raises(UserError, match=r"last\.ckpt is corrupt"):
        fit(make_tiny_recipe(image_directory), run_copy)


def test_other_settings_are_refused_by_name(image_directory, run_copy):
    with pytest.raises(UserError, match=r"optim\.lr was 0\.02 and is now 0\.5"):
        fit(make_tiny_recipe(image_directory, {"optim.lr": 0.5}), run_copy)
    with pytest.raises(UserError, match="change its length with: dcnn resume"):
        fit(make_tiny_recipe(image_directory, {"trainer.max_epochs": 3}), run_copy)
    with pytest.raises(UserError, match="seed was 0 and is now 1"):
        resume(run_copy, {"seed": 1})


def test_extension_follows_longer_schedule_and_keeps_best(reference_run, run_copy):
    assert resume(run_copy, {"trainer.max_steps": 14}).step == 14
    assert read_metrics(run_copy)[:2] == read_metrics(reference_run)
    history = read_checkpoint(run_copy).history
    assert history[2]["lr"] == pytest.approx(0.02 * (1 + math.cos(math.pi * 9 / 12)) / 2)
    best_row = max(history, key=lambda row: (row["val_top1_averaged"], -row["val_loss_averaged"]))
    assert Checkpoint.read(run_copy / "checkpoints/best.ckpt").step == best_row["step"]
    with pytest.raises(UserError, match="gives 4 total steps, but the checkpoint is at step 14"):
        resume(run_copy, {"trainer.max_epochs": 1})


def test_best_checkpoint_survives_worse_epochs_after_resume(image_directory, run_copy):
    class CorruptAverageCallback(Callback):
        def on_validation_start(self, trainer, module):
            module.average.model.get_classifier().bias.data[0] += 100

    best = (run_copy / "checkpoints/best.ckpt").read_bytes()
    resume(run_copy, {"trainer.max_epochs": 3}, callbacks=[CorruptAverageCallback()])
    assert (run_copy / "checkpoints/best.ckpt").read_bytes() == best


def test_older_checkpoint_continues_in_new_directory(reference_run, run_copy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = resume(run_copy / "checkpoints/previous.ckpt")
    assert result.directory == Path("runs/dcnn_vgg11-seed0-from-step4")
    assert_same_run(reference_run, result.directory)
    assert resume(run_copy / "checkpoints/last.ckpt").directory == run_copy


def test_run_cannot_end_at_its_mid_epoch_stop(image_directory, tmp_path):
    step = fit(make_tiny_recipe(image_directory), tmp_path, callbacks=[SendSignalCallback(2)]).step
    with pytest.raises(UserError, match=r"Increase trainer\.max_epochs"):
        resume(tmp_path, {"trainer.max_steps": step})
    assert resume(tmp_path, {"trainer.max_steps": step + 1}).finished


def test_older_checkpoint_is_refused_in_its_own_run(run_copy):
    expected_content = (run_copy / "checkpoints/last.ckpt").read_bytes()
    with pytest.raises(UserError, match=r"holds a run at step 8, which continuing .*previous\.ckpt"):
        resume(run_copy / "checkpoints/previous.ckpt", out=run_copy)
    assert (run_copy / "checkpoints/last.ckpt").read_bytes() == expected_content


def test_branch_continues_under_same_command_only(reference_run, run_copy, tmp_path):
    checkpoint_path, branch_directory = run_copy / "checkpoints/previous.ckpt", tmp_path / "branch"
    assert resume(checkpoint_path, out=branch_directory, callbacks=[SendSignalCallback(6)]).step == 6
    with pytest.raises(UserError, match="holds a run at step 6"):
        resume(run_copy, out=branch_directory)
    assert resume(
        checkpoint_path, out=branch_directory, callbacks=[SendSignalCallback(5)]
    ).finished  # step 5 is not repeated
    assert_same_run(reference_run, branch_directory)


@pytest.mark.slow
def test_shortened_run_ends_with_float32_validation(image_directory, tmp_path):
    recipe = make_tiny_recipe(image_directory, SIMPLE_MODEL_OVERRIDES | {"trainer.precision": "bf16-mixed"})
    fit(recipe, tmp_path, callbacks=[SendSignalCallback(5)])
    previous_path = tmp_path / "checkpoints/previous.ckpt"
    assert Checkpoint.read(previous_path).history[-1]["eval_bits"] == 16
    result = resume(previous_path, {"trainer.max_epochs": 1}, tmp_path / "shorter")
    assert (result.finished, result.step, result.metrics["eval_bits"]) == (True, 4, 32)
    assert [row["eval_bits"] for row in read_metrics(resume(tmp_path).directory)] == ["16", "32"]


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("model", "loss", {"class_path": "unittest.mock.Mock"}),
        ("data", "transform", {"class_path": "unittest.mock.Mock"}),
        ("trainer", "callbacks", [{"class_path": "unittest.mock.Mock"}]),
    ],
)
def test_checkpoint_cannot_construct_a_class_of_an_imported_library(
    run_copy, monkeypatch, section, key, value
):
    monkeypatch.setattr("unittest.mock.Mock.__init__", lambda _: pytest.fail("The class was constructed."))
    checkpoint = read_checkpoint(run_copy)
    checkpoint.recipe[section][key] = value
    checkpoint.save(run_copy / "checkpoints" / "last.ckpt")
    with pytest.raises(UserError, match=r"`imports=unittest\.mock`"):
        resume(run_copy, {"trainer.max_steps": 100})


@register_model
def masked_linear(num_classes, in_chans=3, **_):
    return MaskedLinear(in_chans, num_classes)


class MaskedLinear(nn.Linear):
    def __init__(self, channel_count, class_count):
        super().__init__(channel_count, class_count)
        self.register_buffer("mask", torch.tensor([-math.inf] + [0] * (channel_count - 1)))

    def forward(self, images):
        return super().forward((images.mean((2, 3)) + self.mask).exp())


def test_infinite_constant_is_neither_averaged_nor_taken_for_divergence(image_directory, tmp_path):
    overrides = {"model.name": "masked_linear", "model.args": None}
    result = fit(make_tiny_recipe(image_directory), tmp_path, overrides=overrides)
    assert math.isfinite(result.metrics["val_loss_averaged"])
    assert read_checkpoint(tmp_path).state_dict_ema["mask"].tolist() == [-math.inf, 0, 0]
