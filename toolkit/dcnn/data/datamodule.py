"""The LightningDataModule."""

import sys
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch.distributed as dist
from lightning.pytorch import LightningDataModule
from torch import Tensor

from dcnn.data.backends.base import Backend, LoaderContext
from dcnn.data.backends.native import NativeBackend
from dcnn.data.backends.resident import ResidentImages
from dcnn.data.dataset import Split
from dcnn.data.device import Batch
from dcnn.data.loader import BatchLoader, iter_center_crops, limit_worker_count, should_use_kernels
from dcnn.data.manifest import Manifest
from dcnn.data.prefetch import get_default_worker_count
from dcnn.data.preprocessing import Preprocessing
from dcnn.data.readers.factory import find_layout
from dcnn.data.sampler import ShardSpec
from dcnn.data.splits import RunSplits, open_run_splits
from dcnn.data.staging import stage_pack
from dcnn.data.statistics import choose_geometry, resolve_normalization
from dcnn.data.transforms.custom import CustomTransform
from dcnn.data.transforms.resize import CenterCrop
from dcnn.distributed import run_on_rank_zero
from dcnn.errors import UserError, format_suggestion
from dcnn.imports import instantiate_class
from dcnn.recipe.data import DataSettings

# This many images determine the mean to about half a gray level.
_MAX_IMAGES_FOR_STATISTICS = 10_000
_STATISTICS_BATCH_SIZE = 128

# A larger split is read batch by batch, which gives the same pixels.
MAX_RESIDENT_BYTES = 2**31


@dataclass
class LazyLoader:
    """An iterable that does nothing until a batch is requested, because Lightning calls `iter` early."""

    iter_batches: Callable[[], Iterator[Batch]]
    count_batches: Callable[[], int]

    def __len__(self) -> int:
        return self.count_batches()

    def __iter__(self) -> Iterator[Batch]:
        yield from self.iter_batches()


class _SuspendedBatches(NamedTuple):
    """The training iterator between two epochs, while its backend prefetches the batches from `step` on."""

    step: int
    context: LoaderContext
    batches: Generator[Batch, None, None]


