"""The data module of a run. A batch that one rank cannot load raises the same error on every rank."""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from dcnn.checkpoint import Checkpoint
from dcnn.data.datamodule import ImageData, LazyLoader
from dcnn.data.decoding.image import UnreadableImageError
from dcnn.data.loader import Batch
from dcnn.data.manifest import DataChangedError, Manifest
from dcnn.data.preprocessing import Preprocessing
from dcnn.data.readers.factory import find_packs
from dcnn.data.run_manifest import require_run_manifest
from dcnn.distributed import DistributedContext, get_cpu_group, run_on_rank_zero
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings
from dcnn.recipe.schema import Recipe
from dcnn.training.job import EVALUATION_SPLITS


class DataLoadingError(UserError):
    """A batch could not be loaded. Every rank raises it before that batch, so the run can save."""

    def __init__(self, message: str, unreadable_names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.unreadable_names = unreadable_names


class RunData(ImageData):
    """Evaluates the test split along with the validation split, and raises DataLoadingError."""

    @property
    def evaluation_splits(self) -> list[str]:
        return [split for split in EVALUATION_SPLITS if split in self.split_sizes]

    def train_dataloader(self) -> "_CheckedLoader":  # type: ignore[override]
        return _CheckedLoader(super().train_dataloader())

    def val_dataloader(self) -> list["_CheckedLoader"]:  # type: ignore[override]
        loaders = (super().val_dataloader(), self.test_dataloader())
        return [_CheckedLoader(loader) for loader in loaders if isinstance(loader, LazyLoader)]

    def iter_checked_batches(self, steps: range) -> Iterator[Batch]:
        """Yield the micro-batches of `train_batches`. Every rank must take the same number of them."""
        return _iter_checked_batches(self.train_batches(steps))


def open_data(
    recipe: Recipe,
    context: DistributedContext,
    *,
    default_preprocessing: Preprocessing | None = None,
    parent: Manifest | None = None,
) -> RunData:
    """Open the data of a new run. `parent` is the manifest of the run that model.init names."""
    data = RunData.from_settings(
        recipe.data, seed=recipe.seed, default_preprocessing=default_preprocessing, parent=parent
    )
    _download_and_stage_data(data, context)
    data.setup()
    return data


def reopen_data(
    recipe: Recipe, context: DistributedContext, checkpoint: Checkpoint, source_path: Path
) -> RunData:
    """Open the splits that the manifest of `checkpoint`, which was read from `source_path`, records."""
    _download_and_stage_data(ImageData.from_settings(recipe.data), context)
    try:
        manifest = run_on_rank_zero(lambda: require_run_manifest(checkpoint, source_path, recipe.data))
        data = RunData.from_settings(
            recipe.data,
            seed=recipe.seed,
            preprocessing=Preprocessing.from_dict(checkpoint.preprocessing),
            manifest=manifest,
            repairable=checkpoint.training.get("unreadable_images", []),
        )
        data.setup()
    except DataChangedError as error:
        raise UserError(
            f"{source_path} was trained on other data than {error.location}: {error.difference}.\n"
            "Restore the images, point `data.path` at them, or start a new run in another `out`."
        ) from error
    return data


def get_packing_hint(settings: DataSettings) -> str | None:
    """Suggest a pack in a Slurm job, where many small files are slow for this job and for all others."""
    if "SLURM_JOB_ID" not in os.environ or settings.is_in_memory or not settings.path:
        return None
    if find_packs(Path(settings.path)):
        return None
    command = ["dcnn", "pack", settings.path, f"{settings.path}-packed"]
    for key in ("labels", "val_labels", "classes", "class_depth"):
        if (value := getattr(settings, key)) is not None:
            command += [f"--{key}", str(value)]
    return f"A pack loads faster than these files. To make one: {shlex.join(command)}"


def _download_and_stage_data(data: ImageData, context: DistributedContext) -> None:
    if data.settings.dataset:
        run_on_rank_zero(data.prepare_data)  # nodes that share a directory download only once
    if context.local_rank == 0:
        data.prepare_data()
    if (group := get_cpu_group()) is not None:
        dist.barrier(group)


@dataclass
class _CheckedLoader:
    loader: LazyLoader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        return _iter_checked_batches(self.loader)


def _iter_checked_batches(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield `batches`, and raise DataLoadingError in place of the first that any rank fails to load."""
    if (group := get_cpu_group()) is None:
        try:
            yield from batches
        except UserError as error:
            raise _combine_errors([error]) from error
        return
    # One batch ahead, so that the all-reduce for a batch overlaps the step before it.
    iterator = iter(batches)
    prefetched = _PrefetchedBatch(iterator, group)
    while (batch := prefetched.wait()) is not None:
        prefetched = _PrefetchedBatch(iterator, group)
        yield batch


class _PrefetchedBatch:
    """Loads a batch, and starts an asynchronous all-reduce of whether that failed."""

    def __init__(self, iterator: Iterator[Batch], group: dist.ProcessGroup) -> None:
        self._group = group
        self._batch: Batch | None = None
        self._error: UserError | None = None
        try:
            self._batch = next(iterator, None)
        except UserError as error:
            self._error = error
        self._failure_count = torch.tensor(int(self._error is not None), device="cpu")
        self._work = dist.all_reduce(self._failure_count, group=group, async_op=True)

    def wait(self) -> Batch | None:
        """Return the batch, or None after the last one."""
        self._work.wait()
        if self._failure_count.item():
            errors: list[UserError | None] = [None] * self._group.size()
            dist.all_gather_object(errors, self._error, self._group)
            raise _combine_errors([error for error in errors if error is not None])
        return self._batch


def _combine_errors(errors: list[UserError]) -> DataLoadingError:
    unreadable_names = [error.name for error in errors if isinstance(error, UnreadableImageError)]
    return DataLoadingError("\n".join(dict.fromkeys(map(str, errors))), unreadable_names)
