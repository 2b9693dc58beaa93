"""The Lightning loggers that `trainer.logger` names."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from dcnn.run_directory import RunDirectory

logger = logging.getLogger(__name__)


def create_logger(name: str, directory: RunDirectory, first_step: int) -> Logger:
    """Create the logger "tensorboard" or "wandb" for an attempt that starts after `first_step` steps."""
    if name == "tensorboard":
        return RecoveringTensorBoardLogger(directory, first_step)
    # Every attempt at a run continues the same record.
    run_id = hashlib.sha256(bytes(directory.path.resolve())).hexdigest()[:16]
    return WandbLogger(
        name=directory.path.name, save_dir=directory.path, id=run_id, project="dcnn", resume="allow"
    )


class RecoveringTensorBoardLogger(TensorBoardLogger):
    """Training goes on if the event directory is deleted or cannot be written."""

    def __init__(self, directory: RunDirectory, first_step: int) -> None:
        # purge_step hides what a killed attempt logged after its last checkpoint.
        super().__init__(
            directory.path,
            directory.tensorboard.name,
            version="",
            default_hp_metric=False,
            purge_step=first_step,
        )
        self._has_warned = False

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # A writer whose thread has failed stays broken, so the next access of `experiment` opens a new one.
        if self._experiment is not None and not Path(self.log_dir).is_dir():
            self._discard_writer(step)
        try:
            super().log_metrics(metrics, step)
        except ValueError as error:
            if not isinstance(error.__cause__, OSError):  # Lightning wraps the writer's exceptions
                raise
            if not self._has_warned:
                logger.warning(f"Some TensorBoard events are lost: {error.__cause__}")
            self._has_warned = True
            self._discard_writer(step)

    def save(self) -> None:
        with suppress(OSError):
            super().save()

    def finalize(self, status: str) -> None:
        with suppress(OSError):
            super().finalize(status)

    def _discard_writer(self, step: int | None) -> None:
        if self._experiment is not None:
            with suppress(OSError):
                self._experiment.close()
        self._experiment = None
        self._kwargs["purge_step"] = step
