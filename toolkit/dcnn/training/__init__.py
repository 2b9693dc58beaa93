"""Training: `fit` and `resume` run a recipe, and `Classifier` is the LightningModule behind them."""

import importlib
from typing import Any

_MODULE_BY_NAME = {"Classifier": "classifier", "fit": "launch", "resume": "launch"}


def __getattr__(name: str) -> Any:
    # Lazy, because a job must catch its signals before the seconds that Lightning takes to load.
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
