"""GoogLeNet, from "Going Deeper with Convolutions" (Szegedy et al., CVPR 2015), and its variants."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from timm.models import generate_default_cfgs, register_model
from torch import nn

from dcnn.layers.block import BlockConfig, ConvBlock
from dcnn.layers.inception import Inception, NaiveInception
from dcnn.layers.max_pool import MaxPool
from dcnn.layers.memory_format import ChannelsLast
from dcnn.layers.notation import LayerSpec
from dcnn.layers.response_norm import ResponseNorm
from dcnn.models.base import BackboneBuilder, SequentialClassifier
from dcnn.models.registry import build_model, make_pretrained_cfg
from dcnn.models.torchvision_weights import GOOGLENET_WEIGHTS_URL, remap_googlenet_state_dict

# Filter counts of the 1×1, 3×3 reduction, 3×3, 5×5 reduction, 5×5 and pool projection, by stage and module.
STAGES = {
    3: {"a": (64, 96, 128, 16, 32, 32), "b": (128, 128, 192, 32, 96, 64)},
    4: {
        "a": (192, 96, 208, 16, 48, 64),
        "b": (160, 112, 224, 24, 64, 64),
        "c": (128, 128, 256, 24, 64, 64),
        "d": (112, 144, 288, 32, 64, 64),
        "e": (256, 160, 320, 32, 128, 128),
    },
    5: {"a": (256, 160, 320, 32, 128, 128), "b": (384, 192, 384, 48, 128, 128)},
}
AUX_INPUT_LAYERS = ("inception4a", "inception4d")


class GoogLeNet(SequentialClassifier):
    """A stem and nine Inception modules. Inputs need at least 31×31 pixels.

    Args:
        batch_norm: Batch norm instead of the biases and the local response normalization.
        naive: Inception modules without reductions.
        double: Doubly convolutional 3×3 and 5×5 layers, with meta_size = kernel_size + 1.
        wide_kernel: The kernel size of the 5×5 branch.
        last_pool: The kernel size of the last max pool.
        bn_eps: Batch norm's epsilon.
        width: A multiplier for the number of filters.
        aux_logits: Add the auxiliary classifiers on modules 4a and 4d.
    """

    def __init__(
        self,
        batch_norm: bool = False,
        naive: bool = False,
        double: bool = False,
        wide_kernel: int = 5,
        last_pool: int = 3,
        bn_eps: float = 1e-5,
        width: float = 1.0,
        aux_logits: bool = False,
        num_classes: int = 1000,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.4,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        block_config = BlockConfig(batch_norm, eps=bn_eps, device=device, dtype=dtype)
        backbone = BackboneBuilder(in_chans, block_config)

        def make_spec(filter_count: int, kernel_size: int) -> LayerSpec:
            spec = LayerSpec("C", filter_count, kernel_size).scale_filters(width)
            if double and kernel_size in (3, 5):
                return replace(spec, kind="DC", meta_size=kernel_size + 1, pool_size=2)
            return spec

        _add_stem(backbone, make_spec(64, 7), make_spec(64, 1), make_spec(192, 3))
        for stage, modules in STAGES.items():
            pool_size = last_pool if stage == max(STAGES) else 3
            backbone.add_layer(f"pool{stage - 1}", MaxPool(pool_size, stride=2), stride=2)
            for letter, filter_counts in modules.items():
                specs = list(map(make_spec, filter_counts, (1, 1, 3, 1, wide_kernel, 1)))
                module = _create_inception(backbone.out_channels, specs, naive, block_config)
                backbone.add_layer(f"inception{stage}{letter}", module, module.out_channels)
            backbone.end_stage()
        super().__init__(
            backbone, num_classes, global_pool, drop_rate, AUX_INPUT_LAYERS if aux_logits else ()
        )
        self.apply(_init_caffe_weights)


def _create_inception(
    in_channels: int, specs: Sequence[LayerSpec], naive: bool, config: BlockConfig
) -> Inception | NaiveInception:
    """Create a module from its six layers, in the order of `STAGES`."""
    conv1_channels, reduce3_channels, _, reduce5_channels, _, projection_channels = (
        spec.filter_count for spec in specs
    )
    if naive:
        return NaiveInception(in_channels, conv1_channels, specs[2], specs[4], config)
    return Inception(
        in_channels,
        conv1_channels,
        reduce3_channels,
        specs[2],
        reduce5_channels,
        specs[4],
        projection_channels,
        config,
    )


def _add_stem(backbone: BackboneBuilder, conv1: LayerSpec, reduce2: LayerSpec, conv2: LayerSpec) -> None:
    has_response_norm = not backbone.block_config.batch_norm
    backbone.add_layer("layout", ChannelsLast())
    backbone.add_block("conv1", conv1, stride=2)
    backbone.end_stage()
    backbone.add_layer("pool1", MaxPool(3, stride=2), stride=2)
    if has_response_norm:
        backbone.add_layer("norm1", ResponseNorm())
    backbone.add_block("reduce2", reduce2)
    backbone.add_block("conv2", conv2)
    if has_response_norm:
        backbone.add_layer("norm2", ResponseNorm())
    backbone.end_stage()


def _init_caffe_weights(module: nn.Module) -> None:
    """Apply Caffe's "xavier" initialization, whose variance is 1 / fan-in."""
    if isinstance(module, ConvBlock):
        nn.init.kaiming_uniform_(module.conv.get_parameter("weight"), nonlinearity="linear")
        if isinstance(module.conv.bias, nn.Parameter):
            nn.init.constant_(module.conv.bias, 0.2)


