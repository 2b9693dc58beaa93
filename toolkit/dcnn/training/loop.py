"""Lightning's training loop, started at any step. Every use of the loop's private API is in this file."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.utilities import _block_parallel_sync_behavior
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer import call
from torch import Tensor

# What `self.log` stores for `reduce_fx`, by the name that it also accepts.
_REDUCTION_NAMES = {torch.mean: "mean", torch.sum: "sum", torch.max: "max", torch.min: "min"}
_REDUCTION_NAMES |= {sum: "sum", max: "max", min: "min"}


@dataclass(frozen=True)
class StepSchedule:
    """When epochs end and validations run. `step` is always a number of completed optimizer steps."""

    steps_per_epoch: int
    total_steps: int
    check_val_every_n_epoch: int

    def is_epoch_end(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0 or step == self.total_steps

    def is_validation_step(self, step: int) -> bool:
        return step % (self.steps_per_epoch * self.check_val_every_n_epoch) == 0 or step == self.total_steps


class StepTrainer(Trainer):
    """A Trainer that starts after `first_step` steps, validates by `schedule` and handles no signals.

    Args:
        is_epoch_end_pending: Whether `first_step` ends an epoch whose validation and `on_train_epoch_end`
            hooks have yet to run. The Trainer then starts in that epoch, with no batches left.
        options: Keyword arguments of `Trainer`.
    """

    def __init__(
        self, schedule: StepSchedule, first_step: int, is_epoch_end_pending: bool, **options: Any
    ) -> None:
        super().__init__(
            max_steps=schedule.total_steps,
            max_epochs=-1,
            check_val_every_n_epoch=schedule.check_val_every_n_epoch,
            num_sanity_val_steps=0,
            profiler=_NullProfiler(),
            **options,
        )
        self.fit_loop = _StepFitLoop(self, min_epochs=None, max_epochs=-1)
        self.fit_loop.epoch_loop = _StepEpochLoop(self, schedule, first_step, is_epoch_end_pending)
        epoch_count = (first_step - is_epoch_end_pending) // schedule.steps_per_epoch
        for tracker in (self.fit_loop.epoch_progress.current, self.fit_loop.epoch_progress.total):
            vars(tracker).update(dict.fromkeys(("ready", "started", "processed", "completed"), epoch_count))
        # Lightning's handlers run collectives, which deadlocks, and its SIGTERM handler saves nothing.
        self._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]

    def run_validation(self) -> None:
        """Run the validation loop from a training hook."""
        self.validating = True
        self.fit_loop.epoch_loop.val_loop.run()
        self.training = True

    def export_epoch_accumulators(self) -> list[dict[str, Any]]:
        """Return, in plain types, the partial reductions of the values logged with `on_epoch=True`."""
        return [
            {
                "hook": item.meta.fx,
                "value": item.value,
                "weight": item.cumulated_batch_size if item.meta.is_mean_reduction else None,
                "arguments": {
                    "name": item.meta.name,
                    "prog_bar": item.meta.prog_bar,
                    "logger": None if item.meta.logger else False,  # True warns if there is no logger
                    "on_step": item.meta.on_step,
                    "reduce_fx": _REDUCTION_NAMES[item.meta.reduce_fx],
                    "sync_dist": item.meta.sync.should,
                    "add_dataloader_idx": item.meta.add_dataloader_idx,
                    "rank_zero_only": item.meta.sync.rank_zero_only,
                },
            }
            for item in self.fit_loop.epoch_loop._results.values()
            if item.is_tensor and item.meta.on_epoch and not item.has_reset
        ]

    def import_epoch_accumulators(self, accumulators: list[dict[str, Any]]) -> None:
        """Continue the reductions of `export_epoch_accumulators`. Call it in `on_train_epoch_start`."""
        module, results = self.lightning_module, self.fit_loop.epoch_loop._results
        # Lightning resets a hook's reductions when it logs in what it takes for an epoch's first batch.
        self._logger_connector._first_loop_iter = False
        current_hook = module._current_fx_name
        for accumulator in accumulators:
            # Logging once creates the entry, with metadata that the callback's later calls must match.
            module._current_fx_name = accumulator["hook"]
            module.log(value=accumulator["value"], on_epoch=True, batch_size=1, **accumulator["arguments"])
            item = results[f"{accumulator['hook']}.{accumulator['arguments']['name']}"]
            item.value, item._forward_cache = accumulator["value"].to(module.device), None
            if accumulator["weight"] is not None:
                item.cumulated_batch_size = accumulator["weight"].to(module.device)
        module._current_fx_name = current_hook


class _NullProfiler(PassThroughProfiler):
    """Saves the generator that Lightning's default profiler creates around each of a step's hooks."""

    def profile(self, action_name: str) -> Any:
        return nullcontext()


class _StepFitLoop(_FitLoop):
    epoch_loop: "_StepEpochLoop"

    @property
    def done(self) -> bool:
        return not self.epoch_loop.is_epoch_end_pending and super().done


class _StepEpochLoop(_TrainingEpochLoop):
    def __init__(
        self, trainer: StepTrainer, schedule: StepSchedule, first_step: int, is_epoch_end_pending: bool
    ) -> None:
        super().__init__(trainer, max_steps=schedule.total_steps)
        self._step_trainer, self._schedule = trainer, schedule
        self.is_epoch_end_pending = is_epoch_end_pending
        self.automatic_optimization.optim_progress.optimizer.step.total.completed = first_step
        self._batches_that_stepped = first_step

    @property
    def done(self) -> bool:
        # `should_stop` takes effect at the end of an optimizer step, not between its micro-batches.
        return super().done and not self._should_accumulate()

    def run(self, data_fetcher: _DataFetcher) -> None:
        if not self.is_epoch_end_pending:
            super().run(data_fetcher)
            return
        self.is_epoch_end_pending = False
        if self._should_check_val_fx(data_fetcher):
            self._batches_that_stepped -= 1  # the loggers' step, which Lightning increments after validating
            self._step_trainer.run_validation()
            self._batches_that_stepped += 1

    def reset(self) -> None:
        super().reset()
        step_in_epoch = self.global_step % self._schedule.steps_per_epoch
        progress = self.batch_progress.current
        progress.ready = progress.completed = step_in_epoch * self.trainer.accumulate_grad_batches

    def advance(self, data_fetcher: _DataFetcher) -> None:
        """Run one micro-batch, with every callback hook but without the stock loop's other host work.

        That is a transfer of batches that are on the device already, an inspection of `training_step`'s
        signature, module hooks that `Classifier` does not override, scheduler updates, and a broadcast of
        the SIGTERM flag that synchronizes the GPU.
        """
        trainer, progress = self.trainer, self.batch_progress
        batch, _, _ = next(data_fetcher)
        batch_index = self.batch_idx + 1
        progress.is_last_batch = data_fetcher.done
        progress.increment_ready()
        trainer._logger_connector.on_batch_start(batch)
        call._call_callback_hooks(trainer, "on_train_batch_start", batch, batch_index)
        progress.increment_started()
        outputs = self._train_on_batch(batch, batch_index)
        progress.increment_processed()
        call._call_callback_hooks(trainer, "on_train_batch_end", outputs, batch, batch_index)
        progress.increment_completed()
        if self._results:  # a callback has logged a value
            trainer._logger_connector.on_batch_end()
            trainer._logger_connector.update_train_step_metrics()

    def _train_on_batch(self, batch: Any, batch_index: int) -> dict[str, Tensor]:
        """Accumulate the gradients, and step after the last micro-batch. Return the hooks' `outputs`."""
        trainer, strategy = self.trainer, self.trainer.strategy
        optimizer, micro_batch_count, outputs = strategy.optimizers[0], trainer.accumulate_grad_batches, {}

        def compute_gradients() -> Tensor:
            with torch.enable_grad():
                loss = cast(Tensor, strategy.training_step(batch, batch_index))
                if micro_batch_count > 1:
                    loss = loss / micro_batch_count
                outputs["loss"] = loss.detach().clone()  # the next replay of a CUDA graph overwrites it
                if batch_index % micro_batch_count == 0:
                    call._call_callback_hooks(trainer, "on_before_zero_grad", optimizer)
                    optimizer.zero_grad()
                strategy.backward(loss, optimizer)
            return outputs["loss"]

        if self._should_accumulate():
            with _block_parallel_sync_behavior(strategy):
                compute_gradients()
        else:
            step_progress = self.automatic_optimization.optim_progress.optimizer.step
            step_progress.increment_ready()
            trainer.lightning_module.optimizer_step(
                trainer.current_epoch, batch_index, strategy._lightning_optimizers[0], compute_gradients
            )
            step_progress.increment_completed()
        return outputs

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        is_due = self._schedule.is_validation_step(self.global_step) or self.trainer.should_stop
        return is_due and self.trainer.enable_validation and not self._should_accumulate()
