"""Filters with a known structure."""

import itertools

import torch
from torch import nn


def create_window_convolution(meta_filter_count, channel_count, meta_size, kernel_size, noise=0.0):
    """Return a convolution of shuffled, rescaled windows of random meta filters, and each window's index."""
    grid_size = meta_size - kernel_size + 1
    windows = torch.stack(
        [
            meta_filter[:, top : top + kernel_size, left : left + kernel_size]
            for meta_filter in torch.randn(meta_filter_count, channel_count, meta_size, meta_size)
            for top, left in itertools.product(range(grid_size), repeat=2)
        ]
    )
    windows = (windows + noise * torch.randn_like(windows)) * torch.rand(len(windows), 1, 1, 1).add(0.2)
    permutation = torch.randperm(len(windows))
    layer = nn.Conv2d(channel_count, len(windows), kernel_size)
    layer.weight.data = windows[permutation]
    return layer, permutation.argsort().view(meta_filter_count, grid_size, grid_size)
