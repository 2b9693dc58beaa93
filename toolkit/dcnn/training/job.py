"""The request that every rank receives, and the result that it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from dcnn.recipe.schema import Recipe
from dcnn.run_directory import MetricsRow

if TYPE_CHECKING:
    from lightning.pytorch import Callback

EVALUATION_SPLITS = ("val", "test")
METRIC_NAMES = ("top1", "top5", "loss")
WEIGHT_SUFFIXES = {"raw": "", "averaged": "_averaged"}


@dataclass(frozen=True)
class RunSpec:
    """One attempt at a run.

    Attributes:
        callbacks: Those passed from Python, as opposed to the recipe's `trainer.callbacks`.
        imports: Modules to import on every rank. They come from the caller, never from a checkpoint.
        may_change_length: Whether the recipe may differ from the run's in max_epochs and max_steps.
        branch_source: Another run, or a checkpoint file, that `directory` starts from.
    """

    recipe: Recipe
    directory: Path
    callbacks: Sequence["Callback"] = ()
    imports: Sequence[str] = ()
    may_change_length: bool = False
    branch_source: Path | None = None


@dataclass(frozen=True)
class FitResult:
    """How an attempt ended.

    Attributes:
        step: Completed optimizer steps.
        finished: False if a signal stopped the run, which can then be resumed.
        metrics: The newest row of metrics.csv.
        stopped_early: Whether a callback finished the run before its last step.
    """

    directory: Path
    step: int
    finished: bool
    metrics: MetricsRow = field(default_factory=dict)
    is_global_zero: bool = True
    stopped_early: bool = False

    def format_metrics(self) -> list[str]:
        """Return a line for each evaluated split and kind of weights."""
        lines = []
        for split, (weights_kind, suffix) in product(EVALUATION_SPLITS, WEIGHT_SUFFIXES.items()):
            top1, top5, loss = (self.metrics.get(f"{split}_{name}{suffix}") for name in METRIC_NAMES)
            if top1 is not None:
                lines.append(
                    f"{split:<4} {weights_kind:<8}  top-1 {top1:6.2f}%  top-5 {top5:6.2f}%  loss {loss:.4f}"
                    + format_batch_limit(self.metrics)
                )
        return lines


def is_evaluated(row: MetricsRow) -> bool:
    """Return whether a row of metrics.csv has validation or test metrics."""
    return any(f"{split}_top1" in row for split in EVALUATION_SPLITS)


def format_batch_limit(row: MetricsRow) -> str:
    """Return the suffix that marks metrics of a partial validation, or an empty string."""
    limit = row.get("limit_val_batches")
    return f"  (partial: limit_val_batches={limit:.0f})" if limit else ""
