"""The `optim` and `averaging` sections of a recipe, and the learning rate as a function of the step."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, Literal

from dcnn.errors import UserError
from dcnn.recipe.validation import check_choices, check_ranges


@dataclass
class OptimSettings:
    """The optimizer and its learning-rate schedule.

    Args:
        name: An optimizer in timm's registry, such as sgd, adamw, lamb, lion or muon.
        lr: The peak learning rate.
        reference_batch_size: If set, `lr` and `min_lr` are for this batch size, and get scaled linearly.
        momentum: The momentum, for optimizers that have one, such as sgd, rmsprop and lars.
        nesterov: Use Nesterov momentum in sgd.
        weight_decay: The L2 penalty, or the decoupled weight decay of optimizers such as adamw.
        decay_norms_and_biases: Apply weight decay to one-dimensional parameters too.
        schedule: How the learning rate decreases after the warm-up.
        warmup_epochs: The length of a linear increase from zero, at most half of the run.
        decay: The factor of each decrease. By default 0.96 for exponential and 0.1 for step.
        decay_every: The epochs between two decreases of the exponential schedule.
        milestones: The epochs at which the step schedule decreases.
        power: The exponent of the polynomial schedule.
        peak: The fraction of the run at which the triangular schedule peaks.
        min_lr: The learning rate that the schedule ends at, or does not fall below.
        layer_decay: Multiply each layer's learning rate by this once for every layer after it.
        args: Further keyword arguments for the optimizer, such as betas or eps.
    """

    name: str = "sgd"
    lr: float = 0.1
    reference_batch_size: int | None = None
    momentum: float = 0.9
    nesterov: bool = False
    weight_decay: float = 1e-4
    decay_norms_and_biases: bool = False
    schedule: Literal["constant", "exponential", "step", "polynomial", "cosine", "triangular"] = "cosine"
    warmup_epochs: float = 0.0
    decay: float | None = None
    decay_every: float = 8.0
    milestones: list[float] = field(default_factory=lambda: [30.0, 60.0, 80.0])
    power: float = 0.5
    peak: float = 0.2
    min_lr: float = 0.0
    layer_decay: float | None = None
    args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choices("optim", self)
        check_ranges(
            "optim",
            self,
            lr=(0, inf),
            reference_batch_size=(1, inf),
            momentum=(0, 1),
            weight_decay=(0, inf),
            warmup_epochs=(0, inf),
            decay=(1e-6, 1),
            decay_every=(0.001, inf),
            power=(0, inf),
            peak=(0.001, 0.999),
            layer_decay=(0.001, 1),
        )
        check_ranges("optim", self, min_lr=(0, self.lr))
        for key in ("lr", "weight_decay", "momentum"):
            if key in self.args:
                raise UserError(f"optim.args.{key} is {self.args[key]}, but it has its own key: optim.{key}.")

    def scale_to_batch_size(self, batch_size: int) -> "OptimSettings":
        """Return the settings with `lr` and `min_lr` scaled from `reference_batch_size`, if that is set."""
        scale = batch_size / (self.reference_batch_size or batch_size)
        return replace(self, lr=self.lr * scale, min_lr=self.min_lr * scale, reference_batch_size=None)


@dataclass
class AveragingSettings:
    """Polyak averaging of the weights.

    Args:
        kind: An exponential moving average, the arithmetic mean of the weights after each step, or none.
        start: The fraction of the run after which averaging begins. By default 0.75 for mean, else 0.
        decay: The decay of the exponential average. Early in a run it is lower, so that the average spans
            about the last tenth of the steps so far.
        recalibration_batches: Training batches that re-estimate the average's batch-norm statistics before
            each validation. By default a twentieth of an epoch, but at least 128 images and at most 100
            batches. With 0 the statistics are averaged like the weights.
    """

    kind: Literal["exponential", "mean", "none"] = "exponential"
    start: float | None = None
    decay: float = 0.9999
    recalibration_batches: int | None = None

    def __post_init__(self) -> None:
        check_choices("averaging", self)
        check_ranges("averaging", self, start=(0, 1), decay=(0, 1), recalibration_batches=(0, inf))


def compute_learning_rate(
    settings: OptimSettings, step: int, steps_per_epoch: int, total_steps: int
) -> float:
    """Return the learning rate of the step that follows `step` completed ones."""
    warmup_steps = min(round(settings.warmup_epochs * steps_per_epoch), total_steps // 2)
    learning_rate = _evaluate_schedule(
        settings, max(step - warmup_steps, 0), total_steps - warmup_steps, step / steps_per_epoch
    )
    return learning_rate * (step + 1) / warmup_steps if step < warmup_steps else learning_rate


def _evaluate_schedule(settings: OptimSettings, step: int, step_count: int, epoch: float) -> float:
    """`step` and `step_count` exclude the warm-up. `epoch` includes it, as in the papers' step schedules."""
    progress = step / step_count
    match settings.schedule:
        case "constant":
            return settings.lr
        case "exponential":
            factor = (settings.decay or 0.96) ** (epoch // settings.decay_every)
            return max(settings.lr * factor, settings.min_lr)
        case "step":
            factor = (settings.decay or 0.1) ** bisect_right(sorted(settings.milestones), epoch)
            return max(settings.lr * factor, settings.min_lr)
        case "polynomial":
            factor = (1 - progress) ** settings.power
        case "cosine":
            factor = (1 + math.cos(math.pi * progress)) / 2
        case "triangular":
            # The rise uses the end of the step and the fall its start, so that no step has a factor of 0.
            factor = min(1, (step + 1) / step_count / settings.peak, (1 - progress) / (1 - settings.peak))
    return settings.min_lr + (settings.lr - settings.min_lr) * factor
