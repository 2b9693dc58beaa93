"""A user module for `--imports` that pauses each attempt, so that a test can interrupt it without a race."""

import os
import time
from pathlib import Path

from lightning.pytorch import Callback

from dcnn.errors import UserError
from dcnn.training.preemption.signals import get_stop_reason


class PauseCallback(Callback):
    """After the second step of an attempt, waits for a stop signal for as long as $PAUSE_FILE exists."""

    def on_train_start(self, trainer, module):
        self.pause_step = trainer.global_step + 2

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step != self.pause_step:
            return
        if os.environ.get("FAILING_RANK") == str(trainer.global_rank):
            raise UserError("This is the cause.")
        pause_file = Path(os.environ.get("PAUSE_FILE", "/nonexistent"))
        if pause_file.exists():
            os.write(2, f"Rank {trainer.global_rank} paused in process {os.getpid()}.\n".encode())
        while pause_file.exists() and not get_stop_reason():
            time.sleep(0.05)
