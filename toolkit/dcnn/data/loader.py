"""One rank's training and evaluation batches, normalized and on its device."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dcnn.data.backends.base import Backend, CropRequest, LoaderContext
from dcnn.data.backends.native import NativeBackend
from dcnn.data.backends.resident import ResidentImages
from dcnn.data.dataset import ArrayReader, Split
from dcnn.data.device import Batch, allocate_float_images, copy_to_device, run_on_loader_stream
from dcnn.data.prefetch import get_default_worker_count
from dcnn.data.preprocessing import Preprocessing
from dcnn.data.sampler import BatchRng, RngStream, ShardSpec, get_step_samples
from dcnn.data.transforms.augment import augment_images, draw_warp_parameters
from dcnn.data.transforms.custom import CustomTransform
from dcnn.data.transforms.erasing import erase_rectangles
from dcnn.data.transforms.mixup import include_mixup_partners, mix_batch
from dcnn.data.transforms.resize import CenterCrop
from dcnn.recipe.data import DataSettings

# For fewer images, forking a worker or loading numba takes longer than it saves.
_MIN_IMAGES_PER_WORKER = 32
_MIN_IMAGES_FOR_KERNELS = 2048


@dataclass
class BatchLoader:
    """The batches of one split.

    Args:
        use_kernels: Whether center crops use numba's kernels, which `backend` must then have loaded.
        resident: The split's center crops, if they are kept on the device.
    """

    split: Split
    settings: DataSettings
    preprocessing: Preprocessing
    seed: int
    backend: Backend
    use_kernels: bool = False
    resident: ResidentImages | None = None
    transform: CustomTransform | None = None

    def iter_train_batches(self, steps: range, context: LoaderContext) -> Generator[Batch, None, None]:
        """Yield this rank's micro-batches of `steps`: float32 NCHW images, and their targets."""
        device, micro_batches = context.device, self._iter_micro_batches(steps, context.shard)
        if self.resident and not self.settings.uses_random_crop and not self.settings.train_sizes:
            for rng, positions in micro_batches:
                yield run_on_loader_stream(device, self._gather_train_batch, rng, positions, device)
            return
        with closing(self.iter_train_crops(steps, context)) as batches:
            for (rng, positions), crops in zip(micro_batches, batches, strict=True):
                yield run_on_loader_stream(device, self._upload_train_batch, crops, rng, positions, device)

    def iter_train_crops(self, steps: range, context: LoaderContext) -> Generator[Tensor, None, None]:
        """Yield the cropped and mirrored images of each micro-batch, as uint8 NHWC on the host."""
        requests = (self._make_request(rng) for rng, _ in self._iter_micro_batches(steps, context.shard))
        return self.backend.iter_crops(self.split, requests, context)

    def iter_eval_batches(self, context: LoaderContext) -> Generator[Batch, None, None]:
        """Yield images and labels. Each image goes to one rank, and empty batches keep ranks aligned."""
        with closing(self.iter_eval_crops(context)) as batches:
            for indices in self._split_eval_indices(context.shard):
                crops = next(batches) if len(indices) and not self.resident else None
                yield run_on_loader_stream(
                    context.device, self._build_eval_batch, crops, indices, context.device
                )

    def iter_eval_crops(self, context: LoaderContext) -> Generator[Tensor, None, None]:
        """Yield the center crops of each nonempty evaluation batch, as uint8 NHWC on the host."""
        batches = filter(len, self._split_eval_indices(context.shard))
        requests = (CropRequest.from_indices(self._center_crop, indices) for indices in batches)
        return self.backend.iter_crops(self.split, requests, context)

    def count_eval_batches(self, shard: ShardSpec) -> int:
        """Return the number of evaluation batches, which is the same on every rank."""
        return -(
            -len(self.split) // (shard.world_size * shard.get_micro_batch_size(self.settings.batch_size))
        )

    @cached_property
    def _center_crop(self) -> CenterCrop:
        return CenterCrop.from_preprocessing(self.preprocessing, self.use_kernels)

    def _split_eval_indices(self, shard: ShardSpec) -> list[np.ndarray]:
        batch_size = shard.get_micro_batch_size(self.settings.batch_size)
        indices = np.arange(shard.rank, len(self.split), shard.world_size)
        return [
            indices[index * batch_size : (index + 1) * batch_size]
            for index in range(self.count_eval_batches(shard))
        ]

    def _build_eval_batch(self, crops: Tensor | None, indices: np.ndarray, device: torch.device) -> Batch:
        if crops is not None:
            images = crops.to(device, non_blocking=True).permute(0, 3, 1, 2)
        elif self.resident:
            images = self.resident.gather(indices, device)
        else:
            images = torch.empty(0, *self.preprocessing.input_size, device=device)
        return self._normalize(images), copy_to_device(self.split.labels[indices], device)

    def _iter_micro_batches(self, steps: range, shard: ShardSpec) -> Iterator[tuple[BatchRng, range]]:
        """Yield the random numbers of the samples to load, and the positions of those to return."""
        micro_batches = shard.get_micro_batches(self.settings.batch_size)
        loaded_ranges = [include_mixup_partners(positions, self.settings) for positions in micro_batches]
        for step in steps:
            for loaded_positions, positions in zip(loaded_ranges, micro_batches, strict=True):
                yield BatchRng(self.seed, step, loaded_positions), positions

    def _make_request(self, rng: BatchRng) -> CropRequest:
        settings, indices, mirror_flags = self.settings, self._get_indices(rng), self._draw_mirror_flags(rng)
        height, width, channels = self._center_crop.shape
        epoch = rng.step // (len(self.split) // settings.batch_size)
        if sizes := [size for first_epoch, size in settings.train_sizes if first_epoch <= epoch]:
            height, width = (round(length * sizes[-1] / min(height, width)) for length in (height, width))
        if not settings.uses_random_crop:
            request = CropRequest.from_indices(
                replace(self._center_crop, shape=(height, width, channels)), indices
            )
            return replace(request, mirror_flags=mirror_flags)

        from dcnn.data.transforms.random_crop import RandomCrop  # numba is slow to import

        crop = RandomCrop((height, width, channels), settings.min_area, settings.max_aspect)
        return CropRequest(
            crop, indices, rng.draw_uniform(RngStream.CROP, crop.RANDOM_NUMBER_COUNT), mirror_flags
        )

    def _upload_train_batch(
        self, crops: Tensor, rng: BatchRng, positions: range, device: torch.device
    ) -> Batch:
        images = crops.to(device, non_blocking=True).permute(0, 3, 1, 2)
        return self._postprocess_train_batch(augment_images(images, self.settings, rng), rng, positions)

    def _gather_train_batch(self, rng: BatchRng, positions: range, device: torch.device) -> Batch:
        assert self.resident
        settings, indices = self.settings, self._get_indices(rng)
        shifts = np.zeros((len(indices), 2), np.int64)
        is_translation_only = settings.shift and not (settings.rotate or settings.zoom)
        if is_translation_only:
            shifts[:], settings = draw_warp_parameters(settings, rng)[0], self._settings_without_shift
        if is_translation_only or settings.uses_horizontal_flip:
            images = self.resident.gather_augmented(indices, self._draw_mirror_flags(rng), shifts, device)
        else:
            images = self.resident.gather(indices, device)
        return self._postprocess_train_batch(augment_images(images, settings, rng), rng, positions)

    @cached_property
    def _settings_without_shift(self) -> DataSettings:
        return replace(self.settings, shift=0)

    def _postprocess_train_batch(self, images: Tensor, rng: BatchRng, positions: range) -> Batch:
        targets = copy_to_device(self.split.labels[self._get_indices(rng)], images.device)
        if self.transform:
            images, targets = self.transform(images, targets, rng)
        images = erase_rectangles(self._normalize(images), self.settings.random_erasing, rng)
        return mix_batch(images, targets, len(self.split.classes), self.settings, rng, positions)

    def _normalize(self, images: Tensor) -> Tensor:
        return self.preprocessing.normalize(images, out=allocate_float_images(images))

    def _get_indices(self, rng: BatchRng) -> np.ndarray:
        indices = get_step_samples(self.seed, rng.step, len(self.split), self.settings.batch_size)
        return indices[rng.positions.start : rng.positions.stop]

    def _draw_mirror_flags(self, rng: BatchRng) -> np.ndarray:
        return rng.draw_flags(RngStream.MIRROR, 0.5 if self.settings.uses_horizontal_flip else 0)


