"""The two networks of the MNIST study by Baranwal, Parkhiya, Agrawal and Chaudhari."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import register_notrace_module, to_2tuple
from timm.models import generate_default_cfgs, register_model
from torch import Tensor, nn

from dcnn.errors import UserError
from dcnn.layers.block import BlockConfig
from dcnn.models.base import BackboneBuilder, SequentialClassifier, parse_blocks
from dcnn.models.registry import build_model, make_pretrained_cfg


@register_notrace_module
class HiddenLayer(nn.Linear):
    """A linear layer with ReLU over a flattened feature map. It returns a 1×1 map for timm's head."""

    def __init__(
        self, in_channels: int, input_size: list[int], out_features: int, **factory_kwargs: Any
    ) -> None:
        super().__init__(in_channels * input_size[0] * input_size[1], out_features, **factory_kwargs)
        self.input_size = input_size

    def forward(self, x: Tensor) -> Tensor:
        if list(x.shape[2:]) != self.input_size:
            x = F.adaptive_avg_pool2d(x, self.input_size)  # type: ignore[arg-type]
        return F.relu(F.linear(x.flatten(1), self.weight, self.bias))[:, :, None, None]


class MnistNet(SequentialClassifier):
    """Two blocks, a hidden layer, dropout and the classifier.

    Args:
        blocks: The two layers' blocks.
        batch_norm: Batch norm after each convolution, instead of a bias.
        padded: Pad the convolutions, so that they preserve the spatial size.
        pool: The size of a max pool after each block; 1 for none.
        width: A multiplier for the number of filters.
        hidden: The number of units in the hidden layer.
        img_size: The input size that the hidden layer is built for. Other sizes are average-pooled to fit.
    """

    def __init__(
        self,
        blocks: Sequence[str],
        batch_norm: bool,
        padded: bool,
        pool: int = 1,
        width: float = 1.0,
        hidden: int = 100,
        img_size: int | Sequence[int] = 28,
        num_classes: int = 10,
        in_chans: int = 1,
        global_pool: str = "avg",
        drop_rate: float = 0.5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if min(pool, hidden) < 1:
            raise UserError(f"pool ({pool}) and hidden ({hidden}) must be at least 1.")
        block_config = BlockConfig(batch_norm, padded, device=device, dtype=dtype)
        backbone = BackboneBuilder(in_chans, block_config)
        feature_size = list(to_2tuple(img_size))
        for stage, spec in enumerate(parse_blocks(blocks, 2), 1):
            backbone.add_block(f"conv{stage}", spec.scale_filters(width))
            if pool > 1:
                backbone.add_layer(f"pool{stage}", nn.MaxPool2d(pool), stride=pool)
            backbone.end_stage()
            border = spec.kernel_size - 1 - 2 * block_config.get_padding(spec)
            feature_size = [(size - border) // pool for size in feature_size]
        if min(feature_size) < 1:
            raise UserError(f"img_size={img_size} is too small for blocks={list(blocks)} and pool={pool}.")
        hidden_layer = HiddenLayer(backbone.out_channels, feature_size, hidden, **block_config.factory_kwargs)
        backbone.add_layer(
            "hidden", hidden_layer, hidden, stride=max(to_2tuple(img_size)) // backbone.reduction
        )
        backbone.end_stage()
        super().__init__(backbone, num_classes, global_pool, drop_rate)


MODEL_ARGS: dict[str, dict[str, Any]] = {
    "dcnn_mnist": {"blocks": ("DC-2-6-5-2", "DC-4-6-5-2"), "batch_norm": True, "padded": True},
    "cnn_mnist": {"blocks": ("C-6-5", "C-10-5"), "batch_norm": False, "padded": False},
}
_PRETRAINED_CFG = make_pretrained_cfg(
    "conv1",
    num_classes=10,
    input_size=(1, 28, 28),
    fixed_input_size=True,
    pool_size=(1, 1),
    crop_pct=1.0,
    mean=(0.1307,),
    std=(0.3081,),
)
default_cfgs = generate_default_cfgs(dict.fromkeys(MODEL_ARGS, _PRETRAINED_CFG))


def _create_model(name: str, pretrained: bool, **kwargs: Any) -> SequentialClassifier:
    return build_model(MnistNet, name, pretrained, MODEL_ARGS[name], stage_count=3, **kwargs)


@register_model
def dcnn_mnist(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("dcnn_mnist", pretrained, **kwargs)


@register_model
def cnn_mnist(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("cnn_mnist", pretrained, **kwargs)
