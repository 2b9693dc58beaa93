"""Choose a run's preprocessing from its settings, its pretrained model and its training images."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from dcnn.data.dataset import Split
from dcnn.data.decoding.image import EncodedImage, UnreadableImageError, decode_high_depth_values
from dcnn.data.decoding.pixel_range import PixelRange, compute_pixel_range
from dcnn.data.prefetch import get_default_worker_count, map_range
from dcnn.data.preprocessing import Preprocessing, to_image_size
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings

_PIXEL_RANGE_IMAGE_COUNT = 512
_PIXEL_RANGE_VALUES_PER_IMAGE = 4096


def resolve_pixel_range(
    settings: DataSettings, train: Split, inherited: PixelRange | None = None
) -> PixelRange | None:
    """Return `data.pixel_range`, a pack's range or the measured one; None if the images have 8 bits.

    The `inherited` range of the initial weights is kept if the images lie within it and use half of it.
    """
    if settings.pixel_range:
        return settings.pixel_range[0], settings.pixel_range[1]
    if not train.reader.may_hold_high_depth:
        return train.reader.pixel_range
    measured = _measure_pixel_range(train)
    if measured and inherited:
        is_within = inherited[0] <= measured[0] and measured[1] <= inherited[1]
        if is_within and 2 * (measured[1] - measured[0]) >= inherited[1] - inherited[0]:
            return inherited
    return measured


def _measure_pixel_range(train: Split) -> PixelRange | None:
    indices = [
        index
        for index in train.sample_indices(_PIXEL_RANGE_IMAGE_COUNT)
        if not train.get_name(index).lower().endswith((".jpg", ".jpeg"))
    ]

    def sample_values(position: int) -> np.ndarray | None:
        """Return an image's minimum, its maximum, and random values of it."""
        try:
            stored = train.read(indices[position])
            assert isinstance(stored, EncodedImage)
            values = decode_high_depth_values(stored.content, train.get_name(indices[position]))
        except UnreadableImageError:
            return None  # the loader reports it
        if values is None:
            return None
        sample = np.random.default_rng(position).choice(values.ravel(), _PIXEL_RANGE_VALUES_PER_IMAGE)
        return np.r_[values.min(), values.max(), sample].astype(np.int64)

    results = map_range(sample_values, len(indices), get_default_worker_count())
    if not (rows := [row for row in results if row is not None]):
        return None
    sampled_values = np.stack(rows)
    return compute_pixel_range(sampled_values[:, 2:], int(sampled_values.min()), int(sampled_values.max()))


def choose_geometry(settings: DataSettings, train: Split, default: Preprocessing | None) -> Preprocessing:
    """Choose the size, channels, center crop and pixel range. The mean and std remain the defaults."""
    if default is None and settings.is_in_memory:
        *sizes, channels = train.load_array(0).shape
        default = Preprocessing(min(sizes), channels, (0.0,) * channels, (1.0,) * channels, 1.0, "bilinear")
    elif default is None:
        default = Preprocessing(224, 3, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, 0.875, "bilinear")
    return replace(
        default,
        image_size=to_image_size(settings.image_size or default.image_size),
        crop_pct=settings.crop_pct or default.crop_pct,
        interpolation=settings.interpolation or default.interpolation,
        pixel_range=train.pixel_range,
    )


def resolve_normalization(geometry: Preprocessing, kind: str, crops: Iterable[torch.Tensor]) -> Preprocessing:
    """Set the mean and std for `kind`. `crops`, uint8 NCHW training batches, are read only if needed."""
    channels = geometry.channels
    identity = replace(geometry, mean=(0.0,) * channels, std=(1.0,) * channels, mean_image=None)
    if kind == "none":
        return identity
    if kind == "imagenet":
        if channels != 3:
            raise UserError("data.normalize is imagenet, but the images are gray. Use mean_std.")
        return replace(identity, mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD)
    mean_image, mean_square = _compute_moments(crops)
    mean = mean_image.mean((1, 2))
    centered = replace(identity, mean=_round_values(mean))
    if kind == "mean_std":
        # The floor keeps a channel that never varies from dividing by zero.
        variance = (mean_square.mean((1, 2)) - mean**2).clamp(min=255**-2)
        return replace(centered, std=_round_values(variance.sqrt()))
    return replace(centered, mean_image=mean_image.float()) if kind == "mean_image" else centered


def _compute_moments(crops: Iterable[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute each pixel's mean and mean square (float64 CHW, 0..1). Integer sums are order-independent."""
    image_count, pixel_sum, square_sum = 0, torch.tensor(0), torch.tensor(0)
    for batch in crops:
        values = batch.cpu().int()
        image_count, pixel_sum, square_sum = (
            image_count + len(batch),
            pixel_sum + values.sum(0),
            square_sum + (values * values).sum(0),
        )
    return pixel_sum.double().contiguous() / (255 * image_count), square_sum.double() / (255**2 * image_count)


def _round_values(values: torch.Tensor) -> tuple[float, ...]:
    return tuple(round(value, 6) for value in values.tolist())