def should_use_kernels(split: Split, image_count: int) -> bool:
    """Return whether importing numba saves time on the center crops of `image_count` images of `split`."""
    return image_count >= _MIN_IMAGES_FOR_KERNELS and not isinstance(split.reader, ArrayReader)


def limit_worker_count(worker_count: int, image_count: int) -> int:
    """Lower `worker_count`, possibly to 0, so that each worker has enough of `image_count` images."""
    return min(worker_count, image_count // _MIN_IMAGES_PER_WORKER)


def iter_center_crops(
    split: Split,
    preprocessing: Preprocessing,
    indices: Sequence[int] | np.ndarray,
    batch_size: int,
    workers: int | None = None,
) -> Generator[Tensor, None, None]:
    """Yield the center crops of `indices`, in order, as uint8 NCHW batches in channels-last memory."""
    split, indices = split.with_pixel_range(preprocessing.pixel_range), np.asarray(indices, np.int64)
    batches = (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))
    crop = CenterCrop.from_preprocessing(preprocessing, should_use_kernels(split, len(indices)))
    reader = split.reader
    if isinstance(reader, ArrayReader) and reader.pixels.shape[1:] == crop.shape and crop.crop_pct == 1:
        for batch in batches:
            yield torch.from_numpy(reader.pixels[split.rows[batch]]).permute(0, 3, 1, 2)
        return
    worker_count = get_default_worker_count() if workers is None else workers
    context = LoaderContext(worker_count=limit_worker_count(worker_count, len(indices)))
    requests = (CropRequest.from_indices(crop, batch) for batch in batches)
    with closing(NativeBackend([split], crop.use_kernels)) as backend:
        for images in backend.iter_crops(split, requests, context):
            yield images.permute(0, 3, 1, 2)
