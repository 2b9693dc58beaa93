"""The two Inception modules of Szegedy et al. (CVPR 2015)."""

import torch
from torch import Tensor, nn

from dcnn.layers.block import BlockConfig
from dcnn.layers.max_pool import MaxPool
from dcnn.layers.notation import LayerSpec


class Inception(nn.Module):
    """The module with dimension reduction. Its output is the 1×1, 3×3, 5×5 and pool branches, in that order.

    The 1×1 branch and both reductions read the same input, so they are one convolution, `entry`.
    """

    def __init__(
        self,
        in_channels: int,
        direct_channels: int,
        reduce3_channels: int,
        conv3: LayerSpec,
        reduce5_channels: int,
        conv5: LayerSpec,
        projection_channels: int,
        block_config: BlockConfig,
    ) -> None:
        super().__init__()
        self.entry_channels = [direct_channels, reduce3_channels, reduce5_channels]
        self.out_channels = direct_channels + conv3.out_channels + conv5.out_channels + projection_channels
        self.entry = block_config.create_block(in_channels, LayerSpec("C", sum(self.entry_channels), 1))
        self.conv3 = block_config.create_block(reduce3_channels, conv3)
        self.conv5 = block_config.create_block(reduce5_channels, conv5)
        self.pool = MaxPool(3, stride=1, padding=1)
        self.projection = block_config.create_block(in_channels, LayerSpec("C", projection_channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        direct, reduced3, reduced5 = self.entry(x).split(self.entry_channels, dim=1)
        branches = [direct, self.conv3(reduced3), self.conv5(reduced5), self.projection(self.pool(x))]
        return torch.cat(branches, dim=1)


class NaiveInception(nn.Module):
    """The module without reduction. The pool branch keeps all input channels, so the network widens."""

    def __init__(
        self,
        in_channels: int,
        direct_channels: int,
        conv3: LayerSpec,
        conv5: LayerSpec,
        block_config: BlockConfig,
    ) -> None:
        super().__init__()
        self.out_channels = direct_channels + conv3.out_channels + conv5.out_channels + in_channels
        self.conv1 = block_config.create_block(in_channels, LayerSpec("C", direct_channels, 1))
        self.conv3 = block_config.create_block(in_channels, conv3)
        self.conv5 = block_config.create_block(in_channels, conv5)
        self.pool = MaxPool(3, stride=1, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.conv1(x), self.conv3(x), self.conv5(x), self.pool(x)], dim=1)
