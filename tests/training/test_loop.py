"""The private parts of Lightning that the training loop depends on, and the order of its hooks."""

import inspect

import pytest
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from dcnn.data import ImageData
from dcnn.training import Classifier, fit, loop
from tests.support.runs import SIMPLE_MODEL_OVERRIDES, make_tiny_recipe


@pytest.mark.parametrize("subclass", [loop._StepFitLoop, loop._StepEpochLoop])
def test_loop_overrides_exist_in_lightning(subclass):
    for name, member in vars(subclass).items():
        if isinstance(member, property):
            assert isinstance(getattr(subclass.__base__, name), property)
        elif inspect.isfunction(member) and name not in ("__init__", "_train_on_batch"):
            expected = inspect.signature(getattr(subclass.__base__, name)).parameters
            assert list(inspect.signature(member).parameters) == list(expected)


def test_assigned_private_attributes_exist_in_lightning(tmp_path):
    trainer = Trainer(accelerator="cpu", logger=False)
    assert hasattr(trainer._signal_connector, "register_signal_handlers")
    assert hasattr(trainer._logger_connector, "_first_loop_iter")
    assert hasattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped")
    assert {"_experiment", "_kwargs"} <= vars(TensorBoardLogger(tmp_path)).keys()


def test_loop_calls_same_hooks_as_stock_trainer(image_directory, tmp_path):
    class RecordHooksCallback(Callback):
        def __init__(self):
            self.calls = []
            for name in filter(lambda name: name.startswith("on_") and "checkpoint" not in name, dir(self)):
                setattr(self, name, lambda trainer, module, *_, name=name: self.record(name, trainer, module))

        def record(self, name, trainer, module):
            self.calls.append((name, trainer.current_epoch, trainer.global_step))
            self.model = module.model

    actual, expected = RecordHooksCallback(), RecordHooksCallback()
    overrides = {"trainer.accumulate_grad_batches": 2, "data.batch_size": 12, "data.workers": 0}
    fit(make_tiny_recipe(image_directory, SIMPLE_MODEL_OVERRIDES | overrides), tmp_path, callbacks=[actual])
    Trainer(
        max_epochs=2,
        accelerator="cpu",
        accumulate_grad_batches=2,
        callbacks=[expected],
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Classifier(actual.model), ImageData(image_directory, batch_size=12, image_size=32, workers=0))
    assert actual.calls == expected.calls
