"""The CIFAR networks of "Doubly Convolutional Neural Networks" (Zhai et al., NIPS 2016)."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.models import generate_default_cfgs, register_model
from torch import nn

from dcnn.layers.block import BlockConfig
from dcnn.models.base import BackboneBuilder, SequentialClassifier, add_stages, plan_stages
from dcnn.models.registry import build_model, make_pretrained_cfg

DEPTHS, STAGE_WIDTHS = (2, 2, 2, 2), (1, 1, 1, 1)


class CifarNet(SequentialClassifier):
    """Four stages of two blocks, a pool and dropout. The classifier is initialized to zero.

    Args:
        block: The block of all eight layers.
        stage_drop_rate: The dropout after each stage. `drop_rate` is timm's, after the global pool.
        blocks: One block for each layer. It overrides `block`.
        width: A multiplier for the number of filters.
        double_stages: The stages (1-based) that use `block`. The others use plain convolutions.
    """

    def __init__(
        self,
        block: str,
        stage_drop_rate: float,
        blocks: Sequence[str] | None = None,
        width: float = 1.0,
        double_stages: Sequence[int] | None = None,
        num_classes: int = 10,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        backbone = BackboneBuilder(in_chans, BlockConfig(device=device, dtype=dtype))
        add_stages(
            backbone, plan_stages(DEPTHS, STAGE_WIDTHS, block, blocks, width, double_stages), stage_drop_rate
        )
        super().__init__(backbone, num_classes, global_pool, drop_rate)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)


MODEL_ARGS: dict[str, dict[str, Any]] = {
    "dcnn_cifar": {"block": "DC-128-4-3-2", "stage_drop_rate": 0.6},
    "cnn_cifar": {"block": "C-128-3", "stage_drop_rate": 0.5},
    "maxout_cifar": {"block": "MC-512-3-4", "stage_drop_rate": 0.6},
}
_PRETRAINED_CFG = make_pretrained_cfg(
    "conv1_1",
    num_classes=10,
    input_size=(3, 32, 32),
    pool_size=(2, 2),
    crop_pct=1.0,
    mean=(0.4914, 0.4822, 0.4465),
    std=(1.0, 1.0, 1.0),
)
default_cfgs = generate_default_cfgs(dict.fromkeys(MODEL_ARGS, _PRETRAINED_CFG))


def _create_model(name: str, pretrained: bool, **kwargs: Any) -> SequentialClassifier:
    return build_model(CifarNet, name, pretrained, MODEL_ARGS[name], stage_count=4, **kwargs)


@register_model
def dcnn_cifar(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("dcnn_cifar", pretrained, **kwargs)


@register_model
def cnn_cifar(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("cnn_cifar", pretrained, **kwargs)


@register_model
def maxout_cifar(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("maxout_cifar", pretrained, **kwargs)
