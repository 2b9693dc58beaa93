"""GoogLeNet's auxiliary classifier."""

from typing import Any

import torch.nn.functional as F
from timm.layers import get_device_dtype, register_notrace_function
from torch import Tensor, nn

from dcnn.layers.block import BlockConfig
from dcnn.layers.notation import LayerSpec

GRID_SIZE, REDUCED_CHANNELS, HIDDEN_FEATURES, DROP_RATE = 4, 128, 1024, 0.7


@register_notrace_function
def pool_to_grid(x: Tensor, grid_size: int) -> Tensor:
    """Average-pool an NCHW tensor to `grid_size` × `grid_size`. From 14 to 4, this is the paper's 5×5 pool.

    Unlike adaptive pooling, it has a deterministic backward pass on CUDA. A dimension smaller than
    `grid_size` is averaged to one value, which is repeated.
    """
    strides = [size // grid_size for size in x.shape[2:]]
    kernel_size = [size - (grid_size - 1) * stride for size, stride in zip(x.shape[2:], strides)]  # noqa: B905
    pooled = F.avg_pool2d(x, kernel_size, [max(stride, 1) for stride in strides])
    return pooled.expand(-1, -1, grid_size, grid_size)


class AuxiliaryHead(nn.Module):
    """Average pooling to 4×4, a 1×1 convolution, a hidden layer, dropout and a linear classifier."""

    def __init__(self, in_channels: int, num_classes: int, block_config: BlockConfig) -> None:
        super().__init__()
        self.grid_size = GRID_SIZE
        self.reduce = block_config.create_block(in_channels, LayerSpec("C", REDUCED_CHANNELS, 1))
        self.hidden = nn.Linear(
            REDUCED_CHANNELS * GRID_SIZE**2, HIDDEN_FEATURES, **block_config.factory_kwargs
        )
        self.drop = nn.Dropout(DROP_RATE)
        self.reset_classifier(num_classes)

    def reset_classifier(self, num_classes: int) -> None:
        factory_kwargs = get_device_dtype(self)
        self.fc = nn.Linear(HIDDEN_FEATURES, num_classes, **factory_kwargs) if num_classes else nn.Identity()
        self.fc.train(self.training)

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(pool_to_grid(x, self.grid_size)).flatten(1)
        return self.fc(self.drop(F.relu(self.hidden(x))))


class AuxiliaryHeads(nn.ModuleDict):
    """Heads keyed by the name of their input layer. If empty, it ignores their keys in a state dict."""

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if len(self):
            super()._load_from_state_dict(*args, **kwargs)
