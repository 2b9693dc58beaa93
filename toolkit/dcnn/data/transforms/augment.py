"""Augmentation of a uint8 NCHW batch on its device, with separate random numbers for each image."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dcnn.data.device import copy_to_device
from dcnn.data.sampler import BatchRng, RngStream
from dcnn.recipe.data import DataSettings

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def augment_images(images: Tensor, settings: DataSettings, rng: BatchRng) -> Tensor:
    """Apply the augmentations that follow cropping and mirroring. The result is uint8 NCHW again."""
    if settings.shift or settings.rotate or settings.zoom:
        images = warp_images(images, *draw_warp_parameters(settings, rng))
    if settings.vertical_flip:
        is_flipped = copy_to_device(rng.draw_flags(RngStream.VERTICAL_FLIP, 0.5), images.device)
        images = torch.where(is_flipped.view(-1, 1, 1, 1), images.flip(2), images)
    if settings.randaugment:
        random_numbers = rng.draw_uniform(RngStream.RANDAUGMENT, settings.randaugment)
        images = apply_randaugment(images, random_numbers, settings.randaugment_magnitude)
    if settings.color_jitter:
        factors = 1 + settings.color_jitter * (2 * rng.draw_uniform(RngStream.JITTER, 3) - 1)
        images = jitter_colors(images, factors)
    return images


def draw_warp_parameters(settings: DataSettings, rng: BatchRng) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw the `shifts`, `angles` and `zooms` that `warp` takes. The shifts are whole pixels."""
    random_numbers = rng.draw_uniform(RngStream.WARP, 4)
    shifts = np.floor(random_numbers[:, :2] * (2 * settings.shift + 1)) - settings.shift
    angles = np.radians(settings.rotate * (2 * random_numbers[:, 2] - 1))
    return shifts, angles, 1 + settings.zoom * (2 * random_numbers[:, 3] - 1)


def warp_images(images: Tensor, shifts: np.ndarray, angles: np.ndarray, zooms: np.ndarray) -> Tensor:
    """Rotate each image by its angle in radians and zoom it, then shift it by (right, down) pixels."""
    height, width = images.shape[-2:]
    cosines, sines = np.cos(angles) / zooms, np.sin(angles) / zooms
    coefficients = [cosines, sines * (height / width), sines * (width / height), 2 * shifts / (width, height)]
    cos, sin_x, sin_y, right, down = _broadcast_columns(np.column_stack(coefficients), images.device)
    # Not affine_grid, which is a matrix product and so loses precision under TF32.
    x = _get_pixel_centers(width, images.device) - right
    y = _get_pixel_centers(height, images.device)[:, None] - down
    grid = torch.stack([cos * x - sin_x * y, sin_y * x + cos * y], dim=-1)[:, 0]
    return F.grid_sample(images.float(), grid, align_corners=False).round_().to(torch.uint8)


@cache
def _get_pixel_centers(length: int, device: torch.device) -> Tensor:
    return (2 * torch.arange(length, device=device) + 1) / length - 1


def jitter_colors(images: Tensor, factors: np.ndarray) -> Tensor:
    """Scale each image's brightness, contrast and saturation, in that order, by its row of `factors`."""
    brightness, contrast, saturation = _broadcast_columns(factors, images.device)
    values = (images * brightness).clamp_(0, 255)
    # An integer sum is exact, so it does not depend on the micro-batch size.
    mean = _to_grayscale(values).round().long().sum((1, 2, 3), keepdim=True) / images[0, 0].numel()
    values = ((values - mean) * contrast + mean).clamp_(0, 255)
    gray = _to_grayscale(values)
    return ((values - gray) * saturation + gray).clamp_(0, 255).round_().to(torch.uint8)


def _to_grayscale(values: Tensor) -> Tensor:
    if values.shape[1] == 1:
        return values
    red, green, blue = (
        plane * weight for plane, weight in zip(values.split(1, 1), _LUMA_WEIGHTS, strict=True)
    )
    return red + green + blue


def _broadcast_columns(matrix: np.ndarray, device: torch.device) -> tuple[Tensor, ...]:
    """Return each column of `matrix` as a float32 tensor of shape (N, 1, 1, 1)."""
    return copy_to_device(matrix.T.astype(np.float32, order="C"), device)[..., None, None, None].unbind()


# The second argument is the strength: the magnitude divided by 30, with a random sign.
Operation = Callable[[Tensor, float], Tensor]


@cache
def get_randaugment_operations() -> dict[str, Operation]:
    """Return the operations of torchvision's RandAugment by name."""
    from torchvision.transforms.v2 import functional as T  # slow to import

    def apply_affine(
        x: Tensor, right: float = 0, down: float = 0, shear: tuple[float, float] = (0, 0)
    ) -> Tensor:
        shift = [float(int(150 / 331 * x.shape[-1] * right)), float(int(150 / 331 * x.shape[-2] * down))]
        return T.affine(x, 0.0, shift, 1.0, np.degrees(np.arctan(shear)).tolist(), center=[0.0, 0.0])

    return {
        "identity": lambda x, _: x,
        "shear_x": lambda x, strength: apply_affine(x, shear=(0.3 * strength, 0)),
        "shear_y": lambda x, strength: apply_affine(x, shear=(0, 0.3 * strength)),
        "translate_x": lambda x, strength: apply_affine(x, right=strength),
        "translate_y": lambda x, strength: apply_affine(x, down=strength),
        "rotate": lambda x, strength: T.rotate(x, 30 * strength),
        "brightness": lambda x, strength: T.adjust_brightness(x, 1 + 0.9 * strength),
        "color": lambda x, strength: T.adjust_saturation(x, 1 + 0.9 * strength),
        "contrast": lambda x, strength: T.adjust_contrast(x, 1 + 0.9 * strength),
        "sharpness": lambda x, strength: T.adjust_sharpness(x, 1 + 0.9 * strength),
        "posterize": lambda x, strength: T.posterize(x, 8 - round(4 * abs(strength))),
        "solarize": lambda x, strength: T.solarize(x, 255 * (1 - abs(strength))),
        "autocontrast": lambda x, _: T.autocontrast(x),
        "equalize": lambda x, _: T.equalize(x),
    }


def apply_randaugment(images: Tensor, random_numbers: np.ndarray, magnitude: int) -> Tensor:
    """Apply one operation per column of `random_numbers`, which selects it and its sign for each image."""
    operations = get_randaugment_operations().values()
    choices = [(operation, sign * magnitude / 30) for operation in operations for sign in (1, -1)]
    images = images.clone(memory_format=torch.contiguous_format)
    for choice_indices in (random_numbers.T * len(choices)).astype(int):
        sorted_indices = copy_to_device(np.argsort(choice_indices, kind="stable"), images.device)
        groups = sorted_indices.split(np.bincount(choice_indices, minlength=len(choices)).tolist())
        for (operation, strength), group in zip(choices, groups, strict=True):
            if len(group):
                images[group] = operation(images[group], strength)
    return images
