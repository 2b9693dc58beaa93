"""Doubly Convolutional Networks and GoogLeNet. Importing the package registers its models with timm."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dcnn import models
    from dcnn.layers.double_conv import DoubleConv2d
    from dcnn.layers.rotation import RotationConv2d
    from dcnn.models.conversion import convert

__all__ = ["DoubleConv2d", "RotationConv2d", "convert", "models"]

# Imported on first use, since several need Lightning or matplotlib, which a user of the models does not.
_SUBPACKAGES = ("analysis", "data", "inference", "models", "training")
_MODULE_BY_ATTRIBUTE = {
    "DoubleConv2d": "dcnn.layers.double_conv",
    "RotationConv2d": "dcnn.layers.rotation",
    "convert": "dcnn.models.conversion",
    "load": "dcnn.inference.loading",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"dcnn.{name}")
    if name in _MODULE_BY_ATTRIBUTE:
        return getattr(importlib.import_module(_MODULE_BY_ATTRIBUTE[name]), name)
    raise AttributeError(f"module 'dcnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBPACKAGES, *_MODULE_BY_ATTRIBUTE})


# Registration imports torch. dcnn_launcher defers it until a command needs a model.
if not globals().get("DEFER_MODEL_REGISTRATION"):
    importlib.import_module("dcnn.models")
