"""The callback that records a run's metrics, saves its checkpoints and stops it on a signal.

Its hooks contain every collective outside the training step, in an order that is the same on all ranks.
"""

import math
from collections.abc import Iterator
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from dcnn.data.loader import Batch
from dcnn.training.callbacks.user import UserCallbackState
from dcnn.training.checkpointing import CheckpointManager, make_divergence_error
from dcnn.training.classifier import Classifier
from dcnn.training.loop import StepSchedule, StepTrainer
from dcnn.training.preemption.coordinator import StopCoordinator
from dcnn.training.preemption.signals import StopReason
from dcnn.training.reporting.history import MetricsHistory
from dcnn.training.reporting.progress import ProgressReporter
from dcnn.training.run_data import DataLoadingError, RunData

MIN_STEPS_BETWEEN_GPU_SYNCS = 50


class TrainingInterrupted(BaseException):
    """Raised on every rank at the same point, after the checkpoint is written."""

    def __init__(self, reason: StopReason) -> None:
        self.reason = reason


class RunControlCallback(Checkpoint):
    """Lightning calls a `Checkpoint` callback last in every hook, so a save includes the others' work."""

    _trainer: StepTrainer  # from `setup`, because the Trainer is constructed with this callback

    def __init__(
        self,
        schedule: StepSchedule,
        classifier: Classifier,
        data: RunData,
        history: MetricsHistory,
        coordinator: StopCoordinator,
        checkpoints: CheckpointManager,
        user_state: UserCallbackState,
        progress: ProgressReporter,
    ) -> None:
        self._schedule, self._classifier, self._data, self._history = schedule, classifier, data, history
        self._coordinator, self._checkpoints = coordinator, checkpoints
        self._user_state, self._progress = user_state, progress
        self._micro_batch_losses: list[Tensor] = []
        self._has_started = self._is_within_epoch = False
        # From an epoch's last step to its on_train_epoch_end, the user's callbacks as that step left them.
        # A save in between stores this, because the next attempt repeats the hooks that follow the step.
        self._pending_user_state: bytes | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._trainer = cast(StepTrainer, trainer)
        self._user_state.restore(self._trainer)
        trainer.should_stop = self._checkpoints.saved.stopped_early

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._checkpoints.restore_training_state(trainer)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._undo_repeated_hooks()
        if not self._checkpoints.saved.is_within_epoch:
            self._start_attempt()

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not self._has_started:
            self._undo_repeated_hooks()
            self._start_attempt()
        self._is_within_epoch = True
        self._coordinator.restart()
        self._history.restart_clock()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Batch, batch_index: int
    ) -> None:
        losses = self._micro_batch_losses
        losses.append(outputs["loss"])
        if len(losses) < trainer.accumulate_grad_batches:
            return
        self._history.add_step(losses[0] if len(losses) == 1 else torch.stack(losses).sum())
        losses.clear()
        step, decision = trainer.global_step, self._coordinator.poll_ranks()
        if self._schedule.is_epoch_end(step) or trainer.should_stop:
            self._close_row()
            self._pending_user_state = self._user_state.capture(self._trainer)
        elif decision:
            if self._is_synchronization_due():
                self._synchronize()
            self._progress.report_step(step, self._history.mean_loss, self._history.images_per_second)
        if decision and (decision.stop or decision.save):
            self._save(decision.stop)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._coordinator.restart()
        self._classifier.recalibrate(self._iter_recalibration_batches, self._data.settings.batch_size)

    def on_validation_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Batch, batch_index: int, loader_index: int = 0
    ) -> None:
        if batch_index == 0:
            self._coordinator.restart()
        self._stop_if_requested()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._history.add_validation_metrics(self._classifier.latest_metrics)
        limit = trainer.limit_val_batches  # the float 1.0 unless the recipe sets a count
        if isinstance(limit, int) and any(len(loader) > limit for loader in self._data.val_dataloader()):
            self._history.add_validation_metrics({"limit_val_batches": limit})

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._history.add_callback_metrics(self._user_state.pop_epoch_metrics(self._trainer))
        self._pending_user_state, self._is_within_epoch = None, False
        if trainer.should_stop:
            return  # on_train_end follows
        self._progress.report_epoch(self._history.latest)
        if self._schedule.is_validation_step(trainer.global_step):
            self._save()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Finish a run that a callback has stopped, with a float32 validation as after the last step."""
        if not trainer.should_stop:
            return
        history = self._history
        if history.latest.get("step") != trainer.global_step:
            self._close_row()
        if trainer.enable_validation and history.latest.get("eval_bits") != 32:
            self._pending_user_state = self._user_state.capture(self._trainer)
            self._trainer.run_validation()
            history.add_callback_metrics(self._user_state.pop_epoch_metrics(self._trainer))
            self._pending_user_state = None
        self._progress.report_epoch(history.latest, is_last=True)
        self._save()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        # Every rank raises this error before the same batch, so the weights are those of a complete step.
        if isinstance(exception, DataLoadingError) and self._has_started and trainer.global_step:
            self._checkpoints.add_unreadable_images(exception.unreadable_names)
            self._save()
            self._progress.log_line(f"Saved step {trainer.global_step:,}, because a batch cannot be loaded.")

    def _undo_repeated_hooks(self) -> None:
        """Restore the weights and callbacks after start hooks that an undisturbed run would not call now."""
        self._checkpoints.restore_weights()
        self._user_state.restore(self._trainer)

    def _start_attempt(self) -> None:
        self._has_started = True
        self._user_state.restore_metrics(self._trainer, self._checkpoints.saved.is_within_epoch)
        self._user_state.check_saveable()
        if self._checkpoints.saved.is_epoch_end_pending:
            self._pending_user_state = self._user_state.serialize_saved_state(self._trainer)

    def _is_synchronization_due(self) -> bool:
        """Return whether to read the losses at this poll. On a GPU, that drains the queue of kernels."""
        return (
            self._classifier.device.type == "cpu"
            or self._history.pending_step_count >= MIN_STEPS_BETWEEN_GPU_SYNCS
            or not self._history.images_per_second
        )

    def _synchronize(self) -> None:
        """Read the pending losses, log those that are due, and fail if the mean is not finite."""
        trainer, losses = self._trainer, self._history.synchronize()
        # Loggers number the steps from 0, as Lightning does.
        for index, loss in enumerate(losses, start=trainer.global_step - len(losses)):
            if (index + 1) % trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
                self._log({"batch_loss": loss, "lr": self._classifier.get_learning_rate(index)}, index)
        if not math.isfinite(self._history.mean_loss):
            raise make_divergence_error("loss", trainer.global_step)

    def _close_row(self) -> None:
        self._synchronize()
        step, history = self._trainer.global_step, self._history
        self._progress.report_step(step, history.mean_loss, history.images_per_second)
        index = max(step - 1, 0)
        epoch = step / self._schedule.steps_per_epoch
        row = history.close_row(step, epoch, self._classifier.get_learning_rate(index))
        self._log({name: row[name] for name in ("train_loss", "images_per_second")}, index)

    def _log(self, metrics: dict[str, float], step_index: int) -> None:
        for logger in self._trainer.loggers:
            logger.log_metrics(metrics, step_index)

    def _iter_recalibration_batches(self, steps: range) -> Iterator[Batch]:
        for batch in self._data.iter_checked_batches(steps):
            yield batch
            self._stop_if_requested()

    def _stop_if_requested(self) -> None:
        """Poll between two batches of a validation. The next attempt repeats the whole validation."""
        if (decision := self._coordinator.poll_ranks()) and decision.stop:
            self._save(decision.stop)

    def _save(self, stop_reason: StopReason = StopReason.NONE) -> None:
        self._synchronize()
        pending_state = self._pending_user_state
        serialized_state = self._user_state.capture(self._trainer) if pending_state is None else pending_state
        self._checkpoints.save(
            self._trainer,
            self._user_state.gather(serialized_state),
            is_within_epoch=self._is_within_epoch,
            is_epoch_end_pending=pending_state is not None,
        )
        self._coordinator.record_save()
        self._history.restart_clock()
        if stop_reason:
            raise TrainingInterrupted(stop_reason)
