"""The checkpoint file: everything needed to use a model or to continue its run, in plain types."""

import io
import logging
import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dcnn.errors import UserError
from dcnn.fileio import atomic_write
from dcnn.recipe.trainer import TrainerSettings
from dcnn.run_directory import MetricsRow, RunDirectory

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2

StateDict = dict[str, torch.Tensor]


class CorruptCheckpointError(UserError):
    """The file is truncated, fails a checksum or is not an archive."""


@dataclass
class Checkpoint:
    """Each field is a top-level key of the file. The two state dicts have the names that timm looks for."""

    recipe: dict[str, Any]
    architecture: dict[str, Any]  # dcnn.models.factory.Architecture
    classes: list[str]
    preprocessing: dict[str, Any]  # dcnn.data.preprocessing.Preprocessing
    state_dict: StateDict
    state_dict_ema: StateDict | None  # None without averaging
    step: int
    history: list[MetricsRow] = field(default_factory=list)  # the rows of metrics.csv
    training: dict[str, Any] = field(default_factory=dict)  # the state that a resume needs
    manifest: dict[str, Any] | None = None  # dcnn.data.manifest.Manifest; None in format 1

    @property
    def fingerprint(self) -> dict[str, Any]:
        """Counts and digests of the data of a run that started in format 1; see `compute_fingerprint`."""
        return self.training.get("data", {})

    @property
    def split_sizes(self) -> dict[str, int]:
        """The image count of each split."""
        return self.training["split_sizes"]

    @property
    def steps_per_epoch(self) -> int:
        return self.split_sizes["train"] // self.recipe["data"]["batch_size"]

    @property
    def total_steps(self) -> int:
        """The length of the run that the recipe sets, in optimizer steps."""
        trainer = self.recipe["trainer"]
        trainer_settings = TrainerSettings(max_epochs=trainer["max_epochs"], max_steps=trainer["max_steps"])
        return trainer_settings.compute_total_steps(self.steps_per_epoch)

    @property
    def stopped_early(self) -> bool:
        """Whether a callback, such as EarlyStopping, ended the run at `step`."""
        return self.training.get("stopped_early", False)

    @property
    def is_finished(self) -> bool:
        """Whether the last step and the hooks and validation that follow it are complete."""
        return (self.stopped_early or self.step == self.total_steps) and not self.is_epoch_end_pending

    @property
    def is_epoch_end_pending(self) -> bool:
        """Whether `step` ends an epoch whose validation and end-of-epoch hooks have yet to run."""
        is_last_step = self.stopped_early or self.step == self.total_steps
        if not (self.history and (is_last_step or self.step % self.steps_per_epoch == 0)):
            return False
        if self.training.get("epoch_end_pending"):
            return True
        # Format 1 has no such entry, and a shorter recipe can turn any epoch into the last one.
        last_row, interval = self.history[-1], self.recipe["trainer"]["check_val_every_n_epoch"]
        is_validation_due = is_last_step or self.step % (self.steps_per_epoch * interval) == 0
        needs_float32 = is_last_step and last_row.get("eval_bits", 32) != 32
        splits = self.split_sizes.keys() - {"train"}
        return is_validation_due and any(needs_float32 or f"{split}_top1" not in last_row for split in splits)

    @property
    def is_within_epoch(self) -> bool:
        """Whether the hooks that start the current epoch have run, and those that end it have not."""
        return self.training.get("within_epoch", False) or self.is_epoch_end_pending

    def save(self, path: Path) -> None:
        write_archive(path, {"format_version": FORMAT_VERSION, **vars(self)})

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Read a checkpoint file onto the CPU, without running any code from it."""
        content = read_archive(path)
        if not isinstance(content, dict) or "format_version" not in content:
            raise UserError(
                f"{path} was not written by dcnn. Give a run directory or one of its checkpoints."
            )
        if (version := content.pop("format_version")) > FORMAT_VERSION:
            raise UserError(f"{path} has format {version}, which is newer than this dcnn. Upgrade dcnn.")
        checkpoint = cls(**content)
        if version == 1:
            _migrate_format_1(checkpoint)
        return checkpoint


def _migrate_format_1(checkpoint: Checkpoint) -> None:
    """Derive what format 2 records. The manifest needs the images; see `dcnn.data.run_manifest`."""
    counts = {key: value for key, value in checkpoint.fingerprint.items() if key.endswith(" images")}
    checkpoint.training["split_sizes"] = {key.removesuffix(" images"): count for key, count in counts.items()}
    checkpoint.training["within_epoch"] = checkpoint.step % checkpoint.steps_per_epoch != 0
    trainer = checkpoint.recipe["trainer"]
    if batch_limit := trainer["limit_val_batches"]:
        image_limit = (
            batch_limit * checkpoint.recipe["data"]["batch_size"] // trainer["accumulate_grad_batches"]
        )
        eval_sizes = {split: size for split, size in checkpoint.split_sizes.items() if split != "train"}
        for row in checkpoint.history:
            if any(size > image_limit and f"{split}_top1" in row for split, size in eval_sizes.items()):
                row["limit_val_batches"] = batch_limit


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint file, or the newest valid checkpoint of a run directory."""
    if not path.is_dir():
        return Checkpoint.read(path)
    if latest := load_latest_checkpoint(RunDirectory(path)):
        return latest[1]
    raise UserError(f"{path} holds no checkpoint. Give a run directory, or start the run with `dcnn fit`.")


def load_latest_checkpoint(directory: RunDirectory, warn: bool = True) -> tuple[Path, Checkpoint] | None:
    """Return the newest valid checkpoint and its file, or None if the run has not saved yet.

    With `warn`, log a warning if that file is not last.ckpt.
    """
    errors = []
    for path in (directory.last, directory.previous, directory.best):
        try:
            checkpoint = Checkpoint.read(path)
        except CorruptCheckpointError as error:
            errors.append(error)
        except UserError:
            if path.exists():  # checked afterwards, because a running job renames these files
                raise
        else:
            if warn and path != directory.last:
                problem = "corrupt" if directory.last.exists() else "missing"
                logger.warning(
                    f"{directory.last} is {problem}; using {path.name}, at step {checkpoint.step:,}."
                )
            return path, checkpoint
    if errors:
        raise errors[0]
    return None


def save_checkpoint(directory: RunDirectory, checkpoint: Checkpoint, is_best: bool) -> None:
    """Make `checkpoint` the run's last one, and rewrite metrics.csv. A failed write changes no file."""
    checkpoint.save(directory.incoming)
    directory.rotate_checkpoints(is_best)
    directory.write_metrics(checkpoint.history)


def write_archive(path: Path, content: dict[str, Any], concurrent: bool = False) -> None:
    """Write `content` with `torch.save`; see `atomic_write` for `concurrent`."""
    # Through a buffer, because torch reports a full disk as an obscure RuntimeError.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_write(path, concurrent=concurrent) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def read_archive(path: Path) -> Any:
    """Verify and load a `torch.save` archive. Return None if it holds anything but plain types."""
    try:
        with path.open("rb") as file:
            # torch.load ignores the archive's checksums, so a flipped bit would go undetected.
            with zipfile.ZipFile(file) as archive:
                if corrupt_member := archive.testzip():
                    raise zipfile.BadZipFile(f"bad checksum in {corrupt_member}")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise UserError(f"There is no checkpoint at {path}. Check the path.") from error
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: permission denied.") from error
    except pickle.UnpicklingError:
        return None
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise CorruptCheckpointError(
            f"{path} is corrupt or is not a checkpoint ({reason}). Use another copy."
        ) from error
