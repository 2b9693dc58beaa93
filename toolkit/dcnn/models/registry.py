"""Helpers for the entry points that register dcnn's models with timm."""

from collections.abc import Mapping
from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import build_model_with_cfg

from dcnn.models.base import SequentialClassifier


def make_pretrained_cfg(first_conv: str, **overrides: Any) -> dict[str, Any]:
    """Return a timm `pretrained_cfg` with ImageNet's defaults. `first_conv` names the first block."""
    return {
        "num_classes": 1000,
        "input_size": (3, 224, 224),
        "pool_size": (7, 7),
        "crop_pct": 0.875,
        "interpolation": "bilinear",
        "mean": IMAGENET_DEFAULT_MEAN,
        "std": IMAGENET_DEFAULT_STD,
        "first_conv": f"features.{first_conv}.conv",
        "classifier": "head.fc",
        **overrides,
    }


def build_model(
    model_class: type[SequentialClassifier],
    name: str,
    pretrained: bool,
    default_kwargs: Mapping[str, Any],
    stage_count: int,
    **kwargs: Any,
) -> SequentialClassifier:
    """Construct the model `name`. The caller's `kwargs` override `default_kwargs`."""
    feature_cfg = {"flatten_sequential": True, "out_indices": tuple(range(stage_count))}
    return build_model_with_cfg(
        model_class, name, pretrained, feature_cfg=feature_cfg, **{**default_kwargs, **kwargs}
    )


def list_model_names() -> list[str]:
    """Return the names of dcnn's models in timm's registry."""
    names = timm.list_models()
    return [name for name in names if timm.model_entrypoint(name).__module__.startswith("dcnn.models.")]
