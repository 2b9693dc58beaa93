"""What a comparison needs to know about one run, without its weights."""

import math
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from dcnn.analysis.complexity import WeightShapes, get_weight_shapes
from dcnn.analysis.data_identity import DataIdentity
from dcnn.checkpoint import Checkpoint, read_checkpoint
from dcnn.data.preprocessing import Preprocessing
from dcnn.errors import UserError
from dcnn.inference.options import WeightsKind
from dcnn.models.factory import Architecture
from dcnn.recipe.files import read_recipe_file
from dcnn.recipe.loading import resolve_recipe
from dcnn.recipe.schema import flatten
from dcnn.run_directory import MetricsRow, RunDirectory


@dataclass(frozen=True)
class RunRecord:
    """The recipe, metrics and data identity of a run directory or checkpoint.

    Attributes:
        recipe: The nested recipe, with the defaults of any keys that are newer than the run.
        error: Why no checkpoint could be read. If it is set, the attributes after it have their defaults.
        input_shape: The (channels, height, width) of the network's input.
        weight_shapes: Tell apart two versions of a user's model, which have the same name and arguments.
    """

    path: Path
    recipe: dict[str, Any]
    history: list[MetricsRow]
    error: str | None = None
    is_finished: bool = False
    steps_per_epoch: int = 0
    total_steps: int = 0
    architecture: Architecture | None = None
    input_shape: tuple[int, int, int] = (0, 0, 0)
    weight_shapes: WeightShapes = field(default_factory=dict)
    data: DataIdentity = field(default_factory=DataIdentity)

    @property
    def name(self) -> str:
        return self.path.absolute().name if self.path.is_dir() else str(self.path)

    @property
    def seed(self) -> int | None:
        return self.recipe.get("seed")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The recipe by dotted key. Of all empty mappings, only that of model.convert has a meaning."""
        settings = flatten(self.recipe).items()
        return {key: value for key, value in settings if value != {} or key == "model.convert"}

    @property
    def final_metrics(self) -> MetricsRow:
        """The last row of metrics.csv that has an accuracy."""
        return next((row for row in reversed(self.history) if {"val_top1", "test_top1"} & row.keys()), {})

    @property
    def is_averaged(self) -> bool:
        return any(column.endswith("_averaged") for column in self.final_metrics)

    @property
    def batch_limit(self) -> int | None:
        """The value of trainer.limit_val_batches, if it cut the final evaluation short."""
        return int(self.final_metrics.get("limit_val_batches", 0)) or None

    def select_column(self, column: str, weights: WeightsKind) -> str:
        """Return the name that `column` has for `weights`. A run without averaging has only raw ones."""
        averaged_column = f"{column}_averaged"
        return averaged_column if weights == "averaged" and averaged_column in self.final_metrics else column

    def get_series(self, column: str) -> dict[float, float]:
        """Return the finite values of a column of metrics.csv by epoch."""
        return {row["epoch"]: row[column] for row in self.history if math.isfinite(row.get(column, math.nan))}


def read_run_record(path: Path) -> RunRecord:
    """Read a checkpoint or a run directory. A run without a valid checkpoint gives its recipe and metrics."""
    try:
        return _create_record(path, read_checkpoint(path))
    except UserError as error:
        directory = RunDirectory(path)
        if not directory.is_run():
            raise
        reason = str(error) if directory.list_checkpoints() else "It has no checkpoint yet."
    recipe = read_recipe_file(directory.recipe_file) if directory.recipe_file.is_file() else {}
    return RunRecord(path, recipe and asdict(resolve_recipe(recipe)), directory.read_metrics(), reason)


def _create_record(path: Path, checkpoint: Checkpoint) -> RunRecord:
    return RunRecord(
        path=path,
        recipe=asdict(resolve_recipe(checkpoint.recipe)),
        history=checkpoint.history,
        is_finished=checkpoint.is_finished,
        steps_per_epoch=checkpoint.steps_per_epoch,
        total_steps=checkpoint.total_steps,
        architecture=Architecture(**checkpoint.architecture),
        input_shape=Preprocessing.from_dict(checkpoint.preprocessing).input_size,
        weight_shapes=get_weight_shapes(checkpoint.state_dict),
        data=DataIdentity.from_checkpoint(checkpoint, path),
    )
