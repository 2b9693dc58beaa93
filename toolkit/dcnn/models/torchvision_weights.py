"""Mapping of the state dicts of torchvision's GoogLeNet and VGG to the keys of dcnn's models."""

import re

import torch
from torch import nn
from torchvision.models import GoogLeNet_Weights

from dcnn.checkpoint import StateDict
from dcnn.layers.block import ConvBlock

GOOGLENET_WEIGHTS_URL = GoogLeNet_Weights.IMAGENET1K_V1.url

# For each block of googlenet_tv, the torchvision blocks whose filters it concatenates.
STEM_SOURCES = {"conv1": ["conv1"], "reduce2": ["conv2"], "conv2": ["conv3"]}
INCEPTION_SOURCES = {
    "entry": ["branch1", "branch2.0", "branch3.0"],
    "conv3": ["branch2.1"],
    "conv5": ["branch3.1"],
    "projection": ["branch4.1"],
}


def remap_googlenet_state_dict(state_dict: StateDict, model: nn.Module) -> StateDict:
    """Return `state_dict` with the keys of `model`, or unchanged if it is not torchvision's.

    The auxiliary heads keep their random initialization, since torchvision's were never trained.
    """
    if "conv1.conv.weight" not in state_dict:
        return state_dict
    remapped = model.state_dict()
    for key in remapped:
        if key.startswith("features.") and not key.endswith("num_batches_tracked"):
            remapped[key] = torch.cat([state_dict[source] for source in _get_googlenet_source_keys(key)])
    return remapped | {"head.fc.weight": state_dict["fc.weight"], "head.fc.bias": state_dict["fc.bias"]}


def remap_vgg_state_dict(state_dict: StateDict, model: nn.Module) -> StateDict:
    """Return the convolutions of torchvision's or timm's VGG with the keys of `model`, without a head.

    Each bias moves into the following batch norm. For a VGG without batch norm, that layer only adds the
    bias in eval mode. Any other `state_dict` is returned unchanged.
    """
    matches = (re.fullmatch(r"features\.(\d+)\.weight", key) for key in state_dict)
    indices = sorted(int(match[1]) for match in matches if match and state_dict[match[0]].ndim == 4)
    if not indices:
        return state_dict
    blocks = dict(model.get_submodule("features").named_children())
    blocks = {name: block for name, block in blocks.items() if isinstance(block, ConvBlock)}
    if len(indices) != len(blocks):
        raise ValueError(f"The weights have {len(indices)} convolutions, and the model has {len(blocks)}.")
    remapped = {}
    for index, (name, block) in zip(indices, blocks.items(), strict=True):
        bias = state_dict[f"features.{index}.bias"]
        identity_state = nn.BatchNorm2d(len(bias)).state_dict()
        identity_state["running_var"] -= block.get_submodule("bn").eps  # type: ignore[operator]
        norm_state = {
            key: state_dict.get(f"features.{index + 1}.{key}", value) for key, value in identity_state.items()
        }
        norm_state["running_mean"] = norm_state["running_mean"] - bias
        remapped[f"features.{name}.conv.weight"] = state_dict[f"features.{index}.weight"]
        remapped |= {f"features.{name}.bn.{key}": value for key, value in norm_state.items()}
    return remapped


def _get_googlenet_source_keys(key: str) -> list[str]:
    _, layer, *block, module_name, tensor_name = key.split(".")
    blocks = [f"{layer}.{branch}" for branch in INCEPTION_SOURCES[block[0]]] if block else STEM_SOURCES[layer]
    return [f"{name}.{module_name}.{tensor_name}" for name in blocks]
