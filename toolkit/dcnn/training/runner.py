"""One rank's part in one attempt at a run: from the run directory to a finished or a stopped run."""

from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from lightning.pytorch import Callback

from dcnn.checkpoint import Checkpoint, save_checkpoint
from dcnn.distributed import DistributedContext, run_on_rank_zero
from dcnn.errors import UserError
from dcnn.imports import import_user_modules
from dcnn.ops.double_conv import autotune
from dcnn.run_directory import RunDirectory
from dcnn.run_status import RunState, RunStatus, read_status, write_status
from dcnn.training.builders import create_classifier, create_run, create_trainer, import_extras
from dcnn.training.callbacks.autotune import AutotuneCallback
from dcnn.training.callbacks.run_control import RunControlCallback, TrainingInterrupted
from dcnn.training.callbacks.user import UserCallbackState, create_user_callbacks, list_required_callbacks
from dcnn.training.checkpointing import CheckpointManager, estimate_checkpoint_bytes
from dcnn.training.distributed import environment
from dcnn.training.job import FitResult, RunSpec
from dcnn.training.loop import StepSchedule
from dcnn.training.preemption.coordinator import StopCoordinator
from dcnn.training.preemption.signals import StopReason
from dcnn.training.preemption.slurm import requeue_if_interrupted
from dcnn.training.reporting.attempt import AttemptRecorder, get_status_metrics
from dcnn.training.reporting.history import MetricsHistory
from dcnn.training.reporting.progress import ProgressReporter
from dcnn.training.reporting.provenance import collect_provenance
from dcnn.training.resumption import check_required_callbacks, load_resume_checkpoint
from dcnn.training.run_data import RunData, get_packing_hint, reopen_data
from dcnn.training.runtime import override_global_flags, retain_freed_memory, translate_errors


def run_training(spec: RunSpec, context: DistributedContext) -> FitResult:
    """Run this rank until the run is finished or a signal stops it. Every rank must call it."""
    settings, directory = spec.recipe.trainer, RunDirectory(spec.directory)
    import_user_modules(spec.imports)
    device = environment.resolve_device(settings, context)
    import_extras(settings, device)
    # The stack outlives the process group, which replaces a lost connection's error by its cause.
    with override_global_flags(), ExitStack() as stack, environment.set_up_rank(settings, context, device):
        # Every step seeds the default generators, and the calling program gets its own state back.
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        if device.type == "cpu":
            stack.enter_context(retain_freed_memory())
        run_on_rank_zero(lambda: stack.enter_context(directory.lock()))
        # Only rank 0 reads, so that no rank sees a stale file on a shared file system.
        saved_checkpoint = run_on_rank_zero(lambda: load_resume_checkpoint(spec, directory))
        if saved_checkpoint and saved_checkpoint.is_finished:
            return _report_finished_run(spec, context, saved_checkpoint)
        if saved_checkpoint:
            check_required_callbacks(spec, saved_checkpoint, list_required_callbacks(spec.callbacks))
        recorder = AttemptRecorder(
            directory if context.is_global_zero else None,
            _create_status("running", saved_checkpoint) if saved_checkpoint else RunStatus("running"),
            collect_provenance(context, device) if context.is_global_zero else {},
        )
        run_on_rank_zero(lambda: stack.enter_context(recorder.record(settings.enable_progress_bar)))
        user_callbacks = create_user_callbacks(spec)
        data, start_checkpoint = _open_run(spec, context, saved_checkpoint, recorder)
        stack.callback(data.close)
        attempt = _Attempt(spec, context, device, data, start_checkpoint, user_callbacks, recorder)
        return attempt.run()


def _open_run(
    spec: RunSpec, context: DistributedContext, saved_checkpoint: Checkpoint | None, recorder: AttemptRecorder
) -> tuple[RunData, Checkpoint]:
    """Return the data, and the checkpoint to start from with what this attempt adds to it."""
    if saved_checkpoint:
        data, start_checkpoint = (
            reopen_data(spec.recipe, context, saved_checkpoint, _get_checkpoint_source(spec)),
            saved_checkpoint,
        )
    else:
        data, start_checkpoint = create_run(spec.recipe, context)
    required_callbacks = list_required_callbacks(spec.callbacks)
    recorder.update_record(python_callbacks=required_callbacks, data_changes=data.manifest.changes)
    training_state = start_checkpoint.training | {
        "required_callbacks": required_callbacks,
        "split_sizes": data.split_sizes,
    }
    return data, replace(start_checkpoint, manifest=data.manifest.to_dict(), training=training_state)


