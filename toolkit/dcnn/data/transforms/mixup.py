"""Mixup, CutMix and label smoothing.

Adjacent samples of the global batch are partners. So the result does not depend on the micro-batches, and a
micro-batch needs at most two additional images. timm's Mixup instead pairs within a micro-batch of even size.
"""

import math

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from dcnn.data.device import copy_to_device
from dcnn.data.sampler import BatchRng, RngStream, create_generator
from dcnn.recipe.data import DataSettings


def include_mixup_partners(positions: range, settings: DataSettings) -> range:
    """Extend `positions` in the global batch by those of their mixing partners."""
    if not (settings.mixup or settings.cutmix):
        return positions
    partners = _get_partners(positions, settings.batch_size)
    return range(min(positions.start, partners.min()), max(positions.stop, partners.max() + 1))


def mix_batch(
    images: Tensor,
    targets: Tensor,
    num_classes: int,
    settings: DataSettings,
    rng: BatchRng,
    output_positions: range,
) -> tuple[Tensor, Tensor]:
    """Mix the samples at `rng.positions`, and return the images and targets at `output_positions`.

    Args:
        images: Normalized NCHW images, which may be overwritten.
        targets: Class indices of shape (N,), or probabilities of shape (N, num_classes). With mixing or
            smoothing, the result holds probabilities.
    """
    is_mixing = settings.mixup or settings.cutmix
    if not (is_mixing or settings.label_smoothing):
        return images, targets
    targets = F.one_hot(targets, num_classes) if targets.ndim == 1 else targets
    targets = targets * (1.0 - settings.label_smoothing) + settings.label_smoothing / num_classes
    if not is_mixing:
        return images, targets

    offset = rng.positions.start
    output_rows = slice(output_positions.start - offset, output_positions.stop - offset)
    partners = copy_to_device(_get_partners(output_positions, settings.batch_size) - offset, images.device)
    partner_images, images = images[partners], images[output_rows]
    generator = create_generator(rng.seed, RngStream.MIXING, rng.step)
    if not settings.mixup or (settings.cutmix and generator.random() < 0.5):
        shape = np.array(images.shape[-2:])
        half_sizes = shape * math.sqrt(1 - generator.beta(settings.cutmix, settings.cutmix)) / 2
        rows, columns = (
            slice(max(round(center - half_size), 0), round(center + half_size))
            for center, half_size in zip(generator.random(2) * shape, half_sizes, strict=True)
        )
        patch = partner_images[..., rows, columns]
        images[..., rows, columns] = patch
        weight = 1 - patch[0, 0].numel() / images[0, 0].numel()
    else:
        weight = generator.beta(settings.mixup, settings.mixup)
        images = images.mul_(weight).add_(partner_images.mul_(1 - weight))
    return images, targets[output_rows] * weight + targets[partners] * (1 - weight)


def _get_partners(positions: range, batch_size: int) -> np.ndarray:
    partners = np.asarray(positions) ^ 1
    return np.where(partners < batch_size, partners, max(batch_size - 2, 0))
