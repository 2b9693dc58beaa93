"""Construction of the data, first checkpoint, LightningModule and Trainer of a run from its recipe."""

from collections.abc import Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import asdict
from functools import partial

import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import ClusterEnvironment, MixedPrecision, Precision
from timm.layers import convert_sync_batchnorm

from dcnn.checkpoint import Checkpoint
from dcnn.data.manifest import Manifest
from dcnn.data.preprocessing import Preprocessing
from dcnn.distributed import DistributedContext, run_on_rank_zero
from dcnn.errors import UserError, import_extra
from dcnn.inference.initial_weights import (
    InitialWeights,
    get_default_preprocessing,
    load_calibration_images,
    open_initial_weights,
)
from dcnn.models.factory import Architecture, create_initial_model, resolve_architecture
from dcnn.models.finetuning import freeze_modules
from dcnn.models.workarounds import rewrite_strided_pointwise_convs
from dcnn.recipe.schema import Recipe
from dcnn.recipe.trainer import TrainerSettings
from dcnn.run_directory import RunDirectory
from dcnn.training.classifier import Classifier
from dcnn.training.distributed import environment
from dcnn.training.distributed.ddp import ExternalClusterEnvironment
from dcnn.training.distributed.deepspeed import import_deepspeed
from dcnn.training.distributed.factory import create_strategy
from dcnn.training.distributed.sync_batchnorm import CpuSyncBatchNormMode
from dcnn.training.loop import StepSchedule, StepTrainer
from dcnn.training.losses import create_loss_arguments
from dcnn.training.reporting.loggers import create_logger
from dcnn.training.run_data import RunData, open_data


def import_extras(settings: TrainerSettings, device: torch.device) -> None:
    """Import the optional dependencies that `settings` need, so that a missing one is reported at once."""
    if settings.strategy.startswith("deepspeed"):
        import_deepspeed(device)
    if "wandb" in settings.logger:
        import_extra("wandb", "wandb")


def create_run(recipe: Recipe, context: DistributedContext) -> tuple[RunData, Checkpoint]:
    """Open the data of a new run, and create its checkpoint of step 0. Every rank must call it."""
    # Only rank 0 loads the initial weights. The other ranks receive them in the checkpoint.
    initial = None

    def open_initial_source() -> tuple[Preprocessing | None, Manifest | None]:
        nonlocal initial
        initial = open_initial_weights(recipe.model)
        parent_manifest = initial.model.load_manifest(recipe.data) if initial and initial.model else None
        return get_default_preprocessing(recipe.model, initial), parent_manifest

    default_preprocessing, parent_manifest = run_on_rank_zero(open_initial_source)
    data = open_data(recipe, context, default_preprocessing=default_preprocessing, parent=parent_manifest)
    if parent_manifest is None:
        run_on_rank_zero(lambda: _check_holdout_is_unseen(data, initial))
    return data, run_on_rank_zero(lambda: _create_initial_checkpoint(recipe, data, initial))


def _check_holdout_is_unseen(data: RunData, initial_weights: InitialWeights | None) -> None:
    """Refuse to draw a holdout from what may be the training images of a run whose manifest is lost."""
    model = initial_weights.model if initial_weights else None
    if not (model and model.fingerprint and data.manifest.is_holdout):
        return
    if model.recipe["data"].get("dataset") == data.settings.dataset and set(model.classes) & set(
        data.classes
    ):
        raise UserError(
            f"model.init {model.source} has no manifest and its images have moved or changed, so it may have "
            f"been trained on the images held out from {data.settings.path}.\nEvaluate it once on its "
            "original images, which records them. Otherwise add a val/ directory, or set data.holdout to 0."
        )


