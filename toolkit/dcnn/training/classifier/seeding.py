"""Seeding torch's default generators from the step, so that a resume needs no generator state."""

import numpy as np
import torch

OPTIMIZER_STREAM = 2**32 - 1  # micro-batches use the streams from 0 up
# Hashing one seed with cold CPU caches takes ten times as long as in a loop, so seeds are hashed in blocks.
BLOCK_STEP_COUNT = 32


class StepSeeder:
    """Derives independent seeds from the run's `seed`, the step and the index of a stream."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._blocks: dict[int, dict[int, int]] = {}  # by stream, then by step

    def get_seed(self, step: int, stream: int) -> int:
        if step not in self._blocks.get(stream, ()):
            self._blocks[stream] = {
                index: int(
                    np.random.SeedSequence([self._seed, index, stream]).generate_state(1, np.uint64)[0]
                )
                for index in range(step, step + BLOCK_STEP_COUNT)
            }
        return self._blocks[stream][step]

    def seed_generators(self, step: int, stream: int, device: torch.device) -> None:
        """Seed the generators of the CPU and of `device`. A CUDA graph reads the seed at each replay."""
        seed = self.get_seed(step, stream)
        # torch.manual_seed would visit every backend, which takes as long as a small model's step.
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
