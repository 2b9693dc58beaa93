"""Conversion between a Trainer's live state and a checkpoint, which is the same under every strategy."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import torch
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor

from dcnn.checkpoint import Checkpoint, CorruptCheckpointError, StateDict, save_checkpoint
from dcnn.distributed import run_on_rank_zero
from dcnn.errors import UserError
from dcnn.ops.double_conv import autotune
from dcnn.run_directory import MetricsRow, RunDirectory
from dcnn.training.classifier import Classifier
from dcnn.training.distributed.ddp import PortableState
from dcnn.training.reporting.history import MetricsHistory


def make_divergence_error(quantity: str, step: int) -> UserError:
    return UserError(
        f"The {quantity} turned NaN or infinite by step {step:,}; the earlier checkpoints are untouched.\n"
        "Start a new run with a lower optim.lr, more optim.warmup_epochs or a trainer.gradient_clip_val."
    )


def estimate_checkpoint_bytes(weights: StateDict) -> int:
    """Return the size of the raw and averaged weights and of an optimizer with two moments."""
    return 4 * sum(tensor.nbytes for tensor in weights.values())


def get_ranking_key(row: MetricsRow) -> tuple[float, float] | None:
    """Return the key `(val_top1, -val_loss)` that selects best.ckpt, or None if `row` lacks these metrics.

    Use the `_averaged` columns when they are present.
    """
    suffix = "_averaged" if "val_top1_averaged" in row else ""
    return (row[f"val_top1{suffix}"], -row[f"val_loss{suffix}"]) if "val_top1" in row else None


class CheckpointManager:
    """Restores the state that an attempt starts from, and saves its checkpoints.

    Attributes:
        saved: `start`, with the step, history and position of the newest save. The tensors stay the same.
    """

    def __init__(
        self,
        directory: RunDirectory,
        start: Checkpoint,
        classifier: Classifier,
        history: MetricsHistory,
        is_global_zero: bool,
    ) -> None:
        self.saved = start
        self._directory, self._classifier, self._history = directory, classifier, history
        self._unreadable_images: list[str] = start.training.get("unreadable_images", [])
        self._best_key = None
        # From the file, which after a kill can be newer than the checkpoint that the run continues.
        if is_global_zero and directory.best.exists():
            with suppress(CorruptCheckpointError):
                self._best_key = get_ranking_key(Checkpoint.read(directory.best).history[-1])

    def restore_training_state(self, trainer: Trainer) -> None:
        """Load the optimizer, the loss scale and the average. The strategy must be set up."""
        if not self.saved.step:
            return
        state = self.saved.training
        cast(PortableState, trainer.strategy).import_optimizer(self._classifier.model, state["optimizer"])
        if state["precision"]:
            trainer.precision_plugin.load_state_dict(state["precision"])
        self._classifier.load_training_state(state, self.saved.state_dict_ema)

    def restore_weights(self) -> None:
        if self.saved.step:
            self._classifier.model.load_state_dict(self.saved.state_dict)

    def add_unreadable_images(self, names: Iterable[str]) -> None:
        """Record images that the user may replace or remove before the run continues."""
        self._unreadable_images = sorted({*self._unreadable_images, *names})

    def save(
        self,
        trainer: Trainer,
        callback_states: list[dict[str, Any]],
        *,
        is_within_epoch: bool,
        is_epoch_end_pending: bool,
    ) -> None:
        """Save the current state unless it is saved already. Every rank must call it; rank 0 writes."""
        step, rows = trainer.global_step, [dict(row) for row in self._history.rows]
        loop_state = {
            "within_epoch": is_within_epoch,
            "epoch_end_pending": is_epoch_end_pending,
            "stopped_early": trainer.should_stop and step < trainer.max_steps,
            "unreadable_images": self._unreadable_images,
        }
        previous = self.saved
        if (
            step == previous.step
            and rows == previous.history
            and loop_state.items() <= previous.training.items()
        ):
            return
        summary = replace(previous, step=step, history=rows, training=previous.training | loop_state)
        state = self._classifier.get_training_state() | {
            "optimizer": cast(PortableState, trainer.strategy).export_optimizer(self._classifier.model),
            "precision": trainer.precision_plugin.state_dict(),
            "journal": self._history.state_dict(),
            "kernels": autotune.get_choices(),
            "callback_states": callback_states,
        }
        run_on_rank_zero(lambda: self._write(summary, state))
        self.saved = summary

    def _write(self, summary: Checkpoint, state: dict[str, Any]) -> None:
        weights, average = _move_to_cpu(self._classifier.model.state_dict()), self._classifier.average
        if _has_diverged(weights, summary.state_dict):
            raise make_divergence_error("weights", summary.step)
        checkpoint = replace(
            summary,
            state_dict=weights,
            state_dict_ema=_move_to_cpu(average.model.state_dict()) if average else None,
            training=summary.training | _move_to_cpu(state),
        )
        ranking_key = (
            get_ranking_key(summary.history[-1]) if self._history.is_evaluated_at(summary.step) else None
        )
        is_best = ranking_key is not None and (self._best_key is None or ranking_key > self._best_key)
        save_checkpoint(self._directory, checkpoint, is_best)
        if is_best:
            self._best_key = ranking_key


def _has_diverged(weights: StateDict, initial_weights: StateDict) -> bool:
    """Return whether a tensor is not finite, unless it is a constant such as an attention mask."""
    # A sum is NaN or infinite if any term is, and takes one pass.
    return any(
        not (torch.isfinite(tensor.sum()) or torch.equal(tensor, initial_weights[name]))
        for name, tensor in weights.items()
        if isinstance(tensor, Tensor)
    )


def _move_to_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """Move all nested tensors. A view of a ZeRO buffer is copied, or the file would hold the whole buffer."""

    def move_tensor(tensor: Tensor) -> Tensor:
        tensor = tensor.cpu()
        return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()

    return apply_to_collection(dict(state), Tensor, move_tensor)
