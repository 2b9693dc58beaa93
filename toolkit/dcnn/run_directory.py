"""The layout of a run directory. No other module spells its file names, and this one imports no torch."""

import csv
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dcnn.errors import UserError
from dcnn.fileio import (
    LOCK_NAME,
    atomic_write,
    check_directory_replaceable,
    lock_directory,
    require_disk_space,
)

# The first entry of status.json, which tells it from another program's file of that name.
STATUS_GENERATOR = "dcnn fit"

MetricsRow = dict[str, float]


class RunDirectory:
    """The paths of one run, its lock, and the rotation of its checkpoints. The directory need not exist."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe_file = path / "recipe.yaml"
        self.metrics_file = path / "metrics.csv"
        self.status_file = path / "status.json"
        self.attempts_file = path / "attempts.jsonl"
        self.log_file = path / "train.log"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.last = self.checkpoints / "last.ckpt"
        self.previous = self.checkpoints / "previous.ckpt"
        self.best = self.checkpoints / "best.ckpt"
        self.incoming = self.checkpoints / ".next.ckpt"
        self.manifest_file = self.checkpoints / "manifest.pt"  # only for checkpoints of format 1
        self._lock_file = path / LOCK_NAME

    @classmethod
    def from_checkpoint_file(cls, path: Path) -> "RunDirectory | None":
        """Return the run whose last, previous or best checkpoint `path` is, or None for any other file."""
        path = path.resolve()
        directory = cls(path.parent.parent)
        return directory if path in (directory.last, directory.previous, directory.best) else None

    def is_run(self) -> bool:
        """Return whether training has used this directory. A lock file or a recipe.yaml is no proof."""
        if self._has_status_file() or self.list_checkpoints():
            return True
        # A run of version 0.1 has no status.json, and may have been killed before its first checkpoint.
        return all(path.exists() for path in (self.recipe_file, self._lock_file, self.tensorboard))

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoint files that exist, in the order in which readers try them."""
        return [path for path in (self.last, self.previous, self.best) if path.is_file()]

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Be the only writer. A directory that holds no run afterwards is left as it was found."""
        self.check_replaceable()
        with lock_directory(self.path, wait=False):
            yield

    def check_replaceable(self) -> None:
        """Raise a UserError if training would overwrite a file that is not part of a run."""
        paths = (self.recipe_file, self.metrics_file, self.status_file, self.attempts_file, self.log_file)
        file_names = [path.name for path in paths]
        check_directory_replaceable(self.path, file_names, lambda _: self.is_run(), "a run")

    def rotate_checkpoints(self, is_best: bool) -> None:
        """Make `incoming` the last checkpoint. A kill at any point leaves a complete one to read."""
        # best.ckpt goes first: a kill after it makes the run repeat these steps, but loses no best.
        if is_best:
            with atomic_write(self.best) as temporary_path:
                shutil.copyfile(self.incoming, temporary_path)
        if self.last.exists():
            self.last.replace(self.previous)
        self.incoming.replace(self.last)

    def rename_corrupt_checkpoint(self) -> None:
        """Move a corrupt last.ckpt aside, so that the next save does not rotate it over previous.ckpt."""
        self.last.replace(self.last.with_suffix(".damaged"))

    def write_recipe(self, yaml_text: str) -> None:
        with atomic_write(self.recipe_file) as temporary_path:
            temporary_path.write_text(yaml_text, encoding="utf-8")

    def write_metrics(self, rows: list[MetricsRow]) -> None:
        """Rewrite all of metrics.csv, so that no row is lost or repeated after a kill."""
        columns = list({column: None for row in rows for column in row})
        with (
            atomic_write(self.metrics_file) as temporary_path,
            temporary_path.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)

    def read_metrics(self) -> list[MetricsRow]:
        """Return the rows of metrics.csv without their empty cells, or no rows if the file is missing."""
        if not self.metrics_file.is_file():
            return []
        try:
            with self.metrics_file.open(encoding="utf-8-sig", newline="") as file:
                rows = csv.DictReader(file)
                return [{column: float(cell) for column, cell in row.items() if cell} for row in rows]
        except (ValueError, TypeError, csv.Error) as error:
            raise UserError(
                f"{self.metrics_file} is not as `dcnn fit` wrote it ({error}). Restore it, or move it away."
            ) from error

    def check_space(self, checkpoint_bytes: int) -> None:
        """Require space for the last, previous and best checkpoints, and for new copies of two of them."""
        require_disk_space(self.path, (5 - len(self.list_checkpoints())) * checkpoint_bytes)

    def _has_status_file(self) -> bool:
        try:
            with self.status_file.open("rb") as file:
                return f'"generator": "{STATUS_GENERATOR}"'.encode() in file.read(64)
        except OSError:
            return False


def find_run_directories(path: Path) -> list[RunDirectory]:
    """Return the run at `path`, or else the runs below it in sorted order, following symbolic links."""
    runs, visited = [], set()
    for root, subdirectories, _ in os.walk(path, followlinks=True):
        directory, real_path = RunDirectory(Path(root)), os.path.realpath(root)
        if real_path in visited:
            subdirectories.clear()
        elif directory.is_run():
            runs.append(directory)
            subdirectories.clear()
        visited.add(real_path)
        subdirectories.sort()
    return runs
