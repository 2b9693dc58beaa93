"""The `trainer` section of a recipe."""

from dataclasses import dataclass, field
from math import inf
from typing import Any, ClassVar, Literal

from dcnn.recipe.validation import check_choices, check_ranges

DEFAULT_EPOCH_COUNT = 30


@dataclass
class TrainerSettings:
    """The length of the run and the hardware, under Lightning's names.

    Args:
        max_epochs: The length of the run in epochs; 30 if max_steps is not set either.
        max_steps: Its length in optimizer steps. With both set, the shorter one holds.
        accelerator: With gpu, finding none is an error. auto takes GPUs if there are any.
        devices: Ranks on each node. auto is the launcher's count, else one per GPU.
        num_nodes: The number of nodes. auto is the launcher's count.
        strategy: The data-parallel strategy. auto is ddp.
        precision: auto is float32 on a CPU; on a GPU, bfloat16 where native, else float16.
        deterministic: Use only operations with bit-identical results.
        accumulate_grad_batches: Split each rank's part of data.batch_size into this many micro-batches.
        sync_batchnorm: Take batch-norm statistics over all ranks.
        gradient_clip_val: Clip the norm of the gradient to this.
        check_val_every_n_epoch: How often to validate. The last step is always validated.
        limit_val_batches: Validate on this many batches only, for a trial. Its metrics are marked as partial.
        callbacks: Lightning callbacks, each as {class_path, init_args}. Their state is saved with the run.
        checkpoint_minutes: The time between checkpoints, besides the one after each validation.
        log_every_n_steps: How often the loggers get the loss and the learning rate.
        logger: Where metrics go, besides metrics.csv.
        enable_progress_bar: Report progress on stderr.
    """

    # These set the hardware and the reporting, so a resumed run may change them.
    RUNTIME_KEYS: ClassVar[tuple[str, ...]] = (
        "accelerator",
        "devices",
        "num_nodes",
        "strategy",
        "accumulate_grad_batches",
        "checkpoint_minutes",
        "log_every_n_steps",
        "logger",
        "enable_progress_bar",
    )

    max_epochs: int | None = None
    max_steps: int | None = None
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: int | Literal["auto"] = "auto"
    num_nodes: int | Literal["auto"] = "auto"
    strategy: Literal["auto", "ddp", "deepspeed_stage_1", "deepspeed_stage_2"] = "auto"
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto"
    deterministic: bool = True
    accumulate_grad_batches: int = 1
    sync_batchnorm: bool = False
    gradient_clip_val: float | None = None
    check_val_every_n_epoch: int = 1
    limit_val_batches: int | None = None
    callbacks: list[dict[str, Any]] = field(default_factory=list)
    checkpoint_minutes: float = 10.0
    log_every_n_steps: int = 50
    logger: list[Literal["tensorboard", "wandb"]] = field(default_factory=lambda: ["tensorboard"])
    enable_progress_bar: bool = True

    def __post_init__(self) -> None:
        check_choices("trainer", self)
        count_keys = ("max_epochs", "max_steps", "devices", "num_nodes", "accumulate_grad_batches")
        interval_keys = ("check_val_every_n_epoch", "limit_val_batches", "log_every_n_steps")
        ranges = {key: (1, inf) for key in count_keys + interval_keys if getattr(self, key) != "auto"}
        check_ranges("trainer", self, gradient_clip_val=(0, inf), checkpoint_minutes=(0, inf), **ranges)

    def compute_total_steps(self, steps_per_epoch: int) -> int:
        """Return the length of the run in optimizer steps."""
        if self.max_steps is None:
            return (self.max_epochs or DEFAULT_EPOCH_COUNT) * steps_per_epoch
        return min(self.max_steps, self.max_epochs * steps_per_epoch) if self.max_epochs else self.max_steps