MODEL_ARGS: dict[str, dict[str, Any]] = {
    "googlenet": {},
    "googlenet_bn": {"batch_norm": True},
    "googlenet_naive": {"naive": True},
    "dcnn_googlenet": {"batch_norm": True, "double": True},
    "googlenet_tv": {"batch_norm": True, "wide_kernel": 3, "last_pool": 2, "bn_eps": 1e-3, "drop_rate": 0.2},
}
# The response norm's constants assume pixel values on a scale of 0 to 255.
_UNSCALED_STD = (1 / 255,) * 3
default_cfgs = generate_default_cfgs(
    {
        "googlenet": make_pretrained_cfg("conv1", std=_UNSCALED_STD),
        "googlenet_bn": make_pretrained_cfg("conv1"),
        "googlenet_naive": make_pretrained_cfg("conv1", std=_UNSCALED_STD),
        "dcnn_googlenet": make_pretrained_cfg("conv1"),
        # Equivalent to ImageNet's normalization followed by torchvision's transform_input.
        "googlenet_tv.in1k": make_pretrained_cfg(
            "conv1", url=GOOGLENET_WEIGHTS_URL, mean=(0.5,) * 3, std=(0.5,) * 3
        ),
    }
)
# timm's name for the function that maps foreign state dicts to a module's models.
checkpoint_filter_fn = remap_googlenet_state_dict


def _create_model(name: str, pretrained: bool, **kwargs: Any) -> SequentialClassifier:
    return build_model(
        GoogLeNet,
        name,
        pretrained,
        MODEL_ARGS[name],
        stage_count=5,
        pretrained_filter_fn=checkpoint_filter_fn,
        **kwargs,
    )


@register_model
def googlenet(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("googlenet", pretrained, **kwargs)


@register_model
def googlenet_bn(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("googlenet_bn", pretrained, **kwargs)


@register_model
def googlenet_naive(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("googlenet_naive", pretrained, **kwargs)


@register_model
def dcnn_googlenet(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("dcnn_googlenet", pretrained, **kwargs)


@register_model
def googlenet_tv(pretrained: bool = False, **kwargs: Any) -> SequentialClassifier:
    return _create_model("googlenet_tv", pretrained, **kwargs)
