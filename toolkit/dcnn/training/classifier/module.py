"""The LightningModule: any timm model, with auxiliary losses, a schedule and Polyak averaging."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from dcnn.data.datamodule import ImageData
from dcnn.errors import UserError
from dcnn.metrics import ClassificationMetrics, get_logits
from dcnn.ops.dispatch import disable_tf32
from dcnn.recipe.optim import AveragingSettings, OptimSettings, compute_learning_rate
from dcnn.training.classifier.averaging import PolyakAverage
from dcnn.training.classifier.compilation import CompiledLoss
from dcnn.training.classifier.seeding import OPTIMIZER_STREAM, StepSeeder
from dcnn.training.distributed.sync_batchnorm import all_reduce_mean, broadcast_buffers
from dcnn.training.job import METRIC_NAMES, WEIGHT_SUFFIXES
from dcnn.training.losses.criteria import Criterion, split_outputs
from dcnn.training.losses.distillation import Teacher
from dcnn.training.optim import check_optimizer, create_optimizer

logger = logging.getLogger(__name__)

Batch = tuple[Tensor, Tensor]


class Classifier(LightningModule):
    """Trains `model`, and evaluates its raw and its averaged weights.

    Args:
        model: A network with a `num_classes` attribute. It returns logits, or `(logits, *auxiliary_logits)`.
        optim: The optimizer and its schedule.
        averaging: How the weights are averaged.
        criterion: Maps float32 logits (N, num_classes) and targets to the mean loss.
        teacher: A network to distill from.
        aux_weight: The weight of each auxiliary loss.
        seed: Seeds dropout together with the step, so a resumed run needs no saved generator state.
        compile: Run the training passes under `torch.compile`: True, or the name of one of its modes.
        splits: The names of the validation loaders, which prefix the logged metrics.
        forward_context: Creates a context manager for each forward pass in training mode.
        log_steps: Log `batch_loss` and `lr` at each step. `dcnn fit` logs them itself, without synchronizing.
    """

    def __init__(
        self,
        model: nn.Module,
        optim: OptimSettings | None = None,
        averaging: AveragingSettings | None = None,
        *,
        criterion: Criterion = F.cross_entropy,
        teacher: Teacher | None = None,
        aux_weight: float = 0.3,
        seed: int = 0,
        compile: bool | str = False,
        splits: Sequence[str] = ("val",),
        forward_context: Callable[[], AbstractContextManager[Any]] = nullcontext,
        log_steps: bool = True,
    ) -> None:
        super().__init__()
        self.optim, averaging = optim or OptimSettings(), averaging or AveragingSettings()
        check_optimizer(self.optim)
        self.model = model.to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.average = None if averaging.kind == "none" else PolyakAverage(model, averaging)
        self.num_classes = cast(int, model.num_classes)
        self.criterion, self.teacher, self.aux_weight = criterion, teacher, aux_weight
        self.splits, self.log_steps = splits, log_steps
        self.forward_context = forward_context
        self.metrics = nn.ModuleDict(
            {
                f"{split}_{weights_kind}": ClassificationMetrics(self.num_classes)
                for split in sorted({*splits, "test"})
                for weights_kind in WEIGHT_SUFFIXES
            }
        )
        self.latest_metrics: dict[str, float] = {}
        self.total_steps = 0  # known when training starts
        self._seeder = StepSeeder(seed)
        self._compile_mode = compile
        self._compiled_loss: CompiledLoss | None = None
        self._is_recalibrated = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__ and (value is None or isinstance(value, str)):
            # Lightning records each hook's name here, and nn.Module's checks would cost 5% of a small step.
            self.__dict__[name] = value
        elif name == "loss" and isinstance(value, nn.Module):
            # The method would hide the submodule of the common idiom `self.loss = nn.CrossEntropyLoss()`.
            super().__setattr__("criterion", value)
        else:
            super().__setattr__(name, value)

    def forward(self, images: Tensor) -> Any:
        return self.model(images)

    def loss(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the mean training loss of a micro-batch. Override it to change more than the criterion."""
        logits, *auxiliary_logits = (output.float() for output in split_outputs(self.model(images)))
        loss = self.criterion(logits, targets)
        if self.teacher is not None:
            loss = self.teacher(images, logits, loss)
        if auxiliary_logits:
            loss = loss + self.aux_weight * sum(
                self.criterion(logits, targets) for logits in auxiliary_logits
            )
        return loss

    def get_training_state(self) -> dict[str, Any]:
        """Return what a resume needs besides the weights and the optimizer. The tensors are not copied."""
        return {
            "averaged_steps": self.average.count if self.average else 0,
            "loss": dict(self.criterion.state_dict()) if isinstance(self.criterion, nn.Module) else {},
            "teacher": self.teacher.digest if self.teacher else None,
        }

    def load_training_state(
        self, state: Mapping[str, Any], averaged_weights: Mapping[str, Any] | None
    ) -> None:
        """Restore the result of `get_training_state`, and the state dict of the averaged model."""
        if self.teacher and self.teacher.digest != state.get("teacher"):
            raise UserError(
                "model.teacher has other weights than when this run started, so the run cannot continue.\n"
                "Restore the teacher. For a teacher that is still training, name an export of it."
            )
        if self.average and averaged_weights is not None:
            self.average.model.load_state_dict(averaged_weights)
            self.average.count = state["averaged_steps"]
        if state.get("loss") and isinstance(self.criterion, nn.Module):
            self.criterion.load_state_dict(state["loss"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if isinstance(self.criterion, nn.Module) and any(
            p.requires_grad for p in self.criterion.parameters()
        ):
            raise UserError(
                f"The loss {type(self.criterion).__name__} has trainable parameters, but only those of the "
                "model are optimized. Move them into the model."
            )
        # A fused update unscales float16 gradients itself, so Lightning refuses to clip before it.
        fused = self.trainer.precision != "16-mixed" and not self.trainer.gradient_clip_val
        return create_optimizer(self.model, self.optim, fused)

    def on_train_start(self) -> None:
        self.total_steps = int(self.trainer.estimated_stepping_batches)
        if self.average:
            self.average.clear_tensor_cache()
        if self._compile_mode:
            self._compiled_loss = CompiledLoss(self.loss, self._compile_mode, self.model.parameters())

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate of the step that follows `step` completed ones, before layer decay."""
        return compute_learning_rate(self.optim, step, self._get_steps_per_epoch(), self.total_steps)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        trainer, step = self.trainer, self.global_step
        micro_batch_index = batch_idx % trainer.accumulate_grad_batches
        self._seed_micro_batch(step, micro_batch_index)
        with self.forward_context():
            loss = (
                self._compiled_loss(*batch, micro_batch_index) if self._compiled_loss else self.loss(*batch)
            )
        if loss.ndim:
            raise UserError(
                f"The loss has the shape {tuple(loss.shape)}, but must be the mean over the batch."
            )
        if self.log_steps:
            self.log_dict({"batch_loss": loss, "lr": self.get_learning_rate(step)}, prog_bar=True)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # An optimizer that draws random numbers, such as Kron, must draw the same ones on every rank.
        self._seeder.seed_generators(self.global_step, OPTIMIZER_STREAM, self.device)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        step = self.global_step
        learning_rate = self.get_learning_rate(step)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * group.get("lr_scale", 1.0)
        optimizer.step(closure=optimizer_closure)
        if self.average:
            self.average.update(self.model, step + 1, self.total_steps)

    def recalibrate(self, get_batches: Callable[[range], Iterable[Batch]], batch_size: int) -> None:
        """Measure the averaged model's batch-norm statistics for the validation that is about to start.

        Args:
            get_batches: Returns this rank's training micro-batches for a range of steps.
            batch_size: The number of images in a step, over all ranks.
        """
        if self.average is None:
            return
        step_count = self.average.settings.recalibration_batches
        if step_count is None:
            step_count = min(max(self._get_steps_per_epoch() // 20, math.ceil(128 / batch_size)), 100)
        if steps := range(max(0, self.global_step - step_count), self.global_step):
            self._seed_micro_batch(self.global_step, 0)
            batches = (images for images, _ in get_batches(steps))
            all_reduce_mean(self.average.recalibrate(batches, self._enter_recalibration_pass))
        self._is_recalibrated = True

    def on_validation_start(self) -> None:
        # Each rank has tracked the statistics of its own batches, and those of rank zero are saved.
        for network in self._get_networks().values():
            broadcast_buffers(network)
        is_training = self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
        if is_training and self.average and not self._is_recalibrated:
            data = self.trainer.datamodule  # type: ignore[attr-defined]
            if isinstance(data, ImageData):
                self.recalibrate(data.train_batches, data.settings.batch_size)
            elif self.average.settings.recalibration_batches != 0:
                logger.warning(
                    "The averaged model keeps averaged batch-norm statistics, since recalibration needs an "
                    "ImageData. Call Classifier.recalibrate from a callback, or set recalibration_batches=0."
                )
        self._is_recalibrated = False

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._update_metrics(self.splits[dataloader_idx], *batch)

    def on_validation_epoch_end(self) -> None:
        self._log_metrics(self.splits)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._update_metrics("test", *batch)

    def on_test_epoch_end(self) -> None:
        self._log_metrics(["test"])

    @contextmanager
    def _enter_recalibration_pass(self) -> Iterator[None]:
        precision_context = (
            nullcontext if self._uses_float32() else self.trainer.precision_plugin.forward_context
        )
        with precision_context(), self.forward_context():
            yield

    def _get_networks(self) -> dict[str, nn.Module]:
        return {"raw": self.model} | ({"averaged": self.average} if self.average else {})

    def _uses_float32(self) -> bool:
        """Return whether to evaluate in float32, as `dcnn evaluate` does, or in the training precision."""
        trainer = self.trainer
        is_final = trainer.state.fn != "fit" or trainer.should_stop or self.global_step >= self.total_steps
        return is_final or not trainer.precision.endswith("-mixed")

    def _update_metrics(self, split: str, images: Tensor, labels: Tensor) -> None:
        with ExitStack() as stack:
            if self._uses_float32():  # Lightning has enabled autocast
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
                stack.enter_context(disable_tf32())
            for weights_kind, network in self._get_networks().items():
                logits = get_logits(network(images)) if len(labels) else images.new_empty(0, self.num_classes)
                self._get_metrics(split, weights_kind).update(logits, labels)

    def _log_metrics(self, splits: Sequence[str]) -> None:
        values: dict[str, float] = {}
        for split in splits:
            for weights_kind in self._get_networks():
                metrics = self._get_metrics(split, weights_kind)
                result = metrics.compute()
                metrics.reset()
                values |= {
                    f"{split}_{name}{WEIGHT_SUFFIXES[weights_kind]}": result[name] for name in METRIC_NAMES
                }
        self.log_dict(values, sync_dist=True)
        self.latest_metrics = values | {"eval_bits": 32 if self._uses_float32() else 16}

    def _get_metrics(self, split: str, weights_kind: str) -> ClassificationMetrics:
        return cast(ClassificationMetrics, self.metrics[f"{split}_{weights_kind}"])

    def _get_steps_per_epoch(self) -> int:
        return math.ceil(self.trainer.num_training_batches / self.trainer.accumulate_grad_batches)

    def _seed_micro_batch(self, step: int, micro_batch_index: int) -> None:
        stream = self.global_rank * self.trainer.accumulate_grad_batches + micro_batch_index
        self._seeder.seed_generators(step, stream, self.device)
