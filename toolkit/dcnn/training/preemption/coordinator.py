"""The collective in which the ranks agree to save or to stop."""

import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

from dcnn.distributed import get_cpu_group
from dcnn.training.preemption import signals
from dcnn.training.preemption.signals import StopReason

SYNC_PERIOD_SECONDS = 0.5


@dataclass(frozen=True)
class SyncResult:
    """What all ranks do next: stop for this reason, or save a periodic checkpoint."""

    stop: StopReason
    save: bool


class StopCoordinator:
    """All-reduces the stop reason and the checkpoint timer across the ranks, every few batches.

    The all-reduce runs on the CPU over gloo, so it never synchronizes a GPU, and one rank needs none. It
    does make the ranks wait for each other, so the interval is recomputed from the slowest rank's batch time
    to give one all-reduce per SYNC_PERIOD_SECONDS.
    """

    def __init__(self, checkpoint_interval_seconds: float) -> None:
        self._checkpoint_interval_seconds = checkpoint_interval_seconds
        self.record_save()
        self.restart()

    def restart(self) -> None:
        """Reset the interval to one batch, because batches with another duration follow."""
        self._batch_interval = self._batches_left = 1
        self._last_sync_time = time.monotonic()

    def record_save(self) -> None:
        """Restart the checkpoint timer."""
        self._last_save_time = time.monotonic()

    def poll_ranks(self) -> SyncResult | None:
        """Count a batch, and return the result of the all-reduce if one is due. Every rank must call it."""
        self._batches_left -= 1
        group, stop_reason = get_cpu_group(), signals.get_stop_reason()
        if self._batches_left > 0 and not (group is None and stop_reason):
            return None
        now = time.monotonic()
        values = [stop_reason, now - self._last_save_time, now - self._last_sync_time]
        if group is not None:
            maxima = torch.tensor(values, dtype=torch.float64, device="cpu")
            dist.all_reduce(maxima, dist.ReduceOp.MAX, group)
            values = maxima.tolist()
        max_reason, seconds_since_save, seconds_since_sync = values
        batches_per_period = int(self._batch_interval * SYNC_PERIOD_SECONDS / max(seconds_since_sync, 1e-6))
        self._batch_interval = self._batches_left = max(1, min(batches_per_period, 2 * self._batch_interval))
        self._last_sync_time = now
        return SyncResult(
            StopReason(int(max_reason)), seconds_since_save >= self._checkpoint_interval_seconds
        )
