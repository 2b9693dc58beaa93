"""Checks that find in a minute what would fail after hours in a queue. They start no run."""

import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from dcnn.checkpoint import Checkpoint, load_latest_checkpoint
from dcnn.data.verify import verify_images
from dcnn.distributed import DistributedContext
from dcnn.errors import UserError
from dcnn.fileio import is_directory_locked
from dcnn.imports import import_user_modules
from dcnn.ops.cuda_driver import check_cuda_driver
from dcnn.recipe.schema import Recipe
from dcnn.run_directory import RunDirectory
from dcnn.training.builders import create_run, import_extras
from dcnn.training.callbacks.user import create_user_callbacks
from dcnn.training.checkpointing import estimate_checkpoint_bytes
from dcnn.training.distributed import environment
from dcnn.training.job import RunSpec
from dcnn.training.resumption import apply_recipe, check_required_callbacks
from dcnn.training.run_data import reopen_data
from dcnn.training.runner import run_training

TRIAL_STEP_COUNT = 3
MAX_CPU_TRIAL_BATCH_SIZE = 8


def validate_run(recipe: Recipe, output_directory: Path) -> Checkpoint:
    """Check the data, the network and any run in `output_directory` against `recipe`, without training.

    Return the checkpoint that `fit` would start from.
    """
    import_user_modules(recipe.list_required_imports())
    spec, directory = RunSpec(_disable_staging(recipe), output_directory), RunDirectory(output_directory)
    directory.check_replaceable()
    create_user_callbacks(spec)
    if latest := load_latest_checkpoint(directory):
        start_checkpoint = apply_recipe(spec, latest[1])
        if not start_checkpoint.is_finished:
            check_required_callbacks(spec, start_checkpoint, [])
        data = reopen_data(spec.recipe, DistributedContext(), start_checkpoint, output_directory)
    else:
        data, start_checkpoint = create_run(spec.recipe, DistributedContext())
    data.close()
    return start_checkpoint


def run_preflight(
    recipe: Recipe, output_directory: Path, image_timeout_seconds: float | None
) -> Iterator[str]:
    """Yield a line for each check that passes, and raise a UserError for the first that fails.

    It may run on a login node: the world size is taken from trainer.devices and trainer.num_nodes.

    Args:
        image_timeout_seconds: How long to spend decoding images, or None to decode all.
    """
    settings, directory = recipe.trainer, RunDirectory(output_directory)
    if settings.accelerator != "cpu":
        check_cuda_driver()
    use_gpu = settings.accelerator != "cpu" and torch.cuda.is_available()
    default_device_count = torch.cuda.device_count() if use_gpu else 1
    device_count = default_device_count if settings.devices == "auto" else settings.devices
    world_size = device_count * (1 if settings.num_nodes == "auto" else settings.num_nodes)
    micro_batch_size = environment.resolve_micro_batch_size(recipe, world_size)
    factors = f"{world_size} × {settings.accumulate_grad_batches} × {micro_batch_size}"
    yield f"batch     ranks × micro-batches × images = {factors}"
    import_extras(settings, torch.device("cuda" if use_gpu else "cpu"))
    _check_writable(directory)

    # Before the data is opened, which may decode images too and would stop at the first corrupt one.
    if verification := verify_images(_disable_staging(recipe).data, image_timeout_seconds):
        raise UserError(
            "\n".join(
                [f"{len(verification)} images are unreadable. Replace or remove:", *map(str, verification)]
            )
        )
    hint = "" if verification.checked == verification.total else " (--all_images reads the rest)"
    yield f"images    {verification.checked:,} of {verification.total:,} read without error{hint}"
    checkpoint = validate_run(recipe, output_directory)
    sizes = ", ".join(f"{count:,} {split}" for split, count in checkpoint.split_sizes.items())
    yield f"data      {len(checkpoint.classes):,} classes; images: {sizes}"

    trial_batch_size = micro_batch_size if use_gpu else min(micro_batch_size, MAX_CPU_TRIAL_BATCH_SIZE)
    profiler = _run_trial(recipe, trial_batch_size, use_gpu)
    yield f"steps     {TRIAL_STEP_COUNT} steps of {trial_batch_size} images, a validation and a save ran"
    checkpoint_bytes = estimate_checkpoint_bytes(checkpoint.state_dict)
    directory.check_space(checkpoint_bytes)
    state = f"continues at step {checkpoint.step:,}" if checkpoint.step else "is new"
    yield (
        f"directory {output_directory} {state}, "
        f"and has space for checkpoints of up to {checkpoint_bytes / 1e6:,.0f} MB"
    )

    images_per_second = trial_batch_size / min(profiler.step_seconds)
    remaining_steps = 0 if checkpoint.is_finished else checkpoint.total_steps - checkpoint.step
    remaining_seconds = remaining_steps * recipe.data.batch_size / images_per_second / world_size
    device_name = torch.cuda.get_device_name() if use_gpu else "this CPU"
    yield (
        f"time      about {timedelta(seconds=round(remaining_seconds))} for {remaining_steps:,} steps, at "
        f"{images_per_second:,.0f} images/s per rank on {device_name}"
    )
    if use_gpu:
        yield f"memory    about {torch.cuda.max_memory_allocated() / 1e6:,.0f} MB per rank"
    else:
        activation_bytes = profiler.activation_bytes * micro_batch_size / trial_batch_size
        total_bytes = activation_bytes + checkpoint_bytes * 5 / 4  # the gradients are a fifth copy
        yield f"memory    about {total_bytes / 1e6:,.0f} MB per rank, from the tensors saved for backward"


