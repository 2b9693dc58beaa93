"""Small real runs, and helpers to interrupt and to compare them."""

import csv
import os
import signal

import torch
from lightning.pytorch import Callback

from dcnn.checkpoint import read_checkpoint
from dcnn.recipe.loading import resolve_recipe

# Batch norm, dropout, auxiliary heads, random crops and mixup: everything that a resume could get wrong.
TINY_RECIPE = {
    "model": {"name": "dcnn_vgg11", "args": {"width": 0.0625, "aux_logits": True, "drop_rate": 0.2}},
    "data": {"batch_size": 6, "image_size": 32, "mixup": 0.2, "workers": 1},
    "optim": {"lr": 0.02, "warmup_epochs": 0.5},
    "trainer": {"max_epochs": 2, "accelerator": "cpu", "enable_progress_bar": False, "logger": []},
}
# Overrides of TINY for tests that do not depend on the network: no dropout, and no kernels to compile.
SIMPLE_MODEL_OVERRIDES = {
    "model.name": "cnn_mnist",
    "model.args": {"aux_logits": None, "width": 1, "drop_rate": 0.0},
}
STEPS_PER_EPOCH = 4  # with the `image_directory` fixture


def make_tiny_recipe(image_directory, overrides=None):
    return resolve_recipe(TINY_RECIPE, {"data.path": str(image_directory)}, overrides or {})


class SendSignalCallback(Callback):
    """Sends a real signal to one rank, from a Lightning hook, once `step` steps are complete."""

    required_on_resume = False

    def __init__(self, step, hook="on_train_batch_end", number=signal.SIGTERM, rank=0):
        self.step, self.hook, self.signal_number, self.rank = step, hook, number, rank

    def _send_signal(self, hook, trainer):
        if (hook, trainer.global_step, trainer.global_rank) == (self.hook, self.step, self.rank):
            self.step = None
            os.kill(os.getpid(), self.signal_number)

    def on_fit_start(self, trainer, *_):
        self._send_signal("on_fit_start", trainer)

    def on_train_batch_end(self, trainer, *_):
        self._send_signal("on_train_batch_end", trainer)

    def on_validation_start(self, trainer, *_):
        self._send_signal("on_validation_start", trainer)

    def on_validation_batch_start(self, trainer, *_):
        self._send_signal("on_validation_batch_start", trainer)


def read_metrics(run_directory):
    """Return the rows of metrics.csv without the throughput, the one column that may differ."""
    with (run_directory / "metrics.csv").open() as file:
        return [row | {"images_per_second": None} for row in csv.DictReader(file)]


def assert_same_run(expected_directory, actual_directory, tolerance=0.0):
    """Compare the raw and averaged weights and the optimizer; with no tolerance, the metrics too."""
    expected, actual = read_checkpoint(expected_directory), read_checkpoint(actual_directory)
    assert actual.step == expected.step
    for get_state in (lambda c: c.state_dict, lambda c: c.state_dict_ema, lambda c: c.training["optimizer"]):
        torch.testing.assert_close(get_state(actual), get_state(expected), rtol=tolerance, atol=tolerance)
    if not tolerance:
        assert read_metrics(actual_directory) == read_metrics(expected_directory)
