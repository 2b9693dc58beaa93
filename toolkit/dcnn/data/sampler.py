"""Sample order, sharding and random numbers, all of which are functions of the seed and a counter."""

from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np

from dcnn.errors import UserError


class RngStream(IntEnum):
    """Independent random streams, so that enabling one augmentation does not change the others.

    The values are part of the seed. Changing one changes the results of existing runs.
    """

    HOLDOUT = 1
    ORDER = 2
    CROP = 3
    MIRROR = 4
    WARP = 5
    JITTER = 6
    RANDAUGMENT = 7
    MIXING = 8
    VERTICAL_FLIP = 9
    ERASING = 10
    ERASING_NOISE = 11
    TRANSFORM = 12


def create_generator(seed: int, stream: RngStream, counter: int = 0) -> np.random.Generator:
    """Create the generator of `stream` for one value of `counter`, such as a step or an epoch."""
    return np.random.default_rng([stream, counter, seed % 2**64])


@dataclass(frozen=True)
class BatchRng:
    """The random numbers of the samples at `positions` in a step's global batch."""

    seed: int
    step: int
    positions: range

    def draw_uniform(self, stream: RngStream, column_count: int) -> np.ndarray:
        """Draw a float64 row in [0, 1) per position. A row does not depend on the other `positions`."""
        random_numbers = create_generator(self.seed, stream, self.step).random(
            (self.positions.stop, column_count)
        )
        return random_numbers[self.positions.start :]

    def draw_flags(self, stream: RngStream, probability: float) -> np.ndarray:
        """Draw a bool per position, which is True with `probability`."""
        if not probability:
            return np.zeros(len(self.positions), bool)
        return self.draw_uniform(stream, 1)[:, 0] < probability


def get_step_samples(seed: int, step: int, sample_count: int, batch_size: int) -> np.ndarray:
    """Return the sample indices of a step's global batch.

    Each epoch is a new permutation, whose last `sample_count % batch_size` samples are dropped.
    """
    epoch, batch_index = divmod(step, sample_count // batch_size)
    start = batch_index * batch_size
    return _compute_epoch_order(seed, epoch, sample_count)[start : start + batch_size]


@lru_cache(maxsize=2)
def _compute_epoch_order(seed: int, epoch: int, sample_count: int) -> np.ndarray:
    return create_generator(seed, RngStream.ORDER, epoch).permutation(sample_count)


@dataclass(frozen=True)
class ShardSpec:
    """The part of each global batch that one rank loads, as `accumulation` micro-batches."""

    rank: int = 0
    world_size: int = 1
    accumulation: int = 1

    def get_micro_batch_size(self, batch_size: int) -> int:
        """Divide the global `batch_size` among ranks and accumulated batches, or raise UserError."""
        part_count = self.world_size * self.accumulation
        size, remainder = divmod(batch_size, part_count)
        if remainder:
            raise UserError(
                f"data.batch_size is the global batch, and {batch_size} does not divide among "
                f"{self.world_size} ranks × {self.accumulation} accumulated batches. "
                f"Try {(size + 1) * part_count}."
            )
        return size

    def get_micro_batches(self, batch_size: int) -> list[range]:
        """Return the positions in the global batch of each of this rank's micro-batches."""
        size = self.get_micro_batch_size(batch_size)
        part_indices = range(self.rank, self.world_size * self.accumulation, self.world_size)
        return [range(part * size, (part + 1) * size) for part in part_indices]
