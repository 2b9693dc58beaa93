"""Gives every rank and every attempt of a run the same choice of GPU algorithms."""

import copy
from collections.abc import Callable, Iterable

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from dcnn.distributed import run_on_rank_zero
from dcnn.layers.double_conv import DoubleConv2d
from dcnn.metrics import get_logits
from dcnn.ops.dispatch import disable_tf32
from dcnn.ops.double_conv import autotune

# Progressive resizing changes the shapes during a run. A size that all these steps miss gets the default.
SAMPLED_STEP_COUNT = 12


class AutotuneCallback(Callback):
    """Tunes on rank zero before the first step, and then disables tuning. It needs `autotune.use_choices`.

    Timing is noisy, so two ranks or two attempts that tuned separately could round differently.

    Args:
        get_batches: Returns this rank's training micro-batches, on its device, for a range of steps.
    """

    def __init__(self, get_batches: Callable[[range], Iterable[tuple[Tensor, Tensor]]]) -> None:
        self._get_batches = get_batches

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        state, model = autotune.get_state(), module.get_submodule("model")
        if any(isinstance(layer, DoubleConv2d) for layer in model.modules()):
            state.adopt(run_on_rank_zero(lambda: self._tune(trainer, model)))
        state.is_enabled = False

    def _tune(self, trainer: Trainer, model: torch.nn.Module) -> dict[str, str]:
        # A copy keeps the weights and gradients untouched. In eval mode it needs no other rank.
        model = copy.deepcopy(model).to(trainer.strategy.root_device).eval()
        last_step = trainer.max_steps - 1
        for step in sorted(
            {last_step * index // (SAMPLED_STEP_COUNT - 1) for index in range(SAMPLED_STEP_COUNT)}
        ):
            for images, _ in self._get_batches(range(step, step + 1)):
                with trainer.precision_plugin.forward_context():
                    logits = get_logits(model(images))
                logits.sum().backward()
        with torch.no_grad(), disable_tf32():  # As in the final validation.
            model(images)
        return autotune.get_choices()
