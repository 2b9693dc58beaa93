"""Conversion to channels-last memory format at a network's input."""

from torch import Tensor, nn


class ChannelsLast(nn.Module):
    """Converts once to the kernels' format. Later layers preserve it, which saves two transposes each."""

    def forward(self, x: Tensor) -> Tensor:
        # Not contiguous(memory_format=...), which vmap does not support.
        return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
