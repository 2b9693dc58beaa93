"""For timm's `train.py --device-modules`: registers `expanded_vgg16`, our network with the expanded layer."""

from typing import Any

import timm
from torch import nn

from benchmarks.workloads import create_expanded_copy
from dcnn import models  # noqa: F401 (registers dcnn_vgg16)


@timm.models.register_model
def expanded_vgg16(pretrained: bool = False, **arguments: Any) -> nn.Module:
    return create_expanded_copy(timm.create_model("dcnn_vgg16", pretrained, **arguments))
