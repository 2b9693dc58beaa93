"""The rows of metrics.csv, and the running sums of the current epoch's row."""

import time
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dcnn.distributed import get_cpu_group
from dcnn.run_directory import MetricsRow
from dcnn.training.job import EVALUATION_SPLITS, METRIC_NAMES, WEIGHT_SUFFIXES, is_evaluated

BUILTIN_COLUMNS = frozenset(
    ["step", "epoch", "lr", "train_loss", "images_per_second", "eval_bits", "limit_val_batches"]
    + [
        f"{split}_{name}{suffix}"
        for split in EVALUATION_SPLITS
        for name in METRIC_NAMES
        for suffix in WEIGHT_SUFFIXES.values()
    ]
)


class MetricsHistory:
    """Its state is part of each checkpoint, so a stop in the middle of an epoch changes no row.

    Losses stay on the device until `synchronize`, so adding a step neither launches a kernel nor waits.
    """

    def __init__(self, rows: list[MetricsRow], state: Mapping[str, Any], batch_size: int) -> None:
        self.rows = [dict(row) for row in rows]
        self._batch_size = batch_size
        self._loss_sum: float = state.get("loss_sum", 0.0)
        self._step_count: int = state.get("steps", 0)
        self._pending_losses: list[Tensor] = []
        self._timed_step_count = 0
        self._timed_seconds = 0.0
        self.restart_clock()

    @property
    def latest(self) -> MetricsRow:
        return self.rows[-1] if self.rows else {}

    @property
    def pending_step_count(self) -> int:
        return len(self._pending_losses)

    @property
    def mean_loss(self) -> float:
        """The mean over all ranks and over the epoch's synchronized steps."""
        return self._loss_sum / max(self._step_count, 1)

    @property
    def images_per_second(self) -> float:
        return self._timed_step_count * self._batch_size / max(self._timed_seconds, 1e-9)

    def is_evaluated_at(self, step: int) -> bool:
        return self.latest.get("step") == step and is_evaluated(self.latest)

    def restart_clock(self) -> None:
        """Exclude the time since the last `synchronize`, spent validating or saving, from the throughput."""
        self._clock_start = time.monotonic()

    def add_step(self, loss: Tensor) -> None:
        """Add one optimizer step, given this rank's scalar loss."""
        self._pending_losses.append(loss)

    def synchronize(self) -> list[float]:
        """Wait for the pending steps, and return this rank's loss of each. Every rank must call it."""
        if not self._pending_losses:
            return []
        losses = torch.stack(self._pending_losses).flatten().cpu().double()
        self._pending_losses.clear()
        loss_sum = losses.sum()
        if (group := get_cpu_group()) is not None:
            dist.all_reduce(loss_sum.div_(group.size()), group=group)
        self._loss_sum += loss_sum.item()
        self._step_count += len(losses)
        self._timed_step_count += len(losses)
        self._timed_seconds += time.monotonic() - self._clock_start
        self.restart_clock()
        return losses.tolist()

    def close_row(self, step: int, epoch: float, lr: float) -> MetricsRow:
        """Append the row of the synchronized steps, and reset the sums."""
        self.rows.append(
            {
                "step": step,
                "epoch": int(epoch) if epoch.is_integer() else round(epoch, 4),
                "lr": lr,
                # Rounded, because the last bits of the sum depend on when the ranks synchronized.
                "train_loss": float(f"{self.mean_loss:.6g}"),
                "images_per_second": round(self.images_per_second, 1),
            }
        )
        self._loss_sum, self._step_count, self._timed_step_count, self._timed_seconds = 0.0, 0, 0, 0.0
        return self.latest

    def add_validation_metrics(self, metrics: Mapping[str, float]) -> None:
        self.latest.update(metrics)

    def add_callback_metrics(self, metrics: Mapping[str, float]) -> None:
        """Add the user's metrics to the latest row. They cannot replace a built-in column."""
        self.latest.update({name: metrics[name] for name in sorted(metrics.keys() - BUILTIN_COLUMNS)})

    def state_dict(self) -> dict[str, Any]:
        """Return the sums of the synchronized steps."""
        return {"loss_sum": self._loss_sum, "steps": self._step_count}
