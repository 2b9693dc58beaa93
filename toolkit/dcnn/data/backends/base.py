"""The interface between `BatchLoader` and its backends."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch

from dcnn.data.dataset import Split, StoredImage
from dcnn.data.sampler import ShardSpec


@dataclass(frozen=True)
class LoaderContext:
    """The shard, device and worker count of one rank. None of them changes a step's global batch."""

    shard: ShardSpec = field(default_factory=ShardSpec)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    worker_count: int = 0


class Crop(Protocol):
    """A picklable transform from a stored image to an array of `shape`: height, width and channels."""

    @property
    def shape(self) -> tuple[int, int, int]: ...

    def render(
        self,
        split: Split,
        index: int,
        stored: StoredImage,
        random_numbers: list[float],
        mirror: bool,
        out: np.ndarray,
    ) -> None:
        """Fill `out`, a uint8 array of `shape`, from `stored`, which is `split.read(index)`."""


@dataclass(frozen=True)
class CropRequest:
    """A batch to crop. Each array has a row per image."""

    crop: Crop
    indices: np.ndarray
    random_numbers: np.ndarray
    mirror_flags: np.ndarray

    @classmethod
    def from_indices(cls, crop: Crop, indices: np.ndarray) -> "CropRequest":
        """Create a request without randomness, as for evaluation."""
        return cls(crop, indices, np.empty((len(indices), 0)), np.zeros(len(indices), bool))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.indices), *self.crop.shape

    def __getitem__(self, rows: slice) -> "CropRequest":
        return CropRequest(self.crop, self.indices[rows], self.random_numbers[rows], self.mirror_flags[rows])

    def render(self, split: Split, stored_images: Iterable[StoredImage], out: np.ndarray) -> None:
        """Fill `out`, a uint8 array of `shape`, from the result of `split.read` for each index."""
        columns = (
            self.indices.tolist(),
            stored_images,
            self.random_numbers.tolist(),
            self.mirror_flags.tolist(),
        )
        for arguments in zip(*columns, out, strict=True):
            self.crop.render(split, *arguments)


class Backend(Protocol):
    def iter_crops(
        self, split: Split, requests: Iterable[CropRequest], context: LoaderContext
    ) -> Generator[torch.Tensor, None, None]:
        """Yield a new uint8 NHWC host tensor per request, which is pinned for a CUDA `context.device`.

        `requests` is consumed ahead and may be endless. An unreadable image raises when its batch is due.
        """

    def close(self) -> None:
        """Release all processes and memory. The backend restarts when it is used again."""