@dataclass
class _Attempt:
    spec: RunSpec
    context: DistributedContext
    device: torch.device
    data: RunData
    start: Checkpoint
    user_callbacks: list[Callback]
    recorder: AttemptRecorder

    def run(self) -> FitResult:
        coordinator = StopCoordinator(60 * self.spec.recipe.trainer.checkpoint_minutes)
        decision = coordinator.poll_ranks()
        final_checkpoint, stop_reason = self.start, decision.stop if decision else StopReason.NONE
        # If SIGUSR1 arrived during start-up, still run one optimizer step, so that every requeued job
        # advances global_step. SIGINT and SIGTERM skip training.
        if stop_reason <= StopReason.TIME_LIMIT:
            coordinator.restart()
            final_checkpoint, stop_reason = self._train(coordinator)
        self.recorder.finish(
            state="finished" if final_checkpoint.is_finished else "stopped",
            step=final_checkpoint.step,
            metrics=get_status_metrics(final_checkpoint.history),
            stopped_early=final_checkpoint.stopped_early,
        )
        if not final_checkpoint.is_finished:
            run_on_rank_zero(lambda: requeue_if_interrupted(stop_reason))
        return _create_result(self.spec, self.context, final_checkpoint)

    def _train(self, coordinator: StopCoordinator) -> tuple[Checkpoint, StopReason]:
        """Return the position and history of the last save, and the signal that caused it, if any."""
        recipe, context, data, start_checkpoint = self.spec.recipe, self.context, self.data, self.start
        settings, directory = recipe.trainer, RunDirectory(self.spec.directory)
        schedule = StepSchedule(
            start_checkpoint.steps_per_epoch, start_checkpoint.total_steps, settings.check_val_every_n_epoch
        )
        classifier = create_classifier(recipe, start_checkpoint, data, context, self.device)
        history = MetricsHistory(
            start_checkpoint.history, start_checkpoint.training["journal"], recipe.data.batch_size
        )
        checkpoints = CheckpointManager(
            directory, start_checkpoint, classifier, history, context.is_global_zero
        )
        progress = ProgressReporter(
            schedule,
            start_checkpoint.step,
            context.is_global_zero,
            settings.enable_progress_bar,
            on_progress=lambda step, rate: self.recorder.update_status(
                step=step, steps_per_second=rate, metrics=get_status_metrics(history.rows)
            ),
        )
        user_state = UserCallbackState(
            self.user_callbacks, start_checkpoint.training.get("callback_states", [])
        )
        control_callback = RunControlCallback(
            schedule, classifier, data, history, coordinator, checkpoints, user_state, progress
        )
        autotune_callbacks = [AutotuneCallback(data.train_batches)] if self.device.type == "cuda" else []
        trainer = create_trainer(
            settings,
            context,
            self.device,
            directory=directory,
            data=data,
            schedule=schedule,
            start=start_checkpoint,
            callbacks=[*autotune_callbacks, *self.user_callbacks, control_callback],
        )
        run_on_rank_zero(lambda: _prepare_directory(self.spec, start_checkpoint))
        self._report_start(progress, classifier.model, trainer.precision)
        try:
            with (
                closing(progress),
                translate_errors(settings, self.device),
                autotune.use_choices(start_checkpoint.training["kernels"]),
            ):
                trainer.fit(classifier, datamodule=data)
        except TrainingInterrupted as interruption:
            return checkpoints.saved, interruption.reason
        except Exception:
            self.recorder.update_status(step=checkpoints.saved.step)  # where the next attempt starts
            raise
        return checkpoints.saved, StopReason.NONE

    def _report_start(self, progress: ProgressReporter, model: torch.nn.Module, precision: str) -> None:
        recipe, directory, step = self.spec.recipe, self.spec.directory, self.start.step
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        self.recorder.update_record(precision=precision, strategy=recipe.trainer.strategy)
        self.recorder.update_status(
            force=True, total_steps=self.start.total_steps, parameter_count=parameter_count
        )
        action = f"Continuing {directory} at step {step:,}" if step else f"Starting {directory}"
        progress.log_line(
            f"{action}: {recipe.model.name}, {parameter_count:,} parameters. "
            f"Ranks: {self.context.world_size} on {self.device.type}, {precision}."
        )
        if hint := get_packing_hint(recipe.data):
            progress.log_line(hint)


def _report_finished_run(spec: RunSpec, context: DistributedContext, checkpoint: Checkpoint) -> FitResult:
    """Check that the data is the run's own, restore the output files, and return the result."""
    reopen_data(spec.recipe, context, checkpoint, _get_checkpoint_source(spec)).close()
    run_on_rank_zero(lambda: _restore_output_files(spec, checkpoint))
    return _create_result(spec, context, checkpoint)


def _restore_output_files(spec: RunSpec, checkpoint: Checkpoint) -> None:
    """Write what is missing after a kill that followed the last save, or in a new directory."""
    directory, status = RunDirectory(spec.directory), None
    with suppress(UserError):
        status = read_status(directory)
    if status is None or (status.state, status.step) != ("finished", checkpoint.step):
        write_status(directory, _create_status("finished", checkpoint))
    # The last checkpoint itself is unfinished if a shorter recipe ends the run there.
    if directory.last.exists() and Checkpoint.read(directory.last).is_finished:
        directory.write_metrics(checkpoint.history)
    else:
        _prepare_directory(spec, checkpoint)
        save_checkpoint(directory, checkpoint, is_best=False)


def _prepare_directory(spec: RunSpec, checkpoint: Checkpoint) -> None:
    directory = RunDirectory(spec.directory)
    directory.check_space(estimate_checkpoint_bytes(checkpoint.state_dict))
    directory.write_recipe(spec.recipe.to_yaml())


def _get_checkpoint_source(spec: RunSpec) -> Path:
    if spec.branch_source and not RunDirectory(spec.directory).list_checkpoints():
        return spec.branch_source
    return spec.directory


def _create_status(state: RunState, checkpoint: Checkpoint) -> RunStatus:
    metrics = get_status_metrics(checkpoint.history)
    return RunStatus(
        state, checkpoint.step, checkpoint.total_steps, metrics, stopped_early=checkpoint.stopped_early
    )


def _create_result(spec: RunSpec, context: DistributedContext, checkpoint: Checkpoint) -> FitResult:
    return FitResult(
        spec.directory,
        checkpoint.step,
        checkpoint.is_finished,
        dict(checkpoint.history[-1]) if checkpoint.history else {},
        context.is_global_zero,
        checkpoint.stopped_early,
    )
