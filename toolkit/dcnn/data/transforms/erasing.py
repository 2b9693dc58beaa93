"""Random erasing (Zhong et al., 2017), with the distribution of timm's `RandomErasing(mode="pixel")`."""

import numpy as np
import torch
from torch import Tensor

from dcnn.data.device import copy_to_device
from dcnn.data.sampler import BatchRng, RngStream, create_generator

_MIN_AREA, _MAX_AREA = 0.02, 1 / 3
_MIN_ASPECT = 0.3
_ATTEMPT_COUNT = 10


def erase_rectangles(images: Tensor, probability: float, rng: BatchRng) -> Tensor:
    """With `probability`, replace a rectangle of each normalized NCHW image by standard normal noise."""
    if not probability:
        return images
    (channels, height, width), device = images.shape[1:], images.device
    top, left, bottom, right = _draw_rectangles(height, width, probability, rng)[..., None]
    rows, columns = np.arange(height), np.arange(width)
    masks = np.hstack([(top <= rows) & (rows < bottom), (left <= columns) & (columns < right)])
    row_mask, column_mask = copy_to_device(masks, device).split([height, width], 1)
    # The images of a step share one noise image, so the result does not depend on the micro-batches.
    seed = int(create_generator(rng.seed, RngStream.ERASING_NOISE, rng.step).integers(2**63))
    generator = torch.Generator(device).manual_seed(seed)
    noise = torch.randn(height, width, channels, generator=generator, device=device).permute(2, 0, 1)
    return torch.where(row_mask[:, None, :, None] & column_mask[:, None, None], noise, images, out=images)


def _draw_rectangles(height: int, width: int, probability: float, rng: BatchRng) -> np.ndarray:
    """Return top, left, bottom and right as an array of shape (4, N). An unerased image has no rows."""
    random_numbers = rng.draw_uniform(RngStream.ERASING, 3 + 2 * _ATTEMPT_COUNT)
    areas = height * width * (_MIN_AREA + (_MAX_AREA - _MIN_AREA) * random_numbers[:, 3::2])
    aspects = _MIN_ASPECT ** (2 * random_numbers[:, 4::2] - 1)
    heights, widths = np.sqrt(areas * aspects).round(), np.sqrt(areas / aspects).round()
    fits = (heights < height) & (widths < width)
    first_fit = np.arange(len(fits)), fits.argmax(1)
    is_erased = fits.any(1) & (random_numbers[:, 0] < probability)
    heights, widths = heights[first_fit] * is_erased, widths[first_fit]
    top = np.floor(random_numbers[:, 1] * (height - heights + 1))
    left = np.floor(random_numbers[:, 2] * (width - widths + 1))
    return np.stack([top, left, top + heights, left + widths])
