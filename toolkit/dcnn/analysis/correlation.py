"""Correlation of a layer's filters with translated or rotated copies of one another (Zhai et al., 2016)."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from timm.models.vgg import ConvMlp
from torch import Tensor, nn
from torch.nn import functional as F

from dcnn.errors import UserError


def find_spatial_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers whose `weight` is a bank of filters larger than 1×1, by name."""
    # timm stores VGG's fully connected layers as convolutions, one of them 7×7.
    fully_connected = {mlp.fc1 for mlp in model.modules() if isinstance(mlp, ConvMlp)}
    return {
        name or type(layer).__name__: layer
        for name, layer in model.named_modules()
        if _has_spatial_filters(layer) and layer not in fully_connected
    }


def get_filters(name: str, layer: nn.Module) -> Tensor:
    """Return the layer's (filters, channels, height, width) weights in float32 on the CPU."""
    filters = torch.as_tensor(layer.weight).detach().to("cpu", torch.float32).contiguous()
    if not filters.isfinite().all():
        raise UserError(f"Layer {name} has weights that are NaN or infinite. Use an earlier checkpoint.")
    return filters


def normalize_filters(filters: Tensor) -> Tensor:
    """Divide each filter by its L2 norm. An all-zero filter stays zero, so it correlates with nothing."""
    # Weight decay leaves some filters tiny, and the default eps would not scale those up.
    return F.normalize(filters.flatten(1), eps=torch.finfo(filters.dtype).tiny).view_as(filters)


def _has_spatial_filters(layer: nn.Module) -> bool:
    weight = getattr(layer, "weight", None)
    return (
        isinstance(weight, Tensor)
        and weight.ndim == 4
        and weight.shape[2:] != (1, 1)
        and not isinstance(layer, nn.ConvTranspose2d)
    )


Transform = Literal["translation", "rotation"]

# Filters per matrix product, so that memory does not grow with the square of the filter count.
CHUNK_SIZE = 1024


@dataclass(frozen=True)
class LayerCorrelation:
    """A layer's correlation (`score`), and that of Gaussian noise of the same shape (`gaussian`)."""

    name: str
    score: float
    gaussian: float
    shape: tuple[int, ...]


def correlate(model: nn.Module, k: int = 1, transform: Transform = "translation") -> list[LayerCorrelation]:
    """Compute the averaged maximum correlation of each spatial convolution.

    Each filter is matched with the most similar transformed copy of any other filter in its layer, and the
    layer's score is the mean of those cosines. A double convolution is scored on its meta filters.

    Args:
        model: Any network. It is left unchanged.
        k: The largest shift, in pixels along each axis.
        transform: Translations with zero fill, or rotations by 90, 180 and 270 degrees.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be an nn.Module; got {model!r}. Load one with dcnn.load(...).")
    if transform not in get_args(Transform):
        raise UserError(f"`transform` must be translation or rotation; got {transform!r}.")
    if k < 1:
        raise UserError(f"`k` is the largest shift, and must be 1 or more; got {k}.")
    correlations = []
    for name, layer in find_spatial_layers(model).items():
        filters = get_filters(name, layer)
        filter_count, _, height, width = shape = tuple(filters.shape)
        if filter_count > 1 and (transform == "translation" or height == width):
            score = compute_mean_max_correlation(filters, k, transform)
            correlations.append(
                LayerCorrelation(name, score, _compute_gaussian_baseline(shape, k, transform), shape)
            )
    return correlations


def compute_mean_max_correlation(filters: Tensor, k: int = 1, transform: Transform = "translation") -> float:
    """Return the mean over filters of the largest correlation with another, transformed filter."""
    filters = normalize_filters(filters)
    maxima = filters.new_full((len(filters),), -torch.inf)
    pairs = _iter_translations(filters, k) if transform == "translation" else _iter_rotations(filters)
    for fixed, transformed in pairs:
        fixed, transformed = fixed.flatten(1), transformed.flatten(1)
        for start in range(0, len(filters), CHUNK_SIZE):
            rows = slice(start, start + CHUNK_SIZE)
            products = fixed[rows] @ transformed.T
            products.diagonal(start).fill_(-torch.inf)
            # Transforming j against i equals the inverse transform of i against j, so one product gives both.
            maxima[rows] = maxima[rows].maximum(products.amax(1))
            maxima = maxima.maximum(products.amax(0))
    return maxima.mean().item()


def slice_overlap(filters: Tensor, row_shift: int, column_shift: int) -> tuple[Tensor, Tensor]:
    """Return the taps that overlap after a shift: those of the fixed filter, then of the shifted one."""
    height, width = filters.shape[2:]

    def get_slice(shift: int, size: int) -> slice:
        return slice(max(shift, 0), size + min(shift, 0))

    return (
        filters[:, :, get_slice(row_shift, height), get_slice(column_shift, width)],
        filters[:, :, get_slice(-row_shift, height), get_slice(-column_shift, width)],
    )


def _iter_translations(filters: Tensor, k: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the overlap for one of each pair of opposite shifts. Shifts beyond the filter size are equal."""
    row_shifts, column_shifts = (range(-min(k, size), min(k, size) + 1) for size in filters.shape[2:])
    for shift in itertools.product(row_shifts, column_shifts):
        if shift > (0, 0):
            yield slice_overlap(filters, *shift)


def _iter_rotations(filters: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for rotation_count in (1, 2):
        yield filters, filters.rot90(rotation_count, (2, 3))


@functools.cache
def _compute_gaussian_baseline(shape: tuple[int, ...], k: int, transform: Transform) -> float:
    return compute_mean_max_correlation(
        torch.randn(shape, generator=torch.Generator().manual_seed(0)), k, transform
    )