def _create_initial_checkpoint(
    recipe: Recipe, data: RunData, initial_weights: InitialWeights | None
) -> Checkpoint:
    if len(data.classes) < 2:
        raise UserError(
            f"{recipe.data.path} has only one class, {data.classes[0]}, so there is nothing to learn. "
            "Give the directory that holds one subdirectory for each class."
        )
    preprocessing = data.preprocessing
    architecture = resolve_architecture(
        recipe.model,
        len(data.classes),
        preprocessing.channels,
        preprocessing.image_size,
        train_sizes=recipe.data.train_sizes,
    )
    torch.default_generator.manual_seed(recipe.seed)
    load_images = partial(load_calibration_images, data.splits["train"], preprocessing)
    model = create_initial_model(architecture, recipe.model, data.classes, initial_weights, load_images)
    return Checkpoint(
        recipe=asdict(recipe),
        architecture=asdict(architecture),
        classes=data.classes,
        preprocessing=preprocessing.to_dict(),
        state_dict=model.state_dict(),
        state_dict_ema=None,
        step=0,
        training={"split_sizes": data.split_sizes, "journal": {}, "kernels": {}},
    )


def create_classifier(
    recipe: Recipe, checkpoint: Checkpoint, data: RunData, context: DistributedContext, device: torch.device
) -> Classifier:
    """Create the LightningModule with the raw weights of `checkpoint`."""
    model = Architecture(**checkpoint.architecture).create()
    model.load_state_dict(checkpoint.state_dict)
    sync_batchnorm = recipe.trainer.sync_batchnorm and context.world_size > 1
    if sync_batchnorm and device.type == "cuda":
        model = convert_sync_batchnorm(model)
    if device.type == "cpu":
        rewrite_strided_pointwise_convs(model)
    freeze_modules(model, recipe.model.freeze)
    if not sync_batchnorm and environment.resolve_micro_batch_size(recipe, context.world_size) == 1:
        _check_single_image_training(model, recipe, data)
    return Classifier(
        model,
        recipe.optim.scale_to_batch_size(recipe.data.batch_size),
        recipe.averaging,
        **create_loss_arguments(recipe, data),
        aux_weight=recipe.model.aux_weight,
        seed=recipe.seed,
        compile=recipe.model.compile,
        splits=data.evaluation_splits,
        forward_context=CpuSyncBatchNormMode if sync_batchnorm and device.type == "cpu" else nullcontext,
        log_steps=False,
    )


def _check_single_image_training(model: torch.nn.Module, recipe: Recipe, data: RunData) -> None:
    """Raise a UserError if batch norm meets a 1×1 feature map of one image, which has no variance."""
    channels, height, width = data.preprocessing.input_size
    model = deepcopy(model).train()
    for size in [(height, width), *((side, side) for _, side in recipe.data.train_sizes)]:
        try:
            with torch.no_grad():
                model(torch.zeros(1, channels, *size))
        except ValueError as error:
            raise UserError(
                f"{recipe.model.name} cannot train on one {size[0]}×{size[1]} image per forward pass "
                f"({error}).\nRaise data.batch_size, or lower trainer.accumulate_grad_batches."
            ) from error


def create_trainer(
    settings: TrainerSettings,
    context: DistributedContext,
    device: torch.device,
    *,
    directory: RunDirectory,
    data: RunData,
    schedule: StepSchedule,
    start: Checkpoint,
    callbacks: Sequence[Callback],
) -> StepTrainer:
    """Create the Trainer that continues from the position of `start`."""
    plugins: list[ClusterEnvironment | Precision] = []
    if not environment.is_distributed(settings, context):
        plugins.append(ExternalClusterEnvironment(context))
    if (precision := environment.resolve_precision(settings, device)) != "32-true":
        scaler = torch.amp.GradScaler(device.type) if precision == "16-mixed" else None
        plugins.append(MixedPrecision(precision, device.type, scaler))  # type: ignore[arg-type]
    return StepTrainer(
        schedule,
        start.step,
        start.is_epoch_end_pending,
        strategy=create_strategy(settings, context, device, data.iter_checked_batches),
        accelerator=device.type,
        devices=1 if device.type == "cpu" else [device.index],
        plugins=plugins,
        callbacks=list(callbacks),
        logger=[create_logger(name, directory, start.step) for name in settings.logger] or False,
        default_root_dir=directory.path,
        deterministic=settings.deterministic,
        benchmark=not settings.deterministic,
        accumulate_grad_batches=settings.accumulate_grad_batches,
        gradient_clip_val=settings.gradient_clip_val,
        limit_val_batches=settings.limit_val_batches if data.evaluation_splits else 0,
        log_every_n_steps=settings.log_every_n_steps,
        use_distributed_sampler=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_autolog_hparams=False,
    )