def _check_writable(directory: RunDirectory) -> None:
    directory.check_replaceable()
    if is_directory_locked(directory.path):
        raise UserError(f"Another job is writing to {directory.path}. Wait for it, or choose another `out`.")
    existing_path = next(
        path for path in (directory.path, *directory.path.absolute().parents) if path.exists()
    )
    if not (existing_path.is_dir() and os.access(existing_path, os.W_OK | os.X_OK)):
        raise UserError(f"Cannot write to {directory.path}: {existing_path} is not a writable directory.")


def _disable_staging(recipe: Recipe) -> Recipe:
    """Return `recipe` without data.stage_to, which would copy the whole pack to this machine's disk."""
    return replace(recipe, data=replace(recipe.data, stage_to=None))


def _run_trial(recipe: Recipe, batch_size: int, use_gpu: bool) -> "_StepProfiler":
    """Train for TRIAL_STEP_COUNT steps on one rank, in a temporary directory."""
    trainer_settings = replace(
        recipe.trainer,
        accelerator="gpu" if use_gpu else "cpu",
        max_epochs=None,
        max_steps=TRIAL_STEP_COUNT,
        accumulate_grad_batches=1,
        limit_val_batches=1,
        enable_progress_bar=False,
        logger=["tensorboard"] if recipe.trainer.logger and recipe.trainer.callbacks else [],  # some need one
    )
    trial_recipe = replace(
        recipe,
        data=replace(recipe.data, batch_size=batch_size, train_sizes=[], stage_to=None),
        # The learning rate does not affect the estimates, and the full one may diverge on a small batch.
        optim=replace(recipe.optim, lr=1e-12, min_lr=0.0),
        averaging=replace(recipe.averaging, recalibration_batches=1),
        trainer=trainer_settings,
    )
    profiler = _StepProfiler()
    with tempfile.TemporaryDirectory(prefix="dcnn-") as directory, ExitStack() as stack:
        data_logger = logging.getLogger("dcnn.data")  # `validate_run` has logged the same already
        stack.callback(data_logger.setLevel, data_logger.level)
        data_logger.setLevel(logging.ERROR)
        run_training(RunSpec(trial_recipe, Path(directory), [profiler]), DistributedContext())
    return profiler


class _StepProfiler(Callback):
    """Measures the time of each step, and the bytes that the first one saves for its backward pass."""

    def __init__(self) -> None:
        self.step_seconds: list[float] = []
        self._start_time = 0.0
        self._parameter_shapes: set[torch.Size] = set()
        self._bytes_by_address: dict[int, int] = {}
        self._hooks = ExitStack()

    @property
    def activation_bytes(self) -> int:
        return sum(self._bytes_by_address.values())

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if trainer.global_step == 0 and module.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()  # autotuning took more
        elif trainer.global_step == 0:
            self._parameter_shapes = {parameter.shape for parameter in module.parameters()}
            self._hooks.enter_context(saved_tensors_hooks(self._record_saved_tensor, lambda tensor: tensor))
        self._start_time = time.perf_counter()

    def on_before_backward(self, *_: Any) -> None:
        self._hooks.close()

    def on_exception(self, *_: Any) -> None:
        self._hooks.close()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        outputs["loss"].item()  # waits for the GPU
        self.step_seconds.append(time.perf_counter() - self._start_time)

    def _record_saved_tensor(self, tensor: Tensor) -> Tensor:
        if not self._parameter_shapes & {tensor.shape, tensor.shape[::-1]}:
            self._bytes_by_address[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor
