"""Tuning before the first step. The CPU has nothing to tune, but runs the same passes."""

import pytest

from dcnn.layers.double_conv import DoubleConv2d
from dcnn.ops.double_conv import autotune
from dcnn.training import fit
from dcnn.training.callbacks.autotune import AutotuneCallback
from tests.support.runs import assert_same_run, make_tiny_recipe


class RecordingCallback(AutotuneCallback):
    required_on_resume = False

    def __init__(self):
        super().__init__(lambda steps: self.data.train_batches(steps))
        self.image_sizes, self.was_tuning_in_training = set(), None

    def setup(self, trainer, module, stage):
        self.data = trainer.datamodule
        layer = next(layer for layer in module.model.modules() if isinstance(layer, DoubleConv2d))
        with layer.register_forward_pre_hook(lambda _, inputs: self.image_sizes.add(inputs[0].shape[-1])):
            super().setup(trainer, module, stage)

    def on_train_start(self, trainer, module):
        self.was_tuning_in_training = autotune.get_state().is_enabled


@pytest.mark.slow
def test_tuning_meets_every_image_size_and_changes_no_bit(image_directory, tmp_path):
    overrides = {"data.train_sizes": [[0, 36], [1, 40], [2, 32]], "trainer.max_epochs": 3}
    recipe, callback = make_tiny_recipe(image_directory, overrides), RecordingCallback()
    fit(recipe, tmp_path / "plain")
    fit(recipe, tmp_path / "tuned", callbacks=[callback])
    assert_same_run(tmp_path / "plain", tmp_path / "tuned")
    assert callback.image_sizes == {32, 36, 40}
    assert callback.was_tuning_in_training is False
    assert autotune.get_state().is_enabled
