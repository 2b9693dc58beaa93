"""The user's callbacks: their state, their metrics, early stopping, and resuming without them."""

import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)

from dcnn.checkpoint import read_checkpoint
from dcnn.errors import UserError
from dcnn.training import fit, resume
from tests.support.runs import (
    SIMPLE_MODEL_OVERRIDES,
    SendSignalCallback,
    assert_same_run,
    make_tiny_recipe,
    read_metrics,
)

OVERRIDES = SIMPLE_MODEL_OVERRIDES | {"data.workers": 0, "data.batch_size": 12, "trainer.max_epochs": 3}


class StatefulCallback(Callback):
    """Counts its hooks, changes the weights by that count, and logs in every way that Lightning offers."""

    def __init__(self):
        self.hook_count = self.epoch_batch_count = 0

    def state_dict(self):
        return {"hook_count": self.hook_count, "epoch_batch_count": self.epoch_batch_count}

    def load_state_dict(self, state):
        vars(self).update(state)

    def on_train_start(self, trainer, module):
        self.hook_count = 1000 * trainer.global_rank

    def on_train_epoch_start(self, trainer, module):
        self.hook_count += 1
        self.epoch_batch_count = 0
        with torch.no_grad():
            next(module.model.parameters()).mul_(1 - 0.01 * (self.hook_count % 10))

    def on_train_batch_end(self, trainer, module, *_):
        self.hook_count += 1
        self.epoch_batch_count += 1
        step = float(trainer.global_step)
        module.log("last_step", step)
        module.log("mean_step", step, on_step=False, on_epoch=True, batch_size=1)
        module.log("summed_step", step, on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)

    def on_validation_batch_end(self, trainer, module, *_):
        self.hook_count += 1

    def on_validation_epoch_end(self, trainer, module):
        module.log("validated_epoch", float(trainer.current_epoch))

    def on_train_epoch_end(self, trainer, module):
        self.hook_count += 1
        module.log("hook_count", float(self.hook_count), sync_dist=True)
        module.log_dict({"epoch_batch_count": float(self.epoch_batch_count), "lr": -1.0})


@pytest.fixture(scope="module")
def recipe(image_directory):
    return make_tiny_recipe(image_directory, OVERRIDES | {"trainer.check_val_every_n_epoch": 2})


@pytest.fixture(scope="module")
def reference_run(recipe, tmp_path_factory):
    return fit(recipe, tmp_path_factory.mktemp("reference"), callbacks=[StatefulCallback()]).directory


def test_logged_metrics_reach_metrics_file(reference_run):
    columns = ("last_step", "mean_step", "summed_step", "epoch_batch_count", "hook_count", "validated_epoch")
    rows = read_metrics(reference_run)
    assert [[row[column] for column in columns] for row in rows] == [
        ["2.0", "1.5", "3.0", "2.0", "4.0", ""],
        ["4.0", "3.5", "7.0", "2.0", "9.0", "1.0"],
        ["6.0", "5.5", "11.0", "2.0", "14.0", "2.0"],
    ]
    assert all(float(row["lr"]) > 0 for row in rows)


@pytest.mark.slow
def test_stateful_callback_resumes_bit_exactly_from_every_position(recipe, reference_run, tmp_path):
    stop_callbacks = [
        *(SendSignalCallback(step) for step in (1, 2, 3)),
        SendSignalCallback(4, "on_validation_batch_start"),
        SendSignalCallback(4, "on_validation_start"),
        SendSignalCallback(6),
    ]
    for stop_callback, expected_step in zip(stop_callbacks, (1, 2, 3, 4, 4, 6), strict=True):
        result = fit(recipe, tmp_path, callbacks=[StatefulCallback(), stop_callback])
        assert (result.finished, result.step) == (False, expected_step)
    assert resume(tmp_path, callbacks=[StatefulCallback()]).finished
    assert_same_run(reference_run, tmp_path)
    previous_path = reference_run / "checkpoints/previous.ckpt"  # saved after the hooks that end an epoch
    assert_same_run(
        reference_run, resume(previous_path, out=tmp_path / "b", callbacks=[StatefulCallback()]).directory
    )


@pytest.mark.slow
def test_callback_state_is_restored_per_rank(recipe, tmp_path):
    overrides = {"trainer.devices": 2}
    fit(recipe, tmp_path / "reference", overrides=overrides, callbacks=[StatefulCallback()])
    stop_callback = SendSignalCallback(1, number=signal.SIGUSR1, rank=1)
    assert not fit(
        recipe, tmp_path / "run", overrides=overrides, callbacks=[StatefulCallback(), stop_callback]
    ).finished
    assert resume(tmp_path / "run", callbacks=[StatefulCallback()]).metrics["hook_count"] == 514
    assert_same_run(tmp_path / "reference", tmp_path / "run")


def test_resume_without_python_callback_is_refused(reference_run):
    with pytest.raises(UserError, match="trained from Python with the callback StatefulCallback"):
        resume(reference_run, {"trainer.max_epochs": 4})
    assert resume(reference_run).finished  # nothing is left to train


@pytest.mark.slow
def test_early_stopping_counts_across_resume_and_finishes_run(image_directory, tmp_path):
    # No improvement reaches min_delta, so the third validation exhausts the patience.
    arguments = {"monitor": "val_loss", "patience": 2, "min_delta": 1e6}
    callbacks = [{"class_path": "lightning.pytorch.callbacks.EarlyStopping", "init_args": arguments}]
    overrides = {"trainer.max_epochs": 9, "trainer.precision": "bf16-mixed", "trainer.callbacks": callbacks}
    recipe = make_tiny_recipe(image_directory, OVERRIDES | overrides)
    assert not fit(recipe, tmp_path, callbacks=[SendSignalCallback(5)]).finished
    for result in (resume(tmp_path), fit(recipe, tmp_path)):
        assert (result.step, result.finished, result.stopped_early) == (6, True, True)
    assert [row["eval_bits"] for row in read_checkpoint(tmp_path).history] == [16, 16, 32]
    with pytest.raises(UserError, match=r"A callback finished .* at step 6"):
        resume(tmp_path, {"trainer.max_epochs": 20})


def test_should_stop_within_step_finishes_after_that_step(recipe, tmp_path):
    class StopCallback(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop |= trainer.global_step == 2

    overrides = {"trainer.accumulate_grad_batches": 2, "data.batch_size": 6}
    stop = SendSignalCallback(2, "on_validation_start")
    assert not fit(recipe, tmp_path, overrides=overrides, callbacks=[StopCallback(), stop]).finished
    result = resume(tmp_path, callbacks=[StopCallback()])
    assert (result.finished, result.step, result.metrics["epoch"]) == (True, 2, 0.5)
    assert "val_top1" in result.metrics


class PathStateCallback(Callback):
    def state_dict(self):
        return {"path": Path("x")}


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([ModelCheckpoint()], r"Use trainer\.checkpoint_minutes"),
        ([WeightAveraging()], "relies on on_save_checkpoint"),
        ([StochasticWeightAveraging(0.1)], r"Use averaging\.kind"),
        ([PathStateCallback()], "state_dict of the callback PathStateCallback cannot be saved"),
        ([EarlyStopping("val_loss"), EarlyStopping("val_loss")], "2 callbacks have the state_key"),
        ([EarlyStopping], "is no lightning.pytorch.Callback instance"),
    ],
)
def test_unsupported_callback_is_refused_before_first_step(recipe, tmp_path, callbacks, message):
    with pytest.raises(UserError, match=message):
        fit(recipe, tmp_path, callbacks=callbacks)
    assert not (tmp_path / "checkpoints").exists()