class ImageData(LightningDataModule):
    """Normalized batches on the trainer's device, which depend only on the keys, the seed and the step.

    Args:
        path: Class directories, the output of `dcnn pack`, or the download root of a `dataset`.
        seed: Determines the holdout, the sample order and the augmentation.
        preprocessing: Used unchanged, as when a run resumes.
        default_preprocessing: A pretrained model's preprocessing. It provides what the keys leave unset.
        manifest: A resumed run's manifest, which the splits then follow.
        parent: The manifest of the run that the initial weights come from. No image that it trained on is
            used for evaluation.
        repairable: The names of the images that a resumed run reported as unreadable.
        keys: The keys of a recipe's `data` section, such as batch_size, image_size and workers. `transform`
            may also be the callable itself.
    """

    def __init__(
        self,
        path: Path | str | None = None,
        *,
        seed: int = 0,
        preprocessing: Preprocessing | None = None,
        default_preprocessing: Preprocessing | None = None,
        manifest: Manifest | None = None,
        parent: Manifest | None = None,
        repairable: Collection[str] = (),
        **keys: Any,
    ) -> None:
        super().__init__()
        known_keys = [field.name for field in fields(DataSettings)]
        for key in sorted(keys.keys() - known_keys):
            raise UserError(f"There is no data key {key}.{format_suggestion(key, known_keys)}")
        transform = keys.pop("transform") if callable(keys.get("transform")) else None
        self.settings = DataSettings(path=None if path is None else str(path), **keys)
        if self.settings.transform:
            transform = instantiate_class(self.settings.transform, "data.transform", Callable)  # type: ignore[arg-type]
        self.seed = seed
        self._transform = None if transform is None else CustomTransform(transform)
        self._given_preprocessing, self._default_preprocessing = preprocessing, default_preprocessing
        self._open_splits = partial(
            open_run_splits, seed=seed, manifest=manifest, parent=parent, repairable=repairable
        )
        self._started_epoch_count = 0
        self._suspended: _SuspendedBatches | None = None
        self._resident_images: dict[tuple[str, CenterCrop], ResidentImages] = {}

    @classmethod
    def from_settings(cls, settings: DataSettings, **arguments: Any) -> Self:
        """Create the data module from a recipe's `data` section and the constructor's other `arguments`."""
        return cls(**{field.name: getattr(settings, field.name) for field in fields(settings)}, **arguments)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_suspended": None}

    def prepare_data(self) -> None:
        """Download the data set or stage the pack. Lightning calls this once on each node."""
        if self.settings.dataset not in (None, "digits"):
            find_layout(self.settings)["train"]()
        stage_pack(self.settings)

    def setup(self, stage: str | None = None) -> None:
        """Open the data. If torch.distributed is initialized, every rank must call this."""
        _ = self.loaders

    def close(self) -> None:
        """End the worker processes. They start again if another batch is requested."""
        if self._suspended:
            self._suspended.batches.close()
            self._suspended = None
        for loader in vars(self).get("loaders", {}).values():
            loader.backend.close()

    def teardown(self, stage: str) -> None:
        self.close()

    def on_exception(self, exception: BaseException) -> None:
        self.close()

    @property
    def splits(self) -> dict[str, Split]:
        return {name: loader.split for name, loader in self.loaders.items()}

    @property
    def manifest(self) -> Manifest:
        return self._run_splits.manifest

    @property
    def classes(self) -> list[str]:
        return self.splits["train"].classes

    @property
    def preprocessing(self) -> Preprocessing:
        return self.loaders["train"].preprocessing

    @property
    def split_sizes(self) -> dict[str, int]:
        return {name: len(split) for name, split in self.splits.items()}

    @property
    def train_class_counts(self) -> list[int]:
        """The number of training images of each class, in the order of `classes`."""
        return np.bincount(self.splits["train"].labels, minlength=len(self.classes)).tolist()

    @property
    def steps_per_epoch(self) -> int:
        return self.split_sizes["train"] // self.settings.batch_size

    def train_batches(self, steps: range) -> Iterator[Batch]:
        """Yield this rank's micro-batches of any `steps`."""
        return self.loaders["train"].iter_train_batches(steps, self.get_context())

    def train_dataloader(self) -> LazyLoader:
        """Load from the trainer's step to the end of its epoch. With no trainer, each pass is an epoch."""
        return LazyLoader(
            self._iter_rest_of_epoch, lambda: self.steps_per_epoch * self.get_context().shard.accumulation
        )

    def val_dataloader(self) -> LazyLoader | list[LazyLoader]:
        return self._create_eval_loader("val")

    def test_dataloader(self) -> LazyLoader | list[LazyLoader]:
        return self._create_eval_loader("test")

    def _iter_rest_of_epoch(self) -> Iterator[Batch]:
        step = self.trainer.global_step if self.trainer else self._started_epoch_count * self.steps_per_epoch
        self._started_epoch_count += 1
        context, stop_step = self.get_context(), (step // self.steps_per_epoch + 1) * self.steps_per_epoch
        suspended, self._suspended = self._suspended, None
        if suspended and (suspended.step, suspended.context) == (step, context):
            batches = suspended.batches
        else:
            batches = self.loaders["train"].iter_train_batches(range(step, sys.maxsize), context)
        del suspended
        yield from islice(batches, (stop_step - step) * context.shard.accumulation - 1)
        last_batch = next(batches)
        # Before the last yield, because Lightning does not resume this generator after it.
        self._suspended = _SuspendedBatches(stop_step, context, batches)
        yield last_batch

    def _create_eval_loader(self, name: str) -> LazyLoader | list[LazyLoader]:
        if (loader := self.loaders.get(name)) is None:
            return []
        return LazyLoader(
            lambda: loader.iter_eval_batches(self.get_context()),
            lambda: loader.count_eval_batches(self.get_context().shard),
        )

    def _get_worker_count(self, split: Split) -> int:
        if self.settings.workers is not None:
            return self.settings.workers
        default_count = get_default_worker_count(self.trainer.num_devices if self.trainer else 1)
        return limit_worker_count(default_count, len(split))

    def get_context(self) -> LoaderContext:
        """Return the shard, device and worker count of this process."""
        trainer, worker_count = self.trainer, self._get_worker_count(self.loaders["train"].split)
        if trainer is not None:
            shard = ShardSpec(trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches)
            return LoaderContext(shard, trainer.strategy.root_device, worker_count)
        is_distributed = dist.is_available() and dist.is_initialized()
        shard = ShardSpec(dist.get_rank(), dist.get_world_size()) if is_distributed else ShardSpec()
        return LoaderContext(shard, worker_count=worker_count)

    @cached_property
    def loaders(self) -> dict[str, BatchLoader]:
        """The loader of each split. The first access opens the data."""
        settings, splits = self.settings, self._run_splits.splits
        if (image_count := len(splits["train"])) < settings.batch_size:
            raise UserError(
                f"data.batch_size is {settings.batch_size}, but there are only {image_count} training "
                "images. "
                "Lower it."
            )
        preprocessing = self._given_preprocessing or run_on_rank_zero(
            partial(self._compute_preprocessing, splits["train"])
        )
        splits = {name: split.with_pixel_range(preprocessing.pixel_range) for name, split in splits.items()}
        use_kernels = settings.uses_random_crop or (
            not settings.is_in_memory and should_use_kernels(splits["train"], image_count)
        )
        backend = _create_backend(settings, list(splits.values()), preprocessing, use_kernels)
        return {
            name: BatchLoader(
                split,
                settings,
                preprocessing,
                self.seed,
                backend,
                use_kernels,
                self._get_resident_images(name, split, preprocessing),
                self._transform,
            )
            for name, split in splits.items()
        }

    @cached_property
    def _run_splits(self) -> RunSplits:
        settings = stage_pack(self.settings)
        open_splits = partial(self._open_splits, settings)
        # A staged pack has its own path on each node, and a built-in data set is faster to read than to send.
        return open_splits() if settings.stage_to or settings.dataset else run_on_rank_zero(open_splits)

    def _compute_preprocessing(self, train_split: Split) -> Preprocessing:
        settings, normalization = self.settings, self.settings.normalize
        preprocessing = choose_geometry(settings, train_split, self._default_preprocessing)
        if normalization is None and settings.is_in_memory and self._default_preprocessing is None:
            normalization = "mean_std"
        if normalization is not None:
            preprocessing = resolve_normalization(
                preprocessing, normalization, self._iter_sample_crops(train_split, preprocessing)
            )
        if settings.std:
            preprocessing = replace(preprocessing, std=(settings.std,) * preprocessing.channels)
        return preprocessing

    def _iter_sample_crops(self, split: Split, geometry: Preprocessing) -> Iterator[Tensor]:
        """Yield the uint8 NCHW center crops on which the statistics are computed."""
        image_count = len(split) if self.settings.is_in_memory else _MAX_IMAGES_FOR_STATISTICS
        indices, batch_size = split.sample_indices(image_count), _STATISTICS_BATCH_SIZE
        if resident := self._get_resident_images("train", split, geometry):
            for start in range(0, len(indices), batch_size):
                yield resident.gather(indices[start : start + batch_size], LoaderContext().device)
        else:
            yield from iter_center_crops(split, geometry, indices, batch_size, self._get_worker_count(split))

    def _get_resident_images(self, name: str, split: Split, geometry: Preprocessing) -> ResidentImages | None:
        """Return the cache of a split's center crops, which the statistics and the loader share."""
        if not self.settings.is_in_memory or len(split) * np.prod(geometry.input_size) > MAX_RESIDENT_BYTES:
            return None
        resident = ResidentImages(partial(_load_center_crops, split, geometry, self._get_worker_count(split)))
        return self._resident_images.setdefault((name, CenterCrop.from_preprocessing(geometry)), resident)


def _load_center_crops(split: Split, geometry: Preprocessing, worker_count: int) -> Tensor:
    [crops] = iter_center_crops(split, geometry, range(len(split)), len(split), worker_count)
    return crops


def _create_backend(
    settings: DataSettings, splits: list[Split], preprocessing: Preprocessing, use_kernels: bool
) -> Backend:
    if settings.loader == "native":
        return NativeBackend(splits, use_kernels)
    if settings.is_in_memory:
        raise UserError("data.loader is ffcv, which reads a pack. Unset data.dataset and data.in_memory.")
    from dcnn.data.backends.ffcv import FfcvBackend

    return FfcvBackend(splits, settings.batch_size, CenterCrop.from_preprocessing(preprocessing))
