"""The default backend, which crops in worker processes."""

import math
import os
import weakref
from collections.abc import Generator, Iterable, Sequence
from itertools import chain

import torch

from dcnn.data.backends.base import CropRequest, LoaderContext
from dcnn.data.backends.pool import LoaderWorkerError, WorkerPool
from dcnn.data.dataset import Split
from dcnn.data.device import allocate_host_images
from dcnn.data.prefetch import prefetch

_PREFETCH_IMAGES_PER_WORKER = 64
_MIN_PREFETCH_DEPTH, _MAX_PREFETCH_DEPTH = 2, 8


class NativeBackend:
    """Crops the images of `splits` in one pool of workers, which starts with the first batch.

    Args:
        uses_kernels: Whether any crop needs numba's kernels, which are then loaded once, before the fork.
    """

    def __init__(self, splits: Sequence[Split], uses_kernels: bool) -> None:
        self._splits, self._uses_kernels = splits, uses_kernels
        self._pool: WorkerPool | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return NativeBackend, (self._splits, self._uses_kernels)

    def iter_crops(
        self, split: Split, requests: Iterable[CropRequest], context: LoaderContext
    ) -> Generator[torch.Tensor, None, None]:
        if not context.worker_count:
            for request in requests:
                images = allocate_host_images(request.shape, context.device)
                request.render(split, map(split.read, request.indices.tolist()), images.numpy())
                yield images
            return

        requests = iter(requests)
        if (first_request := next(requests, None)) is None:
            return
        pool = self._start_pool(context.worker_count)
        prefetch_depth = math.ceil(
            _PREFETCH_IMAGES_PER_WORKER * context.worker_count / len(first_request.indices)
        )
        pending_batches = (
            pool.submit(split, request, allocate_host_images(request.shape, context.device))
            for request in chain([first_request], requests)
        )
        try:
            yield from map(
                pool.wait,
                prefetch(pending_batches, min(max(prefetch_depth, _MIN_PREFETCH_DEPTH), _MAX_PREFETCH_DEPTH)),
            )
        except LoaderWorkerError:
            self.close()
            raise

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def _start_pool(self, worker_count: int) -> WorkerPool:
        if self._pool is None or self._pool.owner_pid != os.getpid():
            if self._uses_kernels:
                from dcnn.data.transforms.region_crop import load_kernels  # numba is slow to import

                load_kernels()
            try:
                self._pool = WorkerPool(self._splits, worker_count)
            except OSError as error:
                raise LoaderWorkerError(
                    f"Cannot start {worker_count} loader workers: {error.strerror}. Lower data.workers."
                ) from error
            weakref.finalize(self, self._pool.close)
        return self._pool
