"""The ImageNet networks of "Doubly Convolutional Neural Networks" (Zhai et al., NIPS 2016).

They use VGG's convolutions (Simonyan and Zisserman, ICLR 2015), batch norm, global pooling and a linear head.
"""

from collections.abc import Sequence
from typing import Any

import torch
from timm.models import generate_default_cfgs, register_model

from dcnn.layers.block import BlockConfig
from dcnn.models.base import BackboneBuilder, SequentialClassifier, add_stages, plan_stages
from dcnn.models.registry import build_model, make_pretrained_cfg
from dcnn.models.torchvision_weights import remap_vgg_state_dict

STAGE_WIDTHS = (1, 2, 4, 8, 8)


class Vgg(SequentialClassifier):
    """Five stages of blocks, each followed by a pool.

    Args:
        depths: The number of blocks in each stage.
        block: The first stage's block. The later stages have 2, 4, 8 and 8 times its filters.
        blocks: One block for each layer. It overrides `block`.
        width: A multiplier for the number of filters.
        double_stages: The stages (1-based) that use `block`. The others use plain convolutions.
        aux_logits: Add auxiliary classifiers after stages 3 and 4.
    """

    def __init__(
        self,
        depths: Sequence[int],
        block: str,
        blocks: Sequence[str] | None = None,
        width: float = 1.0,
        double_stages: Sequence[int] | None = None,
        aux_logits: bool = False,
        num_classes: int = 1000,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        backbone = BackboneBuilder(in_chans, BlockConfig(device=device, dtype=dtype))
        add_stages(backbone, plan_stages(depths, STAGE_WIDTHS, block, blocks, width, double_stages))
        super().__init__(
            backbone, num_classes, global_pool, drop_rate, ("pool3", "pool4") if aux_logits else ()
        )


MODEL_ARGS: dict[str, dict[str, Any]] = {
    "dcnn_vgg11": {"depths": (1, 1, 2, 2, 2), "block": "DC-64-4-3-2"},
    "dcnn_vgg13": {"depths": (2, 2, 2, 2, 2), "block": "DC-64-4-3-2"},
    "dcnn_vgg16": {"depths": (2, 2, 3, 3, 3), "block": "DC-64-4-3-2"},
    "dcnn_vgg19": {"depths": (2, 2, 4, 4, 4), "block": "DC-64-4-3-2"},
    "dcnn_vgg16_concat": {"depths": (2, 2, 3, 3, 3), "block": "DC-16-4-3-1"},
    "cnn_vgg16": {"depths": (2, 2, 3, 3, 3), "block": "C-64-3"},
    "maxout_vgg16": {"depths": (2, 2, 3, 3, 3), "block": "MC-256-3-4"},
}
default_cfgs = generate_default_cfgs({name: make_pretrained_cfg("conv1_1") for name in MODEL_ARGS})
# timm's name for the function that maps foreign state dicts to a module's models.
checkpoint_filter_fn = remap_vgg_state_dict


def _create_model(name: str, pretrained: bool, **kwargs: Any) -> SequentialClassifier:
    return build_model(Vgg, name, pretrained, MODEL_ARGS[name], stage_count=5, **kwargs)


@register_model
def dcnn_vgg11(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("dcnn_vgg11", pretrained, **kwargs)


@register_model
def dcnn_vgg13(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("dcnn_vgg13", pretrained, **kwargs)


@register_model
def dcnn_vgg16(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("dcnn_vgg16", pretrained, **kwargs)


@register_model
def dcnn_vgg19(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("dcnn_vgg19", pretrained, **kwargs)


@register_model
def dcnn_vgg16_concat(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("dcnn_vgg16_concat", pretrained, **kwargs)


@register_model
def cnn_vgg16(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("cnn_vgg16", pretrained, **kwargs)


@register_model
def maxout_vgg16(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("maxout_vgg16", pretrained, **kwargs)
